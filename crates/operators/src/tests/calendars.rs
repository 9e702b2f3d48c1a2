//! Tests of windows of the calendar, of sessions, and of the aggregates that need more than sums.

use super::*;

const HOUR: i64 = 3_600_000;

fn millis(text: &str) -> i64 {
    text.parse::<jiff::Timestamp>().unwrap().as_millisecond()
}

/// Feeds a reading every half hour, and returns each window's start and its length in hours.
fn windows(settings: &str, from: &str, days: i64) -> Vec<(String, f64)> {
    clock::simulate(Some(0));
    let rows = (0..48 * days).map(|step| format!(r#"{{"timestamp":{}}}"#, millis(from) + step * HOUR / 2));
    let made = bench("time-window", &format!("{{{settings}, aggregates: {{n: count}}}}"), &[])
        .run(&rows.collect::<Vec<_>>());
    let [starts, ends, counts] = ["window_start", "window_end", "n"].map(|field| numbers(&made, field));
    let window = |index: usize| {
        let hours = (ends[index] - starts[index]) / HOUR as f64;
        assert_eq!(2.0 * hours, counts[index]);
        (
            format!("{:.16}", jiff::Timestamp::from_millisecond(starts[index] as i64).unwrap().to_string()),
            hours,
        )
    };
    (1..made.len()).map(window).collect()
}

#[test]
fn days_weeks_months_and_shifts_follow_the_clocks_of_their_zone() {
    let check = |settings: &str, from, days, expected: &[(&str, f64)]| {
        let found = windows(settings, from, days);
        assert_eq!(
            found.iter().map(|(start, hours)| (start.as_str(), *hours)).collect::<Vec<_>>(),
            expected,
            "{settings}"
        );
    };
    for size in ["day", "1d"] {
        let berlin = format!("size: {size}, time_zone: Europe/Berlin");
        check(&berlin, "2026-10-24T12:00Z", 3, &[("2026-10-24T22:00", 25.0), ("2026-10-25T23:00", 24.0)]);
        check(&berlin, "2026-03-28T12:00Z", 2, &[("2026-03-28T23:00", 23.0)]);
    }
    check("size: 1d", "2026-10-24T12:00Z", 2, &[("2026-10-25T00:00", 24.0)]);
    // In Santiago the clocks skip midnight itself, and on Lord Howe they move by half an hour.
    check("size: day, time_zone: America/Santiago", "2026-09-05T12:00Z", 2, &[("2026-09-06T04:00", 23.0)]);
    check("size: day, time_zone: Australia/Lord_Howe", "2026-04-04T00:00Z", 2, &[("2026-04-04T13:00", 24.5)]);
    check("size: week, time_zone: America/New_York", "2026-10-23T00:00Z", 12, &[("2026-10-26T04:00", 169.0)]);
    check("size: week, week_starts: sunday", "2026-10-23T00:00Z", 10, &[("2026-10-25T00:00", 168.0)]);
    check(
        "size: month, time_zone: Asia/Kolkata",
        "2028-01-31T00:00Z",
        31,
        &[("2028-01-31T18:30", 29.0 * 24.0)],
    );
    let shifts = "size: day, starts_at: ['22:00', '6:00', '14:00'], time_zone: Europe/Berlin";
    check(shifts, "2026-10-24T15:00Z", 1, &[("2026-10-24T20:00", 9.0), ("2026-10-25T05:00", 8.0)]);
}

#[test]
fn a_day_that_was_stored_by_utc_is_emitted_whole_under_a_calendar() {
    let [utc, local] = ["slide: 1d, ", ""].map(|slide| {
        bench(
            "time-window",
            &format!("{{size: 1d, {slide}time_zone: Europe/Berlin, aggregates: {{n: count}}}}"),
            &[],
        )
    });
    let (mut window, row) =
        (utc, |time: &str| format!(r#"{{"timestamp":{}}}"#, millis(&format!("2026-01-{time}Z"))));
    window.run(&["05T12:00", "05T23:20", "05T23:30"].map(row));
    window.spec = local.spec;
    assert_eq!(numbers(&window.run(&[row("05T23:40"), row("06T00:10"), "end".into()]), "n"), [3.0, 2.0]);
}

fn rows(readings: &[(i64, f64)]) -> Vec<String> {
    readings.iter().map(|(t, v)| format!(r#"{{"t":{t},"v":{v}}}"#)).chain(["end".to_owned()]).collect()
}

#[test]
fn percentiles_interpolate_and_a_time_weighted_mean_carries_the_last_value_in() {
    let aggregates = "aggregates: {a: median(v), b: p90(v), c: time_mean(v)}";
    let window = |more: &str| {
        bench("time-window", &format!("{{time: t, time_unit: s, size: 10s, {more}{aggregates}}}"), &[])
    };
    let readings = rows(&[(2, 10.0), (8, 40.0), (4, 20.0), (15, 0.0), (45, 6.0)]);
    assert_eq!(picked(window("").run(&readings), &["a", "b", "c"]), "20 36 22.5 | 0 0 20 | 6 6 6");
    let sliding = window("slide: 5s, ").run(&rows(&[(2, 10.0), (4, 20.0), (8, 40.0), (15, 0.0)]));
    assert_eq!(picked(sliding[1..3].into(), &["window_start", "a", "c"]), "0 20 22.5 | 5000 40 34");
    let long: Vec<String> = (0..1000)
        .map(|ms| format!(r#"{{"t":{},"v":{}}}"#, f64::from(ms ^ 1) / 100.0, (ms ^ 1) / 500))
        .chain(["end".into()])
        .collect();
    assert_eq!(picked(window("").run(&long), &["c"]), "0.5");
}

#[test]
fn a_window_is_partial_where_readings_begin_stop_or_pause_within_it() {
    let marks = |more: &str, times: Vec<i64>| {
        let config = format!("{{time: t, time_unit: s, size: 100s, {more}aggregates: {{p: partial}}}}");
        picked(
            bench("time-window", &config, &[])
                .run(&rows(&times.into_iter().map(|t| (t, 0.0)).collect::<Vec<_>>())),
            &["p"],
        )
    };
    let every = |step, range: std::ops::Range<i64>| range.step_by(step).collect::<Vec<_>>();
    assert_eq!(marks("", every(5, 0..200)), "false | false");
    assert_eq!(marks("", every(5, 5..250)), "true | false | true");
    let paused = || [every(5, 3..140), every(5, 158..300)].concat();
    assert_eq!(marks("", paused()), "false | true | false");
    assert_eq!(marks("max_gap: 20s, ", paused()), "false | false | false");
    let mut counted = bench("count-window", "{size: 2, aggregates: {n: count, p: partial}}", &[]);
    assert_eq!(picked(counted.run(&rows(&[(0, 0.0); 3])), &["n", "p"]), "2 false | 1 true");
}

#[test]
fn a_dead_letter_opens_no_window_that_a_forgotten_key_may_have_emitted() {
    for (kind, length) in [("time-window", "size"), ("session-window", "gap")] {
        let mut window =
            bench(kind, &format!("{{time: t, time_unit: s, {length}: 5s, aggregates: {{n: count}}}}"), &[]);
        let steps = [
            r#"old {"t":1}"#,
            r#"{"t":3}"#,
            "wait 6",
            "wait 100",
            "wait 100",
            r#"old {"t":2}"#,
            r#"old {"t":50}"#,
            "end",
        ];
        let made = picked(window.run(&steps), &["n"]);
        assert!(made.starts_with("2 | !it is late") && made.ends_with("| 1"), "{made}");
    }
}

#[test]
fn sessions_end_by_a_gap_by_silence_or_with_the_input_and_a_straggler_can_join_two() {
    let config = "{time: t, time_unit: s, gap: 5s, allowed_lateness: 4s, aggregates: {n: count, v: sum(v)}}";
    let mut sessions = bench("session-window", config, &[]);
    let mut run = |steps: &[String]| picked(sessions.run(steps), &["window_start", "window_end", "n", "v"]);
    assert_eq!(
        run(&rows(&[(0, 1.0), (5, 1.0), (13, 1.0), (9, 1.0), (30, 1.0), (12, 1.0)])[..6]),
        "0 13000 4 4 | !it is late: its session has ended"
    );
    assert_eq!(run(&["wait 9".into()]), "");
    assert_eq!(run(&["wait 1".into(), "wait 100".into()]), "30000 30000 1 1");
    assert_eq!(run(&rows(&[(200, 2.0), (199, 3.0)])), "199000 200000 2 5");
}
