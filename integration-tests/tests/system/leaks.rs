//! Who can read what Weir stores, and what stays out once it has been shut out.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;
use weir_proto::v1::{self as pb, analyzer_service_client::AnalyzerServiceClient};

use crate::harness::{
    Cluster, Workspace, chain, enrolled::Enrolled, eventually, fleet::Fleet, free_port, machine, post,
    readings, weir,
};

#[test]
fn all_that_is_stored_is_for_its_owner_alone_whatever_the_umask() {
    let _machine = machine();
    let (mut fleet, address) = (Fleet::new(), format!("127.0.0.1:{}", free_port()));
    let lax = ["sh", "-c", "umask 0; exec \"$@\"", "sh"].map(String::from).to_vec();
    fleet.commands.values_mut().for_each(|(before, _)| before.clone_from(&lax));
    fleet.add_flags("tuner", "--data-dir tuner");
    fleet.workspace.before = lax;
    fleet.start_all();
    fleet.write("places.csv", "sensor,place\ns0,dock\n");
    let pipeline = chain(
        "p",
        "",
        &[
            &format!("in, kind: http-source, pin: edge-1, config: {{listen: '{address}'}}"),
            "place, kind: annotate, pin: edge-1, config: {key: sensor, table: places.csv}",
            "out, kind: file-sink, pin: cloud-1, config: {path: out.jsonl}",
        ],
    );
    fleet.apply(&pipeline.replace("to: out}", "to: out, buffer: 1KiB}")).ok();
    fleet.wan.cut(&["edge-1"], &["cloud-1"]);
    post(&address, "POST / HTTP/1.1", &readings(20_000, 1)).unwrap();
    fleet.weir(&["backup", fleet.own("store/backup").to_str().unwrap()]).ok();
    let stored = eventually("there is a file of each kind", || {
        let stored = ["store", "tuner", "edge-1", "edge-2", "cloud-1"]
            .map(|name| fleet.files_in(fleet.own(name)))
            .concat();
        let has = |part: &&str| stored.iter().any(|path| path.to_str().unwrap().contains(part));
        [
            "weir.db-wal",
            "store/files/",
            "edge-1/files/",
            "agent.state",
            "checkpoint",
            "/spool/",
            ".journal/",
            "/copies/",
        ]
        .iter()
        .all(has)
        .then_some(stored)
    });
    for (path, found) in stored.iter().filter_map(|path| Some((path, path.metadata().ok()?))) {
        let above = path.parent().unwrap().metadata().unwrap();
        assert_eq!(
            [found.permissions().mode() & 0o077, above.permissions().mode() & 0o066],
            [0, 0],
            "{}",
            path.display()
        );
    }
}

#[test]
fn a_restore_brings_back_no_revoked_key_and_no_spent_token() {
    let _machine = machine();
    let mut fleet = Enrolled::new("");
    ["kept", "stolen"].into_iter().for_each(|node| fleet.join(node, "--site plant"));
    let (token, backup) = (fleet.invite("late", "--site plant"), fleet.own("backup").display().to_string());
    fleet.weir(&["backup", &backup]).ok();
    fleet.prepare("late", &token);
    fleet.start("late");
    ["late", "stolen"].into_iter().for_each(|node| fleet.end(node, Signal::TERM));
    fleet.weir(&["node", "remove", "stolen"]).ok();
    fleet.join("witness", "--site plant");

    // At first the authority's directory remembers, and then only an agent does.
    for remembered_by in ["ca", "kept"] {
        fleet.end("analyzer", Signal::TERM);
        fs::remove_dir_all(fleet.own("store")).unwrap();
        weir(&["restore", &backup, "--data-dir", fleet.own("store").to_str().unwrap()]).ok();
        if remembered_by == "ca" {
            ["kept", "witness"].into_iter().for_each(|node| fleet.end(node, Signal::TERM));
            fleet.start("analyzer");
        } else {
            fs::remove_file(fleet.own("ca/revoked-keys")).unwrap();
            ["analyzer", "kept"].into_iter().for_each(|name| fleet.start(name));
            fleet.wait_for_state("kept", "ready");
        }
        fs::remove_file(fleet.own("stolen.log")).unwrap();
        fleet.start("stolen");
        eventually("it is refused", || {
            fleet
                .log("stolen")
                .lines()
                .any(|line| {
                    line.contains("not attached") && line.contains("removed") || line.contains("revoked")
                })
                .then_some(())
        });
        assert_ne!(fleet.state_of("stolen"), "ready");
        fleet.end("stolen", Signal::TERM);
        fleet.prepare("second", &token);
        fleet.assert_refused("second", "unknown, used or expired");
    }
}

#[test]
fn a_token_outlasts_an_agent_that_cannot_start_and_wrong_ones_are_soon_not_even_tried() {
    let _machine = machine();
    let mut fleet = Enrolled::new("");
    let token = fleet.invite("gw", "--site plant");
    fleet.prepare("mistyped", &token);
    fleet.add_flags("mistyped", "--allow-path /no/such/directory");
    fleet.assert_refused("mistyped", "/no/such/directory");
    fleet.prepare("gw", &token);
    fleet.start("gw");
    fleet.wait_for_state("gw", "ready");

    fleet.prepare("second", &token);
    let said = (0..30).map(|_| String::from_utf8(fleet.command("second").output().unwrap().stderr).unwrap());
    let tried = said.take_while(|said| !said.contains("too many wrong tokens")).count();
    assert!((10..30).contains(&tried), "{tried}");
}

#[test]
fn a_program_gets_its_secret_from_its_node_and_nothing_stores_it() {
    const PASSWORD: &str = "correct-horse-battery";
    let _machine = machine();
    let cluster = Cluster::with_program(Workspace::new(), |up| _ = up.env("WEIR_SECRET_DB", PASSWORD));
    cluster.write("in.jsonl", &readings(10, 1));
    let pipeline = |config: &str| {
        chain(
            "p",
            "",
            &[
                "in, kind: file-source, pin: edge-1, config: {path: in.jsonl}",
                &format!(
                    "program, kind: external, config: {{command: [test-operator], files: [data], {config}}}"
                ),
                "out, kind: file-sink, pin: edge-1, config: {path: out.jsonl}",
            ],
        )
    };
    cluster.apply(&pipeline(&format!("settings: {{password: {PASSWORD}}}"))).fails(2, "secrets");
    cluster
        .apply(&pipeline("secrets: {DB_PASSWORD: {env: WEIR_SECRET_NONE}}"))
        .fails(2, "WEIR_SECRET_NONE is not set");
    cluster.apply(&pipeline("secrets: {DB_PASSWORD: {env: WEIR_SECRET_DB}}")).ok();
    cluster.wait_for_lines("out.jsonl", 10);
    assert!(cluster.weir(&["logs", "p"]).ok().to_string().contains("its password has 21 characters"));
    assert!(
        cluster
            .files_in(".weir")
            .iter()
            .all(|path| !String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(PASSWORD))
    );
}

#[test]
fn a_request_of_many_empty_items_is_refused() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.start("analyzer");
    let request = pb::ApplyRequest { pipelines: vec![Default::default(); 300_000], ..Default::default() };
    let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = tonic::transport::Endpoint::from_shared(format!("http://{}", fleet.server))
            .unwrap()
            .connect_lazy();
        AnalyzerServiceClient::new(channel).apply(request).await.unwrap_err()
    });
    assert!(
        refusal.code() == tonic::Code::OutOfRange && refusal.message().contains("far more items"),
        "{refusal}"
    );
}
