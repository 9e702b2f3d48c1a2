use weir_model::catalog::{self, Format, Range};

use super::{file_source::FileSource, *};
use crate::{clock::SECOND, formats::json};

/// Rebuilds the operator from its state before every record, as if it moved each time.
fn run(config: &Config, lines: &[&str]) -> Vec<String> {
    let (mut state, mut results) = (Vec::new(), Vec::new());
    for line in lines {
        let Logic::Operator(mut operator) = Logic::new(config, &state, &PathPolicy::default(), 0).unwrap()
        else {
            panic!()
        };
        let mut out = Vec::new();
        results.extend(operator.process(&json::parse(line).unwrap(), &mut 1, &mut out).err());
        results.extend(out.iter().map(Record::json));
        state = operator.state();
    }
    results
}

#[test]
fn running_count_counts_each_key_and_bounds_them() {
    let config =
        Config::RunningCount(catalog::RunningCount { key: "k".into(), into: "n".into(), max_keys: 2 });
    let input =
        [r#"{"k":"a"}"#, r#"{"k":7}"#, r#"{"n":0,"k":"a"}"#, r#"{"k":"c"}"#, r#"{"x":1}"#, r#"{"k":7.0}"#];
    let expected = [
        r#"{"k":"a","n":1}"#,
        r#"{"k":7,"n":1}"#,
        r#"{"n":2,"k":"a"}"#,
        "there are already 2 keys; raise `max_keys`",
        "the record has no field `k`",
        r#"{"k":7.0,"n":2}"#,
    ];
    assert_eq!(run(&config, &input), expected);
}

#[test]
fn a_window_emits_its_mean_and_a_bad_reading_leaves_it_alone() {
    let config = Config::WindowAverage(catalog::WindowAverage {
        key: "k".into(),
        fields: vec!["v".into()],
        size: 2,
        max_keys: 9,
    });
    let input = [
        r#"{"k":"a","v":1}"#,
        r#"{"k":"b","v":9}"#,
        r#"{"k":"a","v":"?"}"#,
        r#"{"k":"a","v":2,"at":4}"#,
        r#"{"k":"a","v":5}"#,
    ];
    assert_eq!(run(&config, &input), ["the field `v` is not a number", r#"{"k":"a","v":1.5,"at":4}"#]);
}

#[test]
fn a_range_includes_its_ends() {
    let config = Config::RangeFilter { ranges: [("v".to_owned(), Range { min: 1.0, max: 2.0 })].into() };
    assert_eq!(
        run(&config, &[r#"{"v":0.9}"#, r#"{"v":1}"#, r#"{"v":2}"#, r#"{"v":2.1}"#]),
        [r#"{"v":1}"#, r#"{"v":2}"#]
    );
}

fn source(text: &str, rate: Option<f64>, limit: Option<u64>) -> impl Fn(&[u8], Nanos) -> FileSource + use<> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let config = catalog::FileSource { path: "in".into(), format: Format::Jsonl, rate, looped: true, limit };
    move |state, now| FileSource::open(&config, file.path(), state, now).unwrap()
}

#[test]
fn a_source_loops_to_its_limit_and_carries_on_from_its_state() {
    let open = source("\u{feff}{\"a\":1}\r\n\r\nnope\r\n{\"a\":2}", None, Some(4));
    let (mut state, mut seen) = (Vec::new(), Vec::new());
    loop {
        let (mut source, mut out) = (open(&state, 0), Vec::new());
        let Some(row) = source.next(0, &mut out).unwrap() else { break };
        seen.push(row.rejection.map_or_else(|| out[0].json(), |reason| reason[..5].to_owned()));
        state = source.state(0);
    }
    assert_eq!(seen, [r#"{"a":1}"#, "in:3:", r#"{"a":2}"#, r#"{"a":1}"#]);
}

#[test]
fn rows_fall_due_whether_or_not_they_are_read() {
    let open = source("{}\n", Some(10.0), None);
    let mut source = open(&[], 0);
    assert_eq!(source.next(0, &mut Vec::new()).unwrap().unwrap().due, 0);
    assert!(source.next(SECOND / 20, &mut Vec::new()).unwrap().is_none());
    assert_eq!(source.next(3 * SECOND, &mut Vec::new()).unwrap().unwrap().due, SECOND / 10);
    assert_eq!(source.overdue_rows(3 * SECOND), 28);
    assert_eq!(open(&source.state(3 * SECOND), 99 * SECOND).overdue_rows(99 * SECOND), 28);
}

#[test]
fn no_more_rows_are_overdue_than_a_file_has_left() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "{}\n".repeat(10)).unwrap();
    let config = catalog::FileSource {
        path: "in".into(),
        format: Format::Jsonl,
        rate: Some(1e3),
        looped: false,
        limit: None,
    };
    let mut source = FileSource::open(&config, file.path(), &[], 0).unwrap();
    source.next(0, &mut Vec::new()).unwrap();
    assert_eq!(source.overdue_rows(60 * SECOND), 9);
}

#[test]
fn looping_an_empty_file_ends() {
    let mut source = source("\n\n", None, None)(&[], 0);
    assert!(source.next(0, &mut Vec::new()).unwrap().is_none() && source.finished());
}

#[test]
fn a_senml_pack_may_span_lines_and_a_broken_one_costs_only_itself() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[{\"n\":\"cut\"\n[{\"n\":\"a\",\"v\":1}]\n[\n  {\"n\":\"b\",\n   \"v\":2}\n]\n")
        .unwrap();
    let config = catalog::FileSource {
        path: "in".into(),
        format: Format::Senml,
        rate: None,
        looped: false,
        limit: None,
    };
    let (mut source, mut out) = (FileSource::open(&config, file.path(), &[], 0).unwrap(), Vec::new());
    let rejected: Vec<bool> =
        std::iter::from_fn(|| Some(source.next(0, &mut out).unwrap()?.rejection.is_some())).collect();
    assert_eq!(rejected, [true, false, false]);
    assert_eq!(out.iter().map(Record::json).collect::<Vec<_>>(), [r#"{"a":1}"#, r#"{"b":2}"#]);
}
