//! What a command prints, and its exit status.

use std::{io::Write, process::ExitCode, time::SystemTime};

use serde_json::{Value, json};
use tonic::{Code, Status};
use weir_model::files::FileError;
pub use weir_model::units::word;

pub type Outcome = Result<Report, Failure>;

pub struct Report {
    pub text: String,
    /// Null when the command has printed its own.
    pub json: Value,
    /// False for an answer such as "infeasible", which exits with status 1.
    pub succeeded: bool,
}

#[derive(Debug)]
pub enum Failure {
    Failed(String),
    BadInput(String),
    BadFiles(Vec<FileError>),
}

impl Report {
    pub fn done(text: String, json: Value) -> Outcome {
        Ok(Report { text, json, succeeded: true })
    }
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Failure {
        Failure::BadFiles(vec![error])
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Failure {
        if error.is::<weir_mesh::Usage>() {
            Failure::BadInput(format!("{error:#}"))
        } else {
            Failure::Failed(format!("{error:#}"))
        }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Failure {
        let message = weir_mesh::describe(&status).to_owned();
        match status.code() {
            Code::InvalidArgument | Code::NotFound => Failure::BadInput(message),
            Code::Unavailable | Code::DeadlineExceeded | Code::Unknown => Failure::Failed(format!(
                "{message}; `weir status` and `weir decisions` show where things stand"
            )),
            _ => Failure::Failed(message),
        }
    }
}

/// A reader that has gone, as after `| head`, is not an error.
pub fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// A terminal must not take what sensors and programs say for commands.
pub fn printable(line: &str) -> String {
    let mut safe = String::with_capacity(line.len());
    for c in line.chars() {
        if c.is_control() && c != '\t' { safe += &format!("\\u{:04x}", c as u32) } else { safe.push(c) }
    }
    safe
}

/// One line. False once the reader has gone.
pub fn show(line: &str) -> bool {
    writeln!(std::io::stdout(), "{}", printable(line)).is_ok()
}

pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn finish(as_json: bool, outcome: Outcome) -> ExitCode {
    let (json, status) = match outcome {
        Ok(Report { text, json, succeeded }) => {
            if !as_json && !text.is_empty() {
                text.trim_end().lines().all(show);
            }
            (json, u8::from(!succeeded))
        }
        Err(Failure::BadFiles(errors)) => {
            let text = errors.iter().map(FileError::to_string).collect::<Vec<_>>().join("\n");
            note(&text);
            let faults = errors.iter().flat_map(|error| error.faults.iter().map(move |fault| (error, fault)));
            let problems = faults.map(|(error, fault)| {
                let weir_model::Problem { message, fix, .. } = &fault.problem;
                json!({"file": error.file, "line": fault.line, "column": fault.column, "message": message, "fix": fix})
            });
            (json!({"error": text, "problems": problems.collect::<Value>()}), 2)
        }
        Err(ref failure @ (Failure::Failed(ref message) | Failure::BadInput(ref message))) => {
            note(&format!("weir: {message}"));
            (json!({"error": message}), if matches!(failure, Failure::Failed(_)) { 1 } else { 2 })
        }
    };
    if as_json && !json.is_null() {
        print(&format!("{json:#}"));
    }
    ExitCode::from(status)
}

/// Columns padded to their widest cell, each line starting with `indent`.
pub fn table(indent: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> = rows.into_iter().collect();
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or_default()
    };
    let widths: Vec<usize> = (0..rows.iter().map(Vec::len).max().unwrap_or_default()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<String> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{indent}{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn header(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| (*name).to_owned()).collect()
}

/// What is unknown shows as a dash.
pub fn shown(value: Option<f64>, show: impl Fn(f64) -> String) -> String {
    value.map_or("-".to_owned(), show)
}

/// The first few, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    const MOST_NAMED: usize = 5;
    let named = names.iter().take(MOST_NAMED).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > MOST_NAMED { format!("{named} and {} more", names.len() - MOST_NAMED) } else { named }
}

pub fn age(time: impl TryInto<SystemTime>) -> String {
    match time.try_into().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

pub fn finding_json(finding: &weir_proto::v1::Finding) -> Value {
    json!({"kind": word(finding.kind().as_str_name(), "FINDING_KIND_"), "message": finding.message})
}
