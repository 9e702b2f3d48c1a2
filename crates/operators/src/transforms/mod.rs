//! The operators between sources and sinks. They know nothing of streams, queues or moves.

pub mod annotate;
pub mod bloom;
pub mod decision_tree;
pub mod distinct;
pub mod expression;
pub mod external;
pub mod filter;
pub mod interpolate;
pub mod join;
pub mod kalman;
mod keyed;
pub mod linear_regression;
pub mod map;
mod per_key;
pub mod range;
pub mod regression;
mod rejoin;
pub mod route;
pub mod running_count;
pub mod senml_parse;
mod settings;
pub mod split;

pub mod window;
pub mod window_average;
