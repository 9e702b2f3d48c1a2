//! Calls every method and page as every kind of caller. A method that has no row here fails the test.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use http_body_util::{BodyExt, Full};
use prost::{Message, bytes::Bytes};
use prost_reflect::{DescriptorPool, DynamicMessage};
use serde_json::{Value, json};
use tonic::{Code, body::Body};
use tower::ServiceExt;
use weir_mesh::{Channel, Dialer, Role, tls::TlsArgs};

use crate::{
    harness::{counts_pipeline, fleet::Fleet, machine, readings},
    teams::provide,
};

/// Each is a name, and a role with its flags. The pipeline `veiled` is team a's, and runs at both sites.
const CERTIFICATES: [(&str, &str); 15] = [
    ("revoked", "admin"),
    ("admin", "admin"),
    ("viewer", "viewer"),
    ("scraper", "scraper"),
    ("a-admin", "admin --team a"),
    ("a-viewer", "viewer --team a"),
    ("b-admin", "admin --team b"),
    ("b-viewer", "viewer --team b"),
    ("edge-admin", "admin --sites site=edge"),
    ("an-analyzer", "analyzer"),
    ("a-monitor", "monitor"),
    ("a-planner", "planner"),
    ("a-tuner", "tuner"),
    ("service", "service"),
    ("gateway", "agent"),
];
/// These callers come with a token too, which counts at the analyzer alone.
const TOKENS: [&str; 6] = ["revoked", "admin", "scraper", "a-admin", "b-viewer", "edge-admin"];

const ADMINS: &str = "admin a-admin b-admin edge-admin";
const PEOPLE: &str = "admin a-admin b-admin edge-admin viewer a-viewer b-viewer";
const READERS: &str = "admin viewer a-admin a-viewer";
const OWNERS: &str = "admin a-admin";
const STEERERS: &str = "admin an-analyzer service";
const WATCHERS: &str = "admin viewer an-analyzer service";
const EVERYBODY: &str = "*";

