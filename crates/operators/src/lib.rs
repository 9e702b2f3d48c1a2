//! Operators: the traits in [`api`], and the kinds that implement them. They know nothing of workers, streams
//! or checkpoints.

pub mod api;
pub mod connectors;
pub mod dry_run;
#[cfg(any(test, fuzzing))]
pub mod invariants;
mod node_check;
pub mod offline;
pub mod reference;
mod registry;
#[cfg(test)]
mod tests;
pub mod transforms;

pub use registry::{CATALOG, CONNECTORS, KINDS};
