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
        Decoding, Encoding, FieldUse, Format, Role, Secret, Settings, Tls,
        formats::{decoding, encoding},
        network::{host_and_port, is_loopback, login, tls_files},
        settings::{distinct_names, names, optional_text},
    },
    reader::{Field, Fields},
};

use super::unless_built;
use crate::api::{Config, Kind, Manual};

pub const SOURCE: Kind =
    Kind::new("kafka-source", "Reads topics of Kafka", read_source).described_by(&SOURCE_MANUAL);

const SOURCE_MANUAL: Manual = Manual {
    about: "Reads all partitions of one or more Kafka topics, and takes only committed messages. It finds a \
        new partition within seconds and reads it from its start. A tombstone gives a record only if \
        `key_field` is set. Messages that the broker deletes before they are read are counted as `lost`.\n\n\
        The offsets are part of the source's checkpoint, so each message counts once. The exception is a \
        source that crashes and then reads over 16 million messages before it comes back to a partition, \
        which repeats that partition's messages since the checkpoint.\n\n\
        The source also commits its offsets for lag monitors, but it does not join the consumer group, \
        so no other consumer may use that group. A source that starts afresh, as when a pipeline is \
        deleted and applied again, goes on from the group's offsets.",
    example: "{brokers: \"kafka.example.com:9092\", topic: readings, key_field: sensor}",
    settings: &[
        (
            "tls",
            "Set this to `true` to use TLS with the system's authorities, or name [certificate \
            files](../connectors.md#tls). By default the connection is plaintext.",
        ),
        ("topic", "The topic to read, or a list of topics."),
        (
            "group",
            "The consumer group whose offsets the source commits. The default is \
            `weir/PIPELINE/OPERATOR`, so it changes when the operator is renamed.",
        ),
        (
            "start",
            "Where to begin in a topic that neither the source nor its group has read, either `earliest` \
            or `latest`. The default is `earliest`.",
        ),
        (
            "key_field",
            "The field that gets the message's key. Bytes that are not UTF-8 come as `0x` and hexadecimal \
            digits.",
        ),
        (
            "headers_field",
            "The field that gets the message's headers, as an object. Bytes that are not UTF-8 come as \
            `0x` and hexadecimal digits.",
        ),
        ("partition_field", "The field that gets the message's partition."),
        ("offset_field", "The field that gets the message's offset."),
        ("time_field", "The field that gets the message's time, in Unix milliseconds."),
        (
            "time_unit",
            "The unit of numeric times under the format `influx`: `s`, `ms`, `us` or `ns`. By default it \
            is [inferred from the number's size](../connectors.md#times).",
        ),
    ],
};

pub const SINK: Kind =
    Kind::new("kafka-sink", "Writes records to a topic of Kafka", read_sink).described_by(&SINK_MANUAL);

const SINK_MANUAL: Manual = Manual {
    about: "Writes records to a Kafka topic in transactions. Order holds for each key. A message that the \
        broker refuses as too large or invalid becomes a dead letter.\n\n\
        A consumer with `isolation.level=read_committed` sees each event [exactly \
        once](../delivery.md#exactly-once), also after a crash, a move or a failover. Each transaction \
        adds a receipt for its events to the first partition of `receipts_topic`, and a sink that \
        reconnects leaves out the events that have one. That topic must not be compacted, and its \
        retention must outlast the longest time for which a crashed sink stays down.\n\n\
        The user needs `Write` on `topic`; `Create`, `Read` and `Write` on the topic of receipts; and \
        `Write` on transactional ids that start with `weir/`.",
    example: "brokers: [k1.example.com:9093, k2.example.com:9093]\n\
        tls: true\n\
        sasl: scram-sha-512\n\
        username: weir\n\
        password: {env: WEIR_SECRET_KAFKA}\n\
        topic: summaries\n\
        key: sensor",
    settings: &[
        (
            "tls",
            "Set this to `true` to use TLS with the system's authorities, or name [certificate \
            files](../connectors.md#tls). By default the connection is plaintext.",
        ),
        ("topic", "The topic to write to. It must exist, unless the broker makes topics on demand."),
        (
            "key",
            "The field whose text is the message's key. The key chooses the partition as it does in the \
            Java client.",
        ),
        ("headers", "The fields that also become headers of the same name."),
        (
            "compression",
            "The compression to use: `none`, `gzip`, `snappy`, `lz4` or `zstd`. The default is `lz4`.",
        ),
        (
            "receipts_topic",
            "The topic for receipts, which the sink creates and which sinks can share. The default is \
            `weir-receipts`.",
        ),
        crate::connectors::INFLUX_TIME,
        crate::connectors::INFLUX_TIME_UNIT,
    ],
};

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
    fn fields(&self) -> FieldUse {
        let Extras { key, headers, topic, partition, offset, time } = &self.extras;
        self.decoding.fields().adding([key, headers, topic, partition, offset, time].into_iter().flatten())
    }

    fn decoding(&self) -> Option<&Decoding> {
        Some(&self.decoding)
    }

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
    fn fields(&self) -> FieldUse {
        self.encoding.fields().reading("key", &self.key).reading("headers", &self.headers)
    }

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
