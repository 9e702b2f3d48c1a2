//! Tests of the objectives that a pipeline file sets.

use weir_model::{
    files::Document,
    pipeline::{
        priority::HIGH,
        slo::{objectives, range},
    },
};
use weir_operators::CATALOG;

#[test]
fn a_sink_of_dead_letters_has_no_objective_but_its_own() {
    let text = "name: p
slo: {p95: 10ms}
operators:
  - {name: in, kind: file-source, config: {path: a}}
  - {name: out, kind: file-sink, config: {path: b}}
  - {name: bad, kind: file-sink, config: {path: c}}
streams: [{from: in, to: out}]
dead_letters: bad";
    let covered = |text: &str| {
        let objectives = objectives(&Document::parse("f", text).unwrap().pipeline(CATALOG).unwrap());
        let covers = |sink| objectives.iter().any(|objective| objective.covers_sink(sink));
        ["out", "bad"].map(covers)
    };
    assert_eq!(covered(text), [true, false]);
    assert_eq!(covered(&text.replace("name: bad,", "name: bad, slo: {p95: 1s},")), [true, true]);
}

#[test]
fn a_sink_comes_before_its_pipeline_and_a_priority_before_the_rest() {
    let text = "name: p
slo: {p95: 200ms, high: 50ms}
operators:
  - {name: in, kind: file-source, config: {path: in}}
  - {name: alarms, kind: file-sink, slo: {low: 3s}, config: {path: a}}
  - {name: archive, kind: file-sink, slo: {p95: 10s}, config: {path: b}}
streams: [{from: in, to: alarms}, {from: in, to: archive}]";
    let objectives = objectives(&Document::parse("test", text).unwrap().pipeline(CATALOG).unwrap());
    let table = ["alarms", "archive"].map(|name| {
        [0, 1, 2].map(|wanted| range(&objectives, |sink, rank| (sink, rank) == (name, wanted)).0)
    });
    assert_eq!(table, [[0.05, 0.2, 3.0], [10.0; 3]]);
    assert_eq!(range(&objectives, |_, rank| rank == HIGH), (0.05, 10.0));
    assert_eq!(objectives[2].name(), "p95 of low priority at `alarms`");
}
