//! `weir demo`.

use serde_json::Value;

use crate::harness::{Workspace, reference_data, weir, whole_machine};

fn assert_story_is_told(arguments: &[&str]) {
    let _machine = whole_machine();
    let summary = weir(&[&["demo", "--duration", "40s"], arguments].concat()).ok();
    let figure = |path: &str| {
        summary.pointer(path).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {path} in {summary:#}"))
    };
    assert_eq!((figure("/lost"), figure("/duplicated"), figure("/reordered")), (0.0, 0.0, 0.0));
    assert!(
        figure("/events_in") > figure("/events_out")
            && figure("/events_out") > 0.0
            && figure("/migrations") >= 1.0,
        "{summary:#}"
    );
    assert!(figure("/after/wan_bytes_per_s") < figure("/before/wan_bytes_per_s"), "{summary:#}");

    let decisions = summary["decisions"].as_array().unwrap();
    assert!(
        decisions.iter().all(|decision| decision["trigger"] == "late" || decision["trigger"] == "on-time"),
        "{summary:#}"
    );
    let mut changes = decisions.iter().flat_map(|decision| decision["limits"].as_array().unwrap());
    assert!(
        changes.any(|change| change["to_millicores"].as_u64() > change["from_millicores"].as_u64()),
        "{summary:#}"
    );
}

#[test]
fn the_loop_moves_work_to_the_edge_and_meets_the_surge() {
    assert_story_is_told(&[]);
}

#[test]
#[ignore = "needs WEIR_REFERENCE_DATA"]
fn the_story_holds_on_real_city_readings() {
    assert_story_is_told(&[
        "--input",
        reference_data().join("data/riotbench/city.senml.csv").to_str().unwrap(),
    ]);
}

#[test]
fn input_that_cannot_be_used_is_refused_before_anything_starts() {
    let workspace = Workspace::new();
    weir(&["demo", "--input", "absent.csv"]).fails(2, "cannot use absent.csv");
    weir(&["demo", "--input", &workspace.write("empty", "")]).fails(2, "a key and a number");
    weir(&["demo", "--duration", "5s"]).fails(2, "from 40s");
}
