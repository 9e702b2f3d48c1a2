//! What a worker asks of every source and every other operator, and what it gives them.

pub mod background;
pub mod clock;
pub mod fsync;
pub mod host;
pub mod output;
pub mod paths;

use std::{collections::BTreeMap, fs::File, path::PathBuf, sync::Arc};

use anyhow::Context;
use weir_mesh::Shutdown;
use weir_model::catalog::Config;
use weir_proto::v1 as pb;
use weir_record::{Record, formats::BadRow};

use clock::Nanos;
use host::Host;
pub use output::*;

/// All that an operator is built from.
#[derive(Clone, Debug, PartialEq)]
pub struct OperatorSpec {
    pub name: String,
    /// The deployment's.
    pub uid: String,
    pub config: Config,
    pub files: BTreeMap<String, pb::CarriedFile>,
    /// Joins only: the operators that feed it, in the order of their streams.
    pub senders: Vec<String>,
}

#[derive(Clone)]
pub struct OperatorContext {
    pub host: Arc<Host>,
    /// Gives the operator a turn. Any thread may call it.
    pub wake: Arc<dyn Fn() + Send + Sync>,
    /// Cancelled when the operator is to stop, so that it need not wait for a program.
    pub stopping: Shutdown,
}

/// What to tell users of an operator that runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Condition {
    /// What it is waiting for. Empty when all is well.
    pub trouble: String,
    pub address: String,
    /// What is amiss, though it works.
    pub warning: String,
    /// Of a program: it has nothing to save.
    pub stateless: bool,
}

pub struct Input<'a> {
    pub record: &'a Record,
    pub sender: &'a str,
    /// On the operator's own clock, which stands still while it moves or is stopped, and unless it
    /// watches each input by itself, during an outage of any.
    pub time: Nanos,
}

/// A reading of a clock that runs only while an input is known to be live and caught up.
#[derive(Clone, Copy, Debug)]
pub struct LiveTime {
    /// Silence is measured up to here.
    pub vouched: Nanos,
    /// It is measured from here for an event that comes now, since the last moments have yet to be vouched for.
    pub now: Nanos,
    /// The input is cut off or behind.
    pub is_stalled: bool,
}

/// An operator that takes input.
pub trait Operator: Send {
    /// The error is the reason for rejecting the record, which then changes no state.
    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String>;

    /// Called after every turn. While it fails, it is tried again and no more records come.
    fn flush(&mut self, _: &mut Out) -> anyhow::Result<()> {
        Ok(())
    }

    /// When it needs a turn on the machine's clock, whatever its input.
    fn flush_at(&self) -> Option<Nanos> {
        None
    }

    fn has_room(&self) -> bool {
        true
    }

    /// Whether it has passed on all that it took and is not meant to keep.
    fn is_drained(&self) -> bool {
        true
    }

    /// Whether it judges silence for each input apart. It then gets [`Operator::on_clocks`] before each turn.
    fn watches_each_input(&self) -> bool {
        false
    }

    /// By sender.
    fn on_clocks(&mut self, _: &mut dyn Iterator<Item = (&str, LiveTime)>) {}

    /// On its own clock.
    fn next_timer(&self) -> Option<Nanos> {
        None
    }

    /// Does a small part of what is due by `time`.
    fn on_timer(&mut self, _time: Nanos, _: &mut Out) {}

    fn condition(&self) -> Condition {
        Condition::default()
    }

    /// Ends what it does in the background, so that its state stays as it is.
    fn close(&mut self) {}

    /// Before a move: makes its state quicker to restore.
    fn compact(&mut self) {}

    /// What [`Operator::restore`] takes to carry on from here. This is a stored format.
    fn state(&mut self) -> Vec<u8> {
        Vec::new()
    }

    /// Output that its state takes as written, and that a checkpoint therefore has to sync.
    fn written_file(&self) -> Option<File> {
        None
    }

    /// Called at most once, before any input. A sink never moves, and is given its state when it is built.
    fn restore(&mut self, _state: &[u8]) -> anyhow::Result<()> {
        Ok(())
    }

    /// About the length of [`Operator::state`], without making it.
    fn state_bytes(&self) -> u64 {
        0
    }
}

pub struct Row {
    /// Names the run of rows that `number` counts in. With it, that is the row's id.
    pub series: u64,
    pub number: u64,
    pub due: Nanos,
    pub bytes: u64,
    pub rejection: Option<BadRow>,
}

