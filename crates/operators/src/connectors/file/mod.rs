//! Files as sources and sinks.

pub mod file_set;
pub mod load_trace;
mod reader;
pub mod single_file;
mod sink;
mod tailed_file;

use std::{path::PathBuf, sync::Arc};

use anyhow::anyhow;
use weir_model::{
    catalog::{FileSource, Pace},
    trace::Schedule,
};

pub use file_set::FileSet;
pub use single_file::SingleFile;
pub use sink::{FileSink, check_writable};

/// `file` says where a carried file lies.
pub fn schedule(
    config: &FileSource,
    file: impl FnOnce(&str) -> anyhow::Result<PathBuf>,
) -> anyhow::Result<Option<Arc<Schedule>>> {
    let schedule = match &config.pace {
        None => return Ok(None),
        Some(Pace::Rate(rate)) => Schedule::steady(*rate),
        Some(Pace::Trace { file: name, speed, peak }) => {
            Schedule::new(&load_trace::read_as(name, &file(name)?)?, *speed, *peak)
                .map_err(|reason| anyhow!("cannot use {name} as a trace: {reason}"))?
        }
    };
    Ok(Some(schedule.into()))
}

#[cfg(test)]
mod tests;
