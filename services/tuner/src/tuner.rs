//! Remembers an optimiser for each pipeline, and shares nodes out among them.

use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;
use weir_model::Problems;
use weir_proto::v1 as pb;

use crate::{capacity, optimiser::Optimiser, request};

/// Beyond this, the pipelines that were tuned longest ago are forgotten.
const MOST_PIPELINES: usize = 20_000;

#[derive(Default)]
pub struct Tuner {
    /// With the number of the call that last used each.
    optimisers: DashMap<String, (u64, Optimiser)>,
    calls: AtomicU64,
}

impl Tuner {
    pub fn tune(&self, request: &pb::TuneRequest) -> Result<pb::TuneResponse, Problems> {
        request::validate(request)?;
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let mut limits = Vec::new();
        for pipeline in &request.pipelines {
            let mut entry = self.optimisers.entry(pipeline.name.clone()).or_default();
            entry.0 = call;
            let proposal = entry.1.propose(pipeline, request.interval_seconds);
            for ((worker, millicores), reason) in
                pipeline.workers.iter().zip(proposal.millicores).zip(proposal.reasons)
            {
                limits.push(pb::TunedLimit {
                    pipeline: pipeline.name.clone(),
                    node: worker.node.clone(),
                    millicores,
                    reason,
                });
            }
        }
        capacity::share_out(&request.nodes, &mut limits);
        self.forget_oldest();
        Ok(pb::TuneResponse { limits })
    }

    fn forget_oldest(&self) {
        if self.optimisers.len() > MOST_PIPELINES {
            let mut used: Vec<u64> = self.optimisers.iter().map(|entry| entry.0).collect();
            used.sort_unstable();
            let Some(&newest_forgotten) = used.iter().rev().nth(MOST_PIPELINES) else { return };
            self.optimisers.retain(|_, (call, _)| *call > newest_forgotten);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A simulated worker: one queue, at a millisecond of CPU for each event.
    struct Worker {
        tuner: Tuner,
        limit: u32,
        backlog: f64,
        latency_ms: fn(f64) -> f64,
    }

    fn request(capacity_millicores: u32, pipelines: Vec<pb::TunePipeline>) -> pb::TuneRequest {
        let nodes = vec![pb::TuneNode { name: "gw".into(), capacity_millicores }];
        pb::TuneRequest { interval_seconds: 10.0, nodes, pipelines }
    }

    fn pipeline(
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
        };
        pb::TunePipeline {
            name: name.into(),
            slo_p95_ms: 200.0,
            p95_ms: Some(p95_ms),
            events_per_second: offered,
            workers: vec![worker],
            ..Default::default()
        }
    }

    impl Worker {
        fn new(limit: u32, latency_ms: fn(f64) -> f64) -> Worker {
            Worker { tuner: Tuner::default(), limit, backlog: 0.0, latency_ms }
        }

        /// Runs for some intervals, and counts the late ones.
        fn run(&mut self, intervals: usize, offered: f64) -> usize {
            let mut interval = || {
                let limit = f64::from(self.limit);
                let served = limit.min(offered + self.backlog / 10.0);
                let waiting = self.backlog;
                self.backlog += (offered - served) * 10.0;
                let p95_ms =
                    (self.latency_ms)((offered / limit).min(0.99)) + waiting.max(self.backlog) / limit * 1e3;
                let measured = pipeline("p", offered, p95_ms, (self.limit, served, self.backlog));
                self.limit = self.tuner.tune(&request(4000, vec![measured])).unwrap().limits[0].millicores;
                p95_ms > 200.0
            };
            (0..intervals).filter(|_| interval()).count()
        }
    }

    #[test]
    fn it_learns_how_busy_each_workload_can_be() {
        let mut tolerant = Worker::new(4000, |busy| 5.0 / (1.0 - busy));
        let mut sensitive = Worker::new(4000, |busy| 70.0 / (1.0 - busy));
        assert_eq!(tolerant.run(40, 1000.0), 0);
        assert!(sensitive.run(40, 1000.0) <= 1);
        assert!(tolerant.limit <= 1250, "{}", tolerant.limit);
        // It needs more than 1,538 to be on time.
        assert!((1550..=2000).contains(&sensitive.limit), "{}", sensitive.limit);
    }

    #[test]
    fn offered_load_decides_and_not_what_was_served() {
        let mut starved = Worker::new(300, |_| 20.0);
        starved.run(1, 1000.0);
        assert!(starved.limit > 1000, "{}", starved.limit);
        assert!(starved.run(20, 1000.0) <= 1 && starved.backlog == 0.0);

        let mut content = Worker::new(400, |_| 20.0);
        content.run(1, 300.0);
        assert!(content.limit <= 400, "{}", content.limit);
    }

    #[test]
    fn a_slow_link_gets_no_more_cpu() {
        let mut worker = Worker::new(1000, |_| 500.0);
        worker.run(30, 300.0);
        assert!(worker.limit <= 500, "{}", worker.limit);
    }

    #[test]
    fn capacity_beats_demand_and_the_floor() {
        let limits = |capacity| {
            let pipelines = vec![
                pipeline("big", 900.0, 900.0, (500, 500.0, 4000.0)),
                pipeline("small", 10.0, 5.0, (150, 10.0, 0.0)),
            ];
            let response = Tuner::default().tune(&request(capacity, pipelines)).unwrap();
            response.limits.iter().map(|limit| limit.millicores).collect::<Vec<_>>()
        };
        assert_eq!(limits(1000), [850, 150]);
        assert_eq!(limits(200), [100, 100]);
    }

    #[test]
    fn unsound_figures_are_refused_by_field() {
        let problems = Tuner::default()
            .tune(&request(1000, vec![pipeline("p", f64::NAN, 1.0, (1, -1.0, 0.0))]))
            .unwrap_err();
        let paths: Vec<&str> = problems.0.iter().map(|problem| problem.path.as_str()).collect();
        assert_eq!(paths, ["pipelines[0].events_per_second", "pipelines[0].workers[0].used_millicores"]);
    }
}
