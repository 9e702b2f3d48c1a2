//! Apache Flink, through its REST API. Any move restarts the whole job from a savepoint.

mod counter;
mod launch;
mod plan;
mod rest;
mod restart;

use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::time::Instant;
use weir_model::catalog::Flink;
use weir_proto::v1 as pb;

use super::{Driver, Job, Placement, Request, claims::Claim, groups, journal::Journal};
pub use counter::FlinkCounter;
use launch::Launch;
use plan::Plan;
use rest::Rest;
use restart::Attempt;

/// This guess is used until a restart has been measured.
const GUESSED_PAUSE_SECONDS: f64 = 3.0;
const STRANDED_WAIT: Duration = Duration::from_secs(30);

/// The driver stores this on disk.
#[derive(prost::Message)]
struct Record {
    /// A failed restart goes back to this launch.
    #[prost(message, optional, tag = "1")]
    running: Option<Launch>,
    /// This is the id of the last job.
    #[prost(string, tag = "2")]
    job: String,
    #[prost(message, optional, tag = "3")]
    attempt: Option<Attempt>,
    #[prost(double, optional, tag = "4")]
    pause_seconds: Option<f64>,
    /// This is the last savepoint that Weir made.
    #[prost(string, tag = "5")]
    savepoint: String,
}

pub struct FlinkDriver {
    job: Job,
    config: Flink,
    rest: Rest,
    journal: Journal<Record>,
    tidied_at: Option<Instant>,
    /// The driver claims the pipeline's name during a restart, which can outlast the pipeline.
    claim: Option<Claim>,
}

impl FlinkDriver {
    pub(super) fn new(job: &Job, config: Flink) -> anyhow::Result<FlinkDriver> {
        let (rest, journal) = (Rest::new(job, &config.rest)?, Journal::open(job, "flink")?);
        let mut driver =
            FlinkDriver { job: job.clone(), config, rest, journal, tidied_at: None, claim: None };
        driver.renew_claim();
        Ok(driver)
    }

    /// Explains why no job runs.
    async fn absence(&self) -> anyhow::Result<String> {
        let Record { job, savepoint, attempt, .. } = &self.journal.record;
        if let Some(attempt) = attempt {
            return Ok(format!("the job is stopped at {}", attempt.savepoint));
        }
        let fate = self
            .rest
            .job(job)
            .await?
            .map_or("is not on the cluster".to_owned(), |job| format!("is {}", job.state.to_lowercase()));
        let last =
            if savepoint.is_empty() { String::new() } else { format!(" (Weir's last was {savepoint})") };
        Ok(format!(
            "the job {fate}; to run it again, delete the pipeline and apply it with `from_savepoint`{last}"
        ))
    }

    /// Returns the restart that the request needs, or `None` if the job is as asked. It first checks what it
    /// can, so that a job which could not resume is not stopped.
    async fn prepare(&mut self, request: &Request) -> anyhow::Result<Option<Attempt>> {
        let (current, host) = (self.rest.current().await?, &self.job.engines.host);
        let record = &mut self.journal.record;
        if let Some((job, plan)) = &current {
            // A job that somebody else submitted is taken to be the one that the pipeline describes.
            let known = record
                .running
                .take()
                .map_or_else(|| Launch::new(&self.config, Placement::new(), None, host), Ok)?;
            record.running = Some(known).map(|mut known| {
                known.placement = plan.placement.clone();
                known
            });
            record.job = job.id.clone();
        }
        let target = Launch::new(&self.config, request.placement.clone(), record.running.as_ref(), host)?;
        let stranded = record.attempt.as_ref().map(|attempt| attempt.savepoint.clone());
        let (old_job, savepoint) = match (current, stranded) {
            (Some(_), _) if record.running.as_ref() == Some(&target) => return Ok(None),
            (Some((job, _)), _) => {
                ensure!(
                    job.is_running(),
                    "the job is not running with all its tasks, so it can make no savepoint"
                );
                (Some(job.id), String::new())
            }
            (None, Some(savepoint)) => (None, savepoint),
            (None, None) if request.is_first && record.running.is_none() => {
                if self.config.from_savepoint.is_none() {
                    self.job.engines.claims.take(&self.job.name, "")?;
                }
                (None, self.config.from_savepoint.clone().unwrap_or_default())
            }
            (None, None) => anyhow::bail!(self.absence().await?),
        };
        let nodes = self.rest.nodes().await?;
        let missing = target.placement.values().find(|node| !nodes.contains(node));
        missing.map_or(Ok(()), |node| Err(anyhow::anyhow!("Flink has no TaskManager on {node}")))?;
        for launch in self.journal.record.running.iter().filter(|_| old_job.is_some()).chain([&target]) {
            launch.provide(&self.rest, host).await?;
        }
        Ok(Some(Attempt::new(request.id, target, old_job, savepoint)))
    }
}

