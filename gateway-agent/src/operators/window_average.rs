//! A tumbling window by count for each key. It emits its last record, with means in place of readings.

use weir_model::catalog;

use super::tallies::Tallies;
use crate::{
    logic::{Input, Operator, Out},
    record::Value,
};

pub struct WindowAverage {
    config: catalog::WindowAverage,
    open: Tallies,
}

impl WindowAverage {
    pub fn new(config: &catalog::WindowAverage) -> WindowAverage {
        WindowAverage { config: config.clone(), open: Tallies::new(config.max_keys, config.fields.len()) }
    }
}

impl Operator for WindowAverage {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let catalog::WindowAverage { key, fields, size, .. } = &self.config;
        let key = record.require(key)?.key();
        let readings = fields.iter().map(|field| record.number(field)).collect::<Result<Vec<_>, _>>()?;
        let window = self.open.tally(&key)?;
        if window.sums.iter().zip(&readings).any(|(sum, reading)| !(sum + reading).is_finite()) {
            return Err("a reading is too large to add up".to_owned());
        }
        window.count += 1;
        // An urgent reading makes its window urgent.
        window.priority = window.priority.min(out.cause.priority);
        window.sums.iter_mut().zip(readings).for_each(|(sum, reading)| *sum += reading);
        if window.count >= *size
            && let Some(full) = self.open.remove(&key)
        {
            let means = full.sums.iter().map(|sum| Value::Float(sum / full.count as f64));
            out.push_as(
                full.priority,
                record.with(&fields.iter().map(String::as_str).zip(means).collect::<Vec<_>>()),
            );
        }
        Ok(())
    }

    fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        self.open.restore(state)
    }

    fn state(&mut self) -> Vec<u8> {
        self.open.state()
    }

    fn state_bytes(&self) -> u64 {
        self.open.state_bytes()
    }
}
