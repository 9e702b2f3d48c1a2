//! An outage is not silence: windows and joins give what they would have without it.

use std::{thread::sleep, time::Duration};

use serde_json::{Value, json};

use crate::harness::{Cluster, broker::Broker, chain, fleet::Fleet, machine};

/// Longer than every timer here. Set `WEIR_TEST_OUTAGE_SECONDS` for a long run.
fn outage() -> Duration {
    Duration::from_secs(
        std::env::var("WEIR_TEST_OUTAGE_SECONDS").map_or(14, |seconds| seconds.parse().unwrap()),
    )
}

/// Thirty make a window.
fn rows(range: std::ops::Range<u64>) -> Vec<String> {
    range
        .map(|row| format!("{}\n", json!({"row": row, "timestamp": 1_700_000_001_000 + 100 * row})))
        .collect()
}

fn counts(windows: &[Value]) -> Vec<u64> {
    windows.iter().map(|window| window["n"].as_u64().unwrap()).collect()
}

const WINDOW: &str = "window, kind: time-window, pin: cloud-1, config: {size: 3s, aggregates: {n: count}}";
const SINK: &str = "out, kind: file-sink, pin: cloud-1, config: {path: windows.jsonl}";

#[test]
fn a_frozen_gateway_and_a_cut_link_change_no_window_and_no_join() {
    let _machine = machine();
    let fleet = Fleet::running("");
    let source = "in, kind: file-source, pin: edge-1, config: {path: in.jsonl, follow: true}";
    let pipeline =
        chain("p", "", &[source, "relay, kind: map, pin: cloud-2, config: {drop: spare}", WINDOW, SINK])
            .replace(
            "streams:\n",
            "  - {name: other, kind: file-source, pin: cloud-1, config: {path: other.jsonl, follow: true}}
  - {name: pair, kind: join, pin: cloud-1, config: {key: row}}
  - {name: pairs, kind: file-sink, pin: cloud-1, config: {path: pairs.jsonl}}
streams:
  - {from: relay, to: pair}
  - {from: other, to: pair}
  - {from: pair, to: pairs}\n",
        );
    let send = |range: std::ops::Range<u64>| {
        ["in.jsonl", "other.jsonl"].map(|name| fleet.append(name, &rows(range.clone()).concat()))
    };
    send(0..15);
    fleet.apply(&pipeline).ok();
    fleet.wait_for_lines("pairs.jsonl", 15);
    fleet.freeze("edge-1", || {
        send(15..45);
        sleep(Duration::from_secs(12));
    });
    fleet.wait_for_lines("pairs.jsonl", 45);
    fleet.wan.cut(&["edge-1"], &["cloud-1", "cloud-2", "analyzer"]);
    send(45..75);
    fleet.wait_for_warning("p", Some("`window` waits for `relay`"));
    sleep(outage());
    fleet.wan.heal(None);
    fleet.wait_for_lines("pairs.jsonl", 75);

    // Real silence still closes the last window, and ends the wait for a partner.
    fleet.append("other.jsonl", &rows(99..100).concat());
    assert_eq!(counts(&fleet.records("windows.jsonl", 3)), [30, 30, 15]);
    fleet.operator_when("p", "pair", "it has given up on one", |pair| pair["rejected"] == 1);
    assert_eq!(fleet.lines_of("pairs.jsonl"), 75);
}

#[test]
fn a_broker_that_is_away_closes_no_window() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    broker.start("");
    let cluster = Cluster::start();
    let source = format!(
        "in, kind: mqtt-source, pin: edge-1, config: {{broker: 'mqtt://127.0.0.1:{}', topic: in}}",
        broker.port
    );
    cluster.apply(&chain("p", "", &[&source, WINDOW, SINK])).ok();
    broker.peer("none").publish("in", false, rows(0..15));
    cluster.wait_for_events("p", "window", 15);
    broker.kill();
    sleep(Duration::from_secs(12));
    broker.start("");
    cluster.wait_for_problem("p", None);
    broker.peer("none").publish("in", false, rows(15..40));
    assert_eq!(counts(&cluster.records("windows.jsonl", 2)), [30, 10]);
}
