//! The built-in operators and their settings.

mod analytics;
mod engines;
mod files;
mod formats;
mod joins;
mod network;
mod program;
mod settings;
mod transforms;
mod windows;

pub use self::{
    analytics::*, engines::*, files::*, formats::*, joins::*, network::*, program::*, settings::Keys,
    transforms::*, windows::*,
};
use weir_proto::v1 as pb;

use crate::{
    basics::problem::{Problems, suggest},
    reader::{self, Fields, tree::Tree},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Config {
    FileSource(FileSource),
    MqttSource(MqttSource),
    HttpSource(Endpoint, Decoding),
    GrpcSource(Endpoint, Decoding),
    FileSink { path: String, encoding: Encoding },
    MqttSink(MqttSink),
    HttpSink(HttpSink),
    GrpcSink(Endpoint),
    SenmlParse { field: String },
    Filter(Filter),
    Map(Map),
    Route(Route),
    Split(Split),
    Rejoin(JoinTimeout),
    Join(Join),
    CountWindow(CountWindow),
    TimeWindow(TimeWindow),
    WindowAverage(WindowAverage),
    RunningCount(RunningCount),
    RangeFilter(RangeFilter),
    BloomFilter(BloomFilter),
    Annotate(Annotate),
    Interpolate(Interpolate),
    Kalman(Kalman),
    SlidingRegression(SlidingRegression),
    DistinctCount(DistinctCount),
    DecisionTree(Scoring),
    LinearRegression(Scoring),
    External(External),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Source,
    Transform,
    Sink,
}

pub(crate) struct Kind<T = Config> {
    pub name: &'static str,
    pub summary: &'static str,
    pub read: fn(&Fields) -> Option<T>,
}

const fn kind(name: &'static str, read: fn(&Fields) -> Option<Config>, summary: &'static str) -> Kind {
    Kind { name, summary, read }
}

pub(crate) const KINDS: &[Kind] = &[
    kind("file-source", files::source, "Reads, loops, follows or replays a file"),
    kind("mqtt-source", network::mqtt_source, "Subscribes to topics of an MQTT broker"),
    kind("http-source", network::http_source, "Takes what is posted to it"),
    kind("grpc-source", network::grpc_source, "Serves weir.v1.PublishService"),
    kind("file-sink", files::sink, "Appends a record a line to a file"),
    kind("mqtt-sink", network::mqtt_sink, "Publishes to an MQTT broker"),
    kind("http-sink", network::http_sink, "Posts records to a URL"),
    kind("grpc-sink", network::grpc_sink, "Serves weir.v1.SubscribeService"),
    kind("senml-parse", transforms::senml_parse, "Parses the SenML text in a field"),
    kind("filter", transforms::filter, "Keeps the records for which a CEL expression is true"),
    kind("map", transforms::map, "Sets fields by CEL expressions, and keeps or drops others"),
    kind("route", transforms::route, "Sends a record to each output whose CEL expression is true"),
    kind("split", joins::split, "Makes a record of each of some fields, or of each item of a list"),
    kind("join", joins::join, "Merges records of several streams by key, or undoes a split"),
    kind("count-window", windows::by_count, "Aggregates tumbling or sliding windows of records"),
    kind("time-window", windows::by_time, "Aggregates tumbling or sliding windows of event time"),
    kind("window-average", windows::average, "Emits every Nth record of a key, with means for readings"),
    kind("running-count", windows::running_count, "Numbers the records of each key"),
    kind("range-filter", transforms::range_filter, "Drops or clears readings that are out of range"),
    kind("bloom-filter", analytics::bloom_filter, "Drops or clears records whose id is not listed"),
    kind("annotate", analytics::annotate, "Adds the columns of a table's row"),
    kind("interpolate", analytics::interpolate, "Fills gaps with the mean of recent readings"),
    kind("kalman", analytics::kalman, "Smooths a reading"),
    kind("sliding-regression", analytics::sliding_regression, "Forecasts a reading from its trend"),
    kind("distinct-count", analytics::distinct_count, "Estimates how many different values a field has had"),
    kind("decision-tree", analytics::decision_tree, "Scores records with a decision tree"),
    kind("linear-regression", analytics::linear_regression, "Scores records with a linear model"),
    kind("external", program::external, "Runs a program that serves weir.v1.OperatorService"),
];

fn read_kind<T>(
    kinds: &[Kind<T>],
    at: &str,
    name: &str,
    config: Option<&prost_types::Struct>,
) -> Result<T, Problems> {
    let Some(kind) = kinds.iter().find(|kind| kind.name == name) else {
        let mut problems = Problems::default();
        let message =
            if name.is_empty() { "`kind` is missing".into() } else { format!("unknown kind `{name}`") };
        problems.add(format!("{at}.kind"), message, suggest(name, kinds.iter().map(|kind| kind.name)));
        return Err(problems);
    };
    let tree = Tree::from_struct(&config.cloned().unwrap_or_default());
    match reader::read(&tree, &format!("{at}.config"), kind.read) {
        (Some(config), problems) => problems.or(config),
        (None, problems) => Err(problems),
    }
}

impl Config {
    /// Reads an operator's `kind` and `config`. Paths of problems start with `at`.
    pub fn new(at: &str, operator: &pb::Operator) -> Result<Config, Problems> {
        read_kind(KINDS, at, &operator.kind, operator.config.as_ref())
    }

    pub fn role(&self) -> Role {
        use Config::*;
        match self {
            FileSource(_) | MqttSource(_) | HttpSource(..) | GrpcSource(..) => Role::Source,
            FileSink { .. } | MqttSink(_) | HttpSink(_) | GrpcSink(_) => Role::Sink,
            _ => Role::Transform,
        }
    }

    /// Returns the path of the file that the operator reads or writes on its node.
    pub fn path(&self) -> Option<&str> {
        match self {
            Config::FileSource(FileSource { path, .. }) | Config::FileSink { path, .. } => Some(path),
            _ => None,
        }
    }

    /// Says what ties the operator to its node. Paths, addresses and secrets mean something else on another.
    pub fn anchor(&self) -> Option<String> {
        Some(match self {
            Config::MqttSource(MqttSource { broker, .. }) | Config::MqttSink(MqttSink { broker, .. }) => {
                format!("it reaches {} from its node", broker.url)
            }
            Config::HttpSink(sink) => format!("it reaches {} from its node", sink.url),
            Config::HttpSource(endpoint, _)
            | Config::GrpcSource(endpoint, _)
            | Config::GrpcSink(endpoint) => {
                format!("it listens on {} on its node", endpoint.listen)
            }
            other => format!("it uses the file {} on its node", other.path()?),
        })
    }

    /// Lists the files that travel with the operator, as pairs of a setting and a file name.
    pub fn carried_files(&self) -> Vec<(&'static str, &str)> {
        match self {
            Config::FileSource(FileSource { pace: Some(Pace::Trace { file, .. }), .. }) => {
                vec![("trace", file)]
            }
            Config::BloomFilter(filter) => vec![("members", &filter.members)],
            Config::Annotate(annotate) => vec![("table", &annotate.table)],
            Config::DecisionTree(scoring) | Config::LinearRegression(scoring) => {
                vec![("model", &scoring.model)]
            }
            Config::External(external) => external.files.iter().map(|file| ("files", &**file)).collect(),
            _ => Vec::new(),
        }
    }

    /// Lists the operator's outputs other than the main one and its dead letters.
    pub fn routes(&self) -> Vec<&str> {
        match self {
            Config::Route(route) => route.routes.iter().map(|(name, _)| name.as_str()).collect(),
            _ => Vec::new(),
        }
    }

    pub fn broker(&self) -> Option<&Broker> {
        match self {
            Config::MqttSource(MqttSource { broker, .. }) | Config::MqttSink(MqttSink { broker, .. }) => {
                Some(broker)
            }
            _ => None,
        }
    }

    /// Returns the broker's host and port and the client id, if a broker queues messages for the operator.
    pub fn session(&self, uid: &str, operator: &str) -> Option<(String, u16, String)> {
        let broker = self.broker().filter(|broker| broker.acknowledged && self.role() == Role::Source)?;
        let host = if broker.is_local() { "localhost" } else { &broker.host };
        Some((host.to_owned(), broker.port, broker.client_id(uid, operator)))
    }

    /// Lists the fields that the operator names but can do without. One that never comes is likely misspelt.
    pub fn optional_fields(&self) -> Vec<&str> {
        use Config::*;
        let fields: Vec<&String> = match self {
            Map(map) => {
                let is_read = |name: &&String| map.set.iter().all(|(set, _)| set != *name);
                map.keep.iter().chain(&map.drop).filter(is_read).collect()
            }
            FileSink { encoding: Encoding::Csv(columns), .. }
            | MqttSink(self::MqttSink { encoding: Encoding::Csv(columns), .. })
            | HttpSink(self::HttpSink { encoding: Encoding::Csv(columns), .. }) => columns.iter().collect(),
            Split(self::Split::Fields(fields))
            | Interpolate(self::Interpolate { fields, .. })
            | WindowAverage(self::WindowAverage { fields, .. }) => fields.iter().collect(),
            CountWindow(self::CountWindow { window }) | TimeWindow(self::TimeWindow { window, .. }) => {
                return window.inputs().into_iter().map(|(name, _)| name).collect();
            }
            Kalman(self::Kalman { series, .. })
            | SlidingRegression(self::SlidingRegression { series, .. })
            | DistinctCount(self::DistinctCount { series, .. }) => vec![&series.field],
            RangeFilter(filter) if !filter.parts => filter.ranges.keys().collect(),
            _ => Vec::new(),
        };
        fields.into_iter().map(String::as_str).collect()
    }

    /// Returns how much silence makes the operator's timers fire, if it has any.
    pub fn timeout_seconds(&self) -> Option<f64> {
        use Config::*;
        match self {
            Rejoin(patience) | Join(self::Join { patience, .. }) => Some(patience.within_seconds),
            TimeWindow(window) => Some(window.idle_seconds),
            CountWindow(self::CountWindow { window: Window { keys, .. } })
            | Interpolate(self::Interpolate { keys, .. })
            | Kalman(self::Kalman { series: Series { keys, .. }, .. })
            | SlidingRegression(self::SlidingRegression { series: Series { keys, .. }, .. })
            | DistinctCount(self::DistinctCount { series: Series { keys, .. }, .. }) => {
                keys.forget_after_seconds
            }
            _ => None,
        }
    }

    /// Returns whether starting the operator afresh changes what it will emit.
    pub fn has_state(&self) -> bool {
        use Config::*;
        matches!(
            self,
            FileSource(_)
                | Rejoin(_)
                | Join(_)
                | CountWindow(_)
                | TimeWindow(_)
                | WindowAverage(_)
                | RunningCount(_)
                | Interpolate(_)
                | Kalman(_)
                | SlidingRegression(_)
                | DistinctCount(_)
                | External(_)
        )
    }

    /// Returns whether the operator's state can hold events that are only passing through.
    pub fn holds_events(&self) -> bool {
        matches!(self, Config::External(_)) || (self.role() != Role::Transform && self.path().is_none())
    }

    /// Returns whether state that was built up under `old` can be carried over to these settings.
    pub fn continues(&self, old: &Config) -> bool {
        use Config::*;
        match (self, old) {
            (FileSource(new), FileSource(old)) => {
                (&new.path, new.decoding.format) == (&old.path, old.decoding.format)
            }
            (FileSink { .. }, _) => self == old,
            (Join(new), Join(old)) => (&new.key, &new.latest) == (&old.key, &old.latest),
            (CountWindow(new), CountWindow(old)) => new.window.continues(&old.window),
            (TimeWindow(new), TimeWindow(old)) => new.window.continues(&old.window) && new.time == old.time,
            (WindowAverage(new), WindowAverage(old)) => (&new.key, new.size) == (&old.key, old.size),
            (RunningCount(new), RunningCount(old)) => new.key == old.key,
            (Interpolate(new), Interpolate(old)) => new.keys.fields == old.keys.fields,
            (Kalman(new), Kalman(old)) => new.series.continues(&old.series),
            (SlidingRegression(new), SlidingRegression(old)) => new.series.continues(&old.series),
            (DistinctCount(new), DistinctCount(old)) => {
                new.series.continues(&old.series) && new.precision == old.precision
            }
            (External(new), External(old)) => new.command == old.command,
            // The other kinds hold only the events that are passing through them.
            _ => std::mem::discriminant(self) == std::mem::discriminant(old),
        }
    }
}

pub const MAIN: &str = "main";

/// Every operator sends its dead letters to the output of this name.
pub const REJECTED: &str = "rejected";
