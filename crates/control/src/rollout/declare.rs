//! Changes the desired state for an apply, a rollback or a delete. Rollouts bring the rest about.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use weir_model::{
    Problems,
    ids::PipelineName,
    pipeline::template::{self, site_of},
    refusal::Refusal,
    scenario::fleet,
};
use weir_proto::v1::{self as pb, ApplyResult, RevisionState};

use super::{
    instances::{ExpandedRevision, Sites},
    revise::MOST_DEPLOYMENTS,
    update,
};
use crate::{
    membership::roster,
    placement::{check_names, misplaced},
    state::{State, differences, written},
};

/// Prepares a state that has just been loaded. `file` is what `--fleet` says.
pub fn start(state: &mut State, file: Option<pb::Fleet>) -> Result<(), Problems> {
    if let Some(file) = file {
        state.fleet = Arc::new(state.fleet.with_file(file)?);
    }
    roster::refresh_all(state);

    Ok(())
}

/// Puts `parent` before every path.
pub fn within(parent: &str, mut problems: Problems) -> Problems {
    for problem in &mut problems.0 {
        problem.path =
            if problem.path.is_empty() { parent.to_owned() } else { format!("{parent}.{}", problem.path) };
    }
    problems
}

/// Applies a request. The caller has already checked each of its pipelines alone.
pub fn apply(
    state: &mut State,
    request: &pb::ApplyRequest,
    now: SystemTime,
) -> Result<pb::ApplyResponse, Refusal> {
    apply_within(state, request, now, |_, _| true)
}

/// Does what [`apply`] does, but prunes only the pipelines that `may_prune` picks.
pub fn apply_within(
    state: &mut State,
    request: &pb::ApplyRequest,
    now: SystemTime,
    may_prune: impl Fn(&State, &PipelineName) -> bool,
) -> Result<pb::ApplyResponse, Refusal> {
    let (old_fleet, old_sites) = (state.fleet.clone(), roster::sites(state));
    if let Some(applied) = &request.fleet {
        apply_fleet(state, applied, request.prune).map_err(|problems| within("fleet", problems))?;
    }
    let sites = [old_sites, roster::sites(state)];
    let named: BTreeMap<&str, usize> =
        request.pipelines.iter().enumerate().map(|(index, own)| (own.name.as_str(), index)).collect();
    let known = state.names().into_iter().map(PipelineName::applied_as);
    let names: BTreeSet<PipelineName> = known.chain(named.keys().map(|&name| name.into())).collect();
    let (mut pipelines, mut problems) = (Vec::new(), Problems::default());
    for name in names {
        let index = named.get(name.as_str());
        let change = match (index, state.definitions.get(&name).cloned()) {
            (Some(&index), _) => {
                revise(state, new_revision(&request.pipelines[index], now), &sites, request.retry)
                    .map_err(|found| problems.0.extend(within(&format!("pipelines[{index}]"), found).0))
                    .ok()
            }
            (None, _) if request.prune && may_prune(state, &name) => Some(delete(state, &name)),
            (None, Some(definition)) if old_fleet != state.fleet => {
                let unfit = |found: Problems| {
                    Refusal::NotReady(format!(
                        "`{name}` cannot run on this fleet, so nothing was changed: {found}"
                    ))
                };
                Some(restamp(state, definition.pipeline(), &sites, false).map_err(unfit)?).filter(has_work)
            }
            (None, _) => None,
        };
        if let Some(change) = change.as_ref().filter(|_| !request.prune) {
            check_some_remain(state, change)?;
        }
        pipelines.extend(change);
    }
    problems.or(())?;
    if state.definitions.len() > MOST_DEPLOYMENTS {
        return Err(Refusal::LimitReached(format!("an analyzer takes at most {MOST_DEPLOYMENTS} pipelines")));
    }
    Ok(pb::ApplyResponse {
        fleet_differences: differences("Fleet", &old_fleet.message, &state.fleet.message),
        pipelines,
    })
}

fn has_work(change: &pb::PipelineChange) -> bool {
    [&change.to_create, &change.to_update, &change.to_remove].iter().any(|names| !names.is_empty())
}

fn apply_fleet(state: &mut State, applied: &pb::Fleet, replaces: bool) -> Result<(), Problems> {
    let mut problems = Problems::default();
    fleet::check_names(applied, &mut problems);
    problems.or(())?;
    let (declared, mut problems) = (state.fleet.with(applied, replaces)?, Problems::default());
    if declared != *state.fleet {
        state.fleet = Arc::new(declared);
        roster::refresh_all(state);
    }
    let in_use: BTreeSet<&String> = state.nodes.values().map(|node| &node.agent.site).collect();
    for (index, _) in
        applied.sites.iter().enumerate().filter(|(_, site)| state.nodes.contains_key(&site.name))
    {
        problems.add(format!("sites[{index}].name"), "a node has this name", "choose another");
    }
    for (index, _) in applied.nodes.iter().enumerate().filter(|(_, node)| in_use.contains(&node.name)) {
        problems.add(format!("nodes[{index}].name"), "a site has this name", "choose another");
    }
    problems.or(())
}

