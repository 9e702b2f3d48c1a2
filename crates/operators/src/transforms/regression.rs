//! Fits a line to a key's last readings, and extends it.

use prost::Message;
use weir_model::catalog::SlidingRegression;
use weir_record::{Record, Value};

use super::{keyed::bounded_reading, per_key::Step};

/// This holds a key's last readings, oldest first.
#[derive(Message)]
pub struct Recent {
    #[prost(double, repeated, tag = "1")]
    readings: Vec<f64>,
}

impl Step for SlidingRegression {
    type State = Recent;
    type Reading = Option<f64>;

    fn read(&self, record: &Record) -> Result<Option<f64>, String> {
        bounded_reading(record, &self.series.field)
    }

    fn step(&self, recent: &mut Recent, reading: Option<f64>, record: &Record) -> Option<Record> {
        recent.readings.push(reading?);
        recent.readings.drain(..recent.readings.len().checked_sub(self.size)?);
        let (count, middle) = (self.size as f64, (self.size - 1) as f64 / 2.0);
        let mean = recent.readings.iter().sum::<f64>() / count;
        let products =
            recent.readings.iter().enumerate().map(|(index, y)| (index as f64 - middle) * (y - mean));
        let slope = products.sum::<f64>() / (count * (count * count - 1.0) / 12.0);
        let forecast: Vec<f64> =
            (1..=self.horizon).map(|ahead| mean + slope * (middle + ahead as f64)).collect();
        let into = &self.series.into;
        let (list, slope_into) = (serde_json::to_string(&forecast).ok()?, format!("{into}_slope"));
        Some(record.with(&[(into, Value::Json(&list)), (&slope_into, Value::float(slope))]))
    }
}
