//! Accounts for what pipelines take, beside what they would have taken had nothing steered them.

use std::collections::{BTreeMap, HashMap};

use weir_model::{pipeline::bounds, scenario::SECONDS_PER_MONTH};
use weir_proto::v1 as pb;

use crate::{
    placement::{
        demand::{self, Hosts},
        topology::{Footprint, Resource, Tenant, Topology},
    },
    policy::{pipeline_round::PipelineRound, round::Round},
};

/// A static limit is sized so that the peak fills this share of it.
const UTILISATION_AT_PEAK: f64 = 0.8;

/// An entry sums up some intervals of one pipeline. This is a stored format.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Entry {
    #[prost(double, tag = "1")]
    seconds: f64,
    #[prost(double, tag = "2")]
    advised_seconds: f64,
    #[prost(double, tag = "3")]
    cpu_used_core_seconds: f64,
    /// This is the highest static limit that any interval would have needed. It stands for the baseline's CPU.
    #[prost(double, tag = "4")]
    static_cores: f64,
    #[prost(message, required, tag = "5")]
    actual: pb::Usage,
    #[prost(message, required, tag = "6")]
    baseline: pb::Usage,
    #[prost(message, required, tag = "7")]
    advised: pb::Usage,
}

fn add(sum: &mut pb::Usage, more: &pb::Usage) {
    sum.cpu_reserved_core_seconds += more.cpu_reserved_core_seconds;
    sum.wan_bytes += more.wan_bytes;
    sum.usd += more.usd;
    sum.on_time_seconds += more.on_time_seconds;
}

impl Entry {
    pub fn add(&mut self, more: &Entry) {
        self.seconds += more.seconds;
        self.advised_seconds += more.advised_seconds;
        self.cpu_used_core_seconds += more.cpu_used_core_seconds;
        self.static_cores = self.static_cores.max(more.static_cores);
        add(&mut self.actual, &more.actual);
        add(&mut self.baseline, &more.baseline);
        add(&mut self.advised, &more.advised);
    }

    /// Adds to running totals. Their baseline is sized for the peak so far, since a counter cannot change its past.
    pub fn count(&mut self, more: &Entry) {
        self.add(more);
        self.baseline.cpu_reserved_core_seconds += self.static_cores * more.seconds;
    }

    pub fn counters(&self, pipeline: &str) -> pb::Savings {
        pb::Savings { baseline: Some(self.baseline), ..self.savings(pipeline) }
    }

    pub fn savings(&self, pipeline: &str) -> pb::Savings {
        pb::Savings {
            pipeline: pipeline.to_owned(),
            seconds: self.seconds,
            actual: Some(self.actual),
            baseline: Some(pb::Usage {
                cpu_reserved_core_seconds: self.static_cores * self.seconds,
                ..self.baseline
            }),
            advised: (self.advised_seconds > 0.0).then_some(self.advised),
            cpu_used_core_seconds: self.cpu_used_core_seconds,
        }
    }
}

pub fn total(all: &[pb::Savings]) -> pb::Savings {
    let sum = |usage: fn(&pb::Savings) -> Option<pb::Usage>| {
        let mut sum = pb::Usage::default();
        all.iter().filter_map(usage).for_each(|own| add(&mut sum, &own));
        Some(sum)
    };
    pb::Savings {
        pipeline: String::new(),
        seconds: all.iter().fold(0.0, |sum, own| sum + own.seconds),
        actual: sum(|own| own.actual),
        baseline: sum(|own| own.baseline),
        advised: sum(|own| own.advised.or(own.actual))
            .filter(|_| all.iter().any(|own| own.advised.is_some())),
        cpu_used_core_seconds: all.iter().fold(0.0, |sum, own| sum + own.cpu_used_core_seconds),
    }
}

/// A world is the fleet with every tenant in some placement, under the present load.
struct World<'a, 'b> {
    topology: &'b Topology<'a>,
    tenants: BTreeMap<&'a str, (Hosts<'a>, Footprint<'a>)>,
    loads: HashMap<Resource<'a>, f64>,
}

