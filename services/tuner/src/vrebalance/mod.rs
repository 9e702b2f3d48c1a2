//! VRebalance, as in Algorithm 1 of Shahid's thesis (2023): for each load level, try limits by
//! Bayesian optimisation, and then keep the least that always met the objective.

mod surrogate;

use weir_proto::v1 as pb;

use crate::proposal::{Measured, assigned, capacity::Claim};

const LEAST_TRIALS: usize = 5;
const MOST_TRIALS: usize = 16;
const MISSES_TO_EXPLORE_AGAIN: u32 = 2;
const MOST_LEVELS: usize = 10;
/// The range of the load is not known beforehand, so levels are this factor apart.
const LEVEL_WIDTH: f64 = std::f64::consts::SQRT_2;

#[derive(Clone, prost::Message)]
pub(crate) struct VRebalance {
    /// What the limits of a trial are for.
    #[prost(string, repeated, tag = "1")]
    nodes: Vec<String>,
    /// The last used comes last.
    #[prost(message, repeated, tag = "2")]
    levels: Vec<Level>,
    #[prost(uint32, tag = "3")]
    misses: u32,
}

#[derive(Clone, prost::Message)]
struct Level {
    #[prost(sint32, tag = "1")]
    number: i32,
    #[prost(message, repeated, tag = "2")]
    trials: Vec<Trial>,
    /// Its last answer was a trial, whose result is still to come.
    #[prost(bool, tag = "3")]
    trying: bool,
}

#[derive(Clone, prost::Message)]
struct Trial {
    #[prost(uint32, repeated, tag = "1")]
    millicores: Vec<u32>,
    #[prost(double, tag = "2")]
    worst_p95_ms: f64,
}

impl Trial {
    fn total(&self) -> f64 {
        self.millicores.iter().copied().map(f64::from).sum()
    }

    /// What the search minimises. The thesis's equation would aim at half the objective, so this
    /// is the score of the original program.
    fn score(&self, slo_ms: f64) -> f64 {
        self.total() * if self.worst_p95_ms > slo_ms { self.worst_p95_ms } else { slo_ms - self.worst_p95_ms }
    }
}

impl VRebalance {
    pub fn propose(&mut self, measured: &Measured, acquisition: pb::Acquisition) -> Vec<Claim> {
        let pb::TunePipeline { workers, slo_p95_ms, events_per_second, .. } = measured.pipeline;
        let mut sorted: Vec<&pb::TuneWorker> = workers.iter().collect();
        sorted.sort_by_key(|worker| &worker.node);
        let nodes: Vec<String> = sorted.iter().map(|worker| worker.node.clone()).collect();
        if nodes != self.nodes {
            *self = VRebalance { nodes, ..VRebalance::default() };
        }
        // A loan hides that the limits did not do.
        let borrowed = workers.iter().any(|worker| worker.lent_millicores() > 0.0);
        self.misses = if measured.late() || borrowed { self.misses.saturating_add(1) } else { 0 };
        let mut level = self.take_level(events_per_second.max(1e-3).log(LEVEL_WIDTH).round() as i32);
        let explores = |level: &Level| {
            level.trials.len() < LEAST_TRIALS
                || (level.trials.len() < MOST_TRIALS && self.misses >= MISSES_TO_EXPLORE_AGAIN)
        };

        let millicores: Vec<u32> = sorted.iter().map(|worker| assigned(worker)).collect();
        // If nothing finished, events have waited for the whole interval, or there were none.
        let unfinished = if measured.late() { slo_p95_ms + measured.seconds * 1e3 } else { 0.0 };
        let mut worst_p95_ms =
            measured.p95_ms().unwrap_or(unfinished).max(if borrowed { slo_p95_ms.next_up() } else { 0.0 });
        for repeat in level.trials.iter_mut().filter(|trial| trial.millicores == millicores) {
            worst_p95_ms = worst_p95_ms.max(repeat.worst_p95_ms);
            repeat.worst_p95_ms = worst_p95_ms;
        }
        if (level.trying || explores(&level)) && level.trials.len() < MOST_TRIALS {
            level.trials.push(Trial { millicores, worst_p95_ms });
        }

        level.trying = explores(&level);
        let (limits, reason) = if level.trying {
            let limits = surrogate::next_trial(&level.trials, *slo_p95_ms, measured.bounds(), acquisition);
            (limits, format!("trial {} at this load level", level.trials.len() + 1))
        } else {
            level.best(*slo_p95_ms)
        };
        let claim = if level.trying { Claim::yielding } else { Claim::whole };
        self.levels.push(level);
        let limit_of = |worker: &pb::TuneWorker| {
            let limit = self.nodes.binary_search(&worker.node).ok().and_then(|index| limits.get(index));
            measured.limit(limit.copied().unwrap_or(assigned(worker)).into())
        };
        workers.iter().map(|worker| claim(limit_of(worker), reason.clone())).collect()
    }

    fn take_level(&mut self, number: i32) -> Level {
        let known = self.levels.iter().position(|level| level.number == number);
        let level = known.map_or(Level { number, ..Level::default() }, |index| self.levels.remove(index));
        self.levels.drain(..(self.levels.len() + 1).saturating_sub(MOST_LEVELS));
        level
    }
}

impl Level {
    fn best(&self, slo_ms: f64) -> (Vec<u32>, String) {
        let met = self.trials.iter().filter(|trial| trial.worst_p95_ms <= slo_ms);
        let (trial, what) = match met.min_by(|a, b| a.total().total_cmp(&b.total())) {
            None => (
                self.trials.iter().min_by(|a, b| a.worst_p95_ms.total_cmp(&b.worst_p95_ms)),
                "the least late",
            ),
            least => (least, "the least that always met the objective"),
        };
        let reason = format!("of {} trials at this load level, this is {what}", self.trials.len());
        (trial.map(|trial| trial.millicores.clone()).unwrap_or_default(), reason)
    }
}
