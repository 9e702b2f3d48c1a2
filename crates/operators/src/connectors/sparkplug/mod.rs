//! Decodes Sparkplug B. What births say of names, aliases and types is kept in the operator's store.

mod payload;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use payload::{Datum, Metric, Payload};
use prost::Message;
use serde_json::json;
use weir_record::{
    Record,
    formats::{BadRow, json},
};

use super::{
    buffered_source::Decoder,
    source_buffer::{Arrival, SourceBuffer},
};
use crate::api::state::{Entry, State, key_of};

/// The store has an edge node's session in one table, and its own and its devices' births in the other.
const SESSIONS: usize = 0;
const BIRTHS: usize = 1;
/// A node is asked for its births at most this often.
const REBIRTH_MILLIS: i64 = 5000;
const MOST_METRICS_AT_HAND: usize = 100_000;
const MOST_DEVICES: usize = 10_000;
/// Every record repeats these names, so a short message could otherwise make a great deal of them.
const LONGEST_NAME: usize = 1024;

/// This is a stored format.
#[derive(Clone, Message)]
struct Session {
    /// This counts the node's births and deaths. A birth from another count no longer holds.
    #[prost(uint64, tag = "1")]
    life: u64,
    /// A death with an earlier number than the birth had does not count.
    #[prost(uint64, optional, tag = "2")]
    birth_number: Option<u64>,
    #[prost(uint64, optional, tag = "3")]
    seq: Option<u64>,
    #[prost(int64, tag = "4")]
    asked_at: i64,
    /// The node is asked for its births until they come, since a request may be lost.
    #[prost(bool, tag = "5")]
    needs_births: bool,
}

/// This is a stored format. Its metrics have no values.
#[derive(Clone, Message)]
struct Birth {
    #[prost(uint64, tag = "1")]
    life: u64,
    #[prost(message, repeated, tag = "2")]
    metrics: Vec<Metric>,
    /// A node's own birth lists its living devices, which die with it.
    #[prost(string, repeated, tag = "3")]
    devices: Vec<String>,
}

/// This is a birth, arranged for look-ups.
#[derive(Default)]
struct Names {
    life: u64,
    by_alias: HashMap<u64, String>,
    types: HashMap<String, u32>,
}

impl Names {
    fn of(birth: &Birth) -> Names {
        let by_alias = birth.metrics.iter().filter_map(|own| own.alias.zip(own.name.clone())).collect();
        let types = birth.metrics.iter().filter_map(|own| own.name.clone().zip(own.datatype)).collect();
        Names { life: birth.life, by_alias, types }
    }

    /// Gives each metric its name and type, and takes templates apart into `instance/member`.
    /// Returns whether that could be done for all.
    fn complete(&self, metrics: Vec<Metric>, parent: Option<&Metric>, out: &mut Vec<Metric>) -> bool {
        let mut knows_all = true;
        for mut metric in metrics {
            let own = metric.name.take().filter(|name| !name.is_empty()).map(|name| match parent {
                Some(parent) => format!("{}/{name}", parent.name()),
                None => name,
            });
            metric.name = own
                .or_else(|| self.by_alias.get(&metric.alias?).cloned())
                .filter(|name| name.len() <= LONGEST_NAME);
            metric.datatype =
                metric.datatype.filter(|own| *own > 0).or_else(|| self.types.get(metric.name()).copied());
            metric.timestamp = metric.timestamp.or(parent.and_then(|parent| parent.timestamp));
            let needs_type = matches!(metric.datum, Some(Datum::Int(_) | Datum::Long(_) | Datum::Bytes(_)));
            match metric.datum.take() {
                _ if metric.name.is_none() || (needs_type && metric.datatype.is_none()) => knows_all = false,
                Some(Datum::Template(template)) if template.is_definition => {}
                Some(Datum::Template(template)) => {
                    knows_all &= self.complete(template.metrics, Some(&metric), out);
                    out.push(Metric { datum: Some(Datum::Template(Default::default())), ..metric });
                }
                datum => out.push(Metric { datum, ..metric }),
            }
        }
        knows_all
    }
}

struct Topic<'a> {
    group: &'a str,
    kind: &'a str,
    node: &'a str,
    device: Option<&'a str>,
}

