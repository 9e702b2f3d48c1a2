//! Tells the instances of a pipeline and its fleet-wide operators where each other's operators are.

use std::collections::BTreeSet;

use imbl::OrdMap;

use weir_model::{
    ids::{NodeName, OperatorName, PipelineName},
    pipeline::template::{crossings, site_of},
};
use weir_proto::v1 as pb;

use crate::state::{Deployment, Move, Ownership, Partner, State};

/// Describes `deployment` to the other end of `streams`. It leaves out what that end does not need, so that
/// unrelated changes do not disturb it.
fn partner(deployment: &Deployment, streams: &[pb::Stream], end: fn(&pb::Stream) -> &String) -> Partner {
    let owner = |stream: &pb::Stream| {
        let Ownership { node, epoch, incarnation, moving, .. } =
            deployment.operators.get(end(stream))?.clone();
        let moving = moving.map(|Move { id, from, to, .. }| Move { id, from, to, ..Default::default() });
        Some((
            end(stream).clone().into(),
            Ownership { node, epoch, incarnation, moving, ..Default::default() },
        ))
    };
    Partner {
        pipeline: deployment.name.clone(),
        operators: streams.iter().filter_map(owner).collect(),
        crossings: streams.to_vec(),
    }
}

fn set(state: &mut State, name: &PipelineName, partners: OrdMap<String, Partner>) {
    if state.deployments.get(name).is_some_and(|deployment| deployment.partners != partners)
        && let Some(deployment) = state.deployment_mut(name)
    {
        deployment.partners = partners;
    }
}

/// Gives an instance its fleet-wide partner, and enters it among that one's `senders`.
fn connect(state: &mut State, name: &PipelineName, senders: &mut OrdMap<String, Partner>) {
    let Some(instance) = state.deployments.get(name).filter(|own| site_of(&own.pipeline).is_some()) else {
        return;
    };
    let shared = state.deployments.get(&name.applied_as()).filter(|shared| shared.pipeline.part.is_some());
    let (mut streams, mut own) = (crossings(&instance.pipeline).to_vec(), OrdMap::new());
    streams.retain(|stream| shared.is_some_and(|shared| shared.operators.contains_key(&stream.to)));
    if let Some(shared) = shared.filter(|_| !streams.is_empty()) {
        own.insert(shared.uid.clone(), partner(shared, &streams, |stream| &stream.to));
        senders.insert(instance.uid.clone(), partner(instance, &streams, |stream| &stream.from));
    }
    set(state, name, own);
}

/// Works out the partners of a pipeline and of all its instances.
pub fn settle_whole(state: &mut State, name: &PipelineName) {
    let (parts, mut senders) =
        (Vec::from_iter(state.parts(name).map(|part| part.name.clone())), OrdMap::new());
    parts.iter().for_each(|part| connect(state, part, &mut senders));
    set(state, name, senders);
}

/// Updates the partners of the deployments that have been `changed` since `settled`.
pub fn settle(settled: &State, state: &mut State, changed: &BTreeSet<PipelineName>) {
    for name in changed {
        let whole = name.applied_as();
        if whole == *name {
            settle_whole(state, name);
        } else if !changed.contains(&whole) {
            let mut senders =
                state.deployments.get(&whole).map(|own| own.partners.clone()).unwrap_or_default();
            settled.deployments.get(name).into_iter().for_each(|old| _ = senders.remove(&old.uid));
            connect(state, name, &mut senders);
            set(state, &whole, senders);
        }
    }
}

/// Returns the nodes in other deployments that `operator` exchanges events with.
pub fn nodes<'a>(
    deployment: &'a Deployment,
    operator: &'a OperatorName,
) -> impl Iterator<Item = &'a NodeName> {
    let of_partner = move |partner: &'a Partner| {
        let own =
            partner.crossings.iter().filter(move |stream| stream.from == *operator || stream.to == *operator);
        own.filter_map(|stream| partner.operators.get(&stream.from).or(partner.operators.get(&stream.to)))
    };
    deployment.partners.values().flat_map(of_partner).flat_map(Ownership::nodes)
}
