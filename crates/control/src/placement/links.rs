//! The network of a live fleet: what agents have measured of it, laid over what its users have declared.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap},
};

use weir_model::scenario::{
    fleet::{DEFAULT_LAN_BPS, Fleet},
    network::Hop,
};
use weir_proto::v1 as pb;

use crate::state::{Node, State};

/// A link may have recovered since a measurement that is older than this.
const FRESH_SECONDS: f64 = 900.0;
/// Two sites that are nearer than this share of their declared route have a link of their own.
const SHORT_CUT: f64 = 0.7;
/// A measurement that reaches this share of an access link says nothing of the links behind it.
const ACCESS_IS_FULL: f64 = 0.8;

/// A channel is one direction of a link.
#[derive(Clone, Copy, Default)]
pub struct Channel<'a> {
    declared_bps: Option<f64>,
    measured: Option<pb::Bandwidth>,
    sent_bps: f64,
    /// The agent of the first node can measure it by a probe to the second.
    pub prober: Option<(&'a str, &'a str)>,
}

#[derive(Clone, Copy, Default)]
pub struct Wan<'a> {
    pub latency_seconds: f64,
    pub price_per_gb: f64,
    pub channel: Channel<'a>,
}

pub struct Links<'a> {
    declared: &'a Fleet,
    /// This holds the lowest latency between two nodes of each site.
    within: HashMap<&'a str, f64>,
    /// The keys are the sites at its start and its end. It has only the links that a probe has crossed.
    wans: HashMap<&'a str, BTreeMap<&'a str, Wan<'a>>>,
    /// Each node has its uplink and its downlink.
    access: HashMap<&'a str, [Channel<'a>; 2]>,
}

impl<'a> Channel<'a> {
    /// A link that nothing is known of is taken to be fast, since it is probed before a plan relies on it.
    pub fn bps(&self) -> f64 {
        let stated = self.declared_bps.unwrap_or(DEFAULT_LAN_BPS);
        match self.measured {
            // Several pairs of nodes each measure only their share of a link.
            Some(measured) if self.is_known() && !measured.at_least => measured.bps.max(self.sent_bps),
            Some(measured) => measured.bps.max(stated),
            None => stated,
        }
    }

    pub fn is_known(&self) -> bool {
        self.measured.is_some_and(|measured| measured.age_seconds <= FRESH_SECONDS)
    }

    /// Returns whether it was ever found to carry less than this.
    pub fn was_below(&self, bps: f64) -> bool {
        self.measured.is_some_and(|measured| !measured.at_least && measured.bps < bps)
    }

    /// Takes a link's measurement, if it is fresh and the one that it has is not, or else has more merit.
    fn observe(
        &mut self,
        link: &'a pb::LinkLatency,
        measured: Option<pb::Bandwidth>,
        merit: fn(&pb::Bandwidth) -> f64,
    ) {
        let rank = |own: &pb::Bandwidth| (own.age_seconds <= FRESH_SECONDS, merit(own));
        if self.prober.is_none() || measured.as_ref().map(rank) > self.measured.as_ref().map(rank) {
            (self.measured, self.prober) = (measured, Some((link.from.as_str(), link.to.as_str())));
        }
    }
}

