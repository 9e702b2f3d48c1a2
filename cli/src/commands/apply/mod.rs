//! `apply`, `rollback` and `revisions`.

mod change;
mod revisions;

use std::path::PathBuf;

use serde_json::{Value, json};
use weir_model::{Problems, files::Document, pipeline::rollout};
use weir_proto::v1 as pb;

use crate::common::{
    bundle::Bundle,
    client::{self, Client},
    output::{Failure, Outcome, Report, table, word},
};
use change::{Changes, difference_json, differences};
pub use revisions::{Revisions, Rollback};

#[derive(clap::Args)]
pub struct Apply {
    /// Pipeline and fleet files, in YAML or JSON, or directories of them
    #[arg(required = true, value_name = "FILE|DIR")]
    paths: Vec<PathBuf>,
    /// Check it against the fleet, show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Delete the pipelines that the directory lacks and, if it has fleet files, what those lack
    #[arg(long)]
    prune: bool,
    /// Return once it is stored; `weir status` follows the rollout
    #[arg(long)]
    no_wait: bool,
    /// Go on with a rollout that has halted, and try its failed instances again
    #[arg(long)]
    retry: bool,
    /// Go on even if some operator's state cannot be kept
    #[arg(long)]
    drop_state: bool,
    #[command(flatten)]
    client: client::Args,
}

impl Apply {
    pub async fn run(self, server: &str, as_json: bool) -> Outcome {
        let has_directory = self.paths.iter().any(|path| path.is_dir());
        let bundle = Bundle::read(&self.paths)?;
        if self.prune && !has_directory {
            return Err(Failure::BadInput(
                "--prune deletes all that is not named, so it takes a directory".to_owned(),
            ));
        }
        let channel = self.client.channel(server).await?;
        if !self.dry_run {
            bundle.carried.upload(channel.clone()).await?;
        }
        let mut client = client::client(channel);
        let is_alone = !has_directory && !self.no_wait && !self.retry && bundle.fleets.is_empty();
        if let [(document, pipeline)] = &bundle.pipelines[..]
            && is_alone
            && !rollout::is_gradual(pipeline)
        {
            return at_once(client, document, pipeline.clone(), &self).await;
        }
        let Apply { dry_run, prune, retry, drop_state, .. } = self;
        let pipelines = bundle.pipelines.iter().map(|(_, pipeline)| pipeline.clone()).collect();
        let applied = client
            .apply(pb::ApplyRequest { fleet: bundle.fleet(), pipelines, prune, dry_run, retry, drop_state })
            .await;
        let in_files = |status| {
            Problems::from_status(&status).map_or(Failure::from(status), |problems| bundle.explain(problems))
        };
        let pb::ApplyResponse { fleet_differences, pipelines } = applied.map_err(in_files)?.into_inner();
        let fleet = (!bundle.fleets.is_empty()).then_some(fleet_differences);
        Changes { fleet, pipelines, dry_run }.report(client, !self.no_wait, as_json).await
    }
}

/// One pipeline without instances runs, or is as it was, by the time that the call returns.
async fn at_once(
    mut client: Client,
    document: &Document,
    pipeline: pb::Pipeline,
    &Apply { dry_run, drop_state, .. }: &Apply,
) -> Outcome {
    let name = pipeline.name.clone();
    let response = client
        .apply_pipeline(pb::ApplyPipelineRequest { pipeline: Some(pipeline), dry_run, drop_state })
        .await;
    let in_file = |status| {
        Problems::from_status(&status)
            .map_or(Failure::from(status), |problems| document.explain(problems).into())
    };
    let response = response.map_err(in_file)?.into_inner();

    let (result, revision) = (word(response.result().as_str_name(), "APPLY_RESULT_"), response.revision);
    let row = |(operator, node): (&String, &String)| {
        let address = response.addresses.get(operator).map(|address| format!("listening on {address}"));
        vec![operator.clone(), node.clone(), address.unwrap_or_default()]
    };
    let mut text =
        format!("{name} {} {result} (revision {revision})\n", if dry_run { "would be" } else { "is" });
    text += &(differences(&response.differences, dry_run) + &table("  ", response.placement.iter().map(row)));
    text.extend(response.reset_operators.iter().map(|name| format!("the state of `{name}` is not kept\n")));
    text.extend(response.warnings.iter().map(|warning| format!("warning: {warning}\n")));
    let json = json!({
        "name": name,
        "result": result,
        "revision": revision,
        "dry_run": dry_run,
        "differences": response.differences.iter().map(difference_json).collect::<Value>(),
        "placement": response.placement,
        "reset_operators": response.reset_operators,
        "addresses": response.addresses,
        "warnings": response.warnings,
    });
    Report::done(text, json)
}
