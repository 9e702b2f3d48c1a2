//! A scalar Kalman filter, for a level that drifts at random.

use prost::Message;
use weir_model::{
    catalog::{FieldUse, Settings, settings::number},
    reader::Fields,
    units::NUMBER,
};
use weir_record::{Record, Value};

use super::{
    keyed::{Kept, bounded_reading, convert},
    per_key::Step,
    settings::series,
};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out, state::State},
    transforms::{per_key::PerKey, settings::Series},
};

pub const KIND: Kind = Kind::new("kalman", "Smooths a reading", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Passes each record on with a scalar Kalman filter's estimate of a drifting level. The estimate \
        holds across a null or missing reading. An update of `key` or `field` drops the state.",
    example: "{key: sensor, field: temperature}",
    settings: &[
        ("field", "The numeric field to smooth."),
        ("into", "The field that gets the estimate. The default is `estimate`."),
        (
            "process_noise",
            "The variance of the level's drift from one record to the next. The default is 0.125.",
        ),
        ("sensor_noise", "The variance of a reading's error. The default is 0.32."),
        ("initial_error", "The variance of the first estimate. The default is 30."),
        ("initial_estimate", "The estimate to start from. The default is the key's first reading."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Kalman {
    pub series: Series,
    pub process_noise: f64,
    pub sensor_noise: f64,
    pub initial_error: f64,
    /// If this is not set, a key's first reading is the initial estimate.
    pub initial_estimate: Option<f64>,
}

fn read(fields: &Fields) -> Option<Config> {
    let process_noise = number(fields, "process_noise", 0.0..=1e18).unwrap_or(0.125);
    let sensor_noise = number(fields, "sensor_noise", 1e-18..=1e18).unwrap_or(0.32);
    let initial_error = number(fields, "initial_error", 0.0..=1e18).unwrap_or(30.0);
    let initial_estimate = fields.quantity("initial_estimate", &NUMBER);
    let series = series(fields, "estimate")?;
    Some(Config::of(Kalman { series, process_noise, sensor_noise, initial_error, initial_estimate }))
}

impl Settings for Kalman {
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
        old.get::<Self>().is_some_and(|old| self.series.continues(&old.series))
    }
}

impl Build for Kalman {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(PerKey::new(&self.series.keys, self.clone(), args)))
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        convert::upgrade::<Belief>(state, store, 0, |_| {}).map(|()| Vec::new())
    }
}

#[derive(Message)]
pub struct Belief {
    #[prost(double, optional, tag = "1")]
    estimate: Option<f64>,
    #[prost(double, optional, tag = "2")]
    error: Option<f64>,
}

impl Kept for Belief {}

impl Step for Kalman {
    type State = Belief;
    type Reading = Option<f64>;

    fn read(&self, record: &Record) -> Result<Option<f64>, String> {
        bounded_reading(record, &self.series.field)
    }

    fn step(&self, belief: &mut Belief, reading: Option<f64>, record: &Record, out: &mut Out) {
        let mut estimate = belief.estimate.or(self.initial_estimate).or(reading);
        let mut error = belief.error.unwrap_or(self.initial_error) + self.process_noise;
        // Across a gap the estimate holds, and only grows less certain.
        if let Some((estimate, reading)) = estimate.as_mut().zip(reading) {
            let gain = error / (error + self.sensor_noise);
            *estimate += gain * (reading - *estimate);
            error *= 1.0 - gain;
        }
        *belief = Belief { estimate, error: Some(error) };
        out.push(record.with(&[(&self.series.into, estimate.map_or(Value::Null, Value::float))]));
    }

    fn describe(&self, belief: &Belief) -> serde_json::Value {
        serde_json::json!({"estimate": belief.estimate, "error": belief.error})
    }
}