impl Topic<'_> {
    fn key(&self, device: Option<&str>) -> Vec<u8> {
        key_of(&Vec::from_iter([self.group, self.node].into_iter().chain(device).map(str::to_owned)))
    }

    fn record(&self, device: Option<&str>, event: &str, more: serde_json::Value) -> Result<Record, String> {
        let mut fields = json!({"group": self.group, "node": self.node, "device": device, "event": event});
        more.as_object().into_iter().flatten().for_each(|(name, value)| fields[name] = value.clone());
        json::parse(&fields.to_string())
    }

    /// Returns `None` for what only serves the protocol.
    fn reading(&self, event: &str, metric: &Metric, time: u64) -> Option<Result<Record, String>> {
        let name = metric.name();
        let is_control = ["Node Control/", "Device Control/"].iter().any(|start| name.starts_with(start));
        if is_control || name == "bdSeq" || matches!(metric.datum, Some(Datum::Template(_))) {
            return None;
        }
        let (quality, timestamp) = (metric.quality(), metric.timestamp.unwrap_or(time));
        let Some(value) = metric.value(metric.datatype()) else {
            return Some(Err(format!("`{name}` does not fit its type")));
        };
        let event = if metric.is_historical { "history" } else { event };
        let value = Some(value).filter(|_| quality == "good");
        Some(self.record(
            self.device,
            event,
            json!({"metric": name, "value": value, "timestamp": timestamp, "quality": quality}),
        ))
    }
}

struct Sparkplug {
    store: State,
    at_hand: HashMap<Vec<u8>, Arc<Names>>,
    metrics_at_hand: usize,
}

pub fn decoder(store: &State) -> Box<dyn Decoder> {
    Box::new(Sparkplug { store: store.clone(), at_hand: HashMap::new(), metrics_at_hand: 0 })
}

/// This is what one message leads to. It is applied only once all that it needs has been read.
#[derive(Default)]
struct Effects {
    records: Vec<Result<Record, String>>,
    births: Vec<(Vec<u8>, Birth, bool)>,
    needs_births: bool,
    has_missed: bool,
}

impl Sparkplug {
    fn load<T: Message + Default>(&self, table: usize, key: &[u8]) -> Result<Option<T>, String> {
        let mut found = None;
        self.store
            .lock()
            .get(table, key, &mut |entry| found = Some(T::decode(entry.value).unwrap_or_default()))?;
        Ok(found)
    }

    fn names(&mut self, key: Vec<u8>) -> Result<Arc<Names>, String> {
        if let Some(names) = self.at_hand.get(&key) {
            return Ok(names.clone());
        }
        let names = Arc::new(self.load(BIRTHS, &key)?.as_ref().map(Names::of).unwrap_or_default());
        self.metrics_at_hand += names.types.len() + 1;
        if self.metrics_at_hand > MOST_METRICS_AT_HAND {
            (self.at_hand, self.metrics_at_hand) = (HashMap::new(), names.types.len());
        }
        self.at_hand.insert(key, names.clone());
        Ok(names)
    }

    /// Notes in the node's birth whether the topic's device lives.
    fn list_device(
        &self,
        topic: &Topic,
        life: u64,
        lives: bool,
        effects: &mut Effects,
    ) -> Result<(), String> {
        let Some((device, mut birth)) = topic.device.zip(self.load::<Birth>(BIRTHS, &topic.key(None))?)
        else {
            return Ok(());
        };
        birth.devices.retain(|own| own != device);
        birth.devices.extend(
            (lives && birth.life == life && birth.devices.len() < MOST_DEVICES).then(|| device.to_owned()),
        );
        effects.births.push((topic.key(None), birth, false));
        Ok(())
    }

    fn read(
        &mut self,
        topic: &Topic,
        payload: Payload,
        session: &mut Session,
        arrived: u64,
    ) -> Result<Effects, String> {
        let (mut effects, time, key) =
            (Effects::default(), payload.timestamp.unwrap_or(arrived), topic.key(topic.device));
        let birth_number =
            payload.metrics.iter().find(|own| own.name() == "bdSeq").and_then(|own| own.value(0)?.as_u64());
        if !["NBIRTH", "NDEATH"].contains(&topic.kind) {
            effects.has_missed =
                session.seq.zip(payload.seq).is_some_and(|(last, own)| own != last.wrapping_add(1) % 256);
            effects.needs_births = effects.has_missed || session.birth_number.is_none();
        }
        let mut metrics = Vec::new();
        // The broker may publish the will of an old connection after the node has made a new one. Some nodes take
        // their leave with the number of their next connection.
        let is_stale = |(living, dead): (u64, u64)| dead.wrapping_sub(living) % 256 > 1;
        let (event, knows_all) = match topic.kind {
            "NDEATH" if session.birth_number.zip(birth_number).is_some_and(is_stale) => {
                return Ok(effects);
            }
            "NDEATH" => {
                let birth = self
                    .load::<Birth>(BIRTHS, &key)?
                    .filter(|birth| birth.life == session.life)
                    .unwrap_or_default();
                // A will was written when the node connected, so its own time is not that of the death.
                let dead = birth.devices.iter().map(|device| Some(device.as_str())).chain([None]);
                effects
                    .records
                    .extend(dead.map(|device| topic.record(device, "death", json!({"timestamp": arrived}))));
                *session = Session { life: session.life + 1, ..Session::default() };
                return Ok(effects);
            }
            "DDEATH" => {
                self.list_device(topic, session.life, false, &mut effects)?;
                effects.records.push(topic.record(topic.device, "death", json!({"timestamp": time})));
                ("death", true)
            }
            "NBIRTH" | "DBIRTH" => {
                if topic.device.is_none() {
                    session.needs_births = false;
                    (session.life, session.birth_number) = (session.life + 1, birth_number.or(Some(0)));
                }
                self.list_device(topic, session.life, true, &mut effects)?;
                let knows_all = Names::default().complete(payload.metrics, None, &mut metrics);
                let named = |own: &Metric| Metric {
                    name: own.name.clone(),
                    alias: own.alias,
                    datatype: own.datatype,
                    ..Metric::default()
                };
                let birth = Birth {
                    life: session.life,
                    metrics: metrics.iter().map(named).collect(),
                    devices: Vec::new(),
                };
                let is_new = self.load::<Birth>(BIRTHS, &key)?.is_none();
                effects.births.push((key, birth, is_new));
                ("birth", knows_all)
            }
            _ => {
                let names =
                    Some(self.names(key)?).filter(|names| names.life == session.life).unwrap_or_default();
                let knows_all = names.complete(payload.metrics, None, &mut metrics);
                effects.needs_births |= !knows_all;
                ("data", knows_all)
            }
        };
        session.seq = payload.seq;
        effects.records.extend(metrics.iter().filter_map(|metric| topic.reading(event, metric, time)));
        effects.records.extend(
            (!knows_all)
                .then(|| Err("no birth has given the name or the type of one of its metrics".to_owned())),
        );
        Ok(effects)
    }
}

