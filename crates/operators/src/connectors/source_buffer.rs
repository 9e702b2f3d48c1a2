//! Messages that a network source has accepted, on their way to its operator. One counts as accepted, and
//! is passed on, only once it is in the journal.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::journal::{Entry, Writer};
use crate::api::{
    background::JobStatus,
    clock::{self, Nanos},
};

pub const LARGEST_MESSAGE: usize = 4 << 20;
/// This many bytes of a message that is too large go into its dead letter.
const KEPT_START: usize = 1024;
/// Once the buffer holds this many bytes, senders wait.
const FULL_BYTES: usize = 4 << 20;
/// A caller waits this long for room before it is told to try again.
pub const ROOM_WAIT: Duration = Duration::from_secs(5);
const DISK_WAIT: Duration = Duration::from_secs(30);
/// This is more messages than a broker or a busy client has in flight.
const MOST_RECEIPTS: usize = 2048;
/// An MQTT dedup key has this many bits of hash, and the packet id above them.
const HASH_BITS: u32 = 48;

#[derive(Clone, prost::Message)]
pub struct Arrival {
    #[prost(bytes = "bytes", tag = "1")]
    pub payload: Bytes,
    #[prost(string, tag = "2")]
    pub topic: String,
    #[prost(int64, tag = "3")]
    pub unix_millis: i64,
    /// Only the start of the payload is kept.
    #[prost(bool, tag = "4")]
    pub too_large: bool,
    /// If this is set, the arrival is no message, but a mark that the following rows count in this series.
    #[prost(fixed64, optional, tag = "5")]
    pub new_series: Option<u64>,
    /// This is the message's number in the journal, from which its rows get their ids. Messages that were
    /// stored without one have their rows numbered in turn.
    #[prost(uint64, optional, tag = "6")]
    pub number: Option<u64>,
    /// The sender has named the unit of the message's times, which is this many nanoseconds long.
    #[prost(uint32, optional, tag = "7")]
    pub time_unit: Option<u32>,
}

/// A dedup key identifies a message, so that one which is resent after a lost acknowledgement is taken once.
#[derive(Clone, Copy)]
pub enum DedupKey {
    None,
    /// This is the hash of the sender's own idempotency key.
    Key(u64),
    Packet {
        dedup_key: u64,
        is_resent: bool,
    },
}

/// These are the topic filters that a broker remembers for a source, or the nodes that an OPC UA server does.
#[derive(Clone, prost::Message)]
pub struct Subscriptions {
    /// The session is named by the broker's URL and the client's id.
    #[prost(string, tag = "1")]
    pub session: String,
    #[prost(string, repeated, tag = "2")]
    pub filters: Vec<String>,
    /// The source has had these filters before, in this session or in another.
    #[prost(string, repeated, tag = "3")]
    pub earlier: Vec<String>,
}

pub struct SourceBuffer {
    pub(super) waiting: Mutex<Waiting>,
    room: Notify,
    offered: Condvar,
    pub notice: JobStatus,
    pub subscriptions: Mutex<Subscriptions>,
    /// Notifying this asks a source that has a broker to check that the broker is still there.
    pub doubted: Notify,
    /// The source's decoder wants these messages published.
    replies: Mutex<VecDeque<(String, Bytes)>>,
    replied: Notify,
}

#[derive(Default)]
pub(super) struct Waiting {
    pub arrivals: VecDeque<(Nanos, Arrival)>,
    /// `accepted` counts all messages ever accepted, and `dedup_keys` holds those of the latest ones.
    pub accepted: u64,
    pub dedup_keys: VecDeque<u64>,
    /// These offers are not in the journal yet.
    offers: Vec<Offer>,
    /// This is the size of the arrivals and the offers together.
    pub bytes: usize,
    shut: bool,
    closed: bool,
    /// If the source has a broker, this is when the broker last showed that it had nothing more to send.
    heard_at: Option<Nanos>,
}

struct Offer {
    at: Nanos,
    arrivals: Vec<Arrival>,
    dedup_key: DedupKey,
    answer: oneshot::Sender<Result<(), String>>,
}

/// This stands for an offer that is on its way to disk.
pub struct Pending(oneshot::Receiver<Result<(), String>>);

impl Pending {
    /// Waits until the offer is on disk. The error says why it must not be acknowledged.
    pub async fn accepted(&mut self) -> Result<(), String> {
        let answer = tokio::time::timeout(DISK_WAIT, &mut self.0).await;
        answer.ok().and_then(Result::ok).unwrap_or_else(|| Err("the disk does not answer".to_owned()))
    }
}

