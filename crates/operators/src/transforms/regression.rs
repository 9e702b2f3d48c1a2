//! Fits a line to a key's last readings, and extends it.

use prost::Message;
use weir_model::{
    catalog::{FieldUse, Settings, settings::count_or},
    reader::Fields,
};
use weir_record::{Record, Value};

use super::{
    keyed::{Kept, bounded_reading, convert},
    per_key::Step,
    settings::series,
};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out, state::State},
    transforms::{
        per_key::PerKey,
        settings::{LONGEST_HISTORY, Series},
    },
};

pub const KIND: Kind =
    Kind::new("sliding-regression", "Forecasts a reading from its trend", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Fits a least-squares line through a key's last readings, which it takes to be evenly spaced, and \
        passes the record on with the next values on that line. It emits nothing until it has `size` \
        readings, and nothing for a null or missing one. An update of `key` or `field` drops the state.",
    example: "{key: sensor, field: temperature, size: 20, horizon: 5}",
    settings: &[
        ("field", "The numeric field to forecast."),
        (
            "into",
            "The field that gets the forecast; the default is `forecast`. The line's slope goes into the \
            same name with `_slope` appended.",
        ),
        ("size", "How many readings the line is fitted to, from 2 to 10,000. The default is 10."),
        ("horizon", "How many values to forecast, up to 1,000. The default is 10."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct SlidingRegression {
    pub series: Series,
    pub size: usize,
    pub horizon: usize,
}

fn read(fields: &Fields) -> Option<Config> {
    let size = count_or(fields, "size", 2..=LONGEST_HISTORY, 10) as usize;
    let horizon = count_or(fields, "horizon", 1..=1000, 10) as usize;
    let series = series(fields, "forecast")?;
    Some(Config::of(SlidingRegression { series, size, horizon }))
}

impl Settings for SlidingRegression {
    fn fields(&self) -> FieldUse {
        self.series.fields().adding([format!("{}_slope", self.series.into)])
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

impl Build for SlidingRegression {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(PerKey::new(&self.series.keys, self.clone(), args)))
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        convert::upgrade::<Recent>(state, store, 0, |_| {}).map(|()| Vec::new())
    }
}

/// This holds a key's last readings, oldest first.
#[derive(Message)]
pub struct Recent {
    #[prost(double, repeated, tag = "1")]
    readings: Vec<f64>,
}

impl Kept for Recent {}

impl Step for SlidingRegression {
    type State = Recent;
    type Reading = Option<f64>;

    fn read(&self, record: &Record) -> Result<Option<f64>, String> {
        bounded_reading(record, &self.series.field)
    }

    fn step(&self, recent: &mut Recent, reading: Option<f64>, record: &Record, out: &mut Out) {
        recent.readings.extend(reading);
        let Some(surplus) = reading.and(recent.readings.len().checked_sub(self.size)) else { return };
        recent.readings.drain(..surplus);
        let (count, middle) = (self.size as f64, (self.size - 1) as f64 / 2.0);
        let mean = recent.readings.iter().sum::<f64>() / count;
        let products =
            recent.readings.iter().enumerate().map(|(index, y)| (index as f64 - middle) * (y - mean));
        let slope = products.sum::<f64>() / (count * (count * count - 1.0) / 12.0);
        let forecast: Vec<f64> =
            (1..=self.horizon).map(|ahead| mean + slope * (middle + ahead as f64)).collect();
        let into = &self.series.into;
        let (list, slope_into) = (serde_json::Value::from(forecast).to_string(), format!("{into}_slope"));
        out.push(record.with(&[(into, Value::Json(&list)), (&slope_into, Value::float(slope))]));
    }

    fn describe(&self, recent: &Recent) -> serde_json::Value {
        serde_json::json!({"readings": recent.readings})
    }
}
