//! Tests of pipeline files, which the model can check only with this crate's kinds.
#![cfg(test)]

mod admission;
mod fields;
mod files;
mod objectives;
mod template;
