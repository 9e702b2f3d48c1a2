//! Routes between nodes. They are fixed, as on an IP network, unless a caller asks for a way round.

use std::{cmp::Reverse, collections::BinaryHeap, sync::OnceLock};

use super::fleet::{NodeIndex, SiteIndex};

pub type HopIndex = usize;

/// A hop is one direction of an access link or a WAN link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hop {
    pub latency_seconds: f64,
    pub bandwidth_bps: f64,
    pub price_per_gb: f64,
}

impl Hop {
    pub fn usd_per_month(&self, bytes_per_second: f64) -> f64 {
        bytes_per_second * self.price_per_gb * (super::SECONDS_PER_MONTH / 1e9)
    }

    /// Returns how long the hop is busy with this many bytes.
    pub fn transmission_seconds(&self, bytes: f64) -> f64 {
        8.0 * bytes / self.bandwidth_bps
    }
}

pub(crate) struct WanLink {
    pub ends: [SiteIndex; 2],
    pub hop: Hop,
    pub reverse_bps: f64,
}

/// This says what a hop connects.
pub enum HopEnds {
    Up(NodeIndex),
    Down(NodeIndex),
    Wan { from: SiteIndex, to: SiteIndex },
}

#[derive(Debug, Default)]
pub struct Network {
    /// The uplink and downlink of each node come first, and then both directions of each WAN link.
    pub hops: Vec<Hop>,
    site_of: Vec<SiteIndex>,
    /// Each pair holds the sites at the start and the end of a WAN hop.
    wan_ends: Vec<[SiteIndex; 2]>,
    leaving: Vec<Vec<HopIndex>>,
    /// Each origin has a tree of routes. It is made on first use, since a large fleet sends from few sites.
    trees: Vec<OnceLock<Vec<Option<Arrival>>>>,
}

/// An arrival says how the best route reaches a site.
#[derive(Clone, Copy, Debug)]
struct Arrival {
    /// Latency is in whole nanoseconds, so that equal routes tie exactly.
    nanos: u64,
    narrowest_bps: f64,
    last_hop: Option<HopIndex>,
}

impl Network {
    pub(crate) fn new(
        sites: usize,
        access: impl Iterator<Item = (SiteIndex, Hop)>,
        links: &[WanLink],
    ) -> Network {
        let mut network = Network {
            leaving: vec![Vec::new(); sites],
            trees: vec![OnceLock::new(); sites],
            ..Network::default()
        };
        for (site, hop) in access {
            network.site_of.push(site);
            network.hops.extend([hop, hop]);
        }
        for &WanLink { ends: [a, b], hop, reverse_bps } in links {
            for (from, to, hop) in [(a, b, hop), (b, a, Hop { bandwidth_bps: reverse_bps, ..hop })] {
                network.leaving[from].push(network.hops.len());
                network.hops.push(hop);
                network.wan_ends.push([from, to]);
            }
        }
        network
    }

    pub fn ends(&self, hop: HopIndex) -> HopEnds {
        match hop.checked_sub(2 * self.site_of.len()).map(|wan| self.wan_ends[wan]) {
            Some([from, to]) => HopEnds::Wan { from, to },
            None if hop.is_multiple_of(2) => HopEnds::Up(hop / 2),
            None => HopEnds::Down(hop / 2),
        }
    }

    fn wan_ends_of(&self, hop: HopIndex) -> [SiteIndex; 2] {
        self.wan_ends[hop - 2 * self.site_of.len()]
    }

    /// Appends the hops between two nodes, in order. Returns false and appends nothing if there is no route.
    pub fn route(&self, from: NodeIndex, to: NodeIndex, hops: &mut Vec<HopIndex>) -> bool {
        from == to || self.follow(self.tree(self.site_of[from]), from, to, hops)
    }

    /// Replaces the route in `hops[start..]` by the quickest one whose WAN hops all have room, if it lacks that and
    /// there is one. Returns whether it did.
    pub fn go_round(
        &self,
        hops: &mut Vec<HopIndex>,
        start: usize,
        has_room: impl Fn(HopIndex) -> bool,
    ) -> bool {
        let [up, wan @ .., down] = &hops[start..] else { return false };
        let (from, to, mut detour) = (up / 2, down / 2, Vec::new());
        let is_found = !wan.iter().all(|&hop| has_room(hop))
            && self.follow(&self.search(self.site_of[from], has_room), from, to, &mut detour);
        if is_found {
            hops.splice(start.., detour);
        }
        is_found
    }

    /// Returns one direction of the link that joins two sites.
    pub fn hop_between(&self, from: SiteIndex, to: SiteIndex) -> Option<Hop> {
        // A hub has many links, so the search starts at the other end.
        let near = if self.leaving[from].len() <= self.leaving[to].len() { from } else { to };
        let mut both_ways = self.leaving[near].iter().flat_map(|&hop| [hop, hop ^ 1]);
        both_ways.find(|&hop| self.wan_ends_of(hop) == [from, to]).map(|hop| self.hops[hop])
    }

