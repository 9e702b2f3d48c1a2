//! Engines that call Weir, such as Storm: they fetch their plan and hand over their counters on a Unix socket.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use prost::Message;
use tokio::{net::UnixListener, time::Instant};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Response, Status};
use weir_mesh::Usage;
use weir_model::{catalog::Caller, refusal};
use weir_proto::v1::{
    self as pb,
    engine_service_server::{EngineService, EngineServiceServer},
};

use super::{Counter, Driver, Job, Placement, Request, journal::Journal};

/// An engine's view and counters expire after this long.
const MEMORY: Duration = Duration::from_secs(30);
/// An engine that has only just started calls within this time.
const FIRST_CALL_WAIT: Duration = Duration::from_secs(15);
const LOOK_AGAIN: Duration = Duration::from_millis(100);
const LARGEST_CALL: usize = 1 << 20;
const MOST_BYTES: usize = 32 << 20;

/// The router holds what engines and their drivers exchange, by pipeline name.
#[derive(Default)]
pub struct CallRouter {
    plans: Mutex<HashMap<String, Placement>>,
    views: Mutex<Recent<String, pb::EngineView>>,
    tasks: Mutex<Recent<(String, String), pb::TaskCounters>>,
}

/// Each entry is stored with its arrival time and its size.
#[derive(Default)]
struct Recent<K, T>(BTreeMap<K, (T, Instant, usize)>);

impl<K: Ord, T> Recent<K, T> {
    fn add(&mut self, entries: impl Iterator<Item = (K, T, usize)>) -> Result<(), Status> {
        self.0.retain(|_, (_, at, _)| at.elapsed() < MEMORY);
        let mut held: usize = self.0.values().map(|(.., bytes)| bytes).sum();
        for (key, value, bytes) in entries {
            let bytes = bytes + 512;
            held += bytes;
            held -= self.0.remove(&key).map_or(0, |(.., bytes)| bytes);
            if held > MOST_BYTES {
                return Err(Status::resource_exhausted("this agent holds 32 MiB of what engines have said"));
            }
            self.0.insert(key, (value, Instant::now(), bytes));
        }
        Ok(())
    }

    fn iter(&self) -> impl Iterator<Item = (&K, &T)> {
        self.0.iter().filter(|(_, (_, at, _))| at.elapsed() < MEMORY).map(|(key, (value, ..))| (key, value))
    }
}

struct Service(Arc<super::Engines>);

fn check_name(pipeline: &str) -> Result<(), Status> {
    if (1..=127).contains(&pipeline.len()) {
        Ok(())
    } else {
        Err(refusal::bad_field("pipeline", "`pipeline` is missing, or too long"))
    }
}

#[tonic::async_trait]
impl EngineService for Service {
    async fn get_plan(
        &self,
        request: tonic::Request<pb::GetPlanRequest>,
    ) -> Result<Response<pb::GetPlanResponse>, Status> {
        let (pb::GetPlanRequest { pipeline, view }, router) = (request.into_inner(), &self.0.call_router);
        check_name(&pipeline)?;
        let view = view.ok_or_else(|| refusal::bad_field("view", "`view` is missing"))?;
        let (placement, bytes) =
            (router.plans.lock().get(&pipeline).cloned().unwrap_or_default(), view.encoded_len());
        router.views.lock().add([(pipeline, view, bytes)].into_iter())?;
        Ok(Response::new(pb::GetPlanResponse { placement }))
    }

    async fn count(
        &self,
        request: tonic::Request<pb::CountRequest>,
    ) -> Result<Response<pb::CountResponse>, Status> {
        let pb::CountRequest { pipeline, tasks } = request.into_inner();
        check_name(&pipeline)?;
        let entry = |mut task: pb::TaskCounters| {
            task.series = format!("{}/{}", task.operator, task.series);
            let bytes = task.encoded_len();
            ((pipeline.clone(), task.series.clone()), task, bytes)
        };
        self.0.call_router.tasks.lock().add(tasks.into_iter().map(entry))?;
        Ok(Response::new(pb::CountResponse {}))
    }
}

/// Binds the socket at once, and returns a future that serves it until the node stops.
pub fn serve(engines: &Arc<super::Engines>, path: &Path) -> Result<impl Future<Output = ()> + use<>, Usage> {
    let bind = || {
        let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o660)).map(|()| listener)
    };
    let listener = bind()
        .map_err(|error| Usage(format!("--engine-socket: cannot listen on {}: {error}", path.display())))?;
    let service = EngineServiceServer::new(Service(engines.clone())).max_decoding_message_size(LARGEST_CALL);
    let (stopping, path) = (engines.stopping.clone(), path.to_owned());
    Ok(async move {
        let serving = tonic::transport::Server::builder()
            .serve_with_incoming(service, UnixListenerStream::new(listener));
        if let Some(Err(error)) = stopping.run_until_cancelled(serving).await {
            tracing::error!("engines cannot call any more: {error}");
        }
        let _ = fs::remove_file(path);
    })
}

