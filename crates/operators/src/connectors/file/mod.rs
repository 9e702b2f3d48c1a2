//! Files as sources and sinks.

mod alarm;
mod file_set;
pub mod load_trace;
mod reader;
mod receipts;
pub mod settings;
mod single_file;
pub mod sink;
pub mod source;
mod tailed_file;

#[cfg(test)]
mod tests;