/// Returns an entry for each pipeline that was measured in a round's interval, which lasted so many `seconds`.
pub fn account(round: &Round, seconds: f64) -> Vec<(String, Entry)> {
    let Some(topology) = &round.topology else { return Vec::new() };
    let now = World::new(topology, |tenant| tenant.hosts.clone());
    let first = World::new(topology, |tenant| {
        let origins = tenant
            .deployment
            .operators
            .iter()
            .map(|(name, owner)| (name.as_str(), owner.started_on().as_str()));
        demand::moved(topology.state, &tenant.hosts, origins)
    });
    let advised = round.cases.iter().any(|case| case.deployment.advises()).then(|| {
        World::new(topology, |tenant| {
            let case = round.case(&tenant.deployment.name).filter(|case| case.deployment.advises());
            demand::moved(
                topology.state,
                &tenant.hosts,
                case.into_iter().flat_map(|case| round.advised_moves(case)),
            )
        })
    });
    let entry = |case: &PipelineRound| {
        let (name, figures) = (case.deployment.name.as_str(), case.figures?);
        let tenant = topology.tenants.get(name)?;
        let workers = || crate::health::workers(case.deployment, tenant.metrics);
        // An engine's worker may have no limit, and then takes what it uses.
        let granted = |own: &pb::WorkerMetrics| {
            let limits = [own.mean_limit_millicores, own.limit_millicores.into()];
            limits.into_iter().find(|limit| *limit > 0.0).unwrap_or(own.used_millicores)
        };
        let reserved = workers().map(granted).sum::<f64>();
        let usage = |world: &World<'_, '_>, millicores: f64, is_on_time: bool| {
            let (wan, usd) = world.traffic(name);
            pb::Usage {
                cpu_reserved_core_seconds: millicores / 1e3 * seconds,
                wan_bytes: wan * seconds,
                usd: usd * seconds / SECONDS_PER_MONTH,
                on_time_seconds: if is_on_time { seconds } else { 0.0 },
            }
        };
        let actual = usage(&now, reserved, !figures.late());
        let tuned = case
            .inputs
            .tuned
            .iter()
            .flat_map(|tuned| &tuned.limits)
            .map(|limit| f64::from(limit.millicores))
            .reduce(|a, b| a + b);
        let advised = advised.as_ref().filter(|_| case.deployment.advises());
        let (least, most) = bounds(&case.deployment.pipeline).into_inner();
        let static_limit = |(resource, cores): (&Resource, &f64)| {
            // What a start or a move takes is no peak of the load.
            let peak = if case.is_cooling_down() { 0.0 } else { cores / UTILISATION_AT_PEAK };
            peak.clamp(f64::from(least) / 1e3, f64::from(most) / 1e3).min(topology.capacity(*resource))
        };
        let nodes = first.tenants[name].1.iter().filter(|(resource, _)| matches!(resource, Resource::Cpu(_)));
        let entry = Entry {
            seconds,
            advised_seconds: advised.map_or(0.0, |_| seconds),
            cpu_used_core_seconds: figures.used_millicores() / 1e3 * seconds,
            static_cores: nodes.map(static_limit).sum(),
            actual,
            baseline: usage(&first, 0.0, first.is_on_time(name, &now, &figures)),
            advised: advised.map_or(actual, |world| {
                usage(world, tuned.unwrap_or(reserved), world.is_on_time(name, &now, &figures))
            }),
        };
        Some((name.to_owned(), entry))
    };
    round.cases.iter().filter_map(entry).collect()
}

