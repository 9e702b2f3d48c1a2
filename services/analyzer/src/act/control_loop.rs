//! The control loop: each interval it fetches measurements, asks the tuner and the planner, lets
//! the policy decide, and records and carries out the result, all in one trace.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{MissedTickBehavior, timeout, timeout_at},
};
use tonic::Status;
use tracing::{Instrument, Span, field::Empty, info_span};
use weir_control::{
    membership::liveness::suspicion,
    placement::alternatives::annotate_limits,
    policy::{
        NoMoveReason,
        pipeline_round::PipelineRound,
        review::{self, Reviewed, Reviews},
        round::{Memory, Round},
    },
    state::{Deployment, State},
};
use weir_model::ids::{NodeName, PipelineName};
use weir_proto::v1 as pb;

use super::{enact, watches::Watches};
use crate::{
    act::executor::Executor,
    cluster::{Cluster, clock::uptime, counters, services::Services},
};

/// Planning stops when this share of the interval is gone, but never before so many pipelines have had their turn.
const WORKING_SHARE: f64 = 0.7;
/// This many pipelines start their moves at a time. The planner could otherwise ask for more than the store and the agents can follow.
const STARTING_AT_ONCE: usize = 4;
/// Moves that take longer are copying state, which costs the analyzer nothing, so the next may start.
const LONGEST_TURN: Duration = Duration::from_secs(2);
const LEAST_PLANNED: usize = 2;

/// Runs the control loop, and never returns.
pub async fn run(executor: &Arc<Executor>, services: Services, algorithm: pb::Algorithm) {
    let mut ticks = tokio::time::interval(services.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut memory, mut reviews) = (Memory::default(), Reviews::default());
    memory.algorithm = algorithm;
    let (mut watches, mut last_start) = (Watches::default(), None);
    let turns = Arc::new(Semaphore::new(STARTING_AT_ONCE));
    for seed in 0.. {
        ticks.tick().await;
        let started = Instant::now();
        forgive(executor.cluster());
        let state = executor.desired.state();
        let priced_with = std::sync::LazyLock::new(|| executor.ledger.overheads());
        for decision in executor.journal.take_for_review() {
            if let Some(moved) = state
                .deployments
                .get(&decision.pipeline)
                .filter(|own| !own.has_engine() && !decision.migrations.is_empty())
            {
                let priced_with = &*priced_with;
                executor.ledger.calibration.lock().learn_moves(&decision, &moved.pipeline, priced_with);
            }
            reviews.add(decision);
        }
        let span = if state.deployments.is_empty() {
            Span::none()
        } else {
            info_span!(parent: None, "decision", seed)
        };
        // A snapshot covers one interval, so time in which the analyzer stood still is not accounted for.
        let seconds = last_start
            .replace(started)
            .map_or(0.0, |last| (started - last).min(2 * services.interval).as_secs_f64());
        let ends = started + services.interval.max(services.deadline()).mul_f64(WORKING_SHARE);
        let interval =
            Interval { executor, services: &services, turns: &turns, tuner_explains: true, seconds, ends };
        interval.run(&state, &mut memory, &mut reviews, seed).instrument(span).await;
        executor.observations.set_findings(memory.findings());
        let snapshot = executor.observations.snapshot();
        watches.review(&executor.desired, &state, &snapshot);
        executor.history.save_if_due();
        counters::count_interval(started.elapsed());
    }
}

/// Lets operators go to the nodes that they have avoided for long enough.
fn forgive(cluster: Cluster<'_>) {
    let now = SystemTime::now();
    if cluster.desired.state().deployments.values().any(|deployment| review::may_forgive(deployment, now)) {
        let _ = cluster.desired.commit(|state| {
            review::forgive(state, now);
            Ok(())
        });
    }
}

struct Interval<'a> {
    executor: &'a Arc<Executor>,
    services: &'a Services,
    turns: &'a Arc<Semaphore>,
    /// After one failure, the other decisions of this interval do not wait for the tuner's model too.
    tuner_explains: bool,
    /// This much time has passed since the last interval began.
    seconds: f64,
    /// The pipelines that have not been planned by then come first in the next interval.
    ends: Instant,
}

