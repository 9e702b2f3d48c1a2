//! Tests of the operators that follow a series, and of nested fields.

use super::*;

/// Makes a record of each value, one a second.
fn each_second(values: &str) -> Vec<String> {
    values.split(' ').zip(0..).map(|(value, second)| format!(r#"{{"t":{second},"v":{value}}}"#)).collect()
}

fn series(kind: &str, settings: &str) -> Bench {
    bench(kind, &format!("{{time: t, time_unit: s, {settings}}}"), &[])
}

#[test]
fn a_deadband_reports_drift_gaps_and_heartbeats() {
    let passed = |settings, values| picked(series("deadband", settings).run(&each_second(values)), &["t"]);
    assert_eq!(passed("fields: v, by: 0.1", "20.2 20.3 20.25 20.31 null null 20.31"), "0 | 3 | 4 | 6");
    assert_eq!(passed("fields: v, by_percent: 10, heartbeat: 3s", "100 110 89 89 89 89 89"), "0 | 2 | 5");
    assert_eq!(passed("fields: v", r#"7 7.0 "on" "on" 9007199254740993 9007199254740992"#), "0 | 2 | 4 | 5");
}

#[test]
fn a_counter_gains_across_resets_wraps_jitter_and_glitches() {
    let gains = |settings, values| {
        picked(series("counter", settings).run(&each_second(values)), &["increase"]).replace(" |", "")
    };
    assert_eq!(gains("field: v", "1000.1 1000.3 null 1000.2 1000.4 3 5"), "null 0.2 null 0 0.1 3 2");
    assert_eq!(gains("field: v", "5000 0 0 5002 0 4"), "null 0 0 2 0 4");
    assert_eq!(gains("field: v, wraps_at: 65536", "65530 4 20000 7 6"), "null 10 19996 7 6");
    assert_eq!(
        gains("field: v, wraps_at: 65536", "50001 0 50002 -1 50003 65535 0 3"),
        "null 0 1 null 1 15532 0 4"
    );
    let hourly = ["01", "02", "02", "03"]
        .iter()
        .zip(0..)
        .map(|(hour, v)| format!(r#"{{"timestamp":"2026-10-25 {hour}:00","v":{v}}}"#));
    let (hourly, zone) = (Vec::from_iter(hourly.chain(["end".into()])), "time_zone: Europe/Berlin");
    assert_eq!(
        picked(bench("counter", &format!("{{field: v, per: 1h, {zone}}}"), &[]).run(&hourly), &["rate"]),
        "null | 1 | 1 | 1"
    );
    let hours =
        bench("time-window", &format!("{{size: 1h, aggregates: {{n: count}}, {zone}}}"), &[]).run(&hourly);
    assert_eq!(numbers(&hours, "n"), [1.0; 4]);
    let mut meter = series("counter", "field: v, per: 1h, into: kwh");
    let rows = [(0, 10), (900, 11), (450, 10), (900, 11), (2700, 14)]
        .map(|(t, v)| format!(r#"{{"t":{t},"v":{v}}}"#));
    assert_eq!(
        picked(meter.run(&rows), &["kwh", "rate", "kwh_since"]),
        "null null 0 | 1 4 0 | null null 900000 | 0 null 900000 | 3 6 900000"
    );
}

#[test]
fn the_previous_value_passes_over_gaps_and_dead_letters() {
    let mut steps = each_second(r#""shut" null [1] 2"#);
    steps.insert(3, r#"old {"v":0}"#.into());
    assert_eq!(
        picked(bench("previous", "{field: v}", &[]).run(&steps), &["previous"]),
        "null | shut | shut | null | [1]"
    );
}

#[test]
fn duplicates_go_whether_time_passes_or_only_their_own_times_tell() {
    let (one, same) =
        (r#"{"a":1,"b":{"c":2,"d":3},"timestamp":5}"#, r#"{"timestamp":5,"b":{"d":3.0,"c":2},"a":1.0}"#);
    bench("deduplicate", "{within: 10s}", &[]).check(&[
        (one, one),
        (same, ""),
        ("wait 9", ""),
        (one, ""),
        ("wait 3", ""),
        (same, same),
    ]);
    assert_eq!(
        picked(series("deduplicate", "key: v, within: 3s").run(&each_second("1 1 2 1 1")), &["t"]),
        "0 | 2 | 3"
    );
}

#[test]
fn a_throttle_gives_the_same_latest_values_live_and_in_a_backlog() {
    let times = [0, 1, 2, 10, 11, 13, 14, 15];
    let rows = |is_live: bool| {
        let step = |(t, before): (&i32, &i32)| {
            [
                format!("wait {}", if is_live { f64::from(t - before) * 0.999 } else { 0.0 }),
                format!(r#"{{"t":{t}}}"#),
            ]
        };
        times
            .iter()
            .zip([0].iter().chain(&times))
            .flat_map(step)
            .chain(["end".to_owned()])
            .collect::<Vec<_>>()
    };
    for is_live in [true, false] {
        assert_eq!(
            picked(series("throttle", "every: 3s").run(&rows(is_live)), &["t"]),
            "0 | 2 | 10 | 13 | 15"
        );
    }
}

#[test]
fn settings_name_nested_fields() {
    let record = r#"{"d":{"id":"a","v":99,"w":[1,2]},"n":0}"#;
    for (kind, config, expected) in [
        ("running-count", "{key: d.id, into: d.n}", r#"{"d":{"id":"a","v":99,"w":[1,2],"n":1},"n":0}"#),
        (
            "range-filter",
            "{ranges: {d.v: {max: 9}}, otherwise: clear}",
            r#"{"d":{"id":"a","v":null,"w":[1,2]},"n":0}"#,
        ),
        (
            "count-window",
            "{key: d.id, size: 1, aggregates: {top: max(d.w.1)}}",
            r#"{"d":{"id":"a"},"top":2}"#,
        ),
        ("map", "{set: {d.v: 'd.v + 1'}, drop: [d.w, n]}", r#"{"d":{"id":"a","v":100}}"#),
        ("map", "{set: {m: n}, keep: [n, d.id]}", r#"{"d":{"id":"a"},"n":0,"m":0}"#),
    ] {
        bench(kind, config, &[]).check(&[(record, expected)]);
    }
    let dotted = r#"{"n.x":1,"n.y.z":2}"#;
    bench("filter", "{expression: 'n.x < n.y.z'}", &[]).check(&[(dotted, dotted)]);
    let parts = bench("split", "{fields: [d.v, n]}", &[]).run(&[record]);
    assert_eq!(
        picked(parts.clone(), &["field", "value", "d"]),
        r#"d.v 99 {"id":"a","w":[1,2]} | n 0 {"id":"a","w":[1,2]}"#
    );
    assert_eq!(bench("join", "{}", &[]).run(&parts), [r#"{"d":{"id":"a","w":[1,2],"v":99},"n":0}"#]);
}
