//! Tests of the cost model.
use weir_proto::v1::ViolationKind;

use super::*;
use crate::files::Document;

/// These figures can be followed on paper: a 1,000-byte event takes 1 ms on each of three hops.
const LINE: &str = "
sites:
  - {name: plant, kind: edge, lan: {latency: 1ms, bandwidth: 8Mbps}}
  - {name: cloud, kind: cloud, lan: {latency: 1ms, bandwidth: 8Mbps}}
  - {name: island, kind: edge, lan: {latency: 1ms, bandwidth: 8Mbps}}
links: [{between: [plant, cloud], latency: 50ms, bandwidth: 8Mbps}]
nodes:
  - {name: gw, site: plant, memory: 1MB}
  - {name: vm, site: cloud, speed: 2, memory: 1GB}
  - {name: far, site: island, memory: 1GB}
operators:
  - {name: in, rate: 500, event_size: 1000, pin: gw}
  - {name: avg, cpu: 1ms, window: 10, selectivity: 0.1}
  - {name: out, pin: vm}
streams: [{from: in, to: avg}, {from: avg, to: out}]
placement: {avg: vm}
";

fn scenario(text: &str) -> Scenario {
    Document::parse("test", text).unwrap().scenario().unwrap()
}

fn assert_close(actual: Option<f64>, expected: f64) {
    assert!((actual.unwrap() - expected).abs() < 1e-9, "{actual:?} is not {expected}");
}

#[test]
fn metrics_match_a_calculation_on_paper() {
    let scenario = scenario(LINE);
    let now = scenario.evaluate(&scenario.current).metrics.unwrap();
    assert_close(now.latency_s, 3.0 * 0.001 / 0.5 + 0.052 + 0.0005 / 0.75 + 10.0 / 500.0);
    assert_close(now.wan_bytes_per_s, 500_000.0);
    assert_close(now.usd_per_month, 1296.003456);
    assert_close(now.downtime_s, 0.0);

    let moved = scenario.evaluate(&[Some(0), Some(0), Some(1)]).metrics.unwrap();
    assert_close(moved.wan_bytes_per_s, 50_000.0);
    assert_close(moved.downtime_s, 3.0 * 0.01 + 0.052);
}

#[test]
fn a_live_move_is_priced_by_its_short_pause_and_by_the_bytes_that_it_copies() {
    let moved = |state: &str| {
        let text =
            LINE.replace("window: 10,", state) + "objective: {latency: 0, wan: 1, money: 0, downtime: 0}";
        scenario(&text).evaluate(&[Some(0), Some(0), Some(1)])
    };
    let (small, large) =
        (moved("state: 10kB,"), moved("state: 86410kB, paused_state: 10kB, cached_state: 500kB,"));
    assert_eq!(large.metrics, small.metrics);
    // The other 86.4 MB are 1,000 bytes a second over a day, and all streams together have 550,000.
    assert_close(large.cost, small.cost.unwrap() + 1000.0 / 550_000.0);
    assert_eq!(moved("state: 86410kB, paused_state: 10kB,").violations[0].kind(), ViolationKind::Memory);
}

#[test]
fn each_constraint_is_reported_by_its_kind() {
    use ViolationKind::*;
    let kinds = |from: &str, to: &str, node: Option<NodeIndex>| {
        let evaluation = scenario(&LINE.replace(from, to)).evaluate(&[Some(0), node, Some(1)]);
        assert_eq!(evaluation.cost.is_some(), evaluation.feasible);
        let mut kinds: Vec<_> = evaluation.violations.iter().map(pb::Violation::kind).collect();
        kinds.dedup();
        kinds
    };
    assert_eq!(kinds("cpu: 1ms", "cpu: 1.7ms", Some(0)), []);
    assert_eq!(kinds("cpu: 1ms", "cpu: 1.9ms", Some(0)), [Cpu]);
    assert_eq!(kinds("rate: 500", "rate: 950", Some(1)), [Bandwidth]);
    assert_eq!(kinds("window: 10", "window: 1001", Some(0)), [Memory]);
    assert_eq!(kinds("avg", "avg", Some(2)), [Route]);
    // The path takes 58.7 ms, and the window's 20 ms do not count.
    assert_eq!(kinds("pin: vm", "pin: vm, max_latency: 59ms", Some(1)), []);
    assert_eq!(kinds("pin: vm", "pin: vm, max_latency: 58ms", Some(1)), [Latency]);
    assert_eq!(kinds("avg", "avg", None), [Placement]);
    assert_eq!(kinds("cpu: 1ms", "allow: [cloud]", Some(0)), [Placement]);
    assert_eq!(kinds("speed: 2", "schedulable: false", Some(1)), [Placement]);
    assert_eq!(kinds("placement:", "pause_budget: 80ms\nplacement:", Some(0)), [Downtime]);
    assert_eq!(kinds("placement:", "pause_budget: 0s\nplacement:", Some(1)), []);
}

#[test]
fn a_metered_link_is_billed_by_the_gigabyte() {
    let scenario = scenario(&LINE.replace("latency: 50ms", "price_per_gb: 2, latency: 50ms"));
    assert_close(
        scenario.evaluate(&scenario.current).metrics.unwrap().usd_per_month,
        1296.003456 + 2.0 * 1296.0,
    );
}

#[test]
fn an_overloaded_queue_has_no_latency_but_still_has_traffic() {
    let scenario = scenario(&LINE.replace("rate: 500", "rate: 2000"));
    let metrics = scenario.evaluate(&scenario.current).metrics.unwrap();
    assert_eq!((metrics.latency_s, metrics.wan_bytes_per_s), (None, Some(2e6)));
}

#[test]
fn paths_are_counted_and_never_listed() {
    let mut text = LINE.split("operators:").next().unwrap().to_owned();
    text += "operators:\n  - {name: j0, rate: 1, event_size: 1, cpu: 1ms, pin: gw}\n";
    let mut streams = "streams:\n".to_owned();
    for (this, next) in (0..40).zip(1..) {
        text += &format!("  - {{name: j{next}, pin: gw}}\n");
        for side in ["a", "b"] {
            text += &format!("  - {{name: {side}{this}, pin: gw}}\n");
            streams += &format!(
                "  - {{from: j{this}, to: {side}{this}}}\n  - {{from: {side}{this}, to: j{next}}}\n"
            );
        }
    }
    let scenario = scenario(&(text + &streams));
    let latency = scenario.evaluate(&scenario.current).metrics.unwrap().latency_s;
    assert_close(latency.map(|total| total / 2f64.powi(40)), 0.001 / 0.999);
}
