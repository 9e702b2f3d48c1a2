//! `weir init`, `weir run` and `weir test`, which need no fleet.

use serde_json::{Value, json};

use crate::harness::{Answer, Workspace, binary, chain, program, repository};

fn weir_in(files: &Workspace, arguments: &str) -> Answer {
    Answer::of(program("weir").args(arguments.split(' ')).current_dir(files.path("")))
}

#[test]
fn init_writes_a_pipeline_whose_test_passes_until_its_results_change() {
    let files = Workspace::new();
    let row =
        |n: u32| format!("01.03.2026 14:{:02};{};{},5\r\n", n / 2, ["dock: 1", "=yard"][n as usize % 2], n);
    files.write(
        "Halle 1.CSV",
        &format!("Export\r\n\r\nZeit;Ort \"#\";Temp (°C)\r\n{}", (0..20).map(row).collect::<String>()),
    );
    let made = Answer::of(program("weir").args(["init", "Halle 1.CSV"]).current_dir(files.path(""))).ok();
    assert_eq!(
        (&made["file"], &made["records"], &made["rejected"]),
        (&json!("halle-1.yaml"), &json!(20), &json!(0))
    );
    let expected = files.read("halle-1.tests/sample/out.expected.jsonl");
    let first: Value = serde_json::from_str(expected.lines().next().unwrap()).unwrap();
    assert_eq!(
        (&first["window_start"], &first["mean_Temp (°C)"]),
        (&json!(1_772_373_600_000u64), &json!(0.5))
    );
    assert_eq!(weir_in(&files, "test").ok()["passed"], true);
    assert_eq!(weir_in(&files, "validate .").ok()["files"].as_array().unwrap().len(), 1);
    weir_in(&files, "init halle-1.tests/sample/in.csv -o halle-1.yaml").fails(2, "exists");

    let pipeline = files.read("halle-1.yaml");
    files.write("halle-1.yaml", &pipeline.replace("time: Zeit", "time: Ziet"));
    weir_in(&files, "validate halle-1.yaml").fails(2, "did you mean `Zeit`?");
    files.write("halle-1.yaml", &pipeline.replace("size: 1min", "size: 2min"));
    let failed = weir_in(&files, "test");
    assert!(
        failed.code == 1
            && failed.json["tests"][0]["differences"][0]
                .as_str()
                .unwrap()
                .starts_with("out: record 1 differs (20 expected, 10 found)")
    );
    weir_in(&files, "test --update").ok();
    weir_in(&files, "test halle-1.yaml").ok();
    std::fs::rename(
        files.path("halle-1.tests/sample/out.expected.jsonl"),
        files.path("halle-1.tests/sample/otu.expected.jsonl"),
    )
    .unwrap();
    weir_in(&files, "test").fails(2, "did you mean `out`?");
}

