//! What a real Mosquitto does that an MQTT source or sink has to live with.

use serde_json::{Value, json};

use crate::harness::{Cluster, broker::Broker, chain, eventually, machine, skip};

const FILE_SINK: &str = "out, kind: file-sink, pin: edge-1, config: {path: out.jsonl}";

fn source(broker: &Broker, settings: &str) -> String {
    format!(
        "in, kind: mqtt-source, pin: edge-1, config: {{broker: 'mqtt://127.0.0.1:{}', {settings}}}",
        broker.port
    )
}

fn rows(records: &[Value]) -> Value {
    records.iter().map(|record| record["row"].clone()).collect()
}

#[test]
fn a_record_that_a_broker_refuses_is_one_dead_letter_and_the_rest_flow() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    broker.start("max_packet_size 1000");
    let (cluster, peer) = (Cluster::start(), broker.peer("out/#"));
    let rows = [
        json!({"to": "a", "row": 0}),
        json!({"to": "a", "pad": "x".repeat(2000)}),
        json!({"to": "a", "row": 1}),
        json!({"to": "a/".repeat(201)}),
        json!({"to": "a", "row": 2}),
    ];
    cluster.write("in.jsonl", &rows.map(|row| format!("{row}\n")).concat());
    for (version, qos) in [("3.1.1", 1), ("5", 1), ("3.1.1", 0), ("5", 0)] {
        let sink = format!(
            "out, kind: mqtt-sink, pin: edge-1, config: {{broker: 'mqtt://127.0.0.1:{}', topic: 'out/{{to}}', version: {version}, qos: {qos}}}",
            broker.port
        );
        cluster
            .apply(&chain("p", "", &["in, kind: file-source, pin: edge-1, config: {path: in.jsonl}", &sink]))
            .ok();
        let mut arrived = vec![];
        while arrived.last() != Some(&json!(2)) {
            arrived.push(peer.next().1["row"].clone());
        }
        // What the broker took before it hung up may come twice.
        arrived.sort_by_key(Value::as_u64);
        arrived.dedup();
        assert_eq!(arrived, [0, 1, 2], "{version} {qos}");
        cluster.operator_when("p", "out", "two are set aside", |sink| sink["rejected"] == 2);
        cluster.weir(&["delete", "p"]).ok();
    }
}

#[test]
fn a_retained_message_fires_once_and_a_new_one_that_looks_like_an_old_one_is_delivered() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    let store = format!(
        "persistence true\nautosave_interval 1\nautosave_on_changes true\npersistence_location {}/",
        broker.files.directory.path().display()
    );
    broker.start(&store);
    let cluster = Cluster::start();
    broker.peer("none").publish("in", true, [r#"{"row":0}"#]);
    cluster.apply(&chain("p", "", &[&source(&broker, "topic: in, qos: 0"), FILE_SINK])).ok();
    cluster.wait_for_lines("out.jsonl", 1);
    let restart = |broker: &mut Broker, settings: &str| {
        broker.kill();
        cluster.wait_for_problem("p", Some("`in` on edge-1"));
        broker.start(settings);
        cluster.wait_for_problem("p", None);
    };
    restart(&mut broker, &store);
    let peer = broker.peer("in");
    assert_eq!(peer.next().1["row"], 0);
    peer.publish("in", false, [r#"{"row":1}"#]);
    assert_eq!(rows(&cluster.records("out.jsonl", 2)), json!([0, 1]));

    // A broker that has lost the session starts its packet ids again.
    cluster.weir(&["delete", "p"]).ok();
    cluster
        .apply(&chain(
            "p",
            "",
            &[&source(&broker, "topic: other"), &FILE_SINK.replace("out.jsonl", "same.jsonl")],
        ))
        .ok();
    for count in 1..=2 {
        broker.peer("none").publish("other", false, [r#"{"row":7}"#]);
        assert_eq!(cluster.records("same.jsonl", count).len(), count);
        restart(&mut broker, "");
    }
}

#[test]
fn a_refused_filter_and_a_lower_quality_are_reported_and_the_rest_flow() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    broker.start("max_qos 0");
    let cluster = Cluster::start();
    cluster.apply(&chain("p", "", &[&source(&broker, "topic: in"), FILE_SINK])).ok();
    cluster.wait_for_warning("p", Some("QoS 0"));
    cluster.weir(&["delete", "p"]).ok();
    broker.kill();

    broker.start("");
    let too_deep = "a/".repeat(201) + "b";
    cluster.apply(&chain("p", "", &[&source(&broker, &format!("topic: [{too_deep}, in]")), FILE_SINK])).ok();
    let peer = broker.peer("none");
    eventually("the other filter's messages flow", || {
        peer.publish("in", false, [r#"{"row":0}"#]);
        (cluster.lines_of("out.jsonl") > 0).then_some(())
    });
    let status = cluster.pipeline("p");
    assert!(format!("{}{}", status["problems"], status["warnings"]).contains("a/a/a/"), "{status}");
}

#[test]
fn a_huge_message_is_passed_over_and_deleting_a_pipeline_ends_its_session() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    broker.start("");
    let cluster = Cluster::start();
    let pipeline = chain("p", "", &[&source(&broker, "topic: in, client_id: gateway"), FILE_SINK]);
    cluster.apply(&pipeline).ok();
    cluster.apply(&pipeline.replace("name: p", "name: q")).fails(2, "`in` has the `client_id` of p/in");
    let peer = broker.peer("none");
    peer.publish("in", false, [vec![b' '; 255 << 20], br#"{"row":0}"#.to_vec()]);
    cluster.wait_for_lines("out.jsonl", 1);
    assert_eq!(cluster.reasons("p", 1), ["in: the message is larger than 4 MiB"]);
    assert_eq!(cluster.pipeline("p")["workers"][0]["restarts"], 0);

    cluster.weir(&["delete", "p"]).ok();
    peer.publish("in", false, [r#"{"row":1}"#]);
    cluster.apply(&pipeline).ok();
    peer.publish("in", false, [r#"{"row":2}"#]);
    assert_eq!(rows(&cluster.records("out.jsonl", 2)), json!([0, 2]));
}

#[test]
fn a_broker_at_an_ipv6_address_is_reached_over_tls() {
    let Some(mut broker) = Broker::find() else { return };
    let Ok(port) =
        std::net::TcpListener::bind("[::1]:0").and_then(|free| free.local_addr()).map(|free| free.port())
    else {
        return skip("it needs IPv6 on the loopback interface");
    };
    let _machine = machine();
    let secrets = broker.files.clone();
    secrets.write_certificates();
    broker.start(&format!(
        "listener {port} ::1\nallow_anonymous true\ncertfile {0}/cert.pem\nkeyfile {0}/key.pem",
        secrets.directory.path().display()
    ));
    let cluster = Cluster::start_in(crate::harness::Workspace::new(), |up| {
        _ = up.arg("--secret-path").arg(secrets.directory.path())
    });
    let source = format!(
        "in, kind: mqtt-source, pin: edge-1, config: {{broker: 'mqtts://[::1]:{port}', topic: in, tls: {{ca: ca.pem}}}}"
    );
    cluster.apply(&chain("p", "", &[&source, FILE_SINK])).ok();
    broker.peer("none").publish("in", false, [r#"{"row":0}"#]);
    assert_eq!(rows(&cluster.records("out.jsonl", 1)), json!([0]));
}
