//! The RIoTBench examples, as they are, against answers worked out here.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use crate::harness::{Cluster, machine, reference_data, repository};

type Row = Map<String, Value>;

const CITY_RANGES: [(&str, f64, f64); 5] = [
    ("temperature", 0.7, 35.1),
    ("humidity", 20.3, 69.1),
    ("light", 0.0, 5153.0),
    ("dust", 83.36, 3322.67),
    ("airquality_raw", 12.0, 49.0),
];

/// Of either dialect, with all numbers as floats.
fn entries(entries: &Value) -> Row {
    let field = |entry: &Value| {
        let number = entry["v"].as_f64().or_else(|| entry["v"].as_str()?.parse().ok());
        (
            entry["n"].as_str().unwrap().to_owned(),
            number.map_or_else(|| entry.get("sv").unwrap_or(&entry["vs"]).clone(), Value::from),
        )
    };
    entries.as_array().unwrap().iter().map(field).collect()
}

/// The first `rows` rows that a looping source reads.
fn input(cluster: &Cluster, name: &str, rows: usize) -> Vec<Row> {
    let text = cluster.read(&format!("{name}.senml.csv"));
    let row =
        |line: &str| entries(&serde_json::from_str::<Value>(line.split_once(',').unwrap().1).unwrap()["e"]);
    text.lines().cycle().take(rows).map(row).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

/// Waits for `count` of a pipeline's records that have `field`.
fn with_field(cluster: &Cluster, name: &str, field: &str, count: usize) -> Vec<Value> {
    crate::harness::eventually(&format!("{name} has given {count} with {field}"), || {
        let found = cluster
            .records(&format!("{name}.jsonl"), 1)
            .into_iter()
            .filter(|record| record.get(field).is_some());
        Some(found.take(count).collect::<Vec<_>>()).filter(|found| found.len() == count)
    })
}

fn check_etl(cluster: &Cluster, rows: usize) {
    let (metadata, mut histories) = (cluster.read("city-metadata.txt"), HashMap::<_, Vec<f64>>::new());
    let table: HashMap<&str, &str> = metadata.lines().map(|line| line.split_once(':').unwrap()).collect();
    let mut repaired = 0;
    for (mut expected, got) in
        input(cluster, "city", rows).into_iter().zip(cluster.records("city-etl.senml", rows))
    {
        let sensor = expected["source"].as_str().unwrap().to_owned();
        let known = table.get(sensor.as_str()).map(|row| row.split_once(',').unwrap());
        for (field, min, max) in CITY_RANGES {
            let (history, reading) =
                (histories.entry((sensor.clone(), field)).or_default(), number(&expected[field]));
            if known.is_some() && (min..=max).contains(&reading) {
                history.push(reading);
            } else {
                (expected[field], repaired) =
                    (mean(&history[history.len().saturating_sub(5)..]).into(), repaired + 1);
            }
        }
        expected.extend(known.into_iter().flat_map(|(location, kind)| {
            [("location".into(), location.into()), ("type".into(), kind.into())]
        }));
        assert_eq!(entries(&got), expected);
    }
    assert!(repaired > rows / 10);
    for (row, got) in input(cluster, "taxi", rows).iter().zip(cluster.records("taxi-etl.senml", rows)) {
        let (got, fare) =
            (entries(&got), row.get("fare_amount").filter(|fare| (6.0..=201.0).contains(&number(fare))));
        assert_eq!((got.get("fare_amount"), &got["hack_license"]), (fare, &row["hack_license"]));
    }
}

fn check_pred(cluster: &Cluster, rows: usize) {
    for (row, got) in input(cluster, "city", rows).iter().zip(with_field(cluster, "city-pred", "class", rows))
    {
        assert_eq!(
            got["class"] == "Bad",
            number(&row["airquality_raw"]) > 30.0 && number(&row["dust"]) > 2000.0
        );
    }
    for (row, got) in
        input(cluster, "taxi", rows).iter().zip(with_field(cluster, "taxi-pred", "prediction", rows))
    {
        let fare = 3.5 + 2.2 * number(&row["trip_distance"]) + 0.003 * number(&row["trip_time_in_secs"]);
        assert!((number(&got["prediction"]) - fare).abs() < 1e-9, "{got}");
    }
    let scaled = crate::harness::eventually("an error has an average to be scaled by", || {
        cluster.records("city-pred.jsonl", 1).into_iter().find(|record| record["error"].is_number())
    });
    assert!(
        (number(&scaled["airquality_raw"]) - number(&scaled["prediction"])) / number(&scaled["error"]) != 0.0
    );
}

fn check_stats(cluster: &Cluster, rows: usize) {
    for (name, key, size) in [("city", "source", 5), ("taxi", "taxi_identifier", 10)] {
        let (input, pipeline) = (input(cluster, name, 20 * rows), format!("{name}-stats"));
        let sensors = input[..rows].iter().map(|row| &row[key]).collect::<HashSet<_>>().len() as f64;
        assert!(
            (number(&with_field(cluster, &pipeline, "distinct", rows)[rows - 1]["distinct"]) / sensors - 1.0)
                .abs()
                < 0.05
        );
        let readings = |of: &Value, count: usize| -> Vec<f64> {
            input
                .iter()
                .filter(|row| row[key] == of[key])
                .take(count)
                .map(|row| number(&row[of["field"].as_str().unwrap()]))
                .collect()
        };
        for average in with_field(cluster, &pipeline, "average", 5) {
            assert!(
                (number(&average["average"]) - mean(&readings(&average, size))).abs() < 1e-9,
                "{average}"
            );
        }
        let forecast = &with_field(cluster, &pipeline, "forecast", 1)[0];
        let (estimate, _) =
            readings(forecast, 10).iter().fold((0.0, 30.0), |(estimate, error): (f64, f64), reading| {
                let gain = (error + 0.125) / (error + 0.125 + 0.32);
                (estimate + gain * (reading - estimate), (1.0 - gain) * (error + 0.125))
            });
        assert!(
            (number(&forecast["estimate"]) - estimate).abs() < 1e-9 && forecast["forecast"][9].is_number(),
            "{forecast}"
        );
    }
}

fn run_all(cluster: &Cluster, rows: usize) {
    for (graph, check) in
        [("etl", check_etl as fn(&Cluster, usize)), ("pred", check_pred), ("stats", check_stats)]
    {
        let names = ["city", "taxi"].map(|data| format!("{data}-{graph}"));
        names.iter().for_each(|name| {
            drop(cluster.weir(&["apply", cluster.path(&format!("{name}.yaml")).to_str().unwrap()]).ok())
        });
        check(cluster, rows);
        for name in names {
            assert_eq!(cluster.read(&format!("{name}.rejected.jsonl")), "");
            cluster.weir(&["delete", &name]).ok();
        }
    }
}

#[test]
fn riotbench_runs_on_generated_rows() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.copy_from(&repository().join("examples/riotbench"));
    run_all(&cluster, 300);
}

