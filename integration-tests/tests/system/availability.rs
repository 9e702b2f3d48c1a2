//! A control plane with several of everything, of which one dies or hangs.

use std::{
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Postgres, counts_pipeline, eventually,
    fleet::{ANALYZERS, Fleet, NODES},
    free_port, get, machine, readings, signal, weir, whole_machine,
};

fn on_postgres() -> Option<Fleet> {
    let mut fleet = Fleet::new();
    // Agents are to leave a leader that hangs without the help of a short keepalive.
    fleet.variables.insert("WEIR_KEEPALIVE", "220s");
    fleet.write("in.jsonl", &readings(1000, 10));
    fleet.use_postgres().then_some(fleet)
}

fn finish_and_count(fleet: &Fleet) {
    let rows = fleet.lines_of("p.jsonl") + 3000;
    fleet.apply(&counts_pipeline("p", &format!("loop: true, limit: {rows}"))).ok();
    fleet.assert_counted("p", rows);
}

#[test]
fn a_move_works_again_within_ten_seconds_of_a_leader_s_death_or_freeze_in_a_move() {
    let _machine = whole_machine();
    let Some(mut fleet) = on_postgres() else { return };
    fleet.use_tls();
    fleet.start_all();
    fleet.apply(&(counts_pipeline("p", "loop: true, rate: 200") + "placement: {count: edge-2}")).ok();
    let workspace = &fleet.workspace.clone();
    for harm in [Signal::KILL, Signal::STOP] {
        let ([leader, standby], pid) = (fleet.leader(), |fleet: &Fleet, name| u64::from(fleet.pid(name)));
        assert_eq!(fleet.client_of(standby).weir(&["status"]).ok()["leader"], fleet.addresses[leader]);
        fleet.client_of(standby).weir(&["migrate", "p/count", "--to", "edge-2"]).ok();
        // The move stays open for as long as its target is not heard.
        fleet.wan.hold("cloud-2", "analyzer");
        thread::scope(|scope| {
            scope.spawn(|| workspace.weir(&["migrate", "p/count", "--to", "cloud-2"]));
            fleet.operator_when("p", "count", "it moves", |count| count["moving_to"] == "cloud-2");
            let harmed = Instant::now();
            if harm == Signal::KILL {
                fleet.end(leader, harm)
            } else {
                signal(pid(&fleet, leader), harm)
            }
            fleet.wan.heal(None);
            eventually("a move works", || {
                (workspace.weir(&["migrate", "p/count", "--to", "cloud-1"]).code == 0).then_some(())
            });
            // The lease sets this time, and not the machine's speed.
            assert!(harmed.elapsed() < Duration::from_secs(10), "{:?}", harmed.elapsed());
            if harm == Signal::KILL { fleet.start(leader) } else { signal(pid(&fleet, leader), Signal::CONT) }
        });
        let follows = || fleet.client_of(leader).weir(&["status"]).json["leader"] == fleet.addresses[standby];
        eventually("the old leader follows", || follows().then_some(()));
        assert_eq!(fleet.pipeline("p")["placement"]["count"], "cloud-1");
    }
    finish_and_count(&fleet);
    let moves = fleet.weir(&["audit", "p"]).ok()["entries"].as_array().unwrap().clone();
    assert!(moves.iter().all(|entry| entry["who"] == "ops"), "{moves:?}");
}

#[test]
fn a_rollout_goes_on_under_the_next_leader_which_has_its_carried_files() {
    let _machine = machine();
    let Some(mut fleet) = on_postgres() else { return };
    fleet.start_all();
    fleet.declare_shops();
    let shops = |place: &str| {
        fleet.write("places.csv", &format!("sensor,place\ns0,{place}\n"));
        let text =
            "name: shops\nmode: advise\nfor_each: {kind: shop}\nrollout: {batch: 1, soak: 4s}\noperators:
  - {name: in, kind: file-source, config: {path: '${site}.jsonl', follow: true}}
  - {name: place, kind: annotate, config: {key: sensor, table: places.csv}}
  - {name: out, kind: file-sink, config: {path: '${site}-out.jsonl'}}
streams: [{from: in, to: place}, {from: place, to: out}]";
        fleet.write("shops.yaml", text)
    };
    fleet.weir(&["apply", &shops("dock")]).ok();
    // The second site hears of nothing, so it has to fetch the new table from an analyzer that was never sent it.
    fleet.wan.cut(&["edge-2"], &["analyzer"]);
    fleet.weir(&["apply", "--no-wait", &shops("yard")]).ok();
    fleet.end(fleet.leader()[0], Signal::KILL);
    fleet.wan.heal(None);
    eventually("the rollout is complete", || {
        let rollout = fleet.weir(&["status"]).json["rollouts"][0].clone();
        let is_current = |own: &Value| own["revision"] == 2 && own["state"] == "current";
        rollout["instances"].as_array()?.iter().all(is_current).then_some(())
    });
    for site in ["a", "b"] {
        fleet.append(&format!("{site}.jsonl"), &readings(1, 1));
        assert_eq!(fleet.records(&format!("{site}-out.jsonl"), 1)[0]["place"], "yard");
    }
}

