//! Gives records to a program as lines, and holds each until the program has answered for it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use weir_mesh::{Backoff, Shutdown};
use weir_model::{
    Problems,
    catalog::{Admission, Role, Settings},
    reader::Fields,
};
use weir_proto::v1 as pb;

use super::sink_buffer::{BufferedSink, SinkBuffer};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, background::Job, host::Host},
    transforms::external::{
        launch::Launcher,
        settings::{ExternalSettings, program, timeout},
    },
};

pub const KIND: Kind =
    Kind::new("program-sink", "Gives records to a program as lines", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "The program reads one JSON record a line from its standard input. For each, in order, it prints `ok` once the \
        record is safe, or `reject` and a reason, which makes a dead letter. Its standard error goes to `weir logs`. It \
        is started, allowed and confined as that of an [`external`](#external) operator.\n\n\
        A program that ends, or answers too late, is started again and gets the records that it has not answered for. So \
        it should end when its own target is away. After a crash of the worker, the last records may come again.",
    example: "{command: [python3, store.py], files: [store.py]}",
    settings: &[(
        "timeout",
        "The program has this long for each answer, and at least 25s for its first. The default is 10s, and the most is 60s.",
    )],
};

const BATCH: usize = 1000;
const LONGEST_ANSWER: u64 = 64 << 10;
/// A small CPU limit makes an interpreter slow to start.
const START_WAIT: Duration = Duration::from_secs(25);

#[derive(Clone, Debug, PartialEq)]
struct ProgramSink(ExternalSettings);

fn read(fields: &Fields) -> Option<Config> {
    let (program, timeout_seconds) = (program(fields), timeout(fields));
    Some(Config::of(ProgramSink(ExternalSettings { timeout_seconds, ..program? })))
}

impl Settings for ProgramSink {
    fn role(&self) -> Role {
        Role::Sink
    }

    fn anchor(&self) -> Option<String> {
        Some("its program may use what its node has".to_owned())
    }

    fn is_program(&self) -> bool {
        true
    }

    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        self.0.carried_files()
    }

    fn admit(&self, own: &Admission, problems: &mut Problems) {
        self.0.admit(own, problems);
    }
}

impl Build for ProgramSink {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let launcher = Arc::new(Launcher::new(&self.0, args.spec, args.context)?);
        let wait = Duration::from_secs_f64(self.0.timeout_seconds);
        let start = move |buffer: &Arc<SinkBuffer>| {
            let (launcher, buffer) = (launcher.clone(), buffer.clone());
            buffer.notice.all_is_well();
            Job::start(async move |stop| {
                let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
                while let Err(error) = run(&launcher, &buffer, (wait, &stop), &mut backoff).await {
                    buffer.notice.trouble(format!("{error:#}; it will start again"));
                    stop.run_until_cancelled(tokio::time::sleep(backoff.next_wait())).await;
                }
            })
        };
        Ok(BuiltOperator::operator(BufferedSink::start(0, args.state, args.context, start)?))
    }

    fn check_on_node(&self, operator: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        self.0.check_on_node(operator, host)
    }

    fn check_carried_files(&self, args: &BuildArgs) -> anyhow::Result<()> {
        self.0.check_carried_files(args)
    }
}

/// Feeds one run of the program, until the sink is stopped. It starts with the first record.
async fn run(
    launcher: &Launcher,
    buffer: &SinkBuffer,
    (wait, stop): (Duration, &Shutdown),
    backoff: &mut Backoff,
) -> anyhow::Result<()> {
    let (mut running, mut next_wait) = (None, wait.max(START_WAIT));
    while let Some(records) = stop.run_until_cancelled(buffer.next(0, BATCH, false)).await {
        let (process, input, output) = match &mut running {
            Some(running) => running,
            none => none.insert(launcher.launch_piped()?),
        };
        let text: String = records.iter().map(|queued| queued.record.json() + "\n").collect();
        // A write that fails shows in the answers, where the program's own last words are known.
        let write = async { input.write_all(text.as_bytes()).await.or(anyhow::Ok(())) };
        let answers = async {
            for queued in records {
                let (mut line, mut limited, wait) = (
                    String::new(),
                    (&mut *output).take(LONGEST_ANSWER),
                    std::mem::replace(&mut next_wait, wait),
                );
                let read = tokio::time::timeout(wait, limited.read_line(&mut line)).await;
                if read.ok().with_context(|| {
                    format!("its program has not printed `ok` and flushed it within {wait:?}")
                })?? == 0
                {
                    process.end().await?;
                    bail!("its program has ended");
                }
                match line.trim().split_once(' ').unwrap_or((line.trim(), "its program has rejected it")) {
                    ("ok", _) => buffer.delivered_before(queued.sequence + 1),
                    ("reject", reason) => buffer.refuse(queued, reason.to_owned()),
                    _ => bail!("its program printed `{:.100}`, and not `ok` or `reject`", line.trim()),
                }
                backoff.reset();
                buffer.notice.all_is_well();
            }
            Ok(())
        };
        tokio::try_join!(write, answers)?;
    }
    Ok(())
}
