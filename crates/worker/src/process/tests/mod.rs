//! Runs a worker's real threads against an agent, a disk and operators that fail on request.

mod checkpointer;
mod runner;

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prost::Message;
use weir_model::{
    catalog::{Role, Settings},
    files::Document,
};
use weir_operators::{
    CATALOG,
    api::{
        Build, BuildArgs, BuiltOperator, Config, Input, Operator, Out, Row, Source,
        clock::{MILLISECOND, Nanos},
        host::Host,
    },
};
use weir_proto::{
    v1 as pb,
    worker::{FromWorker, from_worker},
};
use weir_record::{Record, Value};

use super::{Shared, checkpointer::Checkpointer, runner::Member};
use crate::{
    plan::{self, Plan},
    storage::CheckpointWriter,
    task::Saved,
};

use crate::{
    operator::order_log::OrderLog,
    state::files::{FileId, Files},
};

const PIPELINE: &str = "name: p
checkpoint_interval: 100ms
operators:
  - {name: in, kind: file-source, config: {path: in}}
  - {name: out, kind: file-sink, config: {path: out}}
streams: [{from: in, to: out}]";

/// A test steers the fakes through this, and sees what has reached them.
#[derive(Debug, Default)]
struct World {
    disk_fails: AtomicBool,
    sink_fails_to_start: AtomicBool,
    sink_hangs: AtomicBool,
    /// The source has this many rows to give, and has given `read` of them.
    rows: AtomicU64,
    read: AtomicU64,
    polls: AtomicU64,
    /// The source has been told this often that its state is on disk.
    confirmations: AtomicU64,
    delivered: Mutex<Vec<u64>>,
    checkpoints: Mutex<Vec<pb::Checkpoint>>,
    failed_writes: AtomicU64,
    statuses: Mutex<BTreeMap<String, pb::OperatorStatus>>,
}

#[derive(Clone, Debug)]
struct Fake(Arc<World>, Role);

impl PartialEq for Fake {
    fn eq(&self, other: &Fake) -> bool {
        self.1 == other.1
    }
}

impl Settings for Fake {
    fn role(&self) -> Role {
        self.1
    }
}

impl Build for Fake {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        if self.1 == Role::Source {
            self.0.read.store(args.state.try_into().map_or(0, u64::from_le_bytes), SeqCst);
            return Ok(BuiltOperator::source(self.clone()));
        }
        anyhow::ensure!(!self.0.sink_fails_to_start.load(SeqCst), "it was told to fail");
        Ok(BuiltOperator::operator(self.clone()))
    }
}

impl Source for Fake {
    fn next(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        if self.overdue_rows(now) == 0 {
            return Ok(None);
        }
        let number = self.0.read.fetch_add(1, SeqCst);
        out.push(Record::from_iter([("n", Value::Integer(number as i64))]));
        Ok(Some(Row { series: 0, number, due: now, bytes: 8, rejection: None }))
    }

    fn next_due(&self, now: Nanos) -> Option<Nanos> {
        Some(now + MILLISECOND)
    }

    fn overdue_rows(&self, _: Nanos) -> u64 {
        self.0.rows.load(SeqCst) - self.0.read.load(SeqCst)
    }

    fn caught_up_until(&self, now: Nanos) -> Option<Nanos> {
        Some(now)
    }

    fn quiesce(&mut self, _: bool) {}

    /// The runner asks for this once in each turn.
    fn condition(&self) -> weir_operators::api::Condition {
        self.0.polls.fetch_add(1, SeqCst);
        Default::default()
    }

    fn on_written(&mut self) {
        self.0.confirmations.fetch_add(1, SeqCst);
    }

    fn state(&self, _: Nanos) -> Vec<u8> {
        self.0.read.load(SeqCst).to_le_bytes().into()
    }
}

impl Operator for Fake {
    fn process(&mut self, input: &Input, _: &mut Out) -> Result<(), String> {
        self.0.delivered.lock().push(input.record.number("n")? as u64);
        eventually(|| (!self.0.sink_hangs.load(SeqCst)).then_some(()));
        Ok(())
    }
}

struct FakeDisk(Arc<World>);

impl CheckpointWriter for FakeDisk {
    fn path(&self) -> PathBuf {
        "checkpoint".into()
    }

    fn last(&self) -> Result<pb::Checkpoint, String> {
        self.0.checkpoints.lock().last().cloned().ok_or("there is none".into())
    }

    fn files_so_far(&self) -> Vec<FileId> {
        Vec::new()
    }

