//! `validate` and `schema`: what can be said of a file without a fleet.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weir_control::rollout::declare::within;
use weir_model::{
    Problems,
    files::{Document, FileError, schema},
    labels,
    pipeline::template,
    scenario::fleet::{self, Fleet},
};
use weir_operators::CATALOG;

use crate::common::{
    bundle::{Bundle, Kind},
    carried::{self, Carried},
    output::{Failure, Outcome, Report},
    samples,
};

#[derive(clap::Args)]
pub struct Validate {
    /// Pipeline, scenario or fleet files, or a directory that is to be applied as a whole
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
            if file.is_dir() {
                valid.extend(check_directory(file)?);
                continue;
            }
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
        match self.kind.or(Kind::of(&document)).unwrap_or(Kind::Pipeline) {
            Kind::Pipeline => {
                samples::warn(
                    &document,
                    file,
                    &carried::read_pipeline(&document, file, &mut Carried::default())?,
                );
                Ok("pipeline")
            }
            Kind::Scenario => document.scenario().map(|_| "scenario"),
            Kind::Fleet => Fleet::declared(&document.fleet_message()?)
                .map(|_| "fleet")
                .map_err(|problems| document.explain(problems)),
        }
    }
}

/// Its fleet files make one fleet, and each of that fleet's sites gets its instances.
fn check_directory(directory: &Path) -> Result<Vec<(String, &'static str)>, Failure> {
    let bundle = Bundle::read(&[directory.to_owned()])?;
    let (message, mut problems) = (bundle.fleet().unwrap_or_default(), Problems::default());
    fleet::check_names(&message, &mut problems);
    let fleet = problems
        .or(())
        .and_then(|()| Fleet::declared(&message))
        .map_err(|problems| bundle.explain(within("fleet", problems)))?;
    for (document, pipeline) in &bundle.pipelines {
        let sites = fleet.sites.iter().map(|site| (&site.name, labels::layered(&site.name, [&site.labels])));
        for (site, labels) in sites.filter(|(_, labels)| template::is_for(pipeline, labels)) {
            template::instance(pipeline, site, &labels, CATALOG)
                .map_err(|problems| document.explain(problems))?;
        }
    }
    let fleets = bundle.fleets.iter().map(|(document, _)| (document.name().to_owned(), "fleet"));
    Ok(fleets
        .chain(bundle.pipelines.iter().map(|(document, _)| (document.name().to_owned(), "pipeline")))
        .collect())
}

#[derive(clap::Args)]
pub struct Schema {
    #[arg(value_enum, default_value = "pipeline")]
    kind: Kind,
}

impl Schema {
    pub fn run(self) -> Outcome {
        let schema = match self.kind {
            Kind::Pipeline => schema::pipeline(weir_operators::KINDS),
            Kind::Scenario => schema::scenario(),
            Kind::Fleet => schema::fleet(),
        };
        Report::done(format!("{schema:#}"), schema)
    }
}
