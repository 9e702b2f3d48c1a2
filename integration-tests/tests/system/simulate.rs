//! `weir simulate`.

use crate::harness::{Workspace, repository, weir};

fn example(name: &str) -> String {
    repository().join("examples").join(name).display().to_string()
}

#[test]
fn it_compares_strategies_over_a_trace_and_draws_them() {
    let (workspace, trace) = (Workspace::new(), format!("daily={}", example("daily-load.csv")));
    let plot = workspace.path("day.svg").display().to_string();
    let options = [
        "--skip",
        "5h",
        "--duration",
        "40min",
        "--interval",
        "20s",
        "--strategy",
        "safe-bo,static:400,hindsight",
        "--no-reflex",
        "--series",
        "--plot",
        &plot,
    ];
    let report =
        weir(&[&["simulate", &example("gateway-day.yaml"), "--trace", &trace][..], &options].concat()).ok();
    let figure = |run: usize, name: &str| report["runs"][run][name].as_f64().unwrap();
    assert!(
        figure(0, "late_share") <= 0.01 && (1.0..1.25).contains(&figure(0, "over_hindsight")),
        "{}",
        report["runs"][0]["pipelines"][0]["name"]
    );
    assert!(figure(1, "late_share") > 0.5 && figure(2, "late_share") == 0.0);
    let load = |interval: usize| {
        report["runs"][0]["pipelines"][1]["intervals"][interval]["events_per_second"].as_f64().unwrap()
    };
    assert!((load(119) / load(0) - 73.3 / 52.0).abs() < 0.05);
    assert_eq!(workspace.read("day.svg").matches("<polyline").count(), 4 * 2 * 3);
}

#[test]
fn mistakes_are_refused_with_their_fix() {
    let (workspace, scenario) = (Workspace::new(), example("scenario.yaml"));
    let refused =
        |options: &[&str], words: &str| weir(&[&["simulate", &scenario], options].concat()).fails(2, words);
    refused(&["--trace", &format!("sensor={}", example("daily-load.csv"))], "did you mean `sensors`?");
    refused(&["--trace", &workspace.write("idle.csv", "timestamp,value\n0,0\n600,0\n")], "no load");
    refused(&["--trace", "absent.csv"], "cannot use absent.csv");
    refused(&["--strategy", "hillclimb"], "did you mean `hill-climb`?");
    refused(&["--duration", "10s"], "from 1 to 200,000 intervals");
    refused(&["--drift", "clean=NaN"], "not a number");
    refused(&["--priorities", "high=0.7,low=0.7"], "add up to 1");
}
