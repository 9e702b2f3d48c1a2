//! Each program on its own, as a platform team would deploy it.

use std::collections::BTreeSet;

use rustix::process::Signal;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};
use weir_mesh::{Channel, Dialer};
use weir_proto::v1::{
    self as pb, planner_service_client::PlannerServiceClient, tuner_service_client::TunerServiceClient,
};

use crate::harness::{
    Cluster, Process, Workspace, collector::Collector, counts_pipeline, eventually, machine,
    misplaced_pipeline, program, readings, skip,
};

/// Ports that were free a moment ago. A start order needs them known beforehand.
fn free_addresses<const N: usize>() -> [String; N] {
    std::array::from_fn(|_| format!("127.0.0.1:{}", crate::harness::free_port()))
}

fn channel(address: &str) -> Channel {
    Dialer::default().channel(address).unwrap()
}

/// Once it is healthy, the Weir services that it lists by reflection.
async fn services_at(address: &str) -> Option<Vec<String>> {
    let health = HealthClient::new(channel(address)).check(HealthCheckRequest::default()).await.ok()?;
    assert_eq!(health.get_ref().status(), ServingStatus::Serving);
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut answers = ServerReflectionClient::new(channel(address))
        .server_reflection_info(tokio_stream::iter([request]))
        .await
        .unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) =
        answers.get_mut().message().await.unwrap()?.message_response
    else {
        panic!()
    };
    Some(
        list.service
            .iter()
            .filter_map(|service| service.name.strip_prefix("weir.v1."))
            .map(str::to_owned)
            .collect(),
    )
}

#[test]
fn programs_started_backwards_find_each_other_and_one_trace_holds_a_decision() {
    let _machine = machine();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (collector, endpoint) = Collector::start(&runtime);
    let [analyzer, monitor, planner, tuner, edge, cloud] = free_addresses();
    let workspace = Workspace { server: analyzer.clone(), ..Workspace::new() };
    let start = |name: &str, address: &str, arguments: &str, services: &[&str]| {
        let mut command = program(name);
        command
            .args(["--listen", address])
            .args(arguments.split_whitespace())
            .current_dir(workspace.directory.path());
        command
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)
            .env("OTEL_BSP_SCHEDULE_DELAY", "100")
            .env("WEIR_LOG", "error");
        let process = Process::spawn(&mut command);
        assert_eq!(eventually("it is healthy", || runtime.block_on(services_at(address))), services);
        process
    };
    let agent = |site: &str, address| {
        let control = format!("--analyzer {analyzer} --monitor {monitor} --report-interval 500ms");
        let own =
            format!("--name {site}-1 --site {site} --site-kind {site} --data-dir {site} --allow-path .");
        start("weir-agent", address, &format!("{control} {own}"), &["PeerService", "FileService"])
    };
    let mut processes = vec![agent("edge", &edge), agent("cloud", &cloud)];
    let peers =
        format!("--monitor {monitor} --planner {planner} --tuner {tuner} --interval 1s --data-dir store");
    processes.push(start(
        "weir-analyzer",
        &analyzer,
        &peers,
        &["AccessService", "AnalyzerService", "ControlService", "FileService", "EnrolmentService"],
    ));

    // Events flow before the other three exist.
    eventually("both agents have attached", || workspace.weir(&["status"]).ok()["nodes"].get(1).cloned());
    workspace.write("in.jsonl", &readings(100, 10));
    workspace.apply(&misplaced_pipeline("")).ok();
    workspace.wait_for_lines("p.jsonl", 10);
    assert!(workspace.weir(&["status"]).ok()["warnings"][0].as_str().unwrap().contains("monitor"));
    processes.push(start("weir-tuner", &tuner, "", &["TunerService", "RevocationService"]));
    processes.push(start("weir-planner", &planner, "", &["PlannerService", "RevocationService"]));
    processes.push(start("weir-monitor", &monitor, "", &["MonitorService", "RevocationService"]));

    let done = |kind: &str| {
        workspace
            .decisions()
            .into_iter()
            .find(|decision| decision["outcome"] == "done" && decision[kind][0].is_object())
    };
    let [moved, limited] =
        ["migrations", "limits"].map(|kind| eventually("the loop has acted", || done(kind)));
    for process in &mut processes {
        assert!(process.end(Signal::TERM).success());
    }
    let start = "weir-analyzer decision, weir-monitor weir.v1.MonitorService/GetSnapshot, weir-tuner weir.v1.TunerService/Tune";
    let of_a_move = "weir-planner weir.v1.PlannerService/Plan, weir-analyzer migration.prepare, weir-analyzer migration.transfer, \
                     weir-analyzer migration.commit, weir-analyzer migration.resume, weir-agent agent.prepare, \
                     weir-agent agent.pause_and_send, weir-agent agent.restore, weir-agent agent.resume";
    for (decision, rest) in [(moved, of_a_move), (limited, "weir-agent agent.set_limit")] {
        let spans = collector.trace(decision["trace_id"].as_str().unwrap());
        let names: BTreeSet<String> =
            spans.iter().map(|span| format!("{} {}", span.service, span.name)).collect();
        assert!(start.split(", ").chain(rest.split(", ")).all(|name| names.contains(name)), "{names:#?}");
        let roots = spans.iter().filter(|span| spans.iter().all(|other| other.id != span.parent));
        assert_eq!(roots.map(|span| span.name.as_str()).collect::<Vec<_>>(), ["decision"]);
        let standard = [
            "rpc.system",
            "rpc.service",
            "rpc.method",
            "rpc.grpc.status_code",
            "server.address",
            "server.port",
        ];
        for call in spans.iter().filter(|span| span.name.starts_with("weir.v1.")) {
            assert!(
                standard.iter().all(|name| call.attribute_names.iter().any(|own| own == name)),
                "{call:?}"
            );
        }
    }
}

