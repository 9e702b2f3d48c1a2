//! The example of forty factories, run as a platform team would, at six of them.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Workspace, enrolled::Enrolled, eventually, machine, repository};

const FIVE: [&str; 5] = ["lyon", "lille", "turin", "toledo", "akron"];
const SIXTH: &str =
    "  - {name: nantes, kind: edge, labels: {kind: factory, region: eu, limit: 4}}\n# Latency";

/// One window of one machine's readings.
fn vibrate(workspace: &Workspace, site: &str, machine: &str, g: f64) {
    let mut file =
        fs::File::options().create(true).append(true).open(workspace.path(&format!("{site}.jsonl"))).unwrap();
    file.write_all(format!("{{\"machine\":\"{machine}\",\"g\":{g}}}\n").repeat(10).as_bytes()).unwrap();
}

/// Every factory shakes one machine that hard, and the report must name each of those that it should once.
fn alarms(fleet: &Enrolled, sites: &[&str], machine: &str) -> BTreeMap<String, Value> {
    sites.iter().for_each(|site| vibrate(fleet, site, machine, 9.0));
    let found = eventually(&format!("{machine} is reported from {sites:?}"), || {
        let found: Vec<Value> = fleet
            .records("alarms.jsonl", 0)
            .into_iter()
            .filter(|alarm| alarm["machine"] == machine)
            .collect();
        sites.iter().all(|site| found.iter().any(|alarm| alarm["factory"] == *site)).then_some(found)
    });
    found.into_iter().map(|alarm| (alarm["factory"].as_str().unwrap().to_owned(), alarm)).collect()
}

fn states(rollout: &Value, state: &str) -> Vec<String> {
    let those = rollout["instances"].as_array().unwrap().iter().filter(|own| own["state"] == state);
    those.filter_map(|own| Some(own["site"].as_str()?.to_owned())).collect()
}

#[track_caller]
fn assert_regions_are_kept(fleet: &Enrolled) {
    let status = fleet.weir(&["status"]).ok();
    let region = |node: &Value| {
        status["nodes"].as_array().unwrap().iter().find(|own| own["name"] == *node).unwrap()["labels"]["region"].clone()
    };
    for part in status["pipelines"].as_array().unwrap() {
        let home = if ["toledo", "akron"].iter().any(|site| part["site"] == *site) { "us" } else { "eu" };
        for worker in part["workers"].as_array().unwrap() {
            assert_eq!(region(&worker["node"]), home, "{part}");
            assert!(part["site"].is_null() || region(&worker["copy_holder"]) == home, "{part}");
        }
    }
}

