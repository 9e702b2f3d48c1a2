//! Puts the faults that a pipeline's operators report into a user's words.

use std::collections::BTreeMap;

use weir_model::{
    faults,
    pipeline::{priority::NAMES, streams::is_sink, template::far_name},
};
use weir_proto::v1::{self as pb, FaultKind};

use super::metrics_of;
use crate::state::{Deployment, State};

#[derive(Default)]
pub struct Symptoms {
    /// These are the rejections of the operator that is worst affected.
    pub rejections: Option<pb::Rejections>,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

/// Returns each operator's name and levels, as the node that owns it has reported them.
pub fn levels<'a>(
    deployment: &'a Deployment,
    snapshot: &'a pb::Snapshot,
) -> impl Iterator<Item = (&'a String, &'a pb::OperatorLevels)> {
    let is_owners = |own: &&pb::OperatorMetrics| {
        deployment.operators.get(&own.name).is_some_and(|owner| owner.node == own.node)
    };
    let operators = metrics_of(deployment, snapshot).into_iter().flat_map(|metrics| &metrics.operators);
    operators.filter(is_owners).filter_map(|own| Some((&own.name, own.levels.as_ref()?)))
}

pub fn show_time(time: Option<prost_types::Timestamp>) -> String {
    prost_types::Timestamp { nanos: 0, ..time.unwrap_or_default() }.to_string()
}

pub fn of(state: &State, deployment: &Deployment, snapshot: &pb::Snapshot) -> Symptoms {
    let (mut symptoms, reception) = (Symptoms::default(), reception(state, deployment, snapshot));
    let own = levels(deployment, snapshot).filter_map(|(name, levels)| Some((name, levels.totals.as_ref()?)));
    let mut rejecting: Vec<_> =
        own.chain(&reception).filter_map(|(name, totals)| faults::open_rejections(name, totals)).collect();
    rejecting.sort_by(|a, b| b.severe.cmp(&a.severe).then(b.share.total_cmp(&a.share)));
    for pb::Rejections { operator, count, reason, last_time, severe, .. } in &rejecting {
        let (list, what) = match severe {
            true => (&mut symptoms.problems, "rejects most of its records"),
            false => (&mut symptoms.warnings, "has rejected records"),
        };
        list.push(format!(
            "`{operator}` {what} ({count}, the last at {}); the commonest reason: {reason}",
            show_time(*last_time)
        ));
    }
    symptoms.rejections = rejecting.into_iter().next();
    for (name, levels) in levels(deployment, snapshot) {
        symptoms.warnings.extend(warnings(name, levels, is_sink(&deployment.pipeline, name)));
    }
    symptoms
}

fn warnings(name: &str, levels: &pb::OperatorLevels, is_sink: bool) -> Vec<String> {
    let of_fault = |totals: &pb::OperatorTotals, fault: &pb::Fault| {
        let when = format!("({}, the last at {})", fault.count, show_time(fault.last_time));
        let reason = fault.reasons.first().map_or("", |commonest| &commonest.text);
        Some(match fault.kind() {
            FaultKind::Lost if fault.count == 0 => {
                format!("`{name}` may have lost events, last at {}: {reason}", show_time(fault.last_time))
            }
            FaultKind::Lost => format!("`{name}` may have lost events {when}: {reason}"),
            FaultKind::Unclassified => format!(
                "the priority rule of `{name}` has failed on records {when}; the commonest reason: {reason}"
            ),
            FaultKind::Shed => {
                let priorities = totals
                    .shed
                    .iter()
                    .zip(NAMES)
                    .filter(|(count, _)| **count > 0)
                    .map(|(_, priority)| priority);
                format!(
                    "`{name}` has shed events of {} priority {when}",
                    priorities.collect::<Vec<_>>().join(" and ")
                )
            }
            FaultKind::Rejected | FaultKind::Unspecified => return None,
        })
    };
    let faults = levels.totals.iter().flat_map(|totals| {
        totals.faults.iter().filter(|fault| !fault.mended).filter_map(|fault| of_fault(totals, fault))
    });
    let what = if is_sink { "column" } else { "field" };
    let absent = levels.absent_fields.iter().map(|field| {
        format!("`{name}` names the {what} `{field}`, which no record has had; check its spelling")
    });
    let awaited = Some(&levels.awaited_input).filter(|input| !input.is_empty());
    let awaited = awaited.map(|input| {
        format!("`{name}` waits for `{input}`, which is cut off or behind, before it gives up on any event")
    });
    faults.chain(absent).chain(awaited).collect()
}

/// Returns the fleet-wide operators' totals for one instance's events. The keys come from [`far_name`].
pub fn reception(
    state: &State,
    deployment: &Deployment,
    snapshot: &pb::Snapshot,
) -> BTreeMap<String, pb::OperatorTotals> {
    let instance = &deployment.name;
    let shared = state
        .deployments
        .get(&instance.applied_as())
        .filter(|shared| deployment.partners.contains_key(&shared.uid));
    let part = |operator: &pb::OperatorMetrics| {
        let all = operator.levels.as_ref()?.totals.as_ref()?;
        let pb::SenderTotals { events_in, rejected, rejections } =
            all.from_instances.get(instance.as_str())?.clone();
        let own = pb::OperatorTotals {
            events_in,
            rejected,
            faults: rejections.into_iter().collect(),
            ..Default::default()
        };
        Some((far_name(&instance.applied_as(), &operator.name), own))
    };
    shared
        .and_then(|shared| metrics_of(shared, snapshot))
        .into_iter()
        .flat_map(|metrics| &metrics.operators)
        .filter_map(part)
        .collect()
}
