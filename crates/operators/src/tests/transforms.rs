//! Tests of the simple transforms.
use super::*;

#[test]
fn a_filter_keeps_what_is_true_and_rejects_what_it_cannot_judge() {
    bench("filter", "{expression: 't * 1.8 > 18 && tags.size() > 0'}", &[]).check(&[
        (r#"{"t":11,"tags":[1]}"#, r#"{"t":11,"tags":[1]}"#),
        (r#"{"t":9.5,"tags":[1]}"#, ""),
        (r#"{"tags":[1]}"#, "!there is no field or function `t`"),
    ]);
    bench("filter", "{expression: t}", &[])
        .check(&[(r#"{"t":1}"#, "!the expression gave int, not true or false")]);
}

#[test]
fn a_map_sets_fields_from_the_input_and_keeps_or_drops_others() {
    let set = r#"{a: b, b: a, c: "{'z': [a, null], 'y': 1u}", half: 0.5}"#;
    bench("map", &format!("{{set: {set}, drop: x}}"), &[]).check(&[(
        r#"{"b":"é","x":0,"a":1,"k":true}"#,
        r#"{"b":1,"a":"é","k":true,"c":{"y":1,"z":[1,null]},"half":0.5}"#,
    )]);
    bench("map", "{set: {b: a}, drop: a}", &[])
        .check(&[(r#"{"a":89014103211118510720}"#, r#"{"b":"89014103211118510720"}"#)]);
    bench("map", "{set: {r: 'math.sqrt(a)'}, keep: k}", &[]).check(&[
        (r#"{"a":4,"k":1}"#, r#"{"k":1,"r":2.0}"#),
        (r#"{"a":-4,"k":1}"#, "!cannot set `r`: the expression gave NaN"),
    ]);
}

#[test]
fn every_route_that_matches_gets_a_copy_and_the_main_output_the_rest() {
    bench("route", "{routes: {warm: 't > 20', hot: 't > 80'}}", &[]).check(&[
        (r#"{"t":90}"#, r#"hot {"t":90} | warm {"t":90}"#),
        (r#"{"t":30}"#, r#"warm {"t":30}"#),
        (r#"{"t":0}"#, r#"{"t":0}"#),
        ("{}", "!route `hot`: there is no field or function `t`"),
    ]);
}

#[test]
fn a_range_includes_its_ends_and_drops_clears_or_rejects() {
    let range = |more: &str| {
        bench("range-filter", &format!("{{ranges: {{v: {{min: 1, max: 2}}, w: {{min: 0}}}}, {more}}}"), &[])
    };
    let [low, first, last] = [0.9, 1.0, 2.0].map(|v| format!(r#"{{"v":{v},"w":5}}"#));
    range("").check(&[(&low, ""), (&first, &first), (&last, &last), (r#"{"v":2.1,"w":5}"#, "")]);
    range("otherwise: clear")
        .check(&[(&low, r#"{"v":null,"w":5}"#), (r#"{"v":null,"w":-1}"#, r#"{"v":null,"w":null}"#)]);
    range("otherwise: reject").check(&[(&low, "!`v` is out of range")]);
    range("otherwise: clear, parts: true").check(&[
        (r#"{"field":"v","value":3}"#, r#"{"field":"v","value":null}"#),
        (r#"{"field":"w","value":3}"#, r#"{"field":"w","value":3}"#),
        (r#"{"field":"other","value":"x"}"#, r#"{"field":"other","value":"x"}"#),
    ]);
}

#[test]
fn running_count_counts_each_key_and_bounds_them() {
    bench("running-count", "{key: k, into: n, max_keys: 2}", &[]).check(&[
        (r#"{"k":"a"}"#, r#"{"k":"a","n":1}"#),
        (r#"{"k":7}"#, r#"{"k":7,"n":1}"#),
        (r#"{"n":0,"k":"a"}"#, r#"{"n":2,"k":"a"}"#),
        (r#"{"k":"c"}"#, "!there are already 2 keys; raise `max_keys`"),
        (r#"{"x":1}"#, "!the record has no field `k`"),
        (r#"{"k":7.0}"#, r#"{"k":7.0,"n":2}"#),
    ]);
}

#[test]
fn an_integer_beyond_64_bits_keeps_every_digit_at_any_depth() {
    let record = r#"{"sim":{"iccid":89014103211118510720,"all":[89014103211118510721]}}"#;
    bench("map", "{set: {id: sim.iccid, other: 'sim.all[0]'}, drop: sim}", &[])
        .check(&[(record, r#"{"id":"89014103211118510720","other":"89014103211118510721"}"#)]);
    let parts = bench("split", "{list: ids}", &[]).run(&[r#"{"ids":[89014103211118510720]}"#]);
    assert!(parts[0].contains("89014103211118510720"), "{parts:?}");
}

#[test]
fn the_obvious_expressions_give_the_obvious_answers() {
    bench("map", "{set: {f: 't * (9 / 5) + 32', half: 'int(t) / int(2)'}, drop: t}", &[])
        .check(&[(r#"{"t":25}"#, r#"{"f":77.0,"half":12}"#)]);
    assert!(bench("filter", "{expression: \"type == 'alarm'\"}", &[]).run(&["{}"])[0].starts_with('!'));
    bench(
        "map",
        "{set: {a: '-int(n) / 2', b: 'math.abs(int(n)) / 2', c: '(n > 0 ? int(n) : int(0)) / 2'}, drop: n}",
        &[],
    )
    .check(&[(r#"{"n":7}"#, r#"{"a":-3,"b":3,"c":3}"#)]);
    let remainders = bench("map", "{set: {r: 'n % 0'}}", &[]).run(&[r#"{"n":7}"#, r#"{"n":7.0}"#]);
    assert!(
        remainders.iter().all(|made| made.starts_with("!cannot set `r`: Remainder by zero")),
        "{remainders:?}"
    );
}

#[test]
fn macros_nest_and_chain_within_a_budget() {
    let samples = |count: usize| format!(r#"{{"samples":{:?}}}"#, vec![1000; count]);
    let count = |expression: &str, items| {
        bench("map", &format!("{{set: {{n: 'size({expression})'}}, drop: samples}}"), &[])
            .run(&[samples(items)])
            .remove(0)
    };
    assert_eq!(count("samples.map(x, x * 0.001).filter(x, x == 1)", 20_000), r#"{"n":20000}"#);
    for square in ["samples.filter(x, samples.all(y, y == x))", "samples.filter(x, !(x + 1 in samples))"] {
        assert_eq!(count(square, 30), r#"{"n":30}"#);
        assert!(count(square, 20_000).starts_with('!'), "{square}");
    }
}

#[test]
fn a_tables_key_column_is_found_in_any_letter_case() {
    bench("annotate", "{key: sensor, table: t.csv}", &[("t.csv", "SENSOR,place\n1.10,dock\n")])
        .check(&[(r#"{"sensor":"1.10"}"#, r#"{"sensor":"1.10","place":"dock"}"#)]);
}
