//! Plans together the pipelines that compete for a node or a link.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use weir_model::{
    pipeline::{bounds, template::site_of},
    scenario::{DEFAULT_MAX_UTILISATION, Placement, Scenario, cost::Evaluator},
    units::{show_bandwidth, show_bytes},
};
use weir_proto::v1 as pb;

use super::{
    allows, demand, is_free,
    order::{self, Step},
    scenario,
    topology::{Footprint, Resource, Tenant, Topology},
    view::{LEAST_CORES, View},
};

/// A group takes in this many pipelines at most, the nearest first. One that only looks for savings is smaller.
const MOST_MEMBERS: usize = 64;
const MOST_MEMBERS_TO_SAVE: usize = 16;
const MOST_NAMED: usize = 3;

/// This says how a neighbour can take part in a plan.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// Its slowest path may take this much longer.
    Free(f64),
    /// It has just moved, or is about to.
    Settling,
    Apart,
}

/// The first member is the one that the plan is made for.
pub struct Group {
    pub members: Vec<String>,
    pub request: pb::Scenario,
    /// The first member is late. Otherwise the plan has to pay.
    pub is_urgent: bool,
    pub has_settling_neighbour: bool,
    /// This many neighbours that compete with the members stay where they are.
    pub left_out: usize,
    scenario: Scenario,
    /// Each member has its range of the scenario's operators.
    ranges: Vec<Range<usize>>,
}

pub struct JointPlan {
    pub stages: Vec<Vec<Step>>,
    pub before: pb::Evaluation,
    pub after: pb::Evaluation,
}

/// Returns the resources in a view that a tenant may want and that could not take all of it.
fn contended<'a>(
    topology: &Topology<'a>,
    tenant: &Tenant<'a>,
    view: &View<'a>,
    share: f64,
    is_urgent: bool,
) -> Vec<Resource<'a>> {
    let Tenant { deployment, demand, footprint, hosts, .. } = tenant;
    let pipeline = &*deployment.pipeline;
    let free: Vec<_> =
        pipeline.operators.iter().filter(|own| is_free(pipeline, own, topology.state.catalog)).collect();
    let needs = || free.iter().filter_map(|own| demand.operators.get(own.name.as_str()));
    let (cores, bytes) =
        needs().fold((0.0, 0.0), |(cores, bytes), own| (cores + own.cores, bytes + own.memory_bytes));
    let bps = demand.flows.iter().map(|flow| 8.0 * flow.offered * flow.size_bytes).fold(0.0, f64::max);
    let is_near = |site: &str| is_urgent || hosts.values().any(|host| host.agent.site == site);
    let mut wanted: Vec<_> = footprint.iter().map(|(resource, amount)| (*resource, *amount)).collect();
    for &node in view.nodes.iter().filter(|node| is_near(topology.site_of(node))) {
        if free.iter().any(|operator| allows(pipeline, operator, topology.nodes[node].0)) {
            wanted.extend([
                (Resource::Cpu(node), cores / topology.speed(node)),
                (Resource::Memory(node), bytes),
            ]);
            wanted.extend([Resource::Uplink(node), Resource::Downlink(node)].map(|link| (link, bps)));
        }
    }
    for &from in view.sites.iter().filter(|site| !free.is_empty() && is_near(site)) {
        let others = topology.links.adjacent(from).filter(|to| view.sites.contains(to) && is_near(to));
        wanted.extend(others.map(|to| (Resource::Wan(from, to), bps)));
    }
    wanted.retain(|&(resource, amount)| {
        topology.load_beside(resource, &[tenant]) + amount >= topology.usable(resource, share)
    });
    wanted.into_iter().map(|(resource, _)| resource).collect()
}

