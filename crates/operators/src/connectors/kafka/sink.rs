//! Writes a batch of messages, and one with their receipts, in one transaction.
//!
//! Sinks share the first partition of the topic of receipts. A sink's position is an offset there.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use bytes::{Bytes, BytesMut};
use krafka::{
    __private::protocol::{Record as KafkaRecord, RecordHeader},
    Kafka, KrafkaError,
    admin::{AdminClient, CreateTopicsOptions, NewTopic, OffsetSpec},
    error::ErrorCode,
    producer::{DeliveryHandle, TransactionalProducer},
};
use prost::Message;
use weir_proto::v1 as pb;
use weir_record::{Record, Value, formats::encode};

use super::{
    Compression, KafkaSink,
    bulk::{BATCH_BYTES, Bulk},
    client::{self, REQUEST_SECONDS},
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator,
        host::Host,
        probe::{Failure, Probe, within},
    },
    connectors::transactional_sink::{COMMIT_SECONDS, Entry, Ledger, Server, Session, TransactionalSink},
};

/// A transaction with this many messages is sent in [`Bulk`], if the brokers allow it.
const LEAST_FOR_BULK: usize = 500;
/// A sink that knows no position reads the receipts from this long before it last did, since clocks differ.
const CLOCK_MARGIN_MILLIS: i64 = 300_000;

/// This is the value of a message in the topic of receipts, whose key names the sink. It is a stored format.
#[derive(Message)]
struct StoredEntry {
    #[prost(uint64, tag = "1")]
    epoch: u64,
    #[prost(fixed64, repeated, tag = "2")]
    receipts: Vec<u64>,
}

impl Build for KafkaSink {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let server = Target { config: self.clone(), host: args.context.host.clone() };
        Ok(BuiltOperator::operator(TransactionalSink::start(server, args)?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        self.cluster.credentials(host).map(drop)
    }

    fn probe(&self, host: &Host, _: bool) -> Option<Probe> {
        let (config, host) = (self.clone(), host.clone());
        Some(Box::pin(async move {
            config
                .connect(&host, true)
                .await
                .map(drop)
                .map_err(|failure| failure.context(format!("cannot write to {}", config.cluster.shown())))
        }))
    }
}

impl KafkaSink {
    /// Makes the topic of receipts if it is missing, or in a `rehearsal` only asks whether it could.
    async fn connect(&self, host: &Host, rehearsal: bool) -> Result<(Kafka, AdminClient), Failure> {
        let kafka = self.cluster.connect(host, true).await?;
        let admin = client::admin(&kafka);
        if client::describe(&admin, &self.topic).await?.is_none() {
            // A producer's question is what makes a broker create the topic.
            let producer = kafka
                .producer()
                .metrics_push(false)
                .idempotent(false)
                .max_block(Duration::from_secs(2))
                .build()
                .await?;
            let found = producer.partitions_for(&self.topic).await;
            let _ = producer.close().await;
            found.map_err(|_| client::no_such_topic(&self.topic))?;
        }
        let name = &self.receipts_topic;
        if client::describe(&admin, name).await?.is_none() {
            // Compaction would keep only a sink's last entry.
            let topic = NewTopic::new(name, 1, -1)?.with_config("cleanup.policy", "delete");
            match admin
                .create_topics([topic], CreateTopicsOptions::default().validate_only(rehearsal))
                .await?
                .remove(name)
            {
                Some(Err(KrafkaError::Broker { code: ErrorCode::TopicAlreadyExists, .. }) | Ok(()))
                | None => {}
                Some(Err(error)) => {
                    return Err(Failure::from(error)
                        .context(format!("cannot make the topic `{name}` for its receipts")));
                }
            }
        }
        Ok((kafka, admin))
    }

    fn compression(&self) -> krafka::Compression {
        match self.compression {
            Compression::None => krafka::Compression::None,
            Compression::Gzip => krafka::Compression::Gzip,
            Compression::Snappy => krafka::Compression::Snappy,
            Compression::Lz4 => krafka::Compression::Lz4,
            Compression::Zstd => krafka::Compression::Zstd,
        }
    }

