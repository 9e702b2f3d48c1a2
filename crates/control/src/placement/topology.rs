//! Keeps account of what every pipeline takes of the measured fleet's nodes and links.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use weir_model::{
    Problems,
    pipeline::prices::{self, Prices},
    scenario::fleet::{DEFAULT_LAN_BPS, Fleet},
};
use weir_proto::v1 as pb;

use super::{
    demand::{self, Demand, Hosts, Work},
    links::{Channel, Links},
};
use crate::calibration::Overheads;
use crate::state::{Deployment, Node, State};

/// The names are those of nodes, or for a WAN link of sites. CPU is in the node's own cores, memory in bytes, and a
/// link in bits per second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource<'a> {
    Cpu(&'a str),
    Memory(&'a str),
    Uplink(&'a str),
    Downlink(&'a str),
    Wan(&'a str, &'a str),
    /// These are the messages each second that a tariff with tiers bills together.
    Hub,
}

pub type Footprint<'a> = BTreeMap<Resource<'a>, f64>;

/// A tenant is a deployment with measurements.
pub struct Tenant<'a> {
    pub deployment: &'a Deployment,
    pub metrics: &'a pb::PipelineMetrics,
    pub demand: Demand<'a>,
    pub hosts: Hosts<'a>,
    pub prices: Prices,
    /// While it moves or is about to, this covers both ends.
    pub footprint: Footprint<'a>,
    pub is_booked: bool,
}

pub struct Topology<'a> {
    pub state: &'a State,
    pub(super) declared: &'a Fleet,
    pub overheads: Overheads,
    pub links: Links<'a>,
    /// These are the nodes that are connected and have reported their capacity.
    pub(super) nodes: BTreeMap<&'a str, (&'a Node, pb::Capacity)>,
    pub(super) sites: HashMap<&'a str, Vec<&'a str>>,
    /// The key is the deployment's name.
    pub tenants: BTreeMap<&'a str, Tenant<'a>>,
    /// Each resource has its whole load, and the tenants that have a part in that.
    loads: HashMap<Resource<'a>, (f64, BTreeSet<&'a str>)>,
    pub work: Vec<Work>,
}

/// Returns the prices that hold for a deployment.
pub fn prices_of(state: &State, deployment: &Deployment) -> pb::Prices {
    prices::as_declared(deployment.pipeline.prices.or(state.fleet.message.prices))
}

/// Yields by how much `after` exceeds `before`, for each resource where it does.
pub fn increases<'a>(
    before: &Footprint<'a>,
    after: &Footprint<'a>,
) -> impl Iterator<Item = (Resource<'a>, f64)> {
    let differences =
        after.iter().map(|(resource, amount)| (*resource, amount - before.get(resource).unwrap_or(&0.0)));
    differences.filter(|(_, more)| *more > 1e-9)
}

