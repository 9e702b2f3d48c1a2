//! Subscribes, and acknowledges a message once it is on disk.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, bail};
use futures_util::{StreamExt, stream::FuturesOrdered};
use weir_mesh::Shutdown;
use weir_model::{
    catalog::{
        Broker, Decoding, FieldUse, Role, Settings,
        formats::mqtt_decoding,
        network::broker,
        settings::{distinct_names, optional_text},
    },
    reader::Fields,
};
use weir_proto::v1 as pb;

use super::{
    Dialer,
    packets::{Incoming, Outgoing, Received},
    session::{Connection, HungUp},
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Condition, Config, Kind, Manual, background::Job, clock, host::Host,
    },
    connectors::{
        buffered_source::{BufferedSource, JOURNAL_ANCHOR},
        mqtt::{Credentials, is_topic},
        source_buffer::{Arrival, DedupKey, Pending, SourceBuffer, Subscriptions},
    },
};

pub const KIND: Kind =
    Kind::new("mqtt-source", "Subscribes to topics of an MQTT broker", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Subscribes to topics of an MQTT broker, and acknowledges each message once it is on the node's \
        disk. It reconnects by itself. Retained messages are taken when it first subscribes to a filter, \
        and skipped when it has to subscribe again. If the broker refuses one filter, the source reads \
        the others and the pipeline is `degraded`. A message that the broker marks as sent before is \
        dropped if it matches one of the last 2,048, unless the broker has used its packet id for \
        several of those.\n\n\
        Under QoS 1 the session is persistent, so the broker queues messages while the source is away or \
        held back. Beyond its own limit the broker drops them, and Weir cannot tell; Mosquitto's \
        `max_queued_messages` is 1,000 unless you raise it. Deleting the pipeline or removing the source \
        ends the session, and so does an update of `client_id`, whose default follows the operator's \
        name. If the broker cannot be reached then, the session stays for a day under version 5, and for \
        as long as the broker decides under 3.1.1.\n\n\
        With `format: sparkplug`, each metric of a Sparkplug B message becomes a record with `group`, \
        `node`, `device`, `event`, `metric`, `value`, `timestamp` and `quality`. The `event` is `birth`, \
        `data` or `history`, or `death` for a record without a metric; a node's death is also that of \
        its devices. The `quality` is `good`, `bad` or `stale`, and only a good metric has a value. A \
        node's own metrics have a null `device`, a template's members are called `INSTANCE/MEMBER`, a \
        data set is `{columns, rows}`, and bytes are Base64. Commands, `STATE` and the protocol's own \
        metrics are left out, and Weir does not act as a primary host.\n\n\
        The source keeps Sparkplug aliases through a crash, and asks a node for its births when a \
        sequence number is skipped or a metric is unknown. Its user must therefore be allowed to publish \
        to `NCMD`, and `topic` must cover all of a node's messages. A compressed payload, or a message \
        with a metric that no birth has named, becomes a dead letter; the message's other metrics go on. \
        Sparkplug nodes publish under QoS 0, so the broker keeps nothing for an absent source unless it \
        is set to, as with Mosquitto's `queue_qos0_messages`.",
    example: "broker: mqtts://broker.example.com\n\
        topic: [plant/+/temperature, \"yard/#\"]\n\
        topic_field: topic\n\
        username: weir\n\
        password: {env: WEIR_SECRET_MQTT}",
    settings: &[
        (
            "topic",
            "One topic filter or a list of them, which may use `+` and `#`. A broker may send a message \
            once for each filter that it matches.",
        ),
        (
            "time_unit",
            "The unit of numeric times under the format `influx`: `s`, `ms`, `us` or `ns`. By default it \
            is [inferred from the number's size](../connectors.md#times).",
        ),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct MqttSource {
    pub broker: Broker,
    pub topics: Vec<String>,
    pub topic_field: Option<String>,
    pub decoding: Decoding,
}

fn is_topic_filter(text: &str) -> bool {
    let levels: Vec<&str> = text.split('/').collect();
    let wild = |index: usize| levels[index] == "+" || (levels[index] == "#" && index + 1 == levels.len());
    let tamed: Vec<&str> =
        (0..levels.len()).map(|index| if wild(index) { "a" } else { levels[index] }).collect();
    is_topic(&tamed.join("/"))
}

fn read(fields: &Fields) -> Option<Config> {
    let (broker, decoding) = (broker(fields), mqtt_decoding(fields));
    let topic_field = optional_text(fields, "topic_field");
    let topics = fields.require("topic", "\"plant/+/temperature\"").and_then(distinct_names)?;
    if let Some(topic) = topics.iter().find(|topic| !is_topic_filter(topic)) {
        let fix = "`+` stands for one whole level, and `#` for all that follow, as in \"plant/+/pump/#\"";
        fields.refuse("topic", &format!("`{topic}` is not a topic filter"), fix);
    }
    Some(Config::of(MqttSource { broker: broker?, topics, topic_field, decoding }))
}

impl Settings for MqttSource {
    fn fields(&self) -> FieldUse {
        self.decoding.fields().adding(&self.topic_field)
    }

    fn decoding(&self) -> Option<&Decoding> {
        Some(&self.decoding)
    }

    fn role(&self) -> Role {
        Role::Source
    }

    fn broker(&self) -> Option<&Broker> {
        Some(&self.broker)
    }

    fn anchor(&self) -> Option<String> {
        Some(JOURNAL_ANCHOR.to_owned())
    }
}

impl Build for MqttSource {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let decoder = match self.decoding.format {
            #[cfg(feature = "sparkplug")]
            weir_model::catalog::Format::Sparkplug => {
                Some(crate::connectors::sparkplug::decoder(&args.context.store))
            }
            _ => None,
        };
        Ok(BuiltOperator::source(BufferedSource::start_with(
            &args.spec.name,
            (&self.decoding, decoder),
            self.topic_field.clone(),
            args.state,
            args.context,
            |buffer| subscribe(self, Dialer::of(&self.broker, args.spec, &args.context.host), buffer),
        )?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        Credentials::read(&self.broker, host).map(drop)
    }
}

/// Once this many bytes are waiting for room in the buffer, nothing more is read.
const HELD_BYTES: usize = 4 << 20;
const MOST_FILTERS_REMEMBERED: usize = 1024;
/// A filter that the broker has hung up on this often in a row is left out for a while, so the rest can flow.
const MOST_HANG_UPS: u32 = 2;
const LEFT_OUT_FOR: Duration = Duration::from_secs(600);

/// Some brokers refuse a filter by hanging up.
#[derive(Default)]
struct HangUps {
    by_filter: BTreeMap<String, u32>,
    /// This filter has been asked for and has had no answer.
    unanswered: Option<String>,
}

pub fn subscribe(config: &MqttSource, mut dialer: Dialer, buffer: &Arc<SourceBuffer>) -> anyhow::Result<Job> {
    let (filters, buffer) = (config.topics.clone(), buffer.clone());
    buffer.hear(clock::Nanos::MIN);
    Job::start(async move |stop| {
        let mut hang_ups = HangUps::default();
        while !stop.is_cancelled() {
            let Err(failure) = receive(&mut dialer, &filters, &mut hang_ups, &buffer, &stop).await else {
                return;
            };
            if let Some(filter) =
                hang_ups.unanswered.take().filter(|_| failure.is::<HungUp>() && filters.len() > 1)
            {
                *hang_ups.by_filter.entry(filter).or_default() += 1;
            }
            buffer.hear(clock::Nanos::MIN);
            dialer.rest_after(failure, &buffer.notice, &stop).await;
        }
    })
}

fn matches(filter: &str, topic: &str) -> bool {
    let shared = filter.strip_prefix("$share/").and_then(|group| Some(group.split_once('/')?.1));
    // Some brokers have other prefixes of their own, which they take off.
    if shared.is_none() && filter.starts_with('$') && !topic.starts_with('$') {
        return true;
    }
    let mut levels = topic.split('/');
    for wanted in shared.unwrap_or(filter).split('/') {
        match (wanted, levels.next()) {
            ("#", _) => return true,
            (_, Some(level)) if wanted == "+" || wanted == level => {}
            _ => return false,
        }
    }
    levels.next().is_none()
}

/// A subscriber manages one connection's subscriptions.
struct Subscriber<'a> {
    buffer: &'a SourceBuffer,
    filters: &'a [String],
    /// The source had subscribed to these filters before this connection, in any session.
    earlier: Vec<String>,
    /// These filters are asked for in turn on this connection. A packet id is an index here, counted from 1.
    asked: Vec<&'a String>,
    unanswered: usize,
    hang_ups: &'a mut HangUps,
    condition: Condition,
}

impl<'a> Subscriber<'a> {
    fn start(
        connection: &mut Connection,
        session: String,
        remembered: bool,
        filters: &'a [String],
        hang_ups: &'a mut HangUps,
        buffer: &'a SourceBuffer,
    ) -> anyhow::Result<Subscriber<'a>> {
        let mut known = buffer.subscriptions.lock();
        let Subscriptions { filters: mut standing, mut earlier, session: last_session } =
            std::mem::take(&mut *known);
        earlier.retain(|filter| !standing.contains(filter));
        earlier.extend(standing.clone());
        earlier.drain(..earlier.len().saturating_sub(MOST_FILTERS_REMEMBERED));
        if !remembered {
            // The broker numbers its packets anew, so an old id says nothing of a new message.
            buffer.forget_receipts();
            if last_session == session && !standing.is_empty() && connection.dialect.acknowledged {
                buffer.notice.loss(
                    0,
                    "the broker has lost its session, with any messages that waited there".to_owned(),
                );
            }
        }
        standing.retain(|filter| remembered && last_session == session && filters.contains(filter));
        let is_left_out = |filter: &&String| hang_ups.by_filter.get(*filter) >= Some(&MOST_HANG_UPS);
        let (left_out, asked): (Vec<_>, Vec<_>) =
            filters.iter().filter(|filter| !standing.contains(filter)).partition(is_left_out);
        let trouble = left_out
            .first()
            .map(|filter| format!("the broker hangs up on a subscription to `{filter}`"))
            .unwrap_or_default();
        *known = Subscriptions { session, filters: standing, earlier: earlier.clone() };
        drop(known);

        let retired = earlier.iter().filter(|old| remembered && !filters.contains(old));
        (0x8000..).zip(retired).try_for_each(|(id, old)| connection.send(Outgoing::Unsubscribe(id, old)))?;
        let condition = Condition { trouble, ..Condition::default() };
        let mut subscriber =
            Subscriber { buffer, filters, earlier, unanswered: asked.len(), asked, hang_ups, condition };
        subscriber.ask_next(connection)?;
        subscriber.tell();
        Ok(subscriber)
    }

    /// Each filter gets its own packet, since some brokers refuse a whole packet because of one filter.
    fn ask_next(&mut self, connection: &mut Connection) -> anyhow::Result<()> {
        let index = self.asked.len() - self.unanswered;
        self.hang_ups.unanswered = self.asked.get(index).map(|filter| String::clone(filter));
        self.asked
            .get(index)
            .map_or(Ok(()), |filter| connection.send(Outgoing::Subscribe(index as u16 + 1, filter)))
    }

    fn tell(&self) {
        if self.unanswered == 0 {
            self.buffer.notice.tell(self.condition.clone());
        }
    }

    fn on_answer(&mut self, id: u16, granted: Option<bool>, wants_qos_1: bool) {
        let Some(&filter) = self.asked.get(usize::from(id).wrapping_sub(1)) else { return };
        self.hang_ups.by_filter.remove(filter);
        let mut known = self.buffer.subscriptions.lock();
        match granted {
            None => {
                self.condition.trouble = format!("the broker does not allow a subscription to `{filter}`")
            }
            // The filter is asked for again on each connection, so the warning lasts as long as it is true.
            Some(false) if wants_qos_1 => {
                self.condition.warning =
                    format!("the broker grants only QoS 0 for `{filter}`, so messages can be lost");
                let is_new = !known.earlier.contains(filter);
                known.earlier.extend(is_new.then(|| filter.clone()));
            }
            Some(_) => known.filters.push(filter.clone()),
        }
        drop(known);
        self.unanswered = self.unanswered.saturating_sub(1);
        self.tell();
    }

    fn wants(&mut self, message: &Received) -> bool {
        let is_among = |filters: &[String]| filters.iter().any(|filter| matches(filter, &message.topic));
        // Subscribing again brings the retained messages again, and they are not news.
        if message.is_retained && !message.is_resent && !self.asked.is_empty() && is_among(&self.earlier) {
            return false;
        }
        if is_among(self.filters) {
            return true;
        }
        // The message was queued for a filter that the user has since removed.
        if is_among(&self.earlier) {
            return false;
        }
        if self.condition.warning.is_empty() {
            self.condition.warning = format!(
                "the broker delivers `{:.200}`, which matches no `topic`; such messages are taken",
                message.topic
            );
            self.tell();
        }
        true
    }
}

fn weight(arrival: &Option<Arrival>) -> usize {
    512 + arrival.as_ref().map_or(0, |arrival| arrival.payload.len() + arrival.topic.len())
}

/// Waits until the message is on disk, and returns the packet id to acknowledge.
async fn stored(id: u16, pending: Option<Pending>) -> anyhow::Result<u16> {
    if let Some(mut pending) = pending {
        pending.accepted().await.map_err(|why| anyhow!("a message is not acknowledged, since {why}"))?;
    }
    Ok(id)
}

/// Runs one connection. It returns `Ok` only when it is told to stop.
async fn receive(
    dialer: &mut Dialer,
    filters: &[String],
    hang_ups: &mut HangUps,
    buffer: &SourceBuffer,
    stop: &Shutdown,
) -> anyhow::Result<()> {
    let lasting = dialer.broker.acknowledged;
    let Some(dialled) = stop.run_until_cancelled(dialer.dial(lasting)).await else { return Ok(()) };
    let ((mut connection, terms), session) =
        (dialled?, format!("{} {}", dialer.broker.url, dialer.client_id));
    let mut subscriber =
        Subscriber::start(&mut connection, session, terms.remembered, filters, hang_ups, buffer)?;
    let retry_at = tokio::time::Instant::now() + LEFT_OUT_FOR;
    // Messages wait here for room in the buffer. Then many go to disk at once, and are acknowledged in order.
    let (mut held, mut held_bytes) = (VecDeque::<(u16, bool, Option<Arrival>)>::new(), 0);
    let mut on_the_way = FuturesOrdered::new();
    let acknowledge = |connection: &mut Connection, id| {
        if id > 0 { connection.send(Outgoing::Acknowledge(id)) } else { Ok(()) }
    };
    loop {
        let offer = async {
            let (id, is_resent, arrival) = held.front()?;
            let arrival = arrival.as_ref()?;
            Some(buffer.offer(vec![arrival.clone()], DedupKey::of_packet(*id, *is_resent, arrival)).await)
        };
        tokio::select! {
            biased;
            () = stop.cancelled() => break,
            () = tokio::time::sleep_until(retry_at), if !subscriber.hang_ups.by_filter.is_empty() => {
                subscriber.hang_ups.by_filter.clear();
                bail!("it has hung up on some filters, which are asked for again")
            }
            Some(id) = on_the_way.next() => acknowledge(&mut connection, id?)?,
            pending = offer, if !held.is_empty() => {
                if let Some((id, _, arrival)) = held.pop_front() {
                    held_bytes -= weight(&arrival);
                    on_the_way.push_back(stored(id, pending));
                }
            }
            (topic, payload) = buffer.next_reply() => {
                connection.send(Outgoing::Publish { id: 0, topic: &topic, retain: false, payload })?
            }
            () = buffer.doubted.notified(), if !connection.awaits_pong() => drop(connection.ping()?),
            packet = connection.next(held_bytes < HELD_BYTES) => match packet? {
                Incoming::Subscribed(id, granted) => {
                    subscriber.on_answer(id, granted, lasting);
                    subscriber.ask_next(&mut connection)?;
                }
                Incoming::Received(message) => {
                    let arrival = subscriber.wants(&message).then(|| Arrival::new(&message.payload, message.topic.clone()));
                    let arrival = arrival.map(|whole| if message.is_cut { whole.cut() } else { whole });
                    held_bytes += weight(&arrival);
                    held.push_back((message.id, message.is_resent, arrival));
                }
                Incoming::Pong if held.is_empty() && subscriber.unanswered == 0 => buffer.hear(clock::now()),
                _ => {}
            },
        }
    }
    while let Some(id) = on_the_way.next().await {
        acknowledge(&mut connection, id?)?;
    }
    connection.leave().await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn filters_match_as_the_standard_says() {
        for (filter, topic) in
            [("a/#", "a"), ("a/+/c", "a//c"), ("$SYS/#", "$SYS/x"), ("$share/g/a/+", "a/b")]
        {
            assert!(matches(filter, topic), "{filter}");
        }
        for (filter, topic) in [("a/+", "a"), ("a/+", "a/b/c"), ("a", "A"), ("$share/g/a", "g/a")] {
            assert!(!matches(filter, topic), "{filter}");
        }
    }
}
