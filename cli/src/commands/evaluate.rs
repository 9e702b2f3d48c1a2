//! `evaluate`, and how a price reads.

use std::path::PathBuf;

use serde_json::{Value, json};
use weir_model::{
    files::Document,
    units::{show_bytes, show_duration},
};
use weir_proto::v1 as pb;

use crate::common::output::{Outcome, Report, shown, table, word};

#[derive(clap::Args)]
pub struct Evaluate {
    /// A scenario file, in YAML or JSON
    scenario: PathBuf,
}

impl Evaluate {
    pub fn run(self) -> Outcome {
        let scenario = Document::open(&self.scenario)?.scenario()?;
        let evaluation = scenario.evaluate(&scenario.current);
        let text = figures(&[&evaluation], None) + &violations(&evaluation.violations);
        Ok(Report { text, json: evaluation_json(&evaluation), succeeded: evaluation.feasible })
    }
}

pub const FIGURE_NAMES: [&str; 5] = ["latency", "WAN traffic", "money", "downtime", "cost"];

/// In the order of [`FIGURE_NAMES`].
pub fn figure_cells(evaluation: &pb::Evaluation) -> [String; 5] {
    let metrics = evaluation.metrics.unwrap_or_default();
    [
        shown(metrics.latency_s, show_duration),
        shown(metrics.wan_bytes_per_s, |rate| show_bytes(rate) + "/s"),
        shown(metrics.usd_per_month, |usd| format!("${usd:.2}/month")),
        shown(metrics.downtime_s, show_duration),
        evaluation.cost.map_or("infeasible".to_owned(), |cost| format!("{cost:.6}")),
    ]
}

/// A column for each evaluation.
pub fn figures(evaluations: &[&pb::Evaluation], header: Option<Vec<String>>) -> String {
    let columns: Vec<_> = evaluations.iter().map(|evaluation| figure_cells(evaluation)).collect();
    let row = |(index, name): (usize, &str)| {
        std::iter::once(name.to_owned()).chain(columns.iter().map(|cells| cells[index].clone())).collect()
    };
    let detour = |own: &pb::Detour| format!("{} -> {} goes by {}\n", own.from, own.to, own.sites.join(", "));
    let detours: String = evaluations.last().iter().flat_map(|last| &last.detours).map(detour).collect();
    table("", header.into_iter().chain(FIGURE_NAMES.into_iter().enumerate().map(row))) + &detours
}

fn kind(violation: &pb::Violation) -> String {
    word(violation.kind().as_str_name(), "VIOLATION_KIND_")
}

pub fn violations(violations: &[pb::Violation]) -> String {
    violations.iter().map(|violation| format!("\n{}: {}", kind(violation), violation.message)).collect()
}

pub fn violations_json(violations: &[pb::Violation]) -> Value {
    let one = |violation: &pb::Violation| {
        let pb::Violation { subject, message, short_by, operators, .. } = violation;
        json!({"kind": kind(violation), "subject": subject, "message": message, "short_by": short_by, "operators": operators})
    };
    violations.iter().map(one).collect()
}

pub fn evaluation_json(evaluation: &pb::Evaluation) -> Value {
    let metrics = evaluation.metrics.unwrap_or_default();
    json!({
        "feasible": evaluation.feasible,
        "violations": violations_json(&evaluation.violations),
        "cost": evaluation.cost,
        "detours": evaluation.detours.iter().map(|own| json!({"from": own.from, "to": own.to, "sites": own.sites})).collect::<Value>(),
        "metrics": {
            "latency_s": metrics.latency_s,
            "wan_bytes_per_s": metrics.wan_bytes_per_s,
            "usd_per_month": metrics.usd_per_month,
            "downtime_s": metrics.downtime_s,
        },
    })
}
