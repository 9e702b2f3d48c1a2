//! A cluster under `weir up`, and the files that its pipelines use.

use std::{
    io::{BufRead, BufReader, Write},
    ops::Deref,
    path::PathBuf,
    process::Command,
    sync::Arc,
};

use serde_json::Value;

use super::{Answer, Process, binary, eventually, program, program_after};

/// A data directory, and the analyzer whose agents use it.
#[derive(Clone)]
pub struct Workspace {
    pub directory: Arc<tempfile::TempDir>,
    pub server: String,
    /// For --tls-dir.
    pub identity: Option<PathBuf>,
    /// A command that runs the client.
    pub before: Vec<String>,
}

pub struct Cluster {
    pub up: Process,
    /// What `weir up --json` printed.
    pub started: Value,
    pub workspace: Workspace,
}

/// JSON lines with this many distinct sensors.
pub fn readings(rows: usize, sensors: usize) -> String {
    (0..rows)
        .map(|row| {
            format!(
                "{{\"row\":{row},\"sensor\":\"s{}\",\"value\":{}}}\n",
                row * 7919 % sensors,
                row * 31 % 997
            )
        })
        .collect()
}

/// Reads `in.jsonl` on edge-1 and writes `NAME.jsonl` on cloud-1. Only users move its operators.
pub fn counts_pipeline(name: &str, source_settings: &str) -> String {
    format!(
        "name: {name}
mode: advise
operators:
  - {{name: in, kind: file-source, pin: edge-1, config: {{path: in.jsonl, format: jsonl, {source_settings}}}}}
  - {{name: count, kind: running-count, config: {{key: sensor, into: n}}}}
  - {{name: out, kind: file-sink, pin: cloud-1, config: {{path: {name}.jsonl}}}}
streams:
  - {{from: in, to: count}}
  - {{from: count, to: out}}
"
    )
}

/// A pipeline whose operators each feed the next. Each is the inside of its braces, and starts with its name.
pub fn chain(name: &str, settings: &str, operators: &[&str]) -> String {
    let names: Vec<&str> = operators.iter().map(|operator| operator.split(',').next().unwrap()).collect();
    let streams: String =
        names.windows(2).map(|pair| format!("  - {{from: {}, to: {}}}\n", pair[0], pair[1])).collect();
    let operators: String = operators.iter().map(|operator| format!("  - {{name: {operator}}}\n")).collect();
    format!("name: {name}\nmode: advise\n{settings}\noperators:\n{operators}streams:\n{streams}")
}

/// Averages in the cloud what would better be averaged at the edge.
pub fn misplaced_pipeline(settings: &str) -> String {
    let mean = "kind: window-average, config: {key: sensor, fields: [value], size: 10}";
    counts_pipeline("p", "loop: true, rate: 1000")
        .replace("kind: running-count, config: {key: sensor, into: n}", mean)
        .replace("mode: advise", &format!("placement: {{count: cloud-1}}\n{settings}"))
}

/// Has the sink of a counts pipeline write each event's id.
pub fn with_ids(pipeline: &str) -> String {
    pipeline.replace("name: out,", "name: out, id_field: id,")
}

