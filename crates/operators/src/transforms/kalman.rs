//! A scalar Kalman filter, for a level that drifts at random.

use prost::Message;
use weir_model::catalog::Kalman;
use weir_record::{Record, Value};

use super::{keyed::bounded_reading, per_key::Step};

#[derive(Message)]
pub struct Belief {
    #[prost(double, optional, tag = "1")]
    estimate: Option<f64>,
    #[prost(double, optional, tag = "2")]
    error: Option<f64>,
}

impl Step for Kalman {
    type State = Belief;
    type Reading = Option<f64>;

    fn read(&self, record: &Record) -> Result<Option<f64>, String> {
        bounded_reading(record, &self.series.field)
    }

    fn step(&self, belief: &mut Belief, reading: Option<f64>, record: &Record) -> Option<Record> {
        let mut estimate = belief.estimate.or(self.initial_estimate).or(reading);
        let mut error = belief.error.unwrap_or(self.initial_error) + self.process_noise;
        // Across a gap the estimate holds, and only grows less certain.
        if let Some((estimate, reading)) = estimate.as_mut().zip(reading) {
            let gain = error / (error + self.sensor_noise);
            *estimate += gain * (reading - *estimate);
            error *= 1.0 - gain;
        }
        *belief = Belief { estimate, error: Some(error) };
        Some(record.with(&[(&self.series.into, estimate.map_or(Value::Null, Value::float))]))
    }
}
