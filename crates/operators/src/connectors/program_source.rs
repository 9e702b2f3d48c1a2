//! Runs a program, and reads the lines that it prints.

use std::{sync::Arc, time::Duration};

use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use weir_mesh::Backoff;
use weir_model::{
    Problems,
    catalog::{
        Admission, Decoding, FieldUse, Format, Role, Settings, formats::message_decoding, settings::duration,
    },
    reader::Fields,
};
use weir_proto::v1 as pb;

use super::{
    buffered_source::{BufferedSource, JOURNAL_ANCHOR},
    source_buffer::{Arrival, DedupKey, LARGEST_MESSAGE, SourceBuffer},
};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, background::Job, host::Host},
    transforms::external::{
        launch::Launcher,
        settings::{ExternalSettings, program},
    },
};

pub const KIND: Kind =
    Kind::new("program-source", "Reads the lines that a program prints", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Each line on the program's standard output is a message, and its standard error goes to `weir logs`. The \
        program is started, allowed and confined as that of an [`external`](#external) operator. It must flush its \
        lines, and should end when its standard input closes.\n\n\
        A program that fails is started again, and the time until then is an outage and not silence. One that ends \
        with status 0 runs again after `every`, or else when its worker next starts. A line is safe once Weir has read \
        it, so a crash can lose those that are still in the pipe.",
    example: "{command: [python3, read_sensor.py], files: [read_sensor.py], every: 10s}",
    settings: &[
        ("every", "A program that has ended well is started again this long after its last start."),
        (
            "time_unit",
            "The unit of numeric times under the format `influx`. By default it is inferred from their size.",
        ),
    ],
};

#[derive(Clone, Debug, PartialEq)]
struct ProgramSource {
    program: ExternalSettings,
    decoding: Decoding,
    every_seconds: Option<f64>,
}

fn read(fields: &Fields) -> Option<Config> {
    let (program, decoding, every_seconds) =
        (program(fields), message_decoding(fields), fields.get("every").and_then(duration));
    if decoding.format == Format::Csv && decoding.columns.is_empty() {
        fields.refuse("format", "each line is a message of its own, and has no header", "set `columns`");
    }
    Some(Config::of(ProgramSource { program: program?, decoding, every_seconds }))
}

impl Settings for ProgramSource {
    fn role(&self) -> Role {
        Role::Source
    }

    fn fields(&self) -> FieldUse {
        self.decoding.fields()
    }

    fn decoding(&self) -> Option<&Decoding> {
        Some(&self.decoding)
    }

    fn anchor(&self) -> Option<String> {
        Some(JOURNAL_ANCHOR.to_owned())
    }

    fn is_program(&self) -> bool {
        true
    }

    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        self.program.carried_files()
    }

    fn admit(&self, own: &Admission, problems: &mut Problems) {
        self.program.admit(own, problems);
    }
}

impl Build for ProgramSource {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let (launcher, every) = (
            Launcher::new(&self.program, args.spec, args.context)?,
            self.every_seconds.map(Duration::from_secs_f64),
        );
        let job = |buffer: &Arc<SourceBuffer>| {
            let buffer = buffer.clone();
            Job::start(async move |stop| {
                _ = stop.run_until_cancelled(keep_running(&launcher, every, &buffer)).await
            })
        };
        Ok(BuiltOperator::source(BufferedSource::start(
            &args.spec.name,
            &self.decoding,
            None,
            args.state,
            args.context,
            job,
        )?))
    }

    fn check_on_node(&self, operator: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        self.program.check_on_node(operator, host)
    }

    fn check_carried_files(&self, args: &BuildArgs) -> anyhow::Result<()> {
        self.program.check_carried_files(args)
    }
}

async fn keep_running(launcher: &Launcher, every: Option<Duration>, buffer: &SourceBuffer) {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
    buffer.notice.all_is_well();
    loop {
        // A pipeline that is paused runs no program whose readings would only grow old in the pipe.
        buffer.wait_until_open().await;
        let started = tokio::time::Instant::now();
        match (run(launcher, buffer, &mut backoff).await, every) {
            (Ok(()), None) => return,
            (Ok(()), Some(every)) => tokio::time::sleep_until(started + every).await,
            (Err(error), _) => {
                buffer.set_outage(true);
                buffer.notice.trouble(format!("{error:#}; it will start again"));
                tokio::time::sleep(
                    backoff.next_wait().max(every.unwrap_or_default().saturating_sub(started.elapsed())),
                )
                .await;
            }
        }
    }
}

async fn run(launcher: &Launcher, buffer: &SourceBuffer, backoff: &mut Backoff) -> anyhow::Result<()> {
    let (mut process, _input, mut output) = launcher.launch_piped()?;
    let (mut lines, mut line, mut is_in_long_line) = (Vec::new(), Vec::new(), false);
    while (&mut output).take(LARGEST_MESSAGE as u64 + 1).read_until(b'\n', &mut line).await? > 0 {
        // A line that is too long becomes one dead letter, and the rest of it is skipped.
        if !std::mem::replace(&mut is_in_long_line, line.last() != Some(&b'\n')) {
            lines.push(Arrival::new(&line, String::new()));
        }
        line.clear();
        // Lines that have come together go to the disk together.
        if !output.buffer().contains(&b'\n') {
            let mut pending = buffer.offer(std::mem::take(&mut lines), DedupKey::None).await;
            pending.accepted().await.map_err(anyhow::Error::msg)?;
            buffer.set_outage(false);
            buffer.notice.all_is_well();
            backoff.reset();
        }
    }
    process.end().await?;
    buffer.set_outage(false);
    buffer.notice.all_is_well();
    Ok(())
}
