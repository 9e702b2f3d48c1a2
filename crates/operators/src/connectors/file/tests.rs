//! Tests of the file connectors.
use std::{fs, io::Write, path::Path};

use weir_model::catalog::{Decoding, Format};
use weir_record::Record;

use super::reader::Reader;
use crate::{
    api::clock::{Nanos, SECOND},
    connectors::file::{
        file_set::FileSet,
        settings::{FileSource, Pace},
        sink::{FileSink, check_writable},
        source::schedule,
    },
};

fn open_sink(path: &Path, encoding: &weir_model::catalog::Encoding, state: &[u8]) -> FileSink {
    let receipts = path.with_added_extension(if state.is_empty() { "first" } else { "later" });
    FileSink::open(path, encoding, state, receipts, &Default::default()).unwrap()
}

#[test]
fn a_sink_that_starts_afresh_skips_the_rows_of_one_that_crashed_but_not_of_one_that_ended() {
    use crate::api::{Input, Operator, Out};
    for (has_ended, skipped) in [(false, 1), (true, 0)] {
        let directory = tempfile::tempdir().unwrap();
        let open = |notes: &str| {
            let (path, notes) = (directory.path().join("out"), directory.path().join(notes));
            FileSink::open(&path, &weir_model::catalog::Encoding::Jsonl, &[], notes, &Default::default())
                .unwrap()
        };
        let (mut sink, mut out) = (open("s.1.a.receipts"), Out::default());
        sink.process(
            &Input { record: &weir_record::formats::json::parse("{}").unwrap(), sender: "", time: 0 },
            &mut out,
        )
        .unwrap();
        sink.flush(&mut out).unwrap();
        has_ended.then(|| sink.close());
        assert_eq!(open("s.1.a.receipts").transactional().unwrap().take_receipts().len(), skipped);
        open("s.1.b.receipts").transactional().unwrap().on_written();
        assert_eq!(
            ["s.1.a.receipts.a", "s.1.b.receipts.a"].map(|name| directory.path().join(name).exists()),
            [false, true]
        );
    }
}

#[test]
fn a_sink_knows_which_rows_it_wrote_wherever_a_crash_cuts_a_write_short() {
    use crate::api::{Input, Operator, Out};
    let directory = tempfile::tempdir().unwrap();
    let (path, notes) = (directory.path().join("out"), directory.path().join("notes.a"));
    let open = |state: &[u8]| {
        FileSink::open(
            &path,
            &weir_model::catalog::Encoding::Jsonl,
            state,
            notes.with_extension(""),
            &Default::default(),
        )
        .unwrap()
    };
    let (mut sink, mut out, mut receipts) = (open(&[]), Out::default(), Vec::new());
    let checkpoint = sink.state();
    for offset in 0..3 {
        out.cause.offset = offset;
        receipts.push(out.cause.receipt());
        let record = weir_record::formats::json::parse(r#"{"a":1}"#).unwrap();
        sink.process(&Input { record: &record, sender: "", time: 0 }, &mut out).unwrap();
    }
    sink.flush(&mut out).unwrap();
    let (rows, noted) = (fs::read(&path).unwrap(), fs::read(&notes).unwrap());
    for length in 0..=rows.len() {
        // The note that the write has ended is torn.
        fs::write(&notes, &noted[..noted.len() - 1]).unwrap();
        fs::write(&path, &rows[..length]).unwrap();
        assert_eq!(
            open(&checkpoint).transactional().unwrap().take_receipts(),
            receipts[..length / 8],
            "{length}"
        );
        assert_eq!(fs::read(&path).unwrap(), rows[..length / 8 * 8]);
    }
}

fn config(format: Format) -> FileSource {
    FileSource {
        path: "in".into(),
        decoding: Decoding { format, ..Default::default() },
        ..Default::default()
    }
}

fn source(text: &str, config: FileSource) -> impl Fn(&[u8], Nanos) -> Reader + use<> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    move |state, now| {
        Reader::open(&config, file.path(), schedule(&config, |name| Ok(name.into())).unwrap(), state, now)
            .unwrap()
    }
}

