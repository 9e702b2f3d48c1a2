//! An operator that is another program.
//!
//! Its state is the program's last snapshot and the records that it has handled since, so a
//! program that dies at any moment can be brought back to where it was.

mod launch;
mod program;
mod settings;

use std::{collections::VecDeque, time::Duration};

use anyhow::ensure;
use bytes::Bytes;
use launch::Launcher;
use program::Program;
use prost::Message;
use weir_mesh::Backoff;
use weir_proto::v1 as pb;
use weir_record::{
    Record,
    formats::{json, lines::LONGEST_ROW},
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Cause, Condition, Config, Input, Kind, Operator, OperatorContext,
        OperatorSpec, Out, StoredEvent,
        clock::{self, Nanos, SECOND},
        host::Host,
    },
    transforms::external::settings::ExternalSettings,
};

pub const KIND: Kind =
    Kind::new("external", "Runs a program that serves weir.v1.OperatorService", |fields| {
        settings::external(fields).map(Config::of)
    });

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
/// Snapshots are taken this often, unless that would take more than a fiftieth of the time.
const SNAPSHOT_INTERVAL: Nanos = 5 * SECOND;
const SNAPSHOT_SHARE: Nanos = 50;
const LONGEST_JOURNAL_BYTES: usize = 4 << 20;
/// A record becomes a dead letter once the program has failed on it this often when given it alone.
const MOST_STRIKES: u32 = 2;

struct Pending {
    record: Record,
    cause: Cause,
    input: pb::OperatorInput,
}

/// This is the stored form of the operator.
#[derive(Message)]
struct State {
    #[prost(bytes = "bytes", tag = "1")]
    snapshot: Bytes,
    #[prost(message, repeated, tag = "2")]
    journal: Vec<pb::ProcessRequest>,
    /// These records are not handled yet. `senders` holds the sender of each.
    #[prost(message, repeated, tag = "3")]
    pending: Vec<StoredEvent>,
    #[prost(string, repeated, tag = "4")]
    senders: Vec<String>,
}

pub struct External {
    launcher: Launcher,
    program: Option<Program>,
    snapshot: Bytes,
    /// This is when a snapshot is due. `None` means at once, as the first shows if the program has state.
    snapshot_at: Option<Nanos>,
    journal: Vec<pb::ProcessRequest>,
    journal_bytes: usize,
    pending: VecDeque<Pending>,
    pending_bytes: usize,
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
            snapshot: Bytes::new(),
            snapshot_at: None,
            journal: Vec::new(),
            journal_bytes: 0,
            pending: VecDeque::new(),
            pending_bytes: 0,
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
                self.journal.insert(1, pb::ProcessRequest { inputs });
                self.trial_batches = 1;
            }
            (Err(error), _) => {
                self.trial_batches = usize::MAX;
                for input in self.journal.remove(0).inputs {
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
        let count = if self.suspects > 0 { 1 } else { self.pending.len() };
        let batch = pb::ProcessRequest {
            inputs: self.pending.iter().take(count).map(|pending| pending.input.clone()).collect(),
        };
        let results = program.process(batch.clone()).and_then(|results| {
            ensure!(results.len() == count, "its program gave {} results for {count} records", results.len());
            Ok(results)
        });
        let results = results.inspect_err(|error| self.blame(count, error, out))?;
        self.journal_bytes += batch.encoded_len() + 64 * count;
        self.journal.push(batch);
        results.into_iter().for_each(|result| self.finish(outcome(result), out));
        self.backoff.reset();
        Ok(())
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
        let Some(Pending { record, cause, input }) = self.pending.pop_front() else { return };
        self.pending_bytes -= input.record.len();
        (self.suspects, self.strikes) = (self.suspects.saturating_sub(1), 0);
        out.caused_by(cause);
        match outcome {
            Ok(records) => records.into_iter().for_each(|record| out.push(record)),
            Err(reason) => out.reject(reason, record),
        }
    }

    fn add(&mut self, record: Record, cause: Cause, input: pb::OperatorInput) {
        self.pending_bytes += input.record.len();
        self.pending.push_back(Pending { record, cause, input });
    }
}

fn outcome(pb::OperatorResult { records, rejection }: pb::OperatorResult) -> Result<Vec<Record>, String> {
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
    fn process(&mut self, &Input { record, sender, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let input = pb::OperatorInput { record: record.json(), sender: sender.to_owned() };
        if input.record.len() > BATCH_BYTES + BATCH_BYTES / 2 {
            return Err("it is too large for a program".to_owned());
        }
        self.add(record.clone(), out.cause, input);
        Ok(())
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
            .or(self.snapshot_at.filter(|_| !self.journal.is_empty()))
    }

    fn has_room(&self) -> bool {
        self.failure.is_none() && self.pending_bytes < BATCH_BYTES
    }

    fn is_drained(&self) -> bool {
        self.pending.is_empty()
    }

    fn condition(&self) -> Condition {
        let stateless = self.snapshot.is_empty() && (self.snapshot_at.is_some() || self.journal.is_empty());
        Condition { trouble: self.failure.clone().unwrap_or_default().0, stateless, ..Condition::default() }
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
        State { snapshot: self.snapshot.clone(), journal: self.journal.clone(), pending, senders }
            .encode_to_vec()
    }

    fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        let State { snapshot, journal, pending, senders } = State::decode(state)?;
        self.journal_bytes = journal.iter().map(Message::encoded_len).sum();
        (self.snapshot, self.journal) = (snapshot, journal);
        for ((record, cause), sender) in pending.into_iter().map(StoredEvent::into_parts).zip(senders) {
            self.add(record.clone(), cause, pb::OperatorInput { record: record.json(), sender });
        }
        let running =
            self.program.take().and_then(|mut program| program.check_alive().ok().map(|()| program));
        self.program = Some(self.revive(running.map_or_else(|| self.launcher.launch(), Ok)?)?);
        Ok(())
    }

    fn state_bytes(&self) -> u64 {
        (self.snapshot.len() + self.pending_bytes) as u64
    }
}