/// Each row has a server, a method or a page, a request, and all who are to get through.
fn table(decision: u64) -> Vec<(&'static str, &'static str, Value, String)> {
    let (named, of) = (json!({"name": "veiled"}), json!({"pipeline": "veiled"}));
    let pipeline = json!({"name": "veiled", "team": "a"});
    let all_known = format!("{PEOPLE} an-analyzer a-monitor a-planner a-tuner service gateway");
    let planners = format!("{PEOPLE} an-analyzer service");
    let rows: Vec<(&str, &str, Value, &str)> = vec![
        ("analyzer", "AnalyzerService/ApplyPipeline", json!({"pipeline": pipeline, "dryRun": true}), OWNERS),
        ("analyzer", "AnalyzerService/Apply", json!({"pipelines": [pipeline], "dryRun": true}), OWNERS),
        ("analyzer", "AnalyzerService/Apply", json!({"fleet": {}, "dryRun": true}), "admin"),
        ("analyzer", "AnalyzerService/GetRollout", named.clone(), READERS),
        ("analyzer", "AnalyzerService/Rollback", named, OWNERS),
        (
            "analyzer",
            "AnalyzerService/InviteNode",
            json!({"name": "new", "site": "edge"}),
            "admin edge-admin",
        ),
        ("analyzer", "AnalyzerService/InviteNode", json!({"name": "new", "site": "cloud"}), "admin"),
        ("analyzer", "AnalyzerService/RemoveNode", json!({"name": "edge-1"}), "admin edge-admin"),
        ("analyzer", "AnalyzerService/RemoveNode", json!({"name": "cloud-1"}), "admin"),
        (
            "analyzer",
            "AnalyzerService/DrainNode",
            json!({"node": "edge-1", "undo": true}),
            "admin edge-admin",
        ),
        ("analyzer", "AnalyzerService/DrainNode", json!({"node": "cloud-1", "undo": true}), "admin"),
        ("analyzer", "AnalyzerService/DeletePipeline", json!({"name": "doomed"}), OWNERS),
        ("analyzer", "AnalyzerService/GetStatus", json!({}), PEOPLE),
        ("analyzer", "AnalyzerService/GetStatus", of.clone(), READERS),
        ("analyzer", "AnalyzerService/ListNodes", json!({}), PEOPLE),
        ("analyzer", "AnalyzerService/ListPipelines", json!({}), PEOPLE),
        ("analyzer", "AnalyzerService/ExplainPipeline", of.clone(), READERS),
        ("analyzer", "AnalyzerService/GetHistory", of.clone(), READERS),
        ("analyzer", "AnalyzerService/GetSavings", json!({}), PEOPLE),
        ("analyzer", "AnalyzerService/GetSavings", of.clone(), READERS),
        ("analyzer", "AnalyzerService/GetScenario", json!({}), "admin viewer"),
        ("analyzer", "AnalyzerService/GetScenario", of.clone(), READERS),
        (
            "analyzer",
            "AnalyzerService/MigrateOperator",
            json!({"pipeline": "veiled", "operator": "in", "to": "edge-2"}),
            OWNERS,
        ),
        (
            "analyzer",
            "AnalyzerService/ReleaseOperator",
            json!({"pipeline": "veiled", "operator": "count"}),
            OWNERS,
        ),
        ("analyzer", "AnalyzerService/ListDecisions", json!({}), PEOPLE),
        ("analyzer", "AnalyzerService/GetDecision", json!({"id": decision}), READERS),
        (
            "analyzer",
            "AnalyzerService/GetDecision",
            json!({"id": decision, "withInputs": true}),
            "admin viewer",
        ),
        ("analyzer", "AnalyzerService/WatchDecisions", json!({"resumeToken": "change:0"}), PEOPLE),
        ("analyzer", "AnalyzerService/ApproveDecision", json!({"id": decision}), OWNERS),
        (
            "analyzer",
            "AnalyzerService/TailEvents",
            json!({"pipeline": "veiled", "tap": {"operator": "count"}}),
            READERS,
        ),
        ("analyzer", "AnalyzerService/GetLogs", of.clone(), READERS),
        (
            "analyzer",
            "AnalyzerService/GetState",
            json!({"pipeline": "veiled", "query": {"operator": "count"}}),
            READERS,
        ),
        ("analyzer", "AnalyzerService/ListDeadLetters", of.clone(), READERS),
        ("analyzer", "AnalyzerService/RedriveDeadLetters", of.clone(), OWNERS),
        ("analyzer", "AnalyzerService/PausePipeline", json!({"pipeline": "veiled", "resume": true}), OWNERS),
        ("analyzer", "AnalyzerService/ReadPipeline", json!({}), PEOPLE),
        ("analyzer", "AnalyzerService/GetBackup", json!({}), "admin"),
        ("analyzer", "AccessService/GetIdentity", json!({}), PEOPLE),
        ("analyzer", "AccessService/SignIn", json!({}), EVERYBODY),
        (
            "analyzer",
            "AccessService/CreateToken",
            json!({"name": "", "grant": {"right": "RIGHT_VIEWER"}}),
            ADMINS,
        ),
        ("analyzer", "AccessService/Revoke", json!({"key": "0".repeat(64)}), "admin"),
        ("analyzer", "AccessService/SetGroup", json!({"group": {"name": "g"}}), "admin"),
        ("analyzer", "AccessService/SetTeam", json!({"team": {"name": "a"}}), "admin"),
        ("analyzer", "AccessService/ListAccess", json!({}), PEOPLE),
        ("analyzer", "AccessService/ListAudit", json!({}), PEOPLE),
        ("analyzer", "EnrolmentService/GetAuthorities", json!({}), EVERYBODY),
        ("analyzer", "EnrolmentService/Enrol", json!({}), EVERYBODY),
        ("analyzer", "ControlService/Attach", json!({}), "gateway"),
        ("analyzer", "ControlService/Show", json!({}), "gateway"),
        ("analyzer", "ControlService/WatchLead", json!({}), "gateway"),
        ("analyzer", "FileService/FindMissingFiles", json!({}), ADMINS),
        ("analyzer", "FileService/PutFile", json!({}), ADMINS),
        ("analyzer", "FileService/GetFile", json!({}), "admin"),
        ("analyzer", "grpc.health.v1.Health/Check", json!({}), &all_known),
        ("analyzer", "grpc.reflection.v1.ServerReflection/ServerReflectionInfo", json!({}), &all_known),
        ("analyzer", "/", json!({}), PEOPLE),
        ("analyzer", "/main.js", json!({}), PEOPLE),
        ("analyzer", "/login", json!({}), EVERYBODY),
        ("analyzer", "/logout", json!({}), EVERYBODY),
        ("analyzer", "/login/callback?state=1.x", json!({}), EVERYBODY),
        ("analyzer", "/metrics", json!({}), "admin viewer scraper"),
        ("analyzer", "/api/GetIdentity", json!({}), PEOPLE),
        ("analyzer", "/api/GetStatus", json!({}), PEOPLE),
        ("analyzer", "/api/ListNodes", json!({}), PEOPLE),
        ("analyzer", "/api/ListPipelines", json!({}), PEOPLE),
        ("analyzer", "/api/ListDecisions", json!({}), PEOPLE),
        ("analyzer", "/api/GetSavings", json!({}), PEOPLE),
        ("analyzer", "/api/GetDecision", json!({"id": decision}), READERS),
        ("analyzer", "/api/ExplainPipeline", of.clone(), READERS),
        ("analyzer", "/api/GetHistory", of.clone(), READERS),
        ("analyzer", "/api/GetRollout", json!({"name": "veiled"}), READERS),
        ("analyzer", "/api/DeletePipeline", json!({"name": "veiled"}), ""),
        // This comes last at the analyzer, since it ends a token.
        ("analyzer", "AccessService/SignOut", json!({}), EVERYBODY),
        ("monitor", "MonitorService/Report", json!({"node": "gateway"}), "gateway"),
        ("monitor", "MonitorService/GetSnapshot", json!({}), WATCHERS),
        ("monitor", "MonitorService/SetRevokedKeys", json!({}), STEERERS),
        ("monitor", "/metrics", json!({}), "admin viewer scraper"),
        ("planner", "PlannerService/Evaluate", json!({}), &planners),
        ("planner", "PlannerService/Plan", json!({}), &planners),
        ("planner", "RevocationService/ReplaceRevokedKeys", json!({}), STEERERS),
        ("planner", "/metrics", json!({}), "admin viewer scraper"),
        ("tuner", "TunerService/Tune", json!({}), STEERERS),
        ("tuner", "TunerService/GetModel", json!({}), WATCHERS),
        ("tuner", "TunerService/ExportModels", json!({}), STEERERS),
        ("tuner", "TunerService/ImportModels", json!({"model": "/w=="}), STEERERS),
        ("tuner", "/metrics", json!({}), "admin viewer scraper"),
        ("edge-1", "PeerService/Exchange", json!({}), "gateway"),
        ("edge-1", "PeerService/Relay", json!({}), "gateway"),
        ("edge-1", "FileService/GetFile", json!({}), "admin"),
        ("edge-1", "/metrics", json!({}), "admin viewer scraper"),
    ];
    rows.into_iter()
        .map(|(server, path, request, callers)| (server, path, request, callers.to_owned()))
        .collect()
}

