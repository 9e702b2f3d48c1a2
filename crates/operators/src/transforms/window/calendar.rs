//! Windows that follow the clock on the wall in one time zone, and so differ in length.

use jiff::{
    Timestamp, ToSpan,
    civil::{Date, Time, Weekday},
    tz::TimeZone,
};
use weir_model::reader::{Field, Fields};

pub const DAY_MILLIS: u64 = 86_400_000;
const HOUR_MILLIS: u64 = 3_600_000;
const MOST_SHIFTS: usize = 48;
/// Every date this far from 1970 has neighbours that can be named.
const FURTHEST_MILLIS: i64 = 200_000_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Period {
    Day,
    Week,
    Month,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Calendar {
    period: Period,
    first_day: Weekday,
    /// On the first day of a period, a window starts at each of these times. They are sorted.
    starts: Vec<Time>,
    zone: TimeZone,
}

pub fn period(name: &str) -> Option<Period> {
    let names = [("day", Period::Day), ("week", Period::Week), ("month", Period::Month)];
    names.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim())).map(|(_, period)| period)
}

fn time_of_day(field: &Field) -> Option<String> {
    let text = field.text()?;
    let time = ["%H:%M", "%H:%M:%S"].into_iter().find_map(|format| Time::strptime(format, text.trim()).ok());
    time.map(|time| time.to_string())
        .or_else(|| field.fail(format!("`{text}` is not a time of day"), "write it like \"06:00\""))
}

/// Reads what a calendar takes beside its period. Without a period, none of that may be set.
pub fn calendar(fields: &Fields, period: Option<Period>, zone: &TimeZone) -> Option<Calendar> {
    use Weekday::*;
    let days = [
        ("monday", Monday),
        ("tuesday", Tuesday),
        ("wednesday", Wednesday),
        ("thursday", Thursday),
        ("friday", Friday),
        ("saturday", Saturday),
        ("sunday", Sunday),
    ];
    let first_day = fields.get("week_starts").and_then(|field| field.choice(&days)).unwrap_or(Monday);
    let written =
        fields.get("starts_at").and_then(|field| field.one_or_list(time_of_day)).unwrap_or_default();
    let mut starts: Vec<Time> = written.iter().filter_map(|time| time.parse().ok()).collect();
    starts.sort_unstable();
    starts.dedup();
    match period {
        None => {
            fields.refuse("starts_at", "only a day, a week or a month has `starts_at`", "add `size: day`")
        }
        Some(Period::Day) if starts.len() > MOST_SHIFTS => {
            fields.refuse("starts_at", "these are too many shifts", "list at most 48")
        }
        Some(Period::Week | Period::Month) if starts.len() > 1 => {
            fields.refuse("starts_at", "only a day has shifts", "give one time")
        }
        _ => {}
    }
    if period != Some(Period::Week) {
        fields.refuse("week_starts", "only a week has `week_starts`", "remove it, or use `size: week`");
    }
    starts.extend(starts.is_empty().then_some(Time::midnight()));
    Some(Calendar { period: period?, first_day, starts, zone: zone.clone() })
}

impl Calendar {
    /// Returns the length of its longest window, when the clocks go back in it.
    pub fn longest_millis(&self) -> u64 {
        let gap = |(from, to): (&Time, &Time)| {
            (from.duration_until(*to).as_millis() - 1).rem_euclid(DAY_MILLIS.into()) as u64 + 1
        };
        HOUR_MILLIS
            + match self.period {
                Period::Day => self
                    .starts
                    .iter()
                    .zip(self.starts.iter().cycle().skip(1))
                    .map(gap)
                    .max()
                    .unwrap_or(DAY_MILLIS),
                Period::Week => 7 * DAY_MILLIS,
                Period::Month => 31 * DAY_MILLIS,
            }
    }

    /// Returns the start and the end of the window that a time lies in. A start that the clocks skip comes as
    /// much later as they jump, and one that they show twice counts the first time.
    pub fn bounds(&self, millis: i64) -> (i64, i64) {
        let time =
            Timestamp::from_millisecond(millis.clamp(-FURTHEST_MILLIS, FURTHEST_MILLIS)).unwrap_or_default();
        let today = self.zone.to_datetime(time).date();
        let first_day = |periods: i64| -> Date {
            match self.period {
                Period::Day => today.saturating_add(periods.days()),
                Period::Week => today
                    .saturating_add((7 * periods - i64::from(today.weekday().since(self.first_day))).days()),
                Period::Month => today.first_of_month().saturating_add(periods.months()),
            }
        };
        let local = (-1..=2)
            .flat_map(|periods| self.starts.iter().map(move |start| first_day(periods).to_datetime(*start)));
        let starts = local.filter_map(|start| Some(self.zone.to_timestamp(start).ok()?.as_millisecond()));
        let (start, end) =
            starts.fold((None, None), |(start, end): (Option<i64>, Option<i64>), own| match own <= millis {
                true => (start.max(Some(own)), end),
                false => (start, Some(end.map_or(own, |end| end.min(own)))),
            });
        (start.unwrap_or(millis), end.unwrap_or(millis.saturating_add(1)))
    }
}
