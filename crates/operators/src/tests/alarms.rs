//! Tests of the operators that raise alarms.

use super::*;

const SHOWN: [&str; 3] = ["alarm_state", "alarm_since", "alarm_time"];
const ALARM: &str = "{key: k, time: t, time_unit: ms, when: 'v > 8', for: 5s, clear: 'v < 7', name: warm}";

fn at(seconds: i64, value: &str) -> String {
    format!(r#"{{"k":1,"t":{},"v":{value}}}"#, 1000 * seconds)
}

#[test]
fn an_alarm_needs_its_condition_to_hold_and_clears_only_beyond_the_hysteresis() {
    let mut alarm = bench("alarm", ALARM, &[]);
    let mut run = |steps: &[String]| picked(alarm.run(steps), &SHOWN);
    assert_eq!(run(&[at(0, "9"), at(4, "9"), at(5, "8"), at(6, "9"), at(8, "null"), at(10, "9")]), "");
    assert_eq!(
        run(&[at(3, "1"), at(12, "9")]),
        "!it is late: its key has had a newer reading | raised 6000 11000",
        "a late reading and a gap interrupt nothing"
    );
    assert_eq!(run(&[at(13, "7.5"), at(14, "9"), at(30, "9"), "wait 60".into()]), "");
    assert_eq!(run(&[at(31, "6"), at(32, "6")]), "cleared 6000 31000");
    assert_eq!(run(&[r#"{"k":1,"t":40000}"#.into()]), "!there is no field or function `v`");
}

#[test]
fn a_reading_holds_until_the_next_and_a_dead_letter_raises_no_stale_alarm() {
    let mut alarm = bench("alarm", &ALARM.replace("name:", "clear_for: 2s, name:"), &[]);
    alarm.check(&[
        (&format!("old {}", at(0, "9")), ""),
        (&format!("old {}", at(9, "9")), ""),
        ("wait 60", ""),
        (&format!("high {}", at(10, "9")), ""),
        ("wait 5", ""),
        ("wait 1", r#"high {"k":1,"t":10000,"v":9,"alarm":"warm","alarm_state":"raised","alarm_since":10000,"alarm_time":15000}"#),
    ]);
    assert_eq!(
        picked(alarm.run(&[at(20, "1"), at(21, "7.5"), at(22, "1"), "wait 3".into()]), &SHOWN),
        "cleared 10000 24000"
    );
}

#[test]
fn one_wrong_time_or_a_clock_that_is_set_back_does_not_silence_an_alarm() {
    let mut alarm = bench("alarm", ALARM, &[]);
    clock::simulate(Some(0));
    assert_eq!(
        picked(alarm.run(&[at(100, "1"), at(999_999, "1"), at(101, "9"), at(106, "9")]), &SHOWN),
        "raised 101000 106000"
    );
    assert!(alarm.run(&[at(1, "1"), at(2, "1")]).iter().all(|made| made.starts_with("!it is late")));
    clock::simulate(Some(60_000));
    assert_eq!(picked(alarm.run(&[at(61, "1")]), &["alarm_state"]), "cleared");
}

#[test]
fn a_backlog_raises_what_a_timer_would_have_and_an_old_reading_that_was_just_rejected_nothing() {
    let raised = picked(bench("alarm", ALARM, &[]).run(&[at(0, "9"), at(30, "1")]), &SHOWN);
    assert_eq!(raised, "raised 0 5000 | cleared 0 30000");
    clock::simulate(Some(2));
    let mut at_once = bench("alarm", &ALARM.replace("for: 5s,", ""), &[]);
    assert_eq!(
        picked(at_once.run(&[-600, -1].map(|seconds| format!("old {}", at(seconds, "9")))), &SHOWN),
        "raised -1000 -1000"
    );
}

#[test]
fn a_nested_gap_is_a_gap() {
    let mut alarm = bench("alarm", "{key: d.id, when: \"d.v > 8 || record['a-b'] > 1\"}", &[]);
    let steps = [
        r#"{"d":{"id":1,"v":null},"a-b":0}"#,
        r#"{"d":{"id":1,"v":1},"a-b":null}"#,
        r#"{"d":{"id":1,"v":9},"a-b":0}"#,
    ];
    assert_eq!(picked(alarm.run(&steps), &["alarm_state"]), "raised");
}

#[test]
fn a_silent_key_is_raised_once_and_cleared_by_its_next_reading() {
    let mut silence = bench("silence", "{key: k, time: t, time_unit: ms, after: 10s}", &[]);
    let mut run = |steps: &[&str]| picked(silence.run(steps), &SHOWN);
    assert_eq!(run(&[&at(0, "1"), "wait 9", &at(9, "1"), "wait 9", r#"old {"k":2,"t":0}"#]), "");
    assert_eq!(run(&["wait 2", "wait 100", &format!("old {}", at(5, "1")), "end"]), "raised 9000 19000");
    assert_eq!(run(&[&at(120, "1"), &at(121, "1")]), "cleared 9000 120000");
}