fn check_socket(job: &Job) -> anyhow::Result<()> {
    ensure!(
        job.engines.args.engine_socket.is_some(),
        "this engine calls the agent, which has no --engine-socket"
    );
    Ok(())
}

pub struct CallerCounter(Job);

impl CallerCounter {
    pub fn new(job: &Job) -> anyhow::Result<CallerCounter> {
        check_socket(job).map(|()| CallerCounter(job.clone()))
    }
}

#[tonic::async_trait]
impl Counter for CallerCounter {
    async fn count(&mut self) -> anyhow::Result<Vec<pb::TaskCounters>> {
        let tasks = self.0.engines.call_router.tasks.lock();
        Ok(tasks
            .iter()
            .filter(|((pipeline, _), _)| *pipeline == self.0.name)
            .map(|(_, task)| task.clone())
            .collect())
    }
}

pub struct CallerDriver {
    job: Job,
    patience: Duration,
    /// This is the last plan that the job ran under.
    good: Journal<pb::GetPlanResponse>,
}

impl CallerDriver {
    pub fn new(job: &Job, config: &Caller) -> anyhow::Result<CallerDriver> {
        check_socket(job)?;
        Ok(CallerDriver {
            job: job.clone(),
            patience: Duration::from_secs_f64(config.resume_seconds),
            good: Journal::open(job, "plan")?,
        })
    }

    fn publish(&self, plan: &Placement) {
        self.job.engines.call_router.plans.lock().insert(self.job.name.clone(), plan.clone());
    }

    fn latest(&self) -> Option<pb::EngineView> {
        let views = self.job.engines.call_router.views.lock();
        views.iter().find(|(pipeline, _)| **pipeline == self.job.name).map(|(_, view)| view.clone())
    }

    async fn until(
        &self,
        wait: Duration,
        is_wanted: impl Fn(&pb::EngineView) -> bool,
    ) -> Option<pb::EngineView> {
        let look = async {
            loop {
                match self.latest().filter(&is_wanted) {
                    Some(view) => return view,
                    None => tokio::time::sleep(LOOK_AGAIN).await,
                }
            }
        };
        tokio::time::timeout(wait, look).await.ok()
    }

    async fn reach(&self, plan: &Placement) -> Option<pb::EngineView> {
        self.publish(plan);
        let has_arrived = |view: &pb::EngineView| {
            // The plan is published again, since a deleted pipeline of this name may yet remove it.
            self.publish(plan);
            view.running && view.placement == *plan
        };
        self.until(self.patience, has_arrived).await
    }
}

impl Drop for CallerDriver {
    fn drop(&mut self) {
        if self.job.directory.is_some() {
            self.job.engines.call_router.plans.lock().remove(&self.job.name);
        }
    }
}

#[tonic::async_trait]
impl Driver for CallerDriver {
    async fn view(&mut self) -> anyhow::Result<pb::EngineView> {
        let view = self.until(FIRST_CALL_WAIT, |_| true).await;
        view.with_context(|| format!("no engine has called this agent about `{}`", self.job.name))
    }

    async fn steer(&mut self, request: &Request) -> anyhow::Result<pb::EngineOutcome> {
        let before = match self.view().await {
            Ok(before) => before,
            Err(silence) => {
                return Ok(pb::EngineOutcome { error: silence.to_string(), ..Default::default() });
            }
        };
        if self.good.record.placement.is_empty() {
            self.good.record.placement = before.placement.clone();
            self.good.save()?;
        }
        let old = self.good.record.placement.clone();
        if let Some(after) = self.reach(&request.placement).await {
            self.good.record.placement = after.placement;
            self.good.save()?;
            let has_moved = !old.is_empty() && old != request.placement;
            let pause_seconds =
                after.abilities.filter(|_| has_moved).map(|abilities| abilities.restart_seconds);
            return Ok(pb::EngineOutcome { pause_seconds, ..Default::default() });
        }
        let cause = self.latest().map(|view| view.error).filter(|why| !why.is_empty());
        let cause = cause.unwrap_or_else(|| format!("it was not running after {:?}", self.patience));
        let sequel = match old.is_empty() || old == request.placement {
            true => "",
            false if self.reach(&old).await.is_some() => "; it runs where it was",
            false => "; it is to go back, and is not running there yet",
        };
        self.publish(&old);
        Ok(pb::EngineOutcome {
            error: format!("the job did not start where it should: {cause}{sequel}"),
            ..Default::default()
        })
    }

    async fn tidy(&mut self) -> bool {
        self.publish(&self.good.record.placement);
        true
    }
}
