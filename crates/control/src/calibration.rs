//! Learns what the cost model's overheads are on this fleet, from its measurements and the outcomes of its moves.

use std::collections::BTreeMap;

use weir_model::pipeline::replicas::operator_of;
use weir_proto::v1 as pb;

use crate::placement::{demand::Work, topology::Topology};

/// These are the reference cores for a worker, and the reference CPU seconds for a batch, for one that crosses nodes,
/// for an event, and for a CPU second of a heavy operator's own work. They were measured on one machine, and hold until a fleet has shown its own.
const FIRST_COSTS: [f64; 5] = [0.004, 100e-6, 300e-6, 0.7e-6, 1.0];
const TERMS: usize = FIRST_COSTS.len();
const FIRST_CROSSING_SECONDS: f64 = 0.0005;
const FIRST_PAUSE_SECONDS: f64 = 0.002;
/// The first costs weigh as much as this many measurements, so they decide only what those leave open.
const WEIGHT_OF_FIRST: f64 = 0.05;
/// Measurements fade by this share in each interval, and by the second if they are of a delay.
const FADING: f64 = 2e-4;
const DELAY_FADING: f64 = 0.1;
const SWEEPS: usize = 200;
/// A pause is the median of this many.
const PAUSES_KEPT: usize = 15;

/// This is what has been learned, in the form that planning uses.
#[derive(Clone, Default)]
pub struct Overheads {
    pub fleet: pb::Overheads,
    /// A light operator takes this for each event. Without it, the other costs are taken to be exact.
    pub event_cpu_seconds: Option<f64>,
    /// Each kind of operator that has moved maps to what stands for it in place of the fleet's pause.
    pub pauses: BTreeMap<String, f64>,
}

impl From<pb::Overheads> for Overheads {
    fn from(fleet: pb::Overheads) -> Overheads {
        Overheads { fleet, ..Overheads::default() }
    }
}

/// This is a stored format.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Calibration {
    /// These are the normal equations for a factor on each of the first costs: a row of sums and a total for each.
    #[prost(double, repeated, tag = "1")]
    equations: Vec<f64>,
    #[prost(double, optional, tag = "2")]
    crossing_seconds: Option<f64>,
    /// This is how much longer than their time on the route the last moves paused, oldest first.
    #[prost(double, repeated, tag = "3")]
    pauses: Vec<f64>,
    /// This has the same for each kind of operator, since some have far more to hand over than others.
    #[prost(btree_map = "string, message", tag = "4")]
    pauses_by_kind: BTreeMap<String, Pauses>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Pauses {
    #[prost(double, repeated, tag = "1")]
    seconds: Vec<f64>,
}

fn remember(pauses: &mut Vec<f64>, seconds: f64) {
    pauses.push(seconds);
    pauses.drain(..pauses.len().saturating_sub(PAUSES_KEPT));
}

/// Returns the part of a worker's CPU that its operators take beyond what light ones would.
pub(crate) fn heavy_cores(work: &Work) -> f64 {
    (work.handling_cores - 2.0 * (FIRST_COSTS[1] * work.batches + FIRST_COSTS[3] * work.events)).max(0.0)
}

/// Of two in the middle it takes the lower, since a busy machine only ever adds to a delay.
fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied()
}

impl Calibration {
    pub fn overheads(&self) -> Overheads {
        let [worker_cores, batch_cpu_seconds, crossing_cpu_seconds, event_cpu_seconds, _] = self.costs();
        let usual = |pauses: &[f64]| median(pauses.to_vec()).map_or(FIRST_PAUSE_SECONDS, |own| own.max(0.0));
        let fleet = pb::Overheads {
            worker_cores,
            batch_cpu_seconds,
            crossing_cpu_seconds,
            crossing_seconds: self.crossing_seconds.unwrap_or(FIRST_CROSSING_SECONDS),
            pause_seconds: usual(&self.pauses),
        };
        let pauses =
            self.pauses_by_kind.iter().map(|(kind, own)| (kind.clone(), usual(&own.seconds))).collect();
        Overheads { fleet, event_cpu_seconds: Some(event_cpu_seconds), pauses }
    }

    /// Solves the equations one factor at a time, which keeps each from going below 0.
    fn costs(&self) -> [f64; TERMS] {
        let mut factors = [1.0; TERMS];
        for _ in 0..SWEEPS {
            for (own, row) in self.equations.chunks_exact(TERMS + 1).take(TERMS).enumerate() {
                let others: f64 =
                    (0..TERMS).filter(|other| *other != own).map(|other| row[other] * factors[other]).sum();
                factors[own] =
                    ((row[TERMS] + WEIGHT_OF_FIRST - others) / (row[own] + WEIGHT_OF_FIRST)).max(0.0);
            }
        }
        std::array::from_fn(|index| factors[index] * FIRST_COSTS[index])
    }

    pub fn learn_interval(&mut self, topology: &Topology) {
        self.learn_work(&topology.work);
        let mut delays = Vec::new();
        for tenant in topology.tenants.values().filter(|tenant| !tenant.is_booked) {
            let timing =
                |name: &str| tenant.metrics.operators.iter().find(|own| own.name == name)?.timing.as_ref();
            // Under a backlog or a CPU limit, events wait for other causes.
            let is_calm = tenant.metrics.workers.iter().all(|worker| worker.throttled_share < 0.01);
            for (flow, from, to) in tenant
                .demand
                .crossings(&tenant.hosts)
                .filter(|(flow, ..)| is_calm && flow.served >= 0.9 * flow.offered)
            {
                let transit = || {
                    Some(
                        timing(flow.to)?.transits.get(flow.from)?.seconds
                            - timing(flow.from)?.handling_seconds,
                    )
                };
                delays.extend(transit().map(|seconds| seconds - topology.links.latency_seconds(from, to)));
            }
        }
        if let Some(delay) = median(delays).filter(|delay| delay.is_finite()) {
            // One slow link must not make every crossing seem slow at once.
            let known = self.crossing_seconds.get_or_insert(FIRST_CROSSING_SECONDS);
            *known += DELAY_FADING
                * (delay
                    .clamp(0.0, 2.0 * *known + FIRST_CROSSING_SECONDS)
                    .min(20.0 * FIRST_CROSSING_SECONDS)
                    - *known);
        }
    }

