//! Submits a job, and watches it start.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde_json::{Value, json};
use tokio::time::Instant;
use weir_model::catalog::Flink;
use weir_operators::api::host::Host;

use super::rest::Rest;
use crate::engines::Placement;

pub const LOOK_AGAIN: Duration = Duration::from_millis(100);
/// A job that fails on its first events does so within this time.
const PROBATION: Duration = Duration::from_secs(2);
const LARGEST_JAR: u64 = 512 << 20;

/// A launch has all that it takes to submit a job again. It is stored on disk.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Launch {
    /// This is the jar's path on this node.
    #[prost(string, tag = "1")]
    pub path: String,
    /// The jar's name on the cluster is its hash, so a move runs the same code even if the file is replaced.
    #[prost(string, tag = "2")]
    pub jar: String,
    #[prost(string, optional, tag = "3")]
    entry_class: Option<String>,
    #[prost(string, repeated, tag = "4")]
    args: Vec<String>,
    #[prost(btree_map = "string, string", tag = "5")]
    pub placement: Placement,
}

pub enum Start {
    /// The job has run since this time, in seconds since 1970.
    Running(f64),
    Failed(String),
    /// Nothing more may be submitted, since another job from the same savepoint could double the output.
    OutOfHand(String),
}

pub fn wall_seconds() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Returns the jar's name on the cluster and its contents.
fn read_jar(path: &str, host: &Host) -> anyhow::Result<(String, Vec<u8>)> {
    let path = host.paths.resolve(path)?;
    let read = || {
        let found = path.metadata()?;
        ensure!(found.is_file() && found.len() <= LARGEST_JAR, "it is not a file of at most 512 MiB");
        let jar = std::fs::read(&path)?;
        ensure!(jar.starts_with(b"PK"), "it is not a jar");
        Ok((format!("weir-{:032x}.jar", xxhash_rust::xxh3::xxh3_128(&jar)), jar))
    };
    tokio::task::block_in_place(read).with_context(|| format!("cannot use {}", path.display()))
}

impl Launch {
    /// It keeps the jar of `running` unless the settings differ.
    pub fn new(
        config: &Flink,
        placement: Placement,
        running: Option<&Launch>,
        host: &Host,
    ) -> anyhow::Result<Launch> {
        let (path, entry_class, args) = (config.jar.clone(), config.entry_class.clone(), config.args.clone());
        let jar = match running
            .filter(|old| (&old.path, &old.entry_class, &old.args) == (&path, &entry_class, &args))
        {
            Some(old) => old.jar.clone(),
            None => read_jar(&path, host)?.0,
        };
        Ok(Launch { path, jar, entry_class, args, placement })
    }

    /// Returns the jar's id, after uploading the jar if the cluster does not have it.
    pub async fn provide(&self, rest: &Rest, host: &Host) -> anyhow::Result<String> {
        if let Some(id) = rest.jar(&self.jar).await? {
            return Ok(id);
        }
        let (name, jar) = read_jar(&self.path, host)?;
        ensure!(
            name == self.jar,
            "Flink no longer has the job's jar, and {} has been replaced; give a new jar a new name",
            self.path
        );
        rest.upload(&name, &jar).await?;
        rest.jar(&name).await?.context("Flink does not list the jar that it took")
    }

    fn request(&self, pipeline: &str) -> Value {
        let placement: Vec<String> =
            self.placement.iter().map(|(operator, node)| format!("{operator}={node}")).collect();
        json!({
            "entryClass": self.entry_class,
            "programArgsList": self.args,
            "flinkConfiguration": {"weir.pipeline": pipeline, "weir.placement": placement.join(",")},
        })
    }

    /// Returns the job's plan, for which Flink runs `main` only until the graph is built.
    pub async fn plan(&self, rest: &Rest, host: &Host, pipeline: &str) -> anyhow::Result<Value> {
        let answer = rest
            .post(&format!("/jars/{}/plan", self.provide(rest, host).await?), &self.request(pipeline))
            .await?;
        Ok(answer.map_err(|refusal| anyhow!("the job cannot be built: {}", refusal.cause))?["plan"].take())
    }

    /// Submits the job under `id`, so that doing it twice starts one job. The inner error is Flink's refusal.
    pub async fn submit(
        &self,
        rest: &Rest,
        host: &Host,
        pipeline: &str,
        id: &str,
        savepoint: &str,
    ) -> anyhow::Result<Result<(), String>> {
        if rest.job(id).await?.is_some() {
            return Ok(Ok(()));
        }
        let mut request = self.request(pipeline);
        (request["jobId"], request["savepointPath"]) =
            (id.into(), Some(savepoint).filter(|path| !path.is_empty()).into());
        let refusal = match self.provide(rest, host).await {
            Ok(jar) => {
                rest.post(&format!("/jars/{jar}/run"), &request).await?.err().map(|refusal| refusal.cause)
            }
            Err(error) => Some(format!("{error:#}")),
        };
        // Flink can refuse a job and list it all the same, so a refusal counts only if the job is not alive.
        let is_alive = refusal.is_some() && rest.job(id).await?.is_some_and(|job| !job.has_ended());
        Ok(refusal.filter(|_| !is_alive).map_or(Ok(()), Err))
    }
}

/// Returns whether the job has made a checkpoint, after which going back would repeat committed output.
pub async fn has_progressed(rest: &Rest, id: &str) -> anyhow::Result<bool> {
    let checkpoints = rest.try_get(&format!("/jobs/{id}/checkpoints")).await?;
    Ok(checkpoints
        .is_ok_and(|checkpoints| checkpoints["counts"]["completed"].as_u64().is_some_and(|count| count > 0)))
}

/// Waits for a job to start or fail. Returns `None` if Flink does not know the job.
pub async fn watch(rest: &Rest, id: &str, patience: Duration) -> anyhow::Result<Option<Start>> {
    let (deadline, mut up_since) = (Instant::now() + patience, None::<(Instant, f64)>);
    let state = loop {
        let Some(job) = rest.job(id).await? else { return Ok(None) };
        let is_starting = ["INITIALIZING", "CREATED", "RUNNING"].contains(&job.state.as_str());
        match up_since {
            Some((since, _)) if job.is_running() && since.elapsed() >= PROBATION => break None,
            _ if job.is_running() => _ = up_since.get_or_insert((Instant::now(), wall_seconds())),
            _ if job.state == "FINISHED" => break None,
            None if is_starting && Instant::now() < deadline => {}
            _ => break Some(job.state),
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    };
    let running = Start::Running(up_since.map_or(wall_seconds(), |(_, at)| at));
    let Some(state) = state else { return Ok(Some(running)) };
    if has_progressed(rest, id).await? {
        return Ok(Some(running));
    }
    Ok(Some(Start::Failed(match rest.failure(id).await {
        Some(failure) => failure,
        None if Instant::now() >= deadline => {
            format!("not all its tasks ran after {patience:?}; are there enough free slots?")
        }
        None => format!("it is {}", state.to_lowercase()),
    })))
}

/// Cancels a job and waits for its end. An error means that it may still run.
pub async fn cancel(rest: &Rest, id: &str) -> anyhow::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    rest.cancel(id).await?;
    while rest.job(id).await?.is_some_and(|job| !job.has_ended()) {
        ensure!(Instant::now() < deadline, "job {id} is slow to be cancelled");
        tokio::time::sleep(LOOK_AGAIN).await;
    }
    Ok(())
}
