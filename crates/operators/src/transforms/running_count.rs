//! Adds to each record how many with its key there have been, itself included.

use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{required_text, text_or},
    },
    reader::Fields,
};
use weir_proto::v1 as pb;
use weir_record::Value;

use super::{
    keyed::{Kept, Keyed, convert, state_is_in},
    settings::max_keys,
};
use crate::api::{
    Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out,
    state::{State, write_key},
};

pub const KIND: Kind =
    Kind::new("running-count", "Numbers the records of each key", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Passes each record on with its number among the records of its key, counting from 1. An update \
        of `key` drops the state.",
    example: "{key: sensor, into: n}",
    settings: &[
        ("key", "The one field by which records are grouped. Its values are compared as text."),
        ("into", "The field that gets the number. The default is `count`."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct RunningCountSettings {
    pub key: String,
    pub into: String,
    pub max_keys: u64,
}

fn read(fields: &Fields) -> Option<Config> {
    let (key, into) = (required_text(fields, "key", "sensor"), text_or(fields, "into", "count"));
    let max_keys = max_keys(fields);
    Some(Config::of(RunningCountSettings { key: key?, into, max_keys }))
}

impl Settings for RunningCountSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("key", [&self.key]).adding([&self.into])
    }

    fn has_state(&self) -> bool {
        true
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.key == old.key)
    }
}

impl Build for RunningCountSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let counts = Keyed::new(&args.context.store, 0, self.max_keys, None);
        Ok(BuiltOperator::operator(RunningCount { config: self.clone(), key: Vec::new(), counts }))
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        convert::upgrade_columns(state, store, |count, _, _| Count { count }).map(|()| Vec::new())
    }
}

#[derive(prost::Message)]
struct Count {
    #[prost(uint64, tag = "1")]
    count: u64,
}

impl Kept for Count {}

struct RunningCount {
    config: RunningCountSettings,
    key: Vec<u8>,
    counts: Keyed<Count>,
}

impl Operator for RunningCount {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        write_key(std::slice::from_ref(&self.config.key), record, &mut self.key)?;
        let Count { count } = self.counts.touch(&self.key, 0)?;
        *count = count.wrapping_add(1);
        out.push(record.with(&[(&self.config.into, Value::Integer(*count as i64))]));
        Ok(())
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.counts.show(query, |Count { count }| serde_json::json!({"count": count}))
    }

    state_is_in!(counts);
}
