//! Carries out one task of a rollout: creates, updates and watches, or removes an instance.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tonic::{Code, Status};
use weir_control::{
    rollout::{
        declare,
        tracker::{Target, Task, TaskError},
        trial::{self, Verdict},
    },
    state::{Definition, Deployment, Fallback, State, TrialStats, to_message},
};
use weir_model::ids::NodeName;
use weir_proto::v1 as pb;

use super::{
    converge::{self, lock_at_rest},
    quiesce,
};
use crate::{
    act::executor::Executor,
    cluster::{locks::PipelineLock, services::Services},
};

pub async fn run(executor: &Executor, services: &Services, task: &Task) -> Result<(), TaskError> {
    let job = Job { executor, services, task };
    let Err(status) = job.run().await else { return Ok(()) };
    let state = executor.desired.state();
    let is_away = state.deployments.get(&task.name).is_some_and(|own| state.absent_host(own).is_some());
    let is_failure =
        !is_away && matches!(status.code(), Code::InvalidArgument | Code::Aborted | Code::ResourceExhausted);
    let (reason, counts) =
        (converge::describe(&status), is_failure && matches!(task.target, Target::Try { .. }));
    tracing::warn!(
        pipeline = task.name.as_str(),
        "{} {}: {reason}",
        task.name,
        if is_failure { "has failed" } else { "has to wait" }
    );
    let stored = job.amend(|definition, deployment| {
        definition.failures.extend(counts.then(|| (task.name.to_string(), reason.clone())));
        if definition.trials.get(task.name.as_str()).map(|back| &back.pipeline)
            == deployment.map(Deployment::applied)
        {
            definition.trials.remove(task.name.as_str());
        }
    });
    if counts && stored.is_ok() { Ok(()) } else { Err(TaskError { reason, is_failure }) }
}

struct Job<'a> {
    executor: &'a Executor,
    services: &'a Services,
    task: &'a Task,
}

