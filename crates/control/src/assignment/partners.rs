//! Tells the instances of a pipeline and its fleet-wide operators where each other's operators are.

use std::collections::BTreeMap;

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

/// Updates the partners of the `changed` pipelines, which have had a part moved, added or removed.
pub fn settle<'a>(state: &mut State, changed: impl IntoIterator<Item = &'a PipelineName>) {
    for name in changed {
        let shared = state.deployments.get(name).filter(|shared| shared.pipeline.part.is_some());
        let mut wanted: BTreeMap<PipelineName, BTreeMap<String, Partner>> =
            [(name.to_owned(), BTreeMap::new())].into();
        for instance in state.parts(name).filter(|part| site_of(&part.pipeline).is_some()) {
            let mut streams = crossings(&instance.pipeline).to_vec();
            streams.retain(|stream| shared.is_some_and(|shared| shared.operators.contains_key(&stream.to)));
            let own = wanted.entry(instance.name.clone()).or_default();
            let Some(shared) = shared.filter(|_| !streams.is_empty()) else { continue };
            own.insert(shared.uid.clone(), partner(shared, &streams, |stream| &stream.to));
            let sender = partner(instance, &streams, |stream| &stream.from);
            wanted.entry(name.to_owned()).or_default().insert(instance.uid.clone(), sender);
        }
        for (name, partners) in wanted {
            if state.deployments.get(&name).is_some_and(|deployment| deployment.partners != partners)
                && let Some(deployment) = state.deployment_mut(&name)
            {
                deployment.partners = partners;
            }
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
