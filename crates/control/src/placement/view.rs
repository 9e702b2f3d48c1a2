//! Chooses the part of the fleet that some pipelines are planned on, and writes it down without what others take.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::{
    pipeline::{bounds, template::site_of},
    scenario::fleet::DEFAULT_LAN_BPS,
};
use weir_proto::v1 as pb;

use super::{
    allows, is_free,
    topology::{Resource, Tenant, Topology},
};

/// A node or link that other pipelines have filled keeps this much, so that it stays in the scenario.
pub(super) const LEAST_CORES: f64 = 0.001;
const LEAST_BPS: f64 = 1.0;
/// A pipeline is offered this many of the best nodes at each place, or one for each of its operators if that is more.
/// It could use no more, and the rest are no better.
const LEAST_CHOICE: usize = 12;

#[derive(Default)]
pub struct View<'a> {
    pub nodes: BTreeSet<&'a str>,
    /// These include the sites that routes only pass through.
    pub sites: BTreeSet<&'a str>,
}

impl<'a> Topology<'a> {
    /// Returns the nodes that a tenant uses, and the best of all others that it may use.
    pub fn view(&self, tenant: &Tenant<'a>) -> View<'a> {
        let pipeline = &*tenant.deployment.pipeline;
        let hosts = tenant
            .hosts
            .values()
            .map(|&node| node.name().as_str())
            .filter(|name| self.nodes.contains_key(name));
        let mut view = View { nodes: hosts.collect(), sites: BTreeSet::new() };
        let home = site_of(pipeline);
        let own: BTreeSet<&str> = view.nodes.iter().map(|name| self.site_of(name)).chain(home).collect();
        let is_cloud = |site: &&str| self.kind_of(site) == pb::SiteKind::Cloud;
        let origins = own.iter().filter(|site| !is_cloud(site) || own.iter().all(is_cloud));
        let clouds = origins.flat_map(|site| self.links.adjacent(site).filter(is_cloud));
        let near: BTreeSet<&str> = clouds.chain(own.iter().copied()).collect();
        for (from, to) in own.iter().flat_map(|from| near.iter().map(move |to| (from, to))) {
            view.sites.extend(self.links.route(from, to).into_iter().map(|(site, _)| site));
        }
        view.sites.extend(&near);

        // Operators with the same `allow` have the same choice, which the heaviest of them decides.
        let mut heaviest = BTreeMap::<_, (&pb::Operator, f64, f64)>::new();
        for operator in &pipeline.operators {
            let Some(needs) = tenant.demand.operators.get(operator.name.as_str()) else { continue };
            if is_free(pipeline, operator, self.state.catalog) {
                let (_, cores, bytes) = heaviest.entry(&operator.allow).or_insert((operator, 0.0, 0.0));
                (*cores, *bytes) = (cores.max(needs.cores), bytes.max(needs.memory_bytes));
            }
        }
        let most = LEAST_CHOICE.max(pipeline.operators.len());
        for (operator, cores, bytes) in heaviest.into_values() {
            let best_at = |site: &str| {
                self.best_at(
                    site,
                    |name| allows(pipeline, operator, self.nodes[name].0),
                    (cores, bytes),
                    most,
                )
            };
            view.nodes.extend(near.iter().flat_map(|site| best_at(site)).map(|(name, _)| name));
            // An instance gets only its own sites and clouds, so one factory's work stays off another's gateways.
            let (mut before, mut found) = (BTreeMap::new(), [0; 2]);
            for (site, previous) in self.links.outwards(&own).take_while(|_| home.is_none()) {
                before.insert(site, previous);
                for (name, has_room) in if near.contains(site) { Vec::new() } else { best_at(site) } {
                    found[usize::from(has_room)] += 1;
                    if found[usize::from(has_room)] <= most {
                        view.nodes.insert(name);
                        view.sites.extend(std::iter::successors(Some(site), |site| {
                            Some(before[site]).filter(|other| other != site)
                        }));
                    }
                }
                if found[1] >= most {
                    break;
                }
            }
        }
        view
    }

    pub(super) fn site_of(&self, node: &str) -> &'a str {
        &self.nodes[node].0.agent.site
    }

