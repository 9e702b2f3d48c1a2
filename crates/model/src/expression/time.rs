//! Functions that parse, format and take apart times. A time is a number of Unix milliseconds, as in records.

use std::collections::HashMap;

use cel::{Context, ExecutionError, Value, extractors::Arguments};
use jiff::{Timestamp, ZonedDateTime, fmt::strtime, tz::TimeZone};

use crate::time::{likely_unit, parse};

/// A format can pad each of its items to 255 bytes.
const LONGEST_FORMAT: usize = 256;

fn zone_of(name: Option<&Value>) -> Result<TimeZone, String> {
    match name {
        None => Ok(TimeZone::UTC),
        Some(Value::String(name)) => {
            TimeZone::get(name).map_err(|_| format!("there is no time zone `{name}`"))
        }
        Some(_) => Err("a time zone is a text, such as 'Europe/Berlin'".to_owned()),
    }
}

/// An empty format stands for the usual ones.
fn format_of(format: Option<&Value>) -> Result<Option<&str>, String> {
    match format {
        None => Ok(None),
        Some(Value::String(text)) if text.len() <= LONGEST_FORMAT => {
            Ok(Some(text.as_str()).filter(|own| !own.is_empty()))
        }
        Some(_) => Err("a format is a short text, such as '%d.%m.%Y %H:%M'".to_owned()),
    }
}

fn time_of(value: Option<&Value>, format: Option<&str>, zone: TimeZone) -> Result<ZonedDateTime, String> {
    let of_text = |text: &str| {
        let like = format.unwrap_or("2026-03-01T14:30:00Z");
        parse(text, format, &zone)
            .map(|[earlier, _]| earlier)
            .ok_or_else(|| format!("this is not a time like {like}"))
    };
    let of_number = |number: f64| {
        let millis = (number * (likely_unit(number) as i64 as f64 / 1e6) * 1e3).round() / 1e3;
        let time = Timestamp::from_millisecond(millis.floor() as i64).ok().filter(|_| number.is_finite());
        time.ok_or_else(|| format!("{number} is too far from now"))
    };
    let time = match value {
        Some(Value::String(text)) => of_text(text),
        // A cell such as 20260301143000 has been read as a number.
        Some(Value::Int(digits)) if format.is_some() => of_text(&digits.to_string()),
        Some(Value::Int(number)) => of_number(*number as f64),
        Some(Value::Float(number)) => of_number(*number),
        _ => Err("a time is a number or a text".to_owned()),
    };
    Ok(time?.to_zoned_datetime(zone))
}

fn parse_time(given: &[Value]) -> Result<Value, String> {
    let time = time_of(given.first(), format_of(given.get(1))?, zone_of(given.get(2))?)?;
    Ok(Value::Int(time.timestamp().as_millisecond()))
}

fn format_time(given: &[Value]) -> Result<Value, String> {
    let time = time_of(given.first(), None, zone_of(given.get(2))?)?;
    let format = format_of(given.get(1))?.unwrap_or("%Y-%m-%dT%H:%M:%S%.f%:z");
    strtime::format(format, &time).map(Value::from).map_err(|error| error.to_string())
}

fn time_parts(given: &[Value]) -> Result<Value, String> {
    let time = time_of(given.first(), None, zone_of(given.get(1))?)?;
    let parts: [(&str, i64); 11] = [
        ("year", time.year().into()),
        ("month", time.month().into()),
        ("day", time.day().into()),
        ("hour", time.hour().into()),
        ("minute", time.minute().into()),
        ("second", time.second().into()),
        ("millisecond", time.millisecond().into()),
        ("weekday", time.weekday().to_monday_one_offset().into()),
        ("day_of_year", time.day_of_year().into()),
        ("week", time.date().iso_week_date().week().into()),
        ("offset_seconds", time.offset().seconds().into()),
    ];
    Ok(HashMap::from(parts.map(|(name, part)| (name, Value::Int(part)))).into())
}

pub(super) fn declare(library: &mut Context) {
    type Function = fn(&[Value]) -> Result<Value, String>;
    let functions: [(&str, usize, Function); 3] =
        [("parseTime", 3, parse_time), ("formatTime", 3, format_time), ("timeParts", 2, time_parts)];
    for (name, most, function) in functions {
        let call = move |Arguments(given): Arguments| {
            let outcome = if given.len() > most {
                Err(format!("it takes at most {most} arguments"))
            } else {
                function(&given)
            };
            outcome.map_err(|cause| ExecutionError::function_error(name, cause))
        };
        // This cannot fail, since no CEL function has such a name.
        let _ = library.add_function(name, call);
    }
}

#[cfg(test)]
mod tests {
    use crate::expression::{Expression, Value};

    fn of(text: &str) -> Result<Value, String> {
        // This is half an hour into the hour that came twice in Berlin in 2026.
        Expression::compile(text)?.evaluate(|_| Some(Value::Int(1_792_891_800_000)))
    }

    #[test]
    fn times_are_parsed_formatted_and_taken_apart_in_a_zone() {
        assert_eq!(of("formatTime(t)"), Ok("2026-10-25T01:30:00+00:00".into()));
        assert_eq!(of("formatTime(t / 1000, '', 'Europe/Berlin')"), Ok("2026-10-25T02:30:00+01:00".into()));
        assert_eq!(of("formatTime(t - 3600000, '%H:%M %Z', 'Europe/Berlin')"), Ok("02:30 CEST".into()));
        for same in [
            "'2026-10-25T02:30:00+01:00'",
            "'25/10/2026 07:00', '%d/%m/%Y %H:%M', 'Asia/Kolkata'",
            "20261025013000, '%Y%m%d%H%M%S'",
            "t * 1000000",
        ] {
            assert_eq!(of(&format!("parseTime({same}) == t")), Ok(true.into()), "{same}");
        }
        let parts = "['day', 'hour', 'weekday', 'week'].map(part, timeParts(t, 'America/New_York')[part])";
        assert_eq!(of(parts), Ok(vec![24, 21, 6, 43].into()));
    }

    #[test]
    fn a_wrong_argument_is_an_error_that_names_it() {
        for (text, cause) in [
            ("parseTime('soon')", "not a time like"),
            ("timeParts(t, 'Mars')", "no time zone `Mars`"),
            ("formatTime(1e300)", "too far"),
            ("formatTime(null)", "a number or a text"),
            ("timeParts(t, 'UTC', 1)", "at most 2"),
        ] {
            assert!(of(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