impl<'a> Links<'a> {
    pub fn new(state: &'a State, declared: &'a Fleet, measured: &'a [pb::LinkLatency]) -> Links<'a> {
        let node = |name: &String| state.nodes.get(name).filter(|node| node.connected);
        let ends = |link: &'a pb::LinkLatency| Some((link, &**node(&link.from)?, &**node(&link.to)?));
        let (local, remote): (Vec<_>, Vec<_>) =
            measured.iter().filter_map(ends).partition(|(_, from, to)| from.agent.site == to.agent.site);
        let mut links =
            Links { declared, within: HashMap::new(), wans: HashMap::new(), access: HashMap::new() };
        for (link, from, to) in local {
            let least = links.within.entry(&from.agent.site).or_insert(f64::INFINITY);
            *least = least.min(link.latency_seconds);
            for (direction, node) in [from, to].into_iter().enumerate() {
                let channels = [0, 1].map(|direction| links.access(node, direction));
                // Either end may be the narrow one, so an access link is as fast as the fastest way through it.
                links.access.entry(node.name()).or_insert(channels)[direction].observe(
                    link,
                    link.bandwidth,
                    |own| own.bps,
                );
            }
        }
        let mut latencies = BTreeMap::<_, f64>::new();
        for (link, from, to) in &remote {
            let (a, b) = (from.agent.site.as_str(), to.agent.site.as_str());
            let least = latencies.entry((a.min(b), a.max(b))).or_insert(f64::INFINITY);
            *least = least.min(link.latency_seconds);
        }
        let mut latencies = Vec::from_iter(latencies);
        latencies.sort_by_cached_key(|((a, b), _)| links.declared_route(a, b).map_or(0, |sites| sites.len()));
        latencies.into_iter().for_each(|((a, b), seconds)| links.add_route(a, b, seconds));
        remote.into_iter().for_each(|(link, from, to)| links.add_bandwidth(link, from, to));
        links
    }

    /// Looks the route up from the site with more links, since routes are cached by origin and hubs are few.
    fn declared_route(&self, a: &str, b: &str) -> Option<Vec<&'a str>> {
        let Fleet { network, sites, .. } = self.declared;
        let (a, b) = (self.declared.site(a)?, self.declared.site(b)?);
        let route = match network.adjacent(a).len() >= network.adjacent(b).len() {
            true => network.sites_between(a, b)?,
            false => network.sites_between(b, a)?.into_iter().rev().collect(),
        };
        Some(route.into_iter().map(|site| sites[site].name.as_str()).collect())
    }

    fn declared_hop(&self, from: &str, to: &str) -> Option<Hop> {
        let (from, to) = (self.declared.site(from)?, self.declared.site(to)?);
        self.declared.network.hop_between(from, to)
    }

    /// Adds the links that a probe between two sites has crossed. Those that are new share what is left of its latency.
    fn add_route(&mut self, a: &'a str, b: &'a str, probed_seconds: f64) {
        let seconds = (probed_seconds - self.access_seconds(a) - self.access_seconds(b)).max(0.0);
        let route = self.declared_route(a, b).unwrap_or(vec![a, b]);
        let hops = || route.iter().copied().zip(route.iter().copied().skip(1));
        let known: f64 =
            hops().filter_map(|(from, to)| self.wan(from, to)).map(|wan| wan.latency_seconds).sum();
        if seconds < SHORT_CUT * known {
            let declared = || hops().filter_map(|(from, to)| self.declared_hop(from, to));
            let declared_bps = declared().map(|hop| hop.bandwidth_bps).reduce(f64::min);
            let price_per_gb = declared().map(|hop| hop.price_per_gb).sum();
            let wan = Wan {
                latency_seconds: seconds,
                price_per_gb,
                channel: Channel { declared_bps, ..Channel::default() },
            };
            return [(a, b), (b, a)]
                .into_iter()
                .for_each(|(from, to)| _ = self.wans.entry(from).or_default().insert(to, wan));
        }
        let weight = |(from, to)| self.declared_hop(from, to).map_or(0.0, |hop| hop.latency_seconds) + 1e-9;
        let new: Vec<_> =
            hops().filter(|(from, to)| self.wan(from, to).is_none()).map(|hop| (hop, weight(hop))).collect();
        let total: f64 = new.iter().map(|(_, weight)| weight).sum();
        for ((a, b), weight) in new {
            for (from, to) in [(a, b), (b, a)] {
                let hop = self.declared_hop(from, to);
                let wan = Wan {
                    latency_seconds: (seconds - known).max(0.0) * (weight / total),
                    price_per_gb: hop.map_or(0.0, |hop| hop.price_per_gb),
                    channel: Channel { declared_bps: hop.map(|hop| hop.bandwidth_bps), ..Channel::default() },
                };
                self.wans.entry(from).or_default().insert(to, wan);
            }
        }
    }

