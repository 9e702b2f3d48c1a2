//! Judges whether an update has made an instance worse.
//! Lateness does not count, since CPU and moves cure that.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use weir_model::pipeline::replicas::{operator_of, undivided};
use weir_model::{
    catalog::{Catalog, REJECTED},
    faults,
    ids::{NodeName, OperatorName, PipelineName},
    pipeline::{
        fingerprint,
        template::{crossings, split_far_name},
    },
};
use weir_proto::v1 as pb;

use crate::{
    health::symptoms,
    state::{Definition, Deployment, Fallback, Ownership, State, TrialStats},
};

/// An operator fails if it rejects this much more of its input than before.
const MORE_REJECTED: f64 = 0.25;
/// Fewer rejections than this could be chance.
const LEAST_REJECTED: u64 = 3;
/// A sensor may send only what has changed, but a field that so many records lack is likely misspelt.
const LEAST_WITHOUT_FIELD: u64 = 50;

/// A node that is not connected is absent.
pub type Statuses = HashMap<NodeName, pb::AgentStatus>;

fn workers<'a>(
    deployment: &'a Deployment,
    statuses: &'a Statuses,
) -> BTreeMap<&'a NodeName, &'a pb::WorkerStatus> {
    deployment
        .hosts()
        .into_iter()
        .filter_map(|node| Some((node, statuses.get(node)?.workers.get(&deployment.uid)?)))
        .collect()
}

/// Returns each operator's name, node and status.
fn operators<'a>(
    deployment: &'a Deployment,
    statuses: &'a Statuses,
) -> impl Iterator<Item = (&'a OperatorName, &'a NodeName, &'a pb::OperatorStatus)> {
    deployment.operators.iter().filter_map(|(name, Ownership { node, .. })| {
        Some((name, node, statuses.get(node)?.workers.get(&deployment.uid)?.operators.get(name.as_str())?))
    })
}

/// Returns how often the deployment's worker on each node has restarted.
pub fn restarts(deployment: &Deployment, statuses: &Statuses) -> BTreeMap<NodeName, u32> {
    workers(deployment, statuses)
        .into_iter()
        .map(|(node, worker)| (node.to_owned(), worker.restarts))
        .collect()
}

/// Finds a failure that ends a trial at once. `restarts` has the counts from when the new revision first ran.
pub fn breakdown(
    deployment: &Deployment,
    statuses: &Statuses,
    restarts: &BTreeMap<NodeName, u32>,
) -> Option<String> {
    let failed =
        operators(deployment, statuses).find(|(_, _, status)| status.state() == pb::OperatorState::Failed);
    let has_died = |(node, worker): &(&NodeName, &pb::WorkerStatus)| {
        restarts.get(*node).is_some_and(|before| worker.restarts > *before)
    };
    let death = |(node, pb::WorkerStatus { error, .. }): (&NodeName, &pb::WorkerStatus)| {
        format!("the worker on {node} died{}{error}", if error.is_empty() { "" } else { ": " })
    };
    let failure = failed.map(|(name, node, status)| format!("`{name}` failed on {node}: {}", status.error));
    failure.or_else(|| workers(deployment, statuses).into_iter().find(has_died).map(death))
}

pub fn record(
    state: &State,
    deployment: &Deployment,
    statuses: &Statuses,
    snapshot: &pb::Snapshot,
) -> TrialStats {
    let troubled = operators(deployment, statuses).filter(|(_, _, status)| !status.error.is_empty());
    TrialStats {
        errors: troubled
            .map(|(name, node, status)| {
                (operator_of(name).to_owned(), format!("on {node}: {}", status.error))
            })
            .collect(),
        ..measurements(state, deployment, snapshot)
    }
}

/// Adds up the totals of two replicas. The faults are those of the one that has rejected more.
fn add_up(one: pb::OperatorTotals, other: pb::OperatorTotals) -> pb::OperatorTotals {
    pb::OperatorTotals {
        events_in: one.events_in.saturating_add(other.events_in),
        rejected: one.rejected.saturating_add(other.rejected),
        revised_at_event: one.revised_at_event.saturating_add(other.revised_at_event),
        definition: if one.definition == other.definition { one.definition } else { 0 },
        ..if one.rejected >= other.rejected { one } else { other }
    }
}