impl<'a> Topology<'a> {
    pub fn of(state: &'a State, snapshot: &'a pb::Snapshot, overheads: Overheads) -> Topology<'a> {
        Topology::new(state, &state.fleet.checked, snapshot, overheads)
    }

    pub fn new(
        state: &'a State,
        declared: &'a Fleet,
        snapshot: &'a pb::Snapshot,
        overheads: Overheads,
    ) -> Topology<'a> {
        let known = |measured: &'a pb::NodeMetrics| {
            let node = state.nodes.get(&measured.name).filter(|node| node.connected)?;
            Some((measured.name.as_str(), (&**node, measured.capacity?)))
        };
        let nodes: BTreeMap<_, _> = snapshot.nodes.iter().filter_map(known).collect();
        let mut sites = HashMap::<_, Vec<_>>::new();
        nodes
            .iter()
            .for_each(|(name, (node, _))| sites.entry(node.agent.site.as_str()).or_default().push(*name));
        let (links, (tenants, loads, work)) =
            (Links::new(state, declared, &snapshot.links), Default::default());
        let mut topology = Topology { state, declared, overheads, links, nodes, sites, tenants, loads, work };
        snapshot.pipelines.iter().for_each(|metrics| topology.add(metrics));
        topology
    }

    fn add(&mut self, metrics: &'a pb::PipelineMetrics) {
        let Some(deployment) = self.state.deployments.get(&metrics.name).filter(|own| own.uid == metrics.uid)
        else {
            for worker in &metrics.workers {
                self.loads.entry(Resource::Cpu(&worker.node)).or_default().0 += worker.used_millicores / 1e3;
            }
            return;
        };
        let (demand, work) = Demand::measure(deployment, metrics, &self.overheads, |node| self.speed(node));
        self.work.extend(work);
        let prices = Prices::check(Some(prices_of(self.state, deployment)), &mut Problems::default());
        let (hosts, footprint) = (demand::hosts(self.state, deployment), Footprint::new());
        self.tenants.insert(
            &metrics.name,
            Tenant { deployment, metrics, demand, hosts, prices, footprint, is_booked: false },
        );
        self.book(&metrics.name, []);
        self.book(
            &metrics.name,
            deployment.moves().map(|(operator, pending)| (operator.as_str(), pending.to.as_str())),
        );
    }

    /// Sets aside what a tenant takes after these operators have gone to these nodes, so that no other plan counts on it.
    pub fn book<'b>(&mut self, name: &str, moves: impl IntoIterator<Item = (&'b str, &'b str)>) {
        let mut moves = moves.into_iter().peekable();
        let is_moving = moves.peek().is_some();
        let Some((&name, tenant)) =
            self.tenants.get_key_value(name).filter(|(_, own)| is_moving || own.footprint.is_empty())
        else {
            return;
        };
        let after = self.footprint(tenant, &demand::moved(self.state, &tenant.hosts, moves));
        let more: Vec<_> = increases(&tenant.footprint, &after).collect();
        let Some(tenant) = self.tenants.get_mut(name) else { return };
        tenant.is_booked |= is_moving;
        for (resource, amount) in more {
            *tenant.footprint.entry(resource).or_default() += amount;
            let (load, users) = self.loads.entry(resource).or_default();
            *load += amount;
            users.insert(name);
        }
    }

    /// Returns what the tenant's offered load takes if its operators are on these hosts.
    pub fn footprint(&self, Tenant { demand, prices, .. }: &Tenant<'a>, hosts: &Hosts<'a>) -> Footprint<'a> {
        let (mut footprint, mut workers) = (Footprint::new(), BTreeSet::new());
        let mut add = |resource, amount: f64| *footprint.entry(resource).or_default() += amount;
        for (name, own) in &demand.operators {
            let Some(node) = hosts.get(name).map(|&node| node.name().as_str()) else { continue };
            let worker = if workers.insert(node) { demand.overheads.worker_cores } else { 0.0 };
            add(Resource::Cpu(node), (own.cores + worker) / self.speed(node));
            add(Resource::Memory(node), own.memory_bytes);
        }
        demand.unattributed.iter().for_each(|&(node, cores)| add(Resource::Cpu(node), cores));
        for (flow, from, to) in demand.crossings(hosts) {
            let bps = 8.0 * flow.offered * flow.size_bytes;
            add(Resource::Uplink(from.name()), bps);
            add(Resource::Downlink(to.name()), bps);
            self.links
                .route(&from.agent.site, &to.agent.site)
                .into_iter()
                .for_each(|(a, b)| add(Resource::Wan(a, b), bps));
            // A fleet-wide receiver's end is in its own footprint.
            for (_, node) in [(flow.from, from), (flow.to, to)]
                .into_iter()
                .filter(|(end, _)| demand.operators.contains_key(end))
            {
                add(
                    Resource::Cpu(node.name()),
                    demand.overheads.crossing_cpu_seconds * flow.batches / self.speed(node.name()),
                );
            }
            if prices.has_tiers() && self.is_billed(from, to) {
                add(Resource::Hub, prices.messages_per_second(flow.offered, flow.size_bytes));
            }
        }
        footprint
    }

    pub fn is_billed(&self, from: &Node, to: &Node) -> bool {
        self.kind_of(&from.agent.site) != self.kind_of(&to.agent.site)
    }

    pub(super) fn kind_of(&self, site: &str) -> pb::SiteKind {
        let is_reported = || self.sites.get(site).is_some_and(|names| self.nodes[names[0]].0.is_in_cloud());
        let reported = || if is_reported() { pb::SiteKind::Cloud } else { pb::SiteKind::Edge };
        self.declared.site(site).map_or_else(reported, |site| self.declared.sites[site].kind)
    }

    pub(super) fn speed(&self, node: &str) -> f64 {
        self.nodes.get(node).map_or(1.0, |(_, capacity)| capacity.speed)
    }

    pub fn channel(&self, resource: Resource) -> Option<Channel<'a>> {
        match resource {
            Resource::Uplink(node) => Some(self.links.access(self.nodes.get(node)?.0, 0)),
            Resource::Downlink(node) => Some(self.links.access(self.nodes.get(node)?.0, 1)),
            Resource::Wan(from, to) => Some(self.links.wan(from, to)?.channel),
            _ => None,
        }
    }

    pub fn capacity(&self, resource: Resource) -> f64 {
        let of = |node, figure: fn(&pb::Capacity) -> f64| {
            self.nodes.get(node).map_or(f64::INFINITY, |(_, own)| figure(own))
        };
        match resource {
            Resource::Cpu(node) => of(node, |capacity| f64::from(capacity.millicores) / 1e3),
            Resource::Memory(node) => of(node, |capacity| capacity.memory_bytes as f64),
            Resource::Hub => f64::INFINITY,
            link => self.channel(link).map_or(DEFAULT_LAN_BPS, |channel| channel.bps()),
        }
    }

    /// Returns how much a plan may use, if it is to fill no more than this share of CPU and links.
    pub fn usable(&self, resource: Resource, share: f64) -> f64 {
        self.capacity(resource) * if matches!(resource, Resource::Memory(_)) { 1.0 } else { share }
    }

    pub fn load(&self, resource: Resource<'a>) -> f64 {
        self.loads.get(&resource).map_or(0.0, |(load, _)| *load)
    }

    /// Returns the node of a tenant whose CPU is the most loaded, and by what share.
    pub fn fullest_node(&self, tenant: &Tenant<'a>) -> Option<(&'a str, f64)> {
        let rate = |&resource: &Resource<'a>| match resource {
            Resource::Cpu(node) => Some((node, self.load(resource) / self.capacity(resource))),
            _ => None,
        };
        tenant.footprint.keys().filter_map(rate).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    pub fn users(&self, resource: Resource<'a>) -> impl Iterator<Item = &Tenant<'a>> {
        self.loads.get(&resource).into_iter().flat_map(|(_, names)| names).map(|name| &self.tenants[name])
    }

    /// Returns the load that comes from all but these tenants.
    pub fn load_beside(&self, resource: Resource<'a>, tenants: &[&Tenant<'a>]) -> f64 {
        let own: f64 = tenants.iter().filter_map(|tenant| tenant.footprint.get(&resource)).sum();
        (self.load(resource) - own).max(0.0)
    }
}
