//! Fields are followed from the sources to the sinks.

use weir_model::files::Document;
use weir_operators::CATALOG;

/// Returns the faults of a chain of operators, each of which is on a line of its own.
fn faults(top: &str, source: &str, operators: &[&str]) -> Vec<String> {
    let all = [&[source], operators].concat();
    let listed: String = all
        .iter()
        .enumerate()
        .map(|(index, own)| format!("\n  - {{name: o{index}, pin: a, {own}}}"))
        .collect();
    let streams: String =
        (1..all.len()).map(|index| format!("{{from: o{}, to: o{index}}},", index - 1)).collect();
    let document =
        Document::parse("p", &format!("operators:{listed}\nstreams: [{streams}]\nname: p\n{top}")).unwrap();
    let faults = document.pipeline(CATALOG).err().into_iter().flat_map(|error| error.faults);
    faults.map(|fault| format!("{}: {}", fault.line, fault.problem.fix)).collect()
}

const UNKNOWN: &str = "kind: file-source, config: {path: in.jsonl}";
const SINK: &str = "kind: file-sink, config: {path: out}";

#[test]
fn a_field_that_cannot_come_is_named_with_its_line_and_the_nearest_one() {
    let window = "kind: time-window, config: {key: sensor, size: 1s, aggregates: {peak: max(heat)}}";
    let after = [
        "kind: filter, config: {expression: 'paek > 1 && window_end > 0 && has(record.x)'}",
        "kind: file-sink, config: {path: o, format: csv, columns: [Sensor]}",
    ];
    assert_eq!(
        faults("", UNKNOWN, &[window, after[0], after[1]]),
        ["4: did you mean `peak`?", "5: did you mean `sensor`?"]
    );
    for known in ["columns: [sensor, timestamp, heats]", "fields: [sensor, timestamp, heats]"] {
        let source = format!("kind: file-source, config: {{path: in, {known}}}");
        assert_eq!(faults("", &source, &[window, SINK]), ["3: did you mean `heats`?"]);
    }
}

#[test]
fn nothing_is_refused_where_the_fields_cannot_be_known() {
    let (source, reader) =
        ("kind: file-source, config: {path: in, fields: [a, d]}", "kind: running-count, config: {key: b}");
    assert_eq!(faults("", source, &[reader, SINK]).len(), 1);
    assert!(faults("", UNKNOWN, &["kind: map, config: {drop: a}", reader, SINK]).is_empty());
    assert!(faults("", source, &["kind: external, config: {command: [x]}", reader, SINK]).is_empty());
    assert!(
        faults(
            "",
            source,
            &[
                "kind: map, config: {set: {b: d.x}, keep: d.y}",
                reader,
                "kind: previous, config: {field: d.y}",
                SINK
            ]
        )
        .is_empty()
    );
    assert!(
        faults(
            "for_each: {k: v}",
            source,
            &["kind: running-count, config: {key: a, into: '${site}'}", reader, SINK]
        )
        .is_empty()
    );
}