/// Measures the deployment's own operators, and the fleet-wide ones that an instance feeds.
fn measurements(state: &State, deployment: &Deployment, snapshot: &pb::Snapshot) -> TrialStats {
    let levels = || symptoms::levels(deployment, snapshot);
    let mut by_operator: BTreeMap<&str, Vec<&pb::OperatorLevels>> = BTreeMap::new();
    levels().for_each(|(name, levels)| by_operator.entry(operator_of(name)).or_default().push(levels));
    let totals = |replicas: &[&pb::OperatorLevels]| {
        replicas.iter().filter_map(|own| own.totals.clone()).reduce(add_up)
    };
    let own = by_operator.iter().filter_map(|(name, replicas)| Some((name.to_string(), totals(replicas)?)));
    let absent = by_operator.iter().flat_map(|(name, replicas)| {
        let fields: BTreeSet<_> = replicas.iter().flat_map(|own| &own.absent_fields).collect();
        fields.into_iter().map(move |field| format!("{name}/{field}"))
    });
    TrialStats {
        totals: own.chain(symptoms::reception(state, deployment, snapshot)).collect(),
        absent_fields: absent.collect(),
        ..TrialStats::default()
    }
}

/// Finds an operator with a new error. That fails a trial at the end of its soak, but not later, when it
/// would have some other cause.
pub fn stuck(before: &TrialStats, after: &TrialStats) -> Option<String> {
    let stuck = after.errors.iter().find(|(name, _)| !before.errors.contains_key(*name));
    stuck.map(|(name, error)| format!("`{name}` is stuck {error}"))
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Good,
    Unmeasured,
    TooFewEvents,
    /// An operator rejects most records, but the update is not the cause.
    Rejecting(String),
    Worse(String),
}

fn taken_since_revision(totals: &pb::OperatorTotals) -> u64 {
    totals.events_in.saturating_sub(totals.revised_at_event)
}

/// Describes each operator that rejects a larger share than before, and says whether that is beyond chance.
fn more_rejections(
    before: &TrialStats,
    after: &TrialStats,
    is_affected: impl Fn(&str) -> bool,
) -> Vec<(String, bool)> {
    let rise = |(name, now): (&String, &pb::OperatorTotals)| {
        let old = before.totals.get(name).cloned().unwrap_or_default();
        // Counts start again with an operator that is replaced.
        let since = now.events_in.checked_sub(old.events_in).zip(now.rejected.checked_sub(old.rejected));
        let (taken, rejected) = since.unwrap_or((now.events_in, now.rejected));
        let [old, new] = [(old.events_in, old.rejected), (taken, rejected)]
            .map(|(all, bad)| 100.0 * bad as f64 / all.max(bad).max(1) as f64);
        (new > old + 100.0 * MORE_REJECTED).then(|| {
let reason = faults::open_rejections(name, now).map_or(now.last_rejection.clone(), |found| found.reason);
let what = format!("`{name}` rejects {new:.0}% of its records, against {old:.0}% before; the commonest reason: {reason}");
(what, rejected >= LEAST_REJECTED)
})
    };
    after.totals.iter().filter(|(name, _)| is_affected(name)).filter_map(rise).collect()
}

/// Describes each newly absent field, and says whether that is beyond chance. Only operators with state
/// count, since a field that is only passed on may well be rare.
fn more_absent_fields(
    catalog: &dyn Catalog,
    pipeline: &pb::Pipeline,
    before: &TrialStats,
    after: &TrialStats,
) -> Vec<(String, bool)> {
    let describe = |absent: &String| {
        let (name, field) = absent.split_once('/')?;
        let written = pipeline.operators.iter().find(|operator| operator.name == name)?;
        let taken = taken_since_revision(after.totals.get(name)?);
        let what = format!("`{name}` names the field `{field}`, which none of its {taken} records has had");
        catalog.settings(written)?.has_state().then_some((what, taken >= LEAST_WITHOUT_FIELD))
    };
    after
        .absent_fields
        .iter()
        .filter(|absent| !before.absent_fields.contains(absent))
        .filter_map(describe)
        .collect()
}

