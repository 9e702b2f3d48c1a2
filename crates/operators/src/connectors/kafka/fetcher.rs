//! Fetches a source's messages, finds its partitions, and commits its offsets for those who watch its lag.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use krafka::{
    ConsumerRecord, KrafkaError,
    admin::{AdminClient, OffsetSpec},
    consumer::{Consumer, TopicPartition},
};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use weir_mesh::Backoff;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    KafkaSource,
    client::{self, Partition, REQUEST_SECONDS},
};
use crate::api::{
    Condition,
    background::JobStatus,
    clock::{self, Nanos},
    host::Host,
    probe::{Failure, within},
};

/// Beyond this many bytes, messages wait at the broker.
const FULL_BYTES: usize = 1 << 20;
/// The fetcher looks for new partitions, and commits offsets, at this interval.
const ROUND: Duration = Duration::from_secs(2);

/// This is where a source stands in a partition. It is a stored format.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Position {
    #[prost(string, tag = "1")]
    pub topic: String,
    #[prost(int32, tag = "2")]
    pub partition: i32,
    /// This differs for another topic of the same name, whose offsets are other messages.
    #[prost(fixed64, tag = "3")]
    pub topic_id: u64,
    /// The source has read this many rows of the message at this offset.
    #[prost(int64, tag = "4")]
    pub offset: i64,
    #[prost(uint64, tag = "5")]
    pub rows: u64,
}

pub enum Item {
    Message(ConsumerRecord),
    /// A partition is new, or its position has passed offsets that hold no message.
    Jump(Position),
}

#[derive(Default)]
struct Queue {
    items: VecDeque<(Nanos, Item)>,
    bytes: usize,
    /// The queue has had everything that the brokers had at this time. It is `None` during an outage.
    heard_at: Option<Nanos>,
    lag: u64,
    to_commit: Option<Vec<Position>>,
    has_begun: bool,
}

/// The fetcher and its source share this.
pub struct Fetched {
    queue: Mutex<Queue>,
    room: Notify,
    doubted: Notify,
    pub notice: JobStatus,
}

fn weight(item: &Item) -> usize {
    let Item::Message(message) = item else { return 0 };
    let headers = message.headers.iter().map(|(_, value)| value);
    headers.chain([&message.key, &message.value]).flatten().map(|bytes| bytes.len() + 64).sum::<usize>() + 128
}

impl Fetched {
    pub fn new(wake: Arc<dyn Fn() + Send + Sync>) -> Arc<Fetched> {
        Arc::new(Fetched {
            queue: Mutex::default(),
            room: Notify::new(),
            doubted: Notify::new(),
            notice: JobStatus::new(wake),
        })
    }

    /// The fetcher reaches out only after this.
    pub fn begin(&self) {
        self.queue.lock().has_begun = true;
        self.room.notify_one();
    }

    pub fn take(&self) -> Option<(Nanos, Item)> {
        let mut queue = self.queue.lock();
        let (at, item) = queue.items.pop_front()?;
        let was_full = queue.bytes >= FULL_BYTES;
        queue.bytes -= weight(&item);
        if was_full && queue.bytes < FULL_BYTES {
            self.room.notify_one();
        }
        Some((at, item))
    }

    pub fn waiting(&self) -> u64 {
        self.queue.lock().items.len() as u64
    }

    pub fn lag(&self) -> u64 {
        self.queue.lock().lag
    }

    pub fn caught_up_until(&self) -> Option<Nanos> {
        let queue = self.queue.lock();
        let until = queue.heard_at.filter(|_| queue.bytes < FULL_BYTES)?;
        Some(queue.items.front().map_or(until, |(at, _)| until.min(*at)))
    }

    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    pub fn commit(&self, positions: Vec<Position>) {
        self.queue.lock().to_commit = Some(positions);
    }

    fn add(&self, item: Item, at: Nanos) {
        let mut queue = self.queue.lock();
        queue.bytes += weight(&item);
        queue.items.push_back((at, item));
    }

    async fn has_room(&self) {
        while {
            let queue = self.queue.lock();
            !queue.has_begun || queue.bytes >= FULL_BYTES
        } {
            self.room.notified().await;
        }
    }
}

/// The brokers had messages up to these offsets at this time.
type Ends = (Nanos, BTreeMap<Partition, i64>);

pub struct Fetcher {
    config: KafkaSource,
    host: Arc<Host>,
    group: String,
    fetched: Arc<Fetched>,
    /// The queue has had the messages before these positions.
    positions: Mutex<BTreeMap<Partition, Position>>,
    /// `awaited` is the oldest answer that the positions have yet to reach, and `latest` the last one.
    awaited: Mutex<Option<Ends>>,
    latest: Mutex<BTreeMap<Partition, i64>>,
}

impl Fetcher {
    pub fn new(
        config: KafkaSource,
        host: Arc<Host>,
        group: String,
        positions: &[Position],
        fetched: Arc<Fetched>,
    ) -> Fetcher {
        let positions = Mutex::new(
            positions.iter().map(|own| ((own.topic.clone(), own.partition), own.clone())).collect(),
        );
        Fetcher {
            config,
            host,
            group,
            fetched,
            positions,
            awaited: Mutex::default(),
            latest: Mutex::default(),
        }
    }

