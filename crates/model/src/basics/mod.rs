//! The model's building blocks: problems, units, labels, graphs and measurements.

pub mod faults;
pub mod graph;
pub mod ids;
pub mod labels;
pub mod latency;
pub mod problem;
pub mod refusal;
pub mod text;
pub mod time;
pub mod trace;
pub mod units;
