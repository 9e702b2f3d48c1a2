//! An operator that is another program.
//!
//! Its state is the program's last snapshot and the records that it has handled since, so a program that dies at
//! any moment can be brought back to where it was. With a `key`, Weir also holds state for the program.

mod keys;
pub(crate) mod launch;
mod pace;
pub(crate) mod program;
pub(crate) mod settings;

use std::{collections::VecDeque, time::Duration};

use anyhow::ensure;
use bytes::Bytes;
use keys::{Held, Lent};
use launch::Launcher;
use program::Program;
use prost::Message;
use weir_mesh::Backoff;
use weir_proto::v1 as pb;
use weir_record::{
    Record, Value,
    formats::{json, lines::LONGEST_ROW},
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Cause, Condition, Config, Input, Kind, Manual, Operator,
        OperatorContext, OperatorSpec, Out, StoredEvent,
        clock::{self, Nanos, SECOND},
        host::Host,
        state::{key_hash, texts_of},
    },
    transforms::external::settings::ExternalSettings,
    transforms::keyed::{Key, Keyed, write_key},
};

pub const KIND: Kind =
    Kind::new("external", "Runs a program that serves weir.v1.OperatorService", |fields| {
        settings::external(fields).map(Config::of)
    })
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Runs a program of yours, in any language that has gRPC. Weir starts it, feeds it records, \
        restarts it if it dies, and moves it with its files and its state. [External \
        operators](../external-operators.md) explains how to write one. An agent runs only the programs \
        that its `--allow-program` names.\n\n\
        Only `files` travel with the operator. The interpreter, its packages and the secrets must be on \
        every node that it may use, so confine it with `allow` if they are not. The planner does not \
        know about them, and a move to a node that lacks them fails and is undone.\n\n\
        An update of `files`, `settings`, `secrets` or `timeout` restores the old state into the new \
        program, so new code must be able to read it. An update of `command`, or of a `key` that was \
        already set, starts the program afresh, and needs `--drop-state` if it has any state.",
    example: "command: [python3, peak.py]\n\
        files: [peak.py]\n\
        secrets: {API_KEY: {env: WEIR_SECRET_LOOKUP}}",
    settings: &[
        (
            "key",
            "The fields for each of whose values Weir holds [a state and a \
            timer](../external-operators.md#keys-and-timers), and by which replicas divide the records. \
            A record that lacks the key is rejected.",
        ),
        (
            "timeout",
            "The longest that one batch of up to 1,024 records may take. The default is `10s`, and the \
            most is `60s`, because a move waits for the batch.",
        ),
    ],
};

impl Build for ExternalSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(External::start(self, args.spec, args.context)?))
    }

    fn check_on_node(&self, operator: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        launch::find_program(self, &operator.files, host)?;
        self.secrets.values().try_for_each(|secret| host.secret(secret).map(drop))
    }

    /// Only the program can read its files.
    fn check_carried_files(&self, _: &BuildArgs) -> anyhow::Result<()> {
        Ok(())
    }
}

const BATCH_BYTES: usize = 1 << 20;
/// One more record of the largest size, with the largest state, still fits in a request of 3 MiB.
const KEYED_BATCH_BYTES: usize = 384 << 10;
/// Snapshots are taken this often, unless that would take more than a fiftieth of the time.
const SNAPSHOT_INTERVAL: Nanos = 5 * SECOND;
const SNAPSHOT_SHARE: Nanos = 50;
const LONGEST_JOURNAL_BYTES: usize = 4 << 20;
/// A record becomes a dead letter once the program has failed on it this often when given it alone.
const MOST_STRIKES: u32 = 2;

/// For a timer, the record has the fields of its key.
struct Pending {
    record: Record,
    cause: Cause,
    input: pb::OperatorInput,
    key: Option<Key>,
}

/// This is the stored form of the operator.
#[derive(Message)]
struct State {
    #[prost(bytes = "bytes", tag = "1")]
    snapshot: Bytes,
    #[prost(message, repeated, tag = "2")]
    journal: Vec<pb::ProcessRequest>,
    /// These records are not handled yet. `senders` holds the sender of each, or nothing for a timer.
    #[prost(message, repeated, tag = "3")]
    pending: Vec<StoredEvent>,
    #[prost(string, repeated, tag = "4")]
    senders: Vec<String>,
    #[prost(int64, tag = "5")]
    time: Nanos,
}

