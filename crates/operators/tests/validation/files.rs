//! Tests of reading files and reporting their faults.
use weir_model::files::{Document, Fault, FileError};
use weir_operators::CATALOG;

const PIPELINE: &str = "name: counts
slo: {p95: 200ms}
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: in.jsonl, rate: 2000}}
  - {name: count, kind: running-count, config: {key: sensor, into: n}}
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: out.jsonl}}
streams:
  - {from: in, to: count}
  - {from: count, to: out}
";

const SCENARIO: &str = "sites:
  - {name: no, kind: edge, lan: {latency: 1ms, bandwidth: 1Gbps}}
  - {name: cloud, kind: cloud, lan: {latency: 1ms, bandwidth: 1Gbps}}
links:
  - {between: [no, cloud], latency: 75ms, bandwidth: 100Mbps}
nodes:
  - {name: 007, site: no, cores: 2, memory: 1GiB}
operators:
  - {name: a, rate: 1, event_size: 1, pin: 007}
  - {name: b, cpu: 1ms}
streams:
  - {from: a, to: b}
placement: {b: 007}
";

fn faults<T>(text: &str, read: fn(&Document) -> Result<T, FileError>) -> Vec<(usize, String)> {
    let error = Document::parse("f.yaml", text).and_then(|document| read(&document)).err().unwrap();
    let show = |fault: Fault| (fault.line, format!("{}; {}", fault.problem.message, fault.problem.fix));
    error.faults.into_iter().map(show).collect()
}

fn assert_one_fault<T>(
    base: &str,
    read: fn(&Document) -> Result<T, FileError>,
    cases: &[(&str, &str, usize, &str)],
) {
    for (from, to, line, words) in cases {
        let found = faults(&base.replacen(from, to, 1), read);
        assert!(matches!(&found[..], [(at, text)] if at == line && text.contains(words)), "{to}: {found:?}");
    }
}

#[test]
fn pipeline_faults_name_their_line_and_fix() {
    let cases = [
        ("200ms", "200", 2, "needs a unit"),
        ("slo:", "slos:", 2, "did you mean `slo`"),
        ("running-count", "runing-count", 5, "did you mean `running-count`"),
        ("key: sensor, ", "", 5, "`key` is missing"),
        ("rate: 2000", "rate: -1", 4, "not a rate"),
        (", rate: 2000}", "}, rate: 2000", 4, "move it into `config`"),
        ("to: out", "to: otu", 9, "did you mean `out`"),
        ("name: counts", "name: ../x", 1, "cannot be a name"),
        ("name: counts", "name: a\nname: b", 2, "name"),
        ("name: counts", "version: 2\nname: b", 1, "upgrade"),
        ("pin: edge-1", "allow: []", 4, "empty"),
        ("to: out}", "to: out}\n  - {from: out, to: count}", 10, "cycle: count -> out -> count"),
    ];
    assert_one_fault(PIPELINE, |file| file.pipeline(CATALOG), &cases);
}

#[test]
fn scenario_faults_name_their_line_and_fix() {
    let cases = [
        ("100Mbps", "0Mbps", 5, "above 0"),
        ("cores: 2", "cores: 0", 7, "above 0"),
        ("cores: 2", "speed: .nan", 7, "not finite"),
        (", memory: 1GiB", "", 7, "`memory` is missing"),
        ("cpu: 1ms", "cpu: -1ms", 10, "negative"),
        ("rate: 1, ", "", 9, "needs `rate`"),
        ("to: b}", "to: b, share: 1.5}", 12, "not a share"),
        ("{b: 007}", "{b: cloud}", 13, "no node is called `cloud`"),
        ("placement: {b: 007}", "objective: {latency: 0}", 13, "all weights are 0"),
        ("nodes:", "  - {between: [cloud, no], latency: 1ms, bandwidth: 1Gbps}\nnodes:", 6, "two links"),
        ("operators:", "  - {name: cloud, site: no, memory: 1}\noperators:", 8, "used twice"),
    ];
    assert_one_fault(SCENARIO, Document::scenario, &cases);
}