    /// Errors count as shares of a worker's CPU, so one with a heavy operator weighs no more than any other.
    fn learn_work(&mut self, work: &[Work]) {
        self.equations.resize(TERMS * (TERMS + 1), 0.0);
        self.equations.iter_mut().for_each(|sum| *sum *= 1.0 - FADING);
        for own in work {
            // Without a term of its own, a heavy operator's work would be taken for overheads.
            let amounts = [1.0, own.batches, own.crossing_batches, own.events, heavy_cores(own)];
            let shares: [f64; TERMS] =
                std::array::from_fn(|index| amounts[index] * FIRST_COSTS[index] / own.reference_cores);
            let size: f64 = shares.iter().sum();
            // A worker that is far cheaper than expected would otherwise outweigh all others.
            let weight = (3.0 / size).min(1.0).powi(2);
            for (row, share) in
                self.equations.chunks_exact_mut(TERMS + 1).zip(shares).filter(|_| size.is_finite())
            {
                row.iter_mut()
                    .zip(shares.into_iter().chain([1.0]))
                    .for_each(|(sum, other)| *sum += weight * share * other);
            }
        }
    }

    /// Learns from the moves of a decision. `priced_with` must not have what other moves of its interval have taught.
    pub fn learn_moves(&mut self, decision: &pb::Decision, pipeline: &pb::Pipeline, priced_with: &Overheads) {
        let Overheads { fleet, pauses, .. } = priced_with;
        for migration in &decision.migrations {
            let name = operator_of(&migration.operator);
            let operator = pipeline.operators.iter().find(|own| operator_of(&own.name) == name);
            let (Some(operator), Some(measured), Some(predicted)) =
                (operator, migration.pause_seconds, migration.predicted_pause_seconds)
            else {
                continue;
            };
            let fixed = operator.pause_seconds.or(pauses.get(&operator.kind).copied());
            let beyond_route = measured - (predicted - fixed.unwrap_or(fleet.pause_seconds));
            if beyond_route.is_finite() {
                remember(&mut self.pauses, beyond_route);
                remember(
                    &mut self.pauses_by_kind.entry(operator.kind.clone()).or_default().seconds,
                    beyond_route,
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAVY: Work = Work {
        reference_cores: 0.6,
        handling_cores: 0.58,
        events: 60.0,
        batches: 60.0,
        crossing_batches: 0.0,
    };

    #[test]
    fn it_finds_a_fleet_s_own_costs_beside_a_heavy_operator() {
        let mut calibration = Calibration::default();
        let work = |(events, operators, crossings): (f64, f64, f64)| {
            let (batches, crossing_batches) = (operators * events.min(125.0), crossings * events.min(125.0));
            let reference_cores =
                0.004 + 30e-6 * batches + 600e-6 * crossing_batches + 9e-6 * events * operators;
            let handling_cores = 0.5 * reference_cores.min(100e-6 * batches);
            Work { reference_cores, handling_cores, events: events * operators, batches, crossing_batches }
        };
        let fleet =
            [(1.0, 3.0, 0.0), (100.0, 8.0, 0.0), (100.0, 1.0, 1.0), (5000.0, 4.0, 1.0), (20.0, 2.0, 2.0)];
        let workers: Vec<_> = fleet.into_iter().map(work).chain([HEAVY]).collect();
        (0..200).for_each(|_| calibration.learn_work(&workers));
        for (found, truth) in calibration.costs().into_iter().zip([0.004, 30e-6, 600e-6, 9e-6]) {
            assert!((found / truth - 1.0).abs() < 0.15, "{found} against {truth}");
        }
    }

    #[test]
    fn a_heavy_operator_alone_is_never_taken_for_overheads() {
        let mut calibration = Calibration::default();
        (0..20_000).for_each(|_| calibration.learn_work(&[HEAVY]));
        assert!(calibration.overheads().fleet.batch_cpu_seconds < 1.1 * FIRST_COSTS[1]);
    }

    #[test]
    fn each_kind_s_pause_follows_what_its_moves_have_taken_and_not_one_outlier() {
        let mut calibration = Calibration::default();
        let operator =
            |kind: &str| pb::Operator { name: kind.into(), kind: kind.into(), ..Default::default() };
        let pipeline = pb::Pipeline { operators: ["map", "join"].map(operator).into(), ..Default::default() };
        let maps = [0.031, 0.029, 2.0, 0.030, 0.030].map(|pause| ("map", pause));
        for (kind, pause) in maps.into_iter().chain([("join", 0.07)]) {
            let known = calibration.overheads();
            let migration = pb::Migration {
                operator: kind.into(),
                predicted_pause_seconds: Some(
                    0.02 + known.pauses.get(kind).unwrap_or(&known.fleet.pause_seconds),
                ),
                pause_seconds: Some(pause),
                ..Default::default()
            };
            calibration.learn_moves(
                &pb::Decision { migrations: vec![migration], ..Default::default() },
                &pipeline,
                &known,
            );
        }
        let pauses = calibration.overheads().pauses;
        assert!((pauses["map"] - 0.01).abs() < 1e-9 && (pauses["join"] - 0.05).abs() < 1e-9, "{pauses:?}");
    }
}
