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
        (r#"{"timestamp":1700000000000000}"#, "!`timestamp` is too far from now; is `time_unit` right?"),
        (r#"{"timestamp":"soon"}"#, "!`timestamp` is not a number or a time like 2026-03-01T14:30:00Z"),
    ]);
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
        let Bench { blueprint, around, .. } =
            bench("time-window", "{size: 1s, time: t, idle_timeout: 1s, aggregates: {n: count}}", &[]);
        let (Ok(Logic::Operator(mut window)), mut out) =
            (Logic::new(&blueprint, &[], &around, 0), Out::default())
        else {
            panic!()
        };
        for (offset, text) in [r#"{"t":5}"#, r#"{"t":1005}"#].into_iter().enumerate() {
            out.caused_by(Cause { origin: 7, offset: offset as u64, born: 0, branch: 0, priority: MEDIUM });
            match closed_by_timer && offset == 1 {
                true => (out.cause.origin = 8, window.on_timer(2 * SECOND, &mut out)).1,
                false => window
                    .process(&Input { record: &json::parse(text).unwrap(), sender: "", time: 0 }, &mut out)
                    .unwrap(),
            }
        }
        (out.items[0].cause.id(), out.items[0].index)
    };
    assert_eq!(id(true), id(false));
}
