//! `decisions`, and how a decision reads.

use std::time::SystemTime;

use serde_json::{Value, json};
use weir_model::units::{show_bytes, show_duration};
use weir_proto::v1 as pb;

use crate::{
    client::{self, Client},
    output::{Failure, Outcome, Report, word},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only this pipeline's
    pipeline: Option<String>,
    /// How many of the newest to list
    #[arg(long, value_name = "N", default_value_t = 20)]
    last: usize,
    #[command(flatten)]
    client: client::Args,
}

impl Args {
    pub async fn run(self, server: &str) -> Outcome {
        let decisions =
            newest(&mut self.client.connect(server).await?, self.pipeline.unwrap_or_default(), self.last)
                .await?;
        let entry = |decision: &pb::Decision| {
            let time = decision.time.and_then(|time| SystemTime::try_from(time).ok());
            let age = time.and_then(|time| time.elapsed().ok()).unwrap_or_default().as_secs();
            let pb::Decision { id, pipeline, trace_id, .. } = decision;
            let lines: String = actions(decision)
                .iter()
                .chain([&format!("why: {}", decision.reason)])
                .map(|line| format!("  {line}\n"))
                .collect();
            format!("#{id} {pipeline}: {}, {age} s ago, trace {trace_id}\n{lines}", outcome(decision))
        };
        let text = if decisions.is_empty() {
            "No decisions yet.".to_owned()
        } else {
            decisions.iter().map(entry).collect()
        };
        Report::done(text, json!({"decisions": decisions.iter().map(decision_json).collect::<Value>()}))
    }
}

/// The last `count`, oldest first.
pub async fn newest(
    client: &mut Client,
    pipeline: String,
    count: usize,
) -> Result<Vec<pb::Decision>, Failure> {
    let mut request =
        pb::ListDecisionsRequest { pipeline, page_size: count.min(500) as u32, page_token: String::new() };
    let mut decisions = Vec::new();
    while decisions.len() < count {
        let page = client.list_decisions(request.clone()).await?.into_inner();
        decisions.extend(page.decisions);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    Ok(decisions.into_iter().take(count).rev().collect())
}

fn outcome(decision: &pb::Decision) -> String {
    word(decision.outcome().as_str_name(), "OUTCOME_")
}

/// A line for each thing that it did or advised.
pub fn actions(decision: &pb::Decision) -> Vec<String> {
    let limit = |change: &pb::LimitChange| {
        format!("CPU limit on {}: {}m -> {}m", change.node, change.from_millicores, change.to_millicores)
    };
    let shedding = decision.shedding.map(|on| format!("shedding: {}", if on { "on" } else { "off" }));
    decision
        .limits
        .iter()
        .map(limit)
        .chain(decision.migrations.iter().map(describe_migration))
        .chain(shedding)
        .collect()
}

pub fn describe_migration(migration: &pb::Migration) -> String {
    let pb::Migration { pipeline, operator, from, to, error, .. } = migration;
    match migration.pause_seconds {
        _ if !error.is_empty() => format!("{pipeline}/{operator} did not move: {error}"),
        None if from == to => format!("{pipeline}/{operator} starts again on {to}"),
        _ if from == to => format!("{pipeline}/{operator} is on {to} already"),
        None => format!("{pipeline}/{operator}: {from} -> {to}"),
        Some(pause) => {
            let (pause, carried) = (show_duration(pause), show_bytes(migration.transferred_bytes as f64));
            let overrun = if migration.over_budget { ", over its budget," } else { "" };
            format!("{pipeline}/{operator}: {from} -> {to}, paused {pause}{overrun} to carry {carried}")
        }
    }
}

pub fn migration_json(migration: &pb::Migration) -> Value {
    let millis = |seconds: Option<f64>| seconds.map(|seconds| seconds * 1e3);
    json!({
        "pipeline": migration.pipeline,
        "operator": migration.operator,
        "from": migration.from,
        "to": migration.to,
        "pause_ms": millis(migration.pause_seconds),
        "predicted_pause_ms": millis(migration.predicted_pause_seconds),
        "over_budget": migration.over_budget,
        "transferred_bytes": migration.transferred_bytes,
        "error": Some(&migration.error).filter(|error| !error.is_empty()),
    })
}

pub fn decision_json(decision: &pb::Decision) -> Value {
    let limit = |change: &pb::LimitChange| json!({"node": change.node, "from_millicores": change.from_millicores, "to_millicores": change.to_millicores});
    json!({
        "id": decision.id,
        "time": decision.time.map(|time| time.to_string()),
        "pipeline": decision.pipeline,
        "trigger": word(decision.trigger().as_str_name(), "TRIGGER_"),
        "outcome": outcome(decision),
        "reason": decision.reason,
        "trace_id": decision.trace_id,
        "limits": decision.limits.iter().map(limit).collect::<Value>(),
        "migrations": decision.migrations.iter().map(migration_json).collect::<Value>(),
        "shedding": decision.shedding,
        "finding": decision.finding.as_ref().map(finding_json),
    })
}

pub fn finding_json(finding: &pb::Finding) -> Value {
    json!({"kind": word(finding.kind().as_str_name(), "FINDING_KIND_"), "message": finding.message})
}
