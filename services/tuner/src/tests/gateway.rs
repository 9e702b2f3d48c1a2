//! A made-up worker: one queue with a backlog, at some latency for each utilisation.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use weir_proto::v1 as pb;

use crate::Tuner;

pub const SLO_MS: f64 = 200.0;
const SECONDS: f64 = 60.0;

pub struct Worker {
    pub tuner: Tuner,
    pub limit: u32,
    pub backlog: f64,
    pub cost_ms: f64,
    pub latency_ms: fn(f64) -> f64,
    /// The most by which the load strays in an interval.
    pub noise: f64,
    pub answer: pb::TuneResponse,
    random: ChaCha8Rng,
}

pub fn tuner(strategy: &str) -> Tuner {
    Tuner::new(weir_model::pipeline::tuning::parse(strategy).unwrap())
}

pub fn request(capacity_millicores: u32, pipelines: Vec<pb::TunePipeline>) -> pb::TuneRequest {
    let nodes = ["gw", "vm"].map(|name| pb::TuneNode { name: name.into(), capacity_millicores }).into();
    pb::TuneRequest { interval_seconds: SECONDS, nodes, pipelines }
}

pub fn pipeline(
    name: &str,
    offered: f64,
    p95_ms: f64,
    (limit, used, backlog): (u32, f64, f64),
) -> pb::TunePipeline {
    let worker = pb::TuneWorker {
        node: "gw".into(),
        limit_millicores: limit,
        used_millicores: used,
        backlog_events: backlog,
        ..Default::default()
    };
    pb::TunePipeline {
        name: name.into(),
        slo_p95_ms: SLO_MS,
        p95_ms: Some(p95_ms),
        events_per_second: offered,
        workers: vec![worker],
        ..Default::default()
    }
}

impl Worker {
    pub fn new(strategy: &str, limit: u32, latency_ms: fn(f64) -> f64) -> Worker {
        let (tuner, random, answer) = (tuner(strategy), ChaCha8Rng::seed_from_u64(1), Default::default());
        Worker { tuner, limit, backlog: 0.0, cost_ms: 1.0, latency_ms, noise: 0.0, answer, random }
    }

    /// Runs for some intervals, and counts the late ones.
    pub fn run(&mut self, intervals: usize, load: f64) -> usize {
        let mut interval = || {
            let offered = load * (1.0 + self.noise * self.random.random_range(-1.0..1.0));
            let most = f64::from(self.limit) / self.cost_ms;
            let (served, waiting) = (most.min(offered + self.backlog / SECONDS), self.backlog);
            self.backlog = (waiting + (offered - most) * SECONDS).max(0.0);
            let p95_ms =
                (self.latency_ms)((offered / most).min(0.99)) + waiting.max(self.backlog) / most * 1e3;
            let measured = pipeline("p", offered, p95_ms, (self.limit, served * self.cost_ms, self.backlog));
            self.answer = self.tuner.tune(&request(4000, vec![measured])).unwrap();
            self.limit = self.answer.limits[0].millicores;
            p95_ms > SLO_MS
        };
        (0..intervals).filter(|_| interval()).count()
    }

    /// The limit after each of so many intervals.
    pub fn limits(&mut self, intervals: usize, load: f64) -> Vec<u32> {
        (0..intervals).map(|_| (self.run(1, load), self.limit).1).collect()
    }

    pub fn obstacle(&self) -> pb::Obstacle {
        self.answer.diagnoses[0].obstacle()
    }
}
