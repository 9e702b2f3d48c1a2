//! `evaluate` and `plan`, which need no running service.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use weir_model::{
    files::Document,
    units::{parse_duration, show_bytes, show_duration},
};
use weir_proto::v1 as pb;

use crate::output::{Failure, Outcome, Report, header, shown, table, word};

#[derive(clap::Args)]
pub struct Evaluate {
    /// A scenario file, in YAML or JSON
    scenario: PathBuf,
}

#[derive(clap::Args)]
pub struct Plan {
    /// A scenario file, in YAML or JSON
    scenario: PathBuf,
    #[arg(long, value_enum, default_value = "auto")]
    algorithm: Algorithm,
    /// Stop after this many iterations [default: 10000, unless there is a time limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Stop after this long, such as 500ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time_limit: Option<Duration>,
    /// The same seed and iterations give the same plan
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Algorithm {
    Auto,
    MctsUct,
}

impl Evaluate {
    pub fn run(self) -> Outcome {
        let scenario = Document::open(&self.scenario)?.scenario()?;
        let evaluation = scenario.evaluate(&scenario.current);
        let text = figures(&[&evaluation], None) + &violations(&evaluation);
        Ok(Report { text, json: evaluation_json(&evaluation), succeeded: evaluation.feasible })
    }
}

impl Plan {
    pub fn run(self) -> Outcome {
        let algorithm = match self.algorithm {
            Algorithm::Auto => pb::Algorithm::Auto,
            Algorithm::MctsUct => pb::Algorithm::MctsUct,
        };
        let request = pb::PlanRequest {
            scenario: None,
            algorithm: algorithm.into(),
            iterations: self.iterations,
            time_limit_seconds: self.time_limit.map(|limit| limit.as_secs_f64()),
            seed: self.seed,
        };
        let options = weir_planner::Options::new(&request)
            .map_err(|problems| Failure::BadInput(problems.to_string()))?;
        let scenario = Document::open(&self.scenario)?.scenario()?;
        let deadline = Instant::now() + options.time_limit;
        let plan = weir_planner::plan(&scenario, &options, &|| Instant::now() >= deadline);
        let (before, after) = (plan.before.unwrap_or_default(), plan.after.unwrap_or_default());

        let moves = plan.migrations.iter().map(|step| {
            let pause = format!("pause {}", shown(step.pause_seconds, show_duration));
            vec!["move".to_owned(), step.operator.clone(), format!("{} -> {}", step.from, step.to), pause]
        });
        let undeployed =
            scenario.graph.names.iter().zip(&scenario.current).filter(|(_, node)| node.is_none());
        let starts = undeployed.filter_map(|(name, _)| {
            Some(vec!["start".to_owned(), name.clone(), format!("on {}", plan.placement.get(name)?)])
        });
        let steps = Some(table("", moves.chain(starts))).filter(|steps| !steps.is_empty());
        let steps = steps.unwrap_or_else(|| "No better placement was found.\n".to_owned());
        let text = format!(
            "{steps}\n{}{}",
            figures(&[&before, &after], Some(header(&["", "BEFORE", "AFTER"]))),
            violations(&after)
        );

        let mut json = evaluation_json(&after);
        let migration = |step: &pb::PlannedMove| json!({"operator": step.operator, "from": step.from, "to": step.to, "pause_s": step.pause_seconds});
        json["placement"] = json!(plan.placement);
        json["migrations"] = plan.migrations.iter().map(migration).collect();
        json["before"] = evaluation_json(&before);
        json["iterations"] = plan.iterations.into();
        json["seed"] = self.seed.into();
        Ok(Report { text, json, succeeded: after.feasible })
    }
}

fn figures(evaluations: &[&pb::Evaluation], header: Option<Vec<String>>) -> String {
    let row = |name: &str, cell: fn(&pb::Evaluation, pb::Metrics) -> String| {
        let cells =
            evaluations.iter().map(|evaluation| cell(evaluation, evaluation.metrics.unwrap_or_default()));
        std::iter::once(name.to_owned()).chain(cells).collect()
    };
    let rows = [
        row("latency", |_, metrics| shown(metrics.latency_s, show_duration)),
        row("WAN traffic", |_, metrics| shown(metrics.wan_bytes_per_s, |rate| show_bytes(rate) + "/s")),
        row("money", |_, metrics| shown(metrics.usd_per_month, |usd| format!("${usd:.2}/month"))),
        row("downtime", |_, metrics| shown(metrics.downtime_s, show_duration)),
        row("cost", |evaluation, _| {
            evaluation.cost.map_or("infeasible".to_owned(), |cost| format!("{cost:.6}"))
        }),
    ];
    table("", header.into_iter().chain(rows))
}

fn kind(violation: &pb::Violation) -> String {
    word(violation.kind().as_str_name(), "VIOLATION_KIND_")
}

fn violations(evaluation: &pb::Evaluation) -> String {
    evaluation
        .violations
        .iter()
        .map(|violation| format!("\n{}: {}", kind(violation), violation.message))
        .collect()
}

fn evaluation_json(evaluation: &pb::Evaluation) -> Value {
    let violation = |violation: &pb::Violation| json!({"kind": kind(violation), "subject": violation.subject, "message": violation.message});
    let metrics = evaluation.metrics.unwrap_or_default();
    json!({
        "feasible": evaluation.feasible,
        "violations": evaluation.violations.iter().map(violation).collect::<Value>(),
        "cost": evaluation.cost,
        "metrics": {
            "latency_s": metrics.latency_s,
            "wan_bytes_per_s": metrics.wan_bytes_per_s,
            "usd_per_month": metrics.usd_per_month,
            "downtime_s": metrics.downtime_s,
        },
    })
}