pub fn new_revision(pipeline: &pb::Pipeline, now: SystemTime) -> pb::Revision {
    pb::Revision {
        time: Some(now.into()),
        pipeline: Some(pipeline.clone()),
        state: RevisionState::OnTrial.into(),
        ..Default::default()
    }
}

/// Adds the revision if it is new. `sites` holds the sites before the change and after it.
fn revise(
    state: &mut State,
    revision: pb::Revision,
    sites: &[Sites; 2],
    retry: bool,
) -> Result<pb::PipelineChange, Problems> {
    let pipeline = written(&revision).clone();
    let old = state.definitions.get(&pipeline.name).cloned();
    let is_new = old.as_ref().is_none_or(|old| *old.pipeline() != pipeline);
    if is_new {
        check_names(state, &pipeline)?;
        check_entries(state, &pipeline)?;
        Arc::make_mut(state.definitions.entry(pipeline.name.clone().into()).or_default()).add(revision);
    } else if retry {
        resume(state, PipelineName::of(&pipeline.name));
    }
    let withheld =
        state.parts(PipelineName::of(&pipeline.name)).filter(|part| !part.withheld_from.is_empty());
    for name in withheld.map(|part| part.name.clone()).collect::<Vec<_>>() {
        state.deployment_mut(&name).into_iter().for_each(|part| part.withheld_from.clear());
    }
    let change = restamp(state, &pipeline, sites, is_new)?;
    Ok(match old {
        None => pb::PipelineChange { result: ApplyResult::Created.into(), ..change },
        Some(old) if is_new => pb::PipelineChange {
            result: ApplyResult::Updated.into(),
            differences: differences("Pipeline", old.pipeline(), &pipeline),
            ..change
        },
        Some(_) => change,
    })
}

/// Refuses a revision that both adds and drops an entry, which is a fleet-wide operator that instances feed.
/// Those operators change at once and the instances by turns, so in between both entries must run.
fn check_entries(state: &State, pipeline: &pb::Pipeline) -> Result<(), Problems> {
    let old = state.deployments.get(&pipeline.name).filter(|old| !old.partners.is_empty());
    let new = pipeline.for_each.as_ref().and_then(|_| template::fleet_wide(pipeline));
    let Some((old, new)) = old.map(|old| &*old.pipeline).zip(new.as_ref()) else { return Ok(()) };
    let mut problems = Problems::default();
    if let Some((dropped, added)) = template::entry_missing(old, new).zip(template::entry_missing(new, old)) {
        problems.add(
            "operators",
            format!("the fleet-wide `{added}` would replace `{dropped}`, which instances still feed"),
            format!("first roll out a revision that has both, and then one without `{dropped}`"),
        );
    }
    problems.or(())
}

/// Resumes a rollout. Instances that fell silent on trial would halt it again, so they are taken on trust.
fn resume(state: &mut State, name: &PipelineName) {
    let silent = state.parts(name).filter(|part| state.absent_host(part).is_some());
    let silent: BTreeSet<String> = silent.map(|part| part.name.to_string()).collect();
    if let Some(definition) = state.definition_mut(name) {
        let failures = std::mem::take(&mut definition.failures);
        for name in silent
            .iter()
            .filter(|name| !failures.contains_key(*name) && !definition.watches.contains_key(*name))
        {
            definition.trials.remove(name);
        }
        definition.resume();
    }
}

/// Lists what remains to be done for the newest revision. A site whose instance cannot be made is an error
/// only if the revision is new or the change of sites affects it.
fn restamp(
    state: &mut State,
    pipeline: &pb::Pipeline,
    [before, after]: &[Sites; 2],
    is_new: bool,
) -> Result<pb::PipelineChange, Problems> {
    let (name, parts) =
        (PipelineName::of(&pipeline.name), ExpandedRevision::of(pipeline, after, state.catalog));
    let earlier = (!is_new && before != after).then(|| ExpandedRevision::of(pipeline, before, state.catalog));
    let is_restamped = |part: &str| {
        is_new || earlier.as_ref().is_some_and(|earlier| earlier.by_name.get(part) != parts.by_name.get(part))
    };
    if let Some(problems) =
        parts.by_name.iter().find_map(|(part, made)| made.as_ref().err().filter(|_| is_restamped(part)))
    {
        return Err(problems.clone());
    }
    // A change of labels may cure a failed instance, so the rollout is resumed.
    if !is_new
        && state.definitions.get(name).is_some_and(|own| own.failures.keys().any(|part| is_restamped(part)))
    {
        resume(state, name);
    }
    let mut change = pb::PipelineChange {
        name: name.to_string(),
        result: ApplyResult::Unchanged.into(),
        revision: state.definitions.get(name).map_or(0, |definition| definition.number()),
        to_remove: part_names(state, name)
            .into_iter()
            .filter(|part| !parts.by_name.contains_key(part))
            .collect(),
        ..Default::default()
    };
    let mut dropped = BTreeSet::new();
    // Without its fleet-wide operators, the revision has no part that could carry on their state.
    if let Some(shared) = state.deployments.get(name).filter(|_| is_new && !parts.by_name.contains_key(name))
    {
        dropped.extend(update::dropped(shared.applied(), &pb::Pipeline::default(), state.catalog));
    }
    for (part, wanted) in parts.by_name.iter().filter_map(|(part, made)| Some((part, made.as_ref().ok()?))) {
        match state.deployments.get(part) {
            None => change.to_create.push(part.to_string()),
            Some(own) if own.applied() != &**wanted || misplaced(state, own).is_some() => {
                // State that an earlier apply drops was allowed then, so only this apply's changes count.
                if is_restamped(part) {
                    dropped.extend(update::dropped(own.applied(), wanted, state.catalog));
                }
                change.to_update.push(part.to_string())
            }
            Some(_) => {}
        }
    }
    Ok(pb::PipelineChange { reset_operators: dropped.into_iter().collect(), ..change })
}