/// Returns the operators that have other settings or inputs than in `old`, or all if there is no `old`.
fn changed<'a>(pipeline: &'a pb::Pipeline, old: Option<&pb::Pipeline>) -> BTreeSet<&'a str> {
    let inputs = |pipeline: &pb::Pipeline, name: &str| -> Vec<_> {
        pipeline
            .streams
            .iter()
            .filter(|stream| stream.to == name)
            .map(|stream| (stream.from.clone(), stream.outputs.clone()))
            .collect()
    };
    let is_changed = |operator: &&pb::Operator| {
        old.is_none_or(|old| {
            !old.operators.contains(operator)
                || inputs(old, &operator.name) != inputs(pipeline, &operator.name)
        })
    };
    pipeline.operators.iter().filter(is_changed).map(|operator| operator.name.as_str()).collect()
}

/// Adds to `names` all the operators downstream of them.
fn with_followers<'a>(pipeline: &'a pb::Pipeline, mut names: BTreeSet<&'a str>) -> BTreeSet<&'a str> {
    while let Some(stream) =
        pipeline.streams.iter().find(|stream| names.contains(&*stream.from) && !names.contains(&*stream.to))
    {
        names.insert(&stream.to);
    }
    names
}

/// An operator that takes only dead letters has no events while all is well.
fn takes_only_dead_letters(pipeline: &pb::Pipeline, name: &str) -> bool {
    let inputs = pipeline.streams.iter().filter(|stream| stream.to == name);
    inputs.map(|stream| stream.outputs == [REJECTED]).min() == Some(true)
}

/// Judges an update by the record `after` it. `back` is from before the update, if there is a way back.
pub fn judge(
    pipeline: &pb::Pipeline,
    back: Option<&Fallback>,
    after: &TrialStats,
    catalog: &dyn Catalog,
) -> Verdict {
    let pipeline = undivided(pipeline);
    let changed = changed(pipeline, back.map(|back| &back.pipeline));
    // A watch can last long, and a fault upstream of every change is not the update's doing.
    let affected = with_followers(pipeline, changed.clone());
    let is_affected =
        |name: &str| affected.is_empty() || affected.contains(name) || split_far_name(name).is_some();
    let doubts = |Fallback { record: before, .. }: &Fallback| {
        [more_absent_fields(catalog, pipeline, before, after), more_rejections(before, after, is_affected)]
            .concat()
    };
    let doubts = back.map(doubts).unwrap_or_default();
    if let Some(sure) = doubts.iter().position(|(_, is_sure)| *is_sure) {
        // An absent field comes first, and is the likely cause of rejections further on.
        let cause = if sure > 0 { format!("{}, and ", doubts[0].0) } else { String::new() };
        return Verdict::Worse(cause + &doubts[sure].0);
    }
    if pipeline.engine.is_some() {
        return Verdict::Good;
    }
    // A report may be from before the update.
    let definition = fingerprint(pipeline);
    let taken = |name: &str| {
        after.totals.get(name).filter(|totals| totals.definition == definition).map(taken_since_revision)
    };
    let Some(most_taken) =
        pipeline.operators.iter().try_fold(0, |most, operator| Some(taken(&operator.name)?.max(most)))
    else {
        return Verdict::Unmeasured;
    };
    let is_tried = most_taken >= LEAST_REJECTED
        && changed.iter().all(|name| taken(name) > Some(0) || takes_only_dead_letters(pipeline, name));
    let rejecting = after.totals.iter().filter_map(|(name, totals)| faults::open_rejections(name, totals));
    match rejecting.max_by(|a, b| a.severe.cmp(&b.severe).then(a.share.total_cmp(&b.share))) {
        Some(pb::Rejections { severe: true, operator, reason, .. }) => Verdict::Rejecting(format!(
            "`{operator}` rejects most of its records; the commonest reason: {reason}"
        )),
        // One bad record among the first few may be the first of many.
        Some(few) if few.share >= MORE_REJECTED && few.count < LEAST_REJECTED => Verdict::TooFewEvents,
        _ if is_tried && doubts.is_empty() => Verdict::Good,
        _ => Verdict::TooFewEvents,
    }
}