    /// A new producer ends the transaction that an earlier one of its name has left open, and locks that one out.
    async fn producer(&self, kafka: &Kafka, ledger: &Ledger) -> Result<TransactionalProducer, Failure> {
        let patience = Duration::from_secs(COMMIT_SECONDS);
        let builder =
            kafka.producer().metrics_push(false).batch_size(BATCH_BYTES).compression(self.compression());
        // All messages of a transaction are at hand, so there are none to wait for.
        let builder = builder.linger(Duration::ZERO);
        let builder = builder.delivery_timeout(patience).transaction_timeout(patience);
        Ok(builder.build_transactional(format!("weir/{}", ledger.name)).await?)
    }

    async fn read_ledger(
        &self,
        kafka: &Kafka,
        admin: &AdminClient,
        ledger: &mut Ledger,
    ) -> Result<Vec<Entry>, Failure> {
        let (topic, partition) = (&self.receipts_topic, (self.receipts_topic.clone(), 0));
        let offset = |spec| client::offset(admin, &partition, spec);
        let end =
            offset(OffsetSpec::Latest).await?.with_context(|| format!("`{topic}` has no leader yet"))?;
        let id = client::describe(admin, topic).await?.ok_or_else(|| client::no_such_topic(topic))?.topic_id;
        let is_same = std::mem::replace(&mut ledger.place, id.to_vec()) == id;
        let start = match ledger.position as i64 {
            known if is_same && known <= end => known.max(offset(OffsetSpec::Earliest).await?.unwrap_or(0)),
            _ => offset(OffsetSpec::Timestamp(ledger.since - CLOCK_MARGIN_MILLIS)).await?.unwrap_or(end),
        };
        let (consumer, mut entries) = (client::consumer(kafka).await?, Vec::new());
        consumer.assign(topic, vec![0]).await?;
        consumer.seek(topic, 0, start).await?;
        let mut position = start;
        while position < end {
            // Another sink's open transaction holds the reading up, until the broker ends it.
            let further = async {
                loop {
                    let messages = consumer.poll(Duration::from_millis(100)).await?;
                    let now = consumer.position(topic, 0).await.unwrap_or(position);
                    if now > position {
                        return Ok((messages, now));
                    }
                }
            };
            let messages;
            (messages, position) = within(2 * COMMIT_SECONDS, further).await?;
            for message in messages.into_iter().filter(|message| message.key_str() == Some(&ledger.name)) {
                let StoredEntry { epoch, receipts } =
                    Message::decode(message.value.unwrap_or_default()).map_err(anyhow::Error::from)?;
                entries.push(Entry { epoch, receipts });
            }
        }
        let _ = consumer.close().await;
        ledger.position = position as u64;
        Ok(entries)
    }
}

struct Target {
    config: KafkaSink,
    host: Arc<Host>,
}

impl Server for Target {
    type Session = Writer;

    fn name(&self) -> String {
        format!("Kafka at {}", self.config.cluster.shown())
    }

    async fn open(&self, ledger: &mut Ledger) -> Result<(Writer, Vec<Entry>), Failure> {
        let config = &self.config;
        let (kafka, admin) = within(REQUEST_SECONDS, config.connect(&self.host, false)).await?;
        let producer = within(COMMIT_SECONDS, config.producer(&kafka, ledger)).await?;
        let entries = config.read_ledger(&kafka, &admin, ledger).await?;
        Ok((
            Writer {
                config: config.clone(),
                kafka,
                producer,
                messages: Vec::new(),
                row: Vec::new(),
                arena: BytesMut::new(),
            },
            entries,
        ))
    }
}

struct Writer {
    config: KafkaSink,
    kafka: Kafka,
    producer: TransactionalProducer,
    messages: Vec<KafkaRecord>,
    row: Vec<u8>,
    /// Keys and values are cut from this, which spares each an allocation.
    arena: BytesMut,
}

/// Within a transaction, the library gives the broker's code only as the last word of its message.
fn is_about_a_message(error: &KrafkaError) -> bool {
    use ErrorCode::*;
    [MessageTooLarge, RecordListTooLarge, InvalidRecord, InvalidTimestamp].iter().any(|known| match error {
        KrafkaError::Broker { code, .. } => code == known,
        KrafkaError::TransactionAbortable { message } => message.ends_with(&format!(" {known:?}")),
        _ => false,
    })
}

impl Writer {
    fn keep(arena: &mut BytesMut, bytes: &[u8]) -> Bytes {
        if arena.capacity() < bytes.len() {
            *arena = BytesMut::with_capacity(bytes.len().max(64 << 10));
        }
        arena.extend_from_slice(bytes);
        arena.split().freeze()
    }

