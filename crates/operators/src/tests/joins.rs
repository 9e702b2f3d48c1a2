//! Tests of `split` and `join`.
use super::*;

#[test]
fn a_join_undoes_a_split_whatever_the_order_of_the_parts() {
    let whole = [r#"{"id":"a","x":1,"y":2.5}"#, r#"{"id":"b","x":"n/a","y":null}"#];
    let mut parts = bench("split", "{fields: [x, y]}", &[]).run(&[whole[0], r#"{"id":"b","x":"n/a"}"#]);
    assert!(
        parts[1].starts_with(r#"{"field":"y","value":2.5,"_split":"#)
            && parts[1].ends_with(r#""_parts":2,"id":"a"}"#)
    );
    parts.swap(1, 2);
    assert_eq!(bench("join", "{}", &[]).run(&parts), whole);

    let listed = r#"{"id":"a","l":[1,{"b":[]},"c"]}"#;
    let mut parts = bench("split", "{list: l}", &[]).run(&[listed, r#"{"l":[]}"#]);
    parts.reverse();
    assert_eq!(bench("join", "{}", &[]).run(&parts), [listed]);
}

#[test]
fn a_split_loses_no_field_and_a_missing_part_holds_nothing_up_for_ever() {
    let mut split = bench("split", "{fields: [x, y]}", &[]);
    split.check(&[
        (r#"{"x":1,"value":2}"#, "!its field `value` would be overwritten; rename it first"),
        (r#"{"z":1}"#, "!the record has none of the `fields`"),
    ]);
    let part = split.run(&[r#"{"id":1,"x":1,"y":2}"#]).remove(0);
    bench("join", "{within: 2s}", &[]).check(&[
        (&part, ""),
        ("wait 1.9", ""),
        ("wait 0.2", "!its other parts did not come in time"),
    ]);
    bench("join", "{incomplete: emit}", &[])
        .check(&[(&format!("high {part}"), ""), ("wait 10", r#"high {"id":1,"x":1}"#)]);
}

#[test]
fn a_join_pairs_records_of_a_key_in_order_and_bounds_those_that_wait() {
    bench("join", "{key: k, within: 10s, max_keys: 3}", &[]).check(&[
        (r#"right {"k":1,"r":1,"both":"r"}"#, ""),
        ("wait 6", ""),
        (r#"right {"k":1,"r":2}"#, ""),
        (r#"high {"k":2,"l":0}"#, ""),
        (r#"{"k":3}"#, "!3 records are already waiting; raise `max_keys`"),
        (r#"{"k":1,"l":1,"both":"l"}"#, r#"{"k":1,"l":1,"both":"l","r":1}"#),
        ("wait 6", ""),
        (r#"right {"k":2.0,"r":3}"#, r#"high {"k":2,"l":0,"r":3}"#),
        (r#"right {"k":1,"r":4}"#, ""),
        ("wait 5", "!nothing with its key came from `left` in time"),
        (r#"{"k":1}"#, r#"{"k":1,"r":4}"#),
        ("wait 60", ""),
    ]);
}

#[test]
fn the_latest_of_one_stream_is_added_to_all_of_another() {
    bench("join", "{key: k, latest: right}", &[]).check(&[
        (r#"{"k":1}"#, r#"{"k":1}"#),
        (r#"right {"k":1,"limit":5}"#, ""),
        (r#"right {"k":1,"limit":6}"#, ""),
        ("wait 600", ""),
        (r#"{"k":1,"v":1}"#, r#"{"k":1,"v":1,"limit":6}"#),
        (r#"low {"k":1,"v":2}"#, r#"low {"k":1,"v":2,"limit":6}"#),
    ]);
}