    /// Returns the sites on the route between two, with both ends.
    pub fn sites_between(&self, from: SiteIndex, to: SiteIndex) -> Option<Vec<SiteIndex>> {
        let tree = self.tree(from);
        let before = |site: &SiteIndex| Some(self.wan_ends_of(tree[*site]?.last_hop?)[0]);
        let mut sites: Vec<_> = std::iter::successors(tree[to].and(Some(to)), before).collect();
        sites.reverse();
        (!sites.is_empty()).then_some(sites)
    }

    fn follow(
        &self,
        tree: &[Option<Arrival>],
        from: NodeIndex,
        to: NodeIndex,
        hops: &mut Vec<HopIndex>,
    ) -> bool {
        let mut site = self.site_of[to];
        if tree[site].is_none() {
            return false;
        }
        let start = hops.len();
        hops.push(2 * to + 1);
        while let Some(hop) = tree[site].and_then(|arrival| arrival.last_hop) {
            hops.push(hop);
            site = self.wan_ends_of(hop)[0];
        }
        hops.push(2 * from);
        hops[start..].reverse();
        true
    }

    /// Returns the sites that one link joins to this one, each with that link.
    pub fn adjacent(&self, site: SiteIndex) -> impl ExactSizeIterator<Item = (SiteIndex, Hop)> {
        self.leaving[site].iter().map(|&hop| (self.wan_ends_of(hop)[1], self.hops[hop]))
    }

    /// Returns the latency of the longest route between two sites, with the longest access link at each end.
    pub fn span_seconds(&self) -> f64 {
        let farthest =
            |origin| self.search(origin, |_| true).into_iter().flatten().map(|arrival| arrival.nanos).max();
        let wan_nanos = (0..self.leaving.len()).filter_map(farthest).max().unwrap_or_default();
        let access =
            self.hops[..2 * self.site_of.len()].iter().map(|hop| hop.latency_seconds).fold(0.0, f64::max);
        wan_nanos as f64 / 1e9 + 2.0 * access
    }

    fn tree(&self, origin: SiteIndex) -> &[Option<Arrival>] {
        self.trees[origin].get_or_init(|| self.search(origin, |_| true))
    }

    /// Runs Dijkstra's search for the least latency. A tie goes to the route with the widest bottleneck.
    fn search(&self, origin: SiteIndex, is_open: impl Fn(HopIndex) -> bool) -> Vec<Option<Arrival>> {
        // Positive floats sort as their bits do.
        let rank = |arrival: &Arrival| (Reverse(arrival.nanos), arrival.narrowest_bps.to_bits());
        let start = Arrival { nanos: 0, narrowest_bps: f64::INFINITY, last_hop: None };
        let mut best = vec![None; self.leaving.len()];
        best[origin] = Some(start);
        let mut frontier = BinaryHeap::from([(rank(&start), Reverse(origin))]);
        while let Some((queued_rank, Reverse(site))) = frontier.pop() {
            let Some(here) = best[site].filter(|here| rank(here) == queued_rank) else { continue };
            for &hop in self.leaving[site].iter().filter(|&&hop| is_open(hop)) {
                let Hop { latency_seconds, bandwidth_bps, .. } = self.hops[hop];
                let next = Arrival {
                    nanos: here.nanos.saturating_add((latency_seconds * 1e9).round() as u64),
                    narrowest_bps: here.narrowest_bps.min(bandwidth_bps),

                    last_hop: Some(hop),
                };
                let to = self.wan_ends_of(hop)[1];
                if best[to].is_none_or(|known| rank(&next) > rank(&known)) {
                    best[to] = Some(next);
                    frontier.push((rank(&next), Reverse(to)));
                }
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_equally_fast_routes_the_wider_wins() {
        let link = |a, b, latency_seconds, bandwidth_bps| WanLink {
            ends: [a, b],
            hop: Hop { latency_seconds, bandwidth_bps, price_per_gb: 0.0 },
            reverse_bps: 7.0,
        };
        // As floats 0.1 + 0.2 is more than 0.3; as nanoseconds it is the same.
        let links = [link(0, 2, 0.3, 1e6), link(0, 1, 0.1, 1e9), link(1, 2, 0.2, 1e8)];
        let network = Network::new(4, [0, 2, 3].into_iter().map(|site| (site, Hop::default())), &links);
        let mut hops = Vec::new();
        assert!(network.route(0, 1, &mut hops));
        assert_eq!(hops, [0, 8, 10, 3]);
        assert_eq!(network.sites_between(0, 2), Some(vec![0, 1, 2]));
        assert_eq!(
            [(1, 2), (2, 1)].map(|(a, b)| network.hop_between(a, b).unwrap().bandwidth_bps),
            [1e8, 7.0]
        );
        assert!(!network.route(0, 2, &mut hops));
    }
}
