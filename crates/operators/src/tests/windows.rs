//! Tests of the window operators.
use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;

#[test]
fn a_window_emits_its_mean_and_a_bad_reading_leaves_it_alone() {
    bench("window-average", "{key: k, fields: v, size: 2}", &[]).check(&[
        (r#"high {"k":"a","v":1}"#, ""),
        (r#"{"k":"b","v":9}"#, ""),
        (r#"{"k":"a","v":"?"}"#, "!the field `v` is not a number"),
        (r#"{"k":"a","v":2,"at":4}"#, r#"high {"k":"a","v":1.5,"at":4}"#),
        (r#"{"k":"a","v":5}"#, ""),
    ]);
}

#[test]
fn aggregates_pass_over_gaps() {
    let aggregates = "{a: count, b: count(v), c: sum(v), d: mean(v), e: min(v), f: max(v), g: variance(v), h: stddev(v), i: first(s), j: last(s)}";
    let rows = [
        r#"{"v":1000000002,"s":null}"#,
        r#"{"v":null,"s":"x"}"#,
        r#"{"v":1000000006,"s":[1]}"#,
        r#"{"v":1000000004,"s":null}"#,
    ];
    let mut window = bench("count-window", &format!("{{size: 4, slide: 2, aggregates: {aggregates}}}"), &[]);
    let expected = r#"{"a":4,"b":3,"c":3000000012,"d":1000000004.0,"e":1000000002,"f":1000000006,"g":4.0,"h":2.0,"i":"x","j":[1]}"#;
    assert_eq!(window.run(&rows), [expected]);
    let nothing = r#"{"a":4,"b":0,"c":null,"d":null,"e":null,"f":null,"g":null,"h":null,"i":null,"j":null}"#;
    assert_eq!(window.run(&[r#"{"v":null,"s":null}"#; 4])[1], nothing);
    window.check(&[(r#"{"v":1e300,"s":0}"#, "!`v` is too large to add up")]);
}

#[test]
fn a_time_window_waits_for_stragglers_rejects_the_late_and_closes_when_its_key_is_silent() {
    let config = "{key: k, size: 10s, time: t, time_unit: s, allowed_lateness: 2s, idle_timeout: 30s, max_keys: 2, aggregates: {first: first(t)}}";
    let window = |k: u32, start: u32, first: &str| {
        format!(
            r#"{{"k":{k},"window_start":{},"window_end":{},"first":{first}}}"#,
            start * 1000,
            start * 1000 + 10_000
        )
    };
    bench("time-window", config, &[]).check(&[
        (r#"{"k":1,"t":5}"#, ""),
        (r#"{"k":2,"t":900}"#, ""),
        (r#"{"k":3,"t":5}"#, "!there are already 2 keys; raise `max_keys`"),
        (r#"{"k":1,"t":11.9}"#, ""),
        (r#"high {"k":1,"t":0}"#, ""),
        ("wait 20", ""),
        (r#"{"k":1,"t":12}"#, &format!("high {}", window(1, 0, "0"))),
        (r#"{"k":1,"t":9}"#, "!it is late: its windows have closed"),
        ("wait 10", &window(2, 900, "900")),
        ("wait 19", ""),
        ("wait 1", &window(1, 10, "11.9")),
        (r#"{"k":1,"t":13}"#, "!it is late: its windows have closed"),
        ("wait 60", ""),
        (r#"{"k":3,"t":"1970-01-01T01:00:05+01:00"}"#, ""),
        ("wait 30", &window(3, 0, r#""1970-01-01T01:00:05+01:00""#)),
    ]);
}

#[test]
fn a_time_in_another_unit_is_not_taken_for_milliseconds() {
    bench("time-window", "{size: 1s, aggregates: {n: count}}", &[]).check(&[
        (r#"{"timestamp":1700000000}"#, "!`timestamp` looks like seconds, not milliseconds; set `time_unit`"),
        (
            r#"{"timestamp":46082.6}"#,
            "!`timestamp` looks like a spreadsheet's count of days; export it as a date, or set `time_unit`",
        ),
        (r#"{"timestamp":1700000000000000}"#, "!`timestamp` is too far from now; is `time_unit` right?"),
        (
            r#"{"timestamp":"soon"}"#,
            "!`timestamp` is not a number or a time like 2026-03-01T14:30:00Z; set `time_format`",
        ),
    ]);
}

#[test]
fn a_missing_field_is_a_gap() {
    let mut window = bench("count-window", "{size: 3, aggregates: {t: mean(t), p: mean(p)}}", &[]);
    assert_eq!(
        window.run(&[r#"{"t":19}"#, r#"{"p":1000}"#, r#"{"t":23,"p":1010}"#]),
        [r#"{"p":1005.0,"t":21.0}"#]
    );
}

/// Each step is a reading's time in seconds after 2023-11-14T22:14:00Z, or `wait SECONDS`. It gives the start of
/// each window on the same scale with its count, or the start of the reason for a rejection.
fn minutes(steps: &str) -> String {
    const START: i64 = 1_700_000_040;
    let step = |step: &str| {
        step.parse::<i64>()
            .map_or(step.to_owned(), |time| format!(r#"{{"timestamp":{}}}"#, 1000 * (START + time)))
    };
    let mut window = bench("time-window", "{size: 1min, aggregates: {n: count}}", &[]);
    let shown =
        window.run(&steps.split(", ").map(step).collect::<Vec<_>>()).into_iter().map(
            |made| match json::parse(&made) {
                Ok(window) => format!(
                    "{}:{}",
                    window.number("window_start").unwrap() as i64 / 1000 - START,
                    window.number("n").unwrap()
                ),
                Err(_) => made.chars().take(15).collect(),
            },
        );
    shown.collect::<Vec<_>>().join(" ")
}

#[test]
fn one_odd_time_is_set_aside_and_a_clock_that_has_jumped_is_followed() {
    // A reading from the year 2099 comes in the middle, and then as the first one.
    assert_eq!(minutes("0, 10, 2380000020, 20, 60, 70, wait 60"), "!its time, 2099 0:3 60:2");
    assert_eq!(minutes("2380000020, 0, 10, 60, wait 60"), "!its time, 2099 0:2 60:1");
    assert_eq!(minutes("0, 10, 86400, 20, 60, wait 60"), "!its time, 2023 0:3 60:1");
    assert_eq!(
        minutes("0, 10, 2380000020, 2380000030, 2380000040, 2380000080, wait 60"),
        "0:2 2380000020:3 2380000080:1"
    );
    assert_eq!(minutes("0, 10, -3600, -3590, -3580, -3540, wait 60"), "-3600:3 -3540:1 0:2");
    assert_eq!(minutes("0, 60, -3600, 70, wait 60"), "0:1 !it is late: it 60:2");
}

#[test]
fn a_replay_of_old_readings_with_long_gaps_loses_none() {
    assert_eq!(
        minutes("0, 86400, 172800, 864000, 31536000, wait 2, wait 60"),
        "0:1 86400:1 172800:1 864000:1 31536000:1"
    );
}

#[test]
fn every_spelling_that_can_mean_only_one_day_is_read() {
    let run = |time| {
        bench("time-window", "{size: 1min, aggregates: {n: count}}", &[])
            .run(&[&format!(r#"{{"timestamp":"{time}"}}"#), "wait 60"])
    };
    for time in ["2026/03/01 14:30:00", "01.03.2026 14:30:00.5", "1 Mar 2026 14:30", "March 1, 2026 14:30:00"]
    {
        assert_eq!(numbers(&run(time), "window_start"), [1_772_375_400_000.0], "{time}");
    }
    assert!(
        ["01/03/2026 14:30:00", "01.03.26 14:30"]
            .map(run)
            .iter()
            .all(|made| made[0].ends_with("set `time_format`"))
    );
}

#[test]
fn a_local_time_is_read_by_its_format_and_zone() {
    let config = "{size: 1h, time: at, time_format: '%d.%m.%Y %H:%M:%S', time_zone: Europe/Berlin, aggregates: {n: count}}";
    let run = |times: &[&str]| {
        let steps = times.iter().map(|at| format!(r#"{{"at":"{at}"}}"#)).chain(["wait 3600".into()]);
        let windows = bench("time-window", config, &[]).run(&steps.collect::<Vec<_>>());
        (numbers(&windows, "window_start"), numbers(&windows, "n"))
    };
    assert_eq!(run(&["01.03.2026 14:30:00"]), (vec![1_772_370_000_000.0], vec![1.0]));
    // Summer time ends, and the hour from two comes twice.
    let twice = [
        "25.10.2026 02:10:00",
        "25.10.2026 02:50:00",
        "25.10.2026 02:10:00",
        "25.10.2026 02:30:00",
        "25.10.2026 02:50:00",
    ];
    assert_eq!(run(&twice), (vec![1_792_886_400_000.0, 1_792_890_000_000.0], vec![2.0, 3.0]));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn count_windows_equal_sums_over_slices(size in 1..9usize, step in 1..9usize, values in prop::collection::vec(-99..99i32, 0..40)) {
        let slide = step.min(size);
        let rows: Vec<String> = values.iter().map(|v| format!(r#"{{"v":{v}}}"#)).collect();
        let got = bench("count-window", &format!("{{size: {size}, slide: {slide}, aggregates: {{s: sum(v)}}}}"), &[]).run(&rows);
        let expected: Vec<f64> = values.windows(size).step_by(slide).map(|slice| slice.iter().sum::<i32>().into()).collect();
        prop_assert_eq!(numbers(&got, "s"), expected);
    }

    #[test]
    fn time_windows_hold_what_came_while_they_were_open(
        size in 1..12i64, step in 1..12i64, lateness in 0..8i64, jumps in prop::collection::vec(-8..14i64, 0..40)
    ) {
        let slide = step.min(size);
        let times: Vec<i64> = jumps.iter().scan(-30, |time, jump| { *time += jump; Some(*time) }).collect();
        let (mut expected, mut late, mut watermark) = (BTreeMap::new(), 0, i64::MIN);
        for &time in &times {
            let open: Vec<i64> = (time - size + 1..=time).filter(|start| start % slide == 0 && start + size > watermark).collect();
            late += usize::from(open.is_empty());
            open.into_iter().for_each(|start| *expected.entry(start).or_insert(0.0) += 1.0);
            watermark = watermark.max(time - lateness);
        }
        let steps: Vec<String> = times.iter().map(|t| format!(r#"{{"timestamp":{t}}}"#)).chain(["wait 9".into()]).collect();
        let config = format!("{{size: {size}ms, slide: {slide}ms, allowed_lateness: {lateness}ms, aggregates: {{n: count}}}}");
        let (rejected, got): (Vec<_>, Vec<_>) = bench("time-window", &config, &[]).run(&steps).into_iter().partition(|made| made.starts_with('!'));
        let got: Vec<(i64, f64)> = numbers(&got, "window_start").into_iter().map(|start| start as i64).zip(numbers(&got, "n")).collect();
        prop_assert_eq!((got, rejected.len()), (expected.into_iter().collect(), late));
    }
}

#[test]
fn a_window_has_one_id_whether_a_timer_or_an_event_closes_it() {
    let id = |closed_by_timer: bool| {
        let Bench { spec, context, .. } =
            bench("time-window", "{size: 1s, time: t, idle_timeout: 1s, aggregates: {n: count}}", &[]);
        let (Ok(BuiltOperator::Operator(mut window)), mut out) =
            (BuiltOperator::new(&spec, &[], &context, 0), Out::default())
        else {
            panic!()
        };
        for (offset, text) in [r#"{"t":5}"#, r#"{"t":1005}"#].into_iter().enumerate() {
            out.caused_by(Cause { origin: 7, offset: offset as u64, born: 0, branch: 0, priority: MEDIUM });
            match closed_by_timer && offset == 1 {
                true => assert!((out.cause.origin = 8, window.on_timer(2 * SECOND, &mut out)).1),
                false => window
                    .process(&Input { record: &json::parse(text).unwrap(), sender: "", time: 0 }, &mut out)
                    .unwrap(),
            }
        }
        (out.items[0].cause.id(), out.items[0].index)
    };
    assert_eq!(id(true), id(false));
}
