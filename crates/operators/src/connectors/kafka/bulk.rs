//! Sends a large transaction's messages as whole batches. The library's producer takes them one by one, which costs
//! several times as much.
//!
//! This needs version 2 of Kafka's transactions, in which each has an epoch of its own, so that sequence numbers start
//! at 0, and in which a request adds its partition by itself. Nothing is sent twice, since any failure aborts.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::future::join_all;
use krafka::{
    __private::{
        kafka_metadata,
        protocol::{ApiKey, ProduceResponse, Record, RecordBatch, VersionedDecode},
    },
    Compression, Kafka, KrafkaError,
    producer::{TransactionalProducer, murmur2},
};

use super::client::REQUEST_SECONDS;

/// This is the first version that belongs to such transactions, and the last that names topics.
const PRODUCE_VERSION: i16 = 12;
/// This is well below the size that a broker takes by default.
pub const BATCH_BYTES: usize = 512 << 10;

pub struct Bulk<'a> {
    pub kafka: &'a Kafka,
    pub producer: &'a TransactionalProducer,
    pub topic: &'a str,
    pub compression: Compression,
}

/// Each partition has its encoded batches, in order.
pub type Batches = BTreeMap<i32, Vec<Bytes>>;

fn weight(message: &Record) -> usize {
    let headers = message.headers.iter().flat_map(|header| [Some(&header.key), header.value.as_ref()]);
    headers.chain([message.key.as_ref(), message.value.as_ref()]).flatten().map(|part| part.len() + 8).sum()
}

/// Writes a request for one partition, which the library lets nobody else make. Lengths count from 1, since 0 is null.
fn write_request(transactional_id: &str, (topic, partition): (&str, i32), batch: &[u8], out: &mut BytesMut) {
    const FROM_ALL_REPLICAS: i16 = -1;
    const LIST_OF_ONE: u8 = 2;
    let with_length = |bytes: &[u8], out: &mut BytesMut| {
        prost::encoding::encode_varint(bytes.len() as u64 + 1, out);
        out.put_slice(bytes);
    };
    with_length(transactional_id.as_bytes(), out);
    out.put_i16(FROM_ALL_REPLICAS);
    out.put_i32(REQUEST_SECONDS as i32 * 1000);
    out.put_u8(LIST_OF_ONE);
    with_length(topic.as_bytes(), out);
    out.put_u8(LIST_OF_ONE);
    out.put_i32(partition);
    with_length(batch, out);
    // The partition, the topic and the request each end with their number of tagged fields.
    out.put_slice(&[0; 3]);
}

impl Bulk<'_> {
    pub async fn encode(&self, messages: Vec<Record>) -> krafka::Result<Batches> {
        let count = self.producer.partitions_for(self.topic).await?.len().max(1);
        let (mut by_partition, without_key) = (vec![Vec::new(); count], rand::random_range(0..count));
        for message in messages {
            let partition =
                message.key.as_ref().map_or(without_key, |key| (murmur2(key) & 0x7fff_ffff) as usize % count);
            by_partition[partition].push(message);
        }
        let (mut batches, now) = (Batches::new(), jiff::Timestamp::now().as_millisecond());
        for (partition, messages) in (0..).zip(by_partition) {
            let (mut messages, mut sequence) = (messages.into_iter().peekable(), 0);
            while messages.peek().is_some() {
                let (mut batch, mut bytes) = (RecordBatch::new().with_compression(self.compression), 0);
                while let Some(message) =
                    messages.next_if(|next| bytes == 0 || bytes + weight(next) <= BATCH_BYTES)
                {
                    bytes += weight(&message);
                    batch.records.push(message.with_offset_delta(batch.records.len() as i32));
                }
                (batch.producer_id, batch.producer_epoch) =
                    (self.producer.producer_id(), self.producer.producer_epoch());
                (batch.base_timestamp, batch.max_timestamp, batch.attributes.is_transactional) =
                    (now, now, true);
                (batch.base_sequence, batch.last_offset_delta) = (sequence, batch.records.len() as i32 - 1);
                sequence += batch.records.len() as i32;
                batches.entry(partition).or_default().push(batch.encode()?);
                tokio::task::yield_now().await;
            }
        }
        Ok(batches)
    }

    async fn send_one(&self, index: i32, records: Bytes) -> krafka::Result<()> {
        let request = |out: &mut BytesMut| {
            write_request(self.producer.transactional_id(), (self.topic, index), &records, out);
            Ok(())
        };
        let leader = kafka_metadata(self.kafka).get_leader_connection(self.topic, index).await?;
        leader.await_throttle().await;
        let mut answer = leader.send_request(ApiKey::Produce, PRODUCE_VERSION, request).await?;
        let answer = ProduceResponse::decode_versioned(PRODUCE_VERSION, &mut answer)?;
        leader.notify_throttle(answer.throttle_time_ms);
        match answer
            .responses
            .iter()
            .flat_map(|topic| &topic.partition_responses)
            .map(|own| own.error_code)
            .next()
        {
            Some(code) if code.is_ok() => Ok(()),
            Some(code) => Err(KrafkaError::broker(code, format!("at partition {index} of `{}`", self.topic))),
            None => Err(KrafkaError::illegal_state("the broker's answer names no partition")),
        }
    }

    /// Returns the errors once no request is under way, so that none can arrive after an abort.
    pub async fn send(&self, batches: Batches) -> Vec<KrafkaError> {
        let in_order = async |(partition, batches): (i32, Vec<Bytes>)| {
            for batch in batches {
                self.send_one(partition, batch).await?;
            }
            Ok(())
        };
        join_all(Vec::from_iter(batches.into_iter().map(in_order)))
            .await
            .into_iter()
            .filter_map(Result::err)
            .collect()
    }
}