/// Judges an instance that is still watched. Returns `None` if there is nothing new to say.
pub fn review(
    state: &State,
    definition: &Definition,
    name: &PipelineName,
    snapshot: &pb::Snapshot,
) -> Option<Verdict> {
    let deployment = state
        .deployments
        .get(name)
        .filter(|own| own.previous.is_none() && own.applied_revision() == definition.number())?;
    let shared = state.deployments.get(&name.applied_as());
    let is_there =
        |stream: &pb::Stream| shared.is_some_and(|shared| shared.operators.contains_key(&stream.to));
    // There is no way back to a revision that feeds a fleet-wide operator which has gone since.
    let back =
        definition.trials.get(name.as_str()).filter(|back| crossings(&back.pipeline).iter().all(is_there));
    let was_rejecting = definition.watches.get(name.as_str()).is_some_and(|known| !known.is_empty());
    match judge(
        &deployment.pipeline,
        back.map(|back| &**back),
        &measurements(state, deployment, snapshot),
        state.catalog,
    ) {
        Verdict::Unmeasured => None,
        Verdict::TooFewEvents if !was_rejecting => None,
        Verdict::Rejecting(_) if was_rejecting => None,
        news => Some(news),
    }
}

/// Notes the verdict on an instance that runs the newest revision.
pub fn conclude(definition: &mut Definition, name: &str, verdict: &Verdict) {
    definition.watches.remove(name);
    match verdict {
        Verdict::Good => drop(definition.trials.remove(name)),
        Verdict::Unmeasured | Verdict::TooFewEvents => {
            drop(definition.watches.insert(name.to_owned(), String::new()))
        }
        Verdict::Rejecting(what) => drop(definition.watches.insert(name.to_owned(), what.clone())),
        Verdict::Worse(why) => drop(definition.failures.insert(name.to_owned(), why.clone())),
    }
    if matches!(verdict, Verdict::Rejecting(_) | Verdict::Worse(_)) && !definition.is_rolling_back() {
        definition.advance(pb::RevisionState::Good, pb::RevisionState::OnTrial);
    }
}

#[cfg(test)]
mod tests {
    use weir_operators::CATALOG;

    use super::*;

    #[test]
    fn only_what_is_new_since_the_update_fails_a_trial() {
        let counted = |(events_in, rejected)| TrialStats {
            totals: [("parse".into(), pb::OperatorTotals { events_in, rejected, ..Default::default() })]
                .into(),
            ..TrialStats::default()
        };
        let fails = |before, after| {
            matches!(
                judge(
                    &Default::default(),
                    Some(&Fallback { record: counted(before), ..Default::default() }),
                    &counted(after),
                    CATALOG
                ),
                Verdict::Worse(_)
            )
        };
        assert!(fails((100_000, 0), (100_050, 40)) && fails((100_000, 0), (50, 40)));
        assert!(!fails((1000, 500), (2000, 1100)) && !fails((1000, 0), (1002, 2)) && !fails((0, 0), (0, 0)));

        let waiting =
            TrialStats { errors: [("in".into(), "on gw: no broker".into())].into(), ..TrialStats::default() };
        assert_eq!(stuck(&TrialStats::default(), &waiting).unwrap(), "`in` is stuck on gw: no broker");
        assert_eq!(stuck(&waiting, &waiting), None);

        let operators = [("in".into(), Ownership { node: "gw".into(), ..Default::default() })].into();
        let deployment = Deployment { operators, ..Default::default() };
        let restarted = |restarts| {
            let workers = [(String::new(), pb::WorkerStatus { restarts, ..Default::default() })].into();
            [("gw".into(), pb::AgentStatus { workers, ..Default::default() })].into()
        };
        let verdicts = [4, 5]
            .map(|count| breakdown(&deployment, &restarted(count), &restarts(&deployment, &restarted(4))));
        assert_eq!(verdicts, [None, Some("the worker on gw died".into())]);
    }
}