impl Interval<'_> {
    async fn run(mut self, state: &State, memory: &mut Memory, reviews: &mut Reviews, seed: u64) {
        let Interval { executor, services, .. } = self;
        let snapshot = match state.deployments.is_empty() {
            true => Ok(Arc::default()),
            false => services.snapshot(services.deadline()).await.map(Arc::new),
        };
        let mut round = memory.begin(
            state,
            (&state.fleet.checked, executor.ledger.overheads()),
            snapshot.as_deref(),
            seed,
        );
        let tuned = match round.tune_request(services.interval.as_secs_f64()) {
            Some(mut request) => {
                let now = Some(SystemTime::now().into());
                request.pipelines.iter_mut().for_each(|pipeline| pipeline.end_time = now);
                Arc::new(services.tune(request).await)
            }
            None => Arc::default(),
        };
        executor.observations.set(snapshot.clone().unwrap_or_default(), tuned.clone());
        executor.history.add(&round.cases);
        self.set_limits(&mut round, &tuned).await;
        // Under suspicion nothing may move, so nothing is judged that might have to be undone.
        let reviewed = if suspicion(state).is_some() { Vec::new() } else { reviews.step(&round) };
        for Reviewed { decision_id, effect, undo } in reviewed {
            counters::count_effect(&effect);
            let _ = executor.journal.amend(decision_id, |decision| decision.effect = Some(effect));
            if let Some((case, (undo, inputs))) =
                undo.and_then(|undo| Some((round.case(PipelineName::of(&undo.0.pipeline))?, undo)))
            {
                span_of(&undo).in_scope(|| act(executor, case.deployment, undo, inputs, None));
            }
        }
        executor.ledger.add(state, weir_control::savings::account(&round, self.seconds));
        round
            .topology
            .iter()
            .for_each(|topology| executor.ledger.calibration.lock().learn_interval(topology));
        self.place(&mut round).await;
        for (from, to) in round.probes {
            executor.agents.try_send(
                &NodeName::from(from),
                pb::attach_response::Message::ProbeLink(pb::ProbeLink { to: to.to_owned() }),
            );
        }
    }

    /// Limits come first for all pipelines: neither a slow planner nor the record may delay anyone's CPU.
    async fn set_limits(&mut self, round: &mut Round<'_>, tuned: &pb::TuneResponse) {
        let cases = 0..round.cases.len();
        let set = |case| {
            let decision = round.limits(case, tuned)?;
            let span = span_of(&decision);
            Some((case, decision, span))
        };
        let mut decisions: Vec<_> = cases.filter_map(set).collect();
        enact::settings(self.executor, decisions.iter_mut().map(|(_, decision, span)| (decision, &*span)));
        for (case, mut decision, span) in decisions {
            let case = &mut round.cases[case];
            let model = self.model(case, &decision).instrument(span.clone()).await;
            annotate_limits(&mut decision, case.deployment, model.as_ref());
            let _ =
                span.in_scope(|| self.executor.journal.record(&mut decision, Some(&case.recorded_inputs())));
        }
    }

    /// Fetches the tuner's model for a decision, and notes the tuner's inputs in the pipeline's round.
    async fn model(
        &mut self,
        case: &mut PipelineRound<'_>,
        decision: &pb::Decision,
    ) -> Option<pb::TunerModel> {
        case.inputs.tuned.as_ref().filter(|tuned| self.tuner_explains && !tuned.diagnoses.is_empty())?;
        let limits_millicores =
            decision.limits.iter().map(|change| (change.node.clone(), change.to_millicores)).collect();
        let model = self
            .services
            .model(pb::GetModelRequest { pipeline: decision.pipeline.clone(), limits_millicores })
            .await;
        self.tuner_explains = model.is_ok();
        model.ok().inspect(|model| case.inputs.tuner_replay = model.replay.clone())
    }

    /// Waits for a turn to start moves, but not beyond the interval's working time.
    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        timeout_at(self.ends.into(), self.turns.clone().acquire_owned()).await.ok()?.ok()
    }

    async fn place(&mut self, round: &mut Round<'_>) {
        let Interval { executor, services, .. } = *self;
        // After one failure, the other pipelines of this interval do not wait for the planner too.
        let mut failure = None;
        for (count, index) in round.due().into_iter().enumerate() {
            if count >= LEAST_PLANNED && Instant::now() >= self.ends {
                break;
            }
            let deployment = round.cases[index].deployment;
            let span = || info_span!("plan", pipeline = deployment.name.as_str());
            let planned = match round.plan_request(index) {
                Ok(request) => {
                    let plan = services.plan(request.clone(), &mut failure).instrument(span()).await;
                    plan.and_then(|plan| {
                        may_move(executor, deployment, plan.migrations.len()).map(|()| (request, plan))
                    })
                }
                Err(hold) => Err(hold),
            };
            let planned = match round.joint_request(index, &planned) {
                Some((group, Some(request))) => {
                    let together = services.plan(request, &mut failure).instrument(span()).await;
                    together.map(|plan| round.settle_joint(index, &group, &plan)).and(planned)
                }
                Some((group, None)) => {
                    round.settle_joint(
                        index,
                        &group,
                        &planned.as_ref().map(|(_, plan)| plan.clone()).unwrap_or_default(),
                    );
                    planned
                }
                None => planned,
            };
            let case = &mut round.cases[index];
            if let Some(Err(hold)) = case.step().map(|step| may_move(executor, deployment, step.moves.len()))
            {
                case.postpone(hold.explain());
            }
            let Some(mut decision) = round.conclude(index, planned) else { continue };
            let (case, span) = (&mut round.cases[index], span_of(&decision));
            enact::settings(executor, [(&mut decision, &span)]);
            if case.inputs.tuner_replay.is_empty() {
                self.model(case, &decision).instrument(span.clone()).await;
            }
            let turn = match decision.outcome() {
                pb::Outcome::InProgress => self.turn().await,
                _ => None,
            };
            span.in_scope(|| act(executor, deployment, decision, case.recorded_inputs(), turn));
        }
    }
}

