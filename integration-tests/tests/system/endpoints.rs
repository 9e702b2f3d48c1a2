//! HTTP and gRPC sources and sinks.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
};
use rustix::process::Signal;
use serde_json::{Value, json};
use tonic::{Code, Request};
use weir_proto::v1::{
    self as pb, publish_service_client::PublishServiceClient,
    subscribe_service_client::SubscribeServiceClient,
};

use crate::harness::{self, Cluster, Workspace, eventually, free_port, machine};

fn through(name: &str, source: &str, sink: &str) -> String {
    format!(
        "name: {name}
operators:
  - {{name: in, pin: edge-1, {source}}}
  - {{name: out, pin: edge-2, {sink}}}
  - {{name: bad, kind: file-sink, pin: edge-1, config: {{path: {name}.rejected}}}}
dead_letters: bad
streams: [{{from: in, to: out, buffer: 16KiB, spool: 0}}]"
    )
}

fn cluster() -> Cluster {
    Cluster::start_in(Workspace::new(), |up| _ = up.env("WEIR_SECRET_TOKEN", "sesame"))
}

#[test]
fn posted_records_reach_a_server_that_fails_and_refuses_some() {
    let _machine = machine();
    let (cluster, runtime, port) = (cluster(), tokio::runtime::Runtime::new().unwrap(), free_port());
    let source = "kind: http-source, config: {listen: '127.0.0.1:0', token: {env: WEIR_SECRET_TOKEN}}";
    let sink = format!(
        "kind: http-sink, config: {{url: 'http://127.0.0.1:{port}/e', batch: 50, query: {{api_key: {{env: WEIR_SECRET_TOKEN}}, at: a&b}}, headers: {{X-Site: dock, X-Api-Key: {{env: WEIR_SECRET_TOKEN}}}}}}"
    );
    cluster.apply(&through("p", &source.replace("127.0.0.1", "0.0.0.0"), &sink)).fails(2, "beyond loopback");
    for (from, to) in [("/e'", "/e?a=1&Token=x'"), ("X-Site", "X-Password")] {
        cluster.apply(&through("p", source, &sink.replace(from, to))).fails(2, "would be stored");
    }
    let address = cluster.apply(&through("p", source, &sink)).ok()["addresses"]["in"].clone();
    let post = "POST /any HTTP/1.1\r\nAuthorization: Bearer sesame";
    let list: Value = (1..200).map(|a| json!({"a": a})).collect();
    for (head, body, status) in [
        ("POST / HTTP/1.1", "{\"a\":-1}", 401),
        (&post.replace("sesame", "sesam"), "{\"a\":-1}", 401),
        (&post.replace("POST", "GET"), "", 405),
        (&format!("{post}\r\nContent-Length: 5000000"), "", 413),
        (post, "{\n  \"a\": 0\n}", 202),
        (post, &list.to_string(), 202),
        (post, "{\"a\":200}\nnope\n{\"a\":201}\n", 202),
    ] {
        assert_eq!(harness::post(address.as_str().unwrap(), head, body), Some(status), "{head}");
    }
    cluster.wait_for_problem("p", Some("cannot post to 127.0.0.1"));

    let taken = Arc::new(Mutex::new((0, Vec::new())));
    let seen = taken.clone();
    let take = async move |url: Uri, headers: HeaderMap, body: String| {
        let (calls, records) = &mut *seen.lock().unwrap();
        *calls += 1;
        match *calls % 7 {
            _ if headers["x-site"] != "dock" || headers["x-api-key"] != "sesame" => StatusCode::FORBIDDEN,
            _ if url != "/e?api_key=sesame&at=a%26b" => StatusCode::FORBIDDEN,
            1 => StatusCode::SERVICE_UNAVAILABLE,
            _ if body.contains(":77}") => StatusCode::UNPROCESSABLE_ENTITY,
            _ => (records.extend(body.lines().map(str::to_owned)), StatusCode::NO_CONTENT).1,
        }
    };
    let listener = runtime.block_on(tokio::net::TcpListener::bind(("127.0.0.1", port))).unwrap();
    runtime.spawn(axum::serve(listener, Router::new().route("/e", axum::routing::post(take))).into_future());
    eventually("all are posted", || (taken.lock().unwrap().1.len() >= 201).then_some(()));
    assert_eq!(
        taken.lock().unwrap().1,
        (0..202).filter(|a| *a != 77).map(|a| format!("{{\"a\":{a}}}")).collect::<Vec<_>>()
    );
    let letters = cluster.records("p.rejected", 2);
    assert_eq!((&letters[0]["text"], &letters[1]["record"]), (&json!("nope"), &json!({"a": 77})));
    assert_eq!(letters[1]["reason"], "the server answered 422 Unprocessable Entity");
}

