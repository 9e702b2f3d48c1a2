//! Shows what a running operator holds, by asking each of its replicas.

use futures_util::future::try_join_all;
use prost::Message;
use tonic::Status;
use weir_control::state::Ownership;
use weir_model::{
    ids::{OperatorName, PipelineName},
    pipeline::replicas,
    refusal,
};
use weir_proto::v1 as pb;

use super::{Api, tail};
use crate::cluster::desired::no_such;

const USUAL_LIMIT: u32 = 20;
const LARGEST_LIMIT: u32 = 10_000;
const LARGEST_ANSWER_BYTES: usize = weir_proto::MAX_MESSAGE_BYTES / 2;

pub async fn get(
    Api { executor, tails, .. }: &Api,
    request: pb::GetStateRequest,
) -> Result<pb::GetStateResponse, Status> {
    let (deployment, query) = (
        executor.desired.deployment(PipelineName::of(&request.pipeline))?,
        request.query.unwrap_or_default(),
    );
    let (state, pipeline) = (executor.desired.state(), &deployment.name);
    if deployment.has_engine() {
        return Err(Status::failed_precondition(format!(
            "the state of `{pipeline}` is in its engine, where Weir does not see it"
        )));
    }
    if query.limit > LARGEST_LIMIT {
        return Err(refusal::bad_field("query.limit", format!("at most {LARGEST_LIMIT} keys are shown")));
    }
    let limit = if query.limit == 0 { USUAL_LIMIT } else { query.limit };
    // During a rescale the old replicas have the keys.
    let count = replicas::count(&deployment.pipeline, replicas::operator_of(&query.operator));
    let mut owners: Vec<_> = deployment
        .replicas_of(&query.operator)
        .filter(|(name, _)| replicas::parse(name).2 == count)
        .collect();
    owners.sort_by_key(|(name, _)| replicas::parse(name).1);
    if owners.is_empty() {
        let known = deployment.applied().operators.iter().map(|own| &own.name);
        return Err(no_such(&format!("operator of `{pipeline}`"), &query.operator, known));
    }
    let written =
        deployment.applied().operators.iter().find(|own| own.name == replicas::operator_of(&query.operator));
    if let Some(fields) =
        written.and_then(replicas::own_key).filter(|fields| ![0, fields.len()].contains(&query.key.len()))
    {
        let message = format!(
            "a key of `{}` has one value for each of these fields: {}",
            query.operator,
            fields.join(", ")
        );
        return Err(refusal::bad_field("query.key", message));
    }
    let ask = async |(name, Ownership { node, .. }): (&OperatorName, &Ownership)| {
        match state.nodes.get(node).filter(|known| known.connected) {
            None => return Err(Status::failed_precondition(format!("{node} is disconnected"))),
            Some(known) if known.is_outdated() => {
                return Err(Status::failed_precondition(format!(
                    "the agent on {node} is too old for that; upgrade it"
                )));
            }
            Some(_) => {}
        }
        let query = pb::StateQuery { operator: name.to_string(), limit, ..query.clone() };
        let answer =
            tail::inspect(&executor.agents, tails, node, &deployment.uid, &pb::watch::Subject::State(query))
                .await;
        answer.ok_or_else(|| Status::unavailable(format!("the worker on {node} does not answer")))
    };
    let mut replicas = try_join_all(owners.into_iter().map(ask).collect::<Vec<_>>()).await?;
    let (mut entries, mut bytes) = (0, 0);
    for replica in &mut replicas {
        replica.entries.retain(|entry| {
            (entries, bytes) = (entries + 1, bytes + entry.encoded_len());
            entries <= limit && (entries == 1 || bytes <= LARGEST_ANSWER_BYTES)
        });
    }
    Ok(pb::GetStateResponse { replicas })
}
