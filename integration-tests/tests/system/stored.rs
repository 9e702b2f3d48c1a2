//! What earlier releases have stored opens whole, and work carries on from it. `stored/capture` made each archive.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::harness::{Cluster, Workspace, eventually, fleet::Fleet, machine, post, repository, weir};

/// The stored pipelines listen on fixed ports and post to one, so only one copy of them can run at a time.
static STORED_PIPELINES: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

fn unpack() -> Workspace {
    let (workspace, archive) = (
        Workspace::new(),
        fs::File::open(repository().join("integration-tests/stored/369b8df.tar.gz")).unwrap(),
    );
    tar::Archive::new(flate2::read::GzDecoder::new(archive)).unpack(workspace.directory.path()).unwrap();
    workspace
}

fn move_all(from: &std::path::Path, to: &std::path::Path) {
    from.read_dir()
        .unwrap()
        .map(Result::unwrap)
        .for_each(|entry| fs::rename(entry.path(), to.join(entry.file_name())).unwrap());
}

fn kinds_rows(range: std::ops::RangeInclusive<u64>) -> String {
    let gappy = |v: u64| if v <= 10 { v.to_string() } else { String::new() };
    range.map(|v| format!("s{},{},{v},{}.5,{}\n", v % 2, 1_700_000_000_000 + v, v * v, gappy(v))).collect()
}

/// Each with the lines that it has in the end.
const OUTPUTS: [(&str, usize); 11] = [
    ("count", 22),
    ("average", 4),
    ("rows", 8),
    ("days", 2),
    ("fill", 22),
    ("smooth", 22),
    ("trend", 18),
    ("distinct", 23),
    ("program", 22),
    ("pair", 10),
    ("whole", 10),
];

fn finish_kinds(cluster: &Cluster) -> [String; 11] {
    let next_day = "s0,1700100000000,0,0.5,\ns1,1700100000000,0,0.5,\n";
    cluster.append("in.csv", &(kinds_rows(11..=20) + next_day));
    OUTPUTS.map(|(name, lines)| {
        cluster.wait_for_lines(&format!("{name}.out"), lines);
        cluster.read(&format!("{name}.out")).lines().take(lines).collect::<Vec<_>>().join("\n")
    })
}

fn rows_and_counts(records: &[Value]) -> Vec<(u64, u64)> {
    records.iter().map(|record| (record["row"].as_u64().unwrap(), record["n"].as_u64().unwrap())).collect()
}

fn counted(rows: u64) -> Vec<(u64, u64)> {
    (1..=rows).map(|row| (row, row)).collect()
}

fn assert_decisions_are_kept(stored: &Workspace, now: &Workspace) {
    let before: Value = serde_json::from_str(&stored.read("decisions.json")).unwrap();
    let kept = now.decisions();
    let moved = before["decisions"]
        .as_array()
        .unwrap()
        .iter()
        .rfind(|decision| decision["trigger"] == "manual")
        .unwrap();
    for old in before["decisions"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|old| old["id"].as_u64() <= moved["id"].as_u64())
    {
        let new = kept.iter().find(|new| new["id"] == old["id"]).unwrap();
        assert_eq!(
            ["reason", "time", "limits", "migrations"].map(|field| &new[field]),
            ["reason", "time", "limits", "migrations"].map(|field| &old[field])
        );
    }
    assert_eq!(now.weir(&["replay", &moved["id"].to_string()]).ok()["same"], true);
}