#[test]
fn while_postgres_is_away_events_flow_and_changes_are_refused_with_the_reason() {
    let _machine = machine();
    let Some(mut fleet) = on_postgres() else { return };
    fleet.start_all();
    fleet.apply(&counts_pipeline("p", "loop: true, rate: 200")).ok();
    for (is_frozen, target) in [(false, "edge-2"), (true, "cloud-2")] {
        let postgres = fleet.postgres.as_mut().unwrap();
        if is_frozen {
            postgres.signal(Signal::STOP)
        } else {
            postgres.crash()
        }
        fleet.weir(&["migrate", "p/count", "--to", target]).fails(1, "PostgreSQL");
        let status = eventually("it says why none leads", || {
            Some(fleet.weir(&["status"]).json)
                .filter(|own| own["leader"].is_null() && own["warnings"].to_string().contains("PostgreSQL"))
        });
        assert_eq!(status["pipelines"][0]["state"], "running");
        for analyzer in ANALYZERS {
            fleet.client_of(analyzer).weir(&["delete", "p"]).fails(1, "PostgreSQL");
        }
        fleet.wait_for_lines("p.jsonl", fleet.lines_of("p.jsonl") + 200);
        let postgres = fleet.postgres.as_mut().unwrap();
        postgres.signal(Signal::CONT);
        postgres.restart();
        eventually("a move works", || {
            (fleet.weir(&["migrate", "p/count", "--to", target]).code == 0).then_some(())
        });
        // A move needs only two of the agents, and the next outage would keep the others out.
        NODES.into_iter().for_each(|node| fleet.wait_for_state(node, "ready"));
        eventually("all of it runs", || {
            (fleet.weir(&["status"]).json["pipelines"][0]["state"] == "running").then_some(())
        });
    }
    finish_and_count(&fleet);
}

fn history(fleet: &Fleet, more: &str) -> Vec<Value> {
    let page = get(
        &fleet.addresses["analyzer"],
        &format!("/api/GetHistory?request=%7B%22pipeline%22:%22p%22{more}%7D"),
    );
    let answer: Value = serde_json::from_str(&page.unwrap().1).unwrap();
    answer["points"].as_array().cloned().unwrap_or_default()
}

#[test]
fn a_fleet_grows_from_sqlite_into_postgres_with_its_history() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(1000, 10));
    fleet.apply(&counts_pipeline("p", "loop: true, rate: 200")).ok();
    let before =
        eventually("there is some history", || Some(history(&fleet, "")).filter(|points| points.len() >= 10));
    fleet.end("analyzer", Signal::KILL);
    fleet.start("analyzer");
    assert_eq!(history(&fleet, "")[..4], before[..4]);
    assert_eq!(history(&fleet, ",%22sinceSeconds%22:2592000").last().unwrap()["figures"]["late"], false);

    let Some(postgres) = Postgres::start(Some(free_port())) else { return };
    let backup = fleet.path("backup").display().to_string();
    fleet.weir(&["backup", &backup]).ok();
    fleet.end("analyzer", Signal::TERM);
    assert_eq!(weir(&["restore", &backup, "--store", &postgres.url()]).ok()["pipelines"][0], "p");
    let mut wrong = fleet.command("analyzer");
    let wrong = wrong.args(["--store", &(postgres.url() + "-absent")]).output().unwrap();
    assert!(
        !wrong.status.success() && String::from_utf8_lossy(&wrong.stderr).contains("absent"),
        "{wrong:?}"
    );
    fleet.add_flags("analyzer", &format!("--store {}", postgres.url()));
    fleet.postgres = Some(postgres);
    std::fs::remove_dir_all(fleet.own("store")).unwrap();
    fleet.start("analyzer");
    NODES.into_iter().for_each(|node| fleet.wait_for_state(node, "ready"));
    assert_eq!(history(&fleet, "")[..4], before[..4]);
    fleet.weir(&["migrate", "p/count", "--to", "cloud-2"]).ok();
    finish_and_count(&fleet);
}

#[test]
fn the_loop_goes_on_without_any_one_replica_and_a_new_tuner_gets_what_the_other_has_learned() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    let services = ["monitor", "planner", "tuner"];
    services.into_iter().for_each(|service| fleet.replicate(service, &format!("{service}2")));
    fleet.start_all();
    fleet.write("in.jsonl", &readings(2000, 10));
    fleet.apply(&(counts_pipeline("p", "rate: 200") + "slo: {p95: 500ms}")).ok();
    let samples = |fleet: &Fleet| {
        let page =
            get(&fleet.addresses["analyzer"], "/api/ExplainPipeline?request=%7B%22pipeline%22:%22p%22%7D")?;
        let explanation = serde_json::from_str::<Value>(&page.1).ok()?;
        let samples = explanation["tuner"]["samples"].as_array().filter(|own| !own.is_empty())?;
        Some(Vec::from_iter(samples.iter().map(|sample| sample["p95Ms"].as_f64().unwrap())))
    };
    eventually("the tuner has learned", || samples(&fleet));
    eventually("there is no more to learn from", || {
        let is_done = fleet.read("p.jsonl").lines().count() == 2000;
        (is_done && fleet.pipeline("p")["p95_ms"].is_null()).then_some(())
    });
    // The second tuner starts again with nothing, so it can have these samples only from the first.
    let learned = eventually("the first tuner answers", || samples(&fleet));
    fleet.end("tuner2", Signal::KILL);
    let copies = |fleet: &Fleet| fleet.log("analyzer").matches("has caught up").count();
    let before = copies(&fleet);
    fleet.start("tuner2");
    eventually("it has caught up", || (copies(&fleet) > before).then_some(()));
    services.into_iter().for_each(|service| fleet.end(service, Signal::KILL));
    // A last sample may still have come, which a replica is allowed to miss.
    let copied = eventually("the other tuner answers", || samples(&fleet));
    assert!(learned.iter().all(|sample| copied.contains(sample)), "{copied:?} lacks some of {learned:?}");
    fleet
        .apply(
            &crate::harness::misplaced_pipeline("")
                .replace("name: p", "name: q")
                .replace("p.jsonl", "q.jsonl"),
        )
        .ok();
    fleet.operator_when("q", "count", "the loop has moved it", |count| count["node"] != "cloud-1");
    assert_eq!(fleet.weir(&["status"]).ok()["warnings"].to_string(), "[]");
}
