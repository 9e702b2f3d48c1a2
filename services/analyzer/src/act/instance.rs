//! Carries out one task of a rollout: creates, updates and watches, or removes an instance.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tonic::{Code, Status};
use weir_control::{
    rollout::{
        declare,
        tracker::{Goal, Task, TaskError},
        trial::{self, Verdict},
    },
    state::{self, Definition, Fallback, State, TrialStats, hosts},
};
use weir_proto::v1 as pb;

use super::{
    converge::{self, claim_at_rest},
    quiesce,
};
use crate::cluster::{Cluster, PipelineLock, services::Services};

pub async fn run(cluster: &Cluster, services: &Services, task: &Task) -> Result<(), TaskError> {
    let job = Job { cluster, services, task };
    let Err(status) = job.run().await else { return Ok(()) };
    let state = cluster.state();
    let is_away = state.deployments.get(&task.name).is_some_and(|own| state.absent_host(own).is_some());
    let is_failure =
        !is_away && matches!(status.code(), Code::InvalidArgument | Code::Aborted | Code::ResourceExhausted);
    let (reason, counts) = (converge::describe(&status), is_failure && matches!(task.goal, Goal::Try { .. }));
    tracing::warn!(
        pipeline = task.name,
        "{} {}: {reason}",
        task.name,
        if is_failure { "has failed" } else { "has to wait" }
    );
    let stored = job.amend(|definition, deployment| {
        definition.failures.extend(counts.then(|| (task.name.clone(), reason.clone())));
        if definition.trials.get(&task.name).map(|back| &back.pipeline) == deployment.map(state::applied) {
            definition.trials.remove(&task.name);
        }
    });
    if counts && stored.is_ok() { Ok(()) } else { Err(TaskError { reason, is_failure }) }
}

struct Job<'a> {
    cluster: &'a Cluster,
    services: &'a Services,
    task: &'a Task,
}

