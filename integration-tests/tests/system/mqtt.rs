//! MQTT sources and sinks, against a real Mosquitto.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Workspace, broker::Broker, free_port, machine, repository};

/// From `in/+/reading` and `extra/#`, counted on edge-2, to `out/SENSOR`.
fn relay(name: &str, source: &str, sink: &str) -> String {
    format!(
        "name: {name}
mode: advise
operators:
  - {{name: in, kind: mqtt-source, pin: edge-1, config: {{topic: [in/+/reading, 'extra/#'], topic_field: topic, {source}}}}}
  - {{name: count, kind: running-count, config: {{key: sensor, into: n}}}}
  - {{name: out, kind: mqtt-sink, pin: cloud-1, config: {{topic: 'out/{{sensor}}', {sink}}}}}
  - {{name: bad, kind: file-sink, pin: edge-1, config: {{path: {name}.rejected}}}}
dead_letters: bad
placement: {{count: edge-2}}
streams: [{{from: in, to: count}}, {{from: count, to: out}}]"
    )
}

fn rows(range: std::ops::Range<u64>) -> impl Iterator<Item = String> {
    range.map(|row| json!({"sensor": "a", "row": row}).to_string())
}

#[test]
fn both_versions_and_both_qualities_carry_wildcards_in_order_and_set_bad_messages_aside() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    broker.start("");
    let (cluster, peer) = (Cluster::start(), broker.peer("out/#"));
    for (version, qos) in [("3.1.1", 0), ("3.1.1", 1), ("5", 0), ("5", 1)] {
        let (name, settings) = (
            format!("v{version}-{qos}"),
            format!("broker: 'mqtt://127.0.0.1:{}', version: {version}, qos: {qos}", broker.port),
        );
        assert_eq!(cluster.apply(&relay(&name, &settings, &settings)).ok()["warnings"], json!([]));
        peer.publish("in/x/other", false, rows(0..1));
        peer.publish(
            "in/x/reading",
            false,
            [&b"{broken"[..], b"\xff", b"{\"sensor\":\"a+b\"}", &vec![b' '; 5 << 20]],
        );
        peer.publish("in/x/reading", false, rows(0..1000));
        peer.publish("extra/deep/down", false, rows(1000..1500));
        cluster.weir(&["migrate", &format!("{name}/count"), "--to", "cloud-1"]).ok();
        for row in 0..1500 {
            let topic = if row < 1000 { "in/x/reading" } else { "extra/deep/down" };
            assert_eq!(
                peer.next(),
                ("out/a".into(), json!({"sensor": "a", "row": row, "topic": topic, "n": row + 1}))
            );
        }
        let letters = cluster.records(&format!("{name}.rejected"), 4);
        let (sources, sinks): (Vec<_>, Vec<_>) =
            letters.iter().partition(|letter| letter["operator"] == "in");
        assert!(
            sources[0]["text"] == "{broken"
                && sources[0]["reason"].as_str().unwrap().starts_with("in/x/reading: not a JSON")
        );
        assert_eq!(sources[2]["reason"], "in/x/reading: the message is larger than 4 MiB");
        assert!(
            sinks[0]["record"]["sensor"] == "a+b" && sinks[0]["reason"] == "\"out/a+b\" cannot be a topic"
        );
        cluster.weir(&["migrate", &format!("{name}/out"), "--to", "edge-1"]).fails(1, "pinned");
        cluster.weir(&["delete", &name]).ok();
    }
}

#[test]
fn flow_resumes_unaided_after_a_broker_starts_late_and_after_it_forgets_everything() {
    let (Some(mut from), Some(mut to)) = (Broker::find(), Broker::find()) else { return };
    let _machine = machine();
    let cluster = Cluster::start();
    let [source, sink] = [&from, &to].map(|broker| format!("broker: 'mqtt://localhost:{}'", broker.port));
    let applied = cluster.apply(&relay("p", &source, &format!("{sink}, retain: true"))).ok();
    assert!(applied["warnings"][0].as_str().unwrap().contains("refused"), "{applied}");
    assert_eq!(cluster.pipeline("p")["state"], "degraded");
    for round in 0..2 {
        from.start("");
        to.start("");
        cluster.wait_for_problem("p", None);
        to.kill();
        cluster.wait_for_problem("p", Some("`out` on cloud-1: cannot use mqtt://"));
        // These wait in the sink, and the broker then retains the last.
        from.peer("none").publish("in/x/reading", false, rows(0..100));
        to.start("");
        let peer = to.peer("out/#");
        while peer.next().1["n"] != 100 * (round + 1) {}
        from.kill();
        to.kill();
        cluster.wait_for_problem("p", Some("`in` on edge-1"));
    }
}

