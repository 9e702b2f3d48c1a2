//! `plan`.

use std::{
    io::{IsTerminal, Write},
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use weir_model::{
    files::Document,
    scenario::Scenario,
    suggest,
    units::{parse_duration, show_duration},
};
use weir_planner::{Options, ProgressReporter};
use weir_proto::v1::{self as pb, Verdict};

use super::evaluate::{FIGURE_NAMES, evaluation_json, figure_cells, figures, violations, violations_json};
use crate::common::output::{Failure, Outcome, Report, header, shown, table, word};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// A scenario file, in YAML or JSON
    scenario: PathBuf,
    #[arg(long, default_value = "auto", value_parser = weir_model::scenario::algorithm::NAMES.map(|(name, _)| name))]
    algorithm: String,
    /// Stop after this many iterations [default: 10000 or more, unless there is a time limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Stop after this long, such as 500ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time_limit: Option<Duration>,
    /// The same seed and iterations give the same plan
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Replace the objective: latency=3,wan=1, or four numbers for latency, wan, money and downtime
    #[arg(long, value_parser = weights)]
    weights: Option<pb::Objective>,
    /// List the plans that no other beats on all four metrics
    #[arg(long)]
    pareto: bool,
    /// The UCT constant [default: 0.08 under auto, and 0.005 under mcts-uct and tdts-sarsa]
    #[arg(long, value_name = "C")]
    exploration: Option<f64>,
    /// The reward discount of tdts-sarsa [default: 1]
    #[arg(long)]
    gamma: Option<f64>,
    /// The trace decay of tdts-sarsa [default: 0.9]
    #[arg(long)]
    lambda: Option<f64>,
    /// Add to the JSON when each better plan was found
    #[arg(long)]
    timing: bool,
}

fn weights(text: &str) -> Result<pb::Objective, String> {
    const NAMES: [&str; 4] = ["latency", "wan", "money", "downtime"];
    let (parts, mut given): (Vec<&str>, _) = (text.split(',').map(str::trim).collect(), [None; 4]);
    for (position, part) in parts.iter().enumerate() {
        let (name, number) = match part.split_once(['=', ':']) {
            Some((name, number)) => (name.trim(), number.trim()),
            None if parts.len() == NAMES.len() => (NAMES[position], *part),
            None => return Err("write it like latency=3,wan=1, or as four numbers".to_owned()),
        };
        let index = NAMES
            .iter()
            .position(|known| *known == name)
            .ok_or_else(|| format!("`{name}` is not a metric; {}", suggest(name, NAMES)))?;
        if given[index].replace(number.parse().map_err(|_| format!("`{number}` is not a number"))?).is_some()
        {
            return Err(format!("`{name}` is given twice"));
        }
    }
    let [latency, wan, money, downtime] = given.map(Option::unwrap_or_default);
    Ok(pb::Objective { latency, wan, money, downtime })
}

struct Stopwatch {
    started: Instant,
    limit: Duration,
    /// Seconds and cost.
    improvements: Mutex<Vec<(f64, f64)>>,
}

impl ProgressReporter for Stopwatch {
    fn elapsed_share(&self) -> f64 {
        self.started.elapsed().div_duration_f64(self.limit)
    }

    fn improved(&self, cost: f64) {
        self.improvements.lock().push((self.started.elapsed().as_secs_f64(), cost));
    }
}

impl Stopwatch {
    /// Rewrites one line of the terminal until the sender is dropped.
    fn show_progress(&self, done: &mpsc::Receiver<()>) {
        const CLEAR: &str = "\r\x1b[K";
        while done.recv_timeout(PROGRESS_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            let best = self
                .improvements
                .lock()
                .last()
                .map(|(at, cost)| format!(", best cost {cost:.6} (found at {at:.1} s)"));
            let _ = write!(
                std::io::stderr(),
                "{CLEAR}searching for {:.1} s{}",
                self.started.elapsed().as_secs_f64(),
                best.unwrap_or_default()
            );
        }
        let _ = write!(std::io::stderr(), "{CLEAR}");
    }
}

