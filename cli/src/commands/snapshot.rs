//! `snapshot`.

use std::path::PathBuf;

use weir_model::files::writer;
use weir_proto::v1 as pb;

use crate::common::{
    client,
    output::{Failure, Outcome, Report, note},
};

#[derive(clap::Args)]
pub struct Args {
    /// One pipeline, as the control loop plans it [default: all, with operators named PIPELINE/OPERATOR]
    pipeline: Option<String>,
    /// Write it to this file, and not to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    client: client::Args,
}

impl Args {
    pub async fn run(self, server: &str) -> Outcome {
        let request = pb::GetScenarioRequest { pipeline: self.pipeline.unwrap_or_default() };
        let response = self.client.connect(server).await?.get_scenario(request).await?.into_inner();
        response.warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
        let document = writer::scenario(&response.scenario.unwrap_or_default());
        let comment = "# The figures are measured. A bandwidth that is not known is the fleet file's, or else 1 Gbit/s.";
        let yaml = format!("{comment}\n{}", writer::yaml(&document));
        let Some(path) = self.output else { return Report::done(yaml, document) };
        let text = if path.extension().is_some_and(|kind| kind == "json") {
            format!("{document:#}\n")
        } else {
            yaml
        };
        std::fs::write(&path, text)
            .map_err(|error| Failure::BadInput(format!("cannot write {}: {error}", path.display())))?;
        Report::done(format!("{0} is written; try `weir plan {0}`", path.display()), document)
    }
}