#[test]
#[ignore = "needs WEIR_REFERENCE_DATA"]
fn riotbench_runs_on_the_real_rows() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.copy_from(&repository().join("examples/riotbench"));
    cluster.copy_from(&reference_data().join("data/riotbench"));
    run_all(&cluster, 2000);
}

#[test]
#[ignore = "needs WEIR_REFERENCE_DATA"]
fn every_value_in_the_examples_of_rfc_8428_comes_through() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.copy_from(&reference_data().join("data/senml"));
    for name in (1..=13).map(|number| format!("ex{number}")) {
        let resolved =
            Some(cluster.read(&format!("{name}.gen.resolved.json"))).filter(|text| !text.is_empty());
        let pipeline = format!(
            "name: {name}
operators:
  - {{name: in, kind: file-source, pin: edge-1, config: {{path: {name}.json, format: senml, units: true}}}}
  - {{name: out, kind: file-sink, config: {{path: {name}.out}}}}
streams: [{{from: in, to: out}}]"
        );
        cluster.apply(&pipeline).ok();
        // A pack is one row, so its records are written together.
        let records = cluster.records(&format!("{name}.out"), 1);
        for entry in resolved.iter().flat_map(|text| serde_json::from_str::<Vec<Value>>(text).unwrap()) {
            let matches = |record: &Value| {
                let field =
                    entry["n"].as_str()?.strip_prefix(record["base_name"].as_str().unwrap_or_default())?;
                let (field, unit) = if field.is_empty() {
                    ("value", "unit".to_owned())
                } else {
                    (field, format!("{field}_unit"))
                };
                let time = entry["t"].as_f64().map(|seconds| (seconds * 1e3).round());
                Some(
                    record[field].as_f64()? == entry["v"].as_f64()?
                        && record[unit] == entry["u"]
                        && record["timestamp"].as_f64() == time,
                )
            };
            assert!(
                records.iter().any(|record| matches(record) == Some(true)),
                "{name}: {entry} is not in {records:?}"
            );
        }
        cluster.weir(&["delete", &name]).ok();
    }
}