#[test]
fn a_cluster_carries_on_from_its_store_checkpoints_spools_journals_and_copies() {
    let (_ports, _machine) = (STORED_PIPELINES.lock(), machine());
    let (stored, workspace) = (unpack(), Workspace::new());
    move_all(&stored.path("cluster"), workspace.directory.path());
    let (runtime, delivered) = (tokio::runtime::Runtime::new().unwrap(), Arc::new(Mutex::new(String::new())));
    let keep = {
        let delivered = delivered.clone();
        move |body: String| async move { delivered.lock().unwrap().push_str(&body) }
    };
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:17712")).unwrap();
    runtime.spawn(async { axum::serve(listener, axum::Router::new().fallback(keep)).await });
    let mut cluster = Cluster::with_program(workspace, |_| {});

    let carried_on = finish_kinds(&cluster);
    assert_eq!(rows_and_counts(&cluster.records("spooled.out", 4000)), counted(4000));
    eventually("the source listens", || {
        post("127.0.0.1:17710", "POST / HTTP/1.1", r#"{"sensor":"a","row":4}"#)
    });
    assert_eq!(rows_and_counts(&cluster.records("posted.out", 4)), counted(4));
    assert_eq!(cluster.pipeline("posted")["operators"][1]["held"], true);
    eventually("the sink has delivered what it held", || {
        delivered.lock().unwrap().contains("\"n\":3").then_some(())
    });
    assert_eq!(delivered.lock().unwrap().matches("\"row\"").count(), 3);
    assert_decisions_are_kept(&stored, &cluster);
    assert!(!cluster.weir(&["status"]).ok()["warnings"].to_string().contains("tuner"));
    let is_open = |file: &std::path::PathBuf| file.metadata().unwrap().permissions().mode() & 0o077 != 0;
    assert_eq!(
        cluster.files_in(".weir").into_iter().filter(is_open).collect::<Vec<_>>(),
        [""; 0].map(std::path::PathBuf::from)
    );
    assert!(cluster.up.end(rustix::process::Signal::TERM).success());

    // This release alone, from the first row on, has to give the same.
    let fresh = Cluster::with_program(Workspace::new(), |_| {});
    fresh.write("in.csv", &("sensor,timestamp,v,w,gappy\n".to_owned() + &kinds_rows(1..=10)));
    fresh.apply(&cluster.read("every-kind.yaml")).ok();
    fresh.wait_for_events("kinds", "pair", 10);
    assert_eq!(carried_on, finish_kinds(&fresh));
}

#[test]
fn an_operator_whose_disk_is_gone_carries_on_from_its_old_copy() {
    let (_ports, _machine) = (STORED_PIPELINES.lock(), machine());
    let (stored, workspace) = (unpack(), Workspace::new());
    move_all(&stored.path("cluster"), workspace.directory.path());
    fs::remove_dir_all(workspace.path(".weir/agents/edge-2")).unwrap();
    let cluster = Cluster::with_program(workspace, |_| {});
    cluster.append("copied.jsonl", "{\"sensor\":\"a\",\"row\":4}\n");
    assert_eq!(rows_and_counts(&cluster.records("copied.out", 4)), counted(4));
}

#[test]
fn a_backup_and_a_store_with_enrolled_nodes_open_whole() {
    let _machine = machine();
    let (stored, mut fleet) = (unpack(), Fleet::new());
    let restored = weir(&[
        "restore",
        stored.path("backup").to_str().unwrap(),
        "--data-dir",
        fleet.own("store").to_str().unwrap(),
    ])
    .ok();
    assert_eq!(
        (&restored["pipelines"], &restored["nodes"]),
        (&json!(["copied", "held", "kinds", "posted", "spooled"]), &json!(3))
    );
    assert_eq!(fs::read_to_string(&fleet.files_in(fleet.own("store/files"))[0]).unwrap(), "hello\n");
    fleet.start("analyzer");
    assert_decisions_are_kept(&stored, &fleet);
    assert_eq!(fleet.pipeline("kinds")["operators"].as_array().unwrap().len(), 26);
    fleet.end("analyzer", rustix::process::Signal::TERM);

    fs::remove_dir_all(fleet.own("store")).unwrap();
    fs::create_dir(fleet.own("store")).unwrap();
    move_all(&stored.path("enrolled/store"), &fleet.own("store"));
    fleet.start("analyzer");
    let kept = &fleet.weir(&["node", "list", "kept"]).ok()["nodes"][0];
    assert!(kept["site"] == "plant" && kept["certificate_expires_at"].is_string(), "{kept}");
    // Only a name that has a token can be removed without ever having joined.
    fleet.weir(&["node", "remove", "awaited"]).ok();
}
