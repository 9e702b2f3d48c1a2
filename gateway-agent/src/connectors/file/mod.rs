//! Files as sources and sinks.

mod growing;
mod reader;
mod several;
mod sink;
mod source;

use std::{path::PathBuf, sync::Arc};

use anyhow::anyhow;
use weir_model::{
    catalog::{FileSource, Pace},
    trace::Schedule,
};

use crate::formats::trace;
pub use several::Several;
pub use sink::{FileSink, check_writable};
pub use source::Lookahead;

/// `file` says where a carried file lies.
pub fn schedule(
    config: &FileSource,
    file: impl FnOnce(&str) -> anyhow::Result<PathBuf>,
) -> anyhow::Result<Option<Arc<Schedule>>> {
    let schedule = match &config.pace {
        None => return Ok(None),
        Some(Pace::Rate(rate)) => Schedule::steady(*rate),
        Some(Pace::Trace { file: name, speed, peak }) => {
            Schedule::new(&trace::read_as(name, &file(name)?)?, *speed, *peak)
                .map_err(|reason| anyhow!("cannot use {name} as a trace: {reason}"))?
        }
    };
    Ok(Some(schedule.into()))
}

#[cfg(test)]
mod tests;