    /// Returns what has failed at once, and the answers that are yet to come.
    async fn enqueue(&self, messages: Vec<KafkaRecord>) -> (Vec<KrafkaError>, Vec<DeliveryHandle>) {
        let mut answers = Vec::with_capacity(messages.len());
        for KafkaRecord { key, value, headers, .. } in messages {
            let mut message = krafka::Record::new(self.config.topic.clone(), value.unwrap_or_default());
            let named =
                |header: RecordHeader| (String::from_utf8_lossy(&header.key).into_owned(), header.value);
            (message.key, message.headers) = (key, headers.into_iter().map(named).collect());
            match self.producer.enqueue(message).await {
                Ok(answer) => answers.push(answer),
                Err(error) => return (vec![error], answers),
            }
        }
        (Vec::new(), answers)
    }
}

impl Session for Writer {
    fn add(&mut self, record: &Record) -> Result<(), String> {
        let Writer { config, row, arena, .. } = self;
        row.clear();
        encode::write_row(&config.encoding, record, row)?;
        let mut message = KafkaRecord::new(None, Some(Writer::keep(arena, row)));
        let mut text = |name: &String| {
            Some(Writer::keep(
                arena,
                record.get(name).filter(|value| *value != Value::Null)?.key().as_bytes(),
            ))
        };
        message.key = config.key.as_ref().and_then(&mut text);
        message.headers.extend(
            config.headers.iter().filter_map(|name| Some(RecordHeader::new(name.clone(), text(name)?))),
        );

        self.messages.push(message);
        Ok(())
    }

    async fn commit(&mut self, ledger: &Ledger, entry: &Entry, _: u64) -> Result<u64, Failure> {
        let passing = |error: KrafkaError| Failure::Passing(anyhow!("{error}"));
        let (messages, producer) = (std::mem::take(&mut self.messages), &self.producer);
        producer.begin().map_err(passing)?;
        let stored = StoredEntry { epoch: entry.epoch, receipts: entry.receipts.clone() }.encode_to_vec();
        let receipts = krafka::Record::new(self.config.receipts_topic.clone(), stored)
            .key(ledger.name.clone())
            .partition(0);
        let noted = producer.enqueue(receipts).await.map_err(passing)?;
        let (noted, (mut errors, answers)) =
            if messages.len() >= LEAST_FOR_BULK && producer.transaction_version().is_v2() {
                let bulk = Bulk {
                    kafka: &self.kafka,
                    producer,
                    topic: &self.config.topic,
                    compression: self.config.compression(),
                };
                // The receipts go first, since the library waits out the end of the last transaction.
                let batches = bulk.encode(messages).await.map_err(passing)?;
                (noted.await.map_err(passing)?, (bulk.send(batches).await, Vec::new()))
            } else {
                let enqueued = self.enqueue(messages).await;
                (noted.await.map_err(passing)?, enqueued)
            };
        if errors.is_empty() {
            match producer.commit().await {
                Ok(()) => return Ok(noted.offset.max(ledger.position as i64 - 1) as u64 + 1),
                Err(error) if error.requires_abort() => errors.push(error),
                Err(error) => return Err(passing(error)),
            }
        }
        producer.abort().await.map_err(passing)?;
        for answer in answers {
            errors.extend(answer.await.err().filter(is_about_a_message));
        }
        Err(match errors.iter().find(|error| is_about_a_message(error)) {
            Some(KrafkaError::TransactionAbortable { message }) => Failure::Refused(anyhow!("{message}")),
            Some(error) => Failure::Refused(anyhow!("{error}")),
            None => passing(errors.swap_remove(0)),
        })
    }
}
