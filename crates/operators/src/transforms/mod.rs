//! The operators between sources and sinks. They know nothing of streams, queues or moves.

pub mod alarm;
pub mod annotate;
pub mod bloom;
pub mod counter;
pub mod deadband;
pub mod decision_tree;
pub mod deduplicate;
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
pub mod onnx;
mod per_key;
pub mod previous;
pub mod range;
pub mod regression;
mod rejoin;
pub mod route;
pub mod running_count;
pub mod senml_parse;
mod settings;
pub mod silence;
pub mod split;
pub mod throttle;
mod timeline;

pub mod window;
pub mod window_average;

/// Reads a number that a model's file names. Only the paths in settings have been looked up in advance.
fn nested_number(record: &weir_record::Record, field: &String) -> Result<f64, String> {
    let nested = |reason| record.revealing(std::slice::from_ref(field)).ok_or(reason)?.number(field);
    record.number(field).or_else(nested)
}
