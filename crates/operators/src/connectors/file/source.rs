//! Reads one file, or all that match a pattern.

use std::{path::PathBuf, sync::Arc};

use anyhow::anyhow;
use weir_model::trace::Schedule;
use weir_proto::v1 as pb;

use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Source, host::Host},
    connectors::file::{
        file_set::FileSet,
        load_trace,
        settings::{FileSource, Pace, file_source},
        single_file::SingleFile,
    },
};

pub const KIND: Kind = Kind::new("file-source", "Reads, loops, follows or replays a file", |fields| {
    file_source(fields).map(Config::of)
})
.described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Reads the rows of a file on its node. It can read the file once, loop it, pace it, or follow it \
        as it grows. Its position is part of its checkpoint, and under backpressure rows wait in the \
        file. A file that is truncated, rewritten or replaced is read again from the top; if that \
        happened while the source was down, `weir status` warns that rows may have been missed.\n\n\
        A followed file need not exist yet. A row is read once its line feed is there, so write a row \
        that spans lines in one go. When the file is rotated, the source reads the old one to its end \
        first, and CSV that starts again without a header keeps its columns. A source that was down \
        during a rotation finds the old file if it lies beside the new one, is uncompressed, and has a \
        name that starts alike. It also reads the files in between if they are numbered or dated alike.\n\n\
        With `*` or `?` in the file's name, the source reads every match in the order of the names, with \
        `day-9` before `day-10`, and keeps its place in each. Hidden files are left out. With `follow`, \
        it also takes new files and new rows. A file that cannot be read becomes one dead letter, and is \
        tried again when it changes. A pattern may match 20,000 files, and cannot be combined with \
        `loop`, `rate`, `trace` or `limit`.\n\n\
        An update of `path` or `format` starts the source at the first row, which needs `--drop-state` \
        only if it still reads the same path.",
    example: "{path: readings.jsonl, rate: 500, loop: true}",
    settings: &[
        (
            "path",
            "A regular file or a pattern on the operator's node, inside a directory that the agent allows \
            with `--allow-path`.",
        ),
        (
            "format",
            "The [input format](../connectors.md#input-formats). The default is `csv` if `columns` or \
            `separator` is set, `senml` if the path contains `.senml`, `csv` if it ends in `.csv` or \
            `.tsv`, and otherwise `jsonl`.",
        ),
        (
            "rate",
            "The rows to read each second, from 1e-6 to 1e9. By default the source reads as fast as the \
            pipeline takes rows.",
        ),
        (
            "trace",
            "A [load trace](../simulator.md#traces) that sets the pace in place of `rate`, given as a \
            file's name or as a mapping. The rate ramps between the trace's rows, and the trace repeats.",
        ),
        ("trace.file", "The trace, which is a [carried file](../pipelines.md#carried-files)."),
        ("trace.speed", "How many seconds of the trace pass in one second. The default is 1."),
        (
            "trace.peak",
            "The rate that the trace's highest load stands for. By default its loads are rows per second.",
        ),
        ("loop", "Whether to start again at the end of the file. The default is `false`."),
        (
            "follow",
            "Whether to wait for more rows after reading those that are there; the default is `false`. It \
            cannot be combined with `loop`, `rate` or `trace`.",
        ),
        ("limit", "The most rows to read, over all loops. By default there is no limit."),
        (
            "time_unit",
            "The unit of numeric times under the format `influx`: `s`, `ms`, `us` or `ns`. By default it \
            is [inferred from the number's size](../connectors.md#times).",
        ),
    ],
};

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