#[test]
fn the_tuner_and_the_planner_serve_on_their_own() {
    let _machine = machine();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let [tuner, planner] = free_addresses();
    let _processes = [("weir-tuner", &tuner), ("weir-planner", &planner)].map(|(name, address)| {
        let process = Process::spawn(program(name).args(["--listen", address]));
        eventually("it is healthy", || runtime.block_on(services_at(address)));
        process
    });
    runtime.block_on(async {
        let worker = pb::TuneWorker {
            node: "gw".into(),
            limit_millicores: 300,
            used_millicores: 300.0,
            backlog_events: 7000.0,
            ..Default::default()
        };
        let starved = pb::TunePipeline {
            name: "p".into(),
            slo_p95_ms: 200.0,
            events_per_second: 1000.0,
            workers: vec![worker],
            ..Default::default()
        };
        let nodes = vec![pb::TuneNode { name: "gw".into(), capacity_millicores: 2000 }];
        let request = pb::TuneRequest { interval_seconds: 10.0, nodes, pipelines: vec![starved] };
        assert_eq!(
            TunerServiceClient::new(channel(&tuner)).tune(request).await.unwrap().get_ref().limits[0]
                .millicores,
            2000
        );

        let refusal =
            PlannerServiceClient::new(channel(&planner)).plan(pb::PlanRequest::default()).await.unwrap_err();
        assert!(
            refusal.code() == tonic::Code::InvalidArgument && refusal.message().contains("no nodes"),
            "{refusal}"
        );

        // More callers than the planner has room for ask for an hour's search, and leave.
        let lan = Some(pb::Lan { latency_seconds: Some(0.001), bandwidth_bps: Some(1e9) });
        let node = |name: &str| pb::Node {
            name: name.into(),
            site: "s".into(),
            memory_bytes: Some(1e9),
            ..Default::default()
        };
        let scenario = Some(pb::Scenario {
            sites: vec![pb::Site {
                name: "s".into(),
                kind: pb::SiteKind::Edge.into(),
                lan,
                ..Default::default()
            }],
            nodes: vec![node("a"), node("b")],
            operators: vec![pb::Operator {
                name: "o".into(),
                rate: Some(1.0),
                event_size_bytes: Some(1.0),
                ..Default::default()
            }],
            ..Default::default()
        });
        let endless = pb::PlanRequest { scenario, time_limit_seconds: Some(3600.0), ..Default::default() };
        let mut hasty =
            PlannerServiceClient::new(channel(&planner).with_deadline(std::time::Duration::from_millis(100)));
        for _ in 0..20 {
            assert_ne!(hasty.plan(endless.clone()).await.unwrap_err().code(), tonic::Code::ResourceExhausted);
        }
        for algorithm in 1..=6 {
            let request = pb::PlanRequest { algorithm, iterations: Some(10), ..endless.clone() };
            let plan = PlannerServiceClient::new(channel(&planner)).plan(request).await.unwrap();
            assert_eq!(plan.get_ref().verdict(), pb::Verdict::Feasible);
        }
    });
}

#[test]
fn plaintext_beyond_loopback_has_to_be_asked_for() {
    let output = program("weir-tuner").args(["--listen", "0.0.0.0:0"]).output().unwrap();
    assert!(
        output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("--insecure")
    );
}

#[test]
fn a_gateway_whose_clock_is_ahead_or_behind_or_steps_reports_true_latencies() {
    let _machine = machine();
    // Wall clocks are never read, so it is the monotonic one that is shifted.
    let shifted = |seconds: i32| {
        let mut unshare = std::process::Command::new("unshare");
        unshare.args(["--time", &format!("--monotonic={seconds}")]);
        unshare
    };
    if !shifted(5).arg("true").output().is_ok_and(|output| output.status.success()) {
        return skip("it needs root, and `unshare` with time namespaces");
    }
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(100, 10));
    let [address] = free_addresses();
    for seconds in [5, -5, 60] {
        let mut agent = shifted(seconds);
        agent.arg(program("weir-agent").get_program()).args([
            "--name",
            "a-skewed",
            "--site",
            "edge",
            "--report-interval",
            "500ms",
        ]);
        agent.args([
            "--listen",
            &address,
            "--analyzer",
            &cluster.server,
            "--monitor",
            cluster.address("monitor"),
        ]);
        let _agent = Process::spawn(
            agent
                .args(["--data-dir", "skewed", "--allow-path", "."])
                .current_dir(cluster.path(""))
                .env("WEIR_WORKER_USER", "root")
                .env("WEIR_LOG", "error"),
        );
        let is_ready = |node: &serde_json::Value| node["name"] == "a-skewed" && node["state"] == "ready";
        eventually("it has attached", || {
            cluster.weir(&["status"]).ok()["nodes"].as_array()?.iter().any(is_ready).then_some(())
        });
        for (name, from, to) in [("from", "a-skewed", "edge-2"), ("to", "edge-2", "a-skewed")] {
            cluster
                .apply(
                    &counts_pipeline(name, "loop: true, rate: 100")
                        .replace("edge-1", from)
                        .replace("cloud-1", to),
                )
                .ok();
            cluster
                .wait_for_lines(&format!("{name}.jsonl"), cluster.lines_of(&format!("{name}.jsonl")) + 300);
            let p95_ms = eventually("it has reported", || cluster.pipeline(name)["p95_ms"].as_f64());
            assert!(p95_ms > 0.05 && p95_ms < 1000.0, "{p95_ms} ms {name} a clock that is {seconds} s off");
        }
    }
}
