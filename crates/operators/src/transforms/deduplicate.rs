//! Drops records that have been seen before.

use prost::Message;
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{duration, names},
    },
    reader::Fields,
};
use weir_proto::v1 as pb;
use weir_record::Record;
use xxhash_rust::xxh3::Xxh3;

use super::{
    keyed::{Kept, Keyed, state_is_in, write_key},
    settings::max_keys,
    timeline::millis,
};
use crate::api::{
    Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out,
    clock::{self, Nanos},
    event_time::{EventTime, event_time},
};

pub const KIND: Kind =
    Kind::new("deduplicate", "Drops records that have been seen before", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "It passes the first record with a key, and drops the others that come within `within` of it. Without `key`, \
        records are duplicates if all their fields are equal, in any order.",
    example: "{key: [sensor, timestamp], within: 1h}",
    settings: &[(
        "within",
        "A key is remembered this long. A record whose own time is further than this from the first is no duplicate. \
        The default is 10min.",
    )],
};

const DEFAULT_SECONDS: f64 = 600.0;

#[derive(Clone, Debug, PartialEq)]
struct DeduplicateSettings {
    key: Vec<String>,
    max_keys: u64,
    time: EventTime,
    seconds: f64,
}

fn read(fields: &Fields) -> Option<Config> {
    let seconds = fields.get("within").and_then(duration).unwrap_or(DEFAULT_SECONDS);
    let (key, max_keys, time) = (names(fields, "key"), max_keys(fields), event_time(fields));
    Some(Config::of(DeduplicateSettings { key, max_keys, time, seconds }))
}

impl Settings for DeduplicateSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("time", self.time.named()).reading("key", &self.key)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn timeout_seconds(&self) -> Option<f64> {
        Some(self.seconds)
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.key == old.key)
    }
}

impl Build for DeduplicateSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let seen = Keyed::new(&args.context.store, 0, self.max_keys, Some(self.seconds));
        Ok(BuiltOperator::operator(Deduplicate { config: self.clone(), key: Vec::new(), seen }))
    }

    fn event_time(&self) -> Option<&EventTime> {
        Some(&self.time)
    }
}

#[derive(Message)]
struct Seen {
    #[prost(sint64, tag = "1")]
    millis: i64,
}

impl Kept for Seen {}

struct Deduplicate {
    config: DeduplicateSettings,
    key: Vec<u8>,
    seen: Keyed<Seen>,
}

/// This hash is part of the stored format.
fn hash_of_fields(record: &Record) -> String {
    let (mut fields, mut hash) = (Vec::from_iter(record.fields()), Xxh3::new());
    fields.sort_unstable_by_key(|(name, _)| *name);
    for (name, value) in fields {
        [name.as_bytes(), &[0xff], value.canonical().as_bytes(), &[0xff]]
            .into_iter()
            .for_each(|bytes| hash.update(bytes));
    }
    format!("{:032x}", hash.digest128())
}

impl Operator for Deduplicate {
    fn process(&mut self, &Input { record, time, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let DeduplicateSettings { key, seconds, .. } = &self.config;
        match key.is_empty() {
            true => self.key = hash_of_fields(record).into_bytes(),
            false => write_key(key, record, &mut self.key)?,
        }
        let own = self.config.time.read_if_there(record, None)?;
        let at = own.or(out.cause.redriven_from()).unwrap_or_else(clock::wall_millis);
        let first = self.seen.get(&self.key)?.map(|seen| seen.millis);
        if first.is_some() && own.is_none() {
            out.depends_on_time();
        }
        if first.is_none_or(|first| (at - first).abs() >= millis(*seconds)) {
            self.seen.touch(&self.key, time)?.millis = at;
            out.pass();
        }
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, _: &mut Out) -> bool {
        self.seen.take_silent(time).is_some()
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.seen.show(query, |seen| serde_json::json!({"first_seen": seen.millis}))
    }

    state_is_in!(seen);
}
