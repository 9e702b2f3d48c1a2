//! Engines that run a pipeline in place of Weir's workers. Each sits behind the same seam: a
//! [`Worker`] observes and limits its part on one node, and a [`Driver`] sees and moves the whole.

mod caller;
mod claims;
mod flink;
mod groups;
mod http;
mod journal;
mod kubernetes;
mod process;
mod prometheus;
mod sampler;
mod supervisor;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use weir_model::catalog::EngineConfig;
use weir_proto::v1 as pb;

pub use caller::{CallRouter, serve};
pub use claims::Claims;
pub use supervisor::{Registry, Supervisor};

/// A placement maps each operator to its node.
type Placement = BTreeMap<String, String>;

#[derive(clap::Args, Clone, Default)]
#[group(id = "engines")]
pub struct Args {
    /// A cgroup that pipelines may adopt, with all below it [default: none]
    #[arg(long, value_name = "DIR")]
    pub allow_cgroup: Vec<PathBuf>,
    /// A systemd unit that pipelines may adopt; `*` allows any [default: none]
    #[arg(long, value_name = "UNIT")]
    pub allow_unit: Vec<String>,
    /// A Unix socket to make for engines that call Weir, as Storm does; the agent's user and group may use it
    #[arg(long, value_name = "PATH")]
    pub engine_socket: Option<PathBuf>,
    /// The Kubernetes API server [default: that of the pod that the agent runs in]
    #[arg(long, value_name = "URL")]
    pub kube_api: Option<String>,
    /// Where `token` and `ca.crt` for that server are [default: those of the pod's service account]
    #[arg(long, value_name = "DIR")]
    pub kube_credentials: Option<PathBuf>,
}

/// This is all that the drivers of engines know of their node.
pub struct Engines {
    /// This is the node's name.
    pub node: String,
    pub host: weir_operators::api::host::Host,
    pub enforcer: Arc<crate::cpu::Enforcer>,
    pub status: tokio::sync::watch::Sender<pb::AgentStatus>,
    pub stopping: weir_mesh::Shutdown,
    pub args: Args,
    pub report_interval: Duration,
    pub capacity_millicores: u32,
    pub call_router: CallRouter,
    pub claims: Claims,
}

/// A job is one pipeline on one agent.
#[derive(Clone)]
struct Job {
    engines: Arc<Engines>,
    name: String,
    /// The job keeps here what must outlive the agent. It is `None` until the job is deployed.
    directory: Option<PathBuf>,
}

/// A request is what the analyzer asks of an engine.
struct Request {
    /// This is the deployment's `steered_at`.
    id: u64,
    placement: Placement,
    /// The pipeline has only just been applied, so there is no state to lose.
    is_first: bool,
}

#[tonic::async_trait]
trait Driver: Send {
    async fn view(&mut self) -> anyhow::Result<pb::EngineView>;

    /// Returns the job as it would be under this pipeline.
    async fn preview(&mut self, _: &pb::Pipeline) -> anyhow::Result<pb::EngineView> {
        self.view().await
    }

    /// Brings the job to the placement, or else back to the old one. An error means that the outcome is not
    /// known yet, and the call is repeated.
    async fn steer(&mut self, _: &Request) -> anyhow::Result<pb::EngineOutcome> {
        Ok(pb::EngineOutcome::default())
    }

    /// Continues whatever a request has left undone. Returns false if some is still left.
    async fn tidy(&mut self) -> bool {
        true
    }
}

#[derive(Default)]
struct AppliedLimit {
    /// This is the limit that was read back, or 0 if there is none.
    millicores: u32,
    /// This says why the limit is not what was asked for.
    note: String,
    pid: u32,
}

#[derive(Clone, Copy, Default)]
struct CpuTime {
    used_seconds: f64,
    throttled_seconds: f64,
}

#[derive(Default)]
struct Reading {
    tasks: Vec<pb::TaskCounters>,
    /// Each process or cgroup maps to its total CPU time since it began.
    cpu: BTreeMap<String, CpuTime>,
}

#[tonic::async_trait]
trait Worker: Send {
    /// Sets the limit, or with `None` only reads it. It is called before every reading, so it must be cheap.
    async fn limit(&mut self, millicores: Option<u32>) -> anyhow::Result<AppliedLimit>;

    async fn observe(&mut self) -> anyhow::Result<Reading>;

    /// Gives back the limits that it found.
    async fn release(&mut self);
}

/// A counter is the part of a [`Worker`] that differs between engines whose processes are in cgroups.
#[tonic::async_trait]
trait Counter: Send {
    async fn count(&mut self) -> anyhow::Result<Vec<pb::TaskCounters>>;
}

fn config(pipeline: &pb::Pipeline) -> anyhow::Result<EngineConfig> {
    Ok(EngineConfig::new(pipeline.engine.as_ref().context("it has no engine")?)?)
}

fn driver(job: &Job, pipeline: &pb::Pipeline) -> anyhow::Result<Box<dyn Driver>> {
    Ok(match config(pipeline)? {
        EngineConfig::Flink(config) => Box::new(flink::FlinkDriver::new(job, *config)?),
        EngineConfig::Caller(config) => Box::new(caller::CallerDriver::new(job, &config)?),
        EngineConfig::Process(config) => Box::new(process::Process::new(job, *config)?),
        EngineConfig::Kubernetes(config) => Box::new(kubernetes::Pods::new(job, *config)?),
    })
}

fn worker(job: &Job, pipeline: &pb::Pipeline) -> anyhow::Result<Box<dyn Worker>> {
    let (counter, adopted): (Box<dyn Counter>, _) = match config(pipeline)? {
        EngineConfig::Flink(config) => (Box::new(flink::FlinkCounter::new(job, &config)?), config.workers),
        EngineConfig::Caller(config) => (Box::new(caller::CallerCounter::new(job)?), config.workers),
        EngineConfig::Process(config) => {
            let group = config.group.clone();
            (Box::new(process::Process::new(job, *config)?), Some(group))
        }
        EngineConfig::Kubernetes(config) => return Ok(Box::new(kubernetes::Pods::new(job, *config)?)),
    };
    Ok(Box::new(groups::CgroupWorker::new(job, adopted, counter)?))
}

/// Answers a check of a pipeline with an engine.
pub async fn check(engines: Arc<Engines>, id: u64, pipeline: pb::Pipeline) -> pb::CheckResult {
    let job = Job { engines, name: pipeline.name.clone(), directory: None };
    match async { driver(&job, &pipeline)?.preview(&pipeline).await }.await {
        Ok(view) => pb::CheckResult { id, view: Some(view), ..Default::default() },
        Err(error) => pb::CheckResult {
            id,
            problems: [(String::new(), format!("{error:#}"))].into(),
            ..Default::default()
        },
    }
}
