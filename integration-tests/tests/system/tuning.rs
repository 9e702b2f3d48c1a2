//! The tuner in a running system, and the agent's reflex.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Cluster, Workspace, counts_pipeline, eventually, machine, readings, signal, whole_machine,
};

/// All on edge-1, where nothing moves.
fn local(settings: &str, source: &str) -> String {
    counts_pipeline("p", &format!("loop: true, {source}"))
        .replace("mode: advise", settings)
        .replace("cloud-1", "edge-1")
        .replace("name: count,", "name: count, pin: edge-1,")
}

#[track_caller]
fn worker(cluster: &Cluster, wanted: impl Fn(&Value) -> bool) -> Value {
    eventually("the worker is as wanted", || {
        Some(cluster.pipeline("p")["workers"][0].clone()).filter(|worker| wanted(worker))
    })
}

#[test]
fn a_starved_worker_is_lent_spare_cpu_for_as_long_as_it_needs_it_unless_that_is_off() {
    let _machine = whole_machine();
    for enforcement in ["auto", "cooperative"] {
        let cluster = Cluster::start_in(Workspace::new(), |up| _ = up.env("WEIR_ENFORCEMENT", enforcement));
        cluster.write("in.jsonl", &readings(100, 10));
        let settings =
            |lend| format!("slo: {{p95: 200ms}}\ntuner: static:30\ncpu_limit: {{min: 30m, lend: {lend}}}");
        cluster.apply(&local(&settings(false), "rate: 20")).ok();
        worker(&cluster, |worker| worker["limit_millicores"] == 30);
        cluster.apply(&local(&settings(false), "rate: 1000000")).ok();
        let starved = worker(&cluster, |worker| worker["backlog_events"].as_u64() > Some(2_000_000));
        assert_eq!((&starved["limit_millicores"], &starved["loans"]), (&30.into(), &0.into()));

        // The tuner never changes its answer, so only the agent can have raised the limit.
        cluster.apply(&local(&settings(true), "rate: 1000000")).ok();
        let helped = worker(&cluster, |worker| worker["mean_limit_millicores"].as_f64() > Some(200.0));
        assert!(
            helped["lent_millicores"].as_u64() > Some(0) && helped["limit_millicores"].as_u64() <= Some(1000),
            "{helped}"
        );
        cluster.apply(&local(&settings(true), "limit: 1")).ok();
        assert!(worker(&cluster, |worker| worker["limit_millicores"] == 30)["loans"].as_u64() >= Some(1));
    }
}

#[test]
fn a_tuner_that_restarts_keeps_its_models_and_reports_damage_while_limits_hold() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(100, 10));
    cluster.apply(&local("tuner: vrebalance\ncpu_limit: {max: 1}", "rate: 128")).ok();
    let changes = || cluster.decisions().iter().filter(|decision| decision["limits"][0].is_object()).count();
    let state = cluster.path(".weir/tuner/tuner.state");
    let wait_for_saves = || {
        for _ in 0..3 {
            let saved = std::fs::read(&state).ok();
            eventually("the tuner has saved again", || {
                std::fs::read(&state).ok().filter(|now| Some(now) != saved.as_ref())
            });
        }
    };
    let before = eventually("it has settled", || {
        let before = changes();
        wait_for_saves();
        (before >= 4 && changes() == before).then_some(before)
    });
    signal(cluster.pid("tuner"), Signal::KILL);
    wait_for_saves();
    assert_eq!(changes(), before, "it would explore again if it had forgotten");

    let Cluster { up, workspace, .. } = cluster;
    drop(up);
    let whole = std::fs::read(&state).unwrap();
    std::fs::write(&state, &whole[..whole.len() / 2]).unwrap();
    let cluster = Cluster::start_in(workspace, |_| {});
    let damaged = |warning: &Value| warning.as_str().unwrap().contains("damaged");
    eventually("the damage is reported", || {
        cluster.weir(&["status"]).ok()["warnings"]
            .as_array()?
            .iter()
            .find(|warning| damaged(warning))
            .cloned()
    });
    wait_for_saves();
    assert_eq!(
        cluster.decisions().iter().filter(|decision| decision["limits"][0].is_object()).count(),
        before
    );
}

