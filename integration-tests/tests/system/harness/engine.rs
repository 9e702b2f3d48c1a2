//! A simulated engine that calls its agents: `read`, `shrink` and `store`, with made-up counters. Its
//! workers are real processes that do nothing.

use std::{
    collections::BTreeMap,
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use weir_proto::v1::{self as pb, engine_service_client::EngineServiceClient};

use super::Process;

const NODES: [&str; 3] = ["edge-1", "edge-2", "cloud-1"];
/// Each with its events a second, in and out.
const OPERATORS: [(&str, f64, f64); 4] =
    [("read", 1000.0, 1000.0), ("parse", 1000.0, 1000.0), ("shrink", 1000.0, 10.0), ("store", 10.0, 0.0)];

#[derive(Default)]
pub struct Job {
    pub placement: BTreeMap<String, String>,
    pub restarts: u32,
    pub abilities: pb::EngineAbilities,
    /// It cannot start there.
    pub broken_node: Option<&'static str>,
    /// It takes a plan, and does not get on with it.
    pub is_stalled: bool,
}

pub struct Engine {
    job: Arc<Mutex<Job>>,
    pub workers: BTreeMap<&'static str, Process>,
    _runtime: tokio::runtime::Runtime,
}

impl Job {
    fn view(&self) -> pb::EngineView {
        let stream = |pair: &[(&str, f64, f64)]| pb::Stream {
            from: pair[0].0.into(),
            to: pair[1].0.into(),
            ..Default::default()
        };
        let broken = self.broken_node.filter(|broken| self.placement.values().any(|node| node == broken));
        pb::EngineView {
            operators: OPERATORS.map(|(name, ..)| name.into()).into(),
            streams: OPERATORS.windows(2).map(stream).collect(),
            placement: self.placement.clone(),
            running: !self.placement.is_empty() && broken.is_none() && !self.is_stalled,
            nodes: NODES.map(Into::into).into(),
            abilities: Some(self.abilities.clone()),
            error: broken.map(|node| format!("no disk on {node}")).unwrap_or_default(),
            ..Default::default()
        }
    }

    fn tasks(&self, node: &str, seconds: f64) -> Vec<pb::TaskCounters> {
        let task = |(name, rate_in, rate_out): (&str, f64, f64)| {
            let [events_in, events_out] = [rate_in, rate_out].map(|rate| (rate * seconds) as u64);
            let histogram =
                Some(pb::Histogram { upper_bounds_micros: vec![30_000], counts: vec![events_in] });
            let latency = (name == "store")
                .then_some(pb::PriorityLatency { priority: pb::Priority::Medium.into(), histogram });
            pb::TaskCounters {
                operator: name.into(),
                series: self.restarts.to_string(),
                seconds,
                events_in,
                events_out,
                bytes_in: 200 * events_in,
                bytes_out: 200 * events_out,
                latencies: latency.into_iter().collect(),
                ..Default::default()
            }
        };
        let is_here =
            |(name, ..): &(&str, f64, f64)| self.placement.get(*name).is_some_and(|host| host == node);
        OPERATORS.into_iter().filter(is_here).map(task).collect()
    }
}

async fn keep_calling(job: Arc<Mutex<Job>>, pipeline: String, node: &str, socket: String) {
    let channel = tonic::transport::Endpoint::from_shared(socket).unwrap().connect_lazy();
    let (mut agent, started) = (EngineServiceClient::new(channel), Instant::now());
    loop {
        let (view, tasks) = {
            let job = job.lock().unwrap();
            (job.view(), job.tasks(node, started.elapsed().as_secs_f64()))
        };
        let _ = agent.count(pb::CountRequest { pipeline: pipeline.clone(), tasks }).await;
        if let Ok(plan) =
            agent.get_plan(pb::GetPlanRequest { pipeline: pipeline.clone(), view: Some(view) }).await
        {
            let (plan, mut job) = (plan.into_inner().placement, job.lock().unwrap());
            if !plan.is_empty() && plan != job.placement {
                (job.placement, job.restarts) = (plan, job.restarts + 1);
            }
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

impl Engine {
    /// `sockets` has each node's, as NODE.sock.
    pub fn start(pipeline: &str, sockets: &Path, job: Job) -> Engine {
        let (job, runtime) = (Arc::new(Mutex::new(job)), tokio::runtime::Runtime::new().unwrap());
        let worker = |node: &'static str| {
            runtime.spawn(keep_calling(
                job.clone(),
                pipeline.to_owned(),
                node,
                format!("unix://{}/{node}.sock", sockets.display()),
            ));
            let marks = [format!("-Dweir.node={node}"), format!("-Dweir.pipeline={pipeline}")];
            (
                node,
                Process(
                    Command::new("sh")
                        .args(["-c", "read line"])
                        .args(marks)
                        .stdin(Stdio::piped())
                        .spawn()
                        .unwrap(),
                ),
            )
        };
        Engine { workers: NODES.map(worker).into(), job, _runtime: runtime }
    }

    pub fn job(&self) -> MutexGuard<'_, Job> {
        self.job.lock().unwrap()
    }
}