impl DedupKey {
    pub fn of_key(key: Option<&[u8]>) -> DedupKey {
        key.filter(|key| !key.is_empty()).map_or(DedupKey::None, |key| DedupKey::Key(xxh3_64(key)))
    }

    pub fn of_packet(id: u16, is_resent: bool, arrival: &Arrival) -> DedupKey {
        let hash = xxh3_64_with_seed(&arrival.payload, xxh3_64(arrival.topic.as_bytes()));
        let dedup_key = u64::from(id) << HASH_BITS | hash >> (u64::BITS - HASH_BITS);
        if id == 0 { DedupKey::None } else { DedupKey::Packet { dedup_key, is_resent } }
    }

    fn value(self) -> Option<u64> {
        match self {
            DedupKey::None => None,
            DedupKey::Key(dedup_key) | DedupKey::Packet { dedup_key, .. } => Some(dedup_key),
        }
    }

    fn is_among<'a>(self, mut known: impl Iterator<Item = &'a u64>) -> bool {
        match self {
            DedupKey::Key(key) => known.any(|known| *known == key),
            // If the broker reuses ids at once, this may be a new message with the same content.
            DedupKey::Packet { dedup_key, is_resent: true } => {
                known.filter(|known| *known >> HASH_BITS == dedup_key >> HASH_BITS).eq([&dedup_key])
            }
            _ => false,
        }
    }
}

impl Arrival {
    pub fn new(payload: &[u8], topic: String) -> Arrival {
        let arrival = |payload| Arrival {
            // The payload is copied, so that it does not keep a whole read buffer alive.
            payload: Bytes::copy_from_slice(payload),
            topic,
            unix_millis: jiff::Timestamp::now().as_millisecond(),
            ..Arrival::default()
        };
        if payload.len() > LARGEST_MESSAGE { arrival(&payload[..KEPT_START]).cut() } else { arrival(payload) }
    }

    /// Marks the message as too large, and keeps only its start.
    pub fn cut(self) -> Arrival {
        let payload = Bytes::copy_from_slice(&self.payload[..self.payload.len().min(KEPT_START)]);
        Arrival { payload, too_large: true, ..self }
    }
}

fn weight(arrivals: &[Arrival]) -> usize {
    arrivals.iter().map(|arrival| arrival.payload.len() + arrival.topic.len() + 128).sum()
}

impl Waiting {
    pub fn add(&mut self, Entry { arrivals, dedup_keys, .. }: Entry, at: Nanos) {
        (self.bytes, self.accepted) = (self.bytes + weight(&arrivals), self.accepted + arrivals.len() as u64);
        self.arrivals.extend(arrivals.into_iter().map(|arrival| (at, arrival)));
        self.dedup_keys.extend(dedup_keys);
        self.dedup_keys.drain(..self.dedup_keys.len().saturating_sub(MOST_RECEIPTS));
    }
}

impl SourceBuffer {
    /// Says whether a source that has no broker to ask is cut off from its input.
    pub fn set_outage(&self, is_out: bool) {
        self.waiting.lock().heard_at = is_out.then_some(Nanos::MIN);
    }

    /// Returns once the source accepts messages.
    pub async fn wait_until_open(&self) {
        loop {
            let room = self.room.notified();
            if !self.waiting.lock().shut {
                return;
            }
            room.await;
        }
    }

    /// The buffer starts shut, so senders wait until it is opened.
    pub(super) fn new(
        waiting: Waiting,
        notice: JobStatus,
        subscriptions: Subscriptions,
    ) -> Arc<SourceBuffer> {
        let (waiting, subscriptions) =
            (Mutex::new(Waiting { shut: true, ..waiting }), Mutex::new(subscriptions));
        Arc::new(SourceBuffer {
            waiting,
            room: Notify::new(),
            offered: Condvar::new(),
            notice,
            subscriptions,
            doubted: Notify::new(),
            replies: Mutex::default(),
            replied: Notify::new(),
        })
    }

    /// While the broker is away, the oldest replies are dropped.
    #[cfg(feature = "sparkplug")]
    pub fn reply(&self, topic: String, payload: Bytes) {
        let mut replies = self.replies.lock();
        if replies.len() >= MOST_RECEIPTS {
            replies.pop_front();
        }
        replies.push_back((topic, payload));
        self.replied.notify_one();
    }

    pub async fn next_reply(&self) -> (String, Bytes) {
        loop {
            if let Some(reply) = self.replies.lock().pop_front() {
                return reply;
            }
            self.replied.notified().await;
        }
    }