impl Job<'_> {
    /// Returns the pipeline's definition, or `None` once a user has started a newer round.
    fn definition<'s>(&self, state: &'s State) -> Option<&'s Arc<Definition>> {
        state
            .definitions
            .get(&self.task.name.applied_as())
            .filter(|definition| definition.round == self.task.round)
    }

    fn amend(&self, change: impl Fn(&mut Definition, Option<&Deployment>)) -> Result<(), Status> {
        let amended = |state: &State| {
            let old = self.definition(state)?;
            let mut new = Definition::clone(old);
            change(&mut new, state.deployments.get(&self.task.name).map(Arc::as_ref));
            (new != **old).then(|| (self.task.name.applied_as(), Arc::new(new)))
        };
        if amended(&self.executor.desired.state()).is_none() {
            return Ok(());
        }
        self.executor.desired.commit(|state| {
            let new = amended(state);
            state.definitions.extend(new);
            Ok(())
        })
    }

    async fn run(&self) -> Result<(), Status> {
        let (executor, name) = (self.executor, &self.task.name);
        let lock = lock_at_rest(executor, name).await?;
        if self.definition(&executor.desired.state()).is_none() {
            return Ok(());
        }
        match &self.task.target {
            Target::Remove => return self.remove().await,
            Target::Try { pipeline, revision, soak_seconds } if *soak_seconds > 0.0 => {
                self.converge(lock, pipeline, *revision, true).await?;
                return match self.soak(Duration::from_secs_f64(*soak_seconds)).await? {
                    None => Ok(()),
                    Some(Verdict::Worse(why)) => Err(Status::aborted(why)),
                    Some(verdict) => self.amend(|definition, _| trial::conclude(definition, name, &verdict)),
                };
            }
            Target::Try { pipeline, revision, .. } | Target::Run { pipeline, revision } => {
                self.converge(lock, pipeline, *revision, false).await?
            }
        }
        self.amend(|definition, deployment| {
            definition.trials.remove(name.as_str());
            let is_on_trial = |own: &Deployment| {
                let is_its = |newest: &pb::Revision| {
                    newest.number == own.applied_revision() && newest.state() == pb::RevisionState::OnTrial
                };
                !own.has_engine() && definition.revisions.last().is_some_and(is_its)
            };
            if deployment.is_some_and(is_on_trial) {
                definition.watches.entry(name.to_string()).or_default();
            }
        })
    }

    async fn converge(
        &self,
        lock: PipelineLock<'_>,
        pipeline: &pb::Pipeline,
        revision: u64,
        is_trial: bool,
    ) -> Result<(), Status> {
        let (executor, name) = (self.executor, &self.task.name);
        let revised = converge::prepare(executor.cluster(), &executor.desired.state(), pipeline).await?;
        // Going back has to drop whatever the failed revision has added.
        let may_drop = !matches!(self.task.target, Target::Try { .. })
            || self.definition(&executor.desired.state()).is_some_and(|own| own.drops_state());
        if let Some(why) = converge::unallowed(&revised.update.dropped).filter(|_| !may_drop) {
            return Err(Status::aborted(why));
        }
        if let Some(old) = revised.old.as_ref().filter(|old| is_trial && old.applied() != pipeline) {
            let (pipeline, revision) = (old.applied().clone(), old.applied_revision());
            let back = Fallback { pipeline, revision, record: self.record().await? };
            self.amend(|definition, _| {
                _ = definition.trials.entry(name.to_string()).or_insert(back.clone().into())
            })?;
        }
        let deployment = match revised.old.clone().filter(|_| revised.is_unchanged) {
            Some(unchanged) => unchanged,
            None => converge::start(executor, &revised, revision)
                .await
                .inspect(|_| tracing::info!(pipeline = name.as_str(), "{name} runs revision {revision}"))?,
        };
        let mut outcome = pb::ApplyPipelineResponse {
            placement: to_message(&revised.placement, ToString::to_string),
            ..Default::default()
        };
        converge::take_places(executor, lock, &deployment, &mut outcome).await
    }

    /// Records how the instance fares now. The record has no counts while the monitor does not answer.
    async fn record(&self) -> Result<TrialStats, Status> {
        let deployment = self.executor.desired.deployment(&self.task.name)?;
        let shared = self.executor.desired.state().deployments.get(&self.task.name.applied_as()).cloned();
        let shared = shared.filter(|shared| deployment.partners.contains_key(&shared.uid));
        let mut nodes = deployment.hosts();
        nodes.extend(shared.iter().flat_map(|shared| shared.hosts()));
        let pipelines = shared.iter().chain([&deployment]).map(|own| own.name.to_string()).collect();
        let snapshot =
            self.services.snapshot_for(nodes, pipelines, self.services.deadline()).await.unwrap_or_default();
        Ok(trial::record(
            &self.executor.desired.state(),
            &deployment,
            &self.executor.agents.statuses(),
            &snapshot,
        ))
    }

    /// Watches the instance for `duration`, and returns a verdict, or `None` if the soak was cut short. The
    /// trial is stored, so the next task takes it up.
    async fn soak(&self, duration: Duration) -> Result<Option<Verdict>, Status> {
        let (executor, name) = (self.executor, &self.task.name);
        let back = self
            .definition(&executor.desired.state())
            .and_then(|definition| definition.trials.get(name.as_str()).cloned());
        let Some(back) = back else { return Ok(None) };
        let (state, first) = (executor.desired.state(), executor.desired.deployment(name)?);
        let restarts = trial::restarts(&first, &executor.agents.statuses());
        let present: Vec<NodeName> =
            first.hosts().into_iter().filter(|node| !state.is_given_up(node)).cloned().collect();
        let interruption = executor.cluster().until(name, duration, |state, statuses| {
            let Some(deployment) = self.definition(state).and(state.deployments.get(name)) else {
                return Some(Ok(None));
            };
            // On a node that was removed meanwhile, the rest of the soak would prove nothing.
            let absence = present
                .iter()
                .find(|node| !state.is_connected(node))
                .or(state.absent_host(deployment))
                .map(|node| Status::unavailable(format!("{node} is disconnected")));
            absence
                .or_else(|| trial::breakdown(deployment, statuses, &restarts).map(Status::aborted))
                .map(Err)
        });
        if let Some(outcome) =
            executor.shutdown.run_until_cancelled(interruption).await.unwrap_or(Some(Ok(None)))
        {
            return outcome;
        }
        // A node that has died looks connected for longer than a soak may last.
        let (state, deployment) = (executor.desired.state(), executor.desired.deployment(name)?);
        let present = deployment.hosts().into_iter().filter(|node| !state.is_given_up(node));
        try_join_all(present.map(|node| executor.agents.check(node, "", Vec::new())).collect::<Vec<_>>())
            .await?;
        let after = self.record().await?;
        let judge = || trial::judge(&deployment.pipeline, Some(&*back), &after, state.catalog);
        Ok(Some(trial::stuck(&back.record, &after).map_or_else(judge, Verdict::Worse)))
    }

    /// Removes the instance. Its events are delivered first, if its nodes and its receivers are connected.
    async fn remove(&self) -> Result<(), Status> {
        let (executor, name) = (self.executor, &self.task.name);
        let (state, deployment) = (executor.desired.state(), executor.desired.deployment(name)?);
        let receivers = deployment
            .partners
            .values()
            .flat_map(|partner| partner.operators.values())
            .map(|owner| &owner.node);
        if !deployment.has_engine()
            && deployment.hosts().into_iter().chain(receivers).all(|node| state.is_connected(node))
        {
            let _ = quiesce::empty(executor.cluster(), &deployment).await.inspect_err(|_| {
                tracing::warn!(pipeline = name.as_str(), "{name} is removed with events still in it")
            });
        }
        let is_removed = executor.desired.commit(|state| {
            let is_still_meant = self.definition(state).is_some() && !executor.shutdown.is_cancelled();
            Ok(is_still_meant.then(|| declare::remove_part(state, name)).is_some())
        })?;
        if !is_removed {
            return quiesce::resume(executor.cluster(), name);
        }
        tracing::info!(pipeline = name.as_str(), "{name} is removed");
        converge::until_stopped(executor.cluster(), &[deployment]).await;
        Ok(())
    }
}
