//! Counts what happens in an interval, and writes it down as agents' reports for a real monitor.

use std::collections::BTreeMap;

use weir_model::{
    Problems,
    graph::OperatorIndex,
    latency::LatencyHistogram,
    pipeline::priority::{PRIORITIES, RANKS, Rank},
    scenario::fleet::Fleet,
};
use weir_monitor::History;
use weir_proto::v1 as pb;

use crate::{Simulation, station::Stop, world::World};

/// In events, by operator.
#[derive(Clone, Default)]
pub(crate) struct Counts {
    pub offered: Vec<f64>,
    /// Only those that came from another node, or from outside.
    pub entered: Vec<f64>,
    pub shed: Vec<f64>,
    waiting: Vec<f64>,
    /// With the part of an event that has not been recorded yet.
    latencies: Vec<[(f64, Option<LatencyHistogram>); RANKS]>,
    /// Over the whole run.
    pub wan_bytes: f64,
}

impl Counts {
    pub fn new(operators: usize) -> Counts {
        let zeros = || vec![0.0; operators];
        Counts {
            offered: zeros(),
            entered: zeros(),
            shed: zeros(),
            waiting: zeros(),
            latencies: vec![Default::default(); operators],
            wan_bytes: 0.0,
        }
    }

    /// What waits for a link is its sender's.
    pub fn operator_at(simulation: &Simulation, stop: Stop) -> OperatorIndex {
        match stop {
            Stop::Operator(operator) => operator,
            Stop::Link(stream) => simulation.scenario.graph.streams[stream].0,
        }
    }

    pub fn waiting_at(&mut self, simulation: &Simulation, stop: Stop) -> &mut f64 {
        &mut self.waiting[Counts::operator_at(simulation, stop)]
    }

    pub fn finish(&mut self, sink: OperatorIndex, priority: Rank, events: f64, seconds: f64) {
        let (unrecorded, histogram) = &mut self.latencies[sink][priority];
        let whole = (*unrecorded + events) as u64;
        *unrecorded += events - whole as f64;
        if whole > 0 {
            histogram.get_or_insert_default().record(((seconds * 1e6) as u64).saturating_add(1), whole);
        }
    }
}