    pub async fn run(self) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        self.fetched.has_room().await;
        loop {
            let began_at = Instant::now();
            let failure = self.connect_and_fetch().await.err();
            if let Some(cause) = failure.map(Failure::into_error) {
                self.fetched.queue.lock().heard_at = None;
                self.fetched.notice.trouble(format!(
                    "cannot read from {}, and trying again: {cause:#}",
                    self.config.cluster.shown()
                ));
                if began_at.elapsed() > 10 * ROUND {
                    backoff.reset();
                }
                tokio::time::sleep(backoff.next_wait()).await;
            }
        }
    }

    /// Returns `Ok` when the partitions have changed, so that they are looked up anew.
    async fn connect_and_fetch(&self) -> Result<(), Failure> {
        let connecting = async {
            // A broker answers a connection's requests in turn, so questions would wait behind an idle fetch.
            let connect = || self.config.cluster.connect(&self.host, false);
            let (admin, consumer) =
                (client::admin(&connect().await?), client::consumer(&connect().await?).await?);
            let partitions = self.partitions(&admin).await?;
            self.assign(&admin, &consumer, &partitions).await?;
            Ok((admin, consumer, partitions))
        };
        let (admin, consumer, partitions) = within(REQUEST_SECONDS, connecting).await?;
        *self.awaited.lock() = None;
        tokio::select! {
            outcome = self.fetch(&consumer) => outcome,
            outcome = self.watch(&admin, &partitions) => outcome,
            never = self.keep_hearing(&admin) => match never {},
        }
    }

    /// Returns each partition with the id of its topic.
    async fn partitions(&self, admin: &AdminClient) -> Result<BTreeMap<Partition, u64>, Failure> {
        let mut partitions = BTreeMap::new();
        for topic in &self.config.topics {
            let found = client::describe(admin, topic).await?.ok_or_else(|| client::no_such_topic(topic))?;
            let id = xxh3_64_with_seed(&found.topic_id, xxh3_64(topic.as_bytes()));
            partitions
                .extend((0..found.partitions.len() as i32).map(|partition| ((topic.clone(), partition), id)));
        }
        Ok(partitions)
    }

    async fn assign(
        &self,
        admin: &AdminClient,
        consumer: &Consumer,
        partitions: &BTreeMap<Partition, u64>,
    ) -> Result<(), Failure> {
        let known = self.positions.lock().clone();
        let is_new = |topic: &String| !known.keys().any(|(own, _)| own == topic);
        let committed = match self.config.topics.iter().any(is_new) {
            true => admin.list_consumer_group_offsets(&self.group, Default::default()).await?,
            false => Default::default(),
        };
        let mut firsts =
            client::offsets(admin, partitions.keys().cloned(), (OffsetSpec::Earliest, false)).await?;
        let mut ends =
            client::offsets(admin, partitions.keys().cloned(), (OffsetSpec::Latest, false)).await?;
        let mut positions = BTreeMap::new();
        for (key @ (topic, partition), &topic_id) in partitions {
            let own = known.get(key).filter(|own| own.topic_id == topic_id);
            let (first, end) = match (firsts.remove(key).zip(ends.remove(key)), own) {
                (Some((Ok(first), Ok(end))), _) => (first, end),
                (_, Some(own)) => (own.offset, own.offset),
                _ => return Err(anyhow::anyhow!("partition {partition} of `{topic}` has no leader").into()),
            };
            let of_group = committed
                .get(&TopicPartition::new(topic, *partition))
                .and_then(|found| found.as_ref().ok()?.offset);
            let lose = |events, what: &str| {
                self.fetched.notice.loss(events, format!("partition {partition} of `{topic}` {what}"))
            };
            let offset = match own {
                Some(own) if own.offset < first => {
                    (first, lose((first - own.offset) as u64, "has deleted messages before they were read")).0
                }
                Some(own) if own.offset > end => {
                    (end, lose(0, "has lost its latest messages, and has others in their place")).0
                }
                Some(own) => own.offset,
                // A partition that has been added has only news, and so has a topic that has been made anew.
                None if !is_new(topic) => first,
                None => of_group
                    .filter(|offset| *offset <= end)
                    .unwrap_or(if self.config.starts_at_end { end } else { first })
                    .max(first),
            };
            let fresh = Position { topic: topic.clone(), partition: *partition, topic_id, offset, rows: 0 };
            positions.insert(key.clone(), own.filter(|own| own.offset == offset).cloned().unwrap_or(fresh));
        }
        for position in positions.iter().filter(|(key, own)| known.get(key) != Some(own)).map(|(_, own)| own)
        {
            self.fetched.add(Item::Jump(position.clone()), clock::now());
        }
        self.positions.lock().clone_from(&positions);
        (self.fetched.notice.wake)();
        for topic in &self.config.topics {
            consumer
                .assign(
                    topic,
                    positions
                        .keys()
                        .filter(|(own, _)| own == topic)
                        .map(|(_, partition)| *partition)
                        .collect(),
                )
                .await?;
        }
        let offsets = Vec::from_iter(
            positions.into_values().map(|own| (TopicPartition::new(own.topic, own.partition), own.offset)),
        );
        Ok(consumer.seek_many(offsets).await?)
    }

    async fn fetch(&self, consumer: &Consumer) -> Result<(), Failure> {
        loop {
            self.fetched.has_room().await;
            let messages = match consumer.poll(Duration::from_millis(500)).await {
                // The broker no longer has what comes next.
                Err(KrafkaError::NoOffset { .. }) => {
                    return Err(anyhow::anyhow!("a partition's offsets have changed").into());
                }
                messages => messages?,
            };
            let (at, is_quiet) = (clock::now(), messages.is_empty());
            self.take(messages, at);
            if is_quiet {
                // Transactions leave offsets without a message, which would count as lag for ever.
                for (key, lag) in consumer.lag().await {
                    let mut positions = self.positions.lock();
                    let own = positions.get_mut(&(key.topic, key.partition));
                    if let Some((own, offset)) =
                        own.zip(lag.position).filter(|(own, offset)| *offset > own.offset)
                    {
                        (own.offset, own.rows) = (offset, 0);
                        self.fetched.add(Item::Jump(own.clone()), at);
                        (self.fetched.notice.wake)();
                    }
                }
            }
            self.confirm();
        }
    }

    fn take(&self, messages: Vec<ConsumerRecord>, at: Nanos) {
        let mut positions = self.positions.lock();
        for run in messages.chunk_by(|one, next| one.partition == next.partition && one.topic == next.topic) {
            let Some(last) = run.last() else { continue };
            if let Some(own) = positions.get_mut(&(last.topic.to_string(), last.partition)) {
                (own.offset, own.rows) = (last.offset + 1, 0);
            }
        }
        if !messages.is_empty() {
            messages.into_iter().for_each(|message| self.fetched.add(Item::Message(message), at));
            (self.fetched.notice.wake)();
        }
    }

    /// Notes that the source has caught up, if it has reached the ends that it was waiting for.
    fn confirm(&self) {
        let positions = self.positions.lock();
        let lag = |ends: &BTreeMap<Partition, i64>| -> u64 {
            ends.iter().filter_map(|(key, end)| u64::try_from(end - positions.get(key)?.offset).ok()).sum()
        };
        let reached = self.awaited.lock().take_if(|(_, ends)| lag(ends) == 0);
        let mut queue = self.fetched.queue.lock();
        queue.lag = lag(&self.latest.lock());
        if let Some((at, _)) = reached {
            queue.heard_at = Some(at);
            (self.fetched.notice.wake)();
        }
    }

    /// Asks where the partitions end. A poll that brings nothing does not show that a broker is there.
    async fn hear(&self, admin: &AdminClient) -> Result<(), Failure> {
        let (at, partitions) = (clock::now(), Vec::from_iter(self.positions.lock().keys().cloned()));
        let found = client::offsets(admin, partitions, (OffsetSpec::Latest, true)).await?;
        let ends: BTreeMap<_, _> =
            found.into_iter().map(|(key, end)| Ok((key, end?))).collect::<Result<_, KrafkaError>>()?;
        self.latest.lock().clone_from(&ends);
        self.awaited.lock().get_or_insert((at, ends));
        self.confirm();
        Ok(())
    }

    async fn keep_hearing(&self, admin: &AdminClient) -> Infallible {
        loop {
            self.fetched.doubted.notified().await;
            let _ = self.hear(admin).await;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn commit(&self, admin: &AdminClient, positions: &[Position]) -> Result<(), KrafkaError> {
        let read = positions.iter().filter(|own| self.config.topics.contains(&own.topic));
        let offsets =
            Vec::from_iter(read.map(|own| (TopicPartition::new(&own.topic, own.partition), own.offset)));
        admin
            .alter_consumer_group_offsets(&self.group, offsets, Default::default())
            .await?
            .into_values()
            .collect()
    }

    async fn watch(&self, admin: &AdminClient, partitions: &BTreeMap<Partition, u64>) -> Result<(), Failure> {
        let mut committed = Vec::new();
        loop {
            let mut condition = Condition::default();
            if let Err(failure) = self.hear(admin).await {
                self.fetched.queue.lock().heard_at = None;
                condition.trouble = format!(
                    "cannot read all partitions from {}: {:#}",
                    self.config.cluster.shown(),
                    failure.into_error()
                );
                self.fetched.notice.tell(condition.clone());
            }
            let due = self.fetched.queue.lock().to_commit.clone().filter(|positions| *positions != committed);
            if let Some(positions) = due {
                match self.commit(admin, &positions).await {
                    Ok(()) => committed = positions,
                    Err(error) => {
                        condition.warning =
                            format!("its offsets cannot be committed for the group `{}`: {error}", self.group)
                    }
                }
            }
            self.fetched.notice.tell(condition);
            tokio::time::sleep(ROUND).await;
            if self.partitions(admin).await? != *partitions {
                return Ok(());
            }
        }
    }
}