fn looped(pace: Option<Pace>, limit: Option<u64>) -> FileSource {
    FileSource { pace, looped: true, limit, ..config(Format::Jsonl) }
}

/// Reads all rows that are due.
fn read(reader: &mut Reader, now: Nanos) -> Vec<String> {
    let (mut seen, mut out) = (Vec::new(), Vec::new());
    while let Some(row) = reader.next(now, &mut out).unwrap() {
        seen.extend(out.drain(..).map(|record| record.json()).chain(row.rejection.map(|bad| bad.text)));
    }
    seen
}

#[test]
fn a_source_loops_to_its_limit_and_carries_on_from_its_state() {
    let open = source("\u{feff}{\"a\":1}\r\n\r\nnope\r\n{\"a\":2}", looped(None, Some(4)));
    let (mut state, mut seen) = (Vec::new(), Vec::new());
    loop {
        let (mut source, mut out) = (open(&state, 0), Vec::new());
        let Some(row) = source.next(0, &mut out).unwrap() else { break };
        seen.push(row.rejection.map_or_else(|| out[0].json(), |bad| bad.reason[..5].to_owned() + &bad.text));
        state = source.state(0);
    }
    assert_eq!(seen, [r#"{"a":1}"#, "in:3:nope", r#"{"a":2}"#, r#"{"a":1}"#]);
}

#[test]
fn rows_fall_due_whether_or_not_they_are_read() {
    let open = source("{}\n", looped(Some(Pace::Rate(10.0)), None));
    let mut source = open(&[], 0);
    assert_eq!(source.next(0, &mut Vec::new()).unwrap().unwrap().due, 0);
    assert!(source.next(SECOND / 20, &mut Vec::new()).unwrap().is_none());
    assert_eq!(source.next(3 * SECOND, &mut Vec::new()).unwrap().unwrap().due, SECOND / 10);
    assert_eq!(source.overdue_rows(3 * SECOND), 28);
    assert_eq!(open(&source.state(3 * SECOND), 99 * SECOND).overdue_rows(99 * SECOND), 28);
}

#[test]
fn a_trace_sets_the_pace_and_a_restart_keeps_its_place_in_it() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    fs::write(&trace, "seconds,load\n0,1\n60,1\n120,5\n180,5\n").unwrap();
    let pace = Pace::Trace { file: trace.path().display().to_string(), speed: 60.0, peak: Some(500.0) };
    let open = source("{}\n", looped(Some(pace), None));
    let mut source = open(&[], 0);
    assert_eq!([1, 2].map(|second| read(&mut source, second * SECOND - 1).len()), [100, 300]);
    assert_eq!(read(&mut open(&source.state(2 * SECOND), 50 * SECOND), 51 * SECOND - 1).len(), 500);
}

#[test]
fn no_more_rows_are_overdue_than_a_file_has_left() {
    let mut source = source(
        &"{}\n".repeat(10),
        FileSource { pace: Some(Pace::Rate(1e3)), ..config(Format::Jsonl) },
    )(&[], 0);
    source.next(0, &mut Vec::new()).unwrap();
    assert_eq!(source.overdue_rows(60 * SECOND), 9);
}

#[test]
fn looping_an_empty_file_ends() {
    let mut source = source("\n\n", looped(None, None))(&[], 0);
    assert!(source.next(0, &mut Vec::new()).unwrap().is_none() && source.finished());
}

#[test]
fn a_senml_pack_may_span_lines_and_a_broken_one_costs_only_itself() {
    let text = "[{\"n\":\"cut\"\n[{\"n\":\"a\",\"v\":1}]\n[\n  {\"n\":\"b\",\n   \"v\":2}\n]\n";
    assert_eq!(
        read(&mut source(text, config(Format::Senml))(&[], 0), 0),
        ["[{\"n\":\"cut\"", r#"{"a":1}"#, r#"{"b":2}"#]
    );
}

fn append(path: &Path, text: &str) {
    fs::File::options().create(true).append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
fn a_followed_file_gives_each_whole_line_once_through_rotation_truncation_and_restarts() {
    let directory = tempfile::tempdir().unwrap();
    let (path, old) = (directory.path().join("in"), directory.path().join("in.1"));
    let config = FileSource { follow: true, ..config(Format::Csv) };
    let open = |state: &[u8]| Reader::open(&config, &path, None, state, 0).unwrap();
    let (mut reader, mut now) = (open(&[]), 0);
    let mut expect = |reader: &mut Reader, values: &[u32]| {
        now += SECOND;
        assert_eq!(
            read(reader, now),
            values.iter().map(|a| format!("{{\"a\":{a},\"b\":0}}")).collect::<Vec<_>>()
        );
    };
    expect(&mut reader, &[]);
    for (text, values) in [("Week 9\n", &[][..]), ("a;b\r\n1", &[]), ("1;0\r\n2;0\r", &[11]), ("\n3;", &[2])]
    {
        append(&path, text);
        expect(&mut reader, values);
    }
    reader = open(&reader.state(0));
    fs::rename(&path, &old).unwrap();
    append(&path, "");
    append(&old, "0\n4;0");
    expect(&mut reader, &[3]);
    append(&path, "a,b\n5,0\n");
    expect(&mut reader, &[4, 5]);
    fs::write(&path, "a,b\n6,0\n7,0\n").unwrap();
    expect(&mut reader, &[6, 7]);
    fs::write(&path, "a,b\n8,0\n9,0\n10,0\n").unwrap();
    expect(&mut open(&reader.state(0)), &[8, 9, 10]);
    assert!(!reader.finished());
    fs::write(&path, "").unwrap();
    expect(&mut reader, &[]);
    append(&path, "11,0\n");
    expect(&mut reader, &[11]);
    append(&path, "12,0\n");
    expect(&mut open(&reader.state(0)), &[12]);
}

#[test]
fn a_source_that_begins_to_follow_its_file_keeps_its_place() {
    let file = tempfile::NamedTempFile::new().unwrap();
    append(file.path(), "1\n");
    let mut reader = Reader::open(&config(Format::Value), file.path(), None, &[], 0).unwrap();
    read(&mut reader, 0);
    append(file.path(), "2\n");
    let following = FileSource { follow: true, ..config(Format::Value) };
    assert_eq!(
        read(&mut Reader::open(&following, file.path(), None, &reader.state(0), 0).unwrap(), 0),
        [r#"{"value":2}"#]
    );
}

#[test]
fn a_rewritten_file_is_noticed_however_long_its_header() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (config, header) = (FileSource { follow: true, ..config(Format::Csv) }, "h".repeat(5000));
    fs::write(&file, format!("{header}\n1\n")).unwrap();
    let mut reader = Reader::open(&config, file.path(), None, &[], 0).unwrap();
    assert_eq!(read(&mut reader, 0).len(), 1);
    let state = reader.state(0);
    fs::write(&file, format!("{header}\n2\n3\n")).unwrap();
    assert_eq!(read(&mut reader, SECOND).len(), 2);
    assert_eq!(read(&mut Reader::open(&config, file.path(), None, &state, 0).unwrap(), 0).len(), 2);
}

#[test]
fn a_csv_sink_writes_its_header_once_a_file_and_refuses_a_file_with_another() {
    use weir_model::catalog::Encoding;

    use crate::api::{Input, Operator, Out};

    let directory = tempfile::tempdir().unwrap();
    let (path, encoding) = (directory.path().join("out.csv"), Encoding::Csv(vec!["b".into(), "a".into()]));
    let record: Record = weir_record::formats::json::parse(r#"{"a":1,"b":"x,y"}"#).unwrap();
    for _ in 0..2 {
        check_writable(&path, &encoding).unwrap();
        let (mut sink, mut out) = (open_sink(&path, &encoding, &[]), Out::default());
        sink.process(&Input { record: &record, sender: "", time: 0 }, &mut out).unwrap();
        sink.flush(&mut out).unwrap();
    }
    assert_eq!(fs::read_to_string(&path).unwrap(), "b,a\n\"x,y\",1\n\"x,y\",1\n");
    let (mut sink, mut out) = (open_sink(&path, &encoding, &[]), Out::default());
    let rotations: [&dyn Fn() -> std::io::Result<()>; 2] =
        [&|| fs::remove_file(&path), &|| fs::write(&path, "")];
    for rotate in rotations {
        rotate().unwrap();
        sink.process(&Input { record: &record, sender: "", time: 0 }, &mut out).unwrap();
        sink.flush(&mut out).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "b,a\n\"x,y\",1\n");
    }
    assert!(
        check_writable(&path, &Encoding::Csv(vec!["a".into()]))
            .unwrap_err()
            .to_string()
            .contains("other columns")
    );
}

#[test]
fn after_a_crash_a_rotated_file_is_finished_and_rows_keep_their_ids() {
    for (first, is_kept) in [("", true), ("1\n", true), ("1\n", false)] {
        let directory = tempfile::tempdir().unwrap();
        let (path, config) =
            (directory.path().join("in.log"), FileSource { follow: true, ..config(Format::Value) });
        let ids = |reader: &mut Reader, now| -> Vec<(u64, u64)> {
            std::iter::from_fn(|| reader.next(now, &mut Vec::new()).unwrap())
                .map(|row| (row.series, row.number))
                .collect()
        };
        fs::write(&path, first).unwrap();
        let mut reader = Reader::open(&config, &path, None, &[], 0).unwrap();
        let checkpoint = (ids(&mut reader, 0), reader.state(0)).1;
        fs::File::options().append(true).open(&path).unwrap().write_all(b"2\n3\n").unwrap();
        fs::rename(&path, directory.path().join(if is_kept { "in.log.1" } else { "elsewhere" })).unwrap();
        fs::write(&path, "4\n").unwrap();
        let before = ids(&mut reader, SECOND);
        let again = ids(&mut Reader::open(&config, &path, None, &checkpoint, 0).unwrap(), SECOND);
        assert_eq!((before.len(), &again[..]), (3, &before[if is_kept { 0 } else { 2 }..]));
    }
}

#[test]
fn a_sink_takes_no_whole_line_off_a_file_that_someone_has_edited() {
    use crate::api::Operator;
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("out.csv");
    let open = |state: &[u8]| open_sink(&file, &weir_model::catalog::Encoding::Csv(vec!["a".into()]), state);
    fs::write(&file, "a\n12\" pipe\n1\n2\n").unwrap();
    let state = open(&[]).state();
    for (found, kept) in
        [("a\n12\" pipe\n1\n2\n\"x\ny", 15), ("a\n12\" pipe\n1\n", 13), ("a\n12\" pipe\n1\n3", 13)]
    {
        fs::write(&file, found).unwrap();
        open(&state);
        assert_eq!(fs::read_to_string(&file).unwrap(), found[..kept]);
    }
}

#[test]
fn a_file_that_was_replaced_is_read_from_its_top_and_never_from_the_middle_of_a_row() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let open = |state: &[u8]| Reader::open(&config(Format::Value), file.path(), None, state, 0).unwrap();
    fs::write(&file, "1\n2\n3\n4\n5\n").unwrap();
    let mut first = open(&[]);
    let old = (0..4).map(|_| first.next(0, &mut Vec::new()).unwrap().unwrap().series).last();
    let state = first.state(0);
    fs::write(&file, "987654.25\n7\n").unwrap();
    assert_eq!(read(&mut open(&state), 0), [r#"{"value":987654.25}"#, r#"{"value":7}"#]);
    assert_ne!(open(&state).next(0, &mut Vec::new()).unwrap().map(|row| row.series), old);

    fs::write(&file, "111111\n".repeat(20_000)).unwrap();
    let (mut running, mut out) = (open(&[]), Vec::new());
    running.next(0, &mut out).unwrap();
    fs::write(&file, "22222222\n".repeat(20_000)).unwrap();
    while running.next(0, &mut out).is_ok_and(|row| row.is_some()) {}
    assert!(out.iter().all(|record| record.json() == r#"{"value":111111}"#));
    assert_eq!(read(&mut open(&running.state(0)), 0), vec![r#"{"value":22222222}"#; 20_000]);
}

#[test]
fn a_list_of_objects_and_unicode_text_are_read_row_by_row_over_restarts() {
    let utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let list = "[\r\n  {\"a\": \"上😀\"},\r\n  {\r\n    \"a\": \"é\"\r\n  }\r\n]\r\n";
    for (format, bytes) in [
        (Format::Jsonl, list.into()),
        (Format::Jsonl, list.replace("\r\n", "").into()),
        (Format::Jsonl, utf16(list)),
        (Format::Csv, utf16("a\r\n上😀\r\né\r\n")),
    ] {
        let (file, mut state, mut out) = (tempfile::NamedTempFile::new().unwrap(), Vec::new(), Vec::new());
        fs::write(&file, bytes).unwrap();
        for _ in 0..3 {
            let mut reader = Reader::open(&config(format), file.path(), None, &state, 0).unwrap();
            assert!(reader.next(0, &mut out).unwrap().is_none_or(|row| row.rejection.is_none()));
            state = reader.state(0);
        }
        assert_eq!(out.iter().map(Record::json).collect::<Vec<_>>(), [r#"{"a":"上😀"}"#, r#"{"a":"é"}"#]);
    }
}

#[test]
fn files_that_were_rotated_in_between_are_read_too_each_under_its_own_header() {
    for names in [
        ["a.csv", "a.csv.1", "a.csv.2"],
        ["a.csv", "a-2026-03-02.csv", "a-2026-03-01.csv"],
        ["a.csv", "a.csv.20260401", "a.csv.20260331"],
    ] {
        let directory = tempfile::tempdir().unwrap();
        let [path, newer, older] = names.map(|name| directory.path().join(name));
        let open = |state: &[u8]| {
            Reader::open(&FileSource { follow: true, ..config(Format::Csv) }, &path, None, state, 0).unwrap()
        };
        fs::write(&path, "a\n1\n").unwrap();
        let mut reader = open(&[]);
        assert_eq!(read(&mut reader, 0).len(), 1);
        let state = reader.state(0);
        append(&path, "2\n");
        fs::rename(&path, older).unwrap();
        fs::write(newer, "a\n3\n").unwrap();
        fs::write(directory.path().join("a-other.csv"), "a\n9\n").unwrap();
        fs::write(&path, "b\n4\n").unwrap();
        assert_eq!(read(&mut open(&state), 0), [r#"{"a":2}"#, r#"{"a":3}"#, r#"{"b":4}"#], "{names:?}");
    }
}

#[test]
fn a_pattern_gives_every_row_of_every_file_once_and_in_order_over_restarts() {
    use crate::api::Source;
    let directory = tempfile::tempdir().unwrap();
    let paths = crate::api::paths::PathPolicy {
        allowed: vec![directory.path().canonicalize().unwrap()],
        denied: Vec::new(),
    };
    let config = FileSource { path: "inverter-*.csv".into(), follow: true, ..config(Format::Csv) };
    let (day, mut state) = (|day: u32| directory.path().join(format!("inverter-{day}.csv")), Vec::new());
    let mut news = || {
        let mut out = Vec::new();
        loop {
            let mut source = FileSet::open(&config, &paths, &state).unwrap();
            let row = source.next(0, &mut out).unwrap();
            state = source.state(0);
            if row.is_none() {
                return out.iter().map(|record| record.number("w").unwrap() as u32).collect::<Vec<_>>();
            }
        }
    };
    assert!(news().is_empty());
    fs::write(day(9), "w\n1\n2").unwrap();
    fs::write(directory.path().join("other.csv"), "w\n99\n").unwrap();
    assert_eq!(news(), [1]);
    fs::write(day(10), "w\n3\n").unwrap();
    let yesterday = std::time::SystemTime::now() - std::time::Duration::from_secs(86_400);
    fs::File::options().append(true).open(day(9)).unwrap().set_modified(yesterday).unwrap();
    assert_eq!(news(), [2, 3]);
    fs::write(day(11), "w\n5\n").unwrap();
    append(&day(10), "4\n");
    assert_eq!(news(), [4, 5]);
    fs::rename(day(11), day(12)).unwrap();
    fs::remove_file(day(9)).unwrap();
    assert!(news().is_empty());
}
