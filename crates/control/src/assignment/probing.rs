//! Chooses the links to probe though no events cross them, and the relays. Each node adds a few links, however large the fleet.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::ids::NodeName;

use crate::state::{Node, State};

/// In a fleet with at most this many sites, every site probes every other.
const FEW_SITES: usize = 4;
const SITES_PROBED: usize = 2;
const MOST_COMPARED: usize = 16;
const MOST_RELAYS: usize = 3;

/// A plan takes a look at every node, so it is made now and then, and not for every change.
#[derive(Default)]
pub struct Plan {
    pub(super) pairs: BTreeSet<(NodeName, NodeName)>,
    /// Each relay maps to its address.
    pub(super) relays: BTreeMap<String, String>,
}

impl Plan {
    pub fn of(state: &State) -> Plan {
        // A node that is only away stays a relay, since every node has to hear of a change.
        let mut relays: Vec<&Node> = state.nodes.values().map(|node| &**node).collect();
        let label = |node: &Node| node.labels.get("relay").map(|value| value.eq_ignore_ascii_case("true"));
        relays.retain(|node| {
            node.has_attached() && !node.lost && !node.is_outdated() && label(node) != Some(false)
        });
        relays.sort_by_key(|node| (label(node).is_none(), !node.is_in_cloud()));
        let relay = |node: &Node| (node.agent.name.clone(), node.agent.address.clone());
        Plan {
            pairs: pairs(state).into_iter().map(|(a, b)| (a.clone(), b.clone())).collect(),
            relays: relays.into_iter().take(MOST_RELAYS).map(relay).collect(),
        }
    }
}

/// Returns the pairs of nodes that probe each other. One node speaks for each site: it probes the other nodes
/// there, and the speakers of the sites that are likeliest to take its work.
pub fn pairs(state: &State) -> Vec<(&NodeName, &NodeName)> {
    let (mut speakers, mut pairs) = (BTreeMap::<&str, &Node>::new(), Vec::new());
    for node in state.nodes.values().filter(|node| node.connected) {
        pairs.push((&**speakers.entry(&node.agent.site).or_insert(node), &**node));
    }
    let clouds: Vec<&Node> =
        speakers.values().copied().filter(|node| node.is_in_cloud()).take(MOST_COMPARED).collect();
    let fleet = &state.fleet.checked;
    for (&site, &own) in &speakers {
        let linked =
            fleet.site(site).into_iter().flat_map(|site| fleet.network.adjacent(site)).take(MOST_COMPARED);
        let linked: Vec<&Node> =
            linked.filter_map(|(other, _)| speakers.get(&*fleet.sites[other].name).copied()).collect();
        let mut others: Vec<&Node> = speakers.values().copied().take(FEW_SITES).collect();
        if speakers.len() > FEW_SITES {
            // Where there is a cloud, work goes to it sooner than to another edge site.
            others.retain(|_| clouds.is_empty() && linked.is_empty());
            others.extend(linked.iter().chain(&clouds));
            others.retain(|other| other.agent.site != site);
            others.sort_by_cached_key(|other| {
                let shared_labels =
                    other.labels.iter().filter(|(key, value)| own.labels.get(*key) == Some(value)).count();
                let is_linked = linked.iter().any(|known| known.agent.site == other.agent.site);
                (std::cmp::Reverse((other.is_in_cloud(), is_linked, shared_labels)), &other.agent.site)
            });
            others.dedup_by_key(|other| &other.agent.site);
            others.truncate(SITES_PROBED);
        }
        pairs.extend(others.into_iter().map(|other| (own, other)));
    }
    pairs.into_iter().map(|(a, b)| (a.name(), b.name())).filter(|(a, b)| a != b).collect()
}
