//! Load traces: CSV with a column of times and a column of loads.

use std::{fs::File, ops::Range, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
use weir_model::trace::Trace;
use weir_record::{
    Record, Value,
    formats::{
        csv::{self, Table},
        lines::Lines,
    },
};

const MOST_POINTS: usize = 5_000_000;
/// As seconds this is beyond the year 5000, so a number from here up means milliseconds.
const LEAST_EPOCH_MILLIS: f64 = 1e11;
/// A spreadsheet numbers the days from 1982 to 2119 in this range.
const SERIAL_DAYS: Range<f64> = 30_000.0..80_000.0;

pub fn read(path: &Path) -> anyhow::Result<Trace> {
    read_as(&path.display().to_string(), path)
}

/// Reads the trace at `path`, and calls it `name` in errors.
pub fn read_as(name: &str, path: &Path) -> anyhow::Result<Trace> {
    let read = || {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let mut lines = Lines::new(File::open(path)?)?;
        let (mut table, mut points) = (Table::of_file(&mut lines, &Default::default())?, Vec::new());
        let mut in_seconds = false;
        while let Some(row) = table.next(&mut lines)? {
            let at = || format!("line {}", lines.position.line);
            let record = row.map_err(|reason| anyhow!(reason)).with_context(at)?;
            in_seconds |= record.as_ref().is_some_and(|record| record.get("seconds").is_some());
            points.extend(record.as_ref().map(point).transpose().with_context(at)?.flatten());
            ensure!(points.len() <= MOST_POINTS, "it has more than {MOST_POINTS} rows");
        }
        let serial = points.iter().all(|(time, _)| SERIAL_DAYS.contains(time))
            && points.windows(2).any(|pair| (1e-9..1.0).contains(&(pair[1].0 - pair[0].0).abs()));
        ensure!(
            in_seconds || !serial,
            "its times look like a spreadsheet's count of days; save them as dates, or call the column `seconds` if they are that"
        );
        Trace::new(points).map_err(|reason| anyhow!(reason))
    };
    read().with_context(|| format!("cannot use {name} as a trace"))
}

/// Returns `None` for a row of totals, and for a time without a load, which is unknown and not zero.
fn point(record: &Record) -> anyhow::Result<Option<(f64, f64)>> {
    // A column without a name is a spreadsheet's row number.
    let columns: Vec<(&str, Value)> =
        record.fields().filter(|(name, _)| !name.starts_with("column_")).collect();
    let named = |names: &[&str]| {
        columns.iter().position(|(name, _)| names.iter().any(|known| name.eq_ignore_ascii_case(known)))
    };
    let (time, load) =
        match (named(&["timestamp", "time", "seconds"]), named(&["value", "load", "rate"]), columns.len()) {
            (Some(time), Some(load), _) => (time, load),
            (Some(1), None, 2) | (None, Some(0), 2) => (1, 0),
            (_, _, 2) => (0, 1),
            _ => bail!("it is not clear which columns to use; call them `timestamp` and `value`"),
        };
    let (time, load) = (columns[time].1, columns[load].1);
    if load == Value::Null || matches!(time, Value::Text(label) if csv::is_total(label)) {
        return Ok(None);
    }
    let number = load.number().filter(|load| *load >= 0.0);
    let number =
        number.with_context(|| format!("`{}` is not a load; use a plain number from 0 up", load.key()))?;
    let unreadable =
        || format!("`{}` is not a time; write it like 2026-03-01 14:30:00, or in seconds", time.key());
    Ok(Some((seconds(time).with_context(unreadable)?, number)))
}

fn seconds(time: Value) -> Option<f64> {
    let Value::Text(text) = time else {
        return time.number().map(|number| if number >= LEAST_EPOCH_MILLIS { number / 1e3 } else { number });
    };
    Some(weir_model::time::parse(text, None, &jiff::tz::TimeZone::UTC)?[0].as_duration().as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(text: &str) -> Result<Trace, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        read(file.path()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        let clean = Trace::new(vec![(0.0, 1.5), (1800.0, 20.0)]);
        for text in [
            "timestamp,value\n2014-07-01 00:00:00,1.5\n2014-07-01 00:30:00,20",
            "\u{feff}Taxis\r\n\r\nZeit;Anzahl\r\n2014/07/01 00:00;1,5\r\n2014/07/01 00:15;\r\n2014/07/01 00:30;20\r\n",
            ",value,timestamp,note\n0,20,2014-07-01T02:30:00+02:00,a\n1,1.5,2014-07-01T00:00:00Z,b\n",
            "time,requests\n1404172800000,1.5\n1404174600000,20\n",
            "seconds,load\n0,1.5\n1800,20\n",
        ] {
            assert_eq!(of(text), clean, "{text}");
        }
    }

    #[test]
    fn what_is_unclear_is_refused_with_its_line() {
        assert!(
            of("timestamp,value\n01/02/2014 00:00,1\n")
                .unwrap_err()
                .contains("line 2: `01/02/2014 00:00` is not a time")
        );
        assert!(of("timestamp,value\n0,1\n60,-4\n").unwrap_err().contains("line 3: `-4` is not a load"));
        assert!(of("timestamp,value\n46083,1\n46083.0417,2\n").unwrap_err().contains("count of days"));
        assert!(of("seconds,value\n46083,1\n46083.5,2\n").is_ok());
        assert!(of("a,b,c\n0,1,2\n").unwrap_err().contains("which columns"));
        assert!(of("").unwrap_err().contains("two different times"));
    }
}
