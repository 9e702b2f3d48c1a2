//! Drives the analyzer's rounds, with the tuner and the planner called in place of their services.

use std::time::{Duration, SystemTime};

use weir_control::{
    limits,
    policy::{
        NoMoveReason,
        review::{self, Reviews},
        round::{Memory, Round, enact},
    },
    state::{Deployment, Move, State},
};
use weir_model::{
    Problems,
    ids::{Epoch, NodeName, PipelineName},
};
use weir_proto::v1 as pb;
use weir_tuner::Tuner;

use crate::{Outcome, Simulation, world::World};

pub(crate) fn run(simulation: &Simulation, tuning: pb::Tuning) -> Result<Outcome, Problems> {
    let Simulation { scenario, settings, .. } = simulation;
    let (mut world, mut state) = (World::new(simulation), simulation.state.clone());
    let (tuner, mut memory, mut outcome) = (Tuner::new(tuning), Memory::default(), Outcome::new(simulation));
    let mut reviews = Reviews::default();
    for interval in 0..simulation.intervals() {
        world.run_interval();
        let snapshot = world.snapshot()?;
        outcome.record(simulation, &state, &snapshot);

        let now = SystemTime::UNIX_EPOCH + Duration::from_secs_f64(world.now);
        review::forgive(&mut state, now);
        let mut round =
            memory.begin(&state, (&scenario.fleet, scenario.overheads.into()), Ok(&snapshot), interval);
        let request = round.tune_request(settings.interval);
        let request =
            request.map(|request| if settings.tuner_only { only_required_fields(request) } else { request });
        let tuned = request.map(|request| tuner.tune(&request)).transpose()?.unwrap_or_default();
        let decisions = if settings.tuner_only {
            to_the_letter(&state, tuned)
        } else {
            decide(&mut round, &tuned, &mut reviews)
        };
        for decision in decisions
            .into_iter()
            .filter(|decision| decision.outcome() == pb::Outcome::InProgress || decision.finding.is_some())
        {
            carry_out(&mut state, &mut world, &decision, now);
            let decision = pb::Decision { id: outcome.decisions.len() as u64 + 1, ..decision };
            if !decision.migrations.is_empty() {
                reviews.add(decision.clone());
            }
            outcome.decisions.push((world.now, pb::Decision { plan: None, ..decision }));
        }
        limits::settle(&mut state);
        world.converge(&state);
    }
    Ok(Outcome { wan_bytes_per_second: world.counts.wan_bytes / world.now, ..outcome })
}

fn decide(round: &mut Round, tuned: &pb::TuneResponse, reviews: &mut Reviews) -> Vec<pb::Decision> {
    let mut decisions: Vec<_> = (0..round.cases.len()).filter_map(|case| round.limits(case, tuned)).collect();
    decisions.extend(reviews.step(round).into_iter().filter_map(|reviewed| Some(reviewed.undo?.0)));
    for case in round.due() {
        let refused = |problems: Problems| NoMoveReason::Unavailable(problems.to_string());
        let planned = round.plan_request(case).and_then(|request| {
            weir_planner::plan_untimed(&request).map(|plan| (request, plan)).map_err(refused)
        });
        if let Some((group, request)) = round.joint_request(case, &planned) {
            let together = request.and_then(|request| weir_planner::plan_untimed(&request).ok());
            let alone = || planned.clone().map(|(_, plan)| plan).unwrap_or_default();
            round.settle_joint(case, &group, &together.unwrap_or_else(alone));
        }
        decisions.extend(round.conclude(case, planned));
    }
    decisions
}

fn only_required_fields(request: pb::TuneRequest) -> pb::TuneRequest {
    let worker = |pb::TuneWorker { node, limit_millicores, used_millicores, backlog_events, .. }| {
        pb::TuneWorker { node, limit_millicores, used_millicores, backlog_events, ..Default::default() }
    };
    let pipeline = |pb::TunePipeline { name, slo_p95_ms, p95_ms, events_per_second, workers, .. }| {
        let workers = Vec::into_iter(workers).map(worker).collect();
        pb::TunePipeline { name, slo_p95_ms, p95_ms, events_per_second, workers, ..Default::default() }
    };
    pb::TuneRequest { pipelines: request.pipelines.into_iter().map(pipeline).collect(), ..request }
}

fn to_the_letter(state: &State, tuned: pb::TuneResponse) -> Vec<pb::Decision> {
    let decision = |pb::TunedLimit { pipeline, node, millicores, reason }| {
        let from_millicores = state.deployments.get(&pipeline)?.limits.get(&node)?.0;
        let limits = vec![pb::LimitChange { node, from_millicores, to_millicores: millicores }];
        let outcome = pb::Outcome::InProgress.into();
        (millicores != from_millicores).then_some(pb::Decision {
            pipeline,
            reason,
            limits,
            outcome,
            ..Default::default()
        })
    };
    tuned.limits.into_iter().filter_map(decision).collect()
}

/// A move takes the analyzer's steps at once, and then its predicted pause.
fn carry_out(state: &mut State, world: &mut World, decision: &pb::Decision, now: SystemTime) {
    let change = |state: &mut State, how: &dyn Fn(&mut Deployment)| {
        state.deployment_mut(PipelineName::of(&decision.pipeline)).into_iter().for_each(how)
    };
    change(state, &|deployment| enact(deployment, decision));
    if decision.migrations.is_empty() {
        return;
    }
    change(state, &|deployment| review::avoid(deployment, decision, now));
    state.generation += 1;
    let epoch = Epoch(state.generation);
    for pb::Migration { operator, from, to, .. } in &decision.migrations {
        let (from, to) = (NodeName::of(from), NodeName::of(to));
        let pending = Move { from: from.clone(), to: to.clone(), ..Default::default() };
        change(state, &|deployment| {
            deployment.operators.entry(operator.clone().into()).or_default().moving = Some(pending.clone())
        });
        limits::settle(state);
        change(state, &|deployment| {
            limits::make_room(deployment, from, to);
            let owner = deployment.operators.entry(operator.clone().into()).or_default();
            owner.go_to(to.clone(), epoch);
            owner.moving = None;
        });
    }
    limits::settle(state);
    world.converge(state);
    for migration in &decision.migrations {
        let operator =
            world.simulation.scenario.graph.names.iter().position(|name| *name == migration.operator);
        operator.into_iter().for_each(|operator| world.pause(operator, migration.predicted_pause_seconds()));
    }
}
