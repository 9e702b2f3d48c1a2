//! Metrics, logs, spans, and who may see the pages.

use std::{collections::BTreeSet, net::TcpListener, process::Command};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Cluster, Process, Workspace,
    collector::Collector,
    counts_pipeline, eventually,
    fleet::{Fleet, NODES, SERVICES},
    free_port, get, has, machine, misplaced_pipeline, post, readings, repository, weir,
};

fn query(prometheus: &str, expression: &str) -> Option<Vec<Value>> {
    let (_, body) = get(
        prometheus,
        &format!("/api/v1/query?query={}", utf8_percent_encode(expression, NON_ALPHANUMERIC)),
    )?;
    serde_json::from_str::<Value>(&body).ok()?["data"]["result"].as_array().cloned()
}

#[test]
fn the_alert_rules_pass_promtool() {
    for arguments in [["check", "config", "prometheus.yml"], ["test", "rules", "alerts.test.yml"]] {
        if has("promtool") {
            let output = Command::new("promtool")
                .args(arguments)
                .current_dir(repository().join("deploy/prometheus"))
                .output()
                .unwrap();
            assert!(output.status.success(), "{output:?}");
        }
    }
}

#[test]
fn prometheus_scrapes_every_program_as_a_viewer_and_others_get_no_page() {
    let _machine = machine();
    if !has("prometheus") || !has("curl") {
        return;
    }
    let mut fleet = Fleet::new();
    fleet.use_tls();
    let ca = fleet.own("ca").display().to_string();
    for (role, name) in
        SERVICES.map(|name| ("service", name)).into_iter().chain(NODES.map(|name| ("agent", name)))
    {
        weir(&["certs", "issue", role, name, "--dir", &ca, "--host", "127.0.0.1"]).ok();
    }
    fleet.start_all();
    fleet.write("in.jsonl", &readings(100, 10));
    // No path is that fast, so there is a finding too.
    let pinned = counts_pipeline("p", "loop: true, rate: 100").replace("mode: advise", "slo: {p95: 1us}");
    fleet.apply(&pinned).ok();
    fleet.weir(&["migrate", "p/count", "--to", "edge-2"]).ok();
    fleet.apply(&counts_pipeline("r", "loop: true, rate: 10").replace("key: sensor", "key: sensro")).ok();
    // It has a rollout, and no instance.
    fleet.apply(&format!("for_each: {{kind: nowhere}}\n{}", counts_pipeline("q", "rate: 1"))).ok();

    let (viewer, rules) = (
        fleet.issue("viewer", "prometheus").display().to_string(),
        repository().join("deploy/prometheus/alerts.yml"),
    );
    let settings = format!(
        "global: {{scrape_interval: 1s, evaluation_interval: 1s}}
rule_files: [{rules:?}]
scrape_configs:
  - job_name: weir
    scheme: https
    tls_config: {{ca_file: {viewer}/ca.pem, cert_file: {viewer}/cert.pem, key_file: {viewer}/key.pem}}
    static_configs: [{{targets: {:?}}}]",
        fleet.addresses.values().collect::<Vec<_>>()
    );
    let address = format!("127.0.0.1:{}", free_port());
    let _prometheus = Process::spawn(Command::new("prometheus").args([
        format!("--config.file={}", fleet.write("prometheus.yml", &settings)),
        format!("--storage.tsdb.path={}", fleet.own("prometheus").display()),
        format!("--web.listen-address={address}"),
        "--log.level=error".to_owned(),
    ]));
    let text = std::fs::read_to_string(rules).unwrap();
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let in_rules = words.filter(|word| word.starts_with("weir_")).map(str::to_owned);
    let expected = [
        "count(up == 1) == 8",
        "count(weir_build_info) == 8",
        "count(process_cpu_seconds_total > 0) == 8",
        "weir_monitor_nodes == 4",
        "weir_tuner_pipelines == 2",
        "weir_planner_searches",
        "sum(weir_agent_attached) == 4",
        "weir_agent_worker_events_total{node='edge-2',pipeline='p'} > 0",
        "weir_migrations_total{result='done'} == 1",
        "weir_migration_pause_seconds_count == 1",
        "weir_pipeline_latency_p95_seconds{sink='out',priority='medium'} > weir_pipeline_objective_seconds",
        "weir_grpc_calls_total{side='server',method='weir.v1.TunerService/Tune',code='Ok'} > 0",
        "ALERTS{alertname='WeirPipelineLate',pipeline='p'}",
        "ALERTS{alertname='WeirMostRecordsRejected',pipeline='r',operator='count'}",
        "weir_pipeline_rejection_reason{reason=~'.*sensro.*'}",
    ];
    for expression in expected.map(str::to_owned).into_iter().chain(in_rules) {
        eventually(&format!("Prometheus has {expression}"), || query(&address, &expression)?.pop());
    }

    let status_for = |identity: Option<&str>, path: &str| {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--noproxy",
            "*",
            "--output",
            "/dev/null",
            "--write-out",
            "%{http_code}",
            "--cacert",
            &format!("{ca}/ca.pem"),
        ]);
        curl.args(identity.iter().flat_map(|name| {
            ["--cert".into(), format!("{ca}/{name}/cert.pem"), "--key".into(), format!("{ca}/{name}/key.pem")]
        }));
        String::from_utf8(curl.arg(format!("https://{}{path}", fleet.server)).output().unwrap().stdout)
            .unwrap()
    };
    for path in ["/", "/metrics", "/api/GetStatus"] {
        let identities = [Some("prometheus"), Some("ops"), Some("edge-1"), Some("tuner"), None];
        assert_eq!(
            identities.map(|identity| status_for(identity, path)),
            ["200", "200", "403", "403", "403"],
            "{path}"
        );
    }
}