    fn write(&mut self, checkpoint: pb::Checkpoint, _: Vec<FileId>, _: &[FileId]) -> io::Result<u64> {
        if self.0.disk_fails.load(SeqCst) {
            self.0.failed_writes.fetch_add(1, SeqCst);
            return Err(io::Error::other("the disk is full"));
        }
        self.0.checkpoints.lock().push(checkpoint);
        Ok(1)
    }

    fn write_spare(&mut self) {}
}

struct FakeAgent(Arc<World>);

impl Write for FakeAgent {
    fn write(&mut self, framed: &[u8]) -> io::Result<usize> {
        if let Some(from_worker::Message::Update(update)) =
            FromWorker::decode_length_delimited(&framed[4..])?.message
        {
            self.0.statuses.lock().insert(update.operator, update.status.unwrap());
        }
        Ok(framed.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct TestWorker {
    world: Arc<World>,
    shared: Arc<Shared>,
    runners: BTreeMap<String, Member>,
    checkpointer: Option<JoinHandle<()>>,
    _directory: tempfile::TempDir,
}

impl TestWorker {
    /// Starts the threads. `saved` gives each operator's part of the last checkpoint.
    fn start(world: World, saved: impl Fn(&str) -> Saved) -> TestWorker {
        let (world, directory) = (Arc::new(world), tempfile::tempdir().unwrap());
        let mut host = Host { scratch: directory.path().into(), ..Host::default() };
        host.files.directory = directory.path().into();
        let order_log = OrderLog::open(directory.path(), 0, Default::default()).unwrap();
        let storage = (host, Arc::new(Files::new(directory.path().into())), order_log);
        let shared = Arc::new(Shared::new("gw".into(), storage, FakeAgent(world.clone()), None));
        let spawn = |name: &str| (name.to_owned(), Member::start(name, 1, saved(name), &shared));
        let runners: BTreeMap<_, _> = ["in", "out"].map(spawn).into();

        let checkpointer = Checkpointer::new(shared.clone(), Box::new(FakeDisk(world.clone())));
        let checkpointer = Some(std::thread::spawn(|| checkpointer.run()));
        let worker = TestWorker { world, shared, runners, checkpointer, _directory: directory };
        worker.assign(1, |_| {});
        worker
    }

    fn fresh() -> TestWorker {
        TestWorker::start(World::default(), |_| Ok(None))
    }

    fn assign(&self, generation: u64, adjust: impl Fn(&mut Plan)) {
        let owner = pb::Ownership { node: "gw".into(), epoch: 1, instance: 1, ..Default::default() };
        let deployment = pb::Deployment {
            pipeline: Some(Document::parse("test", PIPELINE).unwrap().pipeline(CATALOG).unwrap()),
            operators: self.runners.keys().map(|name| (name.clone(), owner.clone())).collect(),
            generation,
            ..Default::default()
        };
        let plans = plan::plans(&deployment, "gw").unwrap();
        let members: Vec<_> =
            plans.iter().map(|(name, _)| (name.clone(), self.runners[name].handle.clone())).collect();
        self.shared.pool.arrange(&members);
        self.shared.checkpoints.assign(deployment, members);
        for (name, mut plan) in plans {
            plan.spec.config = Config::of(Fake(self.world.clone(), plan.spec.config.role()));
            adjust(&mut plan);
            self.runners[&name].converge(plan);
        }
    }

    #[track_caller]
    fn status_when(&self, name: &str, holds: impl Fn(&pb::OperatorStatus) -> bool) -> pb::OperatorStatus {
        eventually(|| self.world.statuses.lock().get(name).filter(|status| holds(status)).cloned())
    }

    /// Lets the source give `rows` in all, and checks that each arrives once and in order.
    #[track_caller]
    fn deliver(&self, rows: std::ops::Range<u64>) {
        self.world.rows.store(rows.end, SeqCst);
        eventually(|| (self.world.delivered.lock().last() == Some(&(rows.end - 1))).then_some(()));
        assert_eq!(*self.world.delivered.lock(), Vec::from_iter(rows));
    }

    /// Stops the checkpointer as a worker does, and returns all that it has written.
    fn stop(&mut self, save: bool) -> Vec<pb::Checkpoint> {
        self.shared.checkpoints.stop(save);
        self.checkpointer.take().into_iter().for_each(|thread| thread.join().unwrap());
        self.world.checkpoints.lock().clone()
    }
}

impl Drop for TestWorker {
    fn drop(&mut self) {
        self.stop(false);
        std::mem::take(&mut self.runners).into_values().for_each(|runner| runner.stop().wait_until_ended());
    }
}

#[track_caller]
fn eventually<T>(look: impl Fn() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "the condition never held"),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}
