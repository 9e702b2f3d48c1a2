//! Keeps one engine's job limited, observed and, on its driver's node, where it should be.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{sync::watch, time::timeout};
use tracing::Instrument;
use weir_mesh::telemetry;
use weir_model::pipeline::{engine, priority::Ration};
use weir_operators::api::clock;
use weir_proto::{v1 as pb, worker as wire};

use super::{Driver, Job, Request, Worker, journal::Journal, sampler::Sampler};
use crate::channels::{queue::Queue, watch::WatchBuffer};

/// A job that was stopped for a restart gets this many tries to resume, even if its pipeline is deleted.
const LAST_TRIES: u32 = 20;
const RELEASE_WAIT: Duration = Duration::from_secs(15);

type Desired = watch::Receiver<Option<Arc<pb::Deployment>>>;

/// The node keeps a list of its workers, and a supervisor reports to that.
pub trait Registry: Send + Sync {
    fn add_sample(&self, sample: pb::WorkerSample);

    /// Forgets a stopped worker, unless it has been asked for again. Returns whether it has.
    fn retire(&self, uid: &str) -> bool;
}

pub struct Supervisor {
    pub engines: Arc<super::Engines>,
    pub registry: Arc<dyn Registry>,
    /// The job keeps here what must outlive the agent.
    pub directory: std::path::PathBuf,
    pub uid: String,
    pub desired: Desired,
    /// The supervisor learns of each report to the monitor through this queue.
    pub queue: Arc<Queue<wire::ToWorker>>,
    pub feed: Arc<WatchBuffer>,
}

fn pipeline(deployment: &pb::Deployment) -> pb::Pipeline {
    deployment.pipeline.clone().unwrap_or_default()
}

fn engine_of(deployment: &pb::Deployment) -> Option<&pb::Engine> {
    deployment.pipeline.as_ref()?.engine.as_ref()
}

