//! The settings of Kafka's source and sink.

#[cfg(feature = "kafka")]
mod bulk;
#[cfg(feature = "kafka")]
mod client;
#[cfg(feature = "kafka")]
mod fetcher;
#[cfg(feature = "kafka")]
mod sink;
#[cfg(feature = "kafka")]
mod source;

use weir_model::{
    catalog::{
        Decoding, Encoding, Format, Role, Secret, Settings, Tls,
        formats::{decoding, encoding},
        network::{host_and_port, is_loopback, login, tls_files},
        settings::{distinct_names, names, optional_text},
    },
    reader::{Field, Fields},
};

use super::unless_built;
use crate::api::{Config, Kind};

pub const SOURCE: Kind = Kind::new("kafka-source", "Reads topics of Kafka", read_source);
pub const SINK: Kind = Kind::new("kafka-sink", "Writes records to a topic of Kafka", read_sink);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mechanism {
    Plain,
    ScramSha256,
    ScramSha512,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Compression {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

#[derive(Clone, Debug, PartialEq)]
struct Cluster {
    brokers: Vec<(String, u16)>,
    tls: Option<Tls>,
    username: Option<Secret>,
    password: Option<Secret>,
    mechanism: Mechanism,
}

/// Each names the field that gets this part of a message.
#[derive(Clone, Debug, PartialEq)]
struct Extras {
    key: Option<String>,
    headers: Option<String>,
    topic: Option<String>,
    partition: Option<String>,
    offset: Option<String>,
    time: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct KafkaSource {
    cluster: Cluster,
    topics: Vec<String>,
    group: Option<String>,
    starts_at_end: bool,
    extras: Extras,
    decoding: Decoding,
}

#[derive(Clone, Debug, PartialEq)]
struct KafkaSink {
    cluster: Cluster,
    topic: String,
    receipts_topic: String,
    key: Option<String>,
    headers: Vec<String>,
    compression: Compression,
    encoding: Encoding,
}

fn cluster(fields: &Fields) -> Option<Cluster> {
    // `tls: true` asks for the system's authorities.
    let by_flag = |field: &Field| field.flag()?.then(Tls::default);
    let tls =
        fields.get("tls").and_then(|field| field.one_or_mapping(by_flag, |files| Some(tls_files(files))));
    let (username, password) = login(fields);
    let mechanisms = [
        ("plain", Mechanism::Plain),
        ("scram-sha-256", Mechanism::ScramSha256),
        ("scram-sha-512", Mechanism::ScramSha512),
    ];
    let mechanism = fields.get("sasl").and_then(|field| field.choice(&mechanisms));
    if username.is_none() {
        fields.refuse("sasl", "SASL needs a `username` and a `password`", "add them");
    }
    let field = fields.require("brokers", "kafka.example.com:9092")?;
    let written = field.names()?.join(",");
    let brokers = written.split(',').map(|broker| host_and_port(broker.trim(), 9092)).collect::<Option<_>>();
    let brokers =
        brokers.or_else(|| field.fail("a broker is HOST:PORT", "write it like kafka.example.com:9092"))?;
    Some(Cluster { brokers, tls, username, password, mechanism: mechanism.unwrap_or(Mechanism::Plain) })
}

fn check_topic(field: &Field, name: String) -> Option<String> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=249).contains(&name.len()) && name.bytes().all(is_legal) {
        return Some(name);
    }
    field.fail(format!("`{name}` is not a topic's name"), "use up to 249 letters, digits, `.`, `_` and `-`")
}

fn read_source(fields: &Fields) -> Option<Config> {
    let (cluster, decoding, group) =
        (cluster(fields), decoding(fields, Format::Jsonl), optional_text(fields, "group"));
    let starts_at_end =
        fields.get("start").and_then(|field| field.choice(&[("earliest", false), ("latest", true)]));
    let [key, headers, topic, partition, offset, time] =
        ["key_field", "headers_field", "topic_field", "partition_field", "offset_field", "time_field"]
            .map(|key| optional_text(fields, key));
    let extras = Extras { key, headers, topic, partition, offset, time };
    let field = fields.require("topic", "readings")?;
    let topics = fields
        .get("topic")
        .and_then(distinct_names)?
        .into_iter()
        .map(|name| check_topic(&field, name))
        .collect::<Option<_>>()?;
    Some(Config::of(KafkaSource {
        cluster: cluster?,
        topics,
        group,
        starts_at_end: starts_at_end.unwrap_or(false),
        extras,
        decoding,
    }))
}

fn read_sink(fields: &Fields) -> Option<Config> {
    use Compression::*;
    let (cluster, encoding) = (cluster(fields), encoding(fields));
    let codecs = [("none", None), ("gzip", Gzip), ("snappy", Snappy), ("lz4", Lz4), ("zstd", Zstd)];
    let compression = fields.get("compression").and_then(|field| field.choice(&codecs)).unwrap_or(Lz4);
    let (key, headers) = (optional_text(fields, "key"), names(fields, "headers"));
    let topic = |field: Field| check_topic(&field, field.text()?);
    let receipts_topic = fields.get("receipts_topic").and_then(topic).unwrap_or("weir-receipts".to_owned());
    let topic = fields.require("topic", "readings").and_then(topic)?;
    if topic == receipts_topic {
        fields.refuse("topic", "the sink keeps its receipts in this topic", "choose another");
    }
    Some(Config::of(KafkaSink {
        cluster: cluster?,
        topic,
        receipts_topic,
        key,
        headers,
        compression,
        encoding,
    }))
}

impl Cluster {
    fn is_local(&self) -> bool {
        self.brokers.iter().any(|(host, _)| is_loopback(host))
    }
}

impl Settings for KafkaSource {
    fn dials_loopback(&self) -> bool {
        self.cluster.is_local()
    }

    fn has_state(&self) -> bool {
        true
    }

    fn role(&self) -> Role {
        Role::Source
    }

    /// What it has not read is still at the broker.
    fn holds_events(&self) -> bool {
        false
    }

    fn merges_inputs(&self) -> bool {
        true
    }
}

impl Settings for KafkaSink {
    fn dials_loopback(&self) -> bool {
        self.cluster.is_local()
    }

    fn role(&self) -> Role {
        Role::Sink
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.key.iter().chain(&self.headers).map(String::as_str).chain(self.encoding.columns()).collect()
    }
}

unless_built!("kafka", KafkaSource);
unless_built!("kafka", KafkaSink);
