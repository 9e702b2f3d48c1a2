//! `decisions`, and how a decision reads.

use std::time::Duration;

use serde_json::{Value, json};
use weir_model::units::{parse_duration, show_bytes, show_duration};
use weir_proto::v1::{self as pb, DecisionFilter};

use super::{
    evaluate::evaluation_json,
    watch::{MOST_IN_A_DOCUMENT, follow},
};
use crate::common::{
    client::{self, Client},
    output::{Failure, Outcome, Report, age, finding_json, show, word},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only this pipeline's
    pipeline: Option<String>,
    /// How many of the newest to list
    #[arg(long, value_name = "N", default_value_t = 20)]
    last: usize,
    /// Only those that change something, or only those that move operators
    #[arg(long, value_parser = ["actions", "moves"])]
    only: Option<String>,
    /// Go on with each decision as it is made, and again as it ends and as its effect is known
    #[arg(long, short)]
    follow: bool,
    /// Stop following after this long
    #[arg(long, value_parser = parse_duration, requires = "follow")]
    duration: Option<Duration>,
    #[command(flatten)]
    client: client::Args,
}

impl Args {
    pub async fn run(self, server: &str, as_json: bool) -> Outcome {
        let filter = match self.only.as_deref() {
            None => DecisionFilter::Unspecified,
            Some("moves") => DecisionFilter::Moves,
            Some(_) => DecisionFilter::Actions,
        };
        let (channel, pipeline) = (self.client.channel(server).await?, self.pipeline.unwrap_or_default());
        let (mut decisions, resume_token) =
            newest(&mut client::client(channel.clone()), &pipeline, filter, self.last).await?;
        let text = match &decisions[..] {
            [] if self.follow || self.last == 0 => String::new(),
            [] if pipeline.is_empty() => "No decisions yet.".to_owned(),
            [] => format!("No decisions about `{pipeline}` are on record."),
            all => all.iter().map(entry).collect(),
        };
        if !self.follow {
            return Report::done(text, document(&decisions));
        }
        let print = |text: &str| as_json || text.lines().all(show);
        print(&text);
        let request = pb::WatchDecisionsRequest { pipeline, filter: filter.into(), resume_token };
        let changes = client::client(channel.for_streams()).watch_decisions(request).await?.into_inner();
        let mut by_id: std::collections::BTreeMap<u64, _> =
            decisions.drain(..).map(|decision| (decision.id, decision)).collect();
        follow(changes, self.duration, |change: pb::WatchDecisionsResponse| {
            let decision = change.decision.unwrap_or_default();
            if !as_json {
                return print(&entry(&decision));
            }
            by_id.insert(decision.id, decision);
            by_id.len() < MOST_IN_A_DOCUMENT
        })
        .await?;
        Report::done(String::new(), document(by_id.values()))
    }
}

fn document<'a>(decisions: impl IntoIterator<Item = &'a pb::Decision>) -> Value {
    json!({"decisions": decisions.into_iter().map(decision_json).collect::<Value>()})
}

/// The line that says which it is.
pub fn label(decision: &pb::Decision) -> String {
    let age = age(decision.time.unwrap_or_default());
    format!(
        "#{} {}: {}, {age} ago, trace {}",
        decision.id,
        decision.pipeline,
        outcome(decision),
        decision.trace_id
    )
}

pub fn entry(decision: &pb::Decision) -> String {
    let effect = decision.effect.as_ref().filter(|effect| effect.kind() != pb::EffectKind::Pending);
    let effect = effect.map(|effect| format!("effect: {}; {}", effect_kind(effect), effect.summary));
    let approval =
        (decision.approved_by > 0).then(|| format!("approved, and carried out as #{}", decision.approved_by));
    let undoing = (decision.undone_by > 0).then(|| format!("undone by #{}", decision.undone_by));
    let lines = actions(decision)
        .into_iter()
        .chain([format!("why: {}", decision.reason)])
        .chain(effect)
        .chain(approval)
        .chain(undoing);
    format!("{}\n{}", label(decision), lines.map(|line| format!("  {line}\n")).collect::<String>())
}

pub fn effect_kind(effect: &pb::Effect) -> String {
    word(effect.kind().as_str_name(), "EFFECT_KIND_")
}

