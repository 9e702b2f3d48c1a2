//! The built-in operators. They know nothing of streams, queues or moves.

mod file_sink;
pub mod file_source;
mod keyed;
mod running_count;
mod source;
mod stateless;
mod window_average;

use anyhow::Context;
use weir_model::{catalog::Config, priority::Rank};

use crate::{clock::Nanos, paths::PathPolicy, record::Record};
pub use source::Source;

/// An operator that takes input.
pub trait Operator: Send {
    /// `priority` is the record's, and on return that of the output. The error is the reason for
    /// rejecting the record, which then changes no state.
    fn process(&mut self, record: &Record, priority: &mut Rank, out: &mut Vec<Record>) -> Result<(), String>;

    /// Finishes the records processed so far. While it fails, it is tried again and no more come.
    fn flush(&mut self) -> anyhow::Result<()> {
        Ok(())
    }

    /// What its constructor takes to carry on from here. This is a stored format.
    fn state(&self) -> Vec<u8> {
        Vec::new()
    }

    /// About the length of [`Operator::state`], without making it.
    fn state_bytes(&self) -> u64 {
        0
    }
}

pub enum Logic {
    Source(Box<Source>),
    Operator(Box<dyn Operator>),
}

impl Logic {
    /// An empty `state` starts it afresh.
    pub fn new(config: &Config, state: &[u8], paths: &PathPolicy, now: Nanos) -> anyhow::Result<Logic> {
        let unreadable = "its state cannot be read";
        Ok(Logic::Operator(match config {
            Config::FileSource(config) => {
                let source = Source::open(config, &paths.resolve(&config.path)?, state, now)?;
                return Ok(Logic::Source(Box::new(source)));
            }
            Config::FileSink { path } => Box::new(file_sink::FileSink::open(paths.resolve(path)?, state)?),
            Config::SenmlParse { field } => Box::new(stateless::SenmlParse { field: field.clone() }),
            Config::RangeFilter { ranges } => Box::new(stateless::RangeFilter { ranges: ranges.clone() }),
            Config::WindowAverage(config) => {
                Box::new(window_average::WindowAverage::new(config, state).context(unreadable)?)
            }
            Config::RunningCount(config) => {
                Box::new(running_count::RunningCount::new(config, state).context(unreadable)?)
            }
        }))
    }

    pub fn state(&self, now: Nanos) -> Vec<u8> {
        match self {
            Logic::Source(source) => source.state(now),
            Logic::Operator(operator) => operator.state(),
        }
    }
}

#[cfg(test)]
mod tests;
