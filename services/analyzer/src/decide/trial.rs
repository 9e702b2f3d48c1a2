//! Whether an instance is the worse for an update. Lateness does not count: CPU and moves are the remedies for that.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use weir_proto::v1 as pb;

use crate::state::hosts;

/// An operator fails if it rejects this much more of its input than before.
const MORE_REJECTED: f64 = 0.25;
/// Fewer could be chance.
const LEAST_REJECTED: u64 = 3;

/// One moment of an instance.
#[derive(Clone, Default)]
pub struct Vitals {
    /// By node.
    restarts: BTreeMap<String, (u32, String)>,
    /// The rest are by operator.
    failed: BTreeSet<String>,
    errors: BTreeMap<String, String>,
    totals: BTreeMap<String, pb::OperatorTotals>,
}

impl Vitals {
    pub fn of(
        deployment: &pb::Deployment,
        statuses: &HashMap<String, pb::AgentStatus>,
        metrics: Option<&pb::PipelineMetrics>,
    ) -> Vitals {
        let worker = |node: &str| statuses.get(node)?.workers.get(&deployment.uid);
        let mut vitals = Vitals::default();
        for (node, worker) in hosts(deployment).into_iter().filter_map(|node| Some((node, worker(node)?))) {
            vitals.restarts.insert(node.to_owned(), (worker.restarts, worker.error.clone()));
        }
        for (name, pb::Ownership { node, .. }) in &deployment.operators {
            let Some(status) = worker(node).and_then(|worker| worker.operators.get(name)) else { continue };
            vitals.errors.extend(
                (!status.error.is_empty()).then(|| (name.clone(), format!("on {node}: {}", status.error))),
            );
            vitals.failed.extend((status.state() == pb::OperatorState::Failed).then(|| name.clone()));
        }
        let totals = |operator: &pb::OperatorMetrics| {
            Some((operator.name.clone(), operator.levels.as_ref()?.totals.clone()?))
        };
        Vitals {
            totals: metrics.iter().flat_map(|metrics| &metrics.operators).filter_map(totals).collect(),
            ..vitals
        }
    }

    /// What ends a trial at once. `start` is when the new revision first ran.
    pub fn breakdown(&self, start: &Vitals) -> Option<String> {
        let failure = self
            .failed
            .first()
            .map(|name| format!("`{name}` failed {}", self.errors.get(name).map_or("", String::as_str)));
        let has_died = |(node, (restarts, _)): &(&String, &(u32, String))| {
            start.restarts.get(*node).is_some_and(|(before, _)| restarts > before)
        };
        let death = |(node, (_, error)): (&String, &(u32, String))| {
            format!("the worker on {node} died{}{error}", if error.is_empty() { "" } else { ": " })
        };
        failure.or_else(|| self.restarts.iter().find(has_died).map(death))
    }

    /// What fails it at its end. `before` is from before the update.
    pub fn decline(&self, before: &Vitals) -> Option<String> {
        let stuck = self.errors.iter().find(|(name, _)| !before.errors.contains_key(*name));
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
            .or_else(|| self.totals.iter().find_map(rejects))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_new_since_the_update_fails_a_trial() {
        let counted = |events_in, rejected| Vitals {
            totals: [("parse".into(), pb::OperatorTotals { events_in, rejected, ..Default::default() })]
                .into(),
            ..Vitals::default()
        };
        let fails = |before: (u64, u64), after: (u64, u64)| {
            counted(after.0, after.1).decline(&counted(before.0, before.1)).is_some()
        };
        assert!(fails((100_000, 0), (100_050, 40)) && fails((100_000, 0), (50, 40)));
        assert!(!fails((1000, 500), (2000, 1100)) && !fails((1000, 0), (1002, 2)) && !fails((0, 0), (0, 0)));

        let waiting =
            Vitals { errors: [("in".into(), "on gw: no broker".into())].into(), ..Vitals::default() };
        assert_eq!(waiting.decline(&Vitals::default()).unwrap(), "`in` is stuck on gw: no broker");
        assert_eq!(waiting.decline(&waiting), None);

        let restarted =
            |count| Vitals { restarts: [("gw".into(), (count, String::new()))].into(), ..Vitals::default() };
        assert_eq!(
            [4, 5].map(|count| restarted(count).breakdown(&restarted(4))),
            [None, Some("the worker on gw died".into())]
        );
    }
}