/// With or without the `#` that lists print.
pub fn parse_id(text: &str) -> Result<u64, String> {
    text.strip_prefix('#')
        .unwrap_or(text)
        .parse()
        .map_err(|_| "an id is a number that `weir decisions` lists".to_owned())
}

/// The last `count`, oldest first, and the token by which to follow them.
pub async fn newest(
    client: &mut Client,
    pipeline: &str,
    filter: DecisionFilter,
    count: usize,
) -> Result<(Vec<pb::Decision>, String), Failure> {
    let mut request = pb::ListDecisionsRequest {
        pipeline: pipeline.to_owned(),
        page_size: count.clamp(1, 500) as u32,
        page_token: String::new(),
        filter: filter.into(),
    };
    let (mut decisions, mut resume_token) = (Vec::new(), None);
    loop {
        let page = client.list_decisions(request.clone()).await?.into_inner();
        decisions.extend(page.decisions);
        let resume_token = resume_token.get_or_insert(page.resume_token);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() || decisions.len() >= count {
            return Ok((decisions.into_iter().take(count).rev().collect(), resume_token.clone()));
        }
    }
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
        .chain(decision.replicas.iter().map(describe_replicas))
        .chain(shedding)
        .collect()
}

fn describe_replicas(pb::ReplicaChange { operator, from, nodes, error }: &pb::ReplicaChange) -> String {
    match error.as_str() {
        "" => format!("replicas of `{operator}`: {from} -> {} ({})", nodes.len(), nodes.join(", ")),
        error => format!("`{operator}` was not scaled: {error}"),
    }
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
            format!("{pipeline}/{operator}: {from} -> {to}, paused {pause}{overrun} and carried {carried}")
        }
    }
}

pub fn millis(seconds: Option<f64>) -> Option<f64> {
    seconds.map(|seconds| seconds * 1e3)
}

pub fn figures_json(figures: &pb::Figures) -> Value {
    json!({
        "p95_ms": millis(figures.p95_seconds),
        "slo_p95_ms": millis(figures.objective_seconds),
        "late": figures.late,
        "chance_late": figures.chance_late,
        "offered_per_second": figures.offered_per_second,
        "backlog_events": figures.backlog_events,
        "wan_bytes_per_s": figures.wan_bytes_per_second,
        "limit_millicores": figures.limit_millicores,
        "used_millicores": figures.used_millicores,
    })
}

pub fn migration_json(migration: &pb::Migration) -> Value {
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
    let alternative = |other: &pb::RejectedAlternative| {
        let evaluation = other.evaluation.as_ref().map(evaluation_json);
        json!({"description": other.description, "reason": other.reason, "evaluation": evaluation, "chance_late": other.chance_late})
    };
    let effect = |effect: &pb::Effect| json!({"kind": effect_kind(effect), "summary": effect.summary, "measured": effect.measured.as_ref().map(figures_json)});
    let link = |id: u64| Some(id).filter(|id| *id > 0);
    json!({
        "id": decision.id,
        "headline": decision.headline,
        "time": decision.time.map(|time| time.to_string()),
        "pipeline": decision.pipeline,
        "trigger": word(decision.trigger().as_str_name(), "TRIGGER_"),
        "outcome": outcome(decision),
        "reason": decision.reason,
        "trace_id": decision.trace_id,
        "limits": decision.limits.iter().map(limit).collect::<Value>(),
        "migrations": decision.migrations.iter().map(migration_json).collect::<Value>(),
        "replicas": decision.replicas.as_ref().map(|change| json!({
            "operator": change.operator,
            "from": change.from,
            "to": change.nodes.len(),
            "nodes": change.nodes,
            "error": Some(&change.error).filter(|error| !error.is_empty()),
        })),
        "shedding": decision.shedding,
        "dropped_state": decision.dropped_state,
        "finding": decision.finding.as_ref().map(finding_json),
        "seed": decision.plan.as_ref().map(|plan| plan.seed),
        "iterations": decision.plan.as_ref().map(|plan| plan.iterations),
        "observed": decision.observed.as_ref().map(figures_json),
        "predicted": decision.predicted.as_ref().map(figures_json),
        "alternatives": decision.alternatives.iter().map(alternative).collect::<Value>(),
        "effect": decision.effect.as_ref().map(effect),
        "planned_with": decision.planned_with,
        "approves": link(decision.approves),
        "approved_by": link(decision.approved_by),
        "undoes": link(decision.undoes),
        "undone_by": link(decision.undone_by),
    })
}
