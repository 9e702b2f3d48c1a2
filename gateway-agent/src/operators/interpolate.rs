//! Fills a gap with the mean of its key's last readings.

use prost::Message;
use weir_model::catalog::Interpolate;

use super::{
    keyed::bounded_reading,
    per_key::{Recent, Step},
};
use crate::record::{Record, Value};

#[derive(Message)]
pub struct Histories {
    /// By field.
    #[prost(message, repeated, tag = "1")]
    fields: Vec<Recent>,
}

impl Step for Interpolate {
    type State = Histories;
    type Reading = Vec<Option<f64>>;

    fn read(&self, record: &Record) -> Result<Self::Reading, String> {
        // A field that is left out is a gap too.
        let read = |field: &String| {
            bounded_reading(record, field).or_else(|why| record.raw(field).map_or(Ok(None), |_| Err(why)))
        };
        self.fields.iter().map(read).collect()
    }

    fn step(&self, histories: &mut Histories, readings: Self::Reading, record: &Record) -> Option<Record> {
        histories.fields.resize_with(self.fields.len(), Recent::default);
        let mut filled = Vec::new();
        for ((field, history), reading) in self.fields.iter().zip(&mut histories.fields).zip(readings) {
            match reading {
                Some(reading) => history.add(reading, self.history),
                None => filled.push((
                    field.as_str(),
                    history.mean().or(self.default).map_or(Value::Null, Value::Float),
                )),
            }
        }
        Some(if filled.is_empty() { record.clone() } else { record.with(&filled) })
    }
}
