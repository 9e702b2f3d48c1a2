//! Prices a decision's moves, and the placements nearest to them, with the cost model.

use weir_model::{
    scenario::{Placement, Scenario},
    units::{show_bytes, show_duration},
};
use weir_proto::v1 as pb;

use super::alternatives::rejected;
use crate::state::Deployment;

use weir_model::scenario::cost::Evaluator;

/// These limits keep pricing cheap, since each alternative takes a pass over the whole scenario.
const MOST_OPERATORS_VARIED: usize = 8;
const MOST_NODES_TRIED: usize = 32;
const MOST_LISTED: usize = 5;

pub struct Pricing<'a> {
    scenario: Scenario,
    deployment: &'a Deployment,
}

impl<'a> Pricing<'a> {
    pub fn new(scenario: &pb::Scenario, deployment: &'a Deployment) -> Option<Pricing<'a>> {
        Some(Pricing { scenario: Scenario::new(scenario).ok()?, deployment })
    }

    fn after(&self, migrations: &[pb::Migration]) -> Option<Placement> {
        let mut placement = self.scenario.current.clone();
        for pb::Migration { operator, to, .. } in migrations {
            placement[self.scenario.graph.find(operator)?] = Some(self.scenario.fleet.node(to)?);
        }
        Some(placement)
    }

    /// Returns these moves as the planner would report them, or `None` if one is outside the scenario.
    pub fn as_plan(&self, migrations: &[pb::Migration]) -> Option<pb::PlanResponse> {
        let after = self.scenario.evaluate(&self.after(migrations)?);
        let planned = |migration: &pb::Migration| {
            let pb::Migration { operator, from, to, .. } = migration.clone();
            let pause = self
                .scenario
                .pause_seconds(self.scenario.graph.find(&operator)?, self.scenario.fleet.node(&to)?);
            Some(pb::PlannedMove { operator, from, to, pause_seconds: pause.is_finite().then_some(pause) })
        };
        Some(pb::PlanResponse {
            before: Some(self.scenario.evaluate(&self.scenario.current)),
            blockers: after.violations.clone(),
            after: Some(after),
            migrations: migrations.iter().map(planned).collect::<Option<_>>()?,
            ..Default::default()
        })
    }

    /// Describes a plan that was found and not taken.
    pub fn declined(&self, plan: &pb::PlanResponse, reason: &str) -> pb::RejectedAlternative {
        let moves: Vec<_> = plan
            .migrations
            .iter()
            .map(|planned| format!("`{}` to {}", planned.operator, planned.to))
            .collect();
        let description = format!("move {}", moves.join(", "));
        pb::RejectedAlternative { evaluation: plan.after.clone(), ..rejected(&description, reason) }
    }

    /// Adds the prediction, and the alternatives that differ from the decision in one operator.
    pub fn annotate(&self, decision: &mut pb::Decision) {
        self.predict(decision);
        let Some((chosen, plan)) = self.after(&decision.migrations).zip(self.as_plan(&decision.migrations))
        else {
            return;
        };
        let [before, after] = [plan.before, plan.after].map(Option::unwrap_or_default);
        let compare = |description: String, evaluation: pb::Evaluation| {
            let reason = why_not(&evaluation, &after, decision.trigger());
            pb::RejectedAlternative { evaluation: Some(evaluation), ..rejected(&description, &reason) }
        };
        let mut alternatives: Vec<_> =
            self.variations(&chosen).map(|(what, price)| compare(what, price)).collect();
        let cost = |alternative: &pb::RejectedAlternative| alternative.evaluation.as_ref()?.cost;
        alternatives
            .sort_by(|a, b| cost(a).unwrap_or(f64::INFINITY).total_cmp(&cost(b).unwrap_or(f64::INFINITY)));
        alternatives
            .retain(|new| decision.alternatives.iter().all(|known| known.description != new.description));
        alternatives.truncate(MOST_LISTED);
        if !decision.migrations.is_empty() {
            alternatives.insert(0, compare("move nothing".to_owned(), before.clone()));
        }
        decision.alternatives.extend(alternatives.into_iter().chain(self.avoided()));
    }

    fn variations(&self, chosen: &Placement) -> impl Iterator<Item = (String, pb::Evaluation)> {
        let Scenario { current, fleet, graph, operators, .. } = &self.scenario;
        let moved = chosen.iter().zip(current).filter(|(to, from)| to != from).count();
        let is_varied = move |&operator: &usize| match moved {
            0 => operators[operator].pin.is_none(),
            _ => chosen[operator] != current[operator],
        };
        // Nodes that the pipeline uses come first, and then others at the same sites.
        let hosts: Vec<usize> = chosen.iter().chain(current).flatten().copied().collect();
        let is_near =
            |node: usize| hosts.iter().any(|&host| fleet.nodes[host].site == fleet.nodes[node].site);
        let mut nodes: Vec<usize> = (0..fleet.nodes.len()).collect();
        nodes.sort_by_cached_key(|node| (!hosts.contains(node), !is_near(*node)));
        nodes.truncate(MOST_NODES_TRIED);
        let varied = (0..chosen.len()).filter(is_varied).take(MOST_OPERATORS_VARIED);
        let pairs =
            varied.flat_map(move |operator| nodes.clone().into_iter().map(move |node| (operator, node)));
        pairs.filter_map(move |(operator, node)| {
            let (name, place) = (&graph.names[operator], &fleet.nodes[node].name);
            let description = match Some(node) {
                other if other == chosen[operator] || !self.scenario.permits(operator, node) => return None,
                other if other == current[operator] && moved == 1 => return None,
                other if other == current[operator] => format!("leave `{name}` on {place}"),
                _ => format!("move `{name}` to {place}{}", if moved == 0 { "" } else { " instead" }),
            };
            let mut placement = chosen.clone();
            placement[operator] = Some(node);
            Some((description, self.scenario.evaluate(&placement)))
        })
    }

    fn avoided(&self) -> impl Iterator<Item = pb::RejectedAlternative> {
        let pairs = self.deployment.operators.iter().flat_map(|(name, owner)| {
            owner.avoids.keys().filter(|node| **node != owner.node).map(move |node| (name, node))
        });
        pairs.map(|(name, node)| {
            rejected(
                &format!("move `{name}` to {node}"),
                "a recent move there made things worse or was refused",
            )
        })
    }

    /// Adds what a decision's moves are expected to bring. The model knows mean latencies, so p95 is taken to change
    /// as the slowest path does.
    pub fn predict(&self, decision: &mut pb::Decision) {
        let Some(chosen) = self.after(&decision.migrations).filter(|_| !decision.migrations.is_empty())
        else {
            return;
        };
        let Scenario { graph, current, .. } = &self.scenario;
        let [(old, _, _), (new, cores, wan)] = [current, &chosen].map(|placement| {
            let mut evaluator = Evaluator::new(&self.scenario);
            evaluator.cost(placement);
            let slowest =
                (0..placement.len()).map(|operator| evaluator.seconds_through(operator)).fold(0.0, f64::max);
            (slowest, evaluator.cores, evaluator.metrics.wan)
        });
        let beyond_the_model =
            decision.observed.and_then(|own| own.p95_seconds).map_or(0.0, |p95| (p95 - old).max(0.0));
        let finite = |value: f64| value.is_finite().then_some(value);
        decision.predicted = Some(pb::Figures {
            p95_seconds: finite(new + beyond_the_model),
            wan_bytes_per_second: finite(wan),
            used_millicores: finite(1e3 * cores),
            ..Default::default()
        });
        for migration in &mut decision.migrations {
            let operator = graph.find(&migration.operator);
            migration.predicted_pause_seconds =
                operator.and_then(|index| finite(self.scenario.pause_seconds(index, chosen[index]?)));
        }
    }
}

/// Yields each metric that differs clearly, with its value in the one and in the other.
pub fn differences(
    one: &pb::Metrics,
    other: &pb::Metrics,
) -> impl Iterator<Item = (&'static str, String, String)> {
    type Metric = (&'static str, fn(&pb::Metrics) -> f64, fn(f64) -> String);
    let metrics: [Metric; 4] = [
        ("WAN traffic", pb::Metrics::wan_bytes_per_s, |rate| show_bytes(rate) + "/s"),
        ("path latency", pb::Metrics::latency_s, show_duration),
        ("fees", pb::Metrics::usd_per_month, |usd| format!("${usd:.2}/month")),
        ("pause", pb::Metrics::downtime_s, show_duration),
    ];
    metrics.into_iter().filter_map(|(name, figure, show)| {
        let (one, other) = (figure(one), figure(other));
        ((one - other).abs() > 0.01 * other && show(one) != show(other))
            .then(|| (name, show(one), show(other)))
    })
}

fn why_not(other: &pb::Evaluation, chosen: &pb::Evaluation, trigger: pb::Trigger) -> String {
    let (Some(cost), Some(chosen_cost)) = (other.cost, chosen.cost) else {
        return match (other.violations.first(), trigger) {
            (Some(violation), _) => violation.message.clone(),
            (None, _) => format!("it would be feasible, but {}", why_anyway(trigger)),
        };
    };
    let [theirs, ours] = [other, chosen].map(|price| price.metrics.unwrap_or_default());
    let differences: Vec<_> = differences(&theirs, &ours)
        .map(|(name, theirs, ours)| format!("{name} {theirs} against {ours}"))
        .collect();
    let differences =
        if differences.is_empty() { String::new() } else { format!(" ({})", differences.join(", ")) };
    match cost / chosen_cost.max(f64::MIN_POSITIVE) {
        ..0.995 => format!("it would suit the objective better{differences}, but {}", why_anyway(trigger)),
        ..1.005 => format!("it would do about the same{differences}"),
        _ => format!("it would do worse{differences}"),
    }
}

fn why_anyway(trigger: pb::Trigger) -> &'static str {
    match trigger {
        pb::Trigger::Manual => "a user chose otherwise",
        pb::Trigger::Late | pb::Trigger::OnTime => "the planner's best was weighed in its place",
        _ => "such moves are not planned; the control loop improves on them later",
    }
}
