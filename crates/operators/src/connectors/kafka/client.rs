//! Connects to Kafka, and tells its errors apart.

use std::{collections::BTreeMap, time::Duration};

use anyhow::anyhow;
use krafka::{
    Kafka, KrafkaError,
    admin::{AdminClient, ListOffsetsOptions, OffsetSpec, TopicDescription},
    auth::{AuthConfig, TlsConfig},
    consumer::{AutoOffsetReset, Consumer, IsolationLevel, TopicPartition},
    error::ErrorCode,
};

use super::{Cluster, Mechanism};
use crate::{
    api::{host::Host, probe::Failure},
    connectors::tls,
};

pub const REQUEST_SECONDS: u64 = 15;
const FETCH_BYTES: i32 = 1 << 20;
const PARTITION_FETCH_BYTES: i32 = 128 << 10;
/// A batch of records may unpack to this size.
const LARGEST_BATCH: usize = 64 << 20;

pub type Partition = (String, i32);

impl From<KrafkaError> for Failure {
    fn from(error: KrafkaError) -> Failure {
        use ErrorCode::*;
        match error {
            KrafkaError::Auth { .. }
            | KrafkaError::Config { .. }
            | KrafkaError::Broker {
                code:
                    TopicAuthorizationFailed
                    | GroupAuthorizationFailed
                    | TransactionalIdAuthorizationFailed
                    | ClusterAuthorizationFailed,
                ..
            } => Failure::Refused(anyhow!("{error}")),
            // The library's messages repeat their causes, so only the outermost is kept.
            error => match (error.to_string(), tls::classify(error.into())) {
                (message, Failure::Refused(_)) => Failure::Refused(anyhow!(message)),
                (message, Failure::Passing(_)) => Failure::Passing(anyhow!(message)),
            },
        }
    }
}

impl Cluster {
    pub fn shown(&self) -> String {
        let shown = |(host, port): &(String, u16)| {
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
        };
        Vec::from_iter(self.brokers.iter().map(shown)).join(",")
    }

    /// Secrets are read each time, so that new ones take effect.
    pub fn credentials(&self, host: &Host) -> anyhow::Result<Option<AuthConfig>> {
        let sasl = host.login(&self.username, &self.password)?.map(|(name, password)| match self.mechanism {
            Mechanism::Plain => AuthConfig::sasl_plain(name, password),
            Mechanism::ScramSha256 => AuthConfig::sasl_scram_sha256(name, password),
            Mechanism::ScramSha512 => AuthConfig::sasl_scram_sha512(name, password),
        });
        let Some(files) = &self.tls else { return Ok(sasl) };
        // This names a file that cannot be used, as it does for every other connector.
        tls::client(files, host)?;
        let mut tls = match &files.ca {
            Some(ca) => TlsConfig::new().with_ca_cert_pem(host.read_secret_file(ca)?),
            None => TlsConfig::new().with_native_roots(),
        };
        if let Some((cert, key)) = &files.identity {
            tls = tls.with_client_cert_pem(host.read_secret_file(cert)?, host.read_secret_file(key)?);
        }
        Ok(Some(match sasl {
            Some(sasl) => sasl.with_tls(tls),
            None => AuthConfig::ssl(tls),
        }))
    }

    /// Only a sink lets the broker make a topic that is missing, and only if the broker is set to.
    pub async fn connect(&self, host: &Host, writes: bool) -> Result<Kafka, Failure> {
        let mut builder = Kafka::builder(self.shown())
            .client_id("weir")
            .request_timeout(Duration::from_secs(REQUEST_SECONDS))
            .allow_auto_create_topics(writes);
        if let Some(security) = self.credentials(host)? {
            builder = builder.security(security);
        }
        Ok(builder.connect().await?)
    }
}

pub fn admin(kafka: &Kafka) -> AdminClient {
    kafka.admin().metrics_push(false).default_api_timeout(Duration::from_secs(5))
}

/// The consumer joins no group, and reads only what has been committed.
pub async fn consumer(kafka: &Kafka) -> Result<Consumer, Failure> {
    let builder = kafka.consumer_without_group().metrics_push(false).enable_auto_commit(false);
    let builder =
        builder.isolation_level(IsolationLevel::ReadCommitted).auto_offset_reset(AutoOffsetReset::None);
    let builder = builder.fetch_max_bytes(FETCH_BYTES).max_decompressed_size(LARGEST_BATCH);
    // Under a limit on records, the library would drop the answers of all but the first partitions, which starves the rest.
    Ok(builder
        .max_partition_fetch_bytes(PARTITION_FETCH_BYTES)
        .max_poll_records(-1)
        .max_buffered_records(0)
        .build()
        .await?)
}

/// Returns `None` if there is no such topic.
pub async fn describe(admin: &AdminClient, topic: &str) -> Result<Option<TopicDescription>, Failure> {
    match admin.describe_topics([topic], Default::default()).await?.remove(topic) {
        None
        | Some(Err(
            KrafkaError::UnknownTopic { .. }
            | KrafkaError::Broker { code: ErrorCode::UnknownTopicOrPartition, .. },
        )) => Ok(None),
        Some(found) => Ok(Some(found?)),
    }
}

pub fn no_such_topic(topic: &str) -> Failure {
    Failure::Refused(anyhow!("the cluster has no topic `{topic}`"))
}

/// Each partition has its own result, so that one without a leader holds up no other.
pub async fn offsets(
    admin: &AdminClient,
    partitions: impl IntoIterator<Item = Partition>,
    (spec, read_committed): (OffsetSpec, bool),
) -> Result<BTreeMap<Partition, Result<i64, KrafkaError>>, Failure> {
    let specs = Vec::from_iter(
        partitions.into_iter().map(|(topic, partition)| (TopicPartition::new(topic, partition), spec)),
    );
    let found =
        admin.list_offsets(specs, ListOffsetsOptions::default().read_committed(read_committed)).await?;
    Ok(found
        .into_iter()
        .map(|(own, listed)| ((own.topic, own.partition), listed.map(|listed| listed.offset)))
        .collect())
}

/// Returns `None` if the partition has no message that late, or cannot tell yet.
pub async fn offset(
    admin: &AdminClient,
    partition: &Partition,
    spec: OffsetSpec,
) -> Result<Option<i64>, Failure> {
    match offsets(admin, [partition.clone()], (spec, false)).await?.remove(partition) {
        None | Some(Err(KrafkaError::Broker { code: ErrorCode::OffsetNotAvailable, .. })) => Ok(None),
        Some(found) => Ok(Some(found?)),
    }
}