#[test]
fn all_faults_come_at_once() {
    let text = PIPELINE.replace("200ms", "soon").replace("into:", "onto:").replace("to: out", "to: x");
    let lines: Vec<usize> =
        faults(&text, |file| file.pipeline(CATALOG)).into_iter().map(|(line, _)| line).collect();
    assert_eq!(lines, [2, 5, 9]);
}

#[test]
fn names_that_look_like_other_things_stay_names() {
    let fleet = Document::parse("f", SCENARIO).unwrap().fleet().unwrap();
    assert_eq!((fleet.sites[0].name.as_str(), fleet.nodes[0].name.as_str()), ("no", "007"));
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let read = |bytes: &[u8]| {
        Document::parse("f", &weir_model::text::decode(bytes).unwrap()).unwrap().pipeline(CATALOG).unwrap()
    };
    let windows = format!("\u{feff}{}", PIPELINE.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(windows.as_bytes()), read(PIPELINE.as_bytes()));
    assert_eq!(read(&utf16), read(PIPELINE.as_bytes()));
}

proptest::proptest! {
    #[test]
    fn a_damaged_file_is_priced_or_explained(at in 0..SCENARIO.len(), cut in 0..12usize, junk in "[ -~\n]{0,4}") {
        let text = format!("{}{junk}{}", &SCENARIO[..at], &SCENARIO[(at + cut).min(SCENARIO.len())..]);
        match Document::parse("f", &text).and_then(|document| document.scenario()) {
            Ok(scenario) => {
                let evaluation = scenario.evaluate(&scenario.current);
                proptest::prop_assert_eq!(evaluation.feasible, evaluation.cost.is_some());
            }
            Err(error) => proptest::prop_assert!(error.to_string().contains("fix: ")),
        }
    }
}

#[test]
fn what_is_beyond_a_limit_is_refused_by_that_limit() {
    // Programs read files on their main thread, which has a larger stack than a test's.
    std::thread::Builder::new().stack_size(8 << 20).spawn(check_limits).unwrap().join().unwrap();
}

fn check_limits() {
    let many = |count, item: &str| {
        (0..count).map(|index| item.replace('#', &format!("{index}"))).collect::<Vec<_>>().join(", ")
    };
    let bomb: String = (1..12)
        .map(|level| format!("a{level}: &a{level} [{}]\n", many(9, &format!("*a{}", level - 1))))
        .collect();
    for (text, words) in [
        (format!("name: {}{}", "[".repeat(65), "]".repeat(65)), "nested more than 64 deep"),
        (format!("name: {}", "[".repeat(100_000)), "nested more than 64 deep"),
        (format!("a0: &a0 x\n{bomb}"), "too many values or aliases"),
        (format!("? {}\n: 1", "k".repeat(1025)), "longer than 1024 bytes"),
        (
            format!("name: p\ndead_letters: o1\noperators: [{}]", many(513, "{name: o#}")),
            "more than 512 operators",
        ),
        (format!("name: p\nstreams: [{}]", many(4097, "{from: a, to: b}")), "more than 4096 streams"),
        (
            format!("name: p\noperators: [{{kind: route, config: {{routes: {{{}}}}}}}]", many(4097, "r#: a")),
            "more than 4096 expressions",
        ),
        (format!("name: p\noperators: [{{config: {{a: {}}}}}]", "x".repeat(2 << 20)), "larger than 2 MiB"),
        (
            format!("name: p\noperators: [{{config: {}1{}}}]", "{a: ".repeat(25), "}".repeat(25)),
            "nested more than 24 deep",
        ),
        ("name: p\nslo: {low: 31d}".to_owned(), "at most 30 days"),
        (many(5000, "k#: 1").replace(", ", "\n"), "and many more"),
    ] {
        let error = Document::parse("f", &text)
            .and_then(|document| document.pipeline(CATALOG))
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{words}: {error:.300}");
    }
    for (key, count) in [("sites", 4096), ("links", 32_768), ("nodes", 20_000), ("operators", 10_000)] {
        let error = Document::parse(
            "f",
            &format!(
                "{key}: [{}]",
                many(
                    count + 1,
                    if key == "links" { "{between: [a, b], latency: 0, bandwidth: 1Mbps}" } else { "{}" }
                )
            ),
        )
        .unwrap()
        .scenario()
        .unwrap_err();
        assert!(error.to_string().contains(&format!("more than {count} {key}")), "{error}");
    }
}