impl Args {
    pub fn run(self) -> Outcome {
        let algorithm = weir_model::scenario::algorithm::parse(&self.algorithm);
        let request = pb::PlanRequest {
            scenario: None,
            algorithm: algorithm.unwrap_or_default().into(),
            iterations: self.iterations,
            time_limit_seconds: self.time_limit.map(|limit| limit.as_secs_f64()),
            seed: self.seed,
            exploration: self.exploration,
            gamma: self.gamma,
            lambda: self.lambda,
            pareto: self.pareto,
        };
        let bad_flag = |problems: weir_model::Problems| Failure::BadInput(problems.to_string());
        let mut scenario = Document::open(&self.scenario)?.scenario()?;
        self.weights.map_or(Ok(()), |weights| scenario.set_objective(weights)).map_err(bad_flag)?;
        let options = Options::new(&request, scenario.operators.len()).map_err(bad_flag)?;

        let stopwatch =
            Stopwatch { started: Instant::now(), limit: options.time_limit, improvements: Mutex::default() };
        let plan = std::thread::scope(|scope| {
            let ((_searching, done), stopwatch) = (mpsc::channel(), &stopwatch);
            if std::io::stderr().is_terminal() {
                scope.spawn(move || stopwatch.show_progress(&done));
            }
            weir_planner::plan(&mut scenario, &options, stopwatch)
        });

        let chosen = pb::Alternative {
            evaluation: plan.after.clone(),
            placement: plan.placement.clone(),
            migrations: plan.migrations.clone(),
        };
        let mut json = plan_json(&chosen);
        json["before"] = evaluation_json(&plan.before.clone().unwrap_or_default());
        json["verdict"] = word(plan.verdict().as_str_name(), "VERDICT_").into();
        json["blockers"] = violations_json(&plan.blockers);
        (json["iterations"], json["seed"]) = (plan.iterations.into(), self.seed.into());
        if self.pareto {
            json["pareto"] = plan.pareto.iter().map(plan_json).collect();
        }
        if self.timing {
            json["improvements"] = stopwatch
                .improvements
                .lock()
                .iter()
                .map(|(seconds, cost)| json!({"seconds": seconds, "cost": cost}))
                .collect();
        }
        Ok(Report {
            text: text(&scenario, &plan, &chosen),
            json,
            succeeded: plan.verdict() == Verdict::Feasible,
        })
    }
}

fn plan_json(plan: &pb::Alternative) -> Value {
    let migration = |step: &pb::PlannedMove| json!({"operator": step.operator, "from": step.from, "to": step.to, "pause_s": step.pause_seconds});
    let mut json = evaluation_json(&plan.evaluation.clone().unwrap_or_default());
    json["placement"] = json!(plan.placement);
    json["migrations"] = plan.migrations.iter().map(migration).collect();
    json
}

fn steps(scenario: &Scenario, plan: &pb::Alternative, indent: &str) -> String {
    let moves = plan.migrations.iter().map(|step| {
        let pause = format!("pause {}", shown(step.pause_seconds, show_duration));
        vec!["move".to_owned(), step.operator.clone(), format!("{} -> {}", step.from, step.to), pause]
    });
    let undeployed = scenario.graph.names.iter().zip(&scenario.current).filter(|(_, node)| node.is_none());
    let starts = undeployed.filter_map(|(name, _)| {
        Some(vec!["start".to_owned(), name.clone(), format!("on {}", plan.placement.get(name)?)])
    });
    Some(table(indent, moves.chain(starts)))
        .filter(|steps| !steps.is_empty())
        .unwrap_or_else(|| format!("{indent}Nothing moves.\n"))
}

fn text(scenario: &Scenario, plan: &pb::PlanResponse, chosen: &pb::Alternative) -> String {
    let [before, after] =
        [&plan.before, &plan.after].map(|evaluation| evaluation.clone().unwrap_or_default());
    match plan.verdict() {
        Verdict::Impossible => {
            format!("No placement is feasible; that is proved.{}", violations(&plan.blockers))
        }
        Verdict::NotFound => format!(
            "No feasible placement was found by this search in its time, though one may exist. Its best breaks:{}",
            violations(&plan.blockers)
        ),
        _ if plan.pareto.is_empty() => {
            format!(
                "{}\n{}",
                steps(scenario, chosen, ""),
                figures(&[&before, &after], Some(header(&["", "BEFORE", "AFTER"])))
            )
        }
        _ => {
            let row = |name: String, cells: [String; 5]| std::iter::once(name).chain(cells).collect();
            let plans = || plan.pareto.iter().zip(1..);
            let rows = plans().map(|(plan, number)| {
                row(number.to_string(), figure_cells(&plan.evaluation.clone().unwrap_or_default()))
            });
            let top = [
                row("PLAN".to_owned(), FIGURE_NAMES.map(str::to_uppercase)),
                row("now".to_owned(), figure_cells(&before)),
            ];
            let details: String = plans()
                .map(|(plan, number)| format!("\nPlan {number}\n{}", steps(scenario, plan, "  ")))
                .collect();
            table("", top.into_iter().chain(rows)) + &details
        }
    }
}
