//! Indexes the measured fleet, so that a pipeline's part of it is found without reading the rest.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use weir_model::{
    ids::NodeName,
    pipeline::{bounds, template::site_of},
    scenario::{
        fleet::{DEFAULT_LAN_BPS, Fleet},
        network::Hop,
    },
};
use weir_proto::v1 as pb;

use super::allows;
use crate::state::{Deployment, Node, State};

/// Bandwidth is not probed, so this stands in where no link is declared.
const DEFAULT_WAN_BPS: f64 = 1e8;
/// A node that other pipelines have filled keeps this much, so that it stays in the scenario.
const LEAST_CORES: f64 = 0.01;
/// In a larger fleet, the planner sees only about this many nodes, those nearest to the pipeline.
const NODES_SEEN: usize = 32;
const NODES_CONSIDERED: usize = 256;

pub struct Topology<'a> {
    pub state: &'a State,
    declared: &'a Fleet,
    /// These are the nodes that are connected and have reported their capacity.
    nodes: BTreeMap<&'a str, (&'a Node, pb::Capacity)>,
    sites: HashMap<&'a str, Vec<&'a str>>,
    /// This holds the lowest probed latency between two sites, in either order, and within each site.
    latencies: HashMap<&'a str, BTreeMap<&'a str, f64>>,
    /// This holds what all pipelines together use of each node.
    usage: HashMap<&'a str, Usage>,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    millicores: f64,
    state_bytes: f64,
}

fn usage<'a>(pipelines: impl IntoIterator<Item = &'a pb::PipelineMetrics>) -> HashMap<&'a str, Usage> {
    let mut usage: HashMap<&str, Usage> = HashMap::new();
    for pb::PipelineMetrics { workers, operators, .. } in pipelines {
        workers
            .iter()
            .for_each(|worker| usage.entry(&worker.node).or_default().millicores += worker.used_millicores);
        for (operator, levels) in
            operators.iter().filter_map(|operator| Some((operator, operator.levels.as_ref()?)))
        {
            usage.entry(&operator.node).or_default().state_bytes += levels.state_bytes as f64;
        }
    }
    usage
}