    pub fn hear(&self, at: Nanos) {
        self.waiting.lock().heard_at = Some(at);
        (self.notice.wake)();
    }

    /// Returns the moment up to which all input has been taken out, or `None` while senders must wait.
    pub(super) fn caught_up_until(&self, now: Nanos) -> Option<Nanos> {
        let waiting = self.waiting.lock();
        let oldest =
            waiting.arrivals.front().map(|(at, _)| *at).or(waiting.offers.first().map(|offer| offer.at));
        let until = [oldest, waiting.heard_at].into_iter().flatten().fold(now, Nanos::min);
        (!waiting.shut && waiting.bytes < FULL_BYTES && until != Nanos::MIN).then_some(until)
    }

    pub fn forget_receipts(&self) {
        self.waiting.lock().dedup_keys.clear();
    }

    /// Queues the messages for the journal once there is room. If the call is cancelled, none was taken.
    pub async fn offer(&self, arrivals: Vec<Arrival>, dedup_key: DedupKey) -> Pending {
        let (at, (answer, pending)) = (clock::now(), oneshot::channel());
        loop {
            let room = self.room.notified();
            {
                let mut waiting = self.waiting.lock();
                if !waiting.shut && !waiting.closed && waiting.bytes < FULL_BYTES {
                    waiting.bytes += weight(&arrivals);
                    waiting.offers.push(Offer { at, arrivals, dedup_key, answer });
                    self.offered.notify_one();
                    return Pending(pending);
                }
            }
            room.await;
        }
    }

    /// Offers the messages and waits until they are on disk. The error says why they must be sent again.
    pub async fn accept(&self, arrivals: Vec<Arrival>, dedup_key: DedupKey) -> Result<(), String> {
        let pending = tokio::time::timeout(ROOM_WAIT, self.offer(arrivals, dedup_key)).await;
        pending.map_err(|_| "the pipeline has no room".to_owned())?.accepted().await
    }

    /// Writes offers to the journal until the buffer closes. All offers made during one sync share the next.
    pub(super) fn keep_writing(&self, mut journal: Writer) {
        loop {
            let mut waiting = self.waiting.lock();
            self.offered.wait_while(&mut waiting, |waiting| waiting.offers.is_empty() && !waiting.closed);
            let (offers, mut entry) = (std::mem::take(&mut waiting.offers), Entry::default());
            let Some(at) = offers.first().map(|offer| offer.at) else { return };
            let offered: usize = offers.iter().map(|offer| weight(&offer.arrivals)).sum();
            let mut answers = Vec::new();
            for Offer { arrivals, dedup_key, answer, .. } in offers {
                if !arrivals.is_empty()
                    && !dedup_key.is_among(waiting.dedup_keys.iter().chain(&entry.dedup_keys))
                {
                    entry.arrivals.extend(arrivals);
                    entry.dedup_keys.extend(dedup_key.value());
                }
                answers.push(answer);
            }
            (waiting.accepted..).zip(&mut entry.arrivals).for_each(|(number, own)| own.number = Some(number));
            drop(waiting);
            let written = if entry.arrivals.is_empty() { Ok(()) } else { journal.append(&entry) };
            let written = written.map_err(|error| format!("it cannot be written to disk: {error}"));
            let mut waiting = self.waiting.lock();
            waiting.bytes -= offered;
            waiting.add(if written.is_ok() { entry } else { Entry::default() }, at);
            drop(waiting);
            self.room.notify_waiters();
            (self.notice.wake)();
            answers.into_iter().for_each(|answer| drop(answer.send(written.clone())));
        }
    }

    pub(super) fn take(&self) -> Option<(Nanos, Arrival)> {
        let mut waiting = self.waiting.lock();
        let (at, arrival) = waiting.arrivals.pop_front()?;
        let weight = weight(std::slice::from_ref(&arrival));
        waiting.bytes -= weight;
        if (waiting.bytes..waiting.bytes + weight).contains(&(FULL_BYTES - 1)) {
            self.room.notify_waiters();
        }
        Some((at, arrival))
    }

    pub(super) fn put_back(&self, at: Nanos, arrival: Arrival) {
        let mut waiting = self.waiting.lock();
        waiting.bytes += weight(std::slice::from_ref(&arrival));
        waiting.arrivals.push_front((at, arrival));
    }

    pub(super) fn set_shut(&self, shut: bool) {
        if std::mem::replace(&mut self.waiting.lock().shut, shut) && !shut {
            self.room.notify_waiters();
        }
    }

    pub(super) fn close(&self) {
        self.waiting.lock().closed = true;
        self.offered.notify_one();
    }
}
