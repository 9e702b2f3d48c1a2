//! `validate` and `schema`: what can be said of a file without a fleet.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weir_model::files::{Document, FileError, schema};

use crate::{
    carried,
    output::{Failure, Outcome, Report},
};

#[derive(clap::ValueEnum, Clone, Copy)]
enum Kind {
    Pipeline,
    Scenario,
    Fleet,
}

#[derive(clap::Args)]
pub struct Validate {
    /// Pipeline, scenario or fleet files
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// What the files are [default: told from their keys]
    #[arg(long, value_enum)]
    kind: Option<Kind>,
}

impl Validate {
    pub fn run(self) -> Outcome {
        let (mut valid, mut errors) = (Vec::new(), Vec::new());
        for file in &self.files {
            match self.check(file) {
                Ok(kind) => valid.push((file.display().to_string(), kind)),
                Err(error) => errors.push(error),
            }
        }
        if !errors.is_empty() {
            return Err(Failure::BadFiles(errors));
        }
        let text = valid.iter().map(|(file, kind)| format!("{file} is a valid {kind}\n")).collect();
        let files: Value = valid.iter().map(|(file, kind)| json!({"file": file, "kind": kind})).collect();
        Report::done(text, json!({"valid": true, "files": files}))
    }

    fn check(&self, file: &Path) -> Result<&'static str, FileError> {
        let document = Document::open(file)?;
        let has_fleet = ["sites", "links", "nodes"].iter().any(|key| document.has(key));
        let likely = match (has_fleet, document.has("operators")) {
            (false, _) => Kind::Pipeline,
            (true, true) => Kind::Scenario,
            (true, false) => Kind::Fleet,
        };
        match self.kind.unwrap_or(likely) {
            Kind::Pipeline => carried::read_pipeline(&document, file).map(|_| "pipeline"),
            Kind::Scenario => document.scenario().map(|_| "scenario"),
            Kind::Fleet => document.fleet().map(|_| "fleet"),
        }
    }
}

#[derive(clap::Args)]
pub struct Schema {
    #[arg(value_enum, default_value = "pipeline")]
    kind: Kind,
}

impl Schema {
    pub fn run(self) -> Outcome {
        let schema = match self.kind {
            Kind::Pipeline => schema::pipeline(),
            Kind::Scenario => schema::scenario(),
            Kind::Fleet => schema::fleet(),
        };
        Report::done(format!("{schema:#}"), schema)
    }
}
