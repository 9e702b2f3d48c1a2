//! What a worker asks of every source and every other operator, and what it gives them.

pub mod background;
pub mod clock;
pub mod delivered;
pub mod event_time;
pub mod fsync;
pub mod host;
mod kind;
pub mod output;
pub mod paths;
pub mod probe;
pub mod ring;
pub mod sandbox;
pub mod state;

use std::{collections::BTreeMap, fs::File, path::PathBuf, sync::Arc};

use anyhow::Context;
use clock::Nanos;
use host::Host;
pub use kind::{Build, BuildArgs, Config, Kind};
pub use output::*;
use weir_mesh::Shutdown;
pub use weir_model::catalog::Manual;
use weir_proto::v1 as pb;
use weir_record::{Record, formats::BadRow};

/// A spec holds everything that an operator is built from.
#[derive(Clone, Debug, PartialEq)]
pub struct OperatorSpec {
    pub name: String,
    /// This is the deployment's name.
    pub pipeline: String,
    /// This is the deployment's uid.
    pub uid: String,
    /// This is the generation in which the operator last started afresh.
    pub incarnation: u64,
    pub config: Config,
    pub files: BTreeMap<String, pb::CarriedFile>,
    /// A join gets the operators that feed it here, in the order of their streams.
    pub senders: Vec<String>,
}

#[derive(Clone)]
pub struct OperatorContext {
    pub host: Arc<Host>,
    /// Calling this gives the operator a turn. Any thread may call it.
    pub wake: Arc<dyn Fn() + Send + Sync>,
    /// This is cancelled when the operator must stop, so that it does not keep waiting for a program.
    pub stopping: Shutdown,
    pub store: state::State,
    /// The operator is built ahead of a move, so it must not reach out before it has a turn.
    pub is_standby: bool,
}

/// A condition is what users are told about a running operator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Condition {
    /// This says what the operator is waiting for. It is empty when all is well.
    pub trouble: String,
    pub address: String,
    /// This says what is wrong although the operator works.
    pub warning: String,
    /// This is set if the operator's external program has no state to save.
    pub stateless: bool,
    /// It has state that belongs to no key, so its keys cannot go to other replicas.
    pub is_indivisible: bool,
}

pub struct Input<'a> {
    pub record: &'a Record,
    pub sender: &'a str,
    /// The time is on the operator's own clock, which stands still while the operator moves or is stopped. It
    /// also stands still during an outage of any input, unless the operator watches each input separately.
    pub time: Nanos,
}

/// This is a reading of a clock that runs only while an input is known to be live and caught up.
#[derive(Clone, Copy, Debug)]
pub struct LiveTime {
    /// The input is confirmed live up to this time, so silence is measured up to here.
    pub vouched: Nanos,
    /// The silence after an event that comes now starts here, since the latest moments are not yet confirmed.
    pub now: Nanos,
    /// The input is cut off or behind.
    pub is_stalled: bool,
}

/// Every operator that takes input implements this trait.
pub trait Operator: Send {
    /// The error is the reason for rejecting the record, which then changes no state.
    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String>;

    /// The worker calls this after every turn. While it fails, it is tried again and no more records come.
    fn flush(&mut self, _: &mut Out) -> anyhow::Result<()> {
        Ok(())
    }

    /// Returns when the operator needs a turn, on the machine's clock, even if no input comes.
    fn flush_at(&self) -> Option<Nanos> {
        None
    }

    /// Returns whether a call may wait for another process. Other operators then run on another thread.
    fn may_block(&self) -> bool {
        false
    }

    fn has_room(&self) -> bool {
        true
    }

    /// Returns whether the operator has passed on all that it took and is not meant to keep.
    fn is_drained(&self) -> bool {
        true
    }

    /// Returns whether it times each input separately. If so, it gets [`Operator::on_clocks`].
    fn watches_each_input(&self) -> bool {
        false
    }

    /// Takes each sender's name and live clock as of `time`. With many inputs, some turns go without this.
    fn on_clocks(&mut self, _time: Nanos, _: &mut dyn Iterator<Item = (&str, LiveTime)>) {}

