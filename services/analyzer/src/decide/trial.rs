//! Whether an instance is the worse for an update. Lateness does not count: CPU and moves are the remedies for that.

use std::collections::{BTreeMap, HashMap};

use weir_model::template::far_name;
use weir_proto::v1 as pb;

use crate::state::{Record, applied_as, hosts};

/// An operator fails if it rejects this much more of its input than before.
const MORE_REJECTED: f64 = 0.25;
/// Fewer could be chance.
const LEAST_REJECTED: u64 = 3;

/// By node.
type Statuses = HashMap<String, pb::AgentStatus>;

fn workers<'a>(
    deployment: &'a pb::Deployment,
    statuses: &'a Statuses,
) -> BTreeMap<&'a str, &'a pb::WorkerStatus> {
    hosts(deployment)
        .into_iter()
        .filter_map(|node| Some((node, statuses.get(node)?.workers.get(&deployment.uid)?)))
        .collect()
}

/// Each with its name and its node.
fn operators<'a>(
    deployment: &'a pb::Deployment,
    statuses: &'a Statuses,
) -> impl Iterator<Item = (&'a String, &'a String, &'a pb::OperatorStatus)> {
    deployment.operators.iter().filter_map(|(name, pb::Ownership { node, .. })| {
        Some((name, node, statuses.get(node)?.workers.get(&deployment.uid)?.operators.get(name)?))
    })
}

/// By node.
pub fn restarts(deployment: &pb::Deployment, statuses: &Statuses) -> BTreeMap<String, u32> {
    workers(deployment, statuses)
        .into_iter()
        .map(|(node, worker)| (node.to_owned(), worker.restarts))
        .collect()
}

/// What ends a trial at once. `restarts` are from when the new revision first ran.
pub fn breakdown(
    deployment: &pb::Deployment,
    statuses: &Statuses,
    restarts: &BTreeMap<String, u32>,
) -> Option<String> {
    let failed =
        operators(deployment, statuses).find(|(_, _, status)| status.state() == pb::OperatorState::Failed);
    let has_died = |(node, worker): &(&str, &pb::WorkerStatus)| {
        restarts.get(*node).is_some_and(|before| worker.restarts > *before)
    };
    let death = |(node, pb::WorkerStatus { error, .. }): (&str, &pb::WorkerStatus)| {
        format!("the worker on {node} died{}{error}", if error.is_empty() { "" } else { ": " })
    };
    let failure = failed.map(|(name, node, status)| format!("`{name}` failed on {node}: {}", status.error));
    failure.or_else(|| workers(deployment, statuses).into_iter().find(has_died).map(death))
}

pub fn record(
    deployment: &pb::Deployment,
    statuses: &Statuses,
    metrics: Option<&pb::PipelineMetrics>,
) -> Record {
    let troubled = operators(deployment, statuses).filter(|(_, _, status)| !status.error.is_empty());
    let totals = |operator: &pb::OperatorMetrics| {
        Some((operator.name.clone(), operator.levels.as_ref()?.totals.clone()?))
    };
    Record {
        errors: troubled
            .map(|(name, node, status)| (name.clone(), format!("on {node}: {}", status.error)))
            .collect(),
        totals: metrics.iter().flat_map(|metrics| &metrics.operators).filter_map(totals).collect(),
    }
}

/// What the fleet-wide operators have made of one instance's events, by their far names.
pub fn reception(instance: &str, shared: &pb::PipelineMetrics) -> BTreeMap<String, pb::OperatorTotals> {
    let part = |operator: &pb::OperatorMetrics| {
        let all = operator.levels.as_ref()?.totals.as_ref()?;
        let pb::SenderTotals { events_in, rejected } = *all.from_instances.get(instance)?;
        let last_rejection = all.last_rejection.clone();
        let own = pb::OperatorTotals { events_in, rejected, last_rejection, ..Default::default() };
        Some((far_name(applied_as(instance), &operator.name), own))
    };
    shared.operators.iter().filter_map(part).collect()
}

/// What fails a trial at its end. `before` is from before the update.
pub fn decline(before: &Record, after: &Record) -> Option<String> {
    let stuck = after.errors.iter().find(|(name, _)| !before.errors.contains_key(*name));
    let rejects = |(name, now): (&String, &pb::OperatorTotals)| {
        let old = before.totals.get(name).cloned().unwrap_or_default();
        // Counts start again with an operator that is replaced.
        let since = now.events_in.checked_sub(old.events_in).zip(now.rejected.checked_sub(old.rejected));
        let (taken, rejected) = since.unwrap_or((now.events_in, now.rejected));
        let [old, new] = [(old.events_in, old.rejected), (taken, rejected)]
            .map(|(all, bad)| bad as f64 / all.max(bad).max(1) as f64);
        (rejected >= LEAST_REJECTED && new > old + MORE_REJECTED).then(|| {
            format!(
                "`{name}` rejects {:.0}% of its records, against {:.0}% before; the last: {}",
                100.0 * new,
                100.0 * old,
                now.last_rejection
            )
        })
    };
    stuck
        .map(|(name, error)| format!("`{name}` is stuck {error}"))
        .or_else(|| after.totals.iter().find_map(rejects))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_new_since_the_update_fails_a_trial() {
        let counted = |(events_in, rejected)| Record {
            totals: [("parse".into(), pb::OperatorTotals { events_in, rejected, ..Default::default() })]
                .into(),
            ..Record::default()
        };
        let fails = |before, after| decline(&counted(before), &counted(after)).is_some();
        assert!(fails((100_000, 0), (100_050, 40)) && fails((100_000, 0), (50, 40)));
        assert!(!fails((1000, 500), (2000, 1100)) && !fails((1000, 0), (1002, 2)) && !fails((0, 0), (0, 0)));

        let waiting =
            Record { errors: [("in".into(), "on gw: no broker".into())].into(), ..Record::default() };
        assert_eq!(decline(&Record::default(), &waiting).unwrap(), "`in` is stuck on gw: no broker");
        assert_eq!(decline(&waiting, &waiting), None);

        let operators = [("in".into(), pb::Ownership { node: "gw".into(), ..Default::default() })].into();
        let deployment = pb::Deployment { operators, ..Default::default() };
        let restarted = |restarts| {
            let workers = [(String::new(), pb::WorkerStatus { restarts, ..Default::default() })].into();
            [("gw".to_owned(), pb::AgentStatus { workers, ..Default::default() })].into()
        };
        let verdicts = [4, 5]
            .map(|count| breakdown(&deployment, &restarted(count), &restarts(&deployment, &restarted(4))));
        assert_eq!(verdicts, [None, Some("the worker on gw died".into())]);
    }
}