impl<'a> Topology<'a> {
    pub fn of(state: &'a State, snapshot: &'a pb::Snapshot) -> Topology<'a> {
        Topology::new(state, &state.fleet.checked, snapshot)
    }

    pub fn new(state: &'a State, declared: &'a Fleet, snapshot: &'a pb::Snapshot) -> Topology<'a> {
        let known = |measured: &'a pb::NodeMetrics| {
            let node = state.nodes.get(&measured.name).filter(|node| node.connected)?;
            Some((measured.name.as_str(), (&**node, measured.capacity?)))
        };
        let nodes: BTreeMap<_, _> = snapshot.nodes.iter().filter_map(known).collect();
        let (mut sites, mut latencies) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, BTreeMap<_, _>>::new());
        nodes
            .iter()
            .for_each(|(name, (node, _))| sites.entry(node.agent.site.as_str()).or_default().push(*name));
        for link in &snapshot.links {
            let [a, b] = [&link.from, &link.to]
                .map(|name| nodes.get(name.as_str()).map(|(node, _)| node.agent.site.as_str()));
            for (from, to) in a.zip(b).into_iter().flat_map(|(a, b)| [(a, b), (b, a)]) {
                let least: &mut f64 = latencies.entry(from).or_default().entry(to).or_insert(f64::INFINITY);
                *least = least.min(link.latency_seconds);
            }
        }
        Topology { state, declared, nodes, sites, latencies, usage: usage(&snapshot.pipelines) }
    }

    /// Returns a scenario with all sites, links and nodes of the fleet.
    pub fn whole(&self) -> pb::Scenario {
        self.with_network(
            self.nodes.keys().filter_map(|name| self.node(name, Usage::default(), u32::MAX)).collect(),
        )
    }

    /// Returns the fleet as one pipeline sees it. Each node lacks what other pipelines use, and has no more
    /// CPU than a worker of this pipeline may have.
    pub fn around(&self, deployment: &Deployment, metrics: &pb::PipelineMetrics) -> pb::Scenario {
        let (own, most) = (usage([metrics]), *bounds(&deployment.pipeline).end());
        let node = |name: &str| {
            let [all, own] = [&self.usage, &own].map(|usage| usage.get(name).copied().unwrap_or_default());
            let others = Usage {
                millicores: all.millicores - own.millicores,
                state_bytes: all.state_bytes - own.state_bytes,
            };
            self.node(name, others, most)
        };
        self.with_network(self.nearest(deployment).into_iter().filter_map(node).collect())
    }

    fn nearest<'b>(&'b self, deployment: &'b Deployment) -> BTreeSet<&'b str> {
        let pipeline = &*deployment.pipeline;
        let home = site_of(pipeline);
        if home.is_none() && self.nodes.len() <= NODES_SEEN {
            return self.nodes.keys().copied().collect();
        }
        let receivers = deployment
            .partners
            .values()
            .filter(|_| home.is_some())
            .take(1)
            .flat_map(|partner| partner.operators.values());
        let mut seen: BTreeSet<&str> = deployment.hosts().into_iter().map(NodeName::as_str).collect();
        seen.extend(receivers.map(|owner| owner.node.as_str()));
        let used =
            seen.iter().filter_map(|name| self.nodes.get(name)).map(|(node, _)| node.agent.site.as_str());
        let own_sites: BTreeSet<&str> = used.chain(home).collect();
        let probed = || {
            own_sites
                .iter()
                .filter_map(|site| self.latencies.get(site))
                .flat_map(|others| others.keys().take(NODES_SEEN))
        };
        let is_cloud =
            |site: &&&str| self.sites.get(*site).is_some_and(|names| self.nodes[names[0]].0.is_in_cloud());
        // An instance gets only its own sites and clouds, so one factory's work stays off another's gateways.
        let sites = home
            .iter()
            .chain(&own_sites)
            .chain(probed().filter(is_cloud))
            .chain(probed().filter(|_| home.is_none()));
        for name in sites.filter_map(|site| self.sites.get(site)).flatten().take(NODES_CONSIDERED) {
            if seen.len() < NODES_SEEN
                && pipeline.operators.iter().any(|operator| allows(pipeline, operator, self.nodes[name].0))
            {
                seen.insert(name);
            }
        }
        seen
    }

    fn node(&self, name: &str, taken: Usage, most_millicores: u32) -> Option<pb::Node> {
        let (known, capacity) = self.nodes.get(name)?;
        let millicores = (f64::from(capacity.millicores) - taken.millicores).min(most_millicores.into());
        let bandwidth_bps = self.declared.node(name).map(|node| self.declared.nodes[node].lan.bandwidth_bps);
        Some(pb::Node {
            name: name.to_owned(),
            site: known.agent.site.clone(),
            cores: Some((millicores / 1000.0).max(LEAST_CORES)),
            speed: Some(capacity.speed),
            memory_bytes: Some((capacity.memory_bytes as f64 - taken.state_bytes).max(0.0)),
            lan: Some(pb::Lan { latency_seconds: None, bandwidth_bps }),
            schedulable: Some(known.is_open()),
            labels: BTreeMap::new(),
        })
    }

    /// Builds a scenario of these nodes. Two sites have a link only if a probe has crossed it.
    fn with_network(&self, nodes: Vec<pb::Node>) -> pb::Scenario {
        let latency = |a: &str, b: &str| self.latencies.get(a)?.get(b).copied();
        // A probe crosses two access links, and between sites the WAN as well.
        let access = |site: &str| latency(site, site).map_or(0.0, |latency| latency / 2.0);
        let members: BTreeMap<&str, &str> =
            nodes.iter().map(|node| (node.site.as_str(), node.name.as_str())).collect();
        let site = |(&name, node): (&&str, &&str)| {
            let written = self.declared.site(name).map(|site| &self.declared.sites[site]);
            let reported =
                if self.nodes[node].0.is_in_cloud() { pb::SiteKind::Cloud } else { pb::SiteKind::Edge };
            let bandwidth_bps = Some(written.map_or(DEFAULT_LAN_BPS, |site| site.lan.bandwidth_bps));
            let lan = Some(pb::Lan { latency_seconds: Some(access(name)), bandwidth_bps });
            let kind = written.map_or(reported, |site| site.kind).into();
            pb::Site { name: name.to_owned(), kind, lan, labels: BTreeMap::new() }
        };
        let link = |(&a, &b): (&&str, &&str)| {
            let (latency, route) = (latency(a, b).filter(|_| a < b)?, self.route(a, b));
            Some(pb::Link {
                between: vec![a.to_owned(), b.to_owned()],
                latency_seconds: (latency - access(a) - access(b)).max(0.0),
                bandwidth_bps: route.map_or(DEFAULT_WAN_BPS, |route| route.bandwidth_bps),
                price_per_gb: route.map_or(0.0, |route| route.price_per_gb),
            })
        };
        let pairs = members.keys().flat_map(|a| members.keys().map(move |b| (a, b)));
        let (sites, links) = (members.iter().map(site).collect(), pairs.filter_map(link).collect());
        pb::Scenario { sites, links, nodes, ..Default::default() }
    }

    /// Looks the route up from the site with more links, since routes are cached by origin and hubs are few.
    fn route(&self, a: &str, b: &str) -> Option<Hop> {
        let (a, b, network) = (self.declared.site(a)?, self.declared.site(b)?, &self.declared.network);
        if network.adjacent(a).len() >= network.adjacent(b).len() {
            network.between(a, b)
        } else {
            network.between(b, a)
        }
    }
}
