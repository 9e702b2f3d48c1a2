//! `test`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use serde_json::{Value, json};
use weir_model::{catalog::REJECTED, suggest};
use weir_operators::offline::{self, sample::Sample};
use weir_record::Record;

use super::{
    cases::{Case, EXPECTED, EXTENSION},
    run::{Site, Trial},
};
use crate::common::{
    bundle,
    output::{Failure, Outcome, Report},
};

/// Sums of floats differ by less than this share from one machine or release to the next.
const TOLERANCE: f64 = 1e-9;

#[derive(clap::Args)]
pub struct Args {
    /// Pipelines' files, or directories in which to look for those that have tests
    #[arg(default_value = ".")]
    paths: Vec<PathBuf>,
    /// Write what comes out as the expected output, in place of comparing
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    site: Site,
}

fn are_alike(expected: &Value, found: &Value) -> bool {
    match (expected, found) {
        (Value::Number(one), Value::Number(other)) if one.is_f64() || other.is_f64() => {
            let [one, other] = [one, other].map(|number| number.as_f64().unwrap_or_default());
            // Times and ids are whole, and in them every digit counts.
            let is_whole = one.fract() == 0.0 && other.fract() == 0.0;
            one == other
                || (!is_whole
                    && (one - other).abs() <= (TOLERANCE * one.abs().max(other.abs())).clamp(1e-12, 1e-3))
        }
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(a, b)| are_alike(a, b))
        }
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len()
                && one.iter().all(|(key, a)| other.get(key).is_some_and(|b| are_alike(a, b)))
        }
        _ => expected == found,
    }
}

/// Describes the first difference, if there is one.
fn difference(expected: &[Record], found: &[Record]) -> Option<String> {
    let value = |record: &Record| serde_json::from_str::<Value>(&record.json()).ok();
    let is_same = |one: &Record, other: &Record| {
        one == other || value(one).zip(value(other)).is_some_and(|(a, b)| are_alike(&a, &b))
    };
    let same = expected.iter().zip(found).take_while(|(one, other)| is_same(one, other)).count();
    let shown = |records: &[Record]| records.get(same).map_or("nothing".to_owned(), Record::json);
    let (counts, place) = (format!("{} expected, {} found", expected.len(), found.len()), same + 1);
    (same < expected.len().max(found.len())).then(|| {
        format!(
            "record {place} differs ({counts})\n    expected {}\n    found    {}",
            shown(expected),
            shown(found)
        )
    })
}

fn read_expected(path: &Path) -> anyhow::Result<Vec<Record>> {
    let (mut sample, mut records) = (Sample::open(path, None)?, Vec::new());
    while let Some(row) = sample.peek()?.and_then(|_| sample.take()) {
        row.rejection.map_or(Ok(()), |bad| Err(anyhow::anyhow!(bad.reason)))?;
        records.extend(row.records);
    }
    Ok(records)
}

/// Returns what each sink got, and the dead letters under the name of their output.
fn results(offline::Outcome { mut outputs, rejected, .. }: offline::Outcome) -> Vec<(String, Vec<Record>)> {
    // A sink may be called `rejected` too, and no operator's name starts with `_`.
    let name = if outputs.iter().any(|(sink, _)| sink == REJECTED) {
        format!("_{REJECTED}")
    } else {
        REJECTED.to_owned()
    };
    outputs.push((name, rejected.into_iter().map(|own| own.letter).collect()));
    outputs
}

