//! A sink whose server commits each batch together with the receipts of its events.
//!
//! The receipts form a ledger at the server. Whenever the sink connects, it reads the entries past its own position,
//! and leaves out the events that they name. That one step settles a crash, a lost answer, a move and a failover.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::Notify, time::Instant};
use weir_mesh::Backoff;
use weir_record::Record;

use crate::api::{
    BuildArgs, Cause, Condition, Input, Operator, Out, StoredEvent,
    background::{Job, JobStatus},
    delivered::Delivered,
    probe::{Failure, within},
};

/// This much waits while as much is being committed. Further events wait in the sink's input.
const BATCH_BYTES: usize = 4 << 20;
/// Each commit costs the server a sync, so a batch that is not full waits this long after the one before.
const COMMIT_SPACING: Duration = Duration::from_millis(25);
pub const COMMIT_SECONDS: u64 = 30;
/// Entries outlast their checkpoint by this much, in case the sink has to start from an older copy.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// A ledger has one entry for each transaction.
pub struct Entry {
    pub epoch: u64,
    pub receipts: Vec<u64>,
}

/// This names a sink's ledger, and says how much of it the sink knows.
#[derive(Clone)]
pub struct Ledger {
    pub name: String,
    pub position: u64,
    /// This identifies where the ledger is kept, if a position means something else in another place.
    pub place: Vec<u8>,
    /// No entry past the position is older than this Unix time, in milliseconds.
    pub since: i64,
}

pub trait Server: Send + Sync + 'static {
    type Session: Session;

    /// Names the server in messages.
    fn name(&self) -> String;

    /// Returns the entries past the ledger's position too, and moves that past them. Once a transaction of the new
    /// session has committed, none of an earlier one can.
    fn open(
        &self,
        ledger: &mut Ledger,
    ) -> impl Future<Output = Result<(Self::Session, Vec<Entry>), Failure>> + Send;
}

pub trait Session: Send {
    /// Runs before each batch.
    fn prepare(&mut self) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    fn warning(&self) -> String {
        String::new()
    }

    /// The error is the reason for rejecting the record.
    fn add(&mut self, record: &Record) -> Result<(), String>;

    /// Commits what has been added, or none of it, and returns the ledger's new position. It is `Refused` only
    /// because of some record, and the session then goes on. Entries before `needed_from` may be removed.
    fn commit(
        &mut self,
        ledger: &Ledger,
        entry: &Entry,
        needed_from: u64,
    ) -> impl Future<Output = Result<u64, Failure>> + Send;
}

/// This is the stored form of the sink.
#[derive(Message)]
struct State {
    #[prost(message, repeated, tag = "1")]
    records: Vec<StoredEvent>,
    #[prost(bytes = "vec", tag = "2")]
    place: Vec<u8>,
    #[prost(uint64, tag = "3")]
    position: u64,
    /// The ledger has these receipts up to that position, and their events have yet to come again.
    #[prost(fixed64, repeated, tag = "4")]
    delivered: Vec<u64>,
    #[prost(int64, optional, tag = "5")]
    since: Option<i64>,
}

type Event = (Record, Cause);

struct Queue {
    ledger: Ledger,
    delivered: Delivered,
    /// The job is working through this batch, and has committed the first `done`.
    batch: Arc<Vec<Event>>,
    done: usize,
    waiting: Vec<Event>,
    waiting_bytes: usize,
    refused: Vec<(Event, String)>,
    epoch: Option<u64>,
    safe_position: u64,
}

struct Shared {
    queue: Mutex<Queue>,
    changed: Notify,
    notice: JobStatus,
}

impl Queue {
    fn push(&mut self, event: Event) {
        self.waiting_bytes += event.0.size() + 96;
        self.waiting.push(event);
    }

    fn set_batch(&mut self, mut events: Vec<Event>) {
        events.retain(|(_, cause)| !self.delivered.take(|| cause.receipt()));
        (self.batch, self.done) = (Arc::new(events), 0);
    }

    fn is_drained(&self) -> bool {
        self.done == self.batch.len() && self.waiting.is_empty() && self.refused.is_empty()
    }
}

impl Shared {
    async fn until<T>(&self, mut look: impl FnMut(&mut Queue) -> Option<T>) -> T {
        loop {
            if let Some(found) = look(&mut self.queue.lock()) {
                return found;
            }
            self.changed.notified().await;
        }
    }

