//! Adds to each record how many with its key there have been, itself included.

use weir_model::{catalog, priority::Rank};

use super::{Operator, keyed::Keyed};
use crate::record::{Record, Value};

pub struct RunningCount {
    config: catalog::RunningCount,
    counts: Keyed,
}

impl RunningCount {
    pub fn new(config: &catalog::RunningCount, state: &[u8]) -> anyhow::Result<RunningCount> {
        Ok(RunningCount { config: config.clone(), counts: Keyed::new(config.max_keys, 0, state)? })
    }
}

impl Operator for RunningCount {
    fn process(&mut self, record: &Record, _: &mut Rank, out: &mut Vec<Record>) -> Result<(), String> {
        let tally = self.counts.tally(&record.require(&self.config.key)?.key())?;
        tally.count += 1;
        out.push(record.with(&[(&self.config.into, Value::Integer(tally.count as i64))]));
        Ok(())
    }

    fn state(&self) -> Vec<u8> {
        self.counts.state()
    }

    fn state_bytes(&self) -> u64 {
        self.counts.state_bytes()
    }
}