#[test]
fn nothing_is_lost_or_repeated_over_a_restart_or_a_change_of_topics() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    broker.start("");
    let (mut cluster, peer) = (Cluster::start(), broker.peer("out/#"));
    let settings = format!("broker: 'mqtt://localhost:{}'", broker.port);
    let expect = |range: std::ops::Range<u64>| {
        range
            .map(|row| (row, peer.next().1))
            .for_each(|(row, got)| assert_eq!((&got["row"], &got["n"]), (&json!(row), &json!(row + 1))))
    };
    peer.publish("in/x/reading", true, rows(0..1));
    cluster.apply(&relay("p", &settings, &settings)).ok();
    peer.publish("in/x/reading", false, rows(1..3000));
    assert!(cluster.up.end(Signal::TERM).success());
    peer.publish("extra/a", false, rows(3000..3100));
    let cluster = Cluster::start_in(cluster.workspace.clone(), |_| {});
    expect(0..3100);
    cluster.apply(&relay("p", &settings, &settings).replace("extra/#", "new/#")).ok();
    peer.publish("extra/a", false, rows(0..1));
    peer.publish("new/a", false, rows(3100..3101));
    expect(3100..3101);
    // The first session comes back with a filter that the source no longer has, and without one that it has.
    for (client_id, filter) in [("one", "a/#"), ("two", "b/#"), ("one", "b/#")] {
        let source = format!("{settings}, client_id: {client_id}");
        cluster
            .apply_dropping_state(
                &relay("p", &source, &settings).replace("in/+/reading, 'extra/#'", &format!("'{filter}'")),
            )
            .ok();
    }
    peer.publish("a/x", false, rows(0..1));
    peer.publish("b/x", false, rows(3101..3102));
    expect(3101..3102);
}

#[test]
fn a_source_that_is_held_back_for_longer_than_its_keepalive_repeats_nothing() {
    let Some(mut broker) = Broker::find() else { return };
    let Some(mut late) = Broker::find() else { return };
    broker.start("");
    // It is idle for most of its time, so it does not take its turn.
    let cluster = Cluster::start();
    let [source, sink] = [&broker, &late].map(|broker| format!("broker: 'mqtt://localhost:{}'", broker.port));
    let pipeline = relay("p", &source, &sink)
        .replace("to: count}", "to: count, buffer: 1}")
        .replace("to: out}", "to: out, buffer: 1}");
    cluster.apply(&pipeline).ok();
    let padded =
        (0..700).map(|row| json!({"sensor": "a", "row": row, "pad": "x".repeat(10_000)}).to_string());
    broker.peer("none").publish("in/x/reading", false, padded);
    std::thread::sleep(std::time::Duration::from_secs(32));
    let to_file = format!("mqtt-sink, pin: cloud-1, config: {{topic: 'out/{{sensor}}', {sink}}}");
    late.start("");
    cluster.apply(&pipeline.replace(&to_file, "file-sink, pin: cloud-1, config: {path: rest}")).ok();
    broker.peer("none").publish("in/x/reading", false, rows(700..701));
    let last = crate::harness::eventually("the last has come", || {
        cluster.records("rest", 1).pop().filter(|last| last["row"] == 700)
    });
    assert_eq!(last["n"], 701);
}

