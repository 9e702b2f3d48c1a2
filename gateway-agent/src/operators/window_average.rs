//! A tumbling window by count for each key. It emits its last record, with means in place of readings.

use weir_model::{catalog, priority::Rank};

use super::{Operator, keyed::Keyed};
use crate::record::{Record, Value};

pub struct WindowAverage {
    config: catalog::WindowAverage,
    open: Keyed,
}

impl WindowAverage {
    pub fn new(config: &catalog::WindowAverage, state: &[u8]) -> anyhow::Result<WindowAverage> {
        Ok(WindowAverage {
            config: config.clone(),
            open: Keyed::new(config.max_keys, config.fields.len(), state)?,
        })
    }
}

impl Operator for WindowAverage {
    fn process(&mut self, record: &Record, priority: &mut Rank, out: &mut Vec<Record>) -> Result<(), String> {
        let catalog::WindowAverage { key, fields, size, .. } = &self.config;
        let key = record.require(key)?.key();
        let readings = fields.iter().map(|field| record.number(field)).collect::<Result<Vec<_>, _>>()?;
        let window = self.open.tally(&key)?;
        if window.sums.iter().zip(&readings).any(|(sum, reading)| !(sum + reading).is_finite()) {
            return Err("a reading is too large to add up".to_owned());
        }
        window.count += 1;
        // An urgent reading makes its window urgent.
        window.priority = window.priority.min(*priority);
        *priority = window.priority;
        window.sums.iter_mut().zip(readings).for_each(|(sum, reading)| *sum += reading);
        if window.count >= *size
            && let Some(full) = self.open.remove(&key)
        {
            let means = full.sums.iter().map(|sum| Value::Float(sum / full.count as f64));
            out.push(record.with(&fields.iter().map(String::as_str).zip(means).collect::<Vec<_>>()));
        }
        Ok(())
    }

    fn state(&self) -> Vec<u8> {
        self.open.state()
    }

    fn state_bytes(&self) -> u64 {
        self.open.state_bytes()
    }
}