pub struct External {
    launcher: Launcher,
    program: Option<Program>,
    key_fields: Vec<String>,
    keys: Keyed<Held>,
    /// This is the operator's clock at the last record or timer, and the machine's clock then.
    time: Nanos,
    timed_at: Nanos,
    /// The program has left state with Weir.
    uses_keys: bool,
    snapshot: Bytes,
    /// This is when a snapshot is due. `None` means at once, as the first shows if the program has state.
    snapshot_at: Option<Nanos>,
    journal: Vec<pb::ProcessRequest>,
    journal_bytes: usize,
    pending: VecDeque<Pending>,
    pending_bytes: usize,
    pace: pace::Pace,
    /// This many of the pending records were in a batch that failed. They are tried one at a time.
    suspects: usize,
    strikes: u32,
    /// Snapshots have failed this often in a row. The next is tried after `trial_batches` batches.
    failed_snapshots: u32,
    trial_batches: usize,
    backoff: Backoff,
    /// This says why the program is not running, and when to start it again.
    failure: Option<(String, Nanos)>,
}

impl External {
    pub fn start(
        config: &ExternalSettings,
        spec: &OperatorSpec,
        context: &OperatorContext,
    ) -> anyhow::Result<External> {
        let mut external = External {
            launcher: Launcher::new(config, spec, context)?,
            program: None,
            key_fields: config.key.clone(),
            keys: Keyed::new(&context.store, 0, u64::MAX, None),
            time: 0,
            timed_at: clock::now(),
            uses_keys: false,
            snapshot: Bytes::new(),
            snapshot_at: None,
            journal: Vec::new(),
            journal_bytes: 0,
            pending: VecDeque::new(),
            pending_bytes: 0,
            pace: pace::Pace::default(),
            suspects: 0,
            strikes: 0,
            failed_snapshots: 0,
            trial_batches: usize::MAX,
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(10)),
            failure: None,
        };
        external.program = Some(external.revive(external.launcher.launch()?)?);
        Ok(external)
    }

    fn revive(&self, mut program: Program) -> anyhow::Result<Program> {
        program.restore(self.snapshot.clone())?;
        self.journal.iter().try_for_each(|batch| program.process(batch.clone()).map(drop))?;
        Ok(program)
    }

    fn take_snapshot(&mut self, program: &mut Program) -> anyhow::Result<()> {
        let started = clock::now();
        let snapshot = program.snapshot();
        self.failed_snapshots = if snapshot.is_ok() { 0 } else { self.failed_snapshots + 1 };
        self.snapshot = snapshot?;
        (self.journal, self.journal_bytes) = (Vec::new(), 0);
        self.snapshot_at =
            Some(clock::now() + SNAPSHOT_INTERVAL.max((clock::now() - started) * SNAPSHOT_SHARE));
        Ok(())
    }

    /// Takes one step of a binary search for a record in the journal after which no snapshot can be made.
    /// That record becomes a dead letter, and the state goes on as if it had not come.
    fn weed(&mut self, out: &mut Out) -> anyhow::Result<()> {
        let mut program = self.launcher.launch()?;
        program.restore(self.snapshot.clone())?;
        // A program that cannot make any snapshot says nothing about a record.
        program.snapshot()?;
        let count = self.trial_batches.min(self.journal.len());
        self.journal[..count].iter().try_for_each(|batch| program.process(batch.clone()).map(drop))?;
        match (program.snapshot(), self.journal.first().map_or(0, |batch| batch.inputs.len())) {
            (Ok(snapshot), _) => (self.snapshot, _) = (snapshot, self.journal.drain(..count)),
            (Err(error), _) if count == 0 || self.launcher.is_stopping() => return Err(error),
            (Err(_), _) if count > 1 => self.trial_batches = count / 2,
            (Err(_), records @ 2..) => {
                let inputs = self.journal[0].inputs.split_off(records / 2);
                self.journal.insert(1, pb::ProcessRequest { inputs, states: self.journal[0].states.clone() });
                self.trial_batches = 1;
            }
            (Err(error), _) => {
                self.trial_batches = usize::MAX;
                for input in self.journal.remove(0).inputs.into_iter().filter(|input| !input.is_timer) {
                    let id = (xxh3_64(input.record.as_bytes()), xxh3_64(&self.snapshot) >> 16);
                    out.cause.born = clock::now();
                    out.given_up_on(id);
                    out.reject(
                        format!("after this record, {error:#}"),
                        json::parse(&input.record).map_err(anyhow::Error::msg)?,
                    );
                }
            }
        }
        self.journal_bytes = self.journal.iter().map(Message::encoded_len).sum();
        if self.journal.is_empty() {
            (self.failed_snapshots, self.trial_batches) = (0, usize::MAX);
        }
        Ok(())
    }

    fn work(&mut self, out: &mut Out) -> anyhow::Result<()> {
        if self.failed_snapshots >= MOST_STRIKES {
            self.failure = Some((
                "its program cannot make a snapshot, so its last records are being tried".to_owned(),
                clock::now(),
            ));
            return self.weed(out);
        }
        let mut program = match self.program.take() {
            Some(program) => program,
            None => self.revive(self.launcher.launch()?)?,
        };
        program.check_alive()?;
        while !self.pending.is_empty() {
            self.handle_batch(&mut program, out)?;
        }
        let is_long = self.journal_bytes > LONGEST_JOURNAL_BYTES.max(self.snapshot.len());
        if is_long || (!self.journal.is_empty() && Some(clock::now()) >= self.snapshot_at) {
            self.take_snapshot(&mut program)?;
        }
        (self.program, self.failure) = (Some(program), None);
        Ok(())
    }

    fn handle_batch(&mut self, program: &mut Program, out: &mut Out) -> anyhow::Result<()> {
        let mut lent = Lent::default();
        let outcome = self.gather(&mut lent).and_then(|batch| {
            let (count, started) = (batch.inputs.len(), clock::now());
            let answer =
                program.process(batch.clone()).and_then(|pb::ProcessResponse { results, changes }| {
                    let least = if self.key_fields.is_empty() { count } else { 1 };
                    let given = results.len();
                    ensure!(
                        (least..=count).contains(&given),
                        "its program gave {given} results for {count} records"
                    );
                    self.pace.on_call(given, clock::now() - started);
                    lent.change(&changes, self.time)?;
                    self.uses_keys |= !changes.is_empty();
                    Ok(results)
                });
            Ok((batch, answer.inspect_err(|error| self.blame(count, error, out))?))
        });
        lent.give_back(&mut self.keys);
        let (mut batch, results) = outcome?;
        batch.inputs.truncate(results.len());
        // A program that has shown that it keeps all its state with Weir needs nothing to be replayed.
        if !(self.uses_keys && self.snapshot.is_empty() && self.snapshot_at.is_some()) {
            self.journal_bytes += batch.encoded_len() + 64 * results.len();
            self.journal.push(batch);
        }
        results.into_iter().for_each(|result| self.finish(outcome_of(result), out));
        self.backoff.reset();
        Ok(())
    }

    /// Makes a request of the first pending records, and of the state of their keys.
    fn gather(&mut self, lent: &mut Lent) -> anyhow::Result<pb::ProcessRequest> {
        let (mut inputs, mut bytes) = (Vec::new(), 0);
        for Pending { input, key, .. } in
            self.pending.iter().take(if self.suspects > 0 { 1 } else { usize::MAX })
        {
            let (state, state_bytes) =
                key.as_ref().map_or(Ok((0, 0)), |key| lent.add(&mut self.keys, key))?;
            inputs.push(pb::OperatorInput { state, ..input.clone() });
            bytes += input.record.len() + state_bytes;
            if key.is_some() && bytes >= KEYED_BATCH_BYTES {
                break;
            }
        }
        Ok(pb::ProcessRequest { inputs, states: lent.states(self.time) })
    }

    fn blame(&mut self, count: usize, error: &anyhow::Error, out: &mut Out) {
        if !self.launcher.is_stopping() {
            self.strikes += u32::from(self.suspects > 0);
            self.suspects = self.suspects.max(count);
        }
        if self.strikes >= MOST_STRIKES {
            self.finish(Err(format!("on this record, {error:#}")), out);
        }
    }

    /// Emits the outcome of the first pending record.
    fn finish(&mut self, outcome: Result<Vec<Record>, String>, out: &mut Out) {
        let Some(Pending { record, cause, input, .. }) = self.pending.pop_front() else { return };
        self.pending_bytes -= input.record.len();
        (self.suspects, self.strikes) = (self.suspects.saturating_sub(1), 0);
        out.caused_by(cause);
        match outcome {
            Ok(records) => records.into_iter().for_each(|record| out.push(record)),
            Err(reason) => out.reject(reason, record),
        }
    }

    /// Queues a record, or a timer if there is no sender.
    fn add(&mut self, record: Record, cause: Cause, sender: String) -> Result<(), String> {
        let is_timer = sender.is_empty() && !self.key_fields.is_empty();
        let text = if is_timer { String::new() } else { record.json() };
        if text.len() > BATCH_BYTES + BATCH_BYTES / 2 {
            return Err("it is too large for a program".to_owned());
        }
        let mut key = Vec::new();
        write_key(&self.key_fields, &record, &mut key)?;
        self.pending_bytes += text.len();
        let input = pb::OperatorInput { record: text, sender, state: 0, is_timer };
        self.pending.push_back(Pending { record, cause, input, key: (!key.is_empty()).then(|| key.into()) });
        Ok(())
    }
}

