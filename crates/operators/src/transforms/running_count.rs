//! Adds to each record how many with its key there have been, itself included.

use weir_model::catalog;
use weir_record::Value;

use super::tallies::Tallies;
use crate::api::{Input, Operator, Out};

pub struct RunningCount {
    config: catalog::RunningCount,
    counts: Tallies,
}

impl RunningCount {
    pub fn new(config: &catalog::RunningCount) -> RunningCount {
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