    /// Takes a measurement to be of the narrowest link on its route. Of the others it is a lower bound.
    fn add_bandwidth(&mut self, link: &'a pb::LinkLatency, from: &'a Node, to: &'a Node) {
        let hops = self.route(&from.agent.site, &to.agent.site);
        let stated = |(a, b): &(&str, &str)| {
            self.wan(a, b).and_then(|wan| wan.channel.declared_bps).unwrap_or_default()
        };
        let narrowest = hops.iter().copied().min_by(|a, b| stated(a).total_cmp(&stated(b)));
        let access = self.access(from, 0).bps().min(self.access(to, 1).bps());
        for hop in hops {
            let Some(wan) = self.wans.get_mut(hop.0).and_then(|others| others.get_mut(hop.1)) else {
                continue;
            };
            let measured = link.bandwidth.map(|own| pb::Bandwidth {
                at_least: own.at_least || Some(hop) != narrowest || own.bps >= ACCESS_IS_FULL * access,
                ..own
            });
            wan.channel.sent_bps += link.sent_bps;
            wan.channel.observe(link, measured, |own| -own.age_seconds);
        }
    }

    pub fn wan(&self, from: &str, to: &str) -> Option<&Wan<'a>> {
        self.wans.get(from)?.get(to)
    }

    /// Returns the sites that one link joins to this one.
    pub fn adjacent(&self, site: &str) -> impl Iterator<Item = &'a str> {
        self.wans.get(site).into_iter().flat_map(|others| others.keys().copied())
    }

    /// Returns the links from one site to another, each as the sites at its start and its end.
    pub fn route(&self, from: &'a str, to: &'a str) -> Vec<(&'a str, &'a str)> {
        if from == to {
            return Vec::new();
        }
        let sites = self
            .wan(from, to)
            .is_none()
            .then(|| self.declared_route(from, to))
            .flatten()
            .unwrap_or(vec![from, to]);
        sites.iter().copied().zip(sites.iter().copied().skip(1)).collect()
    }

    /// Returns a node's uplink for a `direction` of 0, and its downlink for 1.
    pub fn access(&self, node: &Node, direction: usize) -> Channel<'a> {
        self.access.get(node.name().as_str()).map(|channels| channels[direction]).unwrap_or_else(|| {
            let own = self.declared.node(node.name()).map(|index| self.declared.nodes[index].lan);
            let lan = own.or_else(|| Some(self.declared.sites[self.declared.site(&node.agent.site)?].lan));
            Channel { declared_bps: lan.map(|lan| lan.bandwidth_bps), ..Channel::default() }
        })
    }

    /// Returns the latency of each access link at a site, of which a probe crosses two.
    pub fn access_seconds(&self, site: &str) -> f64 {
        self.within.get(site).map_or(0.0, |latency| latency / 2.0)
    }

    pub fn latency_seconds(&self, from: &'a Node, to: &'a Node) -> f64 {
        let (a, b) = (&from.agent.site, &to.agent.site);
        let wans = self.route(a, b).into_iter().filter_map(|(from, to)| self.wan(from, to));
        self.access_seconds(a) + self.access_seconds(b) + wans.map(|wan| wan.latency_seconds).sum::<f64>()
    }

    /// Yields the sites that links lead to from these, the nearest first, each with the one before it.
    pub fn outwards(
        &self,
        origins: &BTreeSet<&'a str>,
    ) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a, '_> {
        let mut frontier: BinaryHeap<_> = origins.iter().map(|&site| Reverse((0, site, site))).collect();
        let mut reached = BTreeSet::new();
        std::iter::from_fn(move || {
            let mut next = std::iter::from_fn(|| frontier.pop());
            let Reverse((micros, site, before)) = next.find(|Reverse((_, site, _))| reached.insert(*site))?;
            let onwards =
                self.wans.get(site).into_iter().flatten().filter(|(other, _)| !reached.contains(*other));
            frontier.extend(onwards.map(|(other, wan)| {
                Reverse((((wan.latency_seconds * 1e6) as u64).saturating_add(micros), *other, site))
            }));
            Some((site, before))
        })
    }
}
