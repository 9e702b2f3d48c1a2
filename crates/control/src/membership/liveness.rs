//! Tells a lost node from one that is away for a moment, and both from an analyzer that is cut off itself.

use std::collections::BTreeMap;

use weir_model::ids::NodeName;

use crate::state::State;

/// Each silent node maps to the time when it fell silent, in seconds on the caller's clock.
#[derive(Default)]
pub struct Liveness(BTreeMap<NodeName, f64>);

/// Returns a warning if so many nodes are silent that the analyzer's own network is the likelier fault.
///
/// A drained node does not count, since it was probably switched off on purpose.
pub fn suspicion(state: &State) -> Option<String> {
    let members = || state.nodes.values().filter(|node| node.has_attached() && !node.lost && !node.drained);
    let (all, silent) = (members().count(), members().filter(|node| node.is_silent()).count());
    (silent >= 2 && 3 * silent > all).then(|| {
        format!("{silent} of {all} nodes are silent at once, so the analyzer suspects its own network and moves nothing")
    })
}

impl Liveness {
    /// Returns the nodes that have now been silent for too long. Time under [`suspicion`] does not count.
    pub fn newly_lost(&mut self, state: &State, now: f64, lost_after_seconds: f64) -> Vec<NodeName> {
        let trusts_itself = suspicion(state).is_none();
        let silent = state.nodes.iter().filter(|(_, node)| node.is_silent());
        let since = |name: &NodeName| (name.clone(), self.0.get(name).copied().unwrap_or(now));
        self.0 = silent.filter(|_| trusts_itself).map(|(name, _)| since(name)).collect();
        self.0
            .iter()
            .filter(|(_, since)| now - **since >= lost_after_seconds)
            .map(|(name, _)| name.clone())
            .collect()
    }
}
