//! Prices a decision's moves, and the placements nearest to them, with the cost model.

use weir_model::{
    scenario::{Placement, Scenario},
    units::{show_bytes, show_duration},
};
use weir_proto::v1 as pb;

use super::alternatives::rejected;
use crate::state::Deployment;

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
            decision.predicted = Some(self.predict(decision.observed.unwrap_or_default(), &before, &after));
        }
        for (migration, planned) in decision.migrations.iter_mut().zip(plan.migrations) {
            migration.predicted_pause_seconds = planned.pause_seconds;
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
            rejected(&format!("move `{name}` to {node}"), "a recent move there made things worse")
        })
    }

    /// The model knows mean latencies, so p95 is taken to change as the mean path does.
    fn predict(&self, observed: pb::Figures, before: &pb::Evaluation, after: &pb::Evaluation) -> pb::Figures {
        let Scenario { graph, operators, window_wait_seconds, .. } = &self.scenario;
        let sinks = operators.iter().zip(&graph.outputs).filter(|(_, outputs)| outputs.is_empty());
        let paths = sinks.map(|(sink, _)| sink.paths).sum::<f64>().max(1.0);
        let [old, new] =
            [before, after].map(|price| Some((price.metrics?.latency_s? - window_wait_seconds) / paths));
        let beyond_the_model = observed.p95_seconds.zip(old).map_or(0.0, |(p95, old)| (p95 - old).max(0.0));
        pb::Figures {
            p95_seconds: new.map(|new| new + beyond_the_model),
            wan_bytes_per_second: after.metrics.and_then(|metrics| metrics.wan_bytes_per_s),
            ..Default::default()
        }
    }
}

fn why_not(other: &pb::Evaluation, chosen: &pb::Evaluation, trigger: pb::Trigger) -> String {
    let (Some(cost), Some(chosen_cost)) = (other.cost, chosen.cost) else {
        return match (other.violations.first(), trigger) {
            (Some(violation), _) => violation.message.clone(),
            (None, _) => format!("it would be feasible, but {}", why_anyway(trigger)),
        };
    };
    let percent = 100.0 * (cost / chosen_cost.max(f64::MIN_POSITIVE) - 1.0);
    let [theirs, ours] = [other, chosen].map(|price| price.metrics.unwrap_or_default());
    let difference = |name: &str, figure: fn(&pb::Metrics) -> f64, show: &dyn Fn(f64) -> String| {
        let [theirs, ours] = [theirs, ours].map(|metrics| figure(&metrics));
        ((theirs - ours).abs() > 0.01 * ours && show(theirs) != show(ours))
            .then(|| format!("{name} {} against {}", show(theirs), show(ours)))
    };
    let differences = [
        difference("WAN traffic", pb::Metrics::wan_bytes_per_s, &|rate| show_bytes(rate) + "/s"),
        difference("path latency", pb::Metrics::latency_s, &show_duration),
        difference("messaging fees", pb::Metrics::usd_per_month, &|usd| format!("${usd:.2}/month")),
        difference("pause", pb::Metrics::downtime_s, &show_duration),
    ];
    let differences: Vec<String> = differences.into_iter().flatten().collect();
    let differences =
        if differences.is_empty() { String::new() } else { format!(" ({})", differences.join(", ")) };
    match percent {
        ..-0.5 => format!("it would cost {:.0}% less{differences}, but {}", -percent, why_anyway(trigger)),
        ..0.5 => format!("it would cost about the same{differences}"),
        ..200.0 => format!("it would cost {percent:.0}% more{differences}"),
        ..1e5 => format!("it would cost {:.0} times as much{differences}", 1.0 + percent / 100.0),
        _ => format!("it would cost far more{differences}"),
    }
}

fn why_anyway(trigger: pb::Trigger) -> &'static str {
    match trigger {
        pb::Trigger::Manual => "a user chose otherwise",
        pb::Trigger::Late | pb::Trigger::OnTime => "the planner's best was weighed in its place",
        _ => "such moves are not planned; the control loop improves on them later",
    }
}
