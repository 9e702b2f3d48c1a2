//! Describes a kind of operator to the code that checks and places pipelines.

use std::{any::Any, fmt::Debug, sync::Arc};

use weir_proto::v1 as pb;

use super::{Decoding, FieldUse, network::Broker};
use crate::{
    basics::problem::{Problems, suggest},
    expression::Expression,
    reader::{self, Fields, tree::Tree},
};

pub const MAIN: &str = "main";

/// Every operator sends its dead letters to the output of this name.
pub const REJECTED: &str = "rejected";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Source,
    Transform,
    Sink,
}

/// A kind ties the name that pipeline files use to the function that reads its `config`. The same function
/// generates the kind's JSON Schema.
pub struct Kind<T> {
    pub name: &'static str,
    pub summary: &'static str,
    pub read: fn(&Fields) -> Option<T>,
    pub has_expression_tables: bool,
    pub takes_any_key: bool,
    pub manual: &'static Manual,
}

/// This is what the reference and editors say of a kind. The texts are Markdown.
pub struct Manual {
    pub about: &'static str,
    /// This is a `config`, in YAML.
    pub example: &'static str,
    /// Each is the path of a setting, and what it does. Those that many kinds share are described once, elsewhere.
    pub settings: &'static [(&'static str, &'static str)],
}

impl<T> Kind<T> {
    pub const fn new(name: &'static str, summary: &'static str, read: fn(&Fields) -> Option<T>) -> Kind<T> {
        let manual = &Manual { about: "", example: "", settings: &[] };
        Kind { name, summary, read, has_expression_tables: false, takes_any_key: false, manual }
    }

    pub const fn described_by(self, manual: &'static Manual) -> Kind<T> {
        Kind { manual, ..self }
    }

    /// Such a kind has no state. It takes a `key` all the same, which then only divides its events among replicas.
    pub const fn stateless(self) -> Kind<T> {
        Kind { takes_any_key: true, ..self }
    }

    pub fn read_config(&self, fields: &Fields) -> Option<T> {
        if self.takes_any_key {
            super::settings::names(fields, "key");
        }
        // Only validation uses a source's `fields`.
        if self.name.ends_with("-source") {
            super::settings::names(fields, "fields");
        }
        (self.read)(fields)
    }

    /// Compiling is slow, so the entries of such a kind's tables are counted before its settings are read.
    pub const fn with_expression_tables(self) -> Kind<T> {
        Kind { has_expression_tables: true, ..self }
    }
}

/// Reads `config` as the kind called `name`. Paths of problems start with `at`.
pub fn read_kind<T>(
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
    match reader::read(&tree, &format!("{at}.config"), |fields| kind.read_config(fields)) {
        (Some(config), problems) => problems.or(config),
        (None, problems) => Err(problems),
    }
}

/// A catalog knows every kind of operator.
pub trait Catalog: Any + Debug + Sync {
    /// Reads an operator's `kind` and `config`. Paths of problems start with `at`.
    fn read(&self, at: &str, operator: &pb::Operator) -> Result<Arc<dyn Settings>, Problems>;

    fn has_expression_tables(&self, kind: &str) -> bool;

    /// Returns `None` if the settings are not valid, or if an engine runs the operator.
    fn settings(&self, operator: &pb::Operator) -> Option<Arc<dyn Settings>> {
        self.read("", operator).ok()
    }
}

impl PartialEq for dyn Catalog {
    fn eq(&self, other: &dyn Catalog) -> bool {
        (self as &dyn Any).type_id() == (other as &dyn Any).type_id()
    }
}

/// This is one operator of a pipeline that a user applies.
pub struct Admission<'a> {
    /// Paths of problems start with this text.
    pub at: &'a str,
    pub operator: &'a pb::Operator,
    pub all: &'a [(&'a pb::Operator, &'a dyn Settings)],
}

/// One operator's settings answer these questions. The defaults describe a transform without state.
pub trait Settings: Any + Debug + Send + Sync {
    fn role(&self) -> Role {
        Role::Transform
    }