fn with_program(name: &str, slo: &str, rate: u32, settings: &str) -> String {
    let operators: [&str; 3] = [
        &format!("in, kind: file-source, pin: edge-1, config: {{path: in.jsonl, loop: true, rate: {rate}}}"),
        &format!(
            "job, kind: external, pin: edge-1, config: {{command: [test-operator], files: [data], key: sensor, settings: {{{settings}}}}}"
        ),
        &format!("out, kind: file-sink, pin: edge-1, config: {{path: {name}.jsonl}}"),
    ];
    crate::harness::chain(name, &format!("slo: {{p95: {slo}}}"), &operators).replace("mode: advise", "")
}

#[test]
fn light_and_bursty_pipelines_settle_near_what_they_need() {
    let _machine = whole_machine();
    let cluster = Cluster::with_program(Workspace::new(), |_| {});
    cluster.write("in.jsonl", &readings(100, 10));
    cluster.apply(&local("slo: {p95: 500ms}", "rate: 20")).ok();
    cluster.apply(&with_program("job", "500ms", 1, "spin: 0.03")).ok();
    let mut seen: Vec<[Value; 2]> = Vec::new();
    let range = |seen: &[[Value; 2]], index: usize, figure: &str| {
        let values = seen.iter().map(|own| own[index]["workers"][0][figure].as_f64().unwrap_or(f64::MAX));
        values.fold((f64::MAX, 0f64), |(least, most), value| (least.min(value), most.max(value)))
    };
    eventually("both have had a low and steady limit for fifteen intervals", || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        seen.push(["p", "job"].map(|name| cluster.pipeline(name)));
        let last = &seen[seen.len().checked_sub(15)?..];
        let ([light, job], used) =
            ([0, 1].map(|index| range(last, index, "limit_millicores")), range(last, 0, "used_millicores"));
        let is_on_time = last.iter().flatten().all(|own| own["late"] == false);
        (is_on_time && light.1 <= 2.0 * used.1 + 20.0 && job.1 <= 250.0 && job.1 <= 1.6 * job.0).then_some(())
    });
}

#[test]
fn a_program_that_waits_is_named_and_no_explanation_denies_its_backlog() {
    let _machine = machine();
    let cluster = Cluster::with_program(Workspace::new(), |_| {});
    cluster.write("in.jsonl", &readings(100, 10));
    cluster
        .apply(&with_program("p", "500ms", 60, "sleep: 0.02").replace("external, pin: edge-1", "external"))
        .ok();
    let finding = eventually("there is a finding", || {
        Some(cluster.pipeline("p")["finding"].clone()).filter(Value::is_object)
    });
    let message = finding["message"].as_str().unwrap();
    // Two are enough for 20 ms an event, and a busy machine adds to that.
    let wanted: u32 = message.rsplit("max: ").next().unwrap().trim_end_matches("}`").parse().unwrap();
    assert!(
        finding["kind"] == "too-few-replicas" && message.contains("`job` mostly waits") && wanted >= 2,
        "{finding}"
    );
    worker(&cluster, |worker| worker["backlog_events"].as_u64() > Some(300));
    for decision in cluster.decisions() {
        let reason = decision["reason"].as_str().unwrap();
        assert!(!reason.contains("shrinks") && !reason.contains("too small"), "{decision}");
        let is_behind = reason.contains("events waiting") && decision["predicted"].is_object();
        assert!(!is_behind || decision["predicted"]["chance_late"] == 1.0, "{decision}");
    }
    cluster.assert_replayed();
}

#[test]
fn nothing_is_decided_while_an_agent_is_silent() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(100, 10));
    // This strategy would cut the limit in every interval.
    cluster
        .apply(&counts_pipeline("p", "loop: true, rate: 100").replace("mode: advise", "tuner: hill-climb:10"))
        .ok();
    eventually("limits are being cut", || {
        cluster.decisions().into_iter().find(|decision| decision["limits"][0].is_object())
    });
    signal(cluster.pid("cloud-1"), Signal::STOP);
    let unknown = eventually("it says unknown", || {
        cluster.decisions().pop().filter(|decision| decision["trigger"] == "unknown")
    });
    let models = || std::fs::read(cluster.path(".weir/tuner/tuner.state")).unwrap();
    let learned = models();
    std::thread::sleep(std::time::Duration::from_secs(5));
    let (last, since) = (cluster.decisions().pop().unwrap(), models());
    signal(cluster.pid("cloud-1"), Signal::CONT);
    assert!(
        last == unknown && since == learned && unknown["reason"].as_str().unwrap().contains("unknown"),
        "{last:#}"
    );
    eventually("it goes on", || {
        cluster.decisions().pop().filter(|decision| decision["trigger"] != "unknown")
    });
}