#[test]
fn a_source_with_tls_lets_in_only_those_with_a_certificate() {
    let _machine = machine();
    let cluster = cluster();
    cluster.write_certificates();
    cluster.write("in.jsonl", "{\"a\":1,\"b\":\"x\"}\n");
    let tls = "tls: {ca: ca.pem, cert: cert.pem, key: key.pem}";
    let server = through(
        "server",
        &format!("kind: http-source, config: {{listen: '127.0.0.1:0', format: csv, {tls}}}"),
        "kind: file-sink, config: {path: out}",
    );
    let address =
        cluster.apply(&server).ok()["addresses"]["in"].as_str().unwrap().replace("127.0.0.1", "localhost");
    let client = |tls: &str| {
        through(
            "client",
            "kind: file-source, config: {path: in.jsonl}",
            &format!("kind: http-sink, config: {{url: 'https://{address}', columns: [b, a], {tls}}}"),
        )
    };
    cluster.apply(&client("tls: {ca: ca.pem}")).ok();
    cluster.wait_for_problem("client", Some("cannot post"));
    assert_eq!(cluster.read("out"), "");
    cluster.apply(&client(tls)).ok();
    assert_eq!(cluster.records("out", 1), [json!({"b": "x", "a": 1})]);
}

#[test]
fn publishers_wait_for_subscribers_who_can_resume_even_after_a_restart() {
    let _machine = machine();
    let (mut cluster, runtime) = (cluster(), tokio::runtime::Runtime::new().unwrap());
    let _entered = runtime.enter();
    let [from, to] = [free_port(), free_port()].map(|port| format!("127.0.0.1:{port}"));
    let source =
        format!("kind: grpc-source, config: {{listen: '{from}', token: {{env: WEIR_SECRET_TOKEN}}}}");
    cluster.apply(&through("p", &source, &format!("kind: grpc-sink, config: {{listen: '{to}'}}"))).ok();
    let channel = |address: &str| weir_mesh::Dialer::default().channel(address).unwrap().for_streams();
    let publish = |first: u64, token: &str| {
        let messages = (first..first + 1000)
            .map(|row| json!({"row": row, "pad": "x".repeat(500)}).to_string())
            .collect();
        let mut request = Request::new(pb::PublishRequest { messages });
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        runtime
            .block_on(PublishServiceClient::new(channel(&from)).publish(request))
            .map_err(|status| status.code())
    };
    assert_eq!(publish(0, "guess").unwrap_err(), Code::Unauthenticated);
    let accepted = 1000 * (0..40).take_while(|call| publish(call * 1000, "sesame").is_ok()).count() as u64;
    assert!((5000..12_000).contains(&accepted), "{accepted}");

    let read = |start_at: Option<u64>, rows: std::ops::Range<u64>| {
        runtime.block_on(async {
            let mut events = SubscribeServiceClient::new(channel(&to))
                .subscribe(pb::SubscribeRequest { start_at })
                .await?
                .into_inner();
            let mut next = rows.start;
            while next < rows.end {
                for event in events.message().await?.unwrap().events {
                    assert!(
                        event.sequence == next && event.record.starts_with(&format!("{{\"row\":{next},"))
                    );
                    next += 1;
                }
            }
            Ok::<(), tonic::Status>(())
        })
    };
    let restart = |cluster: &mut Cluster| {
        assert!(cluster.up.end(Signal::TERM).success());
        *cluster =
            Cluster::start_in(cluster.workspace.clone(), |up| _ = up.env("WEIR_SECRET_TOKEN", "sesame"));
        eventually("it runs again", || (cluster.pipeline("p")["state"] == "running").then_some(()));
    };
    restart(&mut cluster);
    read(None, 0..accepted).unwrap();
    restart(&mut cluster);
    publish(accepted, "sesame").unwrap();
    read(Some(accepted - 50), accepted - 50..accepted + 1000).unwrap();
    assert_eq!(read(Some(0), 0..1).unwrap_err().code(), Code::OutOfRange);
}
