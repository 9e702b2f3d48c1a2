//! Reads scenario, fleet, pipeline and model files, in YAML or JSON.

mod layout;
pub mod models;
pub mod schema;
pub mod writer;

use std::{fmt, fs::File, io::Read, path::Path};

use weir_proto::v1 as pb;

use crate::{
    ProblemKind,
    basics::problem::{Problem, Problems},
    catalog::Catalog,
    pipeline::template,
    reader::{
        Fields,
        tree::{Position, Tree},
    },
    scenario::{Scenario, fleet::Fleet},
};

/// This is twenty times the size of a scenario with 5,000 nodes.
const LARGEST_FILE: u64 = 16 << 20;
const DEEPEST_NESTING: usize = 64;
/// Faults are bounded because finding the line of each takes time.
const MOST_FAULTS: usize = 1000;

/// A document is a parsed file.
pub struct Document {
    name: String,
    text: String,
    root: Tree,
}

/// This holds everything that was found wrong with a file.
#[derive(Debug)]
pub struct FileError {
    pub file: String,
    pub faults: Vec<Fault>,
}

#[derive(Debug)]
pub struct Fault {
    /// Lines count from 1. The line is 0 when the fault is with the whole file.
    pub line: usize,
    pub column: usize,
    pub problem: Problem,
    excerpt: String,
}

impl Document {
    pub fn open(path: &Path) -> Result<Document, FileError> {
        Document::open_as(path.display().to_string(), path)
    }

    /// Opens the file at `path`, and calls it `name` in errors.
    pub fn open_as(name: String, path: &Path) -> Result<Document, FileError> {
        let whole = |message: String, fix| FileError::one(&name, "", (0, 0), message, fix);
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| whole(format!("cannot read it: {error}"), "check the path"))?;
        if bytes.len() as u64 > LARGEST_FILE {
            return Err(whole("it is larger than 16 MiB".to_owned(), "check that it is the right file"));
        }
        Document::decode(&name, &bytes)
    }

    pub fn decode(name: &str, bytes: &[u8]) -> Result<Document, FileError> {
        match crate::basics::text::decode(bytes) {
            Ok(text) => Document::parse(name, &text),
            Err(text) => {
                let line =
                    text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().split('\n').count();
                Err(FileError::one(name, "", (line, 1), "this is not UTF-8".into(), "save it as UTF-8"))
            }
        }
    }

    pub fn parse(name: &str, text: &str) -> Result<Document, FileError> {
        if text.trim().is_empty() {
            return Err(FileError::one(
                name,
                text,
                (0, 0),
                "it is empty".into(),
                "check that it is the right file",
            ));
        }
        let options = serde_saphyr::options! {
            strict_booleans: true,
            leading_zero_numbers_as_strings: true,
            with_snippet: false,
            non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
            budget: serde_saphyr::budget! {
                max_depth: DEEPEST_NESTING,
                max_recorded_anchor_events: 100_000,
                max_nodes: 4_000_000,
                max_events: 8_000_000,
                enforce_alias_anchor_ratio: false,
            },
        };
        let root = serde_saphyr::from_str_with_options(text, options).map_err(|error| {
            let at = error.location().map_or((0, 0), |at| (at.line() as usize, at.column() as usize));
            let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            if is_past_a_limit(&error) {
                let message = format!("it is nested more than {DEEPEST_NESTING} deep, or has too many values or aliases ({message})");
                return FileError::one(name, text, at, message, "flatten it, or split it");
            }
            let fix = match () {
                () if text.contains('\u{a0}') => "replace the file's non-breaking spaces with plain ones",
                () if text.trim_start().starts_with("```") => "remove the ``` lines around it",
                () => "correct the YAML or JSON here: check brackets, quotes, repeated keys, and indent with spaces",
            };
            FileError::one(name, text, at, message, fix)
        })?;
        Ok(Document { name: name.to_owned(), text: text.to_owned(), root })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn scenario(&self) -> Result<Scenario, FileError> {
        self.read(layout::scenario, |message| Scenario::new(&message))
    }

    /// Validates the scenario, and returns it as it was written.
    pub fn scenario_message(&self) -> Result<pb::Scenario, FileError> {
        self.read(layout::scenario, |message| Scenario::new(&message).map(|_| message))
    }

    /// Reads the fleet from a fleet file or from a whole scenario.
    pub fn fleet(&self) -> Result<Fleet, FileError> {
        self.read(layout::scenario, |message| Fleet::new(&message))
    }

    /// Reads a fleet file. It may name sites of other files, so [`Fleet::declared`] checks them together.
    pub fn fleet_message(&self) -> Result<pb::Fleet, FileError> {
        self.read(layout::scenario, |pb::Scenario { sites, links, nodes, prices, .. }| {
            Ok(pb::Fleet { sites, links, nodes, prices })
        })
    }

    /// Reads and checks a pipeline. Only the analyzer can say whether its nodes exist.
    pub fn pipeline(&self, catalog: &dyn Catalog) -> Result<pb::Pipeline, FileError> {
        self.pipeline_with(catalog, |_| Problems::default())
    }

    /// `complete` adds what the file only names. Its problems are reported with the rest.
    pub fn pipeline_with(
        &self,
        catalog: &dyn Catalog,
        complete: impl FnOnce(&mut pb::Pipeline) -> Problems,
    ) -> Result<pb::Pipeline, FileError> {
        self.read(layout::pipeline, |mut message| {
            let mut problems = complete(&mut message);
            problems.0.extend(template::check(&message, catalog).err().unwrap_or_default().0);
            problems.or(message)
        })
    }

    pub fn decision_tree(&self) -> Result<models::DecisionTree, FileError> {
        self.read(models::decision_tree, |tree| tree.ok_or_else(Problems::default))
    }

    pub fn linear_model(&self) -> Result<models::LinearModel, FileError> {
        self.read(models::linear_model, |model| model.ok_or_else(Problems::default))
    }

    /// Returns whether the file has this key at its top level.
    pub fn has(&self, key: &str) -> bool {
        matches!(&self.root.value, crate::reader::tree::Value::Map(entries) if entries.iter().any(|(name, _)| name == key))
    }

    fn read<M: Default, T>(
        &self,
        layout: fn(&Fields) -> M,
        validate: impl FnOnce(M) -> Result<T, Problems>,
    ) -> Result<T, FileError> {
        let (message, mut problems) = crate::reader::read(&self.root, "", layout);
        problems.0.truncate(MOST_FAULTS);
        match validate(message) {
            Ok(value) if problems.is_empty() => return Ok(value),
            Ok(_) => {}
            Err(invalid) => {
                // An unreadable value is also missing or zero, so only the first problem is reported.
                let item = |problem: &Problem| problem.path.split('.').next().unwrap_or_default().to_owned();
                let unread: std::collections::HashSet<String> = problems.0.iter().map(item).collect();
                let config_was_read = |item: &str| {
                    let (config, kind) = (format!("{item}.config"), format!("{item}.kind"));
                    problems.0.iter().all(|unread| ![item, &config, &kind].contains(&unread.path.as_str()))
                };
                let is_new = |problem: &Problem| {
                    let in_config =
                        ["].config.", "engine.config."].iter().any(|part| problem.path.contains(part))
                            && config_was_read(&item(problem));
                    !unread.contains("") && (in_config || !unread.contains(&item(problem)))
                };
                let new: Vec<Problem> = invalid.0.into_iter().take(MOST_FAULTS).filter(is_new).collect();
                problems.0.extend(new);
            }
        }
        Err(self.explain(problems))
    }

    /// Finds the line of each problem in the message that was read from this file.
    pub fn explain(&self, problems: Problems) -> FileError {
        let lines: Vec<&str> = self.text.lines().collect();
        // A line with a secret on it must not end up in a log, whatever is wrong with it.
        let has_secret = problems.0.iter().any(|problem| problem.kind == ProblemKind::Secret);
        let lines = if has_secret { Vec::new() } else { lines };
        let fault = |problem: Problem| Fault::new(&lines, self.root.locate(&problem.path), problem);
        let mut faults: Vec<Fault> = problems.0.into_iter().take(MOST_FAULTS).map(fault).collect();
        faults.sort_by_key(|fault| (fault.line, fault.column));
        FileError { file: self.name.clone(), faults }
    }
}

