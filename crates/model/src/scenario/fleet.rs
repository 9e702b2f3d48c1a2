//! Sites, their nodes, and the links between them.

use std::collections::{HashMap, HashSet};

use weir_proto::v1 as pb;

use super::network::{Hop, Network, WanLink};
use crate::basics::{
    labels::{self, Labels},
    problem::Problems,
};
use crate::pipeline::prices::Prices;

/// Routes between all sites take time and memory by the square of their number.
const MOST_SITES: usize = 4096;
const MOST_LINKS: usize = 32_768;
const MOST_NODES: usize = 20_000;

/// This stands in for a bandwidth that is neither declared nor measured.
pub const DEFAULT_LAN_BPS: f64 = 1e9;

pub type NodeIndex = usize;
pub type SiteIndex = usize;

#[derive(Debug, Default)]
pub struct Fleet {
    pub sites: Vec<Site>,
    pub nodes: Vec<Node>,
    pub network: Network,
    names: HashMap<String, Place>,
}

/// A place is the site or node that a name in a fleet stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Site(SiteIndex),
    Node(NodeIndex),
}

#[derive(Debug)]
pub struct Site {
    pub name: String,
    pub kind: pb::SiteKind,
    pub lan: Hop,
    pub labels: Labels,
}

#[derive(Debug)]
pub struct Node {
    pub name: String,
    pub site: SiteIndex,
    pub cores: f64,
    pub speed: f64,
    pub memory_bytes: f64,
    pub lan: Hop,
    pub schedulable: bool,
    /// These are the node's own labels, without those of its site.
    pub labels: Labels,
}

impl Fleet {
    /// Validates the `sites`, `links` and `nodes` of a scenario.
    pub fn new(message: &pb::Scenario) -> Result<Fleet, Problems> {
        let mut problems = Problems::default();
        let fleet = Fleet::check(message, &mut problems);
        problems.or(fleet)
    }

    /// Validates a running fleet. It may leave out figures that its agents measure, which a scenario may not.
    pub fn declared(message: &pb::Fleet) -> Result<Fleet, Problems> {
        let (pb::Fleet { mut sites, links, mut nodes, prices }, mut problems) =
            (message.clone(), Problems::default());
        for lan in sites.iter_mut().map(|site| site.lan.get_or_insert_default()) {
            lan.latency_seconds.get_or_insert(0.0);
            lan.bandwidth_bps.get_or_insert(DEFAULT_LAN_BPS);
        }
        nodes.iter_mut().for_each(|node| _ = node.memory_bytes.get_or_insert(0.0));
        Prices::check(prices, &mut problems);
        let fleet =
            Fleet::check_parts(&pb::Scenario { sites, links, nodes, ..Default::default() }, &mut problems);
        problems.or(fleet)
    }

    /// Returns the nodes that a selector picks.
    pub fn select(&self, selector: &str) -> Vec<NodeIndex> {
        let is_selected = |node: &Node| {
            let site = self.sites.get(node.site);
            site.is_some_and(|site| {
                labels::selects(selector, &labels::layered(&site.name, [&site.labels, &node.labels]))
            })
        };
        (0..self.nodes.len()).filter(|&index| is_selected(&self.nodes[index])).collect()
    }

    /// If this adds problems, the fleet is good only for looking up names.
    pub(crate) fn check(message: &pb::Scenario, problems: &mut Problems) -> Fleet {
        if message.nodes.is_empty() {
            let fix = "add one, as in `nodes: [{name: a, site: s, memory: 1GiB}]`";
            problems.add("nodes", "there are no nodes", fix);
        }
        Fleet::check_parts(message, problems)
    }

    fn check_parts(message: &pb::Scenario, problems: &mut Problems) -> Fleet {
        let mut fleet = Fleet::default();
        let sizes = [
            ("sites", message.sites.len(), MOST_SITES),
            ("links", message.links.len(), MOST_LINKS),
            ("nodes", message.nodes.len(), MOST_NODES),
        ];
        if !sizes.into_iter().all(|(what, count, most)| problems.at_most(what, count, most)) {
            return fleet;
        }
        for site in &message.sites {
            fleet.add_site(site, problems);
        }
        for node in &message.nodes {
            fleet.add_node(node, problems);
        }
        let links = fleet.links(&message.links, problems);
        let access = fleet.nodes.iter().map(|node| (node.site, node.lan));
        fleet.network = Network::new(fleet.sites.len(), access, &links);
        fleet
    }

    pub fn find(&self, name: &str) -> Option<Place> {
        self.names.get(name).copied()
    }

    pub fn node(&self, name: &str) -> Option<NodeIndex> {
        match self.find(name)? {
            Place::Node(node) => Some(node),
            Place::Site(_) => None,
        }
    }

    pub fn site(&self, name: &str) -> Option<SiteIndex> {
        match self.find(name)? {
            Place::Site(site) => Some(site),
            Place::Node(_) => None,
        }
    }

    pub(crate) fn require_node(
        &self,
        path: String,
        name: &str,
        problems: &mut Problems,
    ) -> Option<NodeIndex> {
        self.node(name).or_else(|| {
            let fix = problems.suggest(name, self.nodes.iter().map(|node| node.name.as_str()));
            problems.add(path, format!("no node is called `{name}`"), fix);
            None
        })
    }

    pub(crate) fn require_place(&self, path: String, name: &str, problems: &mut Problems) -> Option<Place> {
        self.find(name).or_else(|| {
            let fix = problems.suggest(name, self.names.keys().map(String::as_str));
            problems.add(path, format!("no node or site is called `{name}`"), fix);
            None
        })
    }