#[test]
fn five_sites_get_a_sixth_a_new_gateway_and_a_bad_revision_that_is_rolled_back() {
    let _machine = machine();
    let mut fleet = Enrolled::new("");
    let example =
        |name: &str| fs::read_to_string(repository().join("examples/factories").join(name)).unwrap();
    let (sites, pipeline) = (
        example("fleet.yaml"),
        example("vibration.yaml").replace("batch: 5, soak: 30s", "batch: 2, soak: 4s"),
    );
    fs::create_dir(fleet.path("git")).unwrap();
    fleet.write("git/fleet.yaml", &sites);
    fleet.write("git/vibration.yaml", &pipeline);
    let git = fleet.path("git").display().to_string();

    // The files come first, and each site gets its instance when its gateway joins.
    let applied = &fleet.weir(&["apply", &git]).ok()["pipelines"][0];
    assert_eq!(states(&applied["rollout"], "waiting").len(), 40);
    for cloud in ["frankfurt", "virginia"] {
        fleet.join(&format!("{cloud}-1"), &format!("--site {cloud}"));
    }
    fleet.join("lyon-2", "--site lyon");
    for site in FIVE {
        fleet.join(&format!("{site}-1"), &format!("--site {site} --label role=plc"));
        fleet.wait_for_instance(&format!("vibration@{site}"), "current 1");
    }
    FIVE.iter().for_each(|site| vibrate(&fleet, site, "lathe", 5.0));
    let first = alarms(&fleet, &FIVE, "press");
    assert_eq!((&first["toledo"]["region"], &first["lyon"]["region"]), (&"us".into(), &"eu".into()));
    let all = fleet.records("alarms.jsonl", 9);
    let highest = |region: &str| {
        all.iter()
            .filter(|alarm| alarm["region"] == region)
            .map(|alarm| alarm["alarms_in_region"].as_u64())
            .max()
    };
    assert_eq!(
        [highest("eu"), highest("us")],
        [Some(Some(5)), Some(Some(4))],
        "turin's limit is 6, and spares its lathe"
    );
    assert_regions_are_kept(&fleet);
    fleet.weir(&["migrate", "vibration@lyon/peaks", "--to", "virginia-1"]).fails(1, "region=eu");

    fleet.write("git/fleet.yaml", &sites.replace("# Latency", SIXTH));
    let preview = fleet.weir(&["apply", &git, "--dry-run"]).ok();
    assert_eq!(preview["fleet"]["differences"][0]["path"], "sites[nantes]");
    assert_eq!(fleet.instance("vibration@nantes"), "absent null");
    fleet.weir(&["apply", &git]).ok();
    fleet.join("nantes-1", "--site nantes --label role=plc");
    let six = [&FIVE[..], &["nantes"]].concat();
    alarms(&fleet, &six, "mill");

    // Half a window is in the state of the gateway that dies, and in its copy.
    let half = "{\"machine\":\"drill\",\"g\":9}\n".repeat(5);
    let append = |fleet: &Enrolled, text: &str| {
        fs::File::options()
            .append(true)
            .open(fleet.path("lyon.jsonl"))
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap()
    };
    append(&fleet, &half);
    alarms(&fleet, &["lyon"], "saw");
    fleet.crash("lyon-1");
    fleet.wait_for_state("lyon-1", "disconnected");
    fleet.weir(&["node", "invite", "lyon-1"]).fails(1, "weir node remove lyon-1");
    let removed = fleet.weir(&["node", "remove", "lyon-1"]).ok();
    assert!(removed["staying"]["vibration@lyon/sensors"].is_string(), "{removed}");
    let token = fleet.invite("lyon-1", "");
    fleet.prepare("spare", &token);
    fleet.start("spare");
    fleet.wait_for_state("lyon-1", "ready");
    assert_eq!(fleet.node("lyon-1")["labels"]["role"], "plc");
    append(&fleet, &half);
    eventually("the window is completed", || fleet.read("alarms.jsonl").contains("drill").then_some(()));
    alarms(&fleet, &six, "crane");
    assert_regions_are_kept(&fleet);

    // It starts well, and then makes nothing of any reading.
    fleet.end("turin-1", Signal::TERM);
    fleet.write("git/vibration.yaml", &pipeline.replace("max(g)", "max(gee)"));
    let (is_over, workspace) = (AtomicBool::new(false), fleet.workspace.clone());
    let bad = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                six.iter().for_each(|site| vibrate(&workspace, site, "fan", 0.1));
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        let bad = std::panic::catch_unwind(|| workspace.weir(&["apply", &git]));
        is_over.store(true, Ordering::Relaxed);
        bad.unwrap()
    });
    let rollout = &bad.json["pipelines"][0]["rollout"];
    assert_eq!(
        (bad.code, &rollout["state"], states(rollout, "failed")),
        (1, &"halted".into(), vec!["akron".into(), "lille".into()]),
        "{rollout}"
    );
    assert!(bad.stderr.contains("`peaks` names the field `gee`"), "{}", bad.stderr);
    assert_eq!(
        ["akron", "lyon"].map(|site| fleet.instance(&format!("vibration@{site}"))),
        ["failed 1", "held 1"]
    );
    let online: Vec<&str> = six.iter().copied().filter(|site| *site != "turin").collect();
    alarms(&fleet, &online, "kiln");

    let back = fleet.weir(&["rollback", "vibration"]).ok();
    assert_eq!(
        (&back["restores"], states(&back["pipelines"][0]["rollout"], "current").len()),
        (&1.into(), 6)
    );

    // A good revision goes around the site that is away, which catches up by itself.
    fleet.write("git/vibration.yaml", &pipeline.replace("set: {", "set: {version: '4', "));
    let good = &fleet.weir(&["apply", &git]).ok()["pipelines"][0]["rollout"];
    assert_eq!((states(good, "current").len(), fleet.instance("vibration@turin")), (5, "waiting 3".into()));
    fleet.start("turin-1");
    fleet.wait_for_instance("vibration@turin", "current 4");
    assert!(alarms(&fleet, &six, "oven").values().all(|alarm| alarm["version"] == 4));
    eventually("the last revision has proved good", || {
        alarms(&fleet, &six[..1], &format!("mill-{}", fleet.lines_of("alarms.jsonl")));
        let revisions = fleet.weir(&["revisions", "vibration"]).ok();
        let history: Vec<&Value> =
            revisions["revisions"].as_array()?.iter().map(|own| &own["state"]).collect();
        (history == ["good", "halted", "good", "good"]).then_some(())
    });
}
