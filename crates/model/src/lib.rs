//! Weir's model: its files, their validation, and the cost model.
//!
//! A file is read into the same `weir.v1` message that a gRPC caller would send, and one validation serves
//! both. It reports [`Problem`]s by field path, which a [`files::Document`] turns into lines.
//!
//! Each folder imports only from those before it: `basics`, `expression`, `reader`, `catalog`, `pipeline`,
//! `scenario`, `files`.

mod basics;
pub mod catalog;
pub mod expression;
pub mod files;
pub mod pipeline;
pub mod reader;
pub mod scenario;

pub use basics::{
    faults, graph, ids, labels, latency,
    problem::{Problem, ProblemKind, Problems, check_name, suggest},
    refusal, text, time, trace, units,
};
