//! Records that a network sink has taken and not yet delivered. They are its state.

use std::{collections::VecDeque, sync::Arc};

use anyhow::Context;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use weir_model::catalog::Encoding;
use weir_record::{Record, formats::encode};

use crate::api::{
    Cause, Condition, Input, Operator, OperatorContext, Out, StoredEvent,
    background::{Job, JobStatus},
};

/// Beyond this many bytes, events wait in the sink's input, where urgent ones can pass and latency counts.
const FULL_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct QueuedRecord {
    pub sequence: u64,
    pub record: Record,
    pub cause: Cause,
}

/// This is the stored form of a buffer.
#[derive(Message)]
struct State {
    #[prost(message, repeated, tag = "1")]
    records: Vec<StoredEvent>,
    /// These are the sequence numbers of the first record, and of the first that is not delivered.
    #[prost(uint64, tag = "2")]
    first: u64,
    #[prost(uint64, tag = "3")]
    delivered: u64,
    /// The sink ran on after this state was saved, so later sequence numbers may already be used.
    #[prost(bool, tag = "4")]
    running: bool,
    #[prost(message, optional, tag = "5")]
    jump: Option<Jump>,
}

/// A jump records where the sequence numbers resumed after the last crash, and where they stood before.
#[derive(Clone, Copy, Message)]
struct Jump {
    #[prost(uint64, tag = "1")]
    to: u64,
    #[prost(uint64, tag = "2")]
    first: u64,
    #[prost(uint64, tag = "3")]
    delivered: u64,
    #[prost(uint64, tag = "4")]
    end: u64,
}

pub struct SinkBuffer {
    records: Mutex<QueuedRecords>,
    added: Notify,
    pub notice: JobStatus,
    /// This many bytes of delivered records are kept for subscribers that ask again.
    kept_bytes: usize,
}

#[derive(Default)]
struct QueuedRecords {
    queue: VecDeque<QueuedRecord>,
    first: u64,
    delivered: u64,
    bytes: usize,
    undelivered_bytes: usize,
    refused: Vec<(QueuedRecord, String)>,
    jump: Option<Jump>,
}

fn weight(queued: &QueuedRecord) -> usize {
    queued.record.size() + 96
}

impl QueuedRecords {
    fn restore(state: &[u8]) -> anyhow::Result<QueuedRecords> {
        let State { records: stored, mut first, mut delivered, running, mut jump } = State::decode(state)?;
        if running {
            // New numbers come from the clock, so that two runs from one checkpoint share none either.
            let end = first + stored.len() as u64;
            let to = jiff::Timestamp::now().as_microsecond().unsigned_abs().max(end + (1 << 32));
            jump = Some(Jump { to, first, delivered, end });
            (first, delivered) = (to, to + delivered.saturating_sub(first));
        }
        let mut records = QueuedRecords { first, jump, ..QueuedRecords::default() };
        stored
            .into_iter()
            .map(StoredEvent::into_parts)
            .for_each(|(record, cause)| records.push(record, cause));
        records.delivered = delivered.clamp(first, records.end());
        records.undelivered_bytes = records.from(records.delivered).map(weight).sum();
        Ok(records)
    }

    fn end(&self) -> u64 {
        self.first + self.queue.len() as u64
    }

    fn push(&mut self, record: Record, cause: Cause) {
        let queued = QueuedRecord { sequence: self.end(), record, cause };
        (self.bytes, self.undelivered_bytes) =
            (self.bytes + weight(&queued), self.undelivered_bytes + weight(&queued));
        self.queue.push_back(queued);
    }

    fn from(&self, sequence: u64) -> impl Iterator<Item = &QueuedRecord> {
        self.queue.range((sequence.saturating_sub(self.first) as usize).min(self.queue.len())..)
    }
}

impl SinkBuffer {
    /// Returns the sequence numbers of the first record held, the first to deliver, and the next to come.
    pub fn positions(&self) -> [u64; 3] {
        let records = self.records.lock();
        [records.first, records.delivered, records.end()]
    }

    /// Returns where to resume for a subscriber whose sequence number may be from before a crash.
    pub fn renumbered(&self, sequence: u64) -> u64 {
        let records = self.records.lock();
        let Some(Jump { to, first, delivered, end }) = records.jump.filter(|jump| sequence < jump.to) else {
            return sequence;
        };
        let known = if sequence <= end { sequence } else { delivered };
        records.first.max(to + known.saturating_sub(first))
    }

