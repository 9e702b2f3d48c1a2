//! Estimates how many different values a field has had: HyperLogLog, read with Ertl's estimator
//! (2017), which needs no correction for small counts.

use prost::Message;
use weir_model::{
    catalog::{FieldUse, Settings, settings::count_or},
    reader::Fields,
};
use weir_record::{Record, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    keyed::{Kept, convert},
    per_key::Step,
    settings::series,
};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out, state::State},
    transforms::{per_key::PerKey, settings::Series},
};

pub const KIND: Kind =
    Kind::new("distinct-count", "Estimates how many different values a field has had", read)
        .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Passes each record on with a HyperLogLog estimate of how many different values a field has had \
        for its key. Null and missing values are not counted. An update of `key`, `field` or `precision` \
        drops the state.",
    example: "{key: site, field: sensor}",
    settings: &[
        ("field", "The field whose values are counted."),
        ("into", "The field that gets the estimate. The default is `distinct`."),
        (
            "precision",
            "A number from 7 to 16, such that each key takes 2^`precision` bytes. The default is 12, \
            which gives a standard error of 1.6%.",
        ),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct DistinctCount {
    pub series: Series,
    /// A sketch has `2^precision` registers.
    pub precision: u32,
}

fn read(fields: &Fields) -> Option<Config> {
    let precision = count_or(fields, "precision", 7..=16, 12) as u32;
    let series = series(fields, "distinct")?;
    Some(Config::of(DistinctCount { series, precision }))
}

impl Settings for DistinctCount {
    fn fields(&self) -> FieldUse {
        self.series.fields()
    }

    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        vec![&self.series.field]
    }

    fn timeout_seconds(&self) -> Option<f64> {
        self.series.keys.forget_after_seconds
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>()
            .is_some_and(|old| self.series.continues(&old.series) && self.precision == old.precision)
    }
}

impl Build for DistinctCount {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(PerKey::new(&self.series.keys, self.clone(), args)))
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        convert::upgrade::<Sketch>(state, store, 0, |_| {}).map(|()| Vec::new())
    }
}

#[derive(Message)]
pub struct Sketch {
    /// Each register holds the highest position of the first 1 bit among the hashes that fall into it.
    #[prost(bytes = "vec", tag = "1")]
    registers: Vec<u8>,
    /// This counts how many registers hold each position.
    #[prost(uint32, repeated, tag = "2")]
    tally: Vec<u32>,
}

impl Kept for Sketch {}

impl Sketch {
    fn estimate(&self) -> f64 {
        let (size, Some((&empty, used))) = (self.registers.len() as f64, self.tally.split_first()) else {
            return 0.0;
        };
        let weighted = used.iter().rev().fold(0.0, |sum, count| (sum + f64::from(*count)) / 2.0);
        // The empty registers contribute the series x + x^2 + 2x^4 + 4x^8 and so on.
        let share = f64::from(empty) / size;
        let powers = std::iter::successors(Some((share * share, 1.0)), |(power, factor)| {
            Some((power * power, factor * 2.0))
        });
        let series: f64 = powers
            .take(64)
            .take_while(|(power, _)| *power > 1e-30)
            .map(|(power, factor)| power * factor)
            .sum();
        size * size / (2.0 * std::f64::consts::LN_2 * (weighted + size * (share + series)))
    }
}

impl Step for DistinctCount {
    type State = Sketch;
    type Reading = Option<u64>;

    /// Sketches are stored, so the hash function must never change.
    fn read(&self, record: &Record) -> Result<Option<u64>, String> {
        let value = record.get(&self.series.field).unwrap_or(Value::Null);
        Ok((value != Value::Null).then(|| xxh3_64(value.key().as_bytes())))
    }

    fn step(&self, sketch: &mut Sketch, hash: Option<u64>, record: &Record, out: &mut Out) {
        let (size, positions) = (1 << self.precision, 65 - self.precision);
        if sketch.registers.len() != size || sketch.tally.len() != positions as usize + 1 {
            *sketch = Sketch { registers: vec![0; size], tally: vec![0; positions as usize + 1] };
            sketch.tally[0] = size as u32;
        }
        if let Some(hash) = hash {
            let register = &mut sketch.registers[(hash >> (64 - self.precision)) as usize];
            let position = ((hash << self.precision).leading_zeros() + 1).min(positions) as u8;
            if position > *register {
                sketch.tally[usize::from(std::mem::replace(register, position))] -= 1;
                sketch.tally[usize::from(position)] += 1;
            }
        }
        out.push(record.with(&[(&self.series.into, Value::Integer(sketch.estimate().round() as i64))]));
    }

    fn describe(&self, sketch: &Sketch) -> serde_json::Value {
        serde_json::json!({"distinct": sketch.estimate().round() as i64})
    }
}