    /// Waits for events to commit, and returns the batch, where they start in it, and the sink's epoch.
    async fn next(&self, not_before: Instant) -> (Arc<Vec<Event>>, usize, u64) {
        let is_pressing = |queue: &mut Queue| {
            (queue.done < queue.batch.len() || queue.waiting_bytes >= BATCH_BYTES).then_some(())
        };
        let _ = tokio::time::timeout_at(not_before, self.until(is_pressing)).await;
        self.until(|queue| {
            let epoch = queue.epoch?;
            if queue.done == queue.batch.len() && !queue.waiting.is_empty() {
                let (events, bytes) =
                    (std::mem::take(&mut queue.waiting), std::mem::take(&mut queue.waiting_bytes));
                queue.set_batch(events);
                if bytes >= BATCH_BYTES || queue.batch.is_empty() {
                    (self.notice.wake)();
                }
            }
            (queue.done < queue.batch.len()).then(|| (queue.batch.clone(), queue.done, epoch))
        })
        .await
    }
}

struct Writer<S> {
    server: S,
    shared: Arc<Shared>,
    /// A transaction has at most this many events. It halves to find a bad one, or to get through a slow link.
    most: usize,
    backoff: Backoff,
}

impl<S: Server> Writer<S> {
    async fn run(mut self) {
        loop {
            let epoch = self.shared.until(|queue| queue.epoch).await;
            let name = self.server.name();
            match self.connect_and_write(epoch).await {
                Ok(()) => {
                    self.shared.notice.trouble("it has been replaced on another node".to_owned());
                    self.shared.until(|queue| queue.epoch.filter(|now| *now > epoch)).await;
                }
                Err(failure) => {
                    let cause = failure.into_error();
                    self.shared
                        .notice
                        .trouble(format!("cannot write to {name}, and trying again: {cause:#}"));
                    tokio::time::sleep(self.backoff.next_wait()).await;
                }
            }
        }
    }

    /// Returns `Ok` if the sink has a later owner.
    async fn connect_and_write(&mut self, epoch: u64) -> Result<(), Failure> {
        let shared = self.shared.clone();
        let mut ledger = shared.queue.lock().ledger.clone();
        let (mut session, entries) = self.server.open(&mut ledger).await?;
        if entries.iter().any(|entry| entry.epoch > epoch) {
            return Ok(());
        }
        {
            let mut queue = shared.queue.lock();
            entries.into_iter().for_each(|entry| queue.delivered.add(entry.receipts));
            let rest = queue.batch[queue.done..].to_vec();
            queue.set_batch(rest);
            queue.ledger = ledger.clone();
            // A server that lets the sink in may still refuse its writes, so only a commit ends the trouble.
            if queue.batch.is_empty() {
                shared.notice.all_is_well();
            }
        }
        (shared.notice.wake)();

        let (mut began_at, mut aged_at, mut safe_positions) =
            (Instant::now() - COMMIT_SPACING, Instant::now(), [0; 2]);
        loop {
            let (batch, start, epoch) = shared.next(began_at + COMMIT_SPACING).await;
            began_at = Instant::now();
            if aged_at.elapsed() > KEPT_FOR {
                (aged_at, safe_positions) =
                    (began_at, [safe_positions[1], shared.queue.lock().safe_position]);
            }
            within(COMMIT_SECONDS, session.prepare()).await?;
            let events = &batch[start..batch.len().min(start.saturating_add(self.most))];
            let (mut entry, mut refused) =
                (Entry { epoch, receipts: Vec::with_capacity(events.len()) }, Vec::new());
            for event in events {
                match session.add(&event.0) {
                    Ok(()) => entry.receipts.push(event.1.receipt()),
                    Err(reason) => refused.push((event.clone(), reason)),
                }
            }
            if !entry.receipts.is_empty() {
                match (
                    within(COMMIT_SECONDS, session.commit(&ledger, &entry, safe_positions[0])).await,
                    events,
                ) {
                    (Ok(position), _) => {
                        (ledger.position, self.most) = (position, self.most.saturating_mul(2))
                    }
                    (Err(Failure::Refused(reason)), [only]) => {
                        refused.push((only.clone(), format!("{reason:#}")))
                    }
                    (Err(failure), _) => {
                        self.most = events.len().div_ceil(2);
                        let Failure::Refused(_) = failure else { return Err(failure) };
                        continue;
                    }
                }
            }
            self.backoff.reset();
            shared.notice.tell(Condition { warning: session.warning(), ..Condition::default() });
            let mut queue = shared.queue.lock();
            (queue.done, queue.ledger.position) = (start + events.len(), ledger.position);
            queue.ledger.since = jiff::Timestamp::now().as_millisecond();
            queue.refused.extend(refused);
            if queue.is_drained() || !queue.refused.is_empty() {
                (shared.notice.wake)();
            }
        }
    }
}