pub fn update(case: &Case, outcome: offline::Outcome) -> anyhow::Result<()> {
    let results = results(outcome);
    let stale = case.expected.iter().filter(|(name, _)| results.iter().all(|(own, _)| own != *name));
    stale.map(|(_, path)| path).try_for_each(std::fs::remove_file)?;
    for (name, records) in results {
        let path = case
            .expected
            .get(&name)
            .cloned()
            .unwrap_or_else(|| case.directory.join(format!("{name}{EXPECTED}")));
        let text: String = records.iter().map(|record| record.json() + "\n").collect();
        std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// An output without a file is expected to be empty.
fn compare(case: &Case, outcome: offline::Outcome) -> anyhow::Result<Vec<String>> {
    let results = results(outcome);
    let names = || results.iter().map(|(name, _)| name.as_str());
    if case.expected.is_empty() {
        bail!(
            "it expects nothing; write SINK{EXPECTED}, or run `weir test --update` and check what that writes"
        );
    }
    if let Some(stranger) = case.expected.keys().find(|name| names().all(|own| own != *name)) {
        bail!("it expects output from `{stranger}`, which is not a sink; {}", suggest(stranger, names()));
    }
    let of_output = |(name, found): &(String, Vec<Record>)| {
        let expected =
            case.expected.get(name).map(|path| read_expected(path)).transpose()?.unwrap_or_default();
        Ok(difference(&expected, found).map(|difference| format!("{name}: {difference}")))
    };
    results.iter().map(of_output).filter_map(Result::transpose).collect()
}

impl Args {
    pub fn run(self) -> Outcome {
        let mut files = Vec::new();
        for path in &self.paths {
            match path.is_dir() {
                true => files.extend(
                    bundle::documents_in(path)?
                        .into_iter()
                        .filter(|file| file.with_extension(EXTENSION).is_dir()),
                ),
                false => files.push(path.clone()),
            }
        }
        let (mut text, mut tests, mut failed) = (String::new(), Vec::new(), 0);
        for file in &files {
            let (trial, cases) = (
                Trial::open(file, &self.site)?,
                Case::all_of(file).map_err(|error| Failure::BadInput(format!("{error:#}")))?,
            );
            if cases.is_empty() {
                let place = file.with_extension(EXTENSION).join("NAME");
                return Err(Failure::BadInput(format!(
                    "{} has no tests; put a file for each source in {}",
                    file.display(),
                    place.display()
                )));
            }
            for case in cases {
                let ((outcome, warnings), name) =
                    (trial.run(&case.inputs)?, case.directory.display().to_string());
                let differences = if self.update {
                    update(&case, outcome).map(|()| Vec::new())
                } else {
                    compare(&case, outcome)
                };
                let differences =
                    differences.map_err(|error| Failure::BadInput(format!("{name}: {error:#}")))?;
                let passed = differences.is_empty();
                text += &format!(
                    "{name}: {}\n",
                    if self.update {
                        "updated"
                    } else if passed {
                        "ok"
                    } else {
                        "FAILED"
                    }
                );
                text.extend(differences.iter().chain(&warnings).map(|detail| format!("  {detail}\n")));
                failed += usize::from(!passed);
                tests.push(json!({"pipeline": trial.pipeline.name, "name": name, "passed": passed, "differences": differences}));
            }
        }
        if tests.is_empty() {
            return Err(Failure::BadInput(
                "there are no tests; those of NAME.yaml are the directories in NAME.tests".to_owned(),
            ));
        }
        if !self.update {
            text += &format!("{} passed, {failed} failed\n", tests.len() - failed);
        }
        Ok(Report { text, json: json!({"passed": failed == 0, "tests": tests}), succeeded: failed == 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_of_fields_and_rounding_do_not_count_but_every_other_difference_does() {
        let differs = |one: &str, other: &str| {
            let [one, other] = [one, other].map(|text| [weir_record::formats::json::parse(text).unwrap()]);
            difference(&one, &other).is_some()
        };
        assert!(!differs(r#"{"a":0.3,"b":[1]}"#, r#"{"b":[1.0],"a":0.30000000000000004}"#));
        for other in [
            r#"{"a":1800000000001}"#,
            r#"{"a":1800000000000.5}"#,
            r#"{"a":1800000000000,"b":null}"#,
            r#"{"a":"1800000000000"}"#,
        ] {
            assert!(differs(r#"{"a":1800000000000}"#, other), "{other}");
        }
    }
}
