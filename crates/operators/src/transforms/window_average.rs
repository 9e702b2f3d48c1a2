//! A tumbling window by count for each key. It emits its last record, with means in place of readings.

use weir_model::catalog;
use weir_record::Value;

use super::tallies::Tallies;
use crate::api::{Input, Operator, Out};

pub struct WindowAverage {
    config: catalog::WindowAverage,
    /// A key has the sum of each field, and then the number of gaps in each. That number is NaN for a
    /// field that an update has added since the window began.
    open: Tallies,
}

impl WindowAverage {
    pub fn new(config: &catalog::WindowAverage) -> WindowAverage {
        WindowAverage { config: config.clone(), open: Tallies::new(config.max_keys, 2 * config.fields.len()) }
    }
}

pub fn carry_over(
    old: &catalog::WindowAverage,
    new: &catalog::WindowAverage,
    state: &[u8],
) -> Option<anyhow::Result<Vec<u8>>> {
    let places: Vec<_> =
        new.fields.iter().map(|field| old.fields.iter().position(|known| known == field)).collect();
    let rearrange = |before: &[f64]| {
        let sums = places.iter().map(|place| place.map_or(0.0, |place| before[place]));
        sums.chain(
            places.iter().map(|place| place.map_or(f64::NAN, |place| before[old.fields.len() + place])),
        )
        .collect()
    };
    (old.fields != new.fields).then(|| {
        let mut open = WindowAverage::new(old).open;
        open.restore(state).map(|()| open.with_sums(2 * places.len(), rearrange).state())
    })
}

impl Operator for WindowAverage {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let catalog::WindowAverage { key, fields, size, .. } = &self.config;
        let key = record.require(key)?.key();
        let readings = fields.iter().map(|field| record.reading(field)).collect::<Result<Vec<_>, _>>()?;
        self.open.update(&key, |window| {
            if *window.count == 0 {
                window.sums.fill(0.0);
            }
            if window
                .sums
                .iter()
                .zip(&readings)
                .any(|(sum, reading)| !(sum + reading.unwrap_or_default()).is_finite())
            {
                return Err("a reading is too large to add up".to_owned());
            }
            *window.count += 1;
            // An urgent reading makes its window urgent.
            *window.priority = window.rank().min(out.cause.priority) as u8;
            for (index, reading) in readings.into_iter().enumerate() {
                window.sums[if reading.is_some() { index } else { fields.len() + index }] +=
                    reading.unwrap_or(1.0);
            }
            if *window.count >= *size {
                let count = std::mem::take(window.count) as f64;
                let (sums, gaps) = window.sums.split_at(fields.len());
                let means = sums.iter().zip(gaps).map(|(sum, gaps)| Value::float(sum / (count - gaps)));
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