    /// Returns when the next timer is due, on the operator's own clock.
    fn next_timer(&self) -> Option<Nanos> {
        None
    }

    /// Does a small part of what is due by `time`. Returns whether that has changed its state or made output.
    fn on_timer(&mut self, _time: Nanos, _: &mut Out) -> bool {
        false
    }

    /// No more input will come, so it closes a few of its windows. Returns false once none is left.
    fn on_end(&mut self, _: &mut Out) -> bool {
        false
    }

    fn condition(&self) -> Condition {
        Condition::default()
    }

    /// Runs before every turn with the operator's epoch, and with `None` while another node might have it too.
    fn on_ownership(&mut self, _epoch: Option<u64>) {}

    /// Returns how far its output had got in the last [`Operator::state`].
    fn saved_position(&self) -> u64 {
        0
    }

    /// No node will ever take it back before this [`Operator::saved_position`].
    fn on_safe(&mut self, _position: u64) {}

    /// Ends what it does in the background, so that its state stays as it is.
    fn close(&mut self) {}

    /// Makes the state quicker to restore, ahead of a move.
    fn compact(&mut self) {}

    /// Puts its changes into its store, and returns what else [`Operator::restore`] takes to carry on from here.
    /// Both are stored formats.
    fn state(&mut self) -> Vec<u8> {
        Vec::new()
    }

    /// Carries on from `state` and from what its store holds now. This runs before any input. A sink gets its
    /// state when it is built.
    fn restore(&mut self, _state: &[u8]) -> anyhow::Result<()> {
        Ok(())
    }

    /// Runs after every turn. Keeps what it has at hand of its store within bounds, and returns the size of that.
    fn tend(&mut self) -> u64 {
        0
    }

    /// Estimates the length of [`Operator::state`] without encoding it.
    fn state_bytes(&self) -> u64 {
        0
    }

    /// Describes what it holds for some keys.
    fn show(&mut self, _: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        Ok(Vec::new())
    }

    /// Returns the operator as a [`Transactional`] sink, if it is one.
    fn transactional(&mut self) -> Option<&mut dyn Transactional> {
        None
    }
}

/// Such a sink delivers each event exactly once, by committing its position with its output.
///
/// Its position is its state at the last checkpoint, and the [`Cause::receipt`] of each event that it has delivered
/// since. Whatever crashes, it must find a receipt if and only if the target has that event. The worker then gives
/// it those events no second time, in whatever order they come again.
pub trait Transactional {
    /// Returns, once, the receipts that were committed after the state that the sink was built from.
    fn take_receipts(&mut self) -> Vec<u64>;

    /// The sink's state is about to go into a checkpoint. Returns a file that has to be synced with it.
    fn on_cut(&mut self) -> Option<File>;

    /// That checkpoint is on disk, so the receipts from before it can go.
    fn on_written(&mut self);
}

pub struct Row {
    /// This names the run of rows that `number` counts in. The two together are the row's id.
    pub series: u64,
    pub number: u64,
    pub due: Nanos,
    pub bytes: u64,
    pub rejection: Option<BadRow>,
}