/// Opens a decision's own branch of the interval's trace. Recording the decision fills in its id.
fn span_of(decision: &pb::Decision) -> Span {
    info_span!("act", pipeline = decision.pipeline, decision = Empty)
}

/// Checks the fleet-wide limits on moves. Advice moves nothing, so it always passes.
fn may_move(executor: &Executor, deployment: &Deployment, moves: usize) -> Result<(), NoMoveReason> {
    if moves == 0 || deployment.advises() {
        return Ok(());
    }
    let budget = executor.budget.lock();
    let spent = || format!("the fleet has had its {} moves a minute", budget.per_minute);
    let refusal =
        suspicion(&executor.desired.state()).or_else(|| (!budget.allows(moves, uptime())).then(spent));
    refusal.map_or(Ok(()), |why| Err(NoMoveReason::Unavailable(why)))
}

/// Records a decision about `deployment`, and begins its moves if they are meant to be made.
fn act(
    executor: &Arc<Executor>,
    deployment: &Deployment,
    mut decision: pb::Decision,
    inputs: pb::DecisionInputs,
    turn: Option<OwnedSemaphorePermit>,
) {
    if decision.outcome() != pb::Outcome::InProgress {
        return drop(executor.journal.record(&mut decision, Some(&inputs)));
    }
    executor.budget.lock().spend(decision.migrations.len(), uptime());
    let (shared, planned_for) = (executor.clone(), (deployment.revision, deployment.operators.clone()));
    // Nothing waits for this task, so the loop goes on while operators move.
    let moves = async move {
        let lock = shared.lock(PipelineName::of(&decision.pipeline)).await?;
        let current = shared.desired.deployment(PipelineName::of(&decision.pipeline))?;
        if (current.revision, &current.operators) != (planned_for.0, &planned_for.1) {
            return Err(Status::aborted("a user changed the pipeline meanwhile"));
        }
        enact::moves(&shared, lock, decision, Some(inputs)).await
    };
    drop(executor.spawn(async move {
        let mut moves = std::pin::pin!(moves);
        if let Ok(ended) = timeout(LONGEST_TURN, &mut moves).await {
            return ended;
        }
        drop(turn);
        moves.await
    }));
}
