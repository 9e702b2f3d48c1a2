//! Who gets in, what they may do, and what a worker cannot.

use std::{fs, path::Path, time::Duration};

use rustix::process::Signal;
use tokio_stream::StreamExt;
use tonic::Code;
use weir_mesh::{Channel, Dialer, Role, tls::TlsArgs};
use weir_proto::v1::{
    self as pb, attach_request, control_service_client::ControlServiceClient,
    monitor_service_client::MonitorServiceClient, peer_message, peer_service_client::PeerServiceClient,
    tuner_service_client::TunerServiceClient,
};

use crate::harness::{Workspace, counts_pipeline, eventually, fleet::Fleet, machine, readings, skip, weir};

/// `None` after saying that the test is skipped.
fn secure_fleet() -> Option<Fleet> {
    if !rustix::process::geteuid().is_root() {
        skip("it needs root, to run workers as another user");
        return None;
    }
    let mut fleet = Fleet::new();
    fleet.use_tls();
    Some(fleet)
}

fn channel(identity: &Path, role: Role, address: &str) -> Channel {
    let dialer = Dialer::new(&TlsArgs { tls_dir: Some(identity.into()), ..Default::default() }).unwrap();
    dialer.channel_to(role, address).unwrap().for_streams()
}

#[test]
fn strangers_get_nothing_and_each_role_only_its_own() {
    let _machine = machine();
    let Some(mut fleet) = secure_fleet() else { return };
    fleet.start_all();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _entered = runtime.enter();
    fleet.write("in.jsonl", &readings(100, 10));
    fleet.apply(&counts_pipeline("p", "follow: true")).ok();
    let client = |identity| Workspace { identity, ..fleet.workspace.clone() };
    let elsewhere = fleet.own("elsewhere").display().to_string();
    weir(&["certs", "init", "--dir", &elsewhere]).ok();
    weir(&["certs", "issue", "admin", "stranger", "--dir", &elsewhere]).ok();
    // It trusts the fleet, so that the refusal is the analyzer's.
    fs::copy(fleet.own("ca/ca.pem"), fleet.own("elsewhere/stranger/ca.pem")).unwrap();
    client(None).weir(&["status"]).fails(1, "--tls-dir");
    client(Some(fleet.own("elsewhere/stranger"))).weir(&["status"]).fails(1, "UnknownIssuer");
    let viewer = client(Some(fleet.issue("viewer", "looks")));
    assert_eq!(viewer.pipeline("p")["state"], "running");
    for change in [
        &["delete", "p"][..],
        &["migrate", "p/count", "--to", "edge-2"],
        &["drain", "edge-1"],
        &["approve", "1"],
        &["backup", &format!("{elsewhere}/backup")],
    ] {
        viewer.weir(change).fails(1, "a viewer may not call");
    }

    let agent = fleet.own("ca/cloud-2");
    fleet.end("cloud-2", Signal::TERM);
    let service = |name: &str| channel(&agent, Role::Service, &fleet.addresses[name]);
    let exchange = |from: &str, to: &str, packets: Vec<pb::Packet>| {
        let hello = peer_message::Message::Hello(pb::PeerHello { from: from.into(), to: to.into() });
        let messages = [hello].into_iter().chain(packets.into_iter().map(peer_message::Message::Packet));
        let requests: Vec<_> = messages
            .map(|message| pb::ExchangeRequest { message: Some(pb::PeerMessage { message: Some(message) }) })
            .collect();
        let mut client =
            PeerServiceClient::new(channel(&agent, Role::Agent(to.into()), &fleet.addresses["cloud-1"]));
        runtime.block_on(client.exchange(tokio_stream::iter(requests).chain(tokio_stream::pending())))
    };
    let hello =
        attach_request::Message::Hello(pb::AgentHello { name: "edge-9".into(), ..Default::default() });
    let refusals = runtime.block_on(async {
        [
            pb::analyzer_service_client::AnalyzerServiceClient::new(service("analyzer"))
                .apply_pipeline(pb::ApplyPipelineRequest::default())
                .await
                .err(),
            ControlServiceClient::new(service("analyzer"))
                .attach(tokio_stream::iter([pb::AttachRequest { message: Some(hello) }]))
                .await
                .err(),
            MonitorServiceClient::new(service("monitor"))
                .report(pb::ReportRequest { node: "edge-1".into(), ..Default::default() })
                .await
                .err(),
            TunerServiceClient::new(service("tuner")).tune(pb::TuneRequest::default()).await.err(),
        ]
    });
    assert_eq!(refusals.map(|refusal| refusal.unwrap().code()), [Code::PermissionDenied; 4]);
    assert_eq!(exchange("edge-1", "cloud-1", Vec::new()).unwrap_err().code(), Code::PermissionDenied);
    assert!(
        exchange("cloud-2", "edge-2", Vec::new())
            .unwrap_err()
            .message()
            .contains("not of the agent of edge-2")
    );

    // Under its own name it may link, but the stream from `count` is not its to send on.
    let uid = fleet
        .own("cloud-1/snapshots")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .file_name()
        .into_string()
        .unwrap();
    let events = vec![pb::Event { record: b"\xa1\x61a\x01"[..].into(), ..Default::default() }];
    let bodies = [
        pb::frame::Body::Sync(pb::Sync { series: 7, lanes: vec![Default::default(); 3], run: 0 }),
        pb::frame::Body::Batch(pb::Batch {
            series: 7,
            lane: pb::Priority::Medium.into(),
            events,
            ..Default::default()
        }),
    ];
    let packet = |epoch, body: &pb::frame::Body| {
        let frame = pb::Frame { from: "count".into(), to: "out".into(), epoch, body: Some(body.clone()) };
        pb::Packet {
            uid: uid.clone(),
            frame: prost::Message::encode_to_vec(&frame).into(),
            ..Default::default()
        }
    };
    let packets = (0..40).chain([u64::MAX]).flat_map(|epoch| bodies.iter().map(move |body| (epoch, body)));
    let _link =
        exchange("cloud-2", "cloud-1", packets.map(|(epoch, body)| packet(epoch, body)).collect()).unwrap();
    std::thread::sleep(Duration::from_millis(500));
    fleet.append("in.jsonl", &readings(100, 10));
    fleet.assert_counted("p", 200);
}

