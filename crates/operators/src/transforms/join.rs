//! Merges the records of several streams that share a key.

use bytes::Bytes;
use prost::Message;
use weir_model::{
    Problems,
    catalog::{
        FieldUse, Settings,
        settings::{duration, names},
    },
    pipeline::priority::Rank,
    reader::Fields,
    suggest,
};
use weir_proto::v1 as pb;
use weir_record::Record;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    keyed::{Kept, Keyed, convert, write_key},
    settings::max_keys,
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Cause, Config, Input, Kind, Manual, Operator, Out,
        clock::{self, Nanos},
        state::State,
        stored_rank,
    },
    transforms::rejoin::JoinTimeout,
};

pub const KIND: Kind = Kind::new("join", "Merges records of several streams by key, or undoes a split", read)
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "With `key`, merges one record with that key from each incoming stream. It takes the oldest first \
        and uses each record once. Where records share a field, the stream that is listed first wins. Up \
        to 100,000 records can wait under one key, and a further one is rejected.\n\n\
        With `latest`, the join does not wait for the operators named there. It keeps the last record of \
        each for a key, and adds its fields, if there is one yet, to what the other streams send.\n\n\
        With neither, it puts the parts of a [`split`](#split) together again, with their current \
        values. Filters between the two should use `otherwise: clear`, because a dropped part leaves its \
        record incomplete.\n\n\
        An update of `key` or `latest` drops the state.",
    example: "{key: batch, within: 30s, incomplete: emit}",
    settings: &[
        (
            "key",
            "The fields whose values must be equal in the records that are merged. They are compared as \
            text.",
        ),
        ("latest", "The upstream operators whose last record is kept and added to the others."),
        (
            "within",
            "A [timer](../pipelines.md#timers) for how long a record waits for its partners, or parts \
            wait for the next one. The default is `10s`.",
        ),
        (
            "incomplete",
            "Whether to `reject` or to `emit` what has come when `within` runs out. The default is \
            `reject`.",
        ),
        (
            "max_keys",
            "The most records that may wait, and the most keys that are kept for `latest`; a further one \
            is rejected. By default there is no bound.",
        ),
    ],
};

const DEFAULT_WAIT_SECONDS: f64 = 10.0;
/// A key's records are stored as one value, which has to fit in memory.
const MOST_WAITING_FOR_A_KEY: usize = 100_000;
const WAITING: usize = 0;
const LATEST: usize = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct JoinSettings {
    pub key: Vec<String>,
    /// The last record of each key from these senders is kept, and added to what the others send.
    pub latest: Vec<String>,
    pub patience: JoinTimeout,
}

fn read(fields: &Fields) -> Option<Config> {
    let (key, latest) = (names(fields, "key"), names(fields, "latest"));
    let incomplete =
        fields.get("incomplete").and_then(|field| field.choice(&[("reject", false), ("emit", true)]));
    let patience = JoinTimeout {
        within_seconds: fields.get("within").and_then(duration).unwrap_or(DEFAULT_WAIT_SECONDS),
        max_keys: max_keys(fields),
        emit_incomplete: incomplete.unwrap_or(false),
    };
    let undoes_a_split = key.is_empty() && latest.is_empty();
    Some(if undoes_a_split {
        Config::of(patience)
    } else {
        Config::of(JoinSettings { key, latest, patience })
    })
}

impl Settings for JoinSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("key", &self.key)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn timeout_seconds(&self) -> Option<f64> {
        Some(self.patience.within_seconds)
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| (&self.key, &self.latest) == (&old.key, &old.latest))
    }

    fn takes_instances(&self) -> bool {
        false
    }

    fn tells_senders_apart(&self) -> bool {
        true
    }

    fn check_senders(&self, at: &str, name: &str, senders: &[&str], problems: &mut Problems) {
        if let Some(stranger) = self.latest.iter().find(|name| !senders.contains(&name.as_str())) {
            let fix = suggest(stranger, senders.iter().copied());
            problems.add(format!("{at}.config.latest"), format!("`{stranger}` does not feed `{name}`"), fix);
        } else if senders.len() < 2 {
            let fix = "add a second stream into it, or remove `key` to undo a split";
            problems.add(format!("{at}.config"), format!("`{name}` has only one stream to join"), fix);
        } else if self.latest.len() == senders.len() {
            let fix = "take one out of `latest`";
            problems.add(format!("{at}.config.latest"), "no stream is left to set off an output", fix);
        }
    }
}