    /// Returns whether starting the operator afresh changes what it will emit.
    fn has_state(&self) -> bool {
        false
    }

    /// Returns whether state that was built up under `old` can be carried over to these settings.
    fn continues(&self, old: &dyn Settings) -> bool {
        self.type_id() == (old as &dyn Any).type_id()
    }

    /// Returns whether the operator's state can hold events that are only passing through.
    fn holds_events(&self) -> bool {
        self.role() != Role::Transform && self.path().is_none()
    }

    /// Such a source reads several files or partitions at once, so the order of its rows depends on when they grow.
    fn merges_inputs(&self) -> bool {
        false
    }

    /// Such a sink delivers each event once, and takes back what a power cut has undone.
    fn is_transactional(&self) -> bool {
        false
    }

    /// Returns the path of the file that the operator reads or writes on its node.
    fn path(&self) -> Option<&str> {
        None
    }

    /// Says what ties the operator to its node. Files, ports and journals cannot go to another.
    fn anchor(&self) -> Option<String> {
        Some(format!("it uses the file {} on its node", self.path()?))
    }

    /// Such an operator can move only between nodes that share their loopback addresses.
    fn dials_loopback(&self) -> bool {
        false
    }

    /// Lists the files that travel with the operator, as pairs of a setting and a file name.
    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        Vec::new()
    }

    /// A program may carry whole directories, and may be slow to start.
    fn is_program(&self) -> bool {
        false
    }

    /// Lists the operator's outputs other than the main one and its dead letters.
    fn routes(&self) -> Vec<&str> {
        Vec::new()
    }

    fn broker(&self) -> Option<&Broker> {
        None
    }

    /// Says which fields its settings name, apart from those in expressions, and which its output has. The worker
    /// makes those that are nested available to the operator.
    fn fields(&self) -> FieldUse {
        FieldUse::default()
    }

    /// Returns how a source reads its text.
    fn decoding(&self) -> Option<&Decoding> {
        None
    }

    /// Lists the fields that the operator names but can do without. One that never comes is likely misspelt.
    fn optional_fields(&self) -> Vec<&str> {
        Vec::new()
    }

    /// Lists the operator's expressions, each with the path of its setting below `config`.
    fn expressions(&self) -> Vec<(String, &Expression)> {
        Vec::new()
    }

    /// Returns how much silence makes the operator's timers fire, if it has any.
    fn timeout_seconds(&self) -> Option<f64> {
        None
    }

    /// Such an operator needs to know by which branch of the pipeline each event has come.
    fn uses_event_time(&self) -> bool {
        false
    }

    /// Such an operator is built anew when the list of its senders changes.
    fn tells_senders_apart(&self) -> bool {
        false
    }

    /// Returns whether, as a fleet-wide operator, it can take the streams of all instances.
    fn takes_instances(&self) -> bool {
        true
    }

    /// Checks the settings against the operator's other keys. Paths of problems start with `at`.
    fn validate(&self, _at: &str, _: &pb::Operator, _: &mut Problems) {}

    /// Checks the settings against the operators that feed the one called `name`.
    fn check_senders(&self, _at: &str, _name: &str, _senders: &[&str], _: &mut Problems) {}

    /// Finds faults for which an apply is refused, although a stored pipeline that has them goes on running.
    fn admit(&self, _: &Admission, _: &mut Problems) {}
}

impl dyn Settings {
    /// Returns the settings as the type of one kind, if they are of that kind.
    pub fn get<T: Settings>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }

    /// Lists the fields that the operator reads and that could be nested.
    pub fn paths(&self) -> Vec<String> {
        let names = self.fields().reads.into_iter().map(|(_, name)| name).filter(|name| name.contains('.'));
        names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// Returns the broker's host and port and the client id, if a broker queues messages for the operator.
    pub fn session(&self, uid: &str, operator: &str) -> Option<(String, u16, String)> {
        let broker = self.broker().filter(|broker| broker.acknowledged && self.role() == Role::Source)?;
        let host = if broker.is_local() { "localhost" } else { &broker.host };
        Some((host.to_owned(), broker.port, broker.client_id(uid, operator)))
    }
}