#[tonic::async_trait]
impl Driver for FlinkDriver {
    async fn view(&mut self) -> anyhow::Result<pb::EngineView> {
        let view = match self.rest.current().await? {
            Some((job, plan)) if job.is_running() => pb::EngineView { running: true, ..plan.view() },
            Some((job, plan)) => {
                let state = job.state.to_lowercase().replace("running", "waiting for some of its tasks");
                let cause = self.rest.failure(&job.id).await.map(|cause| format!(", after {cause}"));
                pb::EngineView {
                    error: format!("the job is {state}{}", cause.unwrap_or_default()),
                    ..plan.view()
                }
            }
            None => pb::EngineView { error: self.absence().await?, ..Default::default() },
        };
        let restart_seconds = self.journal.record.pause_seconds.unwrap_or(GUESSED_PAUSE_SECONDS);
        let abilities = Some(pb::EngineAbilities { cannot_move: String::new(), restart_seconds });
        Ok(pb::EngineView { nodes: self.rest.nodes().await?, abilities, ..view })
    }

    async fn preview(&mut self, _: &pb::Pipeline) -> anyhow::Result<pb::EngineView> {
        let now = self.view().await?;
        let (host, name) = (&self.job.engines.host, &self.job.name);
        ensure!(!now.nodes.is_empty(), "no TaskManager offers an external resource `weir-NODE`");
        if let Some(workers) =
            self.config.workers.as_ref().filter(|_| now.nodes.contains(&self.job.engines.node))
        {
            groups::locate(workers, &self.job.engines.args).await?;
        }
        let written =
            Launch::new(&self.config, Placement::new(), None, host)?.plan(&self.rest, host, name).await?;
        let pb::EngineView { operators, streams, .. } = Plan::read(&written)?.view();
        plan::is_of(&written, name)
            .then_some(())
            .context("the job sets `weir.pipeline` itself; leave that to Weir")?;
        Ok(pb::EngineView { operators, streams, ..now })
    }

    async fn steer(&mut self, request: &Request) -> anyhow::Result<pb::EngineOutcome> {
        if let Some(open) = self.journal.record.attempt.clone().filter(|open| !open.is_stranded) {
            let (is_this_one, outcome) = (open.request == request.id, self.carry_on(open).await?);
            if is_this_one {
                return Ok(outcome);
            }
        }
        let begun = async {
            let attempt = self.prepare(request).await?;
            self.store(attempt.as_ref()).map(|()| attempt)
        };
        match begun.await {
            Ok(Some(attempt)) => {
                // Only this attempt's pause is kept, since an interrupted one says nothing of the next.
                let outcome = self.carry_on(attempt).await?;
                self.journal.record.pause_seconds =
                    outcome.pause_seconds.or(self.journal.record.pause_seconds);
                let _ = self.journal.save();
                Ok(outcome)
            }
            Ok(None) => Ok(pb::EngineOutcome::default()),
            Err(error) => Ok(pb::EngineOutcome { error: format!("{error:#}"), ..Default::default() }),
        }
    }

    async fn tidy(&mut self) -> bool {
        let is_due = self.tidied_at.is_none_or(|at| at.elapsed() > STRANDED_WAIT);
        if let Some(open) = self.journal.record.attempt.clone().filter(|_| is_due) {
            drop(self.carry_on(open).await);
            self.tidied_at = Some(Instant::now());
        }
        self.journal.record.attempt.is_none()
    }
}