pub trait Source: Send {
    /// Reads a row if one is due, and appends its records.
    fn next(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>>;

    /// Returns when to ask again, or `None` if no rows remain or the source will wake the operator.
    fn next_due(&self, now: Nanos) -> Option<Nanos>;

    /// Returns how many rows are due and unread.
    fn overdue_rows(&self, now: Nanos) -> u64;

    /// Returns the moment up to which all input has been read, or `None` during a backlog or an outage.
    fn caught_up_until(&self, now: Nanos) -> Option<Nanos>;

    /// Makes the source check that it is not cut off, if it has to ask a peer to know that.
    fn probe(&self) {}

    /// Returns whether the order of its rows is left to chance, so that a crash could change it.
    fn interleaves(&self) -> bool {
        false
    }

    /// Reports each loss of input once: how many events were lost, if that is known, and why.
    fn take_loss(&mut self) -> Option<(u64, String)> {
        None
    }

    fn finished(&self) -> bool {
        false
    }

    /// While quiesced, the source gives only what it has accepted and could not get again.
    fn quiesce(&mut self, quiesced: bool);

    fn is_drained(&self) -> bool {
        true
    }

    /// Returns the source as a [`Lookahead`], if it can read ahead for urgent rows.
    fn lookahead(&mut self) -> Option<&mut dyn Lookahead> {
        None
    }

    fn condition(&self) -> Condition {
        Condition::default()
    }

    /// The source's state is about to go into a checkpoint. Returns a file that has to be synced with it.
    fn on_cut(&mut self) -> Option<File> {
        None
    }

    /// The checkpoint that [`Source::on_cut`] announced is now on disk.
    fn on_written(&mut self) {}

    /// Returns whether the source needs a checkpoint before it accepts any input.
    fn awaits_checkpoint(&self) -> bool {
        false
    }

    /// Stops accepting input, so that the state stays as it is.
    fn close(&mut self) {}

    /// Returns what the source's constructor takes to carry on from here. This is a stored format.
    fn state(&self, now: Nanos) -> Vec<u8>;
}

/// Such a source can read ahead for urgent rows, while the other rows wait where they are.
pub trait Lookahead {
    fn can_scout(&self) -> bool;

    fn is_scouting(&self) -> bool;

    /// Reads the next due row that neither reader has seen. [`Source::next`] will give it again.
    fn scout(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>>;

    fn take_early(&mut self, row: u64, index: usize);

    /// Returns whether some record was taken early that [`Source::next`] has yet to give.
    fn has_taken_early(&self) -> bool;

    /// While any was, call this once for each record that [`Source::next`] gives.
    fn was_taken_early(&mut self, row: u64, index: usize) -> bool;
}

pub enum BuiltOperator {
    Source(Box<dyn Source>),
    Operator(Box<dyn Operator>),
}

impl OperatorSpec {
    pub fn of(config: Config) -> OperatorSpec {
        let (name, pipeline, uid) = Default::default();
        OperatorSpec {
            name,
            pipeline,
            uid,
            incarnation: 0,
            config,
            files: BTreeMap::new(),
            senders: Vec::new(),
        }
    }

    /// Returns the path of one of the operator's carried files.
    pub fn file(&self, name: &str, context: &OperatorContext) -> anyhow::Result<PathBuf> {
        if let Some(directory) = &context.host.unpacked_files {
            return Ok(directory.join(name));
        }
        let path = self.files.get(name).and_then(|file| context.host.files.path(&file.sha256));
        path.with_context(|| format!("the pipeline does not carry {name}"))
    }
}

impl OperatorContext {
    /// Makes a context for an operator that runs outside a worker.
    pub fn alone(host: Host) -> OperatorContext {
        let store = state::MemoryStore::default().shared();
        OperatorContext {
            host: Arc::new(host),
            wake: Arc::new(|| {}),
            stopping: Shutdown::new(),
            store,
            is_standby: false,
        }
    }
}

impl BuiltOperator {
    pub fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        match self {
            BuiltOperator::Source(_) => anyhow::bail!("a source gets its state when it is built"),
            BuiltOperator::Operator(operator) => {
                operator.restore(state).context("its state cannot be restored")
            }
        }
    }

    pub fn state(&mut self, now: Nanos) -> Vec<u8> {
        match self {
            BuiltOperator::Source(source) => source.state(now),
            BuiltOperator::Operator(operator) => operator.state(),
        }
    }

    pub fn into_state(mut self, now: Nanos) -> Vec<u8> {
        match &mut self {
            BuiltOperator::Source(source) => source.close(),
            BuiltOperator::Operator(operator) => operator.close(),
        }
        self.state(now)
    }

    pub fn condition(&self) -> Condition {
        match self {
            BuiltOperator::Source(source) => source.condition(),
            BuiltOperator::Operator(operator) => operator.condition(),
        }
    }

    pub fn is_drained(&self) -> bool {
        match self {
            BuiltOperator::Source(source) => source.is_drained(),
            BuiltOperator::Operator(operator) => operator.is_drained(),
        }
    }
}
