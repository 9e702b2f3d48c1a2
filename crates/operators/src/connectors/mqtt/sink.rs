//! Publishes records in order, and keeps each until the broker has answered for it.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use anyhow::bail;
use weir_mesh::Shutdown;
use weir_model::{
    catalog::{
        Broker, Encoding, FieldUse, Role, Settings, formats::encoding, network::broker, settings::flag,
    },
    reader::{Field, Fields},
};
use weir_proto::v1 as pb;
use weir_record::{Record, Value, formats::encode};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Dialer,
    packets::{Incoming, Outgoing, SessionTerms, Verdict},
    session::{Connection, HungUp},
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Config, Kind, Manual,
        background::Job,
        host::Host,
        probe::{self, Probe},
    },
    connectors::{
        mqtt::{Credentials, is_topic},
        sink_buffer::{BufferedSink, QueuedRecord, SinkBuffer},
    },
};

pub const KIND: Kind = Kind::new("mqtt-sink", "Publishes to an MQTT broker", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Publishes one record a message to an MQTT broker, in order, and reconnects by itself. An event \
        counts as delivered once the broker has acknowledged it or, under QoS 0, has answered a ping \
        that follows it. After a crash or a broken connection the sink may \
        [repeat](../delivery.md#repeats) its last messages.\n\n\
        A record is rejected if the broker refuses it or, under version 5, states a size limit below it. \
        A passing refusal, such as a quota, is tried again. If the broker hangs up on a record, the sink \
        sends it alone and rejects it after 4 more hang-ups, or after 100 if the broker has taken a \
        message of that topic and size before.",
    example: "{broker: \"mqtt://localhost\", topic: \"alarms/{sensor}\"}",
    settings: &[
        (
            "topic",
            "The topic to publish to, in which `{FIELD}` stands for the record's value of that field. A \
            record that gives no valid topic is rejected.",
        ),
        ("retain", "Whether to publish retained messages. The default is `false`."),
        crate::connectors::INFLUX_TIME,
        crate::connectors::INFLUX_TIME_UNIT,
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct MqttSink {
    pub broker: Broker,
    /// The pieces alternate between literal text and the name of a field, starting with text.
    pub topic: Vec<String>,
    pub retain: bool,
    pub encoding: Encoding,
}

fn topic_template(field: Field) -> Option<Vec<String>> {
    let text = field.text()?;
    let pieces: Vec<String> = text.split(['{', '}']).map(str::to_owned).collect();
    let braces: String = text.chars().filter(|c| "{}".contains(*c)).collect();
    if braces != "{}".repeat(pieces.len() / 2) || pieces.iter().skip(1).step_by(2).any(String::is_empty) {
        return field.fail("its braces do not each hold a field's name", "write it like \"alarms/{sensor}\"");
    }
    if !is_topic(&text) {
        return field.fail(format!("`{text}` cannot be published to"), "use a topic without `+` and `#`");
    }
    Some(pieces)
}

fn read(fields: &Fields) -> Option<Config> {
    let (broker, encoding, retain) = (broker(fields), encoding(fields), flag(fields, "retain"));
    let topic = fields.require("topic", "\"alarms/{sensor}\"").and_then(topic_template);
    Some(Config::of(MqttSink { broker: broker?, topic: topic?, retain, encoding }))
}

impl Settings for MqttSink {
    fn fields(&self) -> FieldUse {
        self.encoding.fields().reading("topic", self.topic.iter().skip(1).step_by(2))
    }

    fn role(&self) -> Role {
        Role::Sink
    }

    fn broker(&self) -> Option<&Broker> {
        Some(&self.broker)
    }

    fn anchor(&self) -> Option<String> {
        self.broker.is_local().then(|| format!("it reaches {} on its own node", self.broker.url))
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.encoding.columns()
    }
}

impl Build for MqttSink {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let (config, mut spec, host) = (self.clone(), args.spec.clone(), args.context.host.clone());
        // A sink that has been replaced may still run, and the two would evict each other under one client id.
        spec.name += &format!(" {} {}", host.boot.id, host.scratch.display());
        let start = move |buffer: &Arc<SinkBuffer>| {
            publish(&config, Dialer::of(&config.broker, &spec, &host), buffer)
        };
        Ok(BuiltOperator::operator(
            BufferedSink::start(0, args.state, args.context, start)?.stamping(&self.encoding),
        ))
    }

    fn probe(&self, _: &Host, is_for_move: bool) -> Option<Probe> {
        is_for_move.then(|| probe::dial(&self.broker.host, self.broker.port))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        Credentials::read(&self.broker, host).map(drop)
    }
}

/// A stopping sink waits this long for acknowledgements, so that records in flight need not be sent again.
const ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_millis(700);
/// A record becomes a dead letter once the broker has hung up on it this often when it was sent alone. If the
/// broker has taken similar records before, the cause is more likely a quota, so the sink tries for minutes.
const STRIKES: u32 = 4;
const STRIKES_IF_FAMILIAR: u32 = 100;
const MOST_TOPICS_REMEMBERED: usize = 4096;

/// A flight is a record on its way to the broker.
struct Flight {
    queued: QueuedRecord,
    /// This is the record's packet id or, under QoS 0, the number of the ping that follows it.
    answered_by: u64,
    topic_hash: u64,
    bytes: usize,
}

/// The publisher holds what lasts from one connection to the next.
struct Publisher {
    config: MqttSink,
    buffer: Arc<SinkBuffer>,
    flights: VecDeque<Flight>,
    /// These records are finished while an earlier one is not. A refused one comes with the reason.
    settled: BTreeMap<u64, (QueuedRecord, Option<String>)>,
    /// Records before this sequence number are sent singly, since one of them may have ended a connection.
    alone_until: u64,
    strikes: u32,
    taken_topics: HashSet<u64>,
    largest_taken: usize,
}

pub fn publish(config: &MqttSink, mut dialer: Dialer, buffer: &Arc<SinkBuffer>) -> anyhow::Result<Job> {
    let mut publisher = Publisher {
        config: config.clone(),
        buffer: buffer.clone(),
        flights: VecDeque::new(),
        settled: BTreeMap::new(),
        alone_until: 0,
        strikes: 0,
        taken_topics: HashSet::new(),
        largest_taken: 0,
    };
    Job::start(async move |stop| {
        while !stop.is_cancelled() {
            let Err(failure) = publisher.run(&mut dialer, &stop).await else { return };
            if publisher.blame(&failure) {
                dialer.backoff.reset();
            }
            dialer.rest_after(failure, &publisher.buffer.notice, &stop).await;
        }
    })
}

fn topic(template: &[String], record: &Record) -> Result<String, String> {
    let mut topic = String::new();
    for (index, piece) in template.iter().enumerate() {
        match (index % 2 == 1).then(|| record.require(piece)).transpose()? {
            None => topic += piece,
            Some(Value::Null) => return Err(format!("the field `{piece}` is null")),
            Some(value) => topic += &value.key(),
        }
    }
    // A broker hangs up on those who send it such characters.
    let is_noncharacter = |c: char| matches!(c as u32, 0xfdd0..=0xfdef) || c as u32 & 0xfffe == 0xfffe;
    if is_topic(&topic) && !topic.contains(is_noncharacter) {
        Ok(topic)
    } else {
        Err(format!("{topic:?} cannot be a topic"))
    }
}

impl Publisher {
    /// Runs one connection. It returns `Ok` only when it is told to stop.
    async fn run(&mut self, dialer: &mut Dialer, stop: &Shutdown) -> anyhow::Result<()> {
        let Some(dialled) = stop.run_until_cancelled(dialer.dial(false)).await else { return Ok(()) };
        let ((mut connection, terms), buffer) = (dialled?, self.buffer.clone());
        let mut next = buffer.positions()[1];
        // Only a connection that has been seen to work counts against a record.
        if next < self.alone_until {
            connection.ping()?;
            stop.run_until_cancelled(connection.next(true)).await.transpose()?;
        } else {
            buffer.notice.all_is_well();
        }
        while !stop.is_cancelled() {
            let is_alone = buffer.positions()[1] < self.alone_until;
            let room = if is_alone { 1 } else { terms.most_in_flight }.saturating_sub(self.flights.len());
            tokio::select! {
                () = stop.cancelled() => {}
                packet = connection.next(true) => self.on_packet(packet?, &connection)?,
                records = buffer.next(next, room, false), if room > 0 => {
                    next = records.last().map_or(next, |last| last.sequence + 1);
                    self.send(records, &mut connection, terms)?;
                }
            }
        }
        let land = async {
            while !self.flights.is_empty() {
                let packet = connection.next(true).await?;
                self.on_packet(packet, &connection)?;
            }
            anyhow::Ok(())
        };
        let _ = tokio::time::timeout(ACKNOWLEDGEMENT_WAIT, land).await;
        connection.leave().await;
        Ok(())
    }

    fn send(
        &mut self,
        mut records: Vec<QueuedRecord>,
        connection: &mut Connection,
        terms: SessionTerms,
    ) -> anyhow::Result<()> {
        let before = self.flights.len();
        records.retain(|queued| !self.settled.contains_key(&queued.sequence));
        for queued in records {
            let mut payload = Vec::new();
            let written = encode::write_row(&self.config.encoding, &queued.record, &mut payload);
            let topic = match written.and_then(|()| topic(&self.config.topic, &queued.record)) {
                Ok(topic) => topic,
                Err(reason) => {
                    self.settle(queued, Some(reason));
                    continue;
                }
            };
            // A packet also holds the topic's length, an id, the properties' length and a header.
            let (id, body) = ((queued.sequence % 0xffff) as u16 + 1, topic.len() + payload.len() + 3);
            let body = body + if connection.dialect.acknowledged { 2 } else { 0 };
            let bytes = 1 + prost::length_delimiter_len(body) + body;
            if bytes > terms.largest_packet {
                let reason =
                    format!("it is larger than the {} bytes that the broker takes", terms.largest_packet);
                self.settle(queued, Some(reason));
                continue;
            }
            connection.send(Outgoing::Publish {
                id,
                topic: &topic,
                retain: self.config.retain,
                payload: payload.into(),
            })?;
            self.flights.push_back(Flight {
                queued,
                answered_by: id.into(),
                topic_hash: xxh3_64(topic.as_bytes()),
                bytes,
            });
        }
        // Under QoS 0, only a ping shows whether the broker read these records or hung up on one of them.
        if !connection.dialect.acknowledged && self.flights.len() > before {
            let ping = connection.ping()?;
            self.flights.range_mut(before..).for_each(|flight| flight.answered_by = ping);
        }
        Ok(())
    }

    fn on_packet(&mut self, packet: Incoming, connection: &Connection) -> anyhow::Result<()> {
        match packet {
            Incoming::Acknowledged(_, Verdict::Later(reason)) => bail!("it takes no more for now ({reason})"),
            Incoming::Acknowledged(id, verdict) => {
                let index = self.flights.iter().position(|flight| flight.answered_by == u64::from(id));
                match (index.and_then(|index| self.flights.remove(index)), verdict) {
                    (Some(flight), Verdict::Refused(reason)) => {
                        self.settle(flight.queued, Some(format!("the broker refused it ({reason})")))
                    }
                    (flight, _) => flight.into_iter().for_each(|flight| self.on_taken(flight)),
                }
            }
            Incoming::Pong if !connection.dialect.acknowledged => {
                while let Some(flight) =
                    self.flights.pop_front_if(|flight| flight.answered_by <= connection.pings_answered)
                {
                    self.on_taken(flight);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn on_taken(&mut self, flight: Flight) {
        self.largest_taken = self.largest_taken.max(flight.bytes);
        self.taken_topics
            .extend((self.taken_topics.len() < MOST_TOPICS_REMEMBERED).then_some(flight.topic_hash));
        self.settle(flight.queued, None);
    }

    /// Finishes a record. The buffer is told of finished records in their order.
    fn settle(&mut self, queued: QueuedRecord, refusal: Option<String>) {
        if queued.sequence < self.alone_until {
            self.strikes = 0;
            self.buffer.notice.all_is_well();
        }
        self.settled.insert(queued.sequence, (queued, refusal));
        while let Some((queued, refusal)) = self.settled.remove(&self.buffer.positions()[1]) {
            match refusal {
                Some(reason) => self.buffer.refuse(queued, reason),
                None => self.buffer.delivered_before(queued.sequence + 1),
            }
        }
    }

    /// Counts a lost connection against the records in flight. Returns true if that has made a dead letter.
    fn blame(&mut self, failure: &anyhow::Error) -> bool {
        let mut flights = std::mem::take(&mut self.flights);
        let Some(last) = flights.pop_back() else { return false };
        let was_alone = flights.is_empty() && last.queued.sequence < self.alone_until;
        self.alone_until = self.alone_until.max(last.queued.sequence + 1);
        let Some(HungUp(reason)) = failure.downcast_ref().filter(|_| was_alone) else { return false };
        let is_familiar = self.taken_topics.contains(&last.topic_hash) && last.bytes <= self.largest_taken;
        self.strikes += 1;
        let is_refused = self.strikes >= if is_familiar { STRIKES_IF_FAMILIAR } else { STRIKES };
        if is_refused {
            let advice = "it may be too large, or its topic not allowed";
            self.settle(last.queued, Some(format!("the broker hangs up on it ({reason}); {advice}")));
        }
        is_refused
    }
}
