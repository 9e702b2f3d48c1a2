//! The commands that change what runs.

use serde_json::{Value, json};
use weir_proto::v1 as pb;

use super::decisions::{decision_json, describe_migration, entry, migration_json, parse_id};
use crate::common::{
    client,
    output::{Outcome, Report},
};

#[derive(clap::Args)]
pub struct Delete {
    /// The pipeline's name
    pipeline: String,
    #[command(flatten)]
    client: client::Args,
}

impl Delete {
    pub async fn run(self, server: &str) -> Outcome {
        let request = pb::DeletePipelineRequest { name: self.pipeline.clone() };
        let pending =
            self.client.connect(server).await?.delete_pipeline(request).await?.into_inner().pending_nodes;
        let waits: String = pending
            .iter()
            .map(|node| format!("\n{node} will stop its worker when it next connects"))
            .collect();
        Report::done(
            format!("{} is deleted{waits}", self.pipeline),
            json!({"name": self.pipeline, "pending_nodes": pending}),
        )
    }
}

#[derive(clap::Args)]
pub struct Pause {
    /// A pipeline with all its instances, or one instance
    pipeline: String,
    #[command(flatten)]
    client: client::Args,
}

impl Pause {
    pub async fn run(self, server: &str, resume: bool) -> Outcome {
        let (name, request) =
            (&self.pipeline, pb::PausePipelineRequest { pipeline: self.pipeline.clone(), resume });
        let pb::PausePipelineResponse { changed, pending_nodes } =
            self.client.connect(server).await?.pause_pipeline(request).await?.into_inner();
        let state = match (resume, changed) {
            (false, true) => "is paused",
            (false, false) => "is paused already",
            (true, true) => "is resumed",
            (true, false) => "is not paused",
        };
        let waits: String =
            pending_nodes.iter().map(|node| format!("\n{node} has yet to hear of it")).collect();
        Report::done(
            format!("{name} {state}{waits}"),
            json!({"name": name, "paused": !resume, "changed": changed, "pending_nodes": pending_nodes}),
        )
    }
}

fn operator_path(text: &str) -> Result<(String, String), String> {
    let parts =
        text.split_once('/').filter(|(pipeline, operator)| !pipeline.is_empty() && !operator.is_empty());
    parts
        .map(|(pipeline, operator)| (pipeline.to_owned(), operator.to_owned()))
        .ok_or("write it as PIPELINE/OPERATOR".to_owned())
}

#[derive(clap::Args)]
pub struct Migrate {
    /// An operator, or one of its replicas
    #[arg(value_name = "PIPELINE/OPERATOR", value_parser = operator_path)]
    operator: (String, String),
    /// The node to move it to
    #[arg(long, value_name = "NODE")]
    to: String,
    #[command(flatten)]
    client: client::Args,
}

impl Migrate {
    pub async fn run(self, server: &str) -> Outcome {
        let (pipeline, operator) = self.operator;
        let request = pb::MigrateOperatorRequest { pipeline, operator, to: self.to };
        let migration = self
            .client
            .connect(server)
            .await?
            .migrate_operator(request)
            .await?
            .into_inner()
            .migration
            .unwrap_or_default();
        Report::done(describe_migration(&migration), migration_json(&migration))
    }
}

#[derive(clap::Args)]
pub struct Approve {
    /// A decision whose outcome is `advised`
    #[arg(value_parser = parse_id)]
    id: u64,
    #[command(flatten)]
    client: client::Args,
}

impl Approve {
    pub async fn run(self, server: &str) -> Outcome {
        let request = pb::ApproveDecisionRequest { id: self.id };
        let response = self.client.connect(server).await?.approve_decision(request).await?;
        let decision = response.into_inner().decision.unwrap_or_default();
        Report::done(entry(&decision), decision_json(&decision))
    }
}

#[derive(clap::Args)]
pub struct Release {
    /// An operator, or one of its replicas
    #[arg(value_name = "PIPELINE/OPERATOR", value_parser = operator_path)]
    operator: (String, String),
    #[command(flatten)]
    client: client::Args,
}

impl Release {
    pub async fn run(self, server: &str) -> Outcome {
        let (pipeline, operator) = self.operator;
        let request = pb::ReleaseOperatorRequest { pipeline: pipeline.clone(), operator: operator.clone() };
        let was_held =
            self.client.connect(server).await?.release_operator(request).await?.into_inner().was_held;
        Report::done(
            format!("{pipeline}/{operator} {}", if was_held { "is released" } else { "was not held" }),
            json!({"pipeline": pipeline, "operator": operator, "was_held": was_held}),
        )
    }
}

#[derive(clap::Args)]
pub struct Drain {
    /// The node's name
    node: String,
    /// Open the node to operators again
    #[arg(long)]
    undo: bool,
    /// The node is gone for good: start its operators elsewhere from their copies, or afresh
    #[arg(long, conflicts_with = "undo")]
    lost: bool,
    #[command(flatten)]
    client: client::Args,
}

impl Drain {
    pub async fn run(self, server: &str) -> Outcome {
        let request = pb::DrainNodeRequest { node: self.node.clone(), undo: self.undo, lost: self.lost };
        let pb::DrainNodeResponse { migrations, staying } =
            self.client.connect(server).await?.drain_node(request).await?.into_inner();
        let succeeded = migrations.iter().all(|migration| migration.error.is_empty());
        let verdict = match (self.undo, succeeded) {
            (true, _) => "is open again",
            (false, true) if self.lost => "is lost; `weir decisions` says what each operator starts from",
            (false, false) if self.lost => "is lost, but some operators could not be replaced",
            (false, true) => "is drained",
            (false, false) => "takes no new operators, but some could not leave",
        };
        let stays = staying.iter().map(|(operator, reason)| format!("{operator} stays: {reason}"));
        let lines: Vec<String> = migrations
            .iter()
            .map(describe_migration)
            .chain(stays)
            .chain([format!("{} {verdict}", self.node)])
            .collect();
        let migrations: Value = migrations.iter().map(migration_json).collect();
        let json = json!({"node": self.node, "drained": !self.undo, "lost": self.lost, "migrations": migrations, "staying": staying});
        Ok(Report { text: lines.join("\n"), json, succeeded })
    }
}