#[test]
fn tls_and_credentials_work_and_no_secret_is_stored_or_shown() {
    const PASSWORD: &str = "correct-horse-battery";
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    let (secrets, port) = (broker.files.clone(), free_port());
    secrets.write_certificates();
    secrets.write("password", &format!("{PASSWORD}\r\n"));
    // PASSWORD, as Mosquitto stores it.
    secrets.write("users", "weir:$7$101$fuNNtCXRbYP3W3yO$DsZYB/EFa/svoagz/WRHQCzSovTeFfUVa0cJ4/jZZuAmz49MXZeWtC0H46iK2bcr5BwmKS4xmVvJTlKZxWzc2w==\n");
    secrets.write("rules", "user weir\ntopic read in/#\ntopic read extra/#\ntopic write out/a\n");
    let [ca, cert, key, users, rules] = ["ca.pem", "cert.pem", "key.pem", "users", "rules"]
        .map(|name| secrets.path(name).display().to_string());
    broker.start(&format!(
        "listener {port} 127.0.0.1\ncafile {ca}\ncertfile {cert}\nkeyfile {key}\nrequire_certificate true\npassword_file {users}\nacl_file {rules}"
    ));
    let cluster = Cluster::start_in(Workspace::new(), |up| {
        up.arg("--secret-path").arg(secrets.directory.path());
        up.env("WEIR_SECRET_RIGHT", PASSWORD)
            .env("WEIR_SECRET_WRONG", format!("{PASSWORD}!"))
            .env("WEIR_LOG", "trace,h2=off,hyper=off,tonic=off,tower=off");
        up.stderr(std::fs::File::create(secrets.path("log")).unwrap());
    });
    let secure = format!(
        "broker: 'mqtts://localhost:{port}', username: weir, tls: {{ca: ca.pem, cert: cert.pem, key: key.pem}}"
    );
    let good = relay(
        "p",
        &format!("{secure}, password: {{env: WEIR_SECRET_RIGHT}}"),
        &format!("{secure}, version: 5, password: {{file: password}}"),
    );
    let mut shown = String::new();
    for (from, to, words) in [
        ("{file: password}", PASSWORD, "would be stored"),
        ("mqtts://", &format!("mqtts://weir:{PASSWORD}@"), "would be stored"),
        ("WEIR_SECRET_RIGHT", "HOME", "start with WEIR_SECRET_"),
        ("WEIR_SECRET_RIGHT", "WEIR_SECRET_NONE", "on edge-1: WEIR_SECRET_NONE is not set"),
        ("file: password", "file: ../password", "outside the paths"),
        ("ca: ca.pem", "ca: password", "password is not a PEM certificate"),
        ("p.rejected", &users, "outside the paths"),
    ] {
        let refused = cluster.apply(&good.replace(from, to));
        shown += &refused.stderr;
        refused.fails(2, words);
    }
    for (from, to, words) in
        [("RIGHT", "WRONG", "NotAuthorized"), ("ca: ca.pem", "ca: other-ca.pem", "UnknownIssuer")]
    {
        let warnings = cluster.apply(&good.replace(from, to)).ok()["warnings"].to_string();
        assert!(warnings.contains(words), "{warnings}");
        shown += &warnings;
    }
    assert_eq!(cluster.apply(&good).ok()["warnings"], json!([]));
    let peer = broker.peer("out/#");
    peer.publish("in/x/reading", false, [r#"{"sensor":"b"}"#, r#"{"sensor":"a"}"#]);
    assert_eq!(peer.next().0, "out/a");
    assert_eq!(cluster.records("p.rejected", 1)[0]["reason"], "the broker refused it (NotAuthorized)");

    let logs = cluster.weir(&["logs", "p"]).ok().to_string();
    assert!(logs.contains("NotAuthorized"));
    let (mut pending, mut texts) = (vec![cluster.path(".weir")], vec![shown, logs, secrets.read("log")]);
    while let Some(path) = pending.pop() {
        pending.extend(path.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
        texts.extend(std::fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()));
    }
    assert!(texts.iter().skip(3).any(|text| text.contains("WEIR_SECRET_RIGHT")));
    assert!(texts.iter().all(|text| !text.contains(PASSWORD)));
}

#[test]
fn the_alarm_example_gives_alarms_priority_and_sums_up_the_rest() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    broker.start("");
    let (cluster, alarms, summaries) =
        (Cluster::start(), broker.peer("alarms/#"), broker.peer("summaries/#"));
    let example = std::fs::read_to_string(repository().join("examples/alarms.yaml")).unwrap();
    cluster.apply(&example.replace("1883", &broker.port.to_string())).ok();
    alarms.publish("plant/boiler/temperature", false, [r#"{"temperature":70}"#, r#"{"temperature":93.5}"#]);
    let (topic, alarm) = alarms.next();
    assert!(
        topic == "alarms/boiler" && alarm["temperature"] == 93.5 && alarm["machine"] == "boiler",
        "{alarm}"
    );
    crate::harness::eventually("the alarm counts as urgent", || {
        alarms.publish("plant/oven/temperature", false, [r#"{"temperature":99}"#]);
        let latencies = cluster.pipeline("alarms")["latency"]["by_sink_and_priority"].as_array()?.clone();
        latencies.into_iter().find(|latency| {
            latency["sink"] == "alarms" && latency["priority"] == "high" && latency["p95_ms"].is_number()
        })
    });
    // The two may fall into two windows.
    let mut boiler =
        std::iter::repeat_with(|| summaries.next()).filter(|(topic, _)| topic == "summaries/boiler");
    assert!(boiler.any(|(_, summary)| summary["peak"] == 93.5));
}