impl Group {
    /// Gathers the leader's competitors, and theirs in turn. A plan may fill only `share` of the leader's fullest node.
    pub fn gather<'a>(
        topology: &Topology<'a>,
        leader: &Tenant<'a>,
        (is_urgent, share): (bool, f64),
        standing: impl Fn(&Tenant) -> Standing,
    ) -> Option<Group> {
        let terms = |tenant: &Tenant| {
            let (objective, prices, ..) = scenario::terms(topology.state, tenant.deployment);
            (tenant.deployment.advises(), (!is_urgent).then_some((objective, prices)))
        };
        let (mut members, mut view, mut own_nodes) = (vec![leader], View::default(), Vec::new());
        let mut standings = BTreeMap::from([(&leader.deployment.name, standing(leader))]);
        let most = if is_urgent { MOST_MEMBERS } else { MOST_MEMBERS_TO_SAVE };
        while let Some(&member) = members.get(own_nodes.len()) {
            let own = topology.view(member);
            let resources = contended(topology, member, &own, share, is_urgent);
            for other in resources.into_iter().flat_map(|resource| topology.users(resource)) {
                standings.entry(&other.deployment.name).or_insert_with(|| match standing(other) {
                    _ if other.deployment.has_engine() || terms(other) != terms(leader) => Standing::Apart,
                    free @ Standing::Free(_) if members.len() < most => (free, members.push(other)).0,
                    Standing::Free(_) => Standing::Apart,
                    other => other,
                });
            }
            (view.nodes, view.sites) = (&view.nodes | &own.nodes, &view.sites | &own.sites);
            // An instance must not go to the gateways that another factory's instance brings in.
            own_nodes.push(site_of(&member.deployment.pipeline).map(|_| own.nodes));
        }
        if members.len() == 1 && !is_urgent {
            return None;
        }
        let (mut request, mut ranges) =
            (scenario::begin(topology, &view, &members, DEFAULT_MAX_UTILISATION), Vec::new());
        (request.pause_budget_seconds, request.max_utilisation, request.restart_seconds) =
            (None, Some(DEFAULT_MAX_UTILISATION), 0.0);
        if let Some((fullest, _)) = topology.fullest_node(leader) {
            let withheld =
                topology.capacity(Resource::Cpu(fullest)) * (1.0 - share / DEFAULT_MAX_UTILISATION);
            let node = request.nodes.iter_mut().find(|node| node.name == fullest)?;
            node.cores = Some((node.cores() - withheld).max(LEAST_CORES));
        }
        for member in &members {
            let (first, prefix) = (request.operators.len(), format!("{}/", member.deployment.name));
            scenario::add_pipeline(&mut request, topology.state, member.deployment, member, &prefix).ok()?;
            ranges.push(first..request.operators.len());
        }
        let unbound = Scenario::new(&request).ok()?;
        let mut evaluator = Evaluator::new(&unbound);
        evaluator.cost(&unbound.current);
        for ((member, range), nodes) in members.iter().zip(&ranges).zip(&own_nodes) {
            let (.., budget, restart_seconds) = scenario::terms(topology.state, member.deployment);
            for index in range.clone() {
                let (operator, now) = (&mut request.operators[index], evaluator.seconds_through(index));
                if let (Some(ceiling), Standing::Free(slack)) =
                    (&mut operator.max_latency_seconds, standings[&member.deployment.name])
                {
                    *ceiling = ceiling.min(now + slack);
                }
                let budget = budget.map(|budget| budget - restart_seconds);
                keep_in_reach(&unbound, index, operator, (budget, nodes.as_ref()));
            }
        }
        let count = |wanted| standings.values().filter(|own| **own == wanted).count();
        Some(Group {
            members: members.iter().map(|member| member.deployment.name.to_string()).collect(),
            scenario: Scenario::new(&request).ok()?,
            request,
            is_urgent,
            has_settling_neighbour: count(Standing::Settling) > 0,
            left_out: count(Standing::Apart),
            ranges,
        })
    }

    pub fn has_a_choice(&self) -> bool {
        self.members.len() > 1 && self.scenario.operators.iter().any(|operator| operator.pin.is_none())
    }

    fn tenants<'a, 'b>(&self, topology: &'b Topology<'a>) -> Vec<&'b Tenant<'a>> {
        self.members.iter().map(|name| &topology.tenants[name.as_str()]).collect()
    }

    /// Reads a plan's placement. Its operators may have the members' names before theirs, or be the leader's alone.
    fn read(&self, plan: &pb::PlanResponse) -> Placement {
        let mut placement = self.scenario.current.clone();
        for pb::PlannedMove { operator, to, .. } in &plan.migrations {
            let find = |name: &str| self.scenario.graph.find(name);
            let found = find(operator).or_else(|| find(&format!("{}/{operator}", self.members[0])));
            if let Some((operator, to)) = found.zip(self.scenario.fleet.node(to)) {
                placement[operator] = Some(to);
            }
        }
        placement
    }

    fn steps(&self, placement: &Placement) -> Vec<Step> {
        let Scenario { current, fleet, graph, .. } = &self.scenario;
        let step = |(member, range): (usize, &Range<usize>)| {
            let planned = |index: usize| {
                let (from, to) = current[index].zip(placement[index]).filter(|(from, to)| from != to)?;
                Some(pb::PlannedMove {
                    operator: graph.names[index][self.members[member].len() + 1..].to_owned(),
                    from: fleet.nodes[from].name.clone(),
                    to: fleet.nodes[to].name.clone(),
                    pause_seconds: Some(self.scenario.pause_seconds(index, to))
                        .filter(|seconds| seconds.is_finite()),
                })
            };
            (member, range.clone().filter_map(planned).collect::<Vec<_>>())
        };
        self.ranges.iter().enumerate().map(step).filter(|(_, moves)| !moves.is_empty()).collect()
    }

    fn without(&self, placement: &Placement, member: usize) -> Placement {
        let (mut rest, range) = (placement.clone(), self.ranges[member].clone());
        rest[range.clone()].copy_from_slice(&self.scenario.current[range]);
        rest
    }

    /// Keeps of a plan only the moves that need each other, and orders them. Returns `None` if the rest would not
    /// relieve the leader, or would break something that holds now.
    pub fn settle(&self, topology: &Topology, plan: &pb::PlanResponse) -> Option<JointPlan> {
        let (tenants, share) = (self.tenants(topology), self.scenario.max_utilisation);
        let (mut placement, before) = (self.read(plan), self.scenario.evaluate(&self.scenario.current));
        let is_leader_s = |name: &String| {
            self.scenario.graph.find(name).is_some_and(|index| self.ranges[0].contains(&index))
        };
        let is_tolerable = |new: &pb::Violation| {
            let is_same = |old: &pb::Violation| {
                (old.kind, &old.subject) == (new.kind, &new.subject) && old.short_by >= new.short_by
            };
            before.violations.iter().any(is_same) && !new.operators.iter().any(is_leader_s)
        };
        let faults = |placement: &Placement| {
            let violations = self.scenario.evaluate(placement).violations;
            violations.iter().all(is_tolerable).then_some(violations.len())
        };
        let most_faults = faults(&placement)?;
        // A move that pays on its own is left to its pipeline, which weighs it by its own measure.
        let is_idle = |placement: &Placement, member: usize| {
            let alone = (0..self.members.len())
                .filter(|other| *other != member)
                .fold(placement.clone(), |rest, other| self.without(&rest, other));
            let needs_room =
                || !self.is_urgent && faults(&alone).is_none_or(|count| count > before.violations.len());
            faults(&self.without(placement, member)).is_some_and(|count| count <= most_faults)
                && !needs_room()
        };
        while let Some((member, _)) =
            self.steps(&placement).into_iter().rev().find(|(member, _)| is_idle(&placement, *member))
        {
            placement = self.without(&placement, member);
        }
        let steps = self.steps(&placement);
        let is_within_limit = |step: &Step| {
            let (tenant, most) =
                (tenants[step.0], f64::from(*bounds(&tenants[step.0].deployment.pipeline).end()) / 1e3);
            let fits = |(resource, cores): (Resource, f64)| {
                !matches!(resource, Resource::Cpu(_))
                    || cores < DEFAULT_MAX_UTILISATION * most
                    || Some(&cores) <= tenant.footprint.get(&resource)
            };
            footprint_after(topology, tenant, &step.1).into_iter().all(fits)
        };
        (!steps.is_empty() && steps.iter().all(is_within_limit)).then_some(())?;
        let after = self.scenario.evaluate(&placement);
        Some(JointPlan { stages: order::stages(topology, &tenants, share, steps)?, before, after })
    }

    /// Says what the leader lacks under the best plan that was found, which may be its own. Returns `None` if neither
    /// a node nor a link is overfull, there or now.
    pub fn shortage(&self, topology: &Topology, plan: &pb::PlanResponse) -> Option<String> {
        let (tenants, share) = (self.tenants(topology), self.scenario.max_utilisation);
        let lacks = |steps: Vec<Step>| {
            let mut footprints: Vec<_> = tenants.iter().map(|tenant| tenant.footprint.clone()).collect();
            steps.iter().for_each(|(member, moves)| {
                footprints[*member] = footprint_after(topology, tenants[*member], moves)
            });
            let lack = |resource: &Resource| {
                let load = topology.load_beside(*resource, &tenants)
                    + footprints.iter().filter_map(|own| own.get(resource)).sum::<f64>();
                let missing = load * topology.capacity(*resource) / topology.usable(*resource, share)
                    - topology.capacity(*resource);
                (missing > 0.0).then(|| describe(*resource, missing))
            };
            let all: BTreeMap<_, _> = footprints.iter().flatten().collect();
            let lacks: Vec<_> = all.into_keys().filter_map(lack).take(MOST_NAMED).collect();
            (!lacks.is_empty()).then(|| lacks.join(", and "))
        };
        let now = lacks(Vec::new())?;
        let barred = "making room would overstep a pipeline's objective, its `cpu_limit` or a node's memory";
        Some(lacks(self.steps(&self.read(plan))).unwrap_or(format!("{now}, since {barred}")))
    }
}

