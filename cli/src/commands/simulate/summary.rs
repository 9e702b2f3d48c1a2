//! A simulation's tables, and its JSON.

use serde_json::{Map, Value, json};
use weir_model::{
    pipeline::priority::{MEDIUM, NAMES},
    units::{show_bytes, show_duration},
};
use weir_simulator::{Outcome, PipelineOutcome, Point, Settings, Totals};

use super::clock;
use crate::{
    commands::decisions::actions,
    common::output::{finding_json, header, shown, table},
};

const MOST_EVENTS_TOLD: usize = 12;

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

fn least_millicores(runs: &[(String, Outcome)]) -> Option<f64> {
    runs.iter()
        .find(|(name, _)| name == "hindsight")
        .map(|(_, outcome)| Totals::of(&outcome.pipelines).limit_millicores)
}

/// Limit changes, and moves.
fn changes(outcome: &Outcome) -> (usize, usize) {
    let decisions = || outcome.decisions.iter().map(|(_, decision)| decision);
    (
        decisions().map(|decision| decision.limits.len()).sum(),
        decisions().map(|decision| decision.migrations.len()).sum(),
    )
}

pub fn text(settings: &Settings, runs: &[(String, Outcome)]) -> String {
    let (least, by_priority) = (least_millicores(runs), settings.mix[MEDIUM] < 1.0);
    // A column whose name is `None` is left out.
    let columns = |first: &'static str| {
        let ranks = ["HIGH LATE", "MEDIUM LATE", "LOW LATE"].map(|name| by_priority.then_some(name));
        [
            &[Some(first), Some("LATE")][..],
            &ranks,
            &[settings.shedding.then_some("SHED"), Some("CPU LIMITS"), Some("CPU USED")],
        ]
        .concat()
    };
    let row = |name: &str, totals: &Totals| {
        let shares = [&[totals.late][..], &totals.late_by_priority, &[totals.shed_share]]
            .concat()
            .into_iter()
            .map(percent);
        let cpu =
            [totals.limit_millicores, totals.used_millicores].map(|millicores| format!("{millicores:.0}m"));
        let cells = [name.to_owned()].into_iter().chain(shares).chain(cpu);
        cells.zip(columns("")).filter_map(|(cell, column)| column.and(Some(cell))).collect::<Vec<_>>()
    };
    let strategy_row = |(name, outcome): &(String, Outcome)| {
        let (totals, (limit_changes, moves)) = (Totals::of(&outcome.pipelines), changes(outcome));
        let ratio = least.map(|least| format!("{:.3}", totals.limit_millicores / least));
        let limit_changes =
            shown((name != "hindsight").then_some(limit_changes as f64), |count| count.to_string());
        let rest = [limit_changes, moves.to_string(), show_bytes(outcome.wan_bytes_per_second) + "/s"];
        row(name, &totals).into_iter().chain(ratio).chain(rest).collect()
    };
    let head = |first, more: &[Option<&'static str>]| {
        header(&columns(first).iter().chain(more).flatten().copied().collect::<Vec<_>>())
    };
    let more = [least.and(Some("OVER HINDSIGHT")), Some("LIMIT CHANGES"), Some("MOVES"), Some("WAN")];
    let mut text = format!(
        "Simulated {} (h:mm) in intervals of {}. LATE is the share of intervals that missed an objective; CPU is the mean.\n\n",
        clock(simulated_seconds(settings)),
        show_duration(settings.interval)
    );
    text += &table("", [head("STRATEGY", &more)].into_iter().chain(runs.iter().map(strategy_row)));

    let Some((name, first)) = runs.first() else { return text };
    if first.pipelines.len() > 1 {
        let pipeline_row =
            |pipeline: &PipelineOutcome| row(&pipeline.name, &Totals::of(std::slice::from_ref(pipeline)));
        text += &format!("\nUnder {name}:\n");
        text +=
            &table("  ", [head("PIPELINE", &[])].into_iter().chain(first.pipelines.iter().map(pipeline_row)));
    }
    let notable: Vec<_> = first.decisions.iter().filter(|(_, decision)| decision.limits.is_empty()).collect();
    for (at, decision) in notable.iter().take(MOST_EVENTS_TOLD) {
        let lines: String = actions(decision).iter().map(|action| format!("\n  {action}")).collect();
        text += &format!("\nAt {}, {}: {}{lines}\n", clock(*at), decision.pipeline, decision.reason);
    }
    if notable.len() > MOST_EVENTS_TOLD {
        text += &format!("\n{} more are in `--json --series`.\n", notable.len() - MOST_EVENTS_TOLD);
    }
    text
}

fn totals_json(totals: &Totals) -> Map<String, Value> {
    let by_priority: Map<_, _> = NAMES
        .into_iter()
        .zip(totals.late_by_priority)
        .map(|(name, share)| (name.to_owned(), share.into()))
        .collect();
    let entries = [
        ("late_share", totals.late.into()),
        ("late_share_by_priority", by_priority.into()),
        ("shed_share", totals.shed_share.into()),
        ("limit_millicores", totals.limit_millicores.into()),
        ("used_millicores", totals.used_millicores.into()),
    ];
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

pub fn json(settings: &Settings, runs: &[(String, Outcome)], series: bool) -> Value {
    let point = |point: &Point| {
        json!({
            "events_per_second": point.offered_per_second,
            "limit_millicores": point.limit_millicores,
            "used_millicores": point.used_millicores,
            "p95_ms": point.p95_and_objective.map(|(p95, _)| p95 * 1e3),
            "late": point.late,
        })
    };
    let pipeline = |pipeline: &PipelineOutcome| {
        let mut fields = Map::from_iter([("name".to_owned(), pipeline.name.clone().into())]);
        fields.extend(totals_json(&Totals::of(std::slice::from_ref(pipeline))));
        fields.extend(series.then(|| ("intervals".to_owned(), pipeline.points.iter().map(point).collect())));
        Value::from(fields)
    };
    let run = |(name, outcome): &(String, Outcome)| {
        let (totals, (limit_changes, moves)) = (Totals::of(&outcome.pipelines), changes(outcome));
        let decision = |(at, decision): &(f64, weir_proto::v1::Decision)| json!({"seconds": at, "pipeline": decision.pipeline, "reason": decision.reason, "actions": actions(decision)});
        let findings = outcome.decisions.iter().filter_map(|(_, decision)| decision.finding.as_ref());
        let mut fields = Map::from_iter([("strategy".to_owned(), name.clone().into())]);
        fields.extend(totals_json(&totals));
        let more = [
            ("over_hindsight", json!(least_millicores(runs).map(|least| totals.limit_millicores / least))),
            ("limit_changes", limit_changes.into()),
            ("migrations", moves.into()),
            ("wan_bytes_per_s", outcome.wan_bytes_per_second.into()),
            ("findings", findings.map(finding_json).collect()),
            ("pipelines", outcome.pipelines.iter().map(pipeline).collect()),
        ];
        let decisions = series.then(|| ("decisions", outcome.decisions.iter().map(decision).collect()));
        fields.extend(more.into_iter().chain(decisions).map(|(key, value)| (key.to_owned(), value)));
        Value::from(fields)
    };
    json!({
        "simulated": true,
        "duration_s": simulated_seconds(settings),
        "interval_s": settings.interval,
        "seed": settings.seed,
        "runs": runs.iter().map(run).collect::<Value>(),
    })
}

/// Only whole intervals are run.
fn simulated_seconds(settings: &Settings) -> f64 {
    (settings.duration / settings.interval).floor() * settings.interval
}