fn part_names(state: &State, name: &PipelineName) -> Vec<String> {
    state.parts(name).map(|part| part.name.to_string()).collect()
}

/// Refuses to remove every instance, since a slip in a selector or a label would delete every site's state.
fn check_some_remain(state: &State, change: &pb::PipelineChange) -> Result<(), Refusal> {
    let instances = || {
        state
            .parts(PipelineName::of(&change.name))
            .map(|part| &*part.pipeline)
            .filter(|part| site_of(part).is_some())
    };
    let goes = |part: &pb::Pipeline| change.to_remove.binary_search(&part.name).is_ok();
    if instances().next().is_none() || !instances().all(goes) {
        return Ok(());
    }
    Err(Refusal::NotReady(format!(
        "this would remove every instance of `{}`, so nothing was changed; check its `for_each` and the sites' labels, or pass --prune",
        change.name
    )))
}

/// Deletes a pipeline with all its instances. Given an instance's name, it deletes only that instance.
pub fn delete(state: &mut State, name: &PipelineName) -> pb::PipelineChange {
    let to_remove = part_names(state, name);
    let revision = state.definitions.remove(name).map_or(0, |definition| definition.number());
    to_remove.iter().for_each(|part| remove_part(state, PipelineName::of(part)));
    pb::PipelineChange {
        name: name.to_string(),
        result: ApplyResult::Deleted.into(),
        revision,
        to_remove,
        ..Default::default()
    }
}

pub fn remove_part(state: &mut State, name: &PipelineName) {
    state.deployments.remove(name);
    if let Some(definition) = state.definition_mut(&name.applied_as()) {
        definition.failures.remove(name.as_str());
        definition.trials.remove(name.as_str());
        definition.watches.remove(name.as_str());
    }
}

/// Adds an earlier revision again as the newest. The caller has checked that the pipeline exists.
pub fn roll_back(
    state: &mut State,
    request: &pb::RollbackRequest,
    now: SystemTime,
) -> Result<pb::RollbackResponse, Refusal> {
    let (name, number) = (&request.name, request.to_revision);
    let definition = state.definitions.get(name).cloned().unwrap_or_default();
    let is_it = |revision: &&pb::Revision| match number {
        0 => revision.state() == RevisionState::Good && written(revision) != definition.pipeline(),
        _ => revision.number == number,
    };
    let earlier = definition.revisions.iter().rfind(is_it).ok_or_else(|| {
        let see = format!("`weir revisions {name}` lists those that are kept");
        match number {
            0 => Refusal::NotReady(format!("`{name}` has no earlier good revision; {see}")),
            _ => Refusal::NotFound {
                kind: "revision",
                name: number.to_string(),
                message: format!("`{name}` has no revision {number}; {see}"),
            },
        }
    })?;
    // Only a revision that has run well is spared a trial.
    let has_run = matches!(earlier.state(), RevisionState::Good | RevisionState::RolledBack);
    let mut revision = pb::Revision { restores: earlier.number, ..new_revision(written(earlier), now) };
    if has_run {
        revision.set_state(RevisionState::Good);
    }
    let revisions = state
        .definition_mut(PipelineName::of(name))
        .into_iter()
        .flat_map(|definition| &mut definition.revisions);
    let is_given_up = |later: &&mut pb::Revision| {
        later.number > earlier.number
            && later.state() == RevisionState::Good
            && written(later) != written(earlier)
    };
    revisions.filter(is_given_up).for_each(|later| later.set_state(RevisionState::RolledBack));
    let sites = roster::sites(state);
    let change = revise(state, revision, &[sites.clone(), sites], false).map_err(|found| {
        Refusal::NotReady(format!("revision {} does not fit today's fleet: {found}", earlier.number))
    })?;
    Ok(pb::RollbackResponse { change: Some(change), restores: earlier.number })
}