    fn require_site(&self, path: String, name: &str, problems: &mut Problems) -> Option<SiteIndex> {
        self.site(name).or_else(|| {
            let message = if name.is_empty() {
                "`site` is missing".into()
            } else {
                format!("no site is called `{name}`")
            };
            problems.add(
                path,
                message,
                problems.suggest(name, self.sites.iter().map(|site| site.name.as_str())),
            );
            None
        })
    }

    fn claim(&mut self, at: &str, name: &str, place: Place, problems: &mut Problems) {
        if name.is_empty() {
            problems.add(format!("{at}.name"), "`name` is missing", "add a name");
        } else if self.names.contains_key(name) {
            let fix = "rename one: sites and nodes share one namespace";
            problems.add(format!("{at}.name"), format!("the name `{name}` is used twice"), fix);
        } else {
            self.names.insert(name.to_owned(), place);
        }
    }

    fn add_site(&mut self, site: &pb::Site, problems: &mut Problems) {
        let at = format!("sites[{}]", self.sites.len());
        self.claim(&at, &site.name, Place::Site(self.sites.len()), problems);
        if site.kind() == pb::SiteKind::Unspecified {
            problems.add(format!("{at}.kind"), "`kind` is missing", "add `kind: edge` or `kind: cloud`");
        }
        if site.lan.is_none_or(|lan| lan.latency_seconds.is_none() || lan.bandwidth_bps.is_none()) {
            let fix = "write `lan: {latency: 0.4ms, bandwidth: 100Mbps}`";
            problems.add(format!("{at}.lan"), "a site needs a `lan` with a latency and a bandwidth", fix);
        }
        let lan = access_link(&at, site.lan, Hop::default(), problems);
        self.sites.push(Site {
            name: site.name.clone(),
            kind: site.kind(),
            lan,
            labels: site.labels.clone(),
        });
    }

    fn add_node(&mut self, node: &pb::Node, problems: &mut Problems) {
        let at = format!("nodes[{}]", self.nodes.len());
        self.claim(&at, &node.name, Place::Node(self.nodes.len()), problems);
        let site = self.require_site(format!("{at}.site"), &node.site, problems);
        let memory = problems.required(&at, "memory_bytes", node.memory_bytes, "memory: 1GiB");
        self.nodes.push(Node {
            name: node.name.clone(),
            site: site.unwrap_or_default(),
            cores: problems.positive(&at, "cores", node.cores.unwrap_or(1.0)),
            speed: problems.positive(&at, "speed", node.speed.unwrap_or(1.0)),
            memory_bytes: problems.non_negative(&at, "memory_bytes", memory.unwrap_or_default()),
            lan: access_link(
                &at,
                node.lan,
                site.map(|site| self.sites[site].lan).unwrap_or_default(),
                problems,
            ),
            schedulable: node.schedulable.unwrap_or(true),
            labels: node.labels.clone(),
        });
    }

    fn links(&self, links: &[pb::Link], problems: &mut Problems) -> Vec<WanLink> {
        let mut joined = HashSet::new();
        let mut check = |(index, link): (usize, &pb::Link)| {
            let at = format!("links[{index}]");
            let hop = Hop {
                latency_seconds: problems.non_negative(&at, "latency_seconds", link.latency_seconds),
                bandwidth_bps: problems.positive(&at, "bandwidth_bps", link.bandwidth_bps),
                price_per_gb: problems.non_negative(&at, "price_per_gb", link.price_per_gb),
            };
            let path = format!("{at}.between");
            let [first, second] = link.between.as_slice() else {
                problems.add(path, "a link joins exactly two sites", "write `between: [plant, cloud]`");
                return None;
            };
            let ends = [first, second].map(|name| self.require_site(path.clone(), name, problems));
            let (a, b) = (ends[0]?, ends[1]?);
            if a == b {
                problems.add(
                    path,
                    format!("the link joins `{first}` to itself"),
                    "set the site's `lan` instead",
                );
            } else if !joined.insert((a.min(b), a.max(b))) {
                let fix = "remove one: a link carries both directions";
                problems.add(path, format!("`{first}` and `{second}` have two links"), fix);
            }
            let reverse_bps = link
                .reverse_bandwidth_bps
                .map_or(hop.bandwidth_bps, |bps| problems.positive(&at, "reverse_bandwidth_bps", bps));
            Some(WanLink { ends: [a, b], hop, reverse_bps })
        };
        links.iter().enumerate().filter_map(&mut check).collect()
    }
}

/// Checks that a running fleet's names are ones that agents can have, and that its labels can be selected.
pub fn check_names(message: &pb::Fleet, problems: &mut Problems) {
    let sites = message
        .sites
        .iter()
        .enumerate()
        .map(|(index, site)| (format!("sites[{index}]"), &site.name, &site.labels));
    let nodes = message
        .nodes
        .iter()
        .enumerate()
        .map(|(index, node)| (format!("nodes[{index}]"), &node.name, &node.labels));
    for (at, name, own) in sites.chain(nodes).filter(|(_, name, _)| !name.is_empty()) {
        crate::basics::problem::check_name(&format!("{at}.name"), name, problems);
        labels::check(&format!("{at}.labels"), own, problems);
    }
}

fn access_link(at: &str, lan: Option<pb::Lan>, inherited: Hop, problems: &mut Problems) -> Hop {
    let pb::Lan { latency_seconds, bandwidth_bps } = lan.unwrap_or_default();
    Hop {
        price_per_gb: 0.0,
        latency_seconds: latency_seconds.map_or(inherited.latency_seconds, |value| {
            problems.non_negative(at, "lan.latency_seconds", value)
        }),
        bandwidth_bps: bandwidth_bps
            .map_or(inherited.bandwidth_bps, |value| problems.positive(at, "lan.bandwidth_bps", value)),
    }
}