fn is_past_a_limit(error: &serde_saphyr::Error) -> bool {
    use serde_saphyr::{Error::*, ExternalMessageSource::Parser, granit_parser::ErrorKind};
    match error.original_error() {
        Budget { .. }
        | AliasReplayLimitExceeded { .. }
        | AliasExpansionLimitExceeded { .. }
        | AliasReplayStackDepthExceeded { .. } => true,
        ExternalMessage { source, .. } => {
            matches!(&**source, Parser(cause) if *cause.kind() == ErrorKind::RecursionLimitExceeded)
        }
        _ => false,
    }
}

impl Fault {
    fn new(lines: &[&str], (line, column): Position, problem: Problem) -> Fault {
        const SHOWN: usize = 120;
        let text = line.checked_sub(1).and_then(|index| lines.get(index)).copied().unwrap_or_default();
        let skipped = if column > SHOWN - 20 { column - 20 } else { 0 };
        let excerpt = text.chars().skip(skipped).take(SHOWN).filter(|c| !c.is_control()).collect();
        Fault { line, column, problem, excerpt }
    }
}

impl FileError {
    fn one(file: &str, text: &str, at: Position, message: String, fix: &str) -> FileError {
        let problem = Problem { path: String::new(), message, fix: fix.to_owned(), kind: ProblemKind::Other };
        let lines: Vec<&str> = text.lines().collect();
        FileError { file: file.to_owned(), faults: vec![Fault::new(&lines, at, problem)] }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 50;
        for (index, Fault { line, column, problem, excerpt }) in
            self.faults.iter().take(MOST_SHOWN).enumerate()
        {
            let gap = if index == 0 { "" } else { "\n" };
            match line {
                0 => writeln!(f, "{gap}{}: {}", self.file, problem.message)?,
                _ => writeln!(f, "{gap}{}:{line}:{column}: {}", self.file, problem.message)?,
            }
            if !excerpt.trim().is_empty() {
                writeln!(f, "    | {}", excerpt.trim())?;
            }
            write!(f, "    fix: {}", problem.fix)?;
        }
        match self.faults.len().saturating_sub(MOST_SHOWN) {
            0 => Ok(()),
            _ if self.faults.len() >= MOST_FAULTS => write!(f, "\nand many more"),
            more => write!(f, "\nand {more} more"),
        }
    }
}

impl std::error::Error for FileError {}