fn rebirth_request(unix_millis: u64) -> Vec<u8> {
    let (name, datatype) = (Some("Node Control/Rebirth".to_owned()), Some(payload::BOOLEAN));
    let metric = Metric {
        name,
        datatype,
        timestamp: Some(unix_millis),
        datum: Some(Datum::Boolean(true)),
        ..Metric::default()
    };
    Payload { timestamp: Some(unix_millis), metrics: vec![metric], ..Payload::default() }.encode_to_vec()
}

impl Decoder for Sparkplug {
    fn decode(
        &mut self,
        arrival: &Arrival,
        buffer: &SourceBuffer,
        out: &mut Vec<Record>,
    ) -> Result<Option<BadRow>, String> {
        let bad = |reason: &str| {
            Some(BadRow {
                reason: reason.to_owned(),
                text: BASE64_STANDARD.encode(&arrival.payload),
                context: None,
            })
        };
        let topic = match Vec::from_iter(arrival.topic.split('/'))[..] {
            _ if arrival.topic.len() > LONGEST_NAME => return Ok(bad("the topic is too long")),
            ["spBv1.0", "STATE", _] | ["STATE", _] | ["spBv1.0", _, "NCMD" | "DCMD", ..] => return Ok(None),
            ["spBv1.0", group, kind @ ("NBIRTH" | "NDATA" | "NDEATH"), node] => {
                Topic { group, kind, node, device: None }
            }
            ["spBv1.0", group, kind @ ("DBIRTH" | "DDATA" | "DDEATH"), node, device] => {
                Topic { group, kind, node, device: Some(device) }
            }
            _ => return Ok(bad("the topic is not one of Sparkplug B")),
        };
        let payload = match Payload::decode(&arrival.payload[..]) {
            Ok(payload) if payload.uuid() == "SPBV1.0_COMPRESSED" => {
                return Ok(bad("the payload is compressed; turn that off at the node"));
            }
            Ok(payload) => payload,
            Err(_) => return Ok(bad("the payload is not Sparkplug B")),
        };
        let (key, now) = (topic.key(None), arrival.unix_millis);
        let known = self.load::<Session>(SESSIONS, &key)?;
        let (is_new, mut session) = (known.is_none(), known.unwrap_or_default());
        let Effects { records, births, needs_births, has_missed } =
            self.read(&topic, payload, &mut session, now as u64)?;

        let Topic { group, node, .. } = topic;
        if has_missed {
            buffer
                .notice
                .loss(0, format!("messages of the node `{group}/{node}` are missing or out of order"));
        }
        session.needs_births |= needs_births;
        if session.needs_births && now.abs_diff(session.asked_at) >= REBIRTH_MILLIS as u64 {
            session.asked_at = now;
            buffer.reply(format!("spBv1.0/{group}/NCMD/{node}"), rebirth_request(now as u64).into());
        }
        let mut store = self.store.lock();
        store.put(
            Entry { table: SESSIONS, key: &key, value: &session.encode_to_vec(), ..Entry::default() },
            is_new,
        );
        for (key, birth, is_new) in births {
            self.at_hand.remove(&key);
            store.put(
                Entry { table: BIRTHS, key: &key, value: &birth.encode_to_vec(), ..Entry::default() },
                is_new,
            );
        }
        let mut rejection = None;
        out.extend(
            records.into_iter().filter_map(|record| record.map_err(|reason| rejection = Some(reason)).ok()),
        );
        Ok(rejection.and_then(|reason| bad(&reason)))
    }
}