impl World<'_> {
    /// Ends an interval.
    pub fn snapshot(&mut self) -> Result<pb::Snapshot, Problems> {
        let Simulation { scenario, settings, .. } = self.simulation;
        let mut handled = vec![0.0; self.routes.len()];
        for (route, entered) in self.routes.iter().zip(&mut self.counts.entered) {
            let entered = std::mem::take(entered);
            route.visits.iter().for_each(|&(operator, events)| handled[operator] += entered * events);
        }
        let mut operators = vec![Vec::new(); self.workers.len()];
        for (operator, events) in handled.into_iter().enumerate() {
            operators[self.worker_of[operator]].push(self.operator_sample(operator, events));
        }
        let mut workers: BTreeMap<usize, Vec<pb::WorkerSample>> = BTreeMap::new();
        for (worker, operators) in self.workers.iter_mut().zip(operators) {
            let [cpu_seconds, granted_cpu_seconds, lent_cpu_seconds] = std::mem::take(&mut worker.sums);
            let name = self.simulation.pipeline_name(worker.pipeline);
            let sample = pb::WorkerSample {
                pipeline: name.clone(),
                uid: name.clone(),
                memory_bytes: 0,
                seconds: settings.interval,
                // Work is booked when it starts, so a little of it can belong to the next interval.
                cpu_seconds: cpu_seconds.min(granted_cpu_seconds),
                granted_cpu_seconds,
                lent_cpu_seconds,
                throttled_seconds: worker
                    .buckets
                    .iter_mut()
                    .map(|bucket| std::mem::take(&mut bucket.throttled_seconds))
                    .sum::<f64>()
                    .min(settings.interval),
                limit_millicores: (1000.0 * (worker.assigned + worker.lent)).round() as u32,
                operators,
            };
            workers
                .entry(worker.node)
                .or_default()
                .extend(Some(sample).filter(|sample| !sample.operators.is_empty()));
        }

        let (history, mut links) =
            (History::default(), if settings.moves { probes(&scenario.fleet) } else { Vec::new() });
        for (index, node) in scenario.fleet.nodes.iter().enumerate() {
            let workers = workers.remove(&index).unwrap_or_default();
            let millicores = self.simulation.state.nodes[&node.name].agent.capacity_millicores;
            let capacity =
                Some(pb::Capacity { millicores, memory_bytes: node.memory_bytes as u64, speed: node.speed });
            if settings.moves || !workers.is_empty() {
                let links = std::mem::take(&mut links);
                history.record(
                    self.now,
                    pb::ReportRequest {
                        node: node.name.clone(),
                        capacity,
                        links,
                        workers,
                        interval_seconds: settings.interval,
                        unchanged: false,
                    },
                )?;
            }
        }
        history.snapshot(self.now, settings.interval)
    }

    fn operator_sample(&mut self, operator: OperatorIndex, events: f64) -> pb::OperatorSample {
        let Simulation { scenario, written, settings, .. } = self.simulation;
        let (graph, given) = (&scenario.graph, &written.operators[operator]);
        let inputs = graph.inputs[operator].iter().map(|&stream| &scenario.streams[stream]);
        let mean_size = inputs.map(|stream| stream.rate * stream.size_bytes).sum::<f64>()
            / scenario.operators[operator].rate.max(1e-12);
        // Counters are whole, so the rest is scaled to the count that is reported.
        let events = events.round();
        let (size, made) = (
            given.event_size_bytes.unwrap_or(mean_size),
            (events * given.selectivity.unwrap_or(1.0)).round(),
        );
        let lane = |((_, histogram), priority): (&mut (f64, Option<LatencyHistogram>), pb::Priority)| {
            Some(pb::PriorityLatency {
                priority: priority.into(),
                histogram: Some(histogram.take()?.to_message()),
            })
        };
        let (offered, own) =
            (std::mem::take(&mut self.counts.offered[operator]), &scenario.operators[operator]);
        pb::OperatorSample {
            timing: None,
            output_events: Vec::new(),
            name: given.name.clone(),
            epoch: 0,
            seconds: settings.interval,
            events_in: events as u64,
            bytes_in: (events * size) as u64,
            events_out: made as u64,
            bytes_out: (made * size * given.size_ratio.unwrap_or(1.0)) as u64,
            cpu_seconds: (events * self.seconds_per_event[operator]).min(settings.interval),
            offered_events: graph.inputs[operator].is_empty().then_some(offered),
            outputs: graph.downstream(operator).map(|next| graph.names[next].clone()).collect(),
            output_shares: graph.outputs[operator]
                .iter()
                .map(|&stream| written.streams[stream].share.unwrap_or(1.0))
                .collect(),
            latencies: self.counts.latencies[operator].iter_mut().zip(PRIORITIES).filter_map(lane).collect(),
            shed_events: std::mem::take(&mut self.counts.shed[operator]).round() as u64,
            levels: Some(pb::OperatorLevels {
                backlog_events: self.counts.waiting[operator].round() as u64,
                state_bytes: (own.paused_bytes + own.copied_bytes - given.memory_bytes) as u64,
                keyed_state_bytes: own.copied_bytes as u64,
                cached_state_bytes: (own.bytes - own.paused_bytes).max(0.0) as u64,
                ..Default::default()
            }),
        }
    }
}

/// As agents do it: the first node of each site probes the others there, and the other sites' first nodes.
fn probes(fleet: &Fleet) -> Vec<pb::LinkLatency> {
    let speakers: BTreeMap<usize, usize> =
        fleet.nodes.iter().enumerate().rev().map(|(index, node)| (node.site, index)).collect();
    let within = fleet
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(index, node)| [(speakers[&node.site], index), (index, speakers[&node.site])]);
    let between = speakers.values().flat_map(|&from| speakers.values().map(move |&to| (from, to)));
    let probe = |(from, to): (usize, usize)| {
        let mut hops = Vec::new();
        (from != to && fleet.network.route(from, to, &mut hops)).then(|| pb::LinkLatency {
            bandwidth: hops
                .iter()
                .map(|&hop| fleet.network.hops[hop].bandwidth_bps)
                .reduce(f64::min)
                .map(|bps| pb::Bandwidth { bps, ..Default::default() }),
            sent_bps: 0.0,
            from: fleet.nodes[from].name.clone(),
            to: fleet.nodes[to].name.clone(),
            latency_seconds: hops.iter().map(|&hop| fleet.network.hops[hop].latency_seconds).sum(),
        })
    };
    within.chain(between).filter_map(probe).collect()
}