#[test]
fn a_browser_can_only_read_and_only_from_this_machines_name() {
    let _machine = machine();
    let cluster = Cluster::start();
    let server = cluster.server.as_str();
    assert_eq!(cluster.started["dashboard"], format!("http://{server}/"));
    let (head, page) = get(server, "/").unwrap();
    assert!(
        head.contains("content-security-policy: default-src 'none'") && page.contains("<title>"),
        "{head}"
    );
    let status: Value = serde_json::from_str(&get(server, "/api/GetStatus").unwrap().1).unwrap();
    assert_eq!(status["nodes"][0]["state"], "NODE_STATE_READY");
    for (path, code) in [
        ("/api/DrainNode?request=%7B%22node%22:%22edge-1%22%7D", "404"),
        ("/api/GetBackup", "404"),
        ("/api/GetStatus?request=%7B", "400"),
        ("/api/GetDecision?request=%7B%22id%22:5%7D", "404"),
        ("/..%2Fweir.db", "404"),
    ] {
        assert_eq!(&get(server, path).unwrap().0[9..12], code, "{path}");
    }
    // That helper calls the server `test`.
    assert_eq!(post(server, "GET /api/GetStatus HTTP/1.1", ""), Some(403));
    let call = format!(
        "POST /weir.v1.AnalyzerService/DrainNode HTTP/1.1\r\nHost: {server}\r\nContent-Type: application/grpc"
    );
    assert_eq!(post(server, &call, "\0\0\0\0\x08\n\x06edge-1"), Some(405));
    assert_eq!(cluster.weir(&["status"]).ok()["nodes"][1]["state"], "ready");
}

