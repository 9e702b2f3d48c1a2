//! Settings of `split` and `join`.

use super::{
    Config,
    settings::{DEFAULT_MAX_KEYS, duration, max_keys, names, optional_text},
};
use crate::reader::Fields;

const DEFAULT_WAIT_SECONDS: f64 = 10.0;

#[derive(Clone, Debug, PartialEq)]
pub enum Split {
    Fields(Vec<String>),
    List(String),
}

/// These settings say how long records wait for their partners, and what happens to them after that.
#[derive(Clone, Debug, PartialEq)]
pub struct JoinTimeout {
    pub within_seconds: f64,
    pub max_keys: u64,
    /// If this is set, incomplete records are emitted instead of becoming dead letters.
    pub emit_incomplete: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    pub key: Vec<String>,
    /// The last record of each key from these senders is kept, and added to what the others send.
    pub latest: Vec<String>,
    pub patience: JoinTimeout,
}

pub(super) fn split(fields: &Fields) -> Option<Config> {
    match (names(fields, "fields"), optional_text(fields, "list")) {
        (named, None) if !named.is_empty() => Some(Config::Split(Split::Fields(named))),
        (named, Some(list)) if named.is_empty() => Some(Config::Split(Split::List(list))),
        _ => fields.fail("a split is by some fields or by one list", "give `fields: [a, b]` or `list: a`"),
    }
}

pub(super) fn join(fields: &Fields) -> Option<Config> {
    let (key, latest) = (names(fields, "key"), names(fields, "latest"));
    let incomplete =
        fields.get("incomplete").and_then(|field| field.choice(&[("reject", false), ("emit", true)]));
    let patience = JoinTimeout {
        within_seconds: fields.get("within").and_then(duration).unwrap_or(DEFAULT_WAIT_SECONDS),
        max_keys: max_keys(fields, DEFAULT_MAX_KEYS),
        emit_incomplete: incomplete.unwrap_or(false),
    };
    let undoes_a_split = key.is_empty() && latest.is_empty();
    Some(if undoes_a_split { Config::Rejoin(patience) } else { Config::Join(Join { key, latest, patience }) })
}
