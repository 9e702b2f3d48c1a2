//! Records that a network sink has taken and not yet delivered. They are its state.

use std::{collections::VecDeque, sync::Arc};

use anyhow::Context;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use weir_record::Record;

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
    parcels: Vec<StoredEvent>,
    /// These are the sequence numbers of the first parcel, and of the first that is not delivered.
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
    parcels: Mutex<QueuedRecords>,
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

fn weight(parcel: &QueuedRecord) -> usize {
    parcel.record.0.len() + 96
}

impl QueuedRecords {
    fn restore(state: &[u8]) -> anyhow::Result<QueuedRecords> {
        let State { parcels: stored, mut first, mut delivered, running, mut jump } = State::decode(state)?;
        if running {
            // New numbers come from the clock, so that two runs from one checkpoint share none either.
            let end = first + stored.len() as u64;
            let to = jiff::Timestamp::now().as_microsecond().unsigned_abs().max(end + (1 << 32));
            jump = Some(Jump { to, first, delivered, end });
            (first, delivered) = (to, to + delivered.saturating_sub(first));
        }
        let mut parcels = QueuedRecords { first, jump, ..QueuedRecords::default() };
        stored
            .into_iter()
            .map(StoredEvent::into_parts)
            .for_each(|(record, cause)| parcels.push(record, cause));
        parcels.delivered = delivered.clamp(first, parcels.end());
        parcels.undelivered_bytes = parcels.from(parcels.delivered).map(weight).sum();
        Ok(parcels)
    }

    fn end(&self) -> u64 {
        self.first + self.queue.len() as u64
    }

    fn push(&mut self, record: Record, cause: Cause) {
        let parcel = QueuedRecord { sequence: self.end(), record, cause };
        (self.bytes, self.undelivered_bytes) =
            (self.bytes + weight(&parcel), self.undelivered_bytes + weight(&parcel));
        self.queue.push_back(parcel);
    }

    fn from(&self, sequence: u64) -> impl Iterator<Item = &QueuedRecord> {
        self.queue.range((sequence.saturating_sub(self.first) as usize).min(self.queue.len())..)
    }
}

impl SinkBuffer {
    /// Returns the sequence numbers of the first record held, the first to deliver, and the next to come.
    pub fn positions(&self) -> [u64; 3] {
        let parcels = self.parcels.lock();
        [parcels.first, parcels.delivered, parcels.end()]
    }

    /// Returns where to resume for a subscriber whose sequence number may be from before a crash.
    pub fn renumbered(&self, sequence: u64) -> u64 {
        let parcels = self.parcels.lock();
        let Some(Jump { to, first, delivered, end }) = parcels.jump.filter(|jump| sequence < jump.to) else {
            return sequence;
        };
        let known = if sequence <= end { sequence } else { delivered };
        parcels.first.max(to + known.saturating_sub(first))
    }

    /// Waits for records from `sequence` on. It skips those already delivered, unless `again` is set.
    pub async fn next(&self, sequence: u64, most: usize, again: bool) -> Vec<QueuedRecord> {
        loop {
            let added = self.added.notified();
            let found: Vec<QueuedRecord> = {
                let (parcels, mut bytes) = (self.parcels.lock(), 0);
                let fits = |parcel: &&QueuedRecord| (bytes < FULL_BYTES, bytes += weight(parcel)).0;
                let start = if again { sequence } else { sequence.max(parcels.delivered) };
                parcels.from(start).take(most).take_while(fits).cloned().collect()
            };
            if !found.is_empty() {
                return found;
            }
            added.await;
        }
    }

    pub fn delivered_before(&self, sequence: u64) {
        let mut parcels = self.parcels.lock();
        let (was_full, before) = (parcels.undelivered_bytes >= FULL_BYTES, parcels.delivered);
        parcels.delivered = sequence.min(parcels.end()).max(before);
        parcels.undelivered_bytes -=
            parcels.from(before).take((parcels.delivered - before) as usize).map(weight).sum::<usize>();
        while parcels.bytes - parcels.undelivered_bytes > self.kept_bytes
            && let Some(oldest) = parcels.queue.pop_front()
        {
            (parcels.first, parcels.bytes) = (parcels.first + 1, parcels.bytes - weight(&oldest));
        }
        if was_full || parcels.undelivered_bytes == 0 || !parcels.refused.is_empty() {
            (self.notice.wake)();
        }
    }

    /// Makes the record a dead letter. All records before it must have been delivered.
    pub fn refuse(&self, parcel: QueuedRecord, reason: String) {
        let next = parcel.sequence + 1;
        self.parcels.lock().refused.push((parcel, reason));
        self.delivered_before(next);
    }
}

pub struct BufferedSink {
    buffer: Arc<SinkBuffer>,
    job: Option<Job>,
    has_news: bool,
}

impl BufferedSink {
    pub fn start(
        kept_bytes: usize,
        state: &[u8],
        context: &OperatorContext,
        job: impl FnOnce(&Arc<SinkBuffer>) -> anyhow::Result<Job>,
    ) -> anyhow::Result<BufferedSink> {
        let parcels = Mutex::new(QueuedRecords::restore(state).context("its state cannot be read")?);
        let notice = JobStatus::new(context.wake.clone());
        let buffer = Arc::new(SinkBuffer { parcels, added: Notify::new(), notice, kept_bytes });
        let job = Some(job(&buffer)?);
        buffer.notice.wait_for_first_word();
        Ok(BufferedSink { buffer, job, has_news: false })
    }
}

impl Operator for BufferedSink {
    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String> {
        self.buffer.parcels.lock().push(Record(input.record.detached()), out.cause);
        self.has_news = true;
        Ok(())
    }

    fn flush(&mut self, out: &mut Out) -> anyhow::Result<()> {
        if std::mem::take(&mut self.has_news) {
            self.buffer.added.notify_waiters();
        }
        for (parcel, reason) in std::mem::take(&mut self.buffer.parcels.lock().refused) {
            out.caused_by(parcel.cause);
            out.reject(reason, parcel.record);
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.buffer.parcels.lock().undelivered_bytes < FULL_BYTES
    }

    fn is_drained(&self) -> bool {
        let parcels = self.buffer.parcels.lock();
        parcels.undelivered_bytes == 0 && parcels.refused.is_empty()
    }

    fn condition(&self) -> Condition {
        self.buffer.notice.condition()
    }

    fn close(&mut self) {
        self.job = None;
    }

    fn state(&mut self) -> Vec<u8> {
        let parcels = self.buffer.parcels.lock();
        // What has been refused and not yet reported is simply tried again.
        let all = parcels.queue.iter().chain(parcels.refused.iter().map(|(parcel, _)| parcel));
        let all = all.map(|parcel| StoredEvent::new(&parcel.record, parcel.cause)).collect();
        let QueuedRecords { first, delivered, jump, .. } = *parcels;
        State { parcels: all, first, delivered, running: self.job.is_some(), jump }.encode_to_vec()
    }
}