/// Returns the start of the answer, or `None` if the caller is refused or told that there is no such thing.
async fn ask(contracts: &DescriptorPool, channel: Channel, path: &str, request: &Value) -> Option<Vec<u8>> {
    let request = match path.split_once('/').filter(|(service, _)| !service.is_empty()) {
        None if path.starts_with("/api") => {
            let query = percent_encoding::utf8_percent_encode(
                &request.to_string(),
                percent_encoding::NON_ALPHANUMERIC,
            )
            .to_string();
            http::Request::get(format!("{path}?request={query}")).body(Body::empty())
        }
        None => http::Request::get(path).body(Body::empty()),
        Some((service, name)) => {
            let own = contracts.get_service_by_name(&format!("weir.v1.{service}"));
            let input =
                own.as_ref().map(|own| own.methods().find(|method| method.name() == name).unwrap().input());
            let message = input
                .map(|input| DynamicMessage::deserialize(input, request).unwrap().encode_to_vec())
                .unwrap_or_default();
            let frame = [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat();
            let service = own.as_ref().map_or(service, |own| own.full_name());
            let post =
                http::Request::post(format!("/{service}/{name}")).header("content-type", "application/grpc");
            post.body(Body::new(Full::new(Bytes::from(frame))))
        }
    };
    let (head, mut body) =
        channel.with_deadline(Duration::from_secs(60)).oneshot(request.unwrap()).await.ok()?.into_parts();
    let status = tonic::Status::from_header_map(&head.headers).unwrap_or(tonic::Status::ok(""));
    assert!(![Code::Unimplemented, Code::Internal].contains(&status.code()), "{path}: {status}");
    let is_refused = [401, 403, 404].contains(&head.status.as_u16())
        || [Code::PermissionDenied, Code::Unauthenticated, Code::NotFound].contains(&status.code());
    let mut answer = Vec::new();
    while let Ok(Some(Ok(frame))) = tokio::time::timeout(Duration::from_millis(100), body.frame()).await
        && answer.len() < 1 << 16
    {
        answer.extend(frame.into_data().unwrap_or_default());
        if path.ends_with("TailEvents") {
            break;
        }
    }
    (!is_refused).then_some(answer)
}

#[test]
fn every_method_has_a_row() {
    let contracts = DescriptorPool::decode(weir_proto::FILE_DESCRIPTOR_SET).unwrap();
    let listed: BTreeSet<_> = table(1).into_iter().map(|(_, path, ..)| path).collect();
    // Users' programs, engines, sources and sinks serve these, on sockets that know nothing of roles.
    for service in contracts.services().filter(|own| {
        !["OperatorService", "EngineService", "PublishService", "SubscribeService"].contains(&own.name())
    }) {
        for method in service.methods() {
            assert!(
                listed.contains(&*format!("{}/{}", service.name(), method.name())),
                "{} has no row",
                method.full_name()
            );
        }
    }
}

#[test]
fn each_kind_of_caller_gets_just_what_its_role_allows_from_a_leader_and_through_a_standby() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.variables.remove("WEIR_NO_RELAY");
    let has_standby = fleet.use_postgres();
    fleet.use_tls();
    fleet.start_all();
    provide(&fleet, "a", "in.jsonl", &readings(100, 10));
    let apply = |name| fleet.apply(&(counts_pipeline(name, "loop: true, rate: 20") + "team: a")).ok();
    apply("veiled");
    fleet.weir(&["migrate", "veiled/count", "--to", "edge-2"]).ok();
    let rows = table(
        fleet.decision_when("it is on record", |own| own["trigger"] == "manual")["id"].as_u64().unwrap(),
    );
    let identities: Vec<PathBuf> = CERTIFICATES.iter().map(|(name, role)| fleet.issue(role, name)).collect();
    fleet.weir(&["revoke", identities[0].to_str().unwrap()]).ok();

    let (runtime, contracts) = (
        tokio::runtime::Runtime::new().unwrap(),
        DescriptorPool::decode(weir_proto::FILE_DESCRIPTOR_SET).unwrap(),
    );
    let (_entered, authorities) = (runtime.enter(), std::fs::read_to_string(fleet.own("ca/ca.pem")).unwrap());
    let analyzers = if has_standby { fleet.leader().to_vec() } else { vec!["analyzer"] };
    let mut wrong = Vec::new();
    let mut check = |caller: &str, server: &str, channel: Channel, has_token: bool| {
        for (_, path, request, allowed) in rows.iter().filter(|row| server.starts_with(row.0)) {
            if request["name"] == "doomed" && fleet.pipeline("doomed").is_null() {
                apply("doomed");
            }
            let call = || runtime.block_on(ask(&contracts, channel.clone(), path, request));
            // A server cuts a revoked key's connection, and with it any call that is open.
            let answer = call().or_else(|| (caller == "revoked").then(call)?);
            // A token for automation makes no other.
            let is_barred = has_token && (caller == "revoked" || path.ends_with("CreateToken"));
            let is_allowed =
                !is_barred && (allowed == EVERYBODY || allowed.split(' ').any(|own| own == caller));
            let may_see =
                READERS.split(' ').chain(WATCHERS.split(' ')).chain(["scraper"]).any(|own| own == caller);
            let has_seen = answer.iter().any(|answer| answer.windows(6).any(|bytes| bytes == b"veiled"));
            if answer.is_some() != is_allowed || (has_seen && !may_see) {
                wrong.push(format!(
                    "{caller} at {server}: {path} {request}: {:?}",
                    answer.map(|own| String::from_utf8_lossy(&own).into_owned())
                ));
            }
        }
    };
    let revoked =
        Dialer::new(&TlsArgs { tls_dir: Some(identities[0].clone()), ..Default::default() }).unwrap();
    for server in &analyzers {
        let channel = revoked.channel(&fleet.addresses[*server]).unwrap();
        let scrape = || runtime.block_on(ask(&contracts, channel.clone(), "/metrics", &json!({})));
        crate::harness::eventually("it has read the revocation", || scrape().is_none().then_some(()));
    }
    // The revoked caller comes first, since later ones replace the services' lists for a moment.
    for ((caller, _), identity) in CERTIFICATES.iter().zip(identities) {
        let dialer = Dialer::new(&TlsArgs { tls_dir: Some(identity), ..Default::default() }).unwrap();
        for server in ["monitor", "planner", "tuner", "edge-1"].iter().chain(&analyzers) {
            let role = if *server == "edge-1" { Role::Agent("edge-1".into()) } else { Role::Service };
            check(caller, server, dialer.channel_to(role, &fleet.addresses[*server]).unwrap(), false);
        }
    }
    for server in analyzers {
        let visitor = || Dialer::visit(&fleet.addresses[server], Some(&authorities)).unwrap();
        check("stranger", server, visitor(), false);
        let tokens = CERTIFICATES.iter().filter(|(name, _)| TOKENS.contains(name)).map(|(name, role)| {
            let words: Vec<&str> =
                ["token", "create", name, "--role"].into_iter().chain(role.split(' ')).collect();
            (*name, fleet.weir(&words).ok()["token"].as_str().unwrap().to_owned())
        });
        let tokens: Vec<_> = tokens.collect();
        fleet.weir(&["token", "revoke", "revoked"]).ok();
        // A standby answers a few calls itself, from what it has last read of the store.
        crate::harness::eventually("it knows of all that", || {
            let scrape = |token: &str| {
                runtime.block_on(ask(
                    &contracts,
                    visitor().with_token(token).unwrap(),
                    "/metrics",
                    &json!({}),
                ))
            };
            (scrape(&tokens[0].1).is_none()
                && runtime
                    .block_on(ask(
                        &contracts,
                        visitor().with_token(&tokens[5].1).unwrap(),
                        "grpc.health.v1.Health/Check",
                        &json!({}),
                    ))
                    .is_some())
            .then_some(())
        });
        for (caller, token) in tokens {
            check(caller, server, visitor().with_token(&token).unwrap(), true);
        }
    }
    assert!(
        wrong.is_empty(),
        "{:.6000}",
        wrong.iter().map(|own| format!("{own:.200}\n")).collect::<String>()
    );
}
