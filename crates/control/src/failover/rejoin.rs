//! Catches a store that was restored from a backup up with what its agents have done since.
//!
//! Epochs and revisions only rise, so the order in which agents return does not matter.

use std::sync::Arc;

use weir_model::{
    ids::{Epoch, NodeName},
    pipeline::{replicas, validate},
};
use weir_proto::v1 as pb;

use crate::{
    placement::permits,
    state::{self, Deployment, Ownership, State},
};

/// Takes in `running`, the assignment that the agent of `node` had. The error says why it cannot join.
pub fn catch_up(state: &mut State, node: &NodeName, running: pb::Assignment) -> Result<(), String> {
    if running.store_id != state.store_id {
        return Ok(());
    }
    if !is_own_past(state, &running) && !running.deployments.is_empty() {
        let fix = "start the analyzer on its newest --data-dir, or on one that `weir restore` has made";
        return Err(format!("this agent has seen a later state of this store; {fix}"));
    }
    let is_first_call = state.nodes.get(node).is_none_or(|node| node.awaited || !node.has_attached());
    let is_news =
        |restored: &state::Restored| is_first_call && running.generation > restored.backup_generation;
    let Some(restored) = state.restored.filter(is_news) else { return Ok(()) };
    for deployment in state.deployments_mut() {
        let has_stopped = running.deployments.iter().all(|theirs| theirs.uid != deployment.uid);
        let is_from_backup =
            |owner: &Ownership| owner.node == *node && owner.epoch <= Epoch(restored.backup_generation);
        if has_stopped && deployment.operators.values().any(is_from_backup) {
            Arc::make_mut(deployment).withheld_from.push(node.to_owned());
        }
    }
    let changed =
        running.deployments.into_iter().filter(|theirs| theirs.generation > restored.backup_generation);
    changed.into_iter().try_for_each(|theirs| adopt(state, theirs.into(), restored))
}

fn is_own_past(state: &State, assignment: &pb::Assignment) -> bool {
    let mut since = state.runs.iter().skip_while(|(id, _)| *id != assignment.run);
    let last_generation = since.next().map(|_| since.next().map_or(state.generation, |(_, found)| *found));
    let predates_restore = |restored: state::Restored| assignment.generation < restored.resumed_generation;
    last_generation.is_some_and(|last| assignment.generation <= last)
        || state.restored.is_some_and(predates_restore)
}

fn adopt(state: &mut State, mut theirs: Deployment, restored: state::Restored) -> Result<(), String> {
    crate::rollout::update::take_back(&mut theirs);
    let (name, now) = (theirs.name.clone(), state.generation);
    if theirs.operators.values().any(|owner| owner.standing().0 >= Epoch(now))
        || validate(&theirs.pipeline, state.catalog).is_err()
    {
        return Err(format!("this agent runs a pipeline `{name:.63}` that this store cannot have given it"));
    }
    let born = |deployment: &Deployment| deployment.operators.values().map(|owner| owner.incarnation).min();
    let is_newer = |ours: &Arc<Deployment>| match ours.uid == theirs.uid {
        true => theirs.revision > ours.revision,
        false => born(&theirs) > born(ours),
    };
    let ours = state.deployments.get(&name).cloned();
    // An agent has no right to say what a pipeline is.
    if ours.as_ref().is_none_or(is_newer) {
        if !restored.trusts_agents {
            let fix = "restore a newer backup, or this one with --trust-agents";
            return Err(format!(
                "this agent runs a revision of `{name}` that is newer than the backup; {fix}"
            ));
        }
        theirs.operators.values_mut().for_each(Ownership::drop_unbegun_move);
        let is_part = theirs.pipeline.part.is_some();
        let revision = theirs.applied_revision();
        state.deployments.insert(name.clone(), Arc::new(Deployment { quiesce_round: 0, ..theirs }));
        state.define_as_deployed(&name);
        // The part's template is unknown, so the rollout halts before the backup's can replace it.
        if let Some(definition) =
            state.definition_mut(&name.applied_as()).filter(|ours| is_part && revision > ours.number())
        {
            definition.halt = Some("instances run a revision that is newer than the backup".to_owned());
        }
        return Ok(());
    }
    let Some(mut ours) = ours.filter(|ours| ours.uid == theirs.uid).map(Arc::unwrap_or_clone) else {
        return Ok(());
    };
    // A rescale changes the operators and not the revision. Its id is the incarnation of its new replicas.
    let rescaled = |own: &Deployment| {
        let step = replicas::rescale(&own.pipeline).map_or(2, |rescale| u8::from(rescale.switches));
        (own.operators.values().map(|owner| owner.incarnation).max(), step)
    };
    let has_other_replicas =
        ours.pipeline != theirs.pipeline && ours.applied() == theirs.applied() && !ours.has_engine();
    if has_other_replicas && rescaled(&theirs) > rescaled(&ours) {
        let (counts, rescale) =
            (replicas::counts(&theirs.pipeline), replicas::rescale(&theirs.pipeline).cloned());
        ours.pipeline = Arc::new(replicas::divide(ours.applied(), counts, rescale));
        let mut known = std::mem::take(&mut ours.operators);
        for (name, owner) in &theirs.operators {
            let own = known.remove(name).filter(|own| own.incarnation == owner.incarnation);
            ours.operators.insert(name.clone(), own.unwrap_or_else(|| owner.clone()));
        }
    }
    for operator in &ours.pipeline.operators {
        let Some((own, mut owner)) =
            ours.operators.get_mut(&operator.name).zip(theirs.operators.remove(&operator.name))
        else {
            continue;
        };
        let may_be_on = |node: &NodeName| {
            let known = state.nodes.get(node).filter(|node| !node.agent.name.is_empty());
            known.map_or(operator.pin.is_empty(), |node| permits(&ours.pipeline, operator, node))
        };
        let target =
            owner.moving.iter().filter(|pending| pending.is_under_way()).map(|pending| &pending.to).next();
        let may_be_there = may_be_on(target.unwrap_or(&owner.node));
        if owner.standing() > own.standing() && owner.incarnation == own.incarnation && may_be_there {
            owner.drop_unbegun_move();
            *own = owner;
        }
    }
    let (withheld, had_it_later) = (std::mem::take(&mut ours.withheld_from), ours.hosts());
    ours.withheld_from = withheld.into_iter().filter(|node| had_it_later.contains(node)).collect();
    state.deployments.insert(name, Arc::new(ours));
    Ok(())
}