    /// Waits for records from `sequence` on. It skips those already delivered, unless `again` is set.
    pub async fn next(&self, sequence: u64, most: usize, again: bool) -> Vec<QueuedRecord> {
        loop {
            let added = self.added.notified();
            let found: Vec<QueuedRecord> = {
                let (records, mut bytes) = (self.records.lock(), 0);
                let fits = |queued: &&QueuedRecord| (bytes < FULL_BYTES, bytes += weight(queued)).0;
                let start = if again { sequence } else { sequence.max(records.delivered) };
                records.from(start).take(most).take_while(fits).cloned().collect()
            };
            if !found.is_empty() {
                return found;
            }
            added.await;
        }
    }

    pub fn delivered_before(&self, sequence: u64) {
        let mut records = self.records.lock();
        let (was_full, before) = (records.undelivered_bytes >= FULL_BYTES, records.delivered);
        records.delivered = sequence.min(records.end()).max(before);
        records.undelivered_bytes -=
            records.from(before).take((records.delivered - before) as usize).map(weight).sum::<usize>();
        while records.bytes - records.undelivered_bytes > self.kept_bytes
            && let Some(oldest) = records.queue.pop_front()
        {
            (records.first, records.bytes) = (records.first + 1, records.bytes - weight(&oldest));
        }
        if was_full || records.undelivered_bytes == 0 || !records.refused.is_empty() {
            (self.notice.wake)();
        }
    }

    /// Makes the record a dead letter. All records before it must have been delivered.
    pub fn refuse(&self, queued: QueuedRecord, reason: String) {
        let next = queued.sequence + 1;
        self.records.lock().refused.push((queued, reason));
        self.delivered_before(next);
    }
}

type StartJob = Box<dyn Fn(&Arc<SinkBuffer>) -> anyhow::Result<Job> + Send>;

pub struct BufferedSink {
    buffer: Arc<SinkBuffer>,
    start_job: StartJob,
    /// Records are stamped as this encoding needs when they are taken, so that each attempt sends the same.
    encoding: Option<Encoding>,
    job: Option<Job>,
    has_news: bool,
}

impl BufferedSink {
    pub fn start(
        kept_bytes: usize,
        state: &[u8],
        context: &OperatorContext,
        start_job: impl Fn(&Arc<SinkBuffer>) -> anyhow::Result<Job> + Send + 'static,
    ) -> anyhow::Result<BufferedSink> {
        let records = Mutex::new(QueuedRecords::restore(state).context("its state cannot be read")?);
        let notice = JobStatus::new(context.wake.clone());
        let buffer = Arc::new(SinkBuffer { records, added: Notify::new(), notice, kept_bytes });
        let job = (!context.is_standby).then(|| start_job(&buffer)).transpose()?;
        if job.is_some() {
            buffer.notice.wait_for_first_word()
        } else {
            buffer.notice.all_is_well()
        }
        Ok(BufferedSink { buffer, start_job: Box::new(start_job), encoding: None, job, has_news: false })
    }

    pub fn stamping(self, encoding: &Encoding) -> BufferedSink {
        BufferedSink { encoding: Some(encoding.clone()), ..self }
    }
}

impl Operator for BufferedSink {
    /// Only one node delivers at a time, so that a move repeats nothing.
    fn on_ownership(&mut self, epoch: Option<u64>) {
        if epoch.is_none() {
            self.job = None;
        } else if self.job.is_none() {
            let started = (self.start_job)(&self.buffer);
            self.job = started.inspect_err(|error| self.buffer.notice.trouble(format!("{error:#}"))).ok();
        }
    }

    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String> {
        let stamped = self.encoding.as_ref().and_then(|encoding| encode::stamped(encoding, input.record));
        self.buffer.records.lock().push(stamped.unwrap_or_else(|| input.record.clone()), out.cause);
        self.has_news = true;
        Ok(())
    }

    fn flush(&mut self, out: &mut Out) -> anyhow::Result<()> {
        if std::mem::take(&mut self.has_news) {
            self.buffer.added.notify_waiters();
        }
        for (queued, reason) in std::mem::take(&mut self.buffer.records.lock().refused) {
            out.caused_by(queued.cause);
            out.reject(reason, queued.record);
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.buffer.records.lock().undelivered_bytes < FULL_BYTES
    }

    fn is_drained(&self) -> bool {
        let records = self.buffer.records.lock();
        records.undelivered_bytes == 0 && records.refused.is_empty()
    }

    fn condition(&self) -> Condition {
        self.buffer.notice.condition()
    }

    fn close(&mut self) {
        self.job = None;
    }

    fn state(&mut self) -> Vec<u8> {
        let records = self.buffer.records.lock();
        // What has been refused and not yet reported is simply tried again.
        let all = records.queue.iter().chain(records.refused.iter().map(|(queued, _)| queued));
        let all = all.map(|queued| StoredEvent::new(&queued.record, queued.cause)).collect();
        let QueuedRecords { first, delivered, jump, .. } = *records;
        State { records: all, first, delivered, running: self.job.is_some(), jump }.encode_to_vec()
    }
}
