//! Records what the tuner expects of a change of limits, and why other limits were rejected.

use weir_proto::v1 as pb;

use crate::state::{Deployment, to_message};

pub fn rejected(description: &str, reason: &str) -> pb::RejectedAlternative {
    pb::RejectedAlternative {
        description: description.to_owned(),
        reason: reason.to_owned(),
        ..Default::default()
    }
}

pub fn show_chance(chance: f64) -> String {
    match 100.0 * chance {
        ..0.1 => "under 0.1%".to_owned(),
        percent @ ..9.95 => format!("{percent:.1}%"),
        percent => format!("{percent:.0}%"),
    }
}

/// Adds the tuner's forecasts to a decision. `model` is the tuner's answer about the decision's limits.
pub fn annotate_limits(decision: &mut pb::Decision, deployment: &Deployment, model: Option<&pb::TunerModel>) {
    let in_force = to_message(&deployment.limits, |limit| limit.0);
    let mut limits = in_force.clone();
    limits.extend(decision.limits.iter().map(|change| (change.node.clone(), change.to_millicores)));
    let total = |limits: &std::collections::BTreeMap<String, u32>| {
        limits.values().copied().map(f64::from).sum::<f64>()
    };
    let predicted = decision
        .predicted
        .insert(pb::Figures { limit_millicores: Some(total(&limits)), ..Default::default() });
    let Some((model, (chosen, others))) =
        model.and_then(|model| Some((model, model.forecasts.split_first()?)))
    else {
        let reason = "the tuner asked for the change, and gave no forecast to weigh it by";
        return decision.alternatives.push(rejected("keep the limits", reason));
    };
    // The tuner was told of one objective, to which the worst was scaled.
    let scale = decision.observed.unwrap_or_default().objective_seconds() / model.slo_p95_ms;
    (predicted.p95_seconds, predicted.chance_late) =
        (chosen.p95_ms.map(|p95| p95 * scale), Some(chosen.chance_late));
    predicted.used_millicores = chosen.used_millicores;
    let alternative = |other: &pb::LimitForecast| {
        let limits: Vec<_> =
            other.limits_millicores.iter().map(|(node, limit)| format!("{limit}m on {node}")).collect();
        let verb = if other.limits_millicores == in_force { "keep" } else { "set" };
        let [theirs, ours] = [other, chosen].map(|forecast| show_chance(forecast.chance_late));
        let reason = match total(&other.limits_millicores) - total(&chosen.limits_millicores) {
            extra if other.score < chosen.score && extra < 0.0 => {
                "it scores better for now, but a limit leaves room for a backlog, and falls only to what several intervals in a row have asked for".to_owned()
            }
            _ if other.score < chosen.score => "it scores better, but by too little, or its node has no room".to_owned(),
            _ if chosen.chance_late >= 1.0 => "it would be late either way".to_owned(),
            ..0.0 => format!("the chance of a late interval would be {theirs}, against {ours}"),
            extra if theirs == ours => format!("{extra}m more would buy nothing: the chance of a late interval is {ours} either way"),
            extra => format!("{extra}m more would only take the chance of a late interval from {ours} to {theirs}"),
        };
        pb::RejectedAlternative {
            chance_late: Some(other.chance_late),
            ..rejected(&format!("{verb} {}", limits.join(", ")), &reason)
        }
    };
    decision.alternatives.extend(others.iter().map(alternative));
}
