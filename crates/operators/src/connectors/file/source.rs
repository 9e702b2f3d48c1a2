//! Reads one file, or all that match a pattern.

use std::{path::PathBuf, sync::Arc};

use anyhow::anyhow;
use weir_model::trace::Schedule;
use weir_proto::v1 as pb;

use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Source, host::Host},
    connectors::file::{
        file_set::FileSet,
        load_trace,
        settings::{FileSource, Pace, file_source},
        single_file::SingleFile,
    },
};

pub const KIND: Kind = Kind::new("file-source", "Reads, loops, follows or replays a file", |fields| {
    file_source(fields).map(Config::of)
});

impl Build for FileSource {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let paths = &args.context.host.paths;
        if self.pattern().is_some() {
            return Ok(BuiltOperator::source(
                FileSet::open(self, paths, args.state)?.waking(args.context.wake.clone()),
            ));
        }
        let schedule = schedule(self, |name| args.file(name))?;
        Ok(BuiltOperator::source(
            SingleFile::open(self, &paths.resolve(&self.path)?, schedule, args.state, args.now)?
                .waking(args.context.wake.clone()),
        ))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        match self.pattern() {
            Some(_) => FileSet::open(self, &host.paths, &[])?.next(0, &mut Vec::new()).map(drop),
            None => SingleFile::open(self, &host.paths.resolve(&self.path)?, None, &[], 0).map(drop),
        }
    }

    fn check_carried_files(&self, args: &BuildArgs) -> anyhow::Result<()> {
        schedule(self, |name| args.file(name)).map(drop)
    }
}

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