#[test]
fn init_finds_nested_fields_and_a_run_shows_what_would_go_wrong_on_a_fleet() {
    let files = Workspace::new();
    let row =
        |n: u64| format!("{}\n", json!({"device": {"id": n % 2}, "ts": 1_700_000_000 + n, "air": {"c": n}}));
    files.write("air.jsonl", &(0..10).map(row).collect::<String>());
    weir_in(&files, "init air.jsonl").ok();
    assert!(files.read("air.tests/sample/out.expected.jsonl").contains(r#""mean_air.c":4.0"#));
    let sink = "out, kind: http-sink, config: {url: 'http://127.0.0.1:1', body: \"air.c + 'x'\"}";
    files.write(
        "p.yaml",
        &chain(
            "p",
            "",
            &["in, kind: file-source, config: {path: x}", "a, kind: alarm, config: {when: air.c > 1}", sink],
        ),
    );
    let ran = weir_in(&files, "run p.yaml -i in=air.jsonl").ok();
    assert!(
        ran["warnings"][0].as_str().unwrap().ends_with("`time: ts`")
            && ran["rejected"][0]["operator"] == "out",
        "{ran}"
    );
}

#[test]
fn a_run_merges_its_inputs_by_time_and_touches_no_source_and_no_sink() {
    let files = Workspace::new();
    files.write(
        "p.yaml",
        "name: p
for_each: {kind: shop}
operators:
  - {name: readings, kind: kafka-source, config: {brokers: '127.0.0.1:1', topic: t}}
  - {name: limits, kind: http-source, config: {listen: '127.0.0.1:1'}}
  - {name: both, kind: join, config: {key: id, latest: limits}}
  - {name: rooms, kind: annotate, config: {key: id, url: 'postgres://weir@127.0.0.1:1/x', query: SELECT 1}}
  - {name: tag, kind: map, config: {set: {site: \"'${site}'\", over: v > limit}, keep: [room, rom]}}
  - {name: out, kind: file-sink, config: {path: out.jsonl}}
streams: [{from: readings, to: both}, {from: limits, to: both}, {from: both, to: rooms}, {from: rooms, to: tag}, {from: tag, to: out}]",
    );
    files.write(
        "r.jsonl",
        "{\"id\":1,\"time\":1700000010,\"v\":5}\nnope\n{\"id\":1,\"time\":1700000030,\"v\":5}\n",
    );
    files.write("l.csv", "id,time,limit\n1,2023-11-14T22:13:20Z,9\n1,2023-11-14T22:13:40Z,3\n");
    files.write("rooms.csv", "id,room\n1,hall\n");
    let ran = weir_in(
        &files,
        "run p.yaml -i readings=r.jsonl -i limits=l.csv -i rooms=rooms.csv --label site=lyon",
    )
    .ok();
    assert_eq!(
        ran["outputs"],
        json!({"out": ([false, true].map(|over| json!({"room": "hall", "over": over, "site": "lyon"})))})
    );
    assert!(
        ran["rejected"][0]["operator"] == "readings"
            && ran["rejected"][0]["reason"].as_str().unwrap().starts_with("r.jsonl:2: ")
    );
    assert!(!files.path("out.jsonl").exists());
    weir_in(&files, "run p.yaml -i readings=r.jsonl").fails(2, "`limits` has no input");
    weir_in(&files, "run p.yaml -i reading=r.jsonl").fails(2, "did you mean `readings`?");
    weir_in(&files, "run p.yaml -i readings=none -i limits=l.csv").fails(2, "cannot read none");
}

#[test]
fn a_field_that_a_sample_lacks_is_named_before_the_pipeline_runs() {
    let files = Workspace::new();
    files.copy_from(&repository().join("examples"));
    files.write("counts.yaml", &files.read("counts.yaml").replace("key: sensor", "key: sensr"));
    for command in ["validate counts.yaml", "run counts.yaml -i in=readings.jsonl"] {
        let Answer { code, stderr, .. } = weir_in(&files, command);
        assert!(
            code == 0 && stderr.starts_with("counts.yaml:") && stderr.contains("did you mean `sensor`?"),
            "{stderr}"
        );
    }
}

#[test]
fn a_program_runs_offline_and_one_wrong_time_sets_off_no_timer() {
    let files = Workspace::new();
    std::fs::create_dir(files.path("data")).unwrap();
    files.write("data/greeting", "hello\n");
    let program = format!(
        "own, kind: external, config: {{command: ['{}'], files: [data]}}",
        binary("test-operator").display()
    );
    let operators = [
        "in, kind: file-source, config: {path: x}",
        &program,
        "quiet, kind: silence, config: {key: sensor, after: 1min}",
        "out, kind: file-sink, config: {path: y}",
    ];
    files.write("p.yaml", &chain("p", "", &operators));
    let row = |(sensor, second): (&str, u64)| {
        format!(
            "{}\n",
            json!({"row": second, "value": 1, "sensor": sensor, "timestamp": 1_700_000_000_000 + 1000 * second})
        )
    };
    files.write(
        "in.jsonl",
        &[("a", 0), ("b", 0), ("a", 30), ("a", 9_000_000), ("a", 50), ("a", 100)].map(row).concat(),
    );
    let ran = weir_in(&files, "run p.yaml -i in=in.jsonl").ok();
    let alarms: Vec<_> = ran["outputs"]["out"]
        .as_array()
        .unwrap()
        .iter()
        .map(|alarm| (alarm["sensor"].clone(), alarm["alarm_time"].clone()))
        .collect();
    assert_eq!(alarms, [(json!("b"), json!(1_700_000_060_000u64))], "{ran}");
}
