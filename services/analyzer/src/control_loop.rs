//! The control loop: each interval it fetches measurements, asks the tuner and the planner, lets
//! the policy decide, and records and carries out the result, all in one trace.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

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
        health::{Health, assess},
        limits,
        policy::{Hold, Policy},
        scenario,
    },
    state::{self, State},
};

const LONGEST_CALL: Duration = Duration::from_secs(10);
const ITERATIONS_PER_OPERATOR: u64 = 20;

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
}

/// Never returns.
pub async fn run(cluster: &Arc<Cluster>, services: Services) {
    let mut ticks = tokio::time::interval(services.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // By deployment uid.
    let mut policies: HashMap<String, Policy> = HashMap::new();
    for seed in 0.. {
        ticks.tick().await;
        let state = cluster.state();
        if !state.deployments.is_empty() {
            let interval = Interval { cluster, services: &services, state: &state, seed };
            interval.decide(&mut policies).instrument(info_span!(parent: None, "decision")).await;
        }
    }
}

struct Interval<'a> {
    cluster: &'a Arc<Cluster>,
    services: &'a Services,
    state: &'a State,
    seed: u64,
}

impl Interval<'_> {
    async fn decide(&self, policies: &mut HashMap<String, Policy>) {
        let snapshot = self.services.snapshot(self.cluster, self.services.deadline()).await;
        let mut remembered = std::mem::take(policies);
        let mut pipelines = Vec::new();
        for deployment in self.state.deployments.values() {
            let mut policy = remembered.remove(&deployment.uid).unwrap_or_default();
            let health =
                snapshot.as_ref().map_err(String::clone).and_then(|snapshot| assess(deployment, snapshot));
            pipelines.push((&**deployment, policy.observe(deployment, health), policy));
        }
        let known: Vec<_> = pipelines
            .iter()
            .filter_map(|(deployment, health, _)| Some((*deployment, health.as_ref().ok()?)))
            .collect();
        let tuned = self.tune(&known).await;
        // Limits come first for all pipelines: a slow planner must not delay anyone's CPU.
        for (deployment, health, policy) in &mut pipelines {
            health.iter().for_each(|health| self.set_limits(deployment, health, policy, &tuned));
        }
        let mut planner_failure = None;
        for (deployment, health, mut policy) in pipelines {
            let outcome = match (&health, &snapshot) {
                (Ok(health), Ok(snapshot)) => {
                    self.place(deployment, health, snapshot, &mut policy, &mut planner_failure).await
                }
                _ => health.clone().map(drop),
            };
            if policy.is_news(outcome.as_ref().err())
                && let Err(hold) = outcome
            {
                let _ = self.cluster.record(&mut decision(
                    deployment,
                    health.as_ref().ok(),
                    pb::Outcome::NoAction,
                    &hold.explain(),
                ));
            }
            policies.insert(deployment.uid.clone(), policy);
        }
    }

    async fn tune(&self, known: &[(&pb::Deployment, &Health<'_>)]) -> Vec<pb::TunedLimit> {
        if known.is_empty() {
            return Vec::new();
        }
        let request = limits::tune_request(self.state, known, self.services.interval.as_secs_f64());
        let outcome = TunerServiceClient::new(self.services.tuner.with_deadline(self.services.deadline()))
            .tune(request)
            .await;
        answer(self.cluster, "tuner", outcome).unwrap_or_default().limits
    }

    fn set_limits(
        &self,
        deployment: &pb::Deployment,
        health: &Health,
        policy: &mut Policy,
        tuned: &[pb::TunedLimit],
    ) {
        let pipeline = state::pipeline(deployment);
        let changes =
            policy.limits(deployment, health, tuned.iter().filter(|limit| limit.pipeline == pipeline.name));
        // The workers of a pipeline share most of their reason, which is said once.
        let reasons = changes.iter().map(|(change, reason)| format!("on {} {reason}", change.node));
        let mut said = HashSet::new();
        let reasons: Vec<String> = reasons.collect();
        let reasons: Vec<&str> =
            reasons.iter().flat_map(|reason| reason.split("; ")).filter(|part| said.insert(*part)).collect();
        let mut decision = decision(deployment, Some(health), pb::Outcome::Advised, &reasons.join("; "));
        decision.limits = changes.into_iter().map(|(change, _)| change).collect();
        if decision.limits.is_empty()
            || (pipeline.mode() == pb::Mode::Advise && !policy.is_new_advice(&decision.limits))
        {
            return;
        }
        if pipeline.mode() != pb::Mode::Advise {
            let stored = self.cluster.commit(|state| {
                let current =
                    state.deployment_mut(&pipeline.name).filter(|current| current.uid == deployment.uid);
                let limits = decision.limits.iter().map(|change| (change.node.clone(), change.to_millicores));
                current
                    .ok_or_else(|| Status::aborted("the pipeline was deleted"))?
                    .wanted_millicores
                    .extend(limits);
                Ok(())
            });
            decision.set_outcome(if stored.is_ok() { pb::Outcome::Done } else { pb::Outcome::Failed });
        }
        let _ = self.cluster.record(&mut decision);
    }

    /// After one `planner_failure`, the other pipelines of this interval do not wait for it too.
    async fn place(
        &self,
        deployment: &pb::Deployment,
        health: &Health<'_>,
        snapshot: &pb::Snapshot,
        policy: &mut Policy,
        planner_failure: &mut Option<String>,
    ) -> Result<(), Hold> {
        policy.may_plan(deployment, health)?;
        let scenario =
            scenario::build(self.state, self.cluster.fleet.as_ref(), snapshot, deployment, health.metrics);
        let plan = match (&scenario, &planner_failure) {
            (Err(unknown), _) => Err(Hold::Unknown(unknown.clone())),
            (_, Some(failure)) => Err(Hold::Unavailable(failure.clone())),
            (Ok(scenario), None) => self.plan(scenario.clone(), planner_failure).await,
        };
        let reason = policy.judge(health, plan.as_ref().map_err(Hold::clone))?;

        let pb::PlanResponse { before, after, migrations, iterations, .. } = plan?;
        let mut decision = decision(deployment, Some(health), pb::Outcome::Advised, &reason);
        let migration = |pb::PlannedMove { operator, from, to, pause_seconds }| {
            let pipeline = decision.pipeline.clone();
            pb::Migration {
                pipeline,
                operator,
                from,
                to,
                predicted_pause_seconds: pause_seconds,
                ..Default::default()
            }
        };
        decision.migrations = migrations.into_iter().map(migration).collect();
        decision.plan =
            Some(pb::PlanRecord { scenario: scenario.ok(), seed: self.seed, iterations, before, after });
        if state::pipeline(deployment).mode() == pb::Mode::Advise {
            let _ = self.cluster.record(&mut decision);
            return Ok(());
        }
        let (cluster, planned_for) =
            (self.cluster.clone(), (deployment.revision, deployment.operators.clone()));
        // Not waited for: the loop goes on while operators move.
        drop(self.cluster.begin(async move {
            let claim = cluster.claim(&decision.pipeline).await?;
            let current = cluster.deployment(&decision.pipeline)?;
            if (current.revision, &current.operators) != (planned_for.0, &planned_for.1) {
                return Err(Status::aborted("a user changed the pipeline meanwhile"));
            }
            migrate::carry_out(&cluster, claim, decision).await
        }));
        Ok(())
    }

    async fn plan(
        &self,
        scenario: pb::Scenario,
        failure: &mut Option<String>,
    ) -> Result<pb::PlanResponse, Hold> {
        let deadline = self.services.deadline();
        let request = pb::PlanRequest {
            iterations: Some(ITERATIONS_PER_OPERATOR * scenario.operators.len() as u64),
            scenario: Some(scenario),
            time_limit_seconds: Some(deadline.as_secs_f64() / 4.0),
            seed: self.seed,
            ..Default::default()
        };
        match PlannerServiceClient::new(self.services.planner.with_deadline(deadline)).plan(request).await {
            Err(refusal) if refusal.code() == tonic::Code::InvalidArgument => {
                Err(Hold::Unavailable(format!("the planner refused its scenario: {}", refusal.message())))
            }
            outcome => answer(self.cluster, "planner", outcome)
                .map_err(|warning| Hold::Unavailable(failure.insert(warning).clone())),
        }
    }
}

fn decision(
    deployment: &pb::Deployment,
    health: Option<&Health>,
    outcome: pb::Outcome,
    reason: &str,
) -> pb::Decision {
    pb::Decision {
        pipeline: state::pipeline(deployment).name.clone(),
        trigger: health.map_or(pb::Trigger::Unknown, Health::trigger).into(),
        reason: health.map_or(reason.to_owned(), |health| format!("{}; {reason}", health.summary())),
        outcome: outcome.into(),
        ..Default::default()
    }
}
