//! Reads a record's own time.

use jiff::tz::TimeZone;
use weir_model::{
    catalog::settings::optional_text,
    reader::{Field, Fields},
    time,
};
use weir_record::{Record, Value};

const USUAL_FIELD: &str = "timestamp";

/// These settings say where a record has its time, and how that is written.
#[derive(Clone, Debug, PartialEq)]
pub struct EventTime {
    pub field: String,
    is_named: bool,
    /// One unit of a number is this many milliseconds, if the user set a unit.
    unit: Option<f64>,
    /// A text has this `strftime` format, and is in `zone` unless it has an offset.
    format: Option<String>,
    pub zone: TimeZone,
}

pub fn event_time(fields: &Fields) -> EventTime {
    let (field, units) =
        (optional_text(fields, "time"), [("s", 1e3), ("ms", 1.0), ("us", 1e-3), ("ns", 1e-6)]);
    EventTime {
        is_named: field.is_some(),
        field: field.unwrap_or_else(|| USUAL_FIELD.to_owned()),
        unit: fields.get("time_unit").and_then(|field| field.choice(&units)),
        format: time_format(fields),
        zone: fields.get("time_zone").and_then(time_zone).unwrap_or(TimeZone::UTC),
    }
}

impl EventTime {
    /// Returns the field, if the user has named it.
    pub fn named(&self) -> Option<&str> {
        self.is_named.then_some(&self.field)
    }

    /// Returns `None` for a record without a time, unless the user has said that it has one.
    pub fn read_if_there(&self, record: &Record, latest: Option<i64>) -> Result<Option<i64>, String> {
        let is_absent = !self.is_named && record.raw(&self.field).is_none();
        if is_absent { Ok(None) } else { read(self, record, || latest).map(Some) }
    }
}

pub fn time_zone(field: Field) -> Option<TimeZone> {
    let name = field.text()?;
    let unknown = || field.fail(format!("there is no time zone `{name}`"), "write it like Europe/Berlin");
    TimeZone::get(&name).ok().or_else(unknown)
}

/// A format is of use only if a date that is written in it can be read back.
fn time_format(fields: &Fields) -> Option<String> {
    let format = optional_text(fields, "time_format")?;
    let written =
        jiff::fmt::strtime::format(&format, &jiff::Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC));
    let read = written.and_then(|text| jiff::fmt::strtime::parse(&format, text));
    if !read.is_ok_and(|time| time.to_datetime().is_ok() || time.to_timestamp().is_ok()) {
        fields.refuse("time_format", "this does not describe a date", "write it like \"%d.%m.%Y %H:%M:%S\"");
    }
    Some(format)
}

/// As milliseconds these are in the first years of 1970; as seconds they are from 2001 on.
const LIKELY_SECONDS: std::ops::Range<f64> = 1e9..1e11;
/// A spreadsheet numbers the days of the years 2000 to 2064 in this range.
const LIKELY_DAYS: std::ops::Range<f64> = 36_526.0..60_000.0;
/// This time lies in the year 5138.
const LAST_MILLIS: f64 = 1e14;

pub const HOUR_MILLIS: i64 = 3_600_000;

/// Returns what to give [`read`] as the latest time. Hourly readings show the same time twice when the clocks go
/// back, where others step back.
pub fn earliest_after(latest: i64, is_hourly: bool) -> i64 {
    latest + if is_hourly { HOUR_MILLIS / 2 } else { 0 }
}

/// Returns the time in Unix milliseconds. `latest` is the time of the readings before it, and tells which of
/// two hours is meant when summer time ends.
pub fn read(
    config: &EventTime,
    record: &Record,
    latest: impl FnOnce() -> Option<i64>,
) -> Result<i64, String> {
    let (field, unit, format) = (&config.field, config.unit, config.format.as_deref());
    let value = record.require(field)?;
    if let (Value::Integer(millis), None, None) = (value, unit, format)
        && (LIKELY_SECONDS.end..LAST_MILLIS).contains(&(millis as f64))
    {
        return Ok(millis);
    }
    let of_text = |text: &str| {
        let [earlier, later] = time::parse(text, format, &config.zone)?.map(|moment| moment.as_millisecond());
        let has_gone_back =
            earlier != later && latest().is_some_and(|latest| latest - earlier > (later - earlier) / 4);
        Some(if has_gone_back { later } else { earlier } as f64)
    };
    let millis = match (value, value.number()) {
        (Value::Text(text), _) => of_text(text),
        // A cell such as 20260301143000 has been read as a number.
        (Value::Integer(_), _) if format.is_some() => of_text(&value.key()),
        (_, Some(number)) if unit.is_none() && LIKELY_SECONDS.contains(&number) => {
            return Err(format!("`{field}` looks like seconds, not milliseconds; set `time_unit`"));
        }
        (_, Some(days)) if unit.is_none() && days.fract() != 0.0 && LIKELY_DAYS.contains(&days) => {
            return Err(format!(
                "`{field}` looks like a spreadsheet's count of days; export it as a date, or set `time_unit`"
            ));
        }
        // Division is exact where multiplying by a thousandth is not.
        (_, number) => number.map(|number| match unit.unwrap_or(1.0) {
            unit if unit < 1.0 => number / unit.recip().round(),
            unit => (number * unit * 1e3).round() / 1e3,
        }),
    };
    match (millis, format) {
        (Some(millis), _) if millis.abs() < LAST_MILLIS => Ok(millis.floor() as i64),
        (Some(_), _) => Err(format!("`{field}` is too far from now; is `time_unit` right?")),
        (None, Some(format)) => Err(format!("`{field}` is not a time like {format}")),
        (None, None) => {
            Err(format!("`{field}` is not a number or a time like 2026-03-01T14:30:00Z; set `time_format`"))
        }
    }
}
