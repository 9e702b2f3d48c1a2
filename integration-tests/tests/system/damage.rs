//! Damaged files, failing disks and records that nothing can handle.

use std::{fs, path::Path, process::Command};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{
    Cluster, Workspace, chain, counts_pipeline, eventually, fleet::Fleet, free_port, ledger, machine, post,
    readings, with_ids,
};

const SINK: &str = "out, kind: file-sink, pin: cloud-1, id_field: id, config: {path: out.jsonl}";

fn flip(path: &Path, at: impl FnOnce(&[u8]) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let index = at(&bytes);
    bytes[index] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_flipped_byte_in_a_journal_costs_one_message_which_is_counted() {
    let _machine = machine();
    let (mut fleet, address) = (Fleet::running(""), format!("127.0.0.1:{}", free_port()));
    let source = format!("in, kind: http-source, pin: edge-1, config: {{listen: '{address}'}}");
    fleet.apply(&chain("p", "checkpoint_interval: 1min", &[&source, SINK])).ok();
    fleet.end("cloud-1", Signal::TERM);
    let send = |row: u32| {
        assert!(
            post(&address, "POST / HTTP/1.1", &json!({"row": row}).to_string())
                .is_some_and(|status| status < 300)
        )
    };
    (0..100).for_each(send);
    fleet.crash("edge-1");
    let is_journal = |path: &std::path::PathBuf| path.to_str().unwrap().contains("in.journal");
    let journal = fleet.files_in(fleet.own("edge-1")).into_iter().find(is_journal).unwrap();
    flip(&journal, |bytes| bytes.windows(9).position(|text| text == b"{\"row\":97").unwrap());
    ["cloud-1", "edge-1"].into_iter().for_each(|node| fleet.start(node));
    fleet.operator_when("p", "in", "the loss is counted", |source| source["lost"] == 1);
    fleet.wait_for_warning("p", Some("`in` may have lost events (1, the last at"));
    send(100);
    let records = fleet.records("out.jsonl", 100);
    let rows: Vec<u64> = records.iter().map(|record| record["row"].as_u64().unwrap()).collect();
    assert_eq!(rows, (0..=100).filter(|row| *row != 97).collect::<Vec<_>>());
    assert_eq!(
        records.iter().map(|record| record["id"].to_string()).collect::<std::collections::HashSet<_>>().len(),
        100
    );
}

#[test]
fn a_damaged_checkpoint_falls_back_and_the_counts_go_on() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(3000, 7));
    fleet.apply(&(with_ids(&counts_pipeline("p", "rate: 150")) + "placement: {count: edge-2}")).ok();
    for (round, node) in ["edge-2", "edge-1", "cloud-1"].into_iter().enumerate() {
        fleet.wait_for_lines("p.jsonl", 700 * (round + 1));
        fleet.crash(node);
        let checkpoint =
            fleet.files_in(fleet.own(node)).into_iter().find(|path| path.ends_with("checkpoint")).unwrap();
        flip(&checkpoint, |bytes| bytes.len() / 2);
        fleet.start(node);
    }
    ledger::settle(&ledger::parse(&fleet.read("in.jsonl")), || fleet.read("p.jsonl"));

    // Without its twin it has only the other one, and says what that may cost.
    fleet.crash("edge-2");
    let is_hit =
        |path: &&std::path::PathBuf| path.ends_with("checkpoint") || path.ends_with("checkpoint.twin");
    for path in fleet.files_in(fleet.own("edge-2/snapshots")).iter().filter(is_hit) {
        flip(path, |bytes| bytes.len() / 2);
    }
    fleet.start("edge-2");
    fleet.wait_for_warning("p", Some("has gone back to the one before"));
    fleet.operator_when("p", "count", "it has its state", |count| count["events_in"].as_u64() > Some(2000));
}

