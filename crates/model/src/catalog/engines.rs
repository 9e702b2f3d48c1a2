//! The engines that can run a pipeline in place of Weir's workers, and their settings.

use std::collections::BTreeMap;

use http::Uri;
use weir_proto::v1 as pb;

use super::{
    kind::{Kind, read_kind},
    network::{Secret, Tls, secret, url},
    settings::{count_or, duration, optional_text, required_text, text_or},
};
use crate::{basics::problem::Problems, reader::Fields};

const DEFAULT_RESUME_SECONDS: f64 = 60.0;
/// The timeout is bounded because the analyzer waits for a stop, a resume and a rollback.
const LONGEST_RESUME_SECONDS: f64 = 600.0;

#[derive(Clone, Debug, PartialEq)]
pub enum EngineConfig {
    Flink(Box<Flink>),
    /// The engine itself calls `EngineService`.
    Caller(Caller),
    Process(Box<Process>),
    Kubernetes(Box<Pods>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub url: Uri,
    pub tls: Option<Tls>,
    pub token: Option<Secret>,
}

/// This names a group of processes that Weir did not start.
#[derive(Clone, Debug, PartialEq)]
pub enum Adopted {
    Unit(String),
    Cgroup(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Flink {
    pub rest: Server,
    pub jar: String,
    pub entry_class: Option<String>,
    pub args: Vec<String>,
    /// Savepoints go to this directory, or by default to the cluster's own.
    pub savepoints: Option<String>,
    pub from_savepoint: Option<String>,
    pub workers: Option<Adopted>,
    pub resume_seconds: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    pub workers: Option<Adopted>,
    pub resume_seconds: f64,
}

/// These settings say what to read from a Prometheus page.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    /// The histogram of this name must be in seconds.
    pub histogram: String,
    pub labels: BTreeMap<String, String>,
    pub backlog: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub group: Adopted,
    pub metrics: Server,
    pub series: Histogram,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pods {
    pub namespace: String,
    pub selector: BTreeMap<String, String>,
    /// The default is the pod's only container.
    pub container: Option<String>,
    pub port: u16,
    pub path: String,
    pub series: Histogram,
}

pub(crate) const ENGINES: &[Kind<EngineConfig>] = &[
    Kind::new("flink", "A DataStream job on a Flink session cluster", flink),
    Kind::new("storm", "A topology under Weir's Storm scheduler", caller),
    Kind::new("process", "A cgroup or a systemd unit", process),
    Kind::new("kubernetes", "The pods that have some labels", pods),
    Kind::new("external", "Any that calls weir.v1.EngineService", caller),
];

impl EngineConfig {
    pub fn new(engine: &pb::Engine) -> Result<EngineConfig, Problems> {
        read_kind(ENGINES, "engine", &engine.kind, engine.config.as_ref())
    }
}

fn server(fields: &Fields, key: &'static str, example: &str) -> Option<Server> {
    let address = url(fields, key, ["http", "https"], example);
    let token = fields.get("token").and_then(|field| secret(&field));
    address.map(|(url, tls)| Server { url, tls, token })
}

fn adopted(fields: &Fields) -> Option<Adopted> {
    let is_unit = |name: &str| {
        name.len() <= 255
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c))
            && [".service", ".scope", ".slice"].iter().any(|suffix| name.ends_with(suffix))
    };
    match ["unit", "cgroup"].map(|key| optional_text(fields, key)) {
        [None, None] => None,
        [Some(unit), None] if is_unit(&unit) => Some(Adopted::Unit(unit)),
        [Some(_), None] => {
            fields.get("unit")?.fail("this is not a unit's whole name", "write it like api.service")
        }
        [None, Some(path)] if path.starts_with('/') => Some(Adopted::Cgroup(path)),
        [None, Some(_)] => {
            fields.get("cgroup")?.fail("this is not a whole path", "write it like /sys/fs/cgroup/api")
        }
        [Some(_), Some(_)] => fields.get("unit")?.fail("`unit` and `cgroup` are both set", "remove one"),
    }
}

fn resume_seconds(fields: &Fields) -> f64 {
    let seconds = fields.get("resume_timeout").and_then(duration).unwrap_or(DEFAULT_RESUME_SECONDS);
    if !(1.0..=LONGEST_RESUME_SECONDS).contains(&seconds) {
        fields.refuse("resume_timeout", "it must be from 1 s to 10 min", "write it like 60s");
    }
    seconds
}

fn flink(fields: &Fields) -> Option<EngineConfig> {
    let (rest, jar) =
        (server(fields, "rest", "http://jobmanager:8081"), required_text(fields, "jar", "job.jar"));
    let [entry_class, savepoints, from_savepoint] =
        ["entry_class", "savepoints", "from_savepoint"].map(|key| optional_text(fields, key));
    let args = fields.get("args").and_then(|field| field.list(|item| item.code())).unwrap_or_default();
    let (workers, resume_seconds) = (adopted(fields), resume_seconds(fields));
    let (rest, jar) = (rest?, jar?);
    let flink = Flink { rest, jar, entry_class, args, savepoints, from_savepoint, workers, resume_seconds };
    Some(EngineConfig::Flink(flink.into()))
}

fn caller(fields: &Fields) -> Option<EngineConfig> {
    Some(EngineConfig::Caller(Caller { workers: adopted(fields), resume_seconds: resume_seconds(fields) }))
}

fn series(fields: &Fields) -> Option<Histogram> {
    let (labels, backlog) = (fields.texts("labels"), optional_text(fields, "backlog"));
    let histogram = required_text(fields, "histogram", "request_duration_seconds")?;
    Some(Histogram { histogram: histogram.trim_end_matches("_bucket").to_owned(), labels, backlog })
}

fn process(fields: &Fields) -> Option<EngineConfig> {
    let (group, series) = (adopted(fields), series(fields));
    let metrics = server(fields, "metrics", "http://127.0.0.1:9100/metrics");
    if fields.get("unit").or(fields.get("cgroup")).is_none() {
        fields.fail::<()>("there is nothing to adopt", "give `unit` or `cgroup`");
    }
    Some(EngineConfig::Process(Process { group: group?, metrics: metrics?, series: series? }.into()))
}

fn pods(fields: &Fields) -> Option<EngineConfig> {
    let (namespace, path) = (text_or(fields, "namespace", "default"), text_or(fields, "path", "/metrics"));
    let is_plain =
        |text: &str, marks: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c));
    if !is_plain(&namespace, "-") {
        fields.refuse("namespace", "this is not a namespace's name", "use letters, digits and `-`");
    }
    if !path.starts_with('/') || path.parse::<Uri>().is_err() {
        fields.refuse("path", "this is not a path", "write it like /metrics");
    }
    let selector = fields.require("selector", "{app: api}").and_then(|field| {
        let labels = field.table(|value| value.text())?;
        match labels.iter().all(|(key, value)| is_plain(key, "-_./") && is_plain(value, "-_.")) {
            true if !labels.is_empty() => Some(labels),
            _ => field.fail("these are not labels of pods", "write them like {app: api}"),
        }
    });
    let port = fields.require("port", "9100").map(|_| count_or(fields, "port", 1..=0xffff, 0) as u16);
    let (container, series) = (optional_text(fields, "container"), series(fields));
    let pods = Pods { namespace, selector: selector?, container, port: port?, path, series: series? };
    Some(EngineConfig::Kubernetes(pods.into()))
}
