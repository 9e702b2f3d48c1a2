//! Reads dates and times.

use jiff::{Timestamp, civil::DateTime, fmt::strtime, tz::TimeZone};

/// Numbers count this unit since the Unix epoch. The value is its length in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeUnit {
    Seconds = 1_000_000_000,
    Millis = 1_000_000,
    Micros = 1000,
    Nanos = 1,
}

impl TimeUnit {
    pub const NAMES: [(&str, TimeUnit); 4] = [
        ("s", TimeUnit::Seconds),
        ("ms", TimeUnit::Millis),
        ("us", TimeUnit::Micros),
        ("ns", TimeUnit::Nanos),
    ];
}

/// From 2001 on, a time has a different number of digits in each unit. Smaller numbers are milliseconds.
pub fn likely_unit(number: f64) -> TimeUnit {
    match number.abs() {
        1e9..1e11 => TimeUnit::Seconds,
        1e14..1e17 => TimeUnit::Micros,
        1e17.. => TimeUnit::Nanos,
        _ => TimeUnit::Millis,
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
