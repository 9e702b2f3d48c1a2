//! Converts between times and the values of fields.

use std::sync::atomic::{AtomicI64, Ordering};

use jiff::{Timestamp, tz::TimeZone};
use weir_model::{
    catalog::TimeUnit,
    time::{likely_unit, parse},
};

use crate::Value;

/// Reads a number since the Unix epoch, or a text that is in `zone` unless it has an offset.
pub fn of_value(value: Value, unit: Option<TimeUnit>, zone: &TimeZone) -> Option<Timestamp> {
    let nanos_in = |number: f64| unit.unwrap_or_else(|| likely_unit(number)) as i128;
    let nanos = match value {
        Value::Text(text) => {
            return parse(text, None, zone).map(|[earlier, _]| earlier);
        }
        Value::Integer(number) => i128::from(number) * nanos_in(number as f64),
        // A float holds no digits below a microsecond.
        other => {
            let number = other.number()?;
            let unit = nanos_in(number);
            let micros = (number.fract() * unit as f64 / 1e3).round() as i128;
            (number as i128).checked_mul(unit)?.checked_add(micros * 1000)?
        }
    };
    let (seconds, rest) = (nanos / 1_000_000_000, nanos % 1_000_000_000);
    Timestamp::new(seconds.try_into().ok()?, rest as i32).ok()
}

/// No two calls give the same time, since points of one series and one time overwrite each other.
pub fn unique_now() -> Timestamp {
    static LAST: AtomicI64 = AtomicI64::new(0);
    LAST.fetch_max(Timestamp::now().as_nanosecond() as i64, Ordering::Relaxed);
    Timestamp::UNIX_EPOCH + jiff::SignedDuration::from_nanos(LAST.fetch_add(1, Ordering::Relaxed))
}

/// Returns Unix milliseconds, with a fraction only if the time has one.
pub fn to_value(time: Timestamp) -> Value<'static> {
    match time.subsec_nanosecond() % 1_000_000 {
        0 => Value::Integer(time.as_millisecond()),
        nanos => Value::Float(time.as_millisecond() as f64 + f64::from(nanos) / 1e6),
    }
}