pub struct TransactionalSink {
    shared: Arc<Shared>,
    job: Option<Job>,
    /// The first turn waits for the job's first report, so that `apply` can show it.
    awaits_first_word: bool,
    taken: Vec<Event>,
    room_bytes: usize,
    saved_position: u64,
}

impl TransactionalSink {
    pub fn start(
        server: impl Server,
        BuildArgs { spec, state, context, .. }: &BuildArgs,
    ) -> anyhow::Result<TransactionalSink> {
        let stored = State::decode(*state).context("its state cannot be read")?;
        let ledger = Ledger {
            name: format!("{}/{}/{}.{}", spec.pipeline, spec.name, spec.uid, spec.incarnation),
            position: stored.position,
            place: stored.place,
            since: stored.since.unwrap_or_else(|| jiff::Timestamp::now().as_millisecond()),
        };
        let (delivered, batch, waiting, refused) = Default::default();
        let mut queue = Queue {
            ledger,
            delivered,
            batch,
            done: 0,
            waiting,
            waiting_bytes: 0,
            refused,
            epoch: None,
            safe_position: 0,
        };
        queue.delivered.add(stored.delivered);
        stored.records.into_iter().for_each(|event| queue.push(event.into_parts()));
        let notice = JobStatus::new(context.wake.clone());
        if context.is_standby {
            notice.all_is_well();
        }
        let shared = Arc::new(Shared { queue: Mutex::new(queue), changed: Notify::new(), notice });
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        let writer = Writer { server, shared: shared.clone(), most: usize::MAX, backoff };
        let job = Job::start(async |stop| _ = stop.run_until_cancelled_owned(writer.run()).await)?;
        let (job, taken) = (Some(job), Vec::new());
        Ok(TransactionalSink {
            shared,

            job,
            awaits_first_word: true,
            taken,
            room_bytes: 0,
            saved_position: 0,
        })
    }

    /// Hands over the events of a turn at once, which spares each of them a lock.
    fn hand_over(&mut self) -> parking_lot::MutexGuard<'_, Queue> {
        let mut queue = self.shared.queue.lock();
        let was_empty = queue.waiting.is_empty();
        let has_news = !self.taken.is_empty();
        self.taken.drain(..).for_each(|event| queue.push(event));
        if has_news && (was_empty || queue.waiting_bytes >= BATCH_BYTES) {
            self.shared.changed.notify_one();
        }
        self.room_bytes = BATCH_BYTES.saturating_sub(queue.waiting_bytes);
        queue
    }
}

impl Operator for TransactionalSink {
    fn on_ownership(&mut self, epoch: Option<u64>) {
        if std::mem::replace(&mut self.hand_over().epoch, epoch) != epoch {
            self.shared.changed.notify_one();
        }
        if epoch.is_some() && std::mem::take(&mut self.awaits_first_word) {
            self.shared.notice.wait_for_first_word();
        }
    }

    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String> {
        self.room_bytes = self.room_bytes.saturating_sub(input.record.size() + 96);
        self.taken.push((input.record.clone(), out.cause));
        Ok(())
    }

    fn flush(&mut self, out: &mut Out) -> anyhow::Result<()> {
        let refused = std::mem::take(&mut self.hand_over().refused);
        for ((record, cause), reason) in refused {
            out.caused_by(cause);
            out.reject(reason, record);
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.room_bytes > 0
    }

    fn is_drained(&self) -> bool {
        self.taken.is_empty() && self.shared.queue.lock().is_drained()
    }

    fn condition(&self) -> Condition {
        self.shared.notice.condition()
    }

    fn close(&mut self) {
        self.job = None;
    }

    fn state(&mut self) -> Vec<u8> {
        let queue = self.hand_over();
        // What has been refused and not yet reported is simply tried again.
        let events = queue
            .refused
            .iter()
            .map(|(event, _)| event)
            .chain(&queue.batch[queue.done..])
            .chain(&queue.waiting);
        let records = events.map(|(record, cause)| StoredEvent::new(record, *cause)).collect();
        let (Ledger { position, place, since, .. }, delivered) =
            (queue.ledger.clone(), queue.delivered.snapshot());
        drop(queue);
        self.saved_position = position;
        State { records, place, position, delivered, since: Some(since) }.encode_to_vec()
    }

    fn saved_position(&self) -> u64 {
        self.saved_position
    }

    fn on_safe(&mut self, position: u64) {
        self.shared.queue.lock().safe_position = position;
    }
}

#[cfg(test)]
mod tests;