    /// Returns the open nodes of a site that are fastest and those that are emptiest, and says which have room for so
    /// many reference cores and bytes.
    fn best_at(
        &self,
        site: &str,
        is_allowed: impl Fn(&str) -> bool,
        (cores, bytes): (f64, f64),
        most: usize,
    ) -> Vec<(&'a str, bool)> {
        let rate = |&name: &&'a str| {
            let left = |resource| {
                self.usable(resource, weir_model::scenario::DEFAULT_MAX_UTILISATION) - self.load(resource)
            };
            let (speed, room) = (self.speed(name), left(Resource::Cpu(name)) * self.speed(name));
            (room.min(speed) >= cores && left(Resource::Memory(name)) >= bytes, speed, room, name)
        };
        let open = self
            .sites
            .get(site)
            .into_iter()
            .flatten()
            .filter(|name| self.nodes[**name].0.is_open() && is_allowed(name));
        let mut rated: Vec<_> = open.map(rate).collect();
        rated.sort_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)).then(b.2.total_cmp(&a.2)));
        let mut rest = rated.split_off(most.min(rated.len()));
        rest.sort_by(|a, b| b.2.total_cmp(&a.2));
        rated
            .into_iter()
            .chain(rest.into_iter().take(most))
            .map(|(has_room, .., name)| (name, has_room))
            .collect()
    }

    /// Returns the whole fleet, with nothing taken from it.
    pub fn whole(&self) -> pb::Scenario {
        let origins = self.sites.keys().copied().collect();
        let sites = self.links.outwards(&origins).map(|(site, _)| site).collect();
        self.write(&View { nodes: self.nodes.keys().copied().collect(), sites }, |resource| {
            self.capacity(resource)
        })
    }

    /// Returns a part of the fleet as these tenants see it. A plan that fills it to `share` fills the fleet that far.
    pub fn left_to(&self, view: &View<'a>, tenants: &[&Tenant<'a>], share: f64) -> pb::Scenario {
        let left = |resource| {
            let factor = if matches!(resource, Resource::Memory(_)) { 1.0 } else { share };
            self.capacity(resource) - self.load_beside(resource, tenants) / factor
        };
        let mut scenario = self.write(view, left);
        for node in &mut scenario.nodes {
            let can_take = tenants.iter().all(|own| own.deployment.has_engine())
                || !self.nodes[node.name.as_str()].0.is_outdated();
            node.schedulable = Some(node.schedulable() && can_take);
            if let [alone] = tenants {
                node.cores =
                    Some(node.cores().min(f64::from(*bounds(&alone.deployment.pipeline).end()) / 1e3));
            }
        }
        scenario
    }

    fn write(&self, view: &View<'a>, left: impl Fn(Resource<'a>) -> f64) -> pb::Scenario {
        let node = |&name: &&'a str| {
            let (known, capacity) = self.nodes[name];
            let bandwidth_bps =
                left(Resource::Uplink(name)).min(left(Resource::Downlink(name))).max(LEAST_BPS);
            pb::Node {
                name: name.to_owned(),
                site: known.agent.site.clone(),
                cores: Some(left(Resource::Cpu(name)).max(LEAST_CORES)),
                speed: Some(capacity.speed),
                memory_bytes: Some(left(Resource::Memory(name)).max(0.0)),
                lan: Some(pb::Lan { latency_seconds: None, bandwidth_bps: Some(bandwidth_bps) }),
                schedulable: Some(known.is_open()),
                labels: BTreeMap::new(),
            }
        };
        let site = |&name: &&str| {
            let declared = self.declared.site(name).map(|site| self.declared.sites[site].lan.bandwidth_bps);
            let lan = pb::Lan {
                latency_seconds: Some(self.links.access_seconds(name)),
                bandwidth_bps: declared.or(Some(DEFAULT_LAN_BPS)),
            };
            pb::Site {
                name: name.to_owned(),
                kind: self.kind_of(name).into(),
                lan: Some(lan),
                labels: BTreeMap::new(),
            }
        };
        let link = |(a, b): (&'a str, &'a str)| {
            let wan = self.links.wan(a, b).filter(|_| a < b && view.sites.contains(b))?;
            let [there, back] =
                [Resource::Wan(a, b), Resource::Wan(b, a)].map(|resource| left(resource).max(LEAST_BPS));
            Some(pb::Link {
                between: vec![a.to_owned(), b.to_owned()],
                latency_seconds: wan.latency_seconds,
                bandwidth_bps: there,
                reverse_bandwidth_bps: (back != there).then_some(back),
                price_per_gb: wan.price_per_gb,
            })
        };
        let pairs = view.sites.iter().flat_map(|&a| self.links.adjacent(a).map(move |b| (a, b)));
        pb::Scenario {
            sites: view.sites.iter().map(site).collect(),
            links: pairs.filter_map(link).collect(),
            nodes: view.nodes.iter().map(node).collect(),
            ..Default::default()
        }
    }
}
