//! Reads dates and times from text.

use jiff::{Timestamp, civil::DateTime, fmt::strtime, tz::TimeZone};

/// The moments that the text can stand for, the earlier first. They differ in the hour that comes twice
/// when summer time ends. Without a `format` it is like 2026-03-01 14:30:00, with or without an offset.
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
                Err(_) => plain.parse().ok()?,
            }
        }
    };
    let moments = zone.to_ambiguous_timestamp(local);
    Some([moments.compatible().ok()?, moments.later().ok()?])
}
