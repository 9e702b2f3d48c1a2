//! Adds to each record how many with its key there have been, itself included.

use weir_model::{
    catalog::{
        Settings,
        settings::{required_text, text_or},
    },
    reader::Fields,
};
use weir_record::Value;

use super::{settings::max_keys, tallies::Tallies};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Operator, Out},
    transforms::settings::DEFAULT_MAX_TALLIES,
};

pub const KIND: Kind = Kind::new("running-count", "Numbers the records of each key", read);

#[derive(Clone, Debug, PartialEq)]
pub struct RunningCountSettings {
    pub key: String,
    pub into: String,
    pub max_keys: u64,
}

fn read(fields: &Fields) -> Option<Config> {
    let (key, into) = (required_text(fields, "key", "sensor"), text_or(fields, "into", "count"));
    let max_keys = max_keys(fields, DEFAULT_MAX_TALLIES);
    Some(Config::of(RunningCountSettings { key: key?, into, max_keys }))
}

impl Settings for RunningCountSettings {
    fn has_state(&self) -> bool {
        true
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.key == old.key)
    }
}

impl Build for RunningCountSettings {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(RunningCount::new(self)))
    }
}

pub struct RunningCount {
    config: RunningCountSettings,
    counts: Tallies,
}

impl RunningCount {
    pub fn new(config: &RunningCountSettings) -> RunningCount {
        RunningCount { config: config.clone(), counts: Tallies::new(config.max_keys, 0) }
    }
}

impl Operator for RunningCount {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let count = self.counts.update(&record.require(&self.config.key)?.key(), |tally| {
            *tally.count += 1;
            *tally.count
        })?;
        out.push(record.with(&[(&self.config.into, Value::Integer(count as i64))]));
        Ok(())
    }

    fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        self.counts.restore(state)
    }

    fn state(&mut self) -> Vec<u8> {
        self.counts.state()
    }

    fn state_bytes(&self) -> u64 {
        self.counts.state_bytes()
    }
}
