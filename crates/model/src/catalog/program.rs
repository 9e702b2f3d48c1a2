//! Settings of an external operator.

use std::path::{Component, Path};

use super::{
    Config,
    settings::{duration, names},
};
use crate::files::reader::Fields;

/// A move waits for a call in progress.
const LONGEST_TIMEOUT_SECONDS: f64 = 60.0;
const DEFAULT_TIMEOUT_SECONDS: f64 = 10.0;

#[derive(Clone, Debug, PartialEq)]
pub struct External {
    /// The program, then its arguments.
    pub command: Vec<String>,
    /// Files and directories.
    pub files: Vec<String>,
    /// A JSON object.
    pub settings: String,
    pub timeout_seconds: f64,
}

/// Whether a path stays below the directory that it starts in.
pub fn stays_inside(path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

pub(super) fn external(fields: &Fields) -> Option<Config> {
    let files = names(fields, "files");
    if let Some(file) = files.iter().find(|file| file.is_empty() || !stays_inside(file)) {
        let fix = "put it beside the pipeline's file or below that, and name it from there";
        fields.refuse("files", &format!("`{file}` has no place in the program's directory"), fix);
    }
    let settings = fields.get("settings").and_then(|field| field.table(|value| Some(value.json())));
    let settings = serde_json::Value::from_iter(settings.unwrap_or_default()).to_string();
    let timeout_seconds = fields.get("timeout").and_then(duration).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    if timeout_seconds > LONGEST_TIMEOUT_SECONDS {
        fields.refuse("timeout", "this is too long", "use at most 60s");
    }
    let field = fields.require("command", "[python3, operator.py]")?;
    match field.list(|word| word.code())? {
        command if command.first().is_none_or(String::is_empty) => {
            field.fail("no program is named", "write it like [python3, operator.py]")
        }
        command => Some(Config::External(External { command, files, settings, timeout_seconds })),
    }
}
