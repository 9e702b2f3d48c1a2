//! Advice, approval, effects, undoing and replay.

use std::{
    io::{BufRead, BufReader},
    time::Duration,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use tonic::Code;
use tonic_types::StatusExt;
use weir_mesh::Dialer;
use weir_proto::v1::{self as pb, analyzer_service_client::AnalyzerServiceClient};

use crate::harness::{
    Cluster, Process, counts_pipeline, eventually, machine, misplaced_pipeline, program, readings, signal,
    weir,
};

fn id(decision: &Value) -> String {
    decision["id"].to_string()
}

fn moves(decision: &Value) -> bool {
    decision["migrations"][0].is_object()
}

#[test]
fn advice_is_approved_once_measured_afterwards_and_replayed_without_an_analyzer() {
    let _machine = machine();
    let mut cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(100, 10));
    let mut follower = Process::spawn(program("weir").args([
        "decisions",
        "--follow",
        "--only",
        "moves",
        "--server",
        &cluster.server,
    ]));
    cluster.apply(&misplaced_pipeline("mode: advise")).ok();
    let old = cluster.decision_when("a move is advised", moves);
    assert_eq!(
        (&old["outcome"], &cluster.pipeline("p")["placement"]["count"]),
        (&json!("advised"), &json!("cloud-1"))
    );

    cluster.apply(&misplaced_pipeline("mode: advise\npause_budget: 5s")).ok();
    cluster.weir(&["approve", &id(&old)]).fails(1, "stale: the pipeline was updated since");
    let advice = cluster.decision_when("it is advised anew", |new| moves(new) && new["id"] != old["id"]);
    assert!(advice["seed"].is_u64() && advice["iterations"].as_u64() > Some(0), "{advice:#}");
    let staying = &advice["alternatives"][0];
    assert!(
        staying["description"] == "move nothing"
            && staying["reason"].as_str().unwrap().contains("WAN traffic"),
        "{advice:#}"
    );

    let approval = cluster.weir(&["approve", &id(&advice)]).ok();
    assert_eq!(
        (&approval["approves"], &cluster.pipeline("p")["placement"]["count"]),
        (&advice["id"], &json!("edge-1"))
    );
    cluster.weir(&["approve", &id(&advice)]).fails(1, "carried out already");
    cluster.weir(&["approve", &id(&approval)]).fails(1, "not advice");
    cluster.weir(&["approve", "99999"]).fails(2, "no decision 99999");

    // Its review outlasts the analyzer.
    signal(cluster.pid("analyzer"), Signal::TERM);
    let mut followed = BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(followed.any(|line| line.starts_with(&format!("#{} p: done", approval["id"]))));
    assert_eq!(follower.0.wait().unwrap().code(), Some(1));
    let told = eventually("its effect is known", || {
        Some(cluster.weir(&["explain", &id(&approval)]).json)
            .filter(|told| told["effect"]["measured"].is_object())
    });
    let wan = |figures: &Value| figures["wan_bytes_per_s"].as_f64().unwrap();
    let (before, predicted, measured) =
        (wan(&told["observed"]), wan(&told["predicted"]), wan(&told["effect"]["measured"]));
    assert!(
        told["effect"]["kind"] == "helped"
            && measured < before / 4.0
            && (0.5..2.0).contains(&(measured / predicted)),
        "{told:#}"
    );
    let titles: Vec<_> =
        told["explanation"].as_array().unwrap().iter().map(|passage| &passage["title"]).collect();
    assert_eq!(titles, ["Why", "What else was considered", "What it cost", "Whether it helped"]);

    let limit = eventually("advice on limits is approved", || {
        let advice = cluster.decisions().into_iter().rfind(|decision| decision["limits"][0].is_object())?;
        Some(cluster.weir(&["approve", &id(&advice)])).filter(|answer| answer.code == 0)
    });
    let change = &limit.json["limits"][0];
    eventually("the limit is in force", || {
        let is_it = |worker: &Value| {
            worker["node"] == change["node"] && worker["limit_millicores"] == change["to_millicores"]
        };
        cluster.pipeline("p")["workers"].as_array()?.iter().any(is_it).then_some(())
    });
    cluster.weir(&["migrate", "p/count", "--to", "edge-2"]).ok();
    cluster.weir(&["drain", "edge-2"]).ok();
    cluster
        .apply(&misplaced_pipeline("mode: advise").replace("name: count,", "name: count, allow: [cloud],"))
        .ok();
    cluster.assert_replayed();

    let backup = cluster.path("backup").display().to_string();
    cluster.weir(&["backup", &backup]).ok();
    cluster.up.end(Signal::TERM);
    for store in [&backup, cluster.directory.path().to_str().unwrap()] {
        let again = weir(&["replay", &id(&approval), "--store", store]).ok();
        assert_eq!(
            (&again["id"], &again["reran"]),
            (&advice["id"], &json!(["tuner", "planner", "analyzer"]))
        );
    }
    weir(&["replay", "1", "--store", cluster.path("in.jsonl").to_str().unwrap()]).fails(2, "not a database");

    // A record that its inputs do not bear out is found out.
    let mut forged = std::fs::read(&backup).unwrap();
    while let Some(at) = forged.windows(9).position(|bytes| bytes == b"plan take") {
        forged[at..at + 9].copy_from_slice(b"PLAN TAKE");
    }
    std::fs::write(&backup, forged).unwrap();
    let again = weir(&["replay", &id(&advice), "--store", &backup]);
    assert_eq!((again.code, &again.json["same"]), (1, &json!(false)));
}

