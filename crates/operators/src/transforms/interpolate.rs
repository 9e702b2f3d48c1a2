//! Fills a gap with the mean of its key's last readings.

use prost::Message;
use smallvec::SmallVec;
use weir_model::catalog::Interpolate;
use weir_record::{Record, Value};

use super::{
    keyed::{Keyed, bounded_reading},
    per_key::Step,
};

#[derive(Message)]
pub struct Histories {
    /// Each field has `history` readings, oldest first. NaN stands for one that has not come yet.
    #[prost(double, repeated, tag = "1")]
    readings: Vec<f64>,
}

fn mean(history: &[f64]) -> Option<f64> {
    let known = &history[history.partition_point(|reading| reading.is_nan())..];
    (!known.is_empty()).then(|| known.iter().sum::<f64>() / known.len() as f64)
}

/// Each field keeps as much of its history as still fits.
pub fn carry_over(old: &Interpolate, new: &Interpolate, state: &[u8]) -> Option<anyhow::Result<Vec<u8>>> {
    let rearrange = |histories: &mut Histories| {
        let before = std::mem::take(&mut histories.readings);
        for field in &new.fields {
            let known = old.fields.iter().zip(before.chunks(old.history)).find(|(name, _)| *name == field);
            let known =
                known.map_or(&[][..], |(_, history)| &history[history.len().saturating_sub(new.history)..]);
            histories.readings.extend(std::iter::repeat_n(&f64::NAN, new.history - known.len()).chain(known));
        }
    };
    ((&old.fields, old.history) != (&new.fields, new.history)).then(|| Keyed::rewrite(state, rearrange))
}

impl Step for Interpolate {
    type State = Histories;
    type Reading = SmallVec<[Option<f64>; 4]>;

    fn read(&self, record: &Record) -> Result<Self::Reading, String> {
        self.fields.iter().map(|field| bounded_reading(record, field)).collect()
    }

    fn step(&self, histories: &mut Histories, readings: Self::Reading, record: &Record) -> Option<Record> {
        histories.readings.resize(self.fields.len() * self.history, f64::NAN);
        let (histories, mut filled) =
            (histories.readings.chunks_mut(self.history), SmallVec::<[_; 4]>::new());
        for ((field, history), reading) in self.fields.iter().zip(histories).zip(readings) {
            match reading {
                Some(reading) => {
                    history.copy_within(1.., 0);
                    history[self.history - 1] = reading;
                }
                None => filled
                    .push((field.as_str(), mean(history).or(self.default).map_or(Value::Null, Value::Float))),
            }
        }
        Some(if filled.is_empty() { record.clone() } else { record.with(&filled) })
    }
}