#[test]
fn certificates_from_another_authority_take_over_without_a_restart() {
    let _machine = machine();
    let Some(mut fleet) = secure_fleet() else { return };
    fleet.start_all();
    fleet.write("in.jsonl", &readings(100, 10));
    fleet.apply(&counts_pipeline("p", "follow: true")).ok();
    let old_admin = Workspace { identity: Some(fleet.issue("admin", "old")), ..fleet.workspace.clone() };

    // As a company's would be: with an intermediate, and SPIFFE ids.
    let authority = |name: &str| {
        let mut settings = rcgen::CertificateParams::default();
        settings.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        settings.distinguished_name.push(rcgen::DnType::CommonName, name);
        (settings, rcgen::KeyPair::generate().unwrap())
    };
    let ((root, root_key), (issuing, issuing_key)) = (authority("root"), authority("issuing"));
    let root = rcgen::CertifiedIssuer::self_signed(root, root_key).unwrap();
    let issuing = rcgen::CertifiedIssuer::signed_by(issuing, issuing_key, &root).unwrap();
    let names: Vec<&str> = fleet.addresses.keys().map(String::as_str).chain(["ops"]).collect();
    let write = |name: &str, file: &str, text: String| {
        fs::write(fleet.own("ca").join(name).join(file), text).unwrap()
    };
    let both = fs::read_to_string(fleet.own("ca/ca.pem")).unwrap() + &root.pem();
    names.iter().for_each(|name| write(name, "ca.pem", both.clone()));
    for name in &names {
        let role = if *name == "ops" {
            "admin".to_owned()
        } else if name.contains('-') {
            format!("agent/{name}")
        } else {
            "service".to_owned()
        };
        let (mut settings, key) = (
            rcgen::CertificateParams::default(),
            rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap(),
        );
        settings
            .subject_alt_names
            .push(rcgen::SanType::URI(format!("spiffe://example.org/weir/{role}").try_into().unwrap()));
        write(name, "key.pem", key.serialize_pem());
        write(name, "cert.pem", settings.signed_by(&key, &issuing).unwrap().pem() + &issuing.pem());
    }
    names.iter().for_each(|name| write(name, "ca.pem", root.pem()));
    write("old", "ca.pem", both);

    eventually("the old authority counts no more", || (old_admin.weir(&["status"]).code == 1).then_some(()));
    eventually("a move works", || {
        (fleet.weir(&["migrate", "p/count", "--to", "cloud-2"]).code == 0).then_some(())
    });
    fleet.append("in.jsonl", &readings(100, 10));
    fleet.assert_counted("p", 200);
}

#[test]
fn a_worker_is_nobody_under_a_memory_limit_and_cannot_read_the_key() {
    assert_confined("", "65534", "ca/edge-1/key.pem");
}