#[test]
fn a_move_that_makes_things_worse_is_undone_and_not_repeated_and_a_manual_one_holds() {
    // It has to be on time before the move, and late in every interval after it.
    let _machine = crate::harness::whole_machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(100, 10));
    let settings = "slo: {p95: 200ms}\ncpu_limit: {min: 500m, max: 500m}";
    cluster
        .apply(
            &misplaced_pipeline(settings).replace("name: count,", "name: count, allow: [edge-2, cloud-1],"),
        )
        .ok();
    let moved =
        cluster.decision_when("it has moved", |decision| moves(decision) && decision["outcome"] == "done");

    // A noisy neighbour, emulated: the new worker is stopped for most of each half second.
    let workers = cluster.pipeline("p")["workers"].clone();
    let worker = workers.as_array().unwrap().iter().find(|worker| worker["node"] == "edge-2").unwrap();
    let pid = rustix::process::Pid::from_raw(worker["pid"].as_i64().unwrap() as i32).unwrap();
    let undo = eventually("the move is undone", || {
        let _ = rustix::process::kill_process(pid, Signal::STOP);
        std::thread::sleep(Duration::from_millis(400));
        let _ = rustix::process::kill_process(pid, Signal::CONT);
        cluster
            .decisions()
            .into_iter()
            .find(|decision| decision["trigger"] == "regression" && decision["outcome"] == "done")
    });
    assert_eq!((&undo["undoes"], &undo["migrations"][0]["to"]), (&moved["id"], &json!("cloud-1")));
    let moved = cluster.decision_when("the move says so", |decision| decision["undone_by"] == undo["id"]);
    assert_eq!(moved["effect"]["kind"], "worse");
    cluster.decision_when("the planner has been asked again, without that node", |decision| {
        decision["alternatives"].to_string().contains("made things worse")
            && decision["outcome"] == "no-action"
    });
    let count = cluster.operator_when("p", "count", "it is back", |count| count["node"] == "cloud-1");
    assert!(count["avoids"]["edge-2"].is_string());
    cluster.assert_replayed();

    // The loop would move it to edge-1 at once, if it were not held.
    cluster.weir(&["migrate", "p/count", "--to", "cloud-1"]).ok();
    cluster.apply(&misplaced_pipeline(settings)).ok();
    cluster.decision_when("the loop leaves it", |decision| {
        decision["reason"].as_str().unwrap().contains("held")
    });
    cluster.weir(&["release", "p/count"]).ok();
    cluster.operator_when("p", "count", "the loop has moved it", |count| count["node"] == "edge-1");
}

#[test]
fn lists_come_in_pages_and_refusals_name_their_fields() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(100, 10));
    for name in ["a", "b", "c"] {
        cluster.apply(&counts_pipeline(name, "follow: true")).ok();
        cluster.weir(&["migrate", &format!("{name}/count"), "--to", "edge-2"]).ok();
    }
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut client = AnalyzerServiceClient::new(Dialer::default().channel(&cluster.server).unwrap());
        let first = client
            .list_pipelines(pb::ListPipelinesRequest { page_size: 2, page_token: String::new() })
            .await
            .unwrap()
            .into_inner();
        client.delete_pipeline(pb::DeletePipelineRequest { name: "a".into() }).await.unwrap();
        let rest = pb::ListPipelinesRequest { page_size: 2, page_token: first.next_page_token };
        let rest = client.list_pipelines(rest).await.unwrap().into_inner();
        let names = first
            .pipelines
            .into_iter()
            .chain(rest.pipelines)
            .map(|status| status.deployment.unwrap().pipeline.unwrap().name);
        assert_eq!((names.collect::<String>(), rest.next_page_token), ("abc".into(), String::new()));

        // A watch from the beginning has each of the moves, in its latest state.
        let filter = pb::DecisionFilter::Moves.into();
        let watch = |resume_token: &str| pb::WatchDecisionsRequest {
            filter,
            resume_token: resume_token.into(),
            ..Default::default()
        };
        let (mut changes, mut seen) = (
            client.watch_decisions(watch("change:0")).await.unwrap().into_inner(),
            std::collections::BTreeSet::new(),
        );
        while seen.len() < 3 {
            let decision = changes.message().await.unwrap().unwrap().decision.unwrap();
            assert_eq!(decision.outcome(), pb::Outcome::Done);
            seen.insert(decision.pipeline);
        }

        let refusals = [
            (
                "page_token",
                client
                    .list_nodes(pb::ListNodesRequest { page_size: 1, page_token: "x".into() })
                    .await
                    .unwrap_err(),
            ),
            (
                "filter",
                client
                    .list_decisions(pb::ListDecisionsRequest { filter: 9, ..Default::default() })
                    .await
                    .unwrap_err(),
            ),
            ("resume_token", client.watch_decisions(watch("change:999999")).await.unwrap_err()),
            ("id", client.get_decision(pb::GetDecisionRequest::default()).await.unwrap_err()),
            ("pipeline", client.migrate_operator(pb::MigrateOperatorRequest::default()).await.unwrap_err()),
        ];
        for (field, refusal) in refusals {
            let violations = refusal.get_details_bad_request().unwrap().field_violations;
            assert_eq!((refusal.code(), &*violations[0].field), (Code::InvalidArgument, field));
        }
        let gone =
            client.explain_pipeline(pb::ExplainPipelineRequest { pipeline: "a".into() }).await.unwrap_err();
        let resource = gone.get_details_resource_info().unwrap();
        assert_eq!(
            (gone.code(), &*resource.resource_type, &*resource.resource_name),
            (Code::NotFound, "pipeline", "a")
        );
    });
}
