//! Weir's vocabulary: its files, their validation, and the cost model.
//!
//! A file is read into the same `weir.v1` message that a gRPC caller would send, and one
//! validation serves both. It reports [`Problem`]s by field path, which a [`files::Document`]
//! turns into lines.

mod admission;
pub mod catalog;
pub mod cost;
pub mod durability;
pub mod engine;
pub mod expression;
pub mod faults;
pub mod files;
pub mod fleet;
pub mod graph;
pub mod labels;
pub mod latency;
pub mod lending;
pub mod network;
pub mod pipeline;
pub mod priority;
mod problem;
pub mod rollout;
pub mod scenario;
pub mod shedding;
pub mod slo;
pub mod streams;
pub mod template;
pub mod text;
pub mod trace;
pub mod tuning;
pub mod units;

pub use problem::{Problem, Problems, suggest};