impl Build for JoinSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(Join::new(self, &args.spec.senders, &args.context.store)))
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        let (Format2 { waiting, latest }, mut records) = (Format2::decode(state)?, 0);
        convert::upgrade(&waiting, store, WAITING, |sides: &Sides| records += sides.records() as u64)?;
        convert::upgrade::<Sides>(&latest, store, LATEST, |_| {})?;
        Ok(records.encode_to_vec())
    }
}

#[derive(Message)]
struct Held {
    #[prost(bytes = "bytes", tag = "1")]
    record: Bytes,
    #[prost(uint32, tag = "2")]
    priority: u32,
    #[prost(int64, tag = "3")]
    since: Nanos,
    /// `origin` and `offset` are the id of the record's event.
    #[prost(fixed64, tag = "4")]
    origin: u64,
    #[prost(uint64, tag = "5")]
    offset: u64,
}

#[derive(Message)]
struct Side {
    #[prost(string, tag = "1")]
    sender: String,
    /// The oldest record comes first, and the list is never empty.
    #[prost(message, repeated, tag = "2")]
    records: Vec<Held>,
}

#[derive(Message)]
struct Sides {
    #[prost(message, repeated, tag = "1")]
    sides: Vec<Side>,
}

impl Kept for Sides {}

/// This is how snapshot format 2 stores a join.
#[derive(Message)]
struct Format2 {
    #[prost(bytes = "vec", tag = "1")]
    waiting: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    latest: Vec<u8>,
}

pub struct Join {
    config: JoinSettings,
    /// Each record from these senders is used only once.
    partners: Vec<String>,
    key: Vec<u8>,
    /// A key's timer runs from its oldest record.
    waiting: Keyed<Sides>,
    waiting_records: u64,
    latest: Keyed<Sides>,
}

impl Sides {
    fn of(&mut self, sender: &str) -> &mut Vec<Held> {
        let index = self.sides.iter().position(|side| side.sender == sender).unwrap_or(self.sides.len());
        if index == self.sides.len() {
            self.sides.push(Side { sender: sender.to_owned(), records: Vec::new() });
        }
        &mut self.sides[index].records
    }

    fn first(&self, sender: &str) -> Option<&Held> {
        self.sides.iter().find(|side| side.sender == sender)?.records.first()
    }

    fn records(&self) -> usize {
        self.sides.iter().map(|side| side.records.len()).sum()
    }

    fn describe(&self, label: &str) -> serde_json::Value {
        let json = |held: &Held| serde_json::from_str(&Record::from_bytes(&held.record).json()).ok();
        let side = |side: &Side| side.records.iter().filter_map(json).collect::<Vec<serde_json::Value>>();
        let sides: serde_json::Value = self.sides.iter().map(|own| (&own.sender, side(own))).collect();
        serde_json::json!({label: sides})
    }

    fn oldest(&self) -> Option<Nanos> {
        self.sides.iter().filter_map(|side| Some(side.records.first()?.since)).min()
    }
}

impl Join {
    fn new(config: &JoinSettings, senders: &[String], store: &State) -> Join {
        Join {
            config: config.clone(),
            partners: senders.iter().filter(|sender| !config.latest.contains(sender)).cloned().collect(),
            key: Vec::new(),
            waiting: Keyed::new(store, WAITING, u64::MAX, Some(config.patience.within_seconds)),
            waiting_records: 0,
            latest: Keyed::new(store, LATEST, config.patience.max_keys, None),
        }
    }

    /// Merges the first record of each side. Where they share a field, the earlier stream's value wins.
    fn merge(&mut self, key: &[u8], sides: &mut Sides) -> (Rank, Record) {
        sides.sides.sort_by_key(|side| self.partners.iter().position(|partner| *partner == side.sender));
        let firsts = sides.sides.iter_mut().filter(|side| !side.records.is_empty());
        let firsts: Vec<Held> = firsts.map(|side| side.records.remove(0)).collect();
        sides.sides.retain(|side| !side.records.is_empty());
        self.waiting_records = self.waiting_records.saturating_sub(firsts.len() as u64);
        let kept = self.latest.get(key).ok().flatten();
        let latest = self.config.latest.iter().filter_map(|sender| kept?.first(sender));
        let records = firsts.iter().chain(latest).map(|held| Record::from_bytes(&held.record));
        let merged = records.reduce(|merged, next| merged.completed_by(&next));
        let priority = firsts.iter().map(|held| held.priority).min().unwrap_or_default();
        (stored_rank(priority), merged.unwrap_or_else(|| Record::from_iter([])))
    }