pub trait Source: Send {
    /// Reads a row if one is due, and appends its records.
    fn next(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>>;

    /// When to ask for a row again. `None` when there are no more, or it will wake the operator itself.
    fn next_due(&self, now: Nanos) -> Option<Nanos>;

    /// Those that are due and unread.
    fn overdue_rows(&self, now: Nanos) -> u64;

    /// It has given all that there was up to this moment. `None` while it has a backlog or is cut off.
    fn caught_up_until(&self, now: Nanos) -> Option<Nanos>;

    /// Has it make sure that it is not cut off, if that takes asking.
    fn probe(&self) {}

    /// Once for each time that input has gone: how many events, if that is known, and why.
    fn take_loss(&mut self) -> Option<(u64, String)> {
        None
    }

    fn finished(&self) -> bool {
        false
    }

    /// While quiesced, it gives only what it has accepted and could not get again.
    fn quiesce(&mut self, quiesced: bool);

    fn is_drained(&self) -> bool {
        true
    }

    /// If it can read ahead for urgent rows.
    fn lookahead(&mut self) -> Option<&mut dyn Lookahead> {
        None
    }

    fn condition(&self) -> Condition {
        Condition::default()
    }

    /// Its state is about to go into a checkpoint. Returns a file that has to be synced with that.
    fn on_cut(&mut self) -> Option<File> {
        None
    }

    /// That checkpoint is on disk.
    fn on_written(&mut self) {}

    /// Whether it accepts nothing until then.
    fn awaits_checkpoint(&self) -> bool {
        false
    }

    /// Accepts no more, so that its state stays as it is.
    fn close(&mut self) {}

    /// What its constructor takes to carry on from here. This is a stored format.
    fn state(&self, now: Nanos) -> Vec<u8>;
}

/// A source that can read ahead for urgent rows, while the others wait where they are.
pub trait Lookahead {
    fn can_scout(&self) -> bool;

    fn is_scouting(&self) -> bool;

    /// The next row that is due and that neither reader has seen. [`Source::next`] will give it again.
    fn scout(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>>;

    fn take_early(&mut self, row: u64, index: usize);

    /// To be asked once for each record that [`Source::next`] gives.
    fn was_taken_early(&mut self, row: u64, index: usize) -> bool;
}

pub enum Logic {
    Source(Box<dyn Source>),
    Operator(Box<dyn Operator>),
}

impl OperatorSpec {
    pub fn of(config: Config) -> OperatorSpec {
        let (name, uid) = Default::default();
        OperatorSpec { name, uid, config, files: BTreeMap::new(), senders: Vec::new() }
    }

    /// Where one of its carried files lies.
    pub fn file(&self, name: &str, context: &OperatorContext) -> anyhow::Result<PathBuf> {
        if let Some(directory) = &context.host.unpacked_files {
            return Ok(directory.join(name));
        }
        let path = self.files.get(name).and_then(|file| context.host.files.path(&file.sha256));
        path.with_context(|| format!("the pipeline does not carry {name}"))
    }
}

impl OperatorContext {
    /// For an operator that no worker runs.
    pub fn alone(host: Host) -> OperatorContext {
        OperatorContext { host: Arc::new(host), wake: Arc::new(|| {}), stopping: Shutdown::new() }
    }
}

impl Logic {
    pub fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        match self {
            _ if state.is_empty() => Ok(()),
            Logic::Source(_) => anyhow::bail!("a source cannot move"),
            Logic::Operator(operator) => operator.restore(state).context("its state cannot be restored"),
        }
    }

    pub fn state(&mut self, now: Nanos) -> Vec<u8> {
        match self {
            Logic::Source(source) => source.state(now),
            Logic::Operator(operator) => operator.state(),
        }
    }

    pub fn into_state(mut self, now: Nanos) -> Vec<u8> {
        match &mut self {
            Logic::Source(source) => source.close(),
            Logic::Operator(operator) => operator.close(),
        }
        self.state(now)
    }

    pub fn condition(&self) -> Condition {
        match self {
            Logic::Source(source) => source.condition(),
            Logic::Operator(operator) => operator.condition(),
        }
    }

    pub fn is_drained(&self) -> bool {
        match self {
            Logic::Source(source) => source.is_drained(),
            Logic::Operator(operator) => operator.is_drained(),
        }
    }
}
