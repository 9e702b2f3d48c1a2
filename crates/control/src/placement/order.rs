//! Puts the moves of several pipelines in an order that makes room before it takes it.

use std::collections::HashMap;

use weir_proto::v1 as pb;

use super::{
    demand::{self, Hosts},
    topology::{Footprint, Resource, Tenant, Topology, increases},
};

/// A step is some moves of one pipeline, which is given by its place among the tenants.
pub type Step = (usize, Vec<pb::PlannedMove>);

struct Progress<'a, 'b> {
    topology: &'b Topology<'a>,
    tenants: &'b [&'b Tenant<'a>],
    share: f64,
    hosts: Vec<Hosts<'a>>,
    footprints: Vec<Footprint<'a>>,
    /// This is how each load differs from the measured one by now.
    changes: HashMap<Resource<'a>, f64>,
}

/// Returns stages, of which each begins when the one before has ended. A cycle is broken by overfilling some CPU or
/// link for a moment. Memory cannot be overfilled, so there may be no order.
pub fn stages<'a>(
    topology: &Topology<'a>,
    tenants: &[&Tenant<'a>],
    share: f64,
    mut left: Vec<Step>,
) -> Option<Vec<Vec<Step>>> {
    let (hosts, footprints) = tenants.iter().map(|own| (own.hosts.clone(), own.footprint.clone())).unzip();
    let mut progress = Progress { topology, tenants, share, hosts, footprints, changes: HashMap::new() };
    let mut stages = Vec::new();
    while !left.is_empty() {
        let (mut stage, mut taken) = (Vec::new(), HashMap::new());
        for step in &left {
            if progress.excess(step, &taken) == 0.0 {
                progress
                    .increases(step)
                    .into_iter()
                    .for_each(|(resource, more)| *taken.entry(resource).or_default() += more);
                stage.push(step.clone());
            }
        }
        if stage.is_empty() {
            let singly =
                left.iter().flat_map(|(tenant, moves)| moves.iter().map(|one| (*tenant, vec![one.clone()])));
            let rated = left.iter().cloned().chain(singly).map(|step| (progress.excess(&step, &taken), step));
            stage.push(rated.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|(excess, _)| excess.is_finite())?.1);
        }
        for step @ (tenant, made) in &stage {
            progress.take(step);
            left.iter_mut()
                .filter(|(other, _)| other == tenant)
                .for_each(|(_, moves)| moves.retain(|one| !made.contains(one)));
        }
        left.retain(|(_, moves)| !moves.is_empty());
        stages.push(stage);
    }
    Some(stages)
}

impl<'a> Progress<'a, '_> {
    fn after(&self, (tenant, moves): &Step) -> (Hosts<'a>, Footprint<'a>) {
        let moves = moves.iter().map(|one| (one.operator.as_str(), one.to.as_str()));
        let hosts = demand::moved(self.topology.state, &self.hosts[*tenant], moves);
        let footprint = self.topology.footprint(self.tenants[*tenant], &hosts);
        (hosts, footprint)
    }

    fn increases(&self, step: &Step) -> Vec<(Resource<'a>, f64)> {
        increases(&self.footprints[step.0], &self.after(step).1).collect()
    }

    /// Sums by what share the step overfills the resources that it takes more of, beside what others have `taken`.
    fn excess(&self, step: &Step, taken: &HashMap<Resource<'a>, f64>) -> f64 {
        let of = |(resource, more): (Resource<'a>, f64)| {
            let others: f64 =
                [&self.changes, taken].into_iter().filter_map(|amounts| amounts.get(&resource)).sum();
            let excess = (self.topology.load(resource) + others + more)
                / self.topology.usable(resource, self.share)
                - 1.0;
            if excess > 0.0 && matches!(resource, Resource::Memory(_)) {
                f64::INFINITY
            } else {
                excess.max(0.0)
            }
        };
        self.increases(step).into_iter().map(of).sum()
    }

    fn take(&mut self, step: &Step) {
        let (hosts, after) = self.after(step);
        let before = std::mem::replace(&mut self.footprints[step.0], after.clone());
        self.hosts[step.0] = hosts;
        let changes =
            after.into_iter().chain(before.into_iter().map(|(resource, amount)| (resource, -amount)));
        changes.for_each(|(resource, amount)| *self.changes.entry(resource).or_default() += amount);
    }
}
