//! Keeps what the control loop has lately seen, in memory only.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use prost::Message;
use weir_control::{
    health::{figures, workers},
    policy::pipeline_round::PipelineRound,
};
use weir_model::pipeline::priority::PRIORITIES;
use weir_proto::v1 as pb;

const INTERVALS_KEPT: usize = 240;

#[derive(Default)]
pub struct Observations(Mutex<History>);

#[derive(Default)]
struct History {
    /// The snapshot and the tuner's answer are the last interval's.
    /// Each is empty if its service gave no answer.
    snapshot: Arc<pb::Snapshot>,
    tuned: Arc<pb::TuneResponse>,
    /// The key is the deployment's uid.
    findings: HashMap<String, pb::Finding>,
    /// The key is the deployment's uid. Points are kept encoded, which takes a quarter of the memory.
    points: HashMap<String, VecDeque<Vec<u8>>>,
}

impl Observations {
    pub fn snapshot(&self) -> Arc<pb::Snapshot> {
        self.0.lock().snapshot.clone()
    }

    pub fn tuned(&self) -> Arc<pb::TuneResponse> {
        self.0.lock().tuned.clone()
    }

    pub fn finding(&self, uid: &str) -> Option<pb::Finding> {
        self.0.lock().findings.get(uid).cloned()
    }

    pub fn set_findings(&self, findings: HashMap<String, pb::Finding>) {
        self.0.lock().findings = findings;
    }

    /// Notes an interval. It adds a point for each pipeline in `cases`, and forgets the other pipelines.
    pub fn add(
        &self,
        snapshot: Arc<pb::Snapshot>,
        tuned: Arc<pb::TuneResponse>,
        cases: &[PipelineRound],
        now: SystemTime,
    ) {
        let mut history = self.0.lock();
        (history.snapshot, history.tuned) = (snapshot, tuned);
        let mut old = std::mem::take(&mut history.points);
        for case in cases {
            let mut points = old.remove(&case.deployment.uid).unwrap_or_default();
            if points.len() >= INTERVALS_KEPT {
                points.pop_front();
            }
            points.push_back(
                pb::HistoryPoint { time: Some(now.into()), ..point(case).unwrap_or_default() }
                    .encode_to_vec(),
            );
            history.points.insert(case.deployment.uid.clone(), points);
        }
    }

    pub fn points(&self, uid: &str) -> Vec<pb::HistoryPoint> {
        self.0
            .lock()
            .points
            .get(uid)
            .into_iter()
            .flatten()
            .flat_map(|point| pb::HistoryPoint::decode(&point[..]))
            .collect()
    }
}

fn point(case: &PipelineRound) -> Option<pb::HistoryPoint> {
    let (figures, metrics) = case.figures.zip(case.metrics)?;
    let all = figures::by_priority(case.deployment, metrics);
    let worst = |priority: &pb::Priority| {
        figures::worst(all.iter().filter(|point| point.priority() == *priority)).cloned()
    };
    let worker = |worker: &pb::WorkerMetrics| pb::WorkerPoint {
        node: worker.node.clone(),
        limit_millicores: worker.mean_limit_millicores,
        used_millicores: worker.used_millicores,
    };
    Some(pb::HistoryPoint {
        time: None,
        figures: Some(figures),
        priorities: PRIORITIES.iter().filter_map(worst).collect(),
        workers: workers(case.deployment, metrics).map(worker).collect(),
    })
}