fn request(deployment: &pb::Deployment) -> Request {
    let target = |(name, owner): (&String, &pb::Ownership)| {
        (name.clone(), owner.r#move.as_ref().map_or(&owner.node, |pending| &pending.to).clone())
    };
    Request {
        id: deployment.steered_at,
        placement: deployment.operators.iter().map(target).collect(),
        is_first: deployment.revision == 1
            && deployment.operators.values().all(|owner| owner.epoch == deployment.steered_at),
    }
}

/// Returns the limit on a node, or `None` while that is only advice.
fn limit_on(deployment: &pb::Deployment, node: &String) -> Option<u32> {
    let only_advises = deployment.pipeline.as_ref()?.mode() == pb::Mode::Advise;
    let may_limit = !only_advises || deployment.limited_nodes.contains(node);
    deployment.limits_millicores.get(node).copied().filter(|_| may_limit)
}

fn now() -> f64 {
    clock::seconds(clock::now())
}

impl Supervisor {
    pub async fn run(self) {
        while !self.engines.stopping.is_cancelled() && !self.registry.retire(&self.uid) {
            tokio::join!(self.work(), self.engines.stopping.run_until_cancelled(self.drive()));
        }
    }

    fn update(&self, change: impl FnOnce(&mut pb::WorkerStatus)) {
        self.engines.status.send_if_modified(|status| {
            let worker = status.workers.entry(self.uid.clone()).or_default();
            let before = worker.clone();
            change(worker);
            *worker != before
        });
    }

    fn job(&self, deployment: &pb::Deployment) -> Job {
        Job {
            engines: self.engines.clone(),
            name: pipeline(deployment).name,
            directory: Some(self.directory.clone()),
        }
    }

    fn say(&self, job: &Job, text: String) {
        tracing::info!(pipeline = job.name, "{text}");
        self.feed.add_line(&self.engines.node, text);
    }

    /// Waits for a deployment in which this node has a part. Returns `None` once there is no deployment.
    async fn next(&self, has_part: impl Fn(&pb::Deployment) -> bool) -> Option<Arc<pb::Deployment>> {
        let mut desired = self.desired.clone();
        desired.wait_for(|deployment| deployment.as_deref().is_none_or(&has_part)).await.ok()?.clone()
    }

    async fn work(&self) {
        let is_host =
            |deployment: &pb::Deployment| deployment.limits_millicores.contains_key(&self.engines.node);
        let stopping = &self.engines.stopping;
        while let Some(first) = stopping.run_until_cancelled(self.next(is_host)).await.flatten() {
            let is_same = |now: &pb::Deployment| is_host(now) && engine_of(now) == engine_of(&first);
            match super::worker(&self.job(&first), &pipeline(&first)) {
                Ok(mut worker) => {
                    stopping.run_until_cancelled(self.keep_observing(&mut *worker, is_same)).await;
                    let _ = timeout(RELEASE_WAIT, worker.release()).await;
                    self.update(|status| {
                        *status = pb::WorkerStatus { engine: status.engine.take(), ..Default::default() }
                    });
                }
                Err(error) => {
                    self.update(|status| status.error = format!("{error:#}"));
                    stopping.run_until_cancelled(tokio::time::sleep(self.engines.report_interval)).await;
                }
            }
        }
    }

    async fn keep_observing(&self, worker: &mut dyn Worker, is_same: impl Fn(&pb::Deployment) -> bool) {
        let (mut desired, mut sampler, mut asked) = (self.desired.clone(), Sampler::default(), None);
        let (mut is_due, mut due_at, mut trouble) = (true, None, String::new());
        loop {
            let Some(deployment) = desired.borrow_and_update().clone().filter(|now| is_same(now)) else {
                return;
            };
            let millicores = limit_on(&deployment, &self.engines.node);
            let span = match std::mem::replace(&mut asked, millicores) == millicores {
                true => tracing::Span::none(),
                false => telemetry::child_of(
                    tracing::info_span!("agent.set_limit", node = self.engines.node, millicores),
                    &deployment.traceparent,
                ),
            };
            let limited = worker.limit(millicores).instrument(span).await;
            let limited = limited.unwrap_or_else(|error| super::AppliedLimit {
                note: format!("it has no CPU limit: {error:#}"),
                ..Default::default()
            });
            sampler.set_limit(limited.millicores, now());
            if is_due {
                trouble = self
                    .observe(worker, &mut sampler, &deployment)
                    .await
                    .err()
                    .map(|error| format!("{error:#}"))
                    .unwrap_or_default();
            }
            self.update(|status| {
                (status.limit_millicores, status.pid) = (limited.millicores, limited.pid);
                status.error = if trouble.is_empty() { limited.note } else { trouble.clone() };
            });
            // Readings fall halfway between two reports, so that each report carries exactly one sample.
            let halfway = async {
                if due_at.is_none() {
                    self.queue.pop(|| Ration::All).await;
                    self.queue.clear();
                }
                tokio::time::sleep_until(
                    *due_at.get_or_insert(tokio::time::Instant::now() + self.engines.report_interval / 2),
                )
                .await
            };
            is_due = tokio::select! {
                () = halfway => true,
                _ = desired.changed() => false,
            };
            due_at = due_at.filter(|_| !is_due);
        }
    }

    async fn observe(
        &self,
        worker: &mut dyn Worker,
        sampler: &mut Sampler,
        deployment: &pb::Deployment,
    ) -> anyhow::Result<()> {
        let reading = worker.observe().await?;
        let found: BTreeSet<&String> = reading.tasks.iter().map(|task| &task.operator).collect();
        let here = deployment
            .operators
            .iter()
            .filter(|(name, owner)| owner.node == self.engines.node && found.contains(name));
        let running = pb::OperatorStatus {
            state: pb::OperatorState::Running.into(),
            generation: deployment.generation,
            ..Default::default()
        };
        self.update(|status| {
            status.operators = here.map(|(name, _)| (name.clone(), running.clone())).collect()
        });
        sampler
            .sample(deployment, &self.engines.node, reading, now())
            .into_iter()
            .for_each(|sample| self.registry.add_sample(sample));
        Ok(())
    }

    async fn drive(&self) {
        let drives =
            |own: &pb::Deployment| own.pipeline.as_ref().and_then(engine::driver) == Some(&self.engines.node);
        while let Some(first) = self.next(drives).await {
            let job = self.job(&first);
            match Journal::open(&job, "outcome")
                .and_then(|journal| Ok((journal, super::driver(&job, &pipeline(&first))?)))
            {
                Ok((mut journal, mut driver)) => {
                    let is_same = |now: &pb::Deployment| drives(now) && engine_of(now) == engine_of(&first);
                    self.keep_steering(&job, &mut *driver, &mut journal, is_same).await;
                    // The driver of a new revision takes up what is left.
                    if !self.desired.borrow().as_deref().is_some_and(drives) {
                        self.let_go(&mut *driver).await;
                    }
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    let outcome = pb::EngineOutcome {
                        steered_at: first.steered_at,
                        error: error.clone(),
                        ..Default::default()
                    };
                    self.update(|status| {
                        status.engine = Some(pb::EngineStatus { view: None, error, outcome: Some(outcome) })
                    });
                    tokio::time::sleep(self.engines.report_interval).await;
                }
            }
        }
    }

    async fn keep_steering(
        &self,
        job: &Job,
        driver: &mut dyn Driver,
        journal: &mut Journal<pb::EngineOutcome>,
        is_same: impl Fn(&pb::Deployment) -> bool,
    ) {
        let mut desired = self.desired.clone();
        loop {
            let Some(deployment) = desired.borrow_and_update().clone().filter(|now| is_same(now)) else {
                return;
            };
            let steered = match journal.record.steered_at == deployment.steered_at {
                true => Ok(_ = driver.tidy().await),
                false => self.steer(job, driver, journal, &deployment).await,
            };
            // The view goes with the outcome, so that the analyzer never has one without the other.
            let view = async {
                steered?;
                driver.view().await
            }
            .await;
            let error = view.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
            let status = pb::EngineStatus { view: view.ok(), error, outcome: Some(journal.record.clone()) };
            self.update(|worker| worker.engine = Some(status));
            let _ = timeout(self.engines.report_interval, desired.changed()).await;
        }
    }

    async fn steer(
        &self,
        job: &Job,
        driver: &mut dyn Driver,
        journal: &mut Journal<pb::EngineOutcome>,
        deployment: &pb::Deployment,
    ) -> anyhow::Result<()> {
        let pending = deployment.operators.values().find_map(|owner| owner.r#move.as_ref());
        let span = tracing::info_span!("agent.steer", node = self.engines.node, pipeline = job.name);
        let span = telemetry::child_of(
            span,
            pending.map_or(&deployment.traceparent, |pending| &pending.traceparent),
        );
        let outcome = driver.steer(&request(deployment)).instrument(span).await?;
        match &outcome {
            pb::EngineOutcome { error, .. } if !error.is_empty() => self.say(job, error.clone()),
            pb::EngineOutcome { pause_seconds: Some(pause), .. } => {
                self.say(job, format!("the job was restarted in {pause:.1} s"))
            }
            _ => {}
        }
        journal.record =
            pb::EngineOutcome { steered_at: deployment.steered_at, of_moves: pending.is_some(), ..outcome };
        // If the record is lost, the request is only repeated.
        let _ = journal.save().inspect_err(|error| tracing::warn!("{error:#}"));
        Ok(())
    }

    async fn let_go(&self, driver: &mut dyn Driver) {
        for _ in 0..LAST_TRIES {
            if driver.tidy().await {
                break;
            }
            tokio::time::sleep(Duration::from_secs(15)).await;
        }
        self.update(|status| status.engine = None);
    }
}