impl Workspace {
    pub fn new() -> Workspace {
        Workspace {
            directory: Arc::new(tempfile::tempdir().unwrap()),
            server: String::new(),
            identity: None,
            before: Vec::new(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> String {
        std::fs::write(self.path(name), text).unwrap();
        self.path(name).display().to_string()
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn weir(&self, arguments: &[&str]) -> Answer {
        let mut command = program_after(&self.before, binary("weir"));
        command.envs(self.identity.iter().map(|identity| ("WEIR_TLS_DIR", identity)));
        Answer::of(command.args(arguments).env("WEIR_SERVER", &self.server))
    }

    pub fn apply(&self, pipeline: &str) -> Answer {
        self.weir(&["apply", &self.write("pipeline.yaml", pipeline)])
    }

    pub fn apply_dropping_state(&self, pipeline: &str) -> Answer {
        self.weir(&["apply", "--drop-state", &self.write("pipeline.yaml", pipeline)])
    }

    pub fn pipeline(&self, name: &str) -> Value {
        let status = self.weir(&["status"]).ok();
        status["pipelines"]
            .as_array()
            .unwrap()
            .iter()
            .find(|pipeline| pipeline["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    /// Waits until an operator's status is such, and gives it.
    #[track_caller]
    pub fn operator_when(
        &self,
        pipeline: &str,
        name: &str,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Value {
        eventually(what, || {
            self.pipeline(pipeline)["operators"]
                .as_array()?
                .iter()
                .find(|operator| operator["name"] == name && holds(operator))
                .cloned()
        })
    }

    pub fn decisions(&self) -> Vec<Value> {
        self.weir(&["decisions", "--last", "1000"]).ok()["decisions"].as_array().unwrap().clone()
    }

    /// Waits for a decision that is such, and gives the newest.
    #[track_caller]
    pub fn decision_when(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || self.decisions().into_iter().rfind(&holds))
    }

    /// That every decision so far is made again with the same answer.
    #[track_caller]
    pub fn assert_replayed(&self) {
        for decision in self.decisions() {
            assert_eq!(self.weir(&["replay", &decision["id"].to_string()]).ok()["same"], true);
        }
    }

    /// Waits for that many JSON lines, and gives all that there are.
    #[track_caller]
    pub fn records(&self, name: &str, count: usize) -> Vec<Value> {
        self.wait_for_lines(name, count);
        let text = self.read(name);
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn append(&self, name: &str, text: &str) {
        let mut file = std::fs::File::options().create(true).append(true).open(self.path(name)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    /// Copies the files of a folder in.
    pub fn copy_from(&self, folder: &std::path::Path) {
        for file in folder.read_dir().unwrap().map(Result::unwrap).filter(|file| file.path().is_file()) {
            std::fs::write(self.directory.path().join(file.file_name()), std::fs::read(file.path()).unwrap())
                .unwrap();
        }
    }

    /// Writes `ca.pem`, and from it `cert.pem` and `key.pem` for localhost; and `other-ca.pem`, which signed nothing.
    pub fn write_certificates(&self) {
        let authority = |name: &str| {
            let mut settings = rcgen::CertificateParams::default();
            settings.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
            settings.distinguished_name.push(rcgen::DnType::CommonName, name);
            let authority =
                rcgen::CertifiedIssuer::self_signed(settings, rcgen::KeyPair::generate().unwrap()).unwrap();
            self.write(name, &authority.pem());
            authority
        };
        let (key, settings) = (
            rcgen::KeyPair::generate().unwrap(),
            rcgen::CertificateParams::new(["localhost".into(), "::1".into()]),
        );
        self.write("cert.pem", &settings.unwrap().signed_by(&key, &authority("ca.pem")).unwrap().pem());
        self.write("key.pem", &key.serialize_pem());
        authority("other-ca.pem");
    }

    /// Waits until `weir status` names such a problem, or with `None` has none.
    #[track_caller]
    pub fn wait_for_problem(&self, pipeline: &str, words: Option<&str>) {
        eventually(&format!("the problem of {pipeline} is {words:?}"), || {
            let problems = self.pipeline(pipeline)["problems"].to_string();
            words.map_or(problems == "[]", |words| problems.contains(words)).then_some(())
        });
    }

    /// The same for its warnings.
    #[track_caller]
    pub fn wait_for_warning(&self, pipeline: &str, words: Option<&str>) {
        eventually(&format!("the warning of {pipeline} is {words:?}"), || {
            let warnings = self.pipeline(pipeline)["warnings"].to_string();
            words.map_or(warnings == "[]", |words| warnings.contains(words)).then_some(())
        });
    }

    #[track_caller]
    pub fn wait_for_events(&self, pipeline: &str, operator: &str, count: u64) {
        self.operator_when(pipeline, operator, "it has had its events", |own| own["events_in"] == count);
    }

    /// The reasons of its first dead letters.
    #[track_caller]
    pub fn reasons(&self, pipeline: &str, count: usize) -> Vec<String> {
        let letters = self
            .weir(&["tail", pipeline, "--rejected", "--count", &count.to_string(), "--duration", "90s"])
            .ok();
        letters["events"]
            .as_array()
            .unwrap()
            .iter()
            .map(|event| event["record"]["reason"].as_str().unwrap().to_owned())
            .collect()
    }

    /// All files below a folder of it.
    pub fn files_in(&self, folder: impl AsRef<std::path::Path>) -> Vec<PathBuf> {
        let entries =
            self.directory.path().join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
        entries.flat_map(|path| if path.is_dir() { self.files_in(path) } else { vec![path] }).collect()
    }

    pub fn lines_of(&self, name: &str) -> usize {
        self.read(name).matches('\n').count()
    }

    #[track_caller]
    pub fn wait_for_lines(&self, name: &str, lines: usize) {
        eventually(&format!("{name} has {lines} lines"), || (self.lines_of(name) >= lines).then_some(()));
    }

    /// That the output of a counts pipeline is its first `rows` rows, once each, in order, rightly counted.
    #[track_caller]
    pub fn assert_counted(&self, name: &str, rows: usize) {
        let (input, mut counts) = (self.read("in.jsonl"), std::collections::HashMap::new());
        let expected = input.lines().cycle().take(rows).map(|line| {
            let count =
                counts.entry(line.split('"').nth(5).unwrap()).and_modify(|count| *count += 1).or_insert(1);
            format!("{},\"n\":{count}}}", line.trim_end_matches('}'))
        });
        self.wait_for_lines(&format!("{name}.jsonl"), rows);
        let output = self.read(&format!("{name}.jsonl"));
        output.lines().zip(expected).for_each(|(actual, expected)| assert_eq!(actual, expected));
        assert_eq!(output.lines().count(), rows);
    }
}

impl Cluster {
    pub fn start() -> Cluster {
        Cluster::start_in(Workspace::new(), |_| {})
    }

    /// The default fleet's names, with another link between the edge and the cloud.
    pub fn with_link(link: &str) -> Cluster {
        let workspace = Workspace::new();
        let fleet = format!(
            "sites:
  - {{name: edge, kind: edge, lan: {{latency: 0ms, bandwidth: 10Gbps}}}}
  - {{name: cloud, kind: cloud, lan: {{latency: 0ms, bandwidth: 10Gbps}}}}
links: [{{between: [edge, cloud], {link}}}]
nodes:
  - {{name: edge-1, site: edge, cores: 2, memory: 1GiB}}
  - {{name: edge-2, site: edge, cores: 2, memory: 1GiB}}
  - {{name: cloud-1, site: cloud, cores: 2, memory: 1GiB}}
  - {{name: cloud-2, site: cloud, cores: 2, memory: 1GiB}}"
        );
        let fleet = workspace.write("fleet.yaml", &fleet);
        Cluster::start_in(workspace, |up| _ = up.arg(fleet))
    }

    /// It may run `test-operator`, which starts only with the file `data/greeting`.
    pub fn with_program(workspace: Workspace, adjust: impl FnOnce(&mut Command)) -> Cluster {
        std::fs::create_dir_all(workspace.path("data")).unwrap();
        workspace.write("data/greeting", "hello\n");
        let path = format!(
            "{}:{}",
            binary("test-operator").parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        Cluster::start_in(workspace, |up| {
            adjust(up.args(["--allow-program", "test-operator"]).env("PATH", path))
        })
    }

    pub fn start_in(workspace: Workspace, adjust: impl FnOnce(&mut Command)) -> Cluster {
        let mut command = program("weir");
        command
            .args(["up", "--json", "--listen", "127.0.0.1:0", "--interval", "1s", "--data-dir"])
            .arg(workspace.directory.path());
        adjust(command.env("WEIR_LOG", "error"));
        let mut up = Process::spawn(&mut command);
        let line = BufReader::new(up.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let started: Value = serde_json::from_str(&line).unwrap();
        let server = started["server"].as_str().unwrap().to_owned();
        Cluster { up, started, workspace: Workspace { server, ..workspace } }
    }

    fn process(&self, name: &str) -> &Value {
        self.started["processes"].as_array().unwrap().iter().find(|process| process["name"] == name).unwrap()
    }

    /// Of a service or an agent, as first started.
    pub fn pid(&self, name: &str) -> u64 {
        self.process(name)["pid"].as_u64().unwrap()
    }

    pub fn address(&self, name: &str) -> &str {
        self.process(name)["address"].as_str().unwrap()
    }

    pub fn has_cgroups(&self) -> bool {
        self.started["nodes"][0]["enforcement"] != "cooperative"
    }
}

impl Deref for Cluster {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}
