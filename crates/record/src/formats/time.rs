//! Reads dates and times.

use std::sync::atomic::{AtomicI64, Ordering};

use jiff::{Timestamp, civil::DateTime, fmt::strtime, tz::TimeZone};
use weir_model::catalog::TimeUnit;

use crate::Value;

/// From 2001 on, a time has a different number of digits in each unit. Smaller numbers are milliseconds.
fn likely_unit(number: f64) -> TimeUnit {
    match number.abs() {
        1e9..1e11 => TimeUnit::Seconds,
        1e14..1e17 => TimeUnit::Micros,
        1e17.. => TimeUnit::Nanos,
        _ => TimeUnit::Millis,
    }
}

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

/// Parses other spellings that can mean only one day. Those with slashes are ambiguous, so they are left out.
fn spelt_out(text: &str) -> Option<DateTime> {
    let dates = ["%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"];
    let formats =
        dates.iter().flat_map(|date| [" %H:%M:%S%.f", " %H:%M", ""].map(|time| format!("{date}{time}")));
    // `%Y` takes a year of two digits literally, so such years are refused.
    formats
        .filter_map(|format| DateTime::strptime(format, text.trim()).ok())
        .find(|local| local.year() >= 1000)
}

/// Returns the moments that the text can stand for, the earlier first. They differ in the hour that comes
/// twice when summer time ends. The default format is like 2026-03-01 14:30:00, with or without an offset.
pub fn parse(text: &str, format: Option<&str>, zone: &TimeZone) -> Option<[Timestamp; 2]> {
    let local: DateTime = match format {
        Some(format) => {
            let parts = strtime::parse(format, text.trim()).ok()?;
            match parts.to_timestamp() {
                Ok(moment) => return Some([moment; 2]),
                Err(_) => parts.to_datetime().ok()?,
            }
        }
        None => {
            let (plain, text) = (text.trim_end_matches(" UTC").replace('/', "-"), text);
            match plain.parse() {
                Ok(moment) => return Some([moment; 2]),
                Err(_) if text.ends_with(" UTC") => return parse(&plain, None, &TimeZone::UTC),
                Err(_) => plain.parse().ok().or_else(|| spelt_out(text))?,
            }
        }
    };
    let moments = zone.to_ambiguous_timestamp(local);
    Some([moments.compatible().ok()?, moments.later().ok()?])
}
