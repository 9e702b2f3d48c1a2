//! Works out each node's part of the desired state.

pub mod copies;
pub mod partners;
pub mod pause;
pub mod probing;
pub mod settle;
mod shares;

use std::sync::Arc;

use prost::Message;
pub use shares::Shares;
use weir_model::ids::NodeName;

use crate::state::{Deployment, State};

/// One node's deployments may fill half a message, which leaves room for its peers and for the hello that sends it back.
const LARGEST_SHARE_BYTES: usize = weir_proto::MAX_MESSAGE_BYTES / 2;

/// Fails if the node's assignment would be too large with this deployment in it.
pub fn check_room(state: &State, node: &NodeName, deployment: &Deployment) -> Result<(), String> {
    let is_beside = |other: &&Deployment| other.limits.contains_key(node) && other.name != deployment.name;
    let others = state.deployments_at(node).into_iter().map(Arc::as_ref).filter(is_beside);
    match others.chain([deployment]).map(|own| own.to_message().encoded_len()).sum() {
        ..=LARGEST_SHARE_BYTES => Ok(()),
        _ => Err(format!("the pipelines on {node} would be more than 8 MiB of configuration")),
    }
}
