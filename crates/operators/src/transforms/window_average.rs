//! A tumbling window by count for each key. It emits its last record, with means in place of readings.

use weir_model::{
    catalog::{
        Settings,
        settings::{count, distinct_names, required_text},
    },
    reader::Fields,
};
use weir_record::Value;

use super::{settings::max_keys, tallies::Tallies};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Operator, Out},
    transforms::settings::DEFAULT_MAX_TALLIES,
};

pub const KIND: Kind =
    Kind::new("window-average", "Emits every Nth record of a key, with means for readings", read);

#[derive(Clone, Debug, PartialEq)]
pub struct WindowAverageSettings {
    pub key: String,
    pub fields: Vec<String>,
    pub size: u64,
    pub max_keys: u64,
}

fn read(fields: &Fields) -> Option<Config> {
    let key = required_text(fields, "key", "sensor");
    let averaged = fields.require("fields", "[temperature]").and_then(distinct_names);
    let size = fields.require("size", "10").and_then(count);
    let max_keys = max_keys(fields, DEFAULT_MAX_TALLIES);
    Some(Config::of(WindowAverageSettings { key: key?, fields: averaged?, size: size?, max_keys }))
}

impl Settings for WindowAverageSettings {
    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.fields.iter().map(String::as_str).collect()
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| (&self.key, self.size) == (&old.key, old.size))
    }
}

impl Build for WindowAverageSettings {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(WindowAverage::new(self)))
    }

    fn carry_over(&self, old: &dyn Settings, state: &[u8]) -> Option<anyhow::Result<Vec<u8>>> {
        carry_over(old.get()?, self, state)
    }
}

pub struct WindowAverage {
    config: WindowAverageSettings,
    /// A key has the sum of each field, and then the number of gaps in each. That number is NaN for a
    /// field that an update has added since the window began.
    open: Tallies,
}

impl WindowAverage {
    pub fn new(config: &WindowAverageSettings) -> WindowAverage {
        WindowAverage { config: config.clone(), open: Tallies::new(config.max_keys, 2 * config.fields.len()) }
    }
}

pub fn carry_over(
    old: &WindowAverageSettings,
    new: &WindowAverageSettings,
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
        let WindowAverageSettings { key, fields, size, .. } = &self.config;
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