impl Job<'_> {
    /// Returns the pipeline's definition, or `None` once a user has started a newer round.
    fn definition<'s>(&self, state: &'s State) -> Option<&'s Arc<Definition>> {
        state
            .definitions
            .get(state::applied_as(&self.task.name))
            .filter(|definition| definition.round == self.task.round)
    }

    fn amend(&self, change: impl Fn(&mut Definition, Option<&pb::Deployment>)) -> Result<(), Status> {
        let amended = |state: &State| {
            let old = self.definition(state)?;
            let mut new = Definition::clone(old);
            change(&mut new, state.deployments.get(&self.task.name).map(Arc::as_ref));
            (new != **old).then(|| (state::applied_as(&self.task.name).to_owned(), Arc::new(new)))
        };
        if amended(&self.cluster.state()).is_none() {
            return Ok(());
        }
        self.cluster.commit(|state| {
            let new = amended(state);
            state.definitions.extend(new);
            Ok(())
        })
    }

    async fn run(&self) -> Result<(), Status> {
        let (cluster, name) = (self.cluster, &self.task.name);
        let claim = claim_at_rest(cluster, name).await?;
        if self.definition(&cluster.state()).is_none() {
            return Ok(());
        }
        match &self.task.goal {
            Goal::Remove => return self.remove().await,
            Goal::Try { pipeline, revision, soak_seconds } if *soak_seconds > 0.0 => {
                self.converge(claim, pipeline, *revision, true).await?;
                return match self.soak(Duration::from_secs_f64(*soak_seconds)).await? {
                    None => Ok(()),
                    Some(Verdict::Worse(why)) => Err(Status::aborted(why)),
                    Some(verdict) => self.amend(|definition, _| trial::conclude(definition, name, &verdict)),
                };
            }
            Goal::Try { pipeline, revision, .. } | Goal::Run { pipeline, revision } => {
                self.converge(claim, pipeline, *revision, false).await?
            }
        }
        self.amend(|definition, deployment| {
            definition.trials.remove(name);
            let is_on_trial = |own: &pb::Deployment| {
                let is_its = |newest: &pb::Revision| {
                    newest.number == state::applied_revision(own)
                        && newest.state() == pb::RevisionState::OnTrial
                };
                !state::has_engine(own) && definition.revisions.last().is_some_and(is_its)
            };
            if deployment.is_some_and(is_on_trial) {
                definition.watches.entry(name.clone()).or_default();
            }
        })
    }

    async fn converge(
        &self,
        claim: PipelineLock<'_>,
        pipeline: &pb::Pipeline,
        revision: u64,
        is_trial: bool,
    ) -> Result<(), Status> {
        let (cluster, name) = (self.cluster, &self.task.name);
        let revised = converge::prepare(cluster, &cluster.state(), pipeline).await?;
        // Going back has to drop whatever the failed revision has added.
        let may_drop = !matches!(self.task.goal, Goal::Try { .. })
            || self.definition(&cluster.state()).is_some_and(|own| own.drops_state());
        if let Some(why) = converge::unallowed(&revised.update.dropped).filter(|_| !may_drop) {
            return Err(Status::aborted(why));
        }
        if let Some(old) = revised.old.as_ref().filter(|old| is_trial && state::applied(old) != pipeline) {
            let (pipeline, revision) = (state::applied(old).clone(), state::applied_revision(old));
            let back = Fallback { pipeline, revision, record: self.record().await? };
            self.amend(|definition, _| _ = definition.trials.entry(name.clone()).or_insert(back.clone()))?;
        }
        let deployment = match revised.old.clone().filter(|_| revised.is_unchanged) {
            Some(unchanged) => unchanged,
            None => converge::start(cluster, &revised, revision)
                .await
                .inspect(|_| tracing::info!(pipeline = name, "{name} runs revision {revision}"))?,
        };
        let mut outcome = pb::ApplyPipelineResponse { placement: revised.placement, ..Default::default() };
        converge::take_places(cluster, claim, &deployment, &mut outcome).await
    }

    /// Records how the instance fares now. The record has no counts while the monitor does not answer.
    async fn record(&self) -> Result<TrialStats, Status> {
        let deployment = self.cluster.deployment(&self.task.name)?;
        let shared = self.cluster.state().deployments.get(state::applied_as(&self.task.name)).cloned();
        let shared = shared.filter(|shared| deployment.partners.contains_key(&shared.uid));
        let mut nodes = hosts(&deployment);
        nodes.extend(shared.iter().flat_map(|shared| hosts(shared)));
        let snapshot = self
            .services
            .snapshot_of(self.cluster, nodes, self.services.deadline())
            .await
            .unwrap_or_default();
        Ok(trial::record(&self.cluster.state(), &deployment, &self.cluster.statuses.borrow(), &snapshot))
    }

    /// Watches the instance for `duration`, and returns a verdict, or `None` if the soak was cut short. The
    /// trial is stored, so the next task takes it up.
    async fn soak(&self, duration: Duration) -> Result<Option<Verdict>, Status> {
        let (cluster, name) = (self.cluster, &self.task.name);
        let back =
            self.definition(&cluster.state()).and_then(|definition| definition.trials.get(name).cloned());
        let Some(back) = back else { return Ok(None) };
        let (state, first) = (cluster.state(), cluster.deployment(name)?);
        let restarts = trial::restarts(&first, &cluster.statuses.borrow());
        let present: Vec<String> =
            hosts(&first).into_iter().filter(|node| !state.is_given_up(node)).map(str::to_owned).collect();
        let interruption = cluster.until(duration, |state, statuses| {
            let Some(deployment) = self.definition(state).and(state.deployments.get(name)) else {
                return Some(Ok(None));
            };
            // On a node that was removed meanwhile, the rest of the soak would prove nothing.
            let absence = present
                .iter()
                .find(|node| !state.is_connected(node))
                .map(String::as_str)
                .or(state.absent_host(deployment))
                .map(|node| Status::unavailable(format!("{node} is disconnected")));
            absence
                .or_else(|| trial::breakdown(deployment, statuses, &restarts).map(Status::aborted))
                .map(Err)
        });
        if let Some(outcome) =
            cluster.shutdown.run_until_cancelled(interruption).await.unwrap_or(Some(Ok(None)))
        {
            return outcome;
        }
        // A node that has died looks connected for longer than a soak may last.
        let (state, deployment) = (cluster.state(), cluster.deployment(name)?);
        let present = hosts(&deployment).into_iter().filter(|node| !state.is_given_up(node));
        try_join_all(present.map(|node| cluster.calls.check(node, Vec::new())).collect::<Vec<_>>()).await?;
        let after = self.record().await?;
        let judge = || trial::judge(state::pipeline(&deployment), Some(&back), &after);
        Ok(Some(trial::stuck(&back.record, &after).map_or_else(judge, Verdict::Worse)))
    }

    /// Removes the instance. Its events are delivered first, if its nodes and its receivers are connected.
    async fn remove(&self) -> Result<(), Status> {
        let (cluster, name) = (self.cluster, &self.task.name);
        let (state, deployment) = (cluster.state(), cluster.deployment(name)?);
        let receivers = deployment
            .partners
            .values()
            .flat_map(|partner| partner.operators.values())
            .map(|owner| owner.node.as_str());
        if !state::has_engine(&deployment)
            && hosts(&deployment).into_iter().chain(receivers).all(|node| state.is_connected(node))
        {
            let _ = quiesce::empty(cluster, &deployment).await.inspect_err(|_| {
                tracing::warn!(pipeline = name, "{name} is removed with events still in it")
            });
        }
        let is_removed = cluster.commit(|state| {
            let is_still_meant = self.definition(state).is_some() && !cluster.shutdown.is_cancelled();
            Ok(is_still_meant.then(|| declare::remove_part(state, name)).is_some())
        })?;
        if !is_removed {
            return quiesce::resume(cluster, name);
        }
        tracing::info!(pipeline = name, "{name} is removed");
        converge::until_stopped(cluster, &[deployment]).await;
        Ok(())
    }
}