#[test]
fn with_a_collector_that_hangs_decisions_go_on_and_keep_their_spans_and_logs_name_their_trace() {
    let _machine = machine();
    let hanging = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut fleet = Fleet::new();
    for (before, _) in fleet.commands.values_mut() {
        let endpoint = format!("OTEL_EXPORTER_OTLP_ENDPOINT=http://{}", hanging.local_addr().unwrap());
        // Its queue is full at once, and an export would wait for longer than this test does.
        let settings = [
            "OTEL_BSP_MAX_QUEUE_SIZE=2",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1",
            "OTEL_EXPORTER_OTLP_TIMEOUT=3600000",
        ];
        *before = ["env", "WEIR_LOG_FORMAT=json", &endpoint]
            .into_iter()
            .chain(settings)
            .map(str::to_owned)
            .collect();
    }
    fleet.start_all();
    fleet.write("in.jsonl", &readings(100, 10));
    fleet.apply(&misplaced_pipeline("")).ok();
    let moved = fleet.decision_when("it has moved", |decision| {
        decision["outcome"] == "done" && decision["migrations"][0].is_object()
    });
    let _never_answered = hanging.accept().unwrap();

    let wanted = "weir-analyzer decision, weir-monitor weir.v1.MonitorService/GetSnapshot, weir-tuner weir.v1.TunerService/Tune, \
                  weir-planner weir.v1.PlannerService/Plan, weir-analyzer migration.commit, weir-agent agent.pause_and_send, weir-agent agent.resume";
    let has_its_spans = |fleet: &Fleet| {
        let told = fleet.weir(&["explain", &moved["id"].to_string()]).ok();
        let text = |span: &Value, key| span[key].as_str().unwrap().to_owned();
        let names: Vec<_> = told["spans"]
            .as_array()
            .unwrap()
            .iter()
            .map(|span| format!("{} {}", text(span, "service"), text(span, "name")))
            .collect();
        wanted.split(", ").all(|name| names.iter().any(|own| own == name))
    };
    eventually("its spans have come", || has_its_spans(&fleet).then_some(()));
    fleet.end("analyzer", Signal::TERM);
    fleet.start("analyzer");
    assert!(has_its_spans(&fleet));

    let lines = |name: &str| {
        fleet.log(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>()
    };
    let logged = lines("analyzer").into_iter().find(|line| line["decision"] == moved["id"]).unwrap();
    assert_eq!([&logged["trace_id"], &logged["message"]], [&moved["trace_id"], &moved["headline"]]);
    assert!(lines("edge-1").iter().any(|line| line["service"] == "weir-agent" && line["level"] == "WARN"));
}

#[test]
fn under_weir_up_each_program_keeps_its_own_name() {
    let _machine = machine();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (collector, endpoint) = Collector::start(&runtime);
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint),
        ("OTEL_SERVICE_NAME", "plant"),
        ("OTEL_BSP_SCHEDULE_DELAY", "100"),
    ];
    let cluster = Cluster::start_in(Workspace::new(), |up| _ = up.envs(variables));
    cluster.write("in.jsonl", &readings(100, 10));
    cluster
        .apply(&counts_pipeline("p", "loop: true, rate: 100").replace("mode: advise", "tuner: static:300"))
        .ok();
    let limited = cluster.decision_when("a limit is set", |decision| decision["limits"][0].is_object());
    let services = || {
        collector
            .trace(limited["trace_id"].as_str().unwrap())
            .into_iter()
            .map(|span| span.service)
            .collect::<BTreeSet<_>>()
    };
    eventually("four programs have sent spans", || {
        services().iter().eq(["weir-agent", "weir-analyzer", "weir-monitor", "weir-tuner"]).then_some(())
    });
}

#[test]
fn traces_arrive_over_either_protocol_with_or_without_tls_and_gzip() {
    let _machine = machine();
    let (runtime, mut fleet) = (tokio::runtime::Runtime::new().unwrap(), Fleet::new());
    fleet.write_certificates();
    let (collector, plain) = crate::harness::collector::Collector::start(&runtime);
    let secure = crate::harness::collector::Collector::behind_tls(&runtime, &plain, &fleet);
    let ca = fleet.path("ca.pem").display().to_string();
    for protocol in ["grpc", "http/protobuf"] {
        for (endpoint, more) in [(&plain, "COMPRESSION=gzip"), (&secure, &format!("CERTIFICATE={ca}"))] {
            let settings = [format!("PROTOCOL={protocol}"), format!("ENDPOINT={endpoint}"), more.to_owned()]
                .map(|setting| format!("OTEL_EXPORTER_OTLP_{setting}"));
            fleet.commands.get_mut("analyzer").unwrap().0 = [&["env".to_owned()], &settings[..]].concat();
            fleet.start("analyzer");
            fleet.weir(&["status"]).ok();
            fleet.end("analyzer", rustix::process::Signal::TERM);
            assert!(collector.take().iter().any(|span| span.name.ends_with("GetStatus")), "{settings:?}");
        }
    }
}