/// Fails one sync of `p.jsonl` when the file `fail` is beside it, and loses what it was to write, as Linux does.
const FAILING_DISK: &str = r#"
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
static off_t safe;
int fdatasync(int file) {
    char link[64], path[4096] = {0};
    struct stat found;
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/p.jsonl") && !fstat(file, &found)) {
        strcpy(strrchr(path, '/'), "/fail");
        if (safe && found.st_size > safe + 5 && !unlink(path)) {
            errno = pwrite(open(link, O_WRONLY), "\0\0\0\0", 4, safe) == 4 ? EIO : EINVAL;
            return -1;
        }
        safe = found.st_size;
    }
    return syscall(SYS_fdatasync, file);
}
"#;

#[test]
fn what_a_failed_sync_was_to_write_is_written_anew() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    let (source, library) = (fleet.write("disk.c", FAILING_DISK), fleet.path("disk.so"));
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", &source, "-o"])
            .arg(&library)
            .status()
            .unwrap()
            .success()
    );
    fleet.commands.get_mut("cloud-1").unwrap().0 =
        vec!["env".into(), format!("LD_PRELOAD={}", library.display())];
    fleet.start_all();
    fleet.write("in.jsonl", &readings(2000, 7));
    fleet.write("fail", "");
    fleet.apply(&with_ids(&counts_pipeline("p", "rate: 300"))).ok();
    eventually("a sync has failed", || (!fleet.path("fail").exists()).then_some(()));
    ledger::settle(&ledger::parse(&fleet.read("in.jsonl")), || fleet.read("p.jsonl"));
}

#[test]
fn a_record_that_is_too_large_to_send_or_to_handle_costs_only_itself() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.add_flags("edge-2", "--worker-memory 96MiB");
    fleet.start_all();
    let source = |node, file| format!("in, kind: file-source, pin: {node}, config: {{path: {file}}}");

    // Each part grows to a megabyte, and then they are joined.
    let row = |count| format!("{}\n", json!({"items": vec![0; count]}));
    fleet.write("parts.jsonl", &[row(20), row(2)].concat());
    let grow = format!("{}{}", "'xxxxxxxxxx'", ".replace('x', 'xxxxxxxxxx')".repeat(5));
    let operators = [
        &source("edge-1", "parts.jsonl"),
        "apart, kind: split, pin: edge-1, config: {list: items}",
        &format!("grow, kind: map, pin: edge-1, config: {{set: {{value: \"{grow}\"}}}}"),
        "together, kind: join, pin: edge-1",
        SINK,
    ];
    fleet.apply(&chain("large", "", &operators)).ok();
    assert_eq!(fleet.records("out.jsonl", 1)[0]["items"].as_array().unwrap().len(), 2);
    assert!(fleet.reasons("large", 1)[0].contains("MiB"));

    // As values of an expression, these take many times the room of their text.
    let heavy = json!({"items": vec![json!({"a": {"b": 1}}); 70_000]});
    fleet.write("heavy.jsonl", &format!("{}{heavy}\n{}", row(1), row(2)));
    let size =
        "size, kind: map, pin: edge-2, config: {set: {n: 'size(record.items) + size(items)'}, drop: items}";
    fleet
        .apply(&chain(
            "heavy",
            "",
            &[&source("edge-1", "heavy.jsonl"), size, &SINK.replace("out.jsonl", "sizes.jsonl")],
        ))
        .ok();
    assert_eq!(fleet.records("sizes.jsonl", 2)[1]["n"], 4);
    assert!(fleet.reasons("heavy", 1)[0].contains("memory limit"));
}

#[test]
fn a_record_after_which_a_program_can_make_no_snapshot_becomes_a_dead_letter() {
    let _machine = machine();
    let cluster = Cluster::with_program(Workspace::new(), |_| {});
    cluster.write("in.jsonl", &format!("{0}{{\"sensor\":\"x\",\"act\":\"spoil\"}}\n{0}", readings(50, 1)));
    let program = "program, kind: external, config: {command: [test-operator], files: [data]}";
    cluster
        .apply(&chain(
            "p",
            "",
            &["in, kind: file-source, pin: edge-1, config: {path: in.jsonl, follow: true}", program, SINK],
        ))
        .ok();
    assert!(cluster.reasons("p", 1)[0].starts_with("after this record, its program"));
    cluster.append("in.jsonl", &readings(1, 1));
    cluster.weir(&["migrate", "p/program", "--to", "edge-2"]).ok();
    eventually("it counts on", || cluster.records("out.jsonl", 1).pop().filter(|last| last["n"] == 101));
}

