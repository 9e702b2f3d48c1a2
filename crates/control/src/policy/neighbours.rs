//! A round's steps for a pipeline that its own plan has not helped, and whose neighbours may be in its way.

use weir_model::scenario::DEFAULT_MAX_UTILISATION;
use weir_proto::v1::{self as pb, joint_inputs::Outcome};

use super::{
    NoMoveReason, PATIENCE,
    programme::{self, Programme},
    round::{Planned, Round},
    worth::{self, LATENCY_HEADROOM},
};
use crate::placement::{
    joint::{Group, JointPlan, Standing, footprint_after, name_of_link},
    topology::{Resource, Tenant, Topology, increases},
};

/// Pipelines that are on time are planned with their neighbours once in this many intervals.
const ROUTINE_INTERVALS: u64 = 8;
/// A node that the tuner finds full must lose at least the rest of this share of its load.
const RELIEF: f64 = 0.9;
/// A plan waits this many intervals for a link that has never been measured, since an older agent cannot probe.
const LONGEST_PROBE: u32 = PATIENCE + 3;

impl<'a> Round<'a> {
    /// Returns the group to plan a pipeline with, and the request if the planner is needed. `alone` is its own plan.
    pub fn joint_request(
        &mut self,
        index: usize,
        alone: &Planned,
    ) -> Option<(Group, Option<pb::PlanRequest>)> {
        let (case, topology) = (&self.cases[index], self.topology.as_ref()?);
        let watched =
            std::mem::take(&mut self.notes.entry(case.deployment.uid.clone()).or_default().joint_intervals);
        let (health, tenant) =
            (case.health.as_ref().ok()?, topology.tenants.get(case.deployment.name.as_str())?);
        let hold = match alone {
            Ok((_, plan)) => worth::worth_it(case.deployment, health, plan).err()?,
            Err(NoMoveReason::NothingMovable) if case.is_settled() => NoMoveReason::NothingMovable,
            Err(_) => return None,
        };
        let (utilisation, mut share) =
            (topology.fullest_node(tenant).map_or(0.0, |(_, own)| own), DEFAULT_MAX_UTILISATION);
        if health.late && case.diagnosis.obstacle() == pb::Obstacle::NodeFull {
            share = share.min(RELIEF * utilisation).max(0.5);
        }
        let is_full =
            |&own: &Resource<'a>| topology.load(own) >= topology.usable(own, DEFAULT_MAX_UTILISATION);
        let is_overfull = utilisation >= share || tenant.footprint.keys().any(is_full);
        let is_urgent = health.late && (is_overfull || matches!(hold, NoMoveReason::NothingFits(_)));
        let turn = self.notes[&case.deployment.uid].turns.wrapping_add(index as u64);
        let has_turn = (watched > 0 || turn.is_multiple_of(ROUTINE_INTERVALS))
            && !self.grouped.contains(case.deployment.name.as_str());
        if !is_urgent && (!has_turn || hold == NoMoveReason::NothingMovable) {
            return None;
        }
        let group = Group::gather(topology, tenant, (is_urgent, share), |other| self.standing(other))?;
        self.notes.get_mut(&case.deployment.uid)?.watched = watched;
        self.grouped.extend(group.members.iter().cloned());
        let request = group.has_a_choice().then(|| self.request_for(group.request.clone()));
        Some((group, request))
    }

    fn standing(&self, tenant: &Tenant) -> Standing {
        let Some(case) = self.case(&tenant.deployment.name) else { return Standing::Apart };
        match &case.health {
            _ if tenant.is_booked || self.programmes.iter().any(|own| own.moves(&tenant.deployment.name)) => {
                Standing::Settling
            }
            Err(NoMoveReason::Moving) => Standing::Settling,
            Ok(_) if case.is_cooling_down() => Standing::Settling,
            Ok(health) if tenant.metrics.operators.iter().all(|own| own.offered_per_second.is_some()) => {
                match &health.worst {
                    Some((objective, p95)) if !health.late => {
                        Standing::Free((LATENCY_HEADROOM * objective.seconds - p95).max(0.05 * p95))
                    }
                    _ => Standing::Free(f64::INFINITY),
                }
            }
            _ => Standing::Apart,
        }
    }