pub fn footprint_after<'a>(
    topology: &Topology<'a>,
    tenant: &Tenant<'a>,
    moves: &[pb::PlannedMove],
) -> Footprint<'a> {
    let moves = moves.iter().map(|one| (one.operator.as_str(), one.to.as_str()));
    topology.footprint(tenant, &demand::moved(topology.state, &tenant.hosts, moves))
}

/// Each pipeline has its own budget for pauses and its own nodes, and a scenario has one of each. So an operator is
/// allowed just the nodes in reach.
fn keep_in_reach(
    scenario: &Scenario,
    index: usize,
    operator: &mut pb::Operator,
    (budget, nodes): (Option<f64>, Option<&BTreeSet<&str>>),
) {
    if !operator.pin.is_empty() || (budget.is_none() && nodes.is_none()) {
        return;
    }
    let is_in_reach = |&node: &usize| {
        let stays = scenario.current[index] == Some(node);
        stays
            || (scenario.permits(index, node)
                && nodes.is_none_or(|nodes| nodes.contains(scenario.fleet.nodes[node].name.as_str()))
                && budget.is_none_or(|budget| budget > 0.0 && scenario.pause_seconds(index, node) <= budget))
    };
    operator.allow = (0..scenario.fleet.nodes.len())
        .filter(is_in_reach)
        .map(|node| scenario.fleet.nodes[node].name.clone())
        .collect();
}

fn describe(resource: Resource, missing: f64) -> String {
    match resource {
        Resource::Cpu(node) => format!("{node} lacks {}m of CPU", (1e3 * missing).ceil()),
        Resource::Memory(node) => format!("{node} lacks {} of memory", show_bytes(missing)),
        link => format!("{} lacks {}", name_of_link(link), show_bandwidth(missing)),
    }
}

pub fn name_of_link(link: Resource) -> String {
    match link {
        Resource::Uplink(node) => format!("the link from {node}"),
        Resource::Downlink(node) => format!("the link to {node}"),
        Resource::Wan(from, to) => format!("the link from {from} to {to}"),
        _ => String::new(),
    }
}
