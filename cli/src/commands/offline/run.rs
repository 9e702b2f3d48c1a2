//! `run`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};
use weir_model::{files::Document, labels::Labels, pipeline::template};
use weir_operators::offline::{self, Rejection};
use weir_proto::v1 as pb;
use weir_record::Record;

use crate::common::{
    carried::{self, Carried},
    output::{Failure, Outcome, Report, note, printable},
    samples,
};

#[derive(clap::Args)]
pub struct Args {
    /// A pipeline's file
    pipeline: PathBuf,
    /// A file in place of a source, or of the database of an `annotate`. Give it once for each
    #[arg(long, short, value_name = "SOURCE=FILE", value_parser = pair)]
    input: Vec<(String, String)>,
    #[command(flatten)]
    site: Site,
}

#[derive(clap::Args, Default)]
pub struct Site {
    /// With `for_each`: a label of the site to run as. Its name is the label `site`, and a variable that gets no value is 1
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
}

fn pair(text: &str) -> Result<(String, String), String> {
    let parts = text.split_once('=').filter(|(name, value)| !name.is_empty() && !value.is_empty());
    parts
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("it needs a name, `=` and a value".to_owned())
}

/// A trial is a pipeline that is ready to run on samples.
pub struct Trial {
    document: Document,
    pub pipeline: pb::Pipeline,
    directory: PathBuf,
}

impl Trial {
    pub fn open(file: &Path, site: &Site) -> Result<Trial, Failure> {
        let document = Document::open(file)?;
        let written = carried::read_pipeline(&document, file, &mut Carried::default())?;
        let (pipeline, _, problems) = template::example_at(&written, &Labels::from_iter(site.label.clone()));
        problems.or(()).map_err(|problems| document.explain(problems))?;
        Ok(Trial { document, pipeline, directory: file.parent().unwrap_or(Path::new("")).to_owned() })
    }

    /// Returns what comes of the inputs, and a warning for each field that the pipeline names and they lack.
    pub fn run(
        &self,
        inputs: &BTreeMap<String, PathBuf>,
    ) -> Result<(offline::Outcome, Vec<String>), Failure> {
        let outcome = offline::run(&self.pipeline, &self.directory, inputs)
            .map_err(|error| Failure::BadInput(format!("{}: {error:#}", self.document.name())))?;
        let mut warnings = samples::misspelt(&self.document, &self.pipeline, &outcome.fields);
        warnings.extend(outcome.unused_times.iter().map(|(operator, field)| {
            format!("warning: on a fleet, `{operator}` will go by when records arrive; to go by their own times, give it `time: {field}`")
        }));
        Ok((outcome, warnings))
    }
}

/// Keeps every digit, which a number that is too long for 64 bits would lose as a JSON value.
fn list<'a>(records: impl Iterator<Item = &'a Record>, indent: &str) -> String {
    let lines: Vec<String> = records.map(|record| format!("\n{indent}  {}", record.json())).collect();
    if lines.is_empty() { "[]".to_owned() } else { format!("[{}\n{indent}]", lines.join(",")) }
}

impl Args {
    pub fn run(self, as_json: bool) -> Outcome {
        let (trial, mut inputs) = (Trial::open(&self.pipeline, &self.site)?, BTreeMap::new());
        for (source, file) in self.input {
            if inputs.insert(source.clone(), PathBuf::from(file)).is_some() {
                return Err(Failure::BadInput(format!("`{source}` has two inputs; put them in one file")));
            }
        }
        let (offline::Outcome { outputs, rejected, .. }, warnings) = trial.run(&inputs)?;
        warnings.iter().flat_map(|warning| warning.lines()).for_each(|line| note(&printable(line)));
        let letters = || rejected.iter().map(|Rejection { letter, .. }| letter);
        if as_json {
            let sinks: Vec<_> = outputs
                .iter()
                .map(|(sink, records)| format!("\n    {}: {}", json!(sink), list(records.iter(), "    ")))
                .collect();
            let (sinks, rejected) = (sinks.join(","), list(letters(), "  "));
            crate::common::output::print(&format!(
                "{{\n  \"outputs\": {{{sinks}\n  }},\n  \"rejected\": {rejected},\n  \"warnings\": {}\n}}",
                json!(warnings)
            ));
            return Report::done(String::new(), Value::Null);
        }
        let part = |title: &str, records: Vec<&Record>| {
            let lines: String = records.iter().map(|record| format!("  {}\n", record.json())).collect();
            format!("{title}: {} record{}\n{lines}", records.len(), if records.len() == 1 { "" } else { "s" })
        };
        let sinks: String =
            outputs.iter().map(|(sink, records)| part(sink, records.iter().collect())).collect();
        Report::done(sinks + &part("rejected", letters().collect()), Map::new().into())
    }
}
