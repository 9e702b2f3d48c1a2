//! Checks the demo's output against its input. It shares the parsers with the pipeline, and
//! works out the filter, the counts and the windows by itself.

use serde_json::Value;

use super::input::{COUNT_FIELD, Input, WINDOW, key_text};

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// In events: a missing, wrong or repeated window stands for all that are in it.
    pub lost: u64,
    pub duplicated: u64,
    /// In windows.
    pub reordered: u64,
    pub windows: u64,
}

/// `averaged` is the number of events that the last operator says it took. Only that can show a
/// loss in a window that is still open.
pub fn check(input: &Input, rows: u64, output: impl Iterator<Item = String>, averaged: u64) -> Verdict {
    // For each key, its open window; and its closed ones, each with its mean and how often that was seen.
    let mut open = vec![(0, 0.0); input.keys.len()];
    let mut closed: Vec<Vec<(f64, u64)>> = vec![Vec::new(); input.keys.len()];
    let mut expected_events = 0u64;
    for reading in input.rows.iter().cycle().take(rows as usize).flatten() {
        let Some((key, value)) =
            reading.key.zip(reading.value.filter(|value| (input.min..=input.max).contains(value)))
        else {
            continue;
        };
        expected_events += 1;
        open[key] = (open[key].0 + 1, open[key].1 + value);
        if open[key].0 == WINDOW {
            closed[key].push((std::mem::take(&mut open[key]).1 / WINDOW as f64, 0));
        }
    }

    let (mut verdict, mut newest, mut unexpected) = (Verdict::default(), vec![0; input.keys.len()], 0u64);
    for line in output {
        let record: Value = serde_json::from_str(&line).unwrap_or_default();
        let mut find = || {
            let (key, count) =
                (*input.keys.get(&key_text(record.get(&input.key)?))?, record[COUNT_FIELD].as_u64()?);
            let (mean, seen) = closed[key]
                .get_mut((count / WINDOW).checked_sub(1).filter(|_| count % WINDOW == 0)? as usize)?;
            *seen += (record[&input.field].as_f64()? == *mean).then_some(1)?;
            verdict.reordered += u64::from(std::mem::replace(&mut newest[key], count) > count);
            Some(())
        };
        unexpected += u64::from(find().is_none());
        verdict.windows += 1;
    }
    let missing = closed.iter().flatten().filter(|(_, seen)| *seen == 0).count() as u64;
    let repeated: u64 = closed.iter().flatten().map(|(_, seen)| seen.saturating_sub(1)).sum();
    verdict.lost = (missing * WINDOW).max(expected_events.saturating_sub(averaged));
    verdict.duplicated = ((repeated + unexpected.saturating_sub(missing)) * WINDOW)
        .max(averaged.saturating_sub(expected_events));
    verdict
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_fault_is_noticed() {
        let input = Input::of("id,v\na,1\na,2\na,1\na,2\na,1.5\n");
        let verdict = |windows: &[(u64, f64)], averaged| {
            let lines = windows
                .iter()
                .map(|(count, mean)| format!(r#"{{"id":"a","v":{mean},"{COUNT_FIELD}":{count}}}"#));
            let Verdict { lost, duplicated, reordered, .. } = check(&input, 13, lines, averaged);
            (lost, duplicated, reordered)
        };
        assert_eq!(verdict(&[(5, 1.5), (10, 1.5)], 13), (0, 0, 0));
        assert_eq!(verdict(&[(5, 1.5)], 13), (5, 0, 0));
        assert_eq!(verdict(&[(5, 1.5), (10, 1.6)], 13), (5, 0, 0));
        assert_eq!(verdict(&[(5, 1.5), (5, 1.5), (10, 1.5)], 13), (0, 5, 0));
        assert_eq!(verdict(&[(5, 1.5), (10, 1.5), (15, 1.5)], 13), (0, 5, 0));
        assert_eq!(verdict(&[(10, 1.5), (5, 1.5)], 13), (0, 0, 1));
        assert_eq!(verdict(&[(5, 1.5), (10, 1.5)], 12), (1, 0, 0));
        assert_eq!(verdict(&[(5, 1.5), (10, 1.5)], 14), (0, 1, 0));
    }
}
