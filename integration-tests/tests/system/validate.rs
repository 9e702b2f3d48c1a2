//! `weir validate` and `weir schema`.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Workspace, repository, skip, weir};

/// Each with its kind.
fn examples() -> Vec<(String, &'static str)> {
    let riotbench = ["city", "taxi"]
        .into_iter()
        .flat_map(|data| ["etl", "pred", "stats"].map(|graph| format!("riotbench/{data}-{graph}")));
    let pipelines =
        riotbench.chain(["alarms", "counts", "python/peak"].map(String::from)).map(|name| (name, "pipeline"));
    let others = [("fleet", "fleet"), ("scenario", "scenario"), ("gateway-day", "scenario")]
        .map(|(name, kind)| (name.to_owned(), kind));
    pipelines
        .chain(others)
        .map(|(name, kind)| (format!("{}/examples/{name}.yaml", repository().display()), kind))
        .collect()
}

#[test]
fn every_example_is_valid() {
    for (file, kind) in examples() {
        assert_eq!(weir(&["validate", &file]).ok()["files"][0]["kind"], kind);
    }
}

#[test]
fn all_faults_of_all_files_come_at_once_each_with_its_fix() {
    let files = Workspace::new();
    files.write("model.json", r#"{"coefficients": {"a": "much"}}"#);
    let pipeline = "name: p
slo: {p95: 75}
operators:
  - {name: in, kind: mqtt-source, pinn: a, config: {broker: 'mqtt://b', topic: 'a/#/b', qos: 2}}
  - {name: w, kind: time-window, config: {size: 10, aggregates: {m: meen(t)}}}
  - {name: r, kind: route, config: {routes: {hot: t > 1, cold: t < 0}}}
  - {name: s, kind: linear-regression, config: {model: model.json}}
  - {name: f, kind: filter, config: {expression: t >}}
  - {name: out, kind: file-sink, config: {path: out, format: csv}}
streams:
  - {from: in, to: w}
  - {from: w, to: r}
  - {from: r, to: s, output: [hot, could]}
  - {from: s, to: f}
  - {from: f, to: out}
dead_letters: outt
";
    let fleet = "sites: [{name: no, kind: edge, lan: {latency: 75, bandwidth: 100 Mbit/s}}]\nnodes: [{name: a, site: no, cores: 500m, memory: 1Gi}]";
    let answer = weir(&["validate", &files.write("p.yaml", pipeline), &files.write("f.yaml", fleet)]);
    let expected = [
        (2, "needs a unit"),
        (4, "did you mean `pin`"),
        (4, "not a topic filter"),
        (4, "from 0 to 1"),
        (5, "needs a unit"),
        (5, "did you mean `mean`"),
        (6, "`cold` goes nowhere"),
        (7, "model.json:1:19: `much` is not a number"),
        (8, "cannot be read at column"),
        (9, "`columns` is missing"),
        (13, "did you mean `cold`"),
        (16, "did you mean `out`"),
        (1, "write it like 75ms"),
    ];
    let problems = answer.json["problems"].as_array().unwrap();
    assert!(answer.code == 2 && problems.len() == expected.len(), "{}", answer.stderr);
    for (problem, (line, words)) in problems.iter().zip(expected) {
        assert!(problem["line"] == line && problem.to_string().contains(words), "{problem}");
    }
    weir(&[
        "validate",
        &files.write("f.yaml", &format!("\u{feff}{}", fleet.replace("75", "40 µs").replace('\n', "\r\n"))),
    ])
    .ok();
}

#[test]
fn the_schema_knows_every_key_that_the_reader_does() {
    let (files, schema) = (Workspace::new(), weir(&["schema"]).ok());
    let kinds = schema["properties"]["operators"]["items"]["allOf"].as_array().unwrap();
    assert!(kinds.len() > 20);
    for case in kinds {
        let validate = |keys: &[&str]| {
            let config: Value = keys.iter().map(|key| (*key, 1)).collect();
            let operator =
                json!({"name": "a", "kind": case["if"]["properties"]["kind"]["const"], "config": config});
            weir(&[
                "validate",
                &files.write("p.json", &json!({"name": "p", "operators": [operator]}).to_string()),
            ])
            .stderr
        };
        let mut keys: Vec<&str> = case["then"]["properties"]["config"]["properties"]
            .as_object()
            .unwrap()
            .keys()
            .map(String::as_str)
            .collect();
        keys.sort_unstable();
        // The answer to an unknown key lists the known ones, unless they are many.
        match validate(&["qqqqqqqqqqqqqqqqqqqq"]) {
            answer if keys.len() <= 16 => {
                assert!(answer.contains(&format!("use one of: {}\n", keys.join(", "))), "{keys:?}: {answer}")
            }
            _ => assert!(keys.iter().all(|key| !validate(&[key]).contains("unknown key")), "{keys:?}"),
        }
    }
}

#[test]
fn a_standard_validator_takes_the_examples_and_refuses_mistakes() {
    let python = std::env::var("WEIR_TEST_PYTHON").unwrap_or_default();
    let validator =
        |arguments: &[&str]| Command::new(&python).args(["-m", "check_jsonschema"]).args(arguments).output();
    if !validator(&["--version"]).is_ok_and(|output| output.status.success()) {
        return skip("it needs WEIR_TEST_PYTHON to name a python3 that has check-jsonschema installed");
    }
    let files = Workspace::new();
    let schema = |kind: &str| files.write(kind, &Value::to_string(&weir(&["schema", kind]).ok()));
    for (file, kind) in examples() {
        let output = validator(&["--schemafile", &schema(kind), &file]).unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    let good = std::fs::read_to_string(repository().join("examples/alarms.yaml")).unwrap();
    for (from, to) in [
        ("size: 10s", "size: 10"),
        ("topic_field", "topicfield"),
        ("kind: map", "kind: mop"),
        (", topic: plant/+/temperature", ""),
    ] {
        let bad = files.write("bad.yaml", &good.replace(from, to));
        assert_eq!(
            validator(&["--schemafile", &schema("pipeline"), &bad]).unwrap().status.code(),
            Some(1),
            "{to}"
        );
    }
}
