//! An outage is not silence: windows and joins give what they would have without it.

use std::{thread::sleep, time::Duration};

use serde_json::{Value, json};

use crate::harness::{Cluster, broker::Broker, chain, eventually, fleet::Fleet, machine};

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

#[test]
fn a_key_that_begins_during_an_outage_waits_for_it_only_where_sites_share_keys() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.declare_shops();
    let source = "in, kind: file-source, config: {path: '${site}.jsonl', follow: true}";
    let window = WINDOW.replace("{size", "{key: key, size") + ", fleet_wide: true";
    let relay = "relay, kind: map, fleet_wide: true, pin: cloud-1, config: {drop: row}";
    let sink = format!("{SINK}, fleet_wide: true");
    let send = |site: &str, key: &str| {
        fleet.append(
            &format!("{site}.jsonl"),
            &rows(0..40).concat().replace('{', &format!("{{\"key\":\"{key}\",")),
        )
    };
    let counts_of = |key: &str| {
        eventually("its windows have closed", || {
            let windows: Vec<Value> =
                fleet.records("windows.jsonl", 0).into_iter().filter(|window| window["key"] == key).collect();
            (windows.len() == 2).then(|| counts(&windows))
        })
    };
    for operators in [&[source, &window, &sink][..], &[source, relay, &window, &sink]] {
        fleet.apply(&chain("t", "for_each: {kind: shop}", operators)).ok();
        if operators.len() == 3 {
            fleet.freeze("edge-2", || {
                send("a", "own");
                assert_eq!(counts_of("own"), [30, 10]);
            });
        }
        ["a", "b"].into_iter().for_each(|site| {
            fleet.append(&format!("{site}.jsonl"), &rows(0..1).concat().replace('{', "{\"key\":\"first\","))
        });
        eventually("a key was shared", || fleet.read("windows.jsonl").contains("\"n\":2}").then_some(()));
        fleet.freeze("edge-2", || {
            // On a busy machine, the site's last report may still be on its way.
            sleep(Duration::from_secs(1));
            ["a", "b"].into_iter().for_each(|site| send(site, "shared"));
            sleep(Duration::from_secs(9));
        });
        assert_eq!(counts_of("shared"), [60, 20]);
        fleet.weir(&["delete", "t"]).ok();
        ["a.jsonl", "b.jsonl", "windows.jsonl"].into_iter().for_each(|name| _ = fleet.write(name, ""));
    }
}

#[test]
fn with_two_inputs_a_replay_is_not_held_up_and_a_clock_is_followed_back() {
    let _machine = machine();
    let cluster = Cluster::start();
    let row = |key: &str, day: u64| {
        format!("{}\n", json!({"key": key, "timestamp": 1_600_000_000_000 + day * 86_400_000}))
    };
    cluster.write("a.jsonl", &[50, 50, 51, 9, 9, 9, 10].map(|day| row("a", day)).concat());
    cluster.write("b.jsonl", &[0, 1].map(|day| row("b", day)).concat());
    let pipeline = chain(
        "p",
        "",
        &[
            "in, kind: file-source, pin: edge-1, config: {path: a.jsonl}",
            &WINDOW.replace("{size: 3s", "{key: key, size: 1d"),
            SINK,
        ],
    );
    let other = "  - {name: other, kind: file-source, pin: edge-2, config: {path: b.jsonl, follow: true}}\nstreams:\n  - {from: other, to: window}\n";
    cluster.apply(&pipeline.replace("streams:\n", other).replace("a.jsonl}", "a.jsonl, rate: 2}")).ok();
    let mut found = counts(&cluster.records("windows.jsonl", 3));
    found.sort();
    assert_eq!(found, [1, 2, 3]);
}