impl<'a, 'b> World<'a, 'b> {
    fn new(topology: &'b Topology<'a>, place: impl Fn(&Tenant<'a>) -> Hosts<'a>) -> Self {
        let mut world = World { topology, tenants: BTreeMap::new(), loads: HashMap::new() };
        for (&name, tenant) in &topology.tenants {
            let hosts = place(tenant);
            let footprint = topology.footprint(tenant, &hosts);
            footprint
                .iter()
                .for_each(|(resource, amount)| *world.loads.entry(*resource).or_default() += amount);
            world.tenants.insert(name, (hosts, footprint));
        }
        world
    }

    /// Returns the bytes that a tenant sends between sites each second, and what they cost a month.
    fn traffic(&self, name: &str) -> (f64, f64) {
        let (Tenant { demand, prices, .. }, (hosts, footprint)) =
            (&self.topology.tenants[name], &self.tenants[name]);
        let (links, mut wan) = (&self.topology.links, 0.0);
        // Each pays for the hub by its share of the messages.
        let all = self.loads.get(&Resource::Hub).filter(|all| **all > 0.0);
        let mut usd =
            footprint.get(&Resource::Hub).zip(all).map_or(0.0, |(own, all)| prices.for_hub(*all) * own / all);
        for (flow, from, to) in
            demand.crossings(hosts).filter(|(_, from, to)| from.agent.site != to.agent.site)
        {
            let (bytes, route) =
                (flow.served * flow.size_bytes, links.route(&from.agent.site, &to.agent.site));
            let price_per_gb: f64 =
                route.into_iter().filter_map(|(a, b)| links.wan(a, b)).map(|link| link.price_per_gb).sum();
            wan += bytes;
            usd += bytes * price_per_gb * SECONDS_PER_MONTH / 1e9;
            if self.topology.is_billed(from, to) {
                usd += prices.for_stream(prices.messages_per_second(flow.served, flow.size_bytes));
            }
        }
        (wan, usd)
    }

    /// Returns the latency of the links on a tenant's slowest path.
    fn path_seconds(&self, name: &str) -> f64 {
        let (demand, (hosts, _)) = (&self.topology.tenants[name].demand, &self.tenants[name]);
        let latency = |(flow, from, to): (&demand::Flow<'a>, _, _)| {
            ((flow.from, flow.to), self.topology.links.latency_seconds(from, to))
        };
        let (latencies, mut arrivals): (HashMap<_, _>, HashMap<&str, f64>) =
            (demand.crossings(hosts).map(latency).collect(), HashMap::new());
        let mut relax = |flow: &demand::Flow<'a>| {
            let through = arrivals.get(flow.from).unwrap_or(&0.0)
                + latencies.get(&(flow.from, flow.to)).unwrap_or(&0.0);
            (through > *arrivals.get(flow.to).unwrap_or(&0.0))
                .then(|| arrivals.insert(flow.to, through))
                .is_some()
        };
        // Streams form no cycle, so this ends.
        while demand.flows.iter().filter(|flow| relax(flow)).count() > 0 {}
        arrivals.into_values().fold(0.0, f64::max)
    }

    /// Models whether a tenant with limits to spare would be on time here, from how it does `now`.
    fn is_on_time(&self, name: &str, now: &World, figures: &pb::Figures) -> bool {
        let (footprint, objective) = (&self.tenants[name].1, figures.objective_seconds());
        let fits = footprint.keys().all(|resource| self.loads[resource] <= self.topology.capacity(*resource));
        if !figures.late() {
            let is_as_now = footprint.keys().all(|resource| now.load(resource) >= self.loads[resource]);
            return (fits || is_as_now)
                && figures.p95_seconds() + self.path_seconds(name) - now.path_seconds(name) <= objective;
        }
        // Lateness that neither a limit nor the placement explains would be there all the same.
        let is_throttled =
            self.topology.tenants[name].metrics.workers.iter().any(|worker| worker.throttled_share > 0.01);
        let differs = footprint.keys().any(|resource| now.load(resource) != self.loads[resource]);
        fits && (is_throttled || differs) && self.path_seconds(name) < objective
    }

    fn load(&self, resource: &Resource<'a>) -> f64 {
        self.loads.get(resource).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_peak_resizes_a_report_s_baseline_but_not_the_past_of_a_counter() {
        let mut sum = Entry::default();
        for (seconds, static_cores) in [(1000.0, 1.0), (10.0, 2.0), (10.0, 1.0)] {
            sum.count(&Entry { seconds, static_cores, ..Entry::default() });
        }
        let cpu = |own: pb::Savings| own.baseline.unwrap().cpu_reserved_core_seconds;
        assert_eq!([sum.savings("p"), sum.counters("p")].map(cpu), [2040.0, 1040.0]);
    }
}
