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
        self.open.update(&key, |window| {
            if window.sums.iter().zip(&readings).any(|(sum, reading)| !(sum + reading).is_finite()) {
                return Err("a reading is too large to add up".to_owned());
            }
            *window.count += 1;
            // An urgent reading makes its window urgent.
            *window.priority = window.rank().min(out.cause.priority) as u8;
            window.sums.iter_mut().zip(readings).for_each(|(sum, reading)| *sum += reading);
            if *window.count >= *size {
                let count = std::mem::take(window.count) as f64;
                let means = window.sums.iter().map(|sum| Value::Float(sum / count));
                let changes: Vec<_> = fields.iter().map(String::as_str).zip(means).collect();
                out.push_as(window.rank(), record.with(&changes));
            }
            Ok(())
        })?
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
