//! The control loop: each interval it fetches measurements, asks the tuner and the planner, lets
//! the policy decide, and records and carries out the result, all in one trace.

use std::{sync::Arc, time::Duration};

use tokio::time::MissedTickBehavior;
use tonic::{Response, Status};
use tracing::{Instrument, info_span};
use weir_mesh::{Channel, MAX_MESSAGE_BYTES};
use weir_proto::v1::{
    self as pb, monitor_service_client::MonitorServiceClient, planner_service_client::PlannerServiceClient,
    tuner_service_client::TunerServiceClient,
};

use crate::{
    act::migrate,
    cluster::Cluster,
    decide::{
        liveness::suspicion,
        policy::Hold,
        round::{Memory, enact},
    },
    state::{self, State},
};

const LONGEST_CALL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Services {
    pub monitor: Channel,
    pub planner: Channel,
    pub tuner: Channel,
    pub interval: Duration,
}

/// Keeps a warning up for as long as a service fails. The error is that warning.
fn answer<T>(
    cluster: &Cluster,
    service: &'static str,
    outcome: Result<Response<T>, Status>,
) -> Result<T, String> {
    let mut warnings = cluster.warnings.lock();
    let outcome = outcome
        .map(Response::into_inner)
        .map_err(|status| format!("the {service} gave no answer: {}", weir_mesh::describe(&status)));
    match &outcome {
        Ok(_) => drop(warnings.remove(service)),
        Err(warning) if warnings.insert(service, warning.clone()).is_none() => tracing::warn!("{warning}"),
        Err(_) => {}
    }
    outcome
}

impl Services {
    fn deadline(&self) -> Duration {
        self.interval.clamp(Duration::from_secs(1), LONGEST_CALL)
    }

    pub async fn snapshot(&self, cluster: &Cluster, deadline: Duration) -> Result<pb::Snapshot, String> {
        let mut monitor = MonitorServiceClient::new(self.monitor.with_deadline(deadline))
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let outcome = monitor
            .get_snapshot(pb::GetSnapshotRequest { window_seconds: self.interval.as_secs_f64() })
            .await;
        Ok(answer(cluster, "monitor", outcome)?.snapshot.unwrap_or_default())
    }

    async fn tune(&self, cluster: &Cluster, request: pb::TuneRequest) -> pb::TuneResponse {
        let mut tuner = TunerServiceClient::new(self.tuner.with_deadline(self.deadline()))
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let tuned = answer(cluster, "tuner", tuner.tune(request).await).unwrap_or_default();
        if !tuned.warnings.is_empty() {
            cluster.warnings.lock().insert("tuner", tuned.warnings.join("; "));
        }
        tuned
    }

    async fn plan(
        &self,
        cluster: &Cluster,
        request: pb::PlanRequest,
        failure: &mut Option<String>,
    ) -> Result<pb::PlanResponse, Hold> {
        let request =
            pb::PlanRequest { time_limit_seconds: Some(self.deadline().as_secs_f64() / 4.0), ..request };
        match PlannerServiceClient::new(self.planner.with_deadline(self.deadline())).plan(request).await {
            Err(refusal) if refusal.code() == tonic::Code::InvalidArgument => {
                Err(Hold::Unavailable(format!("the planner refused its scenario: {}", refusal.message())))
            }
            outcome => answer(cluster, "planner", outcome)
                .map_err(|warning| Hold::Unavailable(failure.insert(warning).clone())),
        }
    }
}

/// Never returns.
pub async fn run(cluster: &Arc<Cluster>, services: Services) {
    let mut ticks = tokio::time::interval(services.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut memory = Memory::default();
    for seed in 0.. {
        ticks.tick().await;
        let state = cluster.state();
        if !state.deployments.is_empty() {
            decide(cluster, &services, &state, &mut memory, seed)
                .instrument(info_span!(parent: None, "decision"))
                .await;
            *cluster.findings.lock() = memory.findings();
        }
    }
}

async fn decide(cluster: &Arc<Cluster>, services: &Services, state: &State, memory: &mut Memory, seed: u64) {
    let snapshot = services.snapshot(cluster, services.deadline()).await;
    let mut round = memory.begin(state, cluster.fleet.as_ref(), snapshot.as_ref(), seed);
    let tuned = match round.tune_request(services.interval.as_secs_f64()) {
        Some(request) => services.tune(cluster, request).await,
        None => pb::TuneResponse::default(),
    };
    // Limits come first for all pipelines: a slow planner must not delay anyone's CPU.
    for case in 0..round.cases.len() {
        round
            .limits(case, &tuned)
            .into_iter()
            .for_each(|decision| act(cluster, round.cases[case].deployment, decision));
    }
    // After one failure, the other pipelines of this interval do not wait for the planner too.
    let mut failure = None;
    for case in 0..round.cases.len() {
        let planned = match (round.plan_request(case), failure.clone()) {
            (Ok(request), None) => {
                let plan = services.plan(cluster, request.clone(), &mut failure).await;
                plan.and_then(|plan| {
                    may_move(cluster, round.cases[case].deployment, &plan).map(|()| (request, plan))
                })
            }
            (Ok(_), Some(failure)) => Err(Hold::Unavailable(failure)),
            (Err(hold), _) => Err(hold),
        };
        round
            .conclude(case, planned)
            .into_iter()
            .for_each(|decision| act(cluster, round.cases[case].deployment, decision));
    }
}

/// What holds for the fleet as a whole. Advice moves nothing, and is always given.
fn may_move(cluster: &Cluster, deployment: &pb::Deployment, plan: &pb::PlanResponse) -> Result<(), Hold> {
    if plan.migrations.is_empty() || state::pipeline(deployment).mode() == pb::Mode::Advise {
        return Ok(());
    }
    let budget = cluster.budget.lock();
    let spent = || format!("the fleet has had its {} moves a minute", budget.per_minute);
    let refusal = suspicion(&cluster.state())
        .or_else(|| (!budget.allows(plan.migrations.len(), cluster.uptime())).then(spent));
    refusal.map_or(Ok(()), |why| Err(Hold::Unavailable(why)))
}

/// Records a decision about `deployment`, and carries it out if it is meant to be.
fn act(cluster: &Arc<Cluster>, deployment: &pb::Deployment, mut decision: pb::Decision) {
    if decision.outcome() == pb::Outcome::InProgress
        && (!decision.limits.is_empty() || decision.shedding.is_some())
    {
        let stored = cluster.commit(|state| {
            let current =
                state.deployment_mut(&decision.pipeline).filter(|current| current.uid == deployment.uid);
            current
                .map(|current| enact(current, &decision))
                .ok_or_else(|| Status::aborted("the pipeline was deleted"))
        });
        if stored.is_err() || decision.migrations.is_empty() {
            decision.set_outcome(if stored.is_ok() { pb::Outcome::Done } else { pb::Outcome::Failed });
        }
    }
    if decision.outcome() != pb::Outcome::InProgress {
        return drop(cluster.record(&mut decision));
    }
    cluster.budget.lock().spend(decision.migrations.len(), cluster.uptime());
    let (shared, planned_for) = (cluster.clone(), (deployment.revision, deployment.operators.clone()));
    // Not waited for: the loop goes on while operators move.
    drop(cluster.begin(async move {
        let claim = shared.claim(&decision.pipeline).await?;
        let current = shared.deployment(&decision.pipeline)?;
        if (current.revision, &current.operators) != (planned_for.0, &planned_for.1) {
            return Err(Status::aborted("a user changed the pipeline meanwhile"));
        }
        migrate::carry_out(&shared, claim, decision).await
    }));
}