    fn put_back(&mut self, key: &[u8], sides: Sides) {
        if let Some(oldest) = sides.oldest() {
            self.waiting.put(key, sides, oldest);
        }
    }
}

impl Operator for Join {
    fn process(&mut self, &Input { record, sender, time }: &Input, out: &mut Out) -> Result<(), String> {
        write_key(&self.config.key, record, &mut self.key)?;
        let Cause { origin, offset, priority, .. } = out.cause;
        let held =
            Held { record: record.to_shared(), priority: priority as u32, since: time, origin, offset };
        if self.config.latest.iter().any(|latest| latest == sender) {
            *self.latest.touch(&self.key, time)?.of(sender) = vec![held];
            return Ok(());
        }
        // If the store cannot be read, that shows here, before anything has changed.
        self.latest.get(&self.key)?;
        let waiting = self.waiting.get(&self.key)?;
        let has = |partner: &String| {
            partner == sender || waiting.is_some_and(|sides| sides.first(partner).is_some())
        };
        let (complete, most) = (self.partners.iter().all(has), self.config.patience.max_keys);
        if !complete && self.waiting_records >= most {
            return Err(format!("{most} records are already waiting; raise `max_keys`"));
        }
        if !complete && waiting.is_some_and(|sides| sides.records() >= MOST_WAITING_FOR_A_KEY) {
            return Err(format!("{MOST_WAITING_FOR_A_KEY} records with its key are already waiting"));
        }
        let key = std::mem::take(&mut self.key);
        let mut sides = self.waiting.take(&key)?.unwrap_or_default();
        sides.of(sender).push(held);
        self.waiting_records += 1;
        if complete {
            let (priority, merged) = self.merge(&key, &mut sides);
            out.push_as(priority, merged);
        }
        self.put_back(&key, sides);
        self.key = key;
        Ok(())
    }

    fn next_timer(&self) -> Option<Nanos> {
        self.waiting.next_timer()
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) -> bool {
        let due = self.waiting.next_due(time).filter(|(key, _)| self.latest.get(key).is_ok());
        let Some((key, Ok(Some(mut sides)))) = due.map(|(key, _)| (key.clone(), self.waiting.take(&key)))
        else {
            return false;
        };
        let expired = time - clock::nanos(self.config.patience.within_seconds);
        while sides.oldest().is_some_and(|since| since <= expired) {
            let firsts = sides.sides.iter().filter_map(|side| side.records.first());
            let id = firsts.map(|held| (xxh3_64_with_seed(&held.record, held.origin), held.offset)).min();
            out.given_up_on(id.unwrap_or_default());
            let absent = self.partners.iter().find(|partner| sides.first(partner).is_none());
            let reason =
                format!("nothing with its key came from `{}` in time", absent.map_or("", String::as_str));
            match self.merge(&key, &mut sides) {
                (priority, merged) if self.config.patience.emit_incomplete => out.push_as(priority, merged),
                (_, merged) => out.reject(reason, merged),
            }
        }
        self.put_back(&key, sides);
        true
    }

    fn state(&mut self) -> Vec<u8> {
        [&mut self.waiting, &mut self.latest].into_iter().for_each(Keyed::save);
        self.waiting_records.encode_to_vec()
    }

    /// A new replica does not know how many records wait, and counts one for each key.
    fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        [&mut self.waiting, &mut self.latest].into_iter().for_each(|table| table.reload(false));
        self.waiting_records = u64::decode(state)?.max(self.waiting.len());
        Ok(())
    }

    fn tend(&mut self) -> u64 {
        self.waiting.tend() + self.latest.tend()
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        let waiting = self.waiting.show(query, |sides| sides.describe("waiting"))?;
        Ok([waiting, self.latest.show(query, |sides| sides.describe("latest"))?].concat())
    }
}
