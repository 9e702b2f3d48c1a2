//! Tokens, renewal and revocation, through the binaries.

use rustix::process::Signal;

use crate::harness::{counts_pipeline, enrolled::Enrolled, eventually, fleet::Fleet, machine, readings};

#[track_caller]
fn is_refused(fleet: &mut Enrolled, machine: &str, token: &str, words: &str) {
    fleet.prepare(machine, token);
    fleet.assert_refused(machine, words);
}

#[test]
fn a_token_works_once_in_time_and_only_with_its_own_fleet() {
    let _machine = machine();
    let mut fleet = Enrolled::new("");
    let (brief, token) = (
        fleet.invite("late", "--site plant --valid-for 1s"),
        fleet.invite("gw", "--site plant --label line=2"),
    );
    let other_fleet = format!("{}{}", &token[..token.len() - 64], "0".repeat(64));
    is_refused(&mut fleet, "misled", &other_fleet, "not for the fleet");
    is_refused(&mut fleet, "cut-off", &token[..40], "not a whole token");
    fleet.prepare("gw", &token);
    fleet.start("gw");
    fleet.wait_for_state("gw", "ready");
    let node = fleet.node("gw");
    assert_eq!((&node["site"], &node["labels"]["line"]), (&"plant".into(), &"2".into()));
    eventually("it has found the monitor", || fleet.weir(&["status"]).ok()["nodes"][0]["speed"].as_f64());
    is_refused(&mut fleet, "second", &token, "unknown, used or expired");
    std::thread::sleep(std::time::Duration::from_secs(2));
    is_refused(&mut fleet, "late", &brief, "unknown, used or expired");

    let key = std::fs::read_to_string(fleet.own("gw/identity/key.pem")).unwrap();
    let stored =
        ["weir.db", "weir.db-wal"].map(|file| std::fs::read(fleet.own("store").join(file)).unwrap()).concat();
    let kept = String::from_utf8_lossy(&stored).into_owned() + &fleet.log("analyzer") + &fleet.log("gw");
    assert!(
        ![key.lines().nth(1).unwrap(), token.split('.').nth(1).unwrap()]
            .iter()
            .any(|secret| kept.contains(secret))
    );
    let viewer = crate::harness::Workspace {
        identity: Some(fleet.issue("viewer", "guest")),
        ..fleet.workspace.clone()
    };
    viewer.weir(&["node", "invite", "x", "--site", "plant"]).fails(1, "viewer");
    viewer.weir(&["node", "remove", "gw"]).fails(1, "viewer");
}

#[test]
fn a_certificate_is_renewed_while_events_flow_and_even_after_it_has_expired() {
    let _machine = machine();
    let mut fleet = Enrolled::new("--certificate-lifetime 6s");
    fleet.join("edge-1", "--site edge");
    fleet.join("cloud-1", "--site cloud");
    fleet.write("in.jsonl", &readings(3000, 7));
    fleet.apply(&counts_pipeline("p", "rate: 200")).ok();
    assert_eq!(fleet.records("p.jsonl", 3000).len(), 3000);
    assert!(fleet.log("edge-1").matches("renewed its certificate").count() >= 2);

    fleet.end("edge-1", Signal::TERM);
    fleet.end("analyzer", Signal::KILL);
    std::thread::sleep(std::time::Duration::from_secs(8));
    fleet.start("edge-1");
    fleet.start("analyzer");
    fleet.wait_for_state("edge-1", "ready");
}

#[test]
fn a_removed_node_stops_its_workers_and_stays_out_and_its_operators_go_on() {
    let _machine = machine();
    let mut fleet = Enrolled::new("");
    for (node, site) in [("edge-1", "edge"), ("edge-2", "edge"), ("cloud-1", "cloud")] {
        fleet.join(node, &format!("--site {site}"));
    }
    fleet.write("in.jsonl", &readings(2000, 7));
    fleet.apply(&(counts_pipeline("p", "rate: 200") + "placement: {count: edge-2}")).ok();
    fleet.weir(&["node", "remove", "edge-1"]).fails(1, "p/in cannot leave");
    assert_eq!(fleet.weir(&["node", "remove", "edge-2"]).ok()["migrations"][0]["operator"], "count");
    eventually("it is forgotten", || fleet.node("edge-2").is_null().then_some(()));
    assert_eq!(
        fleet.records("p.jsonl", 2000).iter().filter_map(|record| record["n"].as_u64()).max(),
        Some(286)
    );

    fleet.weir(&["node", "remove", "edge-1", "--force"]).ok();
    eventually("its workers have stopped", || fleet.workers("edge-1").is_empty().then_some(()));
    for name in ["analyzer", "monitor", "edge-1"] {
        fleet.end(name, Signal::TERM);
    }
    std::fs::remove_file(fleet.own("edge-1.log")).unwrap();
    ["monitor", "analyzer", "edge-1"].into_iter().for_each(|name| fleet.start(name));
    eventually("both services refuse it", || {
        let log = fleet.log("edge-1");
        let is_refused = |line: &str| log.lines().any(|said| said.contains(line) && said.contains("revoked"));
        (is_refused("not attached") && log.contains("cannot report")).then_some(())
    });
    assert_eq!(fleet.state_of("edge-1"), "removed");

    // The same machine comes back with a new token, and so a new key.
    fleet.end("edge-1", Signal::TERM);
    fleet.join("edge-1", "");
    eventually("the pipeline runs again", || (fleet.pipeline("p")["state"] == "running").then_some(()));
}

#[test]
fn without_tls_nobody_can_be_invited_and_a_removed_agent_is_known_by_its_disk() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    fleet.weir(&["node", "invite", "gw", "--site", "edge"]).fails(1, "--ca-dir");
    fleet.weir(&["node", "remove", "edge-2"]).ok();
    fleet.end("edge-2", Signal::TERM);
    fleet.start("edge-2");
    eventually("it is told", || fleet.log("edge-2").contains("give it an empty --data-dir").then_some(()));
    fleet.end("edge-2", Signal::TERM);
    std::fs::remove_dir_all(fleet.own("edge-2")).unwrap();
    fleet.start("edge-2");
    fleet.wait_for_state("edge-2", "ready");
}
