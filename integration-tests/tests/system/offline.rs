//! `weir evaluate` and `weir plan`.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Workspace, reference_data, repository, weir};

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[track_caller]
fn assert_priced_as(scenario: &str, expected: &Value) {
    let actual = weir(&["evaluate", scenario]).ok();
    assert_eq!(actual["feasible"], expected["feasible"]);
    for figure in [
        "/cost",
        "/metrics/latency_s",
        "/metrics/wan_bytes_per_s",
        "/metrics/usd_per_month",
        "/metrics/downtime_s",
    ] {
        let [actual, expected] =
            [&actual, expected].map(|answer| answer.pointer(figure).unwrap().as_f64().unwrap());
        assert!(
            (actual - expected).abs() <= 1e-6 * expected.abs(),
            "{scenario} {figure}: {actual} is not {expected}"
        );
    }
}

/// Each scenario of a folder, with its worked answer.
fn worked_answers(folder: &Path) -> Vec<(String, Value)> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let answer = |path: std::path::PathBuf| {
        Some((format!("{}.json", path.to_str()?.strip_suffix(".expected.json")?), read_json(&path)))
    };
    let answers: Vec<_> = paths.filter_map(answer).collect();
    assert!(!answers.is_empty());
    answers
}

#[test]
fn evaluate_and_plan_match_worked_answers() {
    for (scenario, expected) in worked_answers(&repository().join("integration-tests/scenarios")) {
        assert_priced_as(&scenario, &expected["current"]);
        let [now, best] = ["current", "best"].map(|which| expected[which]["cost"].as_f64().unwrap());
        for algorithm in ["auto", "mcts", "mcts-uct", "tdts-sarsa"] {
            let plan = weir(&["plan", &scenario, "--algorithm", algorithm, "--iterations", "1000"]).ok();
            let cost = plan["cost"].as_f64().unwrap();
            assert!(algorithm != "auto" || cost <= best * 1.001, "{scenario}: {cost} is far from {best}");
            assert!(
                cost <= now + 1e-9 && (cost >= best - 1e-6 || expected["best"]["proven_optimal"] != true),
                "{scenario}: {cost}"
            );
            assert_eq!(
                plan["placement"].as_object().unwrap().len(),
                expected["best"]["placement"].as_object().unwrap().len()
            );
        }
    }
}

#[test]
#[ignore = "needs WEIR_REFERENCE_DATA"]
fn evaluate_matches_all_reference_answers() {
    for (scenario, expected) in worked_answers(&reference_data().join("scenarios")) {
        assert_priced_as(&scenario, &expected["current"]);
    }
}

#[test]
fn a_seed_and_its_iterations_repeat_a_plan_that_had_a_time_limit() {
    let scenario = repository().join("integration-tests/scenarios/contended-03.json").display().to_string();
    let timed = weir(&["plan", &scenario, "--seed", "7", "--time-limit", "300ms"]).ok();
    assert_eq!(
        weir(&["plan", &scenario, "--seed", "7", "--iterations", &timed["iterations"].to_string()]).ok(),
        timed
    );
}

#[test]
fn infeasible_and_bad_scenarios_have_their_own_exit_status() {
    let (workspace, example) =
        (Workspace::new(), std::fs::read_to_string(repository().join("examples/scenario.yaml")).unwrap());
    let hopeless = workspace.write("hopeless.yaml", &example.replace("cpu: 40us", "cpu: 40ms"));
    for command in ["evaluate", "plan"] {
        let answer = weir(&[command, &hopeless]);
        assert_eq!(
            (answer.code, &answer.json["cost"], &answer.json["violations"][0]["kind"]),
            (1, &Value::Null, &json!("cpu"))
        );
    }
    let bad = workspace.write("bad.yaml", &example.replace("latency: 60ms", "latency: 60"));
    weir(&["evaluate", &bad]).fails(2, "bad.yaml:6:");
    weir(&["evaluate", "missing.yaml"]).fails(2, "missing.yaml: cannot read it");
    weir(&["plan", &bad, "--time-limit", "5"]).fails(2, "needs a unit");
}

#[test]
fn weights_baselines_the_pareto_front_and_verdicts_reach_the_command_line() {
    let (workspace, example) =
        (Workspace::new(), std::fs::read_to_string(repository().join("examples/scenario.yaml")).unwrap());
    let plan = |text: &str, flags: &str| {
        let file = workspace.write("scenario.yaml", text);
        weir(
            &["plan", &file, "--iterations", "200"]
                .into_iter()
                .chain(flags.split_whitespace())
                .collect::<Vec<_>>(),
        )
    };
    for (flags, node) in [
        ("", "gw-1"),
        ("--weights downtime=1", "vm-1"),
        ("--weights 0,1,0,0", "gw-1"),
        ("--algorithm cloud-only", "vm-1"),
    ] {
        assert_eq!(plan(&example, flags).ok()["placement"]["clean"], node, "{flags}");
    }
    assert!(plan(&example, "--pareto").ok()["pareto"].as_array().unwrap().len() >= 2);
    plan(&example, "--weights wna=1").fails(2, "did you mean `wan`");
    plan(&example, "--algorithm tdts-sarsa --lambda 2").fails(2, "from 0 to 1");

    let late = plan(&example.replace("pin: vm-1", "pin: vm-1, max_latency: 50ms"), "");
    assert_eq!(
        (late.code, &late.json["verdict"], &late.json["blockers"][0]["kind"]),
        (1, &json!("impossible"), &json!("latency"))
    );
    assert!((0.010..0.012).contains(&late.json["blockers"][0]["short_by"].as_f64().unwrap()));
}