fn outcome_of(pb::OperatorResult { records, rejection }: pb::OperatorResult) -> Result<Vec<Record>, String> {
    let parse = |text: &String| match text.len() {
        ..=LONGEST_ROW => {
            json::parse(text).map_err(|reason| format!("its program's output is unusable: {reason}"))
        }
        _ => Err("its program made a record larger than 1 MiB".to_owned()),
    };
    if rejection.is_empty() { records.iter().map(parse).collect() } else { Err(rejection) }
}

impl Operator for External {
    fn may_block(&self) -> bool {
        true
    }
    fn process(&mut self, &Input { record, sender, time }: &Input, out: &mut Out) -> Result<(), String> {
        (self.time, self.timed_at) = (time, clock::now());
        self.add(record.clone(), out.cause, sender.to_owned())
    }

    /// A timer waits for the records before it, since they may change it.
    fn next_timer(&self) -> Option<Nanos> {
        self.keys.next_timer().filter(|_| self.pending.back().is_none_or(|last| last.input.is_timer))
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) -> bool {
        let Some((key, _)) = self.keys.next_due(time) else { return false };
        let Ok(Some(mut held)) = self.keys.take(&key) else { return false };
        out.given_up_on((key_hash(&key), held.timer.take().unwrap_or_default() as u64));
        if !held.is_empty() {
            self.keys.put(&key, held, 0);
        }
        let texts = texts_of(&key);
        let fields =
            self.key_fields.iter().zip(&texts).map(|(name, text)| (name.as_str(), Value::Text(text)));
        (self.time, self.timed_at) = (self.time.max(time), clock::now());
        self.add(fields.collect(), out.cause, String::new()).is_ok()
    }

