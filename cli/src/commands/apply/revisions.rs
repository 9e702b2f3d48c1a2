//! `rollback` and `revisions`.

use serde_json::{Value, json};
use weir_control::state::differences;
use weir_proto::v1 as pb;

use super::change::{Changes, difference_json};
use crate::{
    commands::status::rollout,
    common::{
        client,
        output::{Outcome, Report, age, header, some_of, table, word},
    },
};

#[derive(clap::Args)]
pub struct Rollback {
    /// The pipeline's name
    pipeline: String,
    /// The revision to bring back [default: the last good one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    to: Option<u64>,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once it is stored; `weir status` follows the rollout
    #[arg(long)]
    no_wait: bool,
    /// Go on even if some operator's state cannot be kept
    #[arg(long)]
    drop_state: bool,
    #[command(flatten)]
    client: client::Args,
}

impl Rollback {
    pub async fn run(self, server: &str, as_json: bool) -> Outcome {
        let (mut client, dry_run) = (self.client.connect(server).await?, self.dry_run);
        let request = pb::RollbackRequest {
            name: self.pipeline,
            to_revision: self.to.unwrap_or_default(),
            dry_run,
            drop_state: self.drop_state,
        };
        let pb::RollbackResponse { change, restores } = client.rollback(request).await?.into_inner();
        let changes = Changes { fleet: None, pipelines: change.into_iter().collect(), dry_run };
        let mut report = changes.report(client, !self.no_wait, as_json).await?;
        report.text += &format!(
            "That is revision {restores} again. Change the file too, or its next apply undoes this.\n"
        );
        report.json["restores"] = restores.into();
        Ok(report)
    }
}

#[derive(clap::Args)]
pub struct Revisions {
    /// The pipeline's name
    pipeline: String,
    #[command(flatten)]
    client: client::Args,
}

impl Revisions {
    pub async fn run(self, server: &str) -> Outcome {
        let answer = self
            .client
            .connect(server)
            .await?
            .get_rollout(pb::GetRolloutRequest { name: self.pipeline })
            .await?;
        let pb::GetRolloutResponse { rollout, revisions } = answer.into_inner();
        let (rollout, mut rows, mut listed) = (
            rollout.unwrap_or_default(),
            vec![header(&["REVISION", "APPLIED", "STATE", "RUNNING", "CHANGES"])],
            Vec::new(),
        );
        for (index, revision) in revisions.iter().enumerate() {
            let pair = index
                .checked_sub(1)
                .and_then(|before| revisions[before].pipeline.as_ref())
                .zip(revision.pipeline.as_ref());
            let changed = pair.map(|(old, new)| differences("Pipeline", old, new)).unwrap_or_default();
            let running = rollout.instances.iter().filter(|own| own.revision == revision.number).count();
            let state = word(revision.state().as_str_name(), "REVISION_STATE_");
            let changes = match revision.restores {
                0 => some_of(&changed.iter().map(|difference| &difference.path).collect::<Vec<_>>()),
                earlier => format!("back to {earlier}"),
            };
            let applied = revision.time.map_or("-".to_owned(), |time| age(time) + " ago");
            rows.push(vec![
                revision.number.to_string(),
                applied,
                state.replace('_', " "),
                running.to_string(),
                changes,
            ]);
            listed.push(json!({
                "number": revision.number,
                "time": revision.time.map(|time| time.to_string()),
                "state": state,
                "restores": Some(revision.restores).filter(|earlier| *earlier > 0),
                "drops_state": revision.drops_state,
            "running": running,
                "differences": changed.iter().map(difference_json).collect::<Value>(),
            }));
        }
        let text = format!("{}: {}\n{}", rollout.name, rollout::summary(&rollout), table("  ", rows));
        Report::done(text, json!({"rollout": rollout::json(&rollout), "revisions": listed}))
    }
}