#[test]
fn a_worker_with_the_agent_s_user_cannot_read_keys_either() {
    assert_confined("--worker-user root", "0", "ca/ca-key.pem");
}

fn assert_confined(flags: &str, user: &str, key: &str) {
    let _machine = machine();
    let Some(mut fleet) = secure_fleet() else { return };
    let closed = &mut fleet.commands.get_mut("edge-2").unwrap().1;
    *closed = closed.replace("--allow-path", "--deny-path");
    fleet.add_flags("edge-1", &format!("--allow-program sh {flags}"));
    fleet.start_all();
    fleet.write("in.jsonl", &readings(10, 10));
    let report =
        format!("id -u; cat {}; ulimit -d; echo that is all; exec sleep 60", fleet.own(key).display());
    let external = format!("external, config: {{command: [sh, -c, '{report}']}}");
    let pipeline = counts_pipeline("p", "")
        .replace("running-count, config: {key: sensor, into: n}", &external)
        + "memory_limit: 64MiB\n";
    fleet.apply(&counts_pipeline("p", "").replace("edge-1", "edge-2")).fails(2, "allow");
    fleet.apply(&(pipeline.clone() + "placement: {count: cloud-1}")).fails(2, "--allow-program");
    let workspace = fleet.workspace.clone();
    // The program never answers, so this ends only with the fleet.
    std::thread::spawn(move || workspace.apply(&pipeline));
    let log = eventually("it has reported", || {
        Some(fleet.log("edge-1")).filter(|log| log.contains("count: that is all"))
    });
    let said: Vec<&str> = log.lines().filter_map(|line| line.strip_prefix("count: ")).collect();
    assert!(said[0] == user && said[1].contains("Permission denied"), "{said:?}");
    assert!((64 << 10..100 << 10).contains(&said[2].parse::<u32>().unwrap()), "{said:?}");
}

#[test]
fn an_agent_gets_only_the_carried_files_of_the_pipelines_that_it_runs() {
    let _machine = machine();
    let Some(mut fleet) = secure_fleet() else { return };
    fleet.start_all();
    fleet.write("in.jsonl", &readings(10, 1));
    let table = fleet.write("places.csv", "sensor,place\ns0,dock\n");
    let annotate = "annotate, config: {key: sensor, table: places.csv}";
    fleet
        .apply(&counts_pipeline("p", "").replace("running-count, config: {key: sensor, into: n}", annotate))
        .ok();
    let (runtime, (sha256, _)) =
        (tokio::runtime::Runtime::new().unwrap(), weir_mesh::file_store::identify(table.as_ref()).unwrap());
    let _entered = runtime.enter();
    for (holder, role) in [("analyzer", Role::Service), ("edge-1", Role::Agent("edge-1".into()))] {
        let refusal = |asker: &str| {
            let channel = channel(&fleet.own("ca").join(asker), role.clone(), &fleet.addresses[holder]);
            let mut client = pb::file_service_client::FileServiceClient::new(channel);
            runtime
                .block_on(client.get_file(pb::GetFileRequest { sha256: sha256.clone() }))
                .err()
                .map(|status| status.code())
        };
        assert_eq!(["cloud-1", "cloud-2"].map(refusal), [None, Some(Code::PermissionDenied)], "{holder}");
    }
}

#[test]
fn an_agent_goes_by_the_memory_limit_of_its_own_cgroup() {
    let _machine = machine();
    let is_v1 = Path::new("/sys/fs/cgroup/memory").is_dir();
    let (parent, file) = if is_v1 {
        ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
    } else {
        ("/sys/fs/cgroup", "memory.max")
    };
    let Ok(group) = tempfile::Builder::new().prefix("limited-").disable_cleanup(true).tempdir_in(parent)
    else {
        return skip("it needs root, to make a cgroup");
    };
    fs::write(group.path().join(file), (512 << 20).to_string()).unwrap();
    let mut fleet = Fleet::new();
    let enter = format!("echo $$ > {}/cgroup.procs; exec \"$@\"", group.path().display());
    fleet.commands.get_mut("edge-1").unwrap().0 = ["sh", "-c", &enter, "sh"].map(String::from).into();
    fleet.start_all();
    let memory =
        eventually("it has reported", || fleet.weir(&["status"]).ok()["nodes"][2]["memory_bytes"].as_u64());
    drop(fleet);
    fs::remove_dir(group.path()).unwrap();
    assert_eq!(memory, 512 << 20);
}