/// Makes the analyzer's writes to a table fail while `condition` holds, until it is dropped.
struct Fault(rusqlite::Connection);

impl Fault {
    fn new(fleet: &Fleet, write: &str, condition: impl FnOnce(i64) -> String) -> Fault {
        let store = rusqlite::Connection::open(fleet.own("store/weir.db")).unwrap();
        let condition =
            condition(store.query_row("SELECT generation FROM store", [], |row| row.get(0)).unwrap());
        store.execute_batch(&format!("CREATE TRIGGER fault BEFORE {write} WHEN {condition} BEGIN SELECT RAISE(ABORT, 'no room'); END")).unwrap();
        Fault(store)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        self.0.execute_batch("DROP TRIGGER fault").unwrap();
    }
}

#[test]
fn a_store_error_at_any_step_of_a_move_leaves_nothing_paused_held_or_unrecorded() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(1000, 7));
    fleet.apply(&counts_pipeline("p", "loop: true, rate: 200")).ok();
    for steps in 1..=3 {
        // The fault counts generations, so the commits that follow the last change must be over.
        fleet.wait_for_lines("p.jsonl", fleet.lines_of("p.jsonl") + 600);
        let fault = Fault::new(&fleet, "UPDATE ON store", |generation| {
            format!(
                "NEW.generation > {generation} + {steps} OR OLD.generation = NEW.generation AND OLD.generation > {generation}"
            )
        });
        // From the second step on, the agents finish the move, and only the record of that has to wait.
        let (to, has_moved) = (if steps == 3 { "cloud-2" } else { "edge-2" }, steps > 1);
        assert_eq!(fleet.weir(&["migrate", "p/count", "--to", to]).code == 0, steps == 3);
        drop(fault);
        let count =
            fleet.operator_when("p", "count", "the move has ended", |count| count["moving_to"].is_null());
        assert_eq!((count["node"] == to, &count["held"]), (has_moved, &json!(has_moved)));
        assert_eq!(fleet.weir(&["release", "p/count"]).ok()["was_held"], has_moved);
    }
    eventually("each has its outcome", || {
        let manual = fleet.decisions().into_iter().filter(|decision| decision["trigger"] == "manual");
        (manual.map(|decision| decision["outcome"].clone()).collect::<Vec<_>>()
            == ["failed", "failed", "done"])
        .then_some(())
    });
    let rows = fleet.lines_of("p.jsonl") + 2000;
    fleet.apply(&counts_pipeline("p", &format!("loop: true, limit: {rows}"))).ok();
    fleet.assert_counted("p", rows);
}

#[test]
fn a_limit_is_not_changed_unless_its_decision_is_recorded() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    let fault = Fault::new(&fleet, "INSERT ON decisions", |_| "1".to_owned());
    fleet.write("in.jsonl", &readings(1000, 7));
    fleet.apply(&counts_pipeline("p", "loop: true, rate: 20").replace("mode: advise", "")).ok();
    let limit = |fleet: &Fleet| fleet.pipeline("p")["workers"][0]["limit_millicores"].clone();
    let first = limit(&fleet);
    fleet.wait_for_lines("p.jsonl", 250);
    assert_eq!(limit(&fleet), first);
    drop(fault);
    eventually("the limit is cut", || (limit(&fleet) != first).then_some(()));
    fleet.end("analyzer", Signal::KILL);
    fleet.start("analyzer");
    fleet.decision_when("the cut is on record", |decision| decision["limits"][0]["from_millicores"] == first);
}
