//! Fills a gap with the mean of its key's last readings.

use prost::Message;
use smallvec::SmallVec;
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{count_or, distinct_names},
    },
    reader::Fields,
    units::NUMBER,
};
use weir_record::{Record, Value};

use super::{
    keyed::{Kept, bounded_reading, convert},
    per_key::Step,
    settings::keys,
};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out, state::State},
    transforms::{
        per_key::PerKey,
        settings::{Keys, LONGEST_HISTORY},
    },
};

pub const KIND: Kind =
    Kind::new("interpolate", "Fills gaps with the mean of recent readings", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Replaces each null or missing value of `fields` with the mean of that field's recent readings \
        for the key. An update of `key` drops the state, while an update of `fields` keeps that of the \
        fields that stay.",
    example: "{key: sensor, fields: [temperature], history: 5}",
    settings: &[
        ("fields", "The numeric fields to fill."),
        ("history", "How many of the last readings are averaged, up to 10,000. The default is 5."),
        ("default", "The number to use while a field has had no reading. Without it, the value is null."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Interpolate {
    pub keys: Keys,
    pub fields: Vec<String>,
    pub history: usize,
    /// This value fills a gap that has no readings before it.
    pub default: Option<f64>,
}

fn read(fields: &Fields) -> Option<Config> {
    let (keys, default) = (keys(fields), fields.quantity("default", &NUMBER));
    let history = count_or(fields, "history", 1..=LONGEST_HISTORY, 5) as usize;
    let filled = fields.require("fields", "[temperature]").and_then(distinct_names)?;
    Some(Config::of(Interpolate { keys, fields: filled, history, default }))
}

impl Settings for Interpolate {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("key", &self.keys.fields).reading("fields", &self.fields)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.fields.iter().map(String::as_str).collect()
    }

    fn timeout_seconds(&self) -> Option<f64> {
        self.keys.forget_after_seconds
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.keys.fields == old.keys.fields)
    }
}

impl Build for Interpolate {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(PerKey::new(&self.keys, self.clone(), args)))
    }

    fn carry_over(&self, old: &dyn Settings, stores: [&State; 2]) -> Option<anyhow::Result<()>> {
        carry_over(old.get()?, self, stores)
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        convert::upgrade::<Histories>(state, store, 0, |_| {}).map(|()| Vec::new())
    }
}

#[derive(Message)]
pub struct Histories {
    /// Each field has `history` readings, oldest first. NaN stands for one that has not come yet.
    #[prost(double, repeated, tag = "1")]
    readings: Vec<f64>,
}

impl Kept for Histories {}

fn mean(history: &[f64]) -> Option<f64> {
    let known = &history[history.partition_point(|reading| reading.is_nan())..];
    (!known.is_empty()).then(|| known.iter().sum::<f64>() / known.len() as f64)
}

/// Each field keeps as much of its history as still fits.
fn carry_over(old: &Interpolate, new: &Interpolate, stores: [&State; 2]) -> Option<anyhow::Result<()>> {
    let rearrange = |histories: &mut Histories| {
        let before = std::mem::take(&mut histories.readings);
        for field in &new.fields {
            let known = old.fields.iter().zip(before.chunks(old.history)).find(|(name, _)| *name == field);
            let known =
                known.map_or(&[][..], |(_, history)| &history[history.len().saturating_sub(new.history)..]);
            histories.readings.extend(std::iter::repeat_n(&f64::NAN, new.history - known.len()).chain(known));
        }
    };
    ((&old.fields, old.history) != (&new.fields, new.history)).then(|| convert::rewrite(stores, rearrange))
}

impl Step for Interpolate {
    type State = Histories;
    type Reading = SmallVec<[Option<f64>; 4]>;

    fn read(&self, record: &Record) -> Result<Self::Reading, String> {
        let mut readings = SmallVec::new();
        for field in &self.fields {
            readings.push(bounded_reading(record, field)?);
        }
        Ok(readings)
    }

    fn step(&self, histories: &mut Histories, readings: Self::Reading, record: &Record, out: &mut Out) {
        histories.readings.resize(self.fields.len() * self.history, f64::NAN);
        let (histories, mut filled) =
            (histories.readings.chunks_mut(self.history), SmallVec::<[_; 4]>::new());
        for ((field, history), reading) in self.fields.iter().zip(histories).zip(readings.iter().copied()) {
            match reading {
                Some(reading) => {
                    history.copy_within(1.., 0);
                    history[self.history - 1] = reading;
                }
                None => filled
                    .push((field.as_str(), mean(history).or(self.default).map_or(Value::Null, Value::Float))),
            }
        }
        if filled.is_empty() { out.pass() } else { out.push(record.with(&filled)) }
    }

    fn describe(&self, histories: &Histories) -> serde_json::Value {
        let known =
            |history: &[f64]| history.iter().copied().filter(|reading| !reading.is_nan()).collect::<Vec<_>>();
        self.fields.iter().zip(histories.readings.chunks(self.history).map(known)).collect()
    }
}
