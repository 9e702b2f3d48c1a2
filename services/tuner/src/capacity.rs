//! Keeps a node's limits within its capacity.

use std::collections::HashMap;

use weir_model::pipeline::fit_to_capacity;
use weir_proto::v1 as pb;

pub(crate) fn share_out(nodes: &[pb::TuneNode], limits: &mut [pb::TunedLimit]) {
    let mut by_node: HashMap<String, Vec<&mut pb::TunedLimit>> = HashMap::new();
    for limit in limits {
        by_node.entry(limit.node.clone()).or_default().push(limit);
    }
    for node in nodes {
        let Some(limits) = by_node.remove(&node.name) else { continue };
        let wanted: Vec<u32> = limits.iter().map(|limit| limit.millicores).collect();
        for (limit, granted) in limits.into_iter().zip(fit_to_capacity(&wanted, node.capacity_millicores)) {
            if granted < limit.millicores {
                limit.reason +=
                    &format!("; {} is full, so it gets less than {}m", node.name, limit.millicores);
                limit.millicores = granted;
            }
        }
    }
}