    fn flush(&mut self, out: &mut Out) -> anyhow::Result<()> {
        if self.failure.as_ref().is_none_or(|(_, retry_at)| *retry_at <= clock::now())
            && let Err(error) = self.work(out)
        {
            let retry_at = clock::now() + self.backoff.next_wait().as_nanos() as Nanos;
            self.failure = Some((format!("{error:#}; it will start again"), retry_at));
        }
        Ok(())
    }

    fn flush_at(&self) -> Option<Nanos> {
        self.failure
            .as_ref()
            .map(|(_, retry_at)| *retry_at)
            .or(self.pending.front().map(|_| 0))
            .or(self.snapshot_at.filter(|_| !self.journal.is_empty()))
    }

    fn has_room(&self) -> bool {
        self.failure.is_none()
            && self.pending_bytes < BATCH_BYTES
            && self.pending.len() < self.pace.most_records
    }

    fn is_drained(&self) -> bool {
        self.pending.is_empty()
    }

    fn condition(&self) -> Condition {
        let has_own_state =
            !self.snapshot.is_empty() || (self.snapshot_at.is_none() && !self.journal.is_empty());
        let (trouble, stateless) =
            (self.failure.clone().unwrap_or_default().0, !has_own_state && self.keys.len() == 0);
        Condition { trouble, stateless, is_indivisible: !self.snapshot.is_empty(), ..Condition::default() }
    }

    fn close(&mut self) {
        self.compact();
    }

    fn compact(&mut self) {
        // If this fails, the journal still leads to the same state.
        if let Some(mut program) = self.program.take_if(|_| !self.journal.is_empty()) {
            self.program = self.take_snapshot(&mut program).ok().map(|()| program);
        }
    }

    fn state(&mut self) -> Vec<u8> {
        let pending = self
            .pending
            .iter()
            .map(|pending| (StoredEvent::new(&pending.record, pending.cause), pending.input.sender.clone()));
        let (pending, senders) = pending.unzip();
        self.keys.save();
        State {
            snapshot: self.snapshot.clone(),
            journal: self.journal.clone(),
            pending,
            senders,
            time: self.time,
        }
        .encode_to_vec()
    }

    fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        self.keys.reload(true);
        if state.is_empty() {
            return Ok(());
        }
        let State { snapshot, journal, pending, senders, time } = State::decode(state)?;
        (self.time, self.timed_at) = (time, clock::now());
        self.journal_bytes = journal.iter().map(Message::encoded_len).sum();
        (self.snapshot, self.journal) = (snapshot, journal);
        for ((record, cause), sender) in pending.into_iter().map(StoredEvent::into_parts).zip(senders) {
            // An update may have given it a key that this record lacks. It is then handled without one.
            if self.add(record.clone(), cause, sender.clone()).is_err() {
                let input = pb::OperatorInput { record: record.json(), sender, ..Default::default() };
                self.pending_bytes += input.record.len();
                self.pending.push_back(Pending { record, cause, input, key: Some(Key::new()) });
            }
        }
        let running =
            self.program.take().and_then(|mut program| program.check_alive().ok().map(|()| program));
        self.program = Some(self.revive(running.map_or_else(|| self.launcher.launch(), Ok)?)?);
        Ok(())
    }

    fn state_bytes(&self) -> u64 {
        (self.snapshot.len() + self.pending_bytes) as u64
    }

    fn tend(&mut self) -> u64 {
        self.keys.tend()
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.keys.show(query, |held| held.describe(self.time + (clock::now() - self.timed_at)))
    }
}
