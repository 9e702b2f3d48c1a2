//! Tests of the operators that clean, enrich, estimate and score.
use super::*;

#[test]
fn a_bloom_filter_passes_all_members_and_few_others() {
    let members: String = (0..300).map(|id| format!("\"{id}\":north\r\n\r\n")).collect();
    let files = [("ids", &*format!("\u{feff}{members}"))];
    let mut filter = bench(
        "bloom-filter",
        "{field: id, members: ids, key_separator: ':', false_positive_rate: 0.05}",
        &files,
    );
    let ids = |ids: std::ops::Range<u32>| ids.map(|id| format!(r#"{{"id":{id}}}"#)).collect::<Vec<_>>();
    assert_eq!(filter.run(&ids(0..300)), ids(0..300));
    assert!((20..=90).contains(&filter.run(&ids(300..1300)).len()));
    bench("bloom-filter", "{field: id, members: ids, otherwise: clear, clear: v}", &[("ids", "a")])
        .check(&[(r#"{"id":"b","v":1}"#, r#"{"id":"b","v":null}"#)]);
}

#[test]
fn ids_that_look_like_numbers_match_as_text_and_as_numbers() {
    let table = [("t", "id,a\n1.1,x\n1.10,y\n7.0,z\n,v\n,w\n")];
    bench("annotate", "{key: id, table: t}", &table).check(&[
        (r#"{"id":1.1}"#, r#"{"id":1.1,"a":"x"}"#),
        (r#"{"id":"1.10"}"#, r#"{"id":"1.10","a":"y"}"#),
        (r#"{"id":7}"#, r#"{"id":7,"a":"z"}"#),
    ]);
    let ids = [r#"{"id":7}"#, r#"{"id":"1.10"}"#];
    assert_eq!(bench("bloom-filter", "{field: id, members: t, key_separator: ','}", &table).run(&ids), ids);
    assert!(
        bench("bloom-filter", "{field: id, members: t}", &table).refusal().contains("key_separator: \",\"")
    );
}

#[test]
fn a_table_annotates_the_same_however_it_was_saved() {
    for (name, more, text) in [
        ("t.csv", "", "id,place,height\n7,roof,2.5\n"),
        ("t.csv", "", "\u{feff}Sensors;;\r\n\r\nid;place;height\r\n7;roof;2,5\r\n;;\r\n7;roof;2,5\r\n"),
        ("t.txt", "key_separator: ':', columns: [id, place, height]", "7:roof,2.5"),
        ("t.json", "table_key: no", "[\n{\"no\": \"7\", \"place\": \"roof\", \"height\": 2.5}\n]"),
    ] {
        bench("annotate", &format!("{{key: id, table: {name}, {more}}}"), &[(name, text)]).check(&[
            (r#"{"id":7}"#, r#"{"id":7,"place":"roof","height":2.5}"#),
            (r#"{"id":8,"place":"own"}"#, r#"{"id":8,"place":"own","height":null}"#),
        ]);
    }
    for (text, words) in [
        ("id,a\n1,x\n1,y\n", "line 3: `1` has two different rows"),
        ("ids,a\n1,x\n", "no column `id`; did you mean `ids`"),
        ("id,a\n", "no rows"),
    ] {
        let refusal = bench("annotate", "{key: id, table: t}", &[("t", text)]).refusal();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_gap_takes_the_mean_of_its_keys_last_real_readings() {
    let mut interpolate =
        bench("interpolate", "{key: [k, j], fields: v, history: 2, forget_after: 1min}", &[]);
    interpolate.run(&[100, 2, 4].map(|v| format!(r#"{{"k":"a","j":"b","v":{v}}}"#)));
    interpolate.check(&[
        (r#"{"k":"a","j":"b","v":null}"#, r#"{"k":"a","j":"b","v":3.0}"#),
        (r#"{"k":"a","j":"b"}"#, r#"{"k":"a","j":"b","v":3.0}"#),
        (r#"{"k":"ab","j":""}"#, r#"{"k":"ab","j":"","v":null}"#),
        (r#"{"k":"a","j":"b","v":"?"}"#, "!the field `v` is not a number"),
        ("wait 60", ""),
        (r#"{"k":"a","j":"b"}"#, r#"{"k":"a","j":"b","v":null}"#),
    ]);
}

#[test]
fn without_process_noise_a_kalman_filter_is_a_running_mean() {
    let config = "{field: v, process_noise: 0, sensor_noise: 1, initial_error: 1, initial_estimate: 0}";
    let estimates =
        bench("kalman", config, &[]).run(&[r#"{"v":8}"#, r#"{"v":null}"#, r#"{"v":1}"#, r#"{"v":11}"#]);
    numbers(&estimates, "estimate")
        .iter()
        .zip([4.0, 4.0, 3.0, 5.0])
        .for_each(|(got, mean)| assert!((got - mean).abs() < 1e-12));
    // With both noises at 1, the gain settles at the golden ratio less one.
    let mut steps = vec![r#"{"v":0}"#; 40];
    steps.push(r#"{"v":1}"#);
    let estimates = bench("kalman", "{field: v, process_noise: 1, sensor_noise: 1}", &[]).run(&steps);
    assert!((numbers(&estimates, "estimate")[40] - 0.618_033_988_75).abs() < 1e-9);
}

#[test]
fn a_regression_extends_the_line_through_its_last_readings() {
    bench("sliding-regression", "{field: v, size: 3, horizon: 2, into: f}", &[]).check(&[
        (r#"{"v":9}"#, ""),
        (r#"{"v":0}"#, ""),
        (r#"{"v":3}"#, r#"{"v":3,"f":[-2.0,-5.0],"f_slope":-3.0}"#),
        (r#"{"v":6}"#, r#"{"v":6,"f":[9.0,12.0],"f_slope":3.0}"#),
    ]);
}

#[test]
fn a_distinct_count_is_close_at_every_size_and_ignores_repeats() {
    let ids: Vec<String> = (0..20_000).map(|id| format!(r#"{{"id":"s{id}"}}"#)).collect();
    let mut sketch = bench("distinct-count", "{field: id}", &[]);
    let estimates = numbers(&sketch.run(&ids), "distinct");
    assert_eq!(estimates[..3], [1.0, 2.0, 3.0]);
    // The tolerance is three standard errors for 4,096 registers.
    for (count, estimate) in (1..).zip(&estimates) {
        assert!(
            (estimate - f64::from(count)).abs() <= 0.049 * f64::from(count) + 1.0,
            "{estimate} for {count}"
        );
    }
    assert_eq!(numbers(&sketch.run(&ids[..99]), "distinct"), [estimates[19_999]; 99]);
}

#[test]
fn models_score_records_and_a_faulty_one_is_refused_with_its_line() {
    let tree = "tree: {field: a, threshold: 1, at_most: no, above: {field: b, threshold: 0, at_most: 0.5, above: true}}";
    bench("decision-tree", "{model: m}", &[("m", tree)]).check(&[
        (r#"{"a":1}"#, r#"{"a":1,"class":"no"}"#),
        (r#"{"a":2,"b":0}"#, r#"{"a":2,"b":0,"class":0.5}"#),
        (r#"{"a":2,"b":1}"#, r#"{"a":2,"b":1,"class":true}"#),
        (r#"{"a":2}"#, "!the record has no field `b`"),
    ]);
    bench(
        "linear-regression",
        "{model: m}",
        &[("m", r#"{"intercept": 1, "coefficients": {"a": 2, "b": -0.5}}"#)],
    )
    .check(&[(r#"{"a":3,"b":4}"#, r#"{"a":3,"b":4,"prediction":5.0}"#)]);
    let refusal = bench(
        "decision-tree",
        "{model: m}",
        &[("m", "tree:\n  field: a\n  treshold: 1\n  at_most: x\n  above: y")],
    )
    .refusal();
    assert!(
        refusal.contains("m:3:3: unknown key `treshold`") && refusal.contains("did you mean `threshold`"),
        "{refusal}"
    );
}