    /// Decides what to do about a group's plan. Without one, `plan` is the pipeline's own, or has no moves.
    pub fn settle_joint(&mut self, index: usize, group: &Group, plan: &pb::PlanResponse) {
        let (Some(topology), deployment) = (&self.topology, self.cases[index].deployment) else { return };
        // All members get the same reason, so it names none of them if they are of several teams.
        let is_one_team =
            group.members.iter().all(|name| self.state.deployments[name].team() == deployment.team());
        let called = |name: &str| if is_one_team { format!("`{name}`") } else { "a pipeline".to_owned() };
        let names: Vec<String> = group.members.iter().map(|name| called(name)).collect();
        let worthwhile = |found: JointPlan| {
            let moved = found.stages.iter().flatten().count() as f64 / group.members.len() as f64;
            let why = match group.is_urgent {
                true => format!("{} is late, and cannot be helped alone", called(&deployment.name)),
                false => {
                    worth::saving(deployment, true, [&found.before, &found.after], moved.min(1.0)).ok()?
                }
            };
            Some((format!("{why}; planned together, {}", programme::outline(&names, &found)), found))
        };
        let found = group.has_a_choice().then(|| group.settle(topology, plan)).flatten().and_then(worthwhile);
        let Some((reason, found)) = found else {
            let outcome = group
                .shortage(topology, plan)
                .filter(|_| group.is_urgent)
                .map(|lacks| shortage(group, lacks));
            return self.cases[index].inputs.joint =
                outcome.map(|outcome| pb::JointInputs { outcome: Some(outcome) });
        };
        let steps = found
            .stages
            .iter()
            .flatten()
            .map(|(member, moves)| (group.members[*member].as_str(), &moves[..]));
        let watched = self.notes[&deployment.uid].watched + 1;
        let unprobed = unprobed(topology, steps, watched, &mut self.probes);
        let outcome = if watched < PATIENCE || !unprobed.is_empty() {
            self.notes.entry(deployment.uid.clone()).or_default().joint_intervals = watched;
            Outcome::Waits("a plan with its neighbours was found, and is taken if it stays good".to_owned())
        } else {
            self.programmes.push(Programme::new(self.state, &group.members, found, reason));
            return self.follow(self.programmes.len() - 1);
        };
        // Advice and savings are no news until they are decided.
        self.cases[index].inputs.joint =
            group.is_urgent.then_some(pb::JointInputs { outcome: Some(outcome) });
    }

    /// Books a programme's room, and tells its pipelines their parts.
    pub(super) fn follow(&mut self, programme: usize) {
        let programme = &self.programmes[programme];
        self.topology.iter_mut().for_each(|topology| programme.book(topology));
        for name in programme.pipelines() {
            if let Ok(index) =
                self.cases.binary_search_by_key(&name.as_str(), |case| case.deployment.name.as_str())
            {
                self.cases[index].inputs.joint =
                    Some(pb::JointInputs { outcome: Some(programme.part_of(name)) });
            }
        }
    }

    /// Notes the links that a pipeline's own plan relies on and that are yet to be probed.
    pub(super) fn check_links(&mut self, index: usize, plan: &pb::PlanResponse) {
        let (case, Some(topology)) = (&mut self.cases[index], &self.topology) else { return };
        if case.health.as_ref().is_ok_and(|health| worth::worth_it(case.deployment, health, plan).is_ok()) {
            let steps = [(case.deployment.name.as_str(), &plan.migrations[..])];
            case.inputs.unprobed = unprobed(topology, steps, case.gainful_intervals() + 1, &mut self.probes);
        }
    }
}

fn shortage(group: &Group, lacks: String) -> Outcome {
    if group.has_settling_neighbour {
        return Outcome::Waits(format!(
            "{lacks}, and a neighbour has not run long enough where it is to be moved"
        ));
    }
    let count =
        |number: usize| if number == 1 { "1 neighbour".to_owned() } else { format!("{number} neighbours") };
    let with = (group.members.len() > 1).then(|| format!(" with {}", count(group.members.len() - 1)));
    let apart = (group.left_out > 0).then(|| format!(" ({} could not take part)", count(group.left_out)));
    Outcome::Shortage(format!(
        "in the best plan{}, {lacks}{}",
        with.unwrap_or_default(),
        apart.unwrap_or_default()
    ))
}

/// Asks for a probe of each link that these moves put more traffic on and that is not known. Returns those that the
/// moves must wait for, after they have been wanted for so many `intervals`.
fn unprobed<'a, 'b>(
    topology: &Topology<'a>,
    steps: impl IntoIterator<Item = (&'b str, &'b [pb::PlannedMove])>,
    intervals: u32,
    probes: &mut std::collections::BTreeSet<(&'a str, &'a str)>,
) -> Vec<String> {
    let mut awaited = Vec::new();
    for (tenant, moves) in
        steps.into_iter().filter_map(|(name, moves)| Some((topology.tenants.get(name)?, moves)))
    {
        for (link, more) in increases(&tenant.footprint, &footprint_after(topology, tenant, moves)) {
            let Some(channel) = topology.channel(link).filter(|own| !own.is_known() && own.prober.is_some())
            else {
                continue;
            };
            probes.extend(channel.prober);
            if intervals < LONGEST_PROBE
                || channel.was_below((topology.load(link) + more) / DEFAULT_MAX_UTILISATION)
            {
                awaited.push(name_of_link(link));
            }
        }
    }
    awaited
}
