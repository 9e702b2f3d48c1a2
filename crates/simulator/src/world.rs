//! Events on their way through workers and links.

use std::collections::BTreeMap;

use weir_control::state::State;
use weir_model::{
    graph::OperatorIndex,
    pipeline::{
        lending::{self, Lender},
        priority::{self, HIGH, LONGEST_BATCH_WAIT_SECONDS, RANKS, Scheduler},
        shedding, slo,
    },
    scenario::fleet::NodeIndex,
};

use crate::{
    Simulation,
    bucket::Bucket,
    event_queue::EventQueue,
    load::{Source, TICK, TICKS_PER_RATE},
    report::Counts,
    route::{Cost, Crossing, Route},
    station::{Batch, Station, Stop},
};

/// With priorities, a worker keeps its other work this far under its quota, and urgent events
/// leave the others their floors.
const REST_SHARE: f64 = weir_model::pipeline::priority::SHORT_OF_THE_QUOTA;
const URGENT_SHARE: f64 = 0.85;

#[derive(Clone)]
pub(crate) struct World<'a> {
    pub simulation: &'a Simulation,
    pub now: f64,
    ticks: u64,
    sources: Vec<Source<'a>>,
    event_queue: EventQueue<SimEvent>,
    /// One for each hop, and then two for each worker: for urgent events, and for the rest.
    stations: Vec<Station>,
    pub workers: Vec<Worker>,
    lenders: BTreeMap<NodeIndex, Lender>,
    /// These five are by operator.
    pub placement: Vec<NodeIndex>,
    pub worker_of: Vec<usize>,
    pub routes: Vec<Route>,
    pub seconds_per_event: Vec<f64>,
    costs: Vec<Cost>,
    crossings: Vec<Option<Crossing>>,
    services: Vec<Service>,
    pub counts: Counts,
}

#[derive(Clone)]
pub(crate) struct Worker {
    pub pipeline: usize,
    pub node: NodeIndex,
    /// In cores.
    pub assigned: f64,
    pub lent: f64,
    /// For urgent events, and for the rest.
    pub buckets: [Bucket; 2],
    /// CPU seconds in this interval: used, allowed, and lent.
    pub sums: [f64; 3],
    /// What its own limit would have left it, and when it last told of its strain.
    own_balance: f64,
    strained_at: f64,
}

/// How one pipeline's events are treated.
#[derive(Clone, Copy, Default)]
struct Service {
    scheduler: Scheduler,
    lanes: bool,
    endangered_after: [f64; RANKS],
    stale_after: [Option<f64>; RANKS],
}

#[derive(Clone)]
enum SimEvent {
    Arrival(Batch),
    Free(usize),
}

impl<'a> World<'a> {
    pub fn new(simulation: &'a Simulation) -> World<'a> {
        let Simulation { scenario, settings, .. } = simulation;
        let source = |index: usize| {
            Source::new(index, &scenario.graph.names[index], scenario.operators[index].rate, settings)
        };
        let mut world = World {
            simulation,
            now: 0.0,
            ticks: 0,
            sources: (0..scenario.operators.len())
                .filter(|&index| scenario.graph.inputs[index].is_empty())
                .map(source)
                .collect(),
            event_queue: EventQueue::new(),
            stations: vec![Station::default(); scenario.fleet.network.hops.len()],
            workers: Vec::new(),
            lenders: BTreeMap::new(),
            placement: Vec::new(),
            worker_of: Vec::new(),
            routes: Vec::new(),
            seconds_per_event: Vec::new(),
            costs: Vec::new(),
            crossings: Vec::new(),
            services: Vec::new(),
            counts: Counts::new(scenario.operators.len()),
        };
        world.converge(&simulation.state);
        world
    }

    /// Takes up the placements, limits and shedding of a desired state, as agents would.
    pub fn converge(&mut self, state: &State) {
        let Simulation { scenario, pipeline_of, members, .. } = self.simulation;
        let deployment = |pipeline: usize| &state.deployments[self.simulation.pipeline_name(pipeline)];
        let owner = |(operator, name): (usize, &String)| {
            scenario.fleet.node(&deployment(pipeline_of[operator]).operators.get(name)?.node)
        };
        let placement: Vec<NodeIndex> = scenario.graph.names.iter().enumerate().filter_map(owner).collect();
        let service = |pipeline: usize| {
            let (written, sheds) = (&deployment(pipeline).pipeline, deployment(pipeline).shedding);
            let objectives = slo::objectives(written);
            Service {
                scheduler: Scheduler::of(written),
                lanes: priority::uses_lanes(written),
                endangered_after: std::array::from_fn(|wanted| {
                    lending::DANGER * slo::range(&objectives, |_, rank| rank == wanted).0
                }),
                stale_after: shedding::stale_after(written).map(|seconds| seconds.filter(|_| sheds)),
            }
        };
        self.services = (0..members.len()).map(service).collect();
        if placement != self.placement {
            self.place(placement);
        }
        for worker in &mut self.workers {
            let limit = deployment(worker.pipeline).limits.get(&scenario.fleet.nodes[worker.node].name);
            worker.assigned = limit.map_or(0.0, |limit| f64::from(limit.0) / 1000.0);
            self.lenders.entry(worker.node).or_default();
        }
        let messages: Vec<_> = state.deployments.values().map(|deployment| deployment.to_message()).collect();
        for (&node, lender) in &mut self.lenders {
            let name = &scenario.fleet.nodes[node].name;
            lender.assign(name, state.nodes[name].agent.capacity_millicores, messages.iter());
        }
        self.enforce();
    }

    /// Puts the workers' assigned limits in force, and nothing more.
    pub fn stop_lending(&mut self) {
        self.lenders.clear();
        self.enforce();
    }

    fn enforce(&mut self) {
        for worker in &mut self.workers {
            let loan = self
                .lenders
                .get(&worker.node)
                .and_then(|lender| lender.loan(self.simulation.pipeline_name(worker.pipeline)));
            worker.lent = loan.map_or(0.0, |(lent, _)| f64::from(lent) / 1000.0);
            let shares =
                if self.services[worker.pipeline].lanes { [URGENT_SHARE, REST_SHARE] } else { [1.0; 2] };
            let cores = (worker.assigned + worker.lent).max(1e-3);
            worker.buckets.iter_mut().zip(shares).for_each(|(bucket, share)| bucket.set_limit(share * cores));
        }
    }

    fn place(&mut self, placement: Vec<NodeIndex>) {
        let simulation = self.simulation;
        self.routes = (0..placement.len()).map(|entry| Route::new(simulation, &placement, entry)).collect();
        // Events that are on their way when a stream's ends come together still cross the old link.
        let crossing = |stream| {
            Crossing::new(simulation, &placement, stream).or(self.crossings.get(stream).copied().flatten())
        };
        self.crossings = (0..simulation.scenario.streams.len()).map(crossing).collect();
        self.worker_of = simulation
            .pipeline_of
            .iter()
            .zip(&placement)
            .map(|(&pipeline, &node)| self.worker(pipeline, node))
            .collect();
        self.placement = placement;
        self.follow_costs();
        let hops = simulation.scenario.fleet.network.hops.len();
        let mut waiting: Vec<Batch> = self.stations[hops..].iter_mut().flat_map(Station::drain).collect();
        waiting.sort_by(|a, b| a.born.total_cmp(&b.born));
        for batch in waiting {
            *self.counts.waiting_at(self.simulation, batch.bound_for) -= batch.events;
            self.event_queue.plan(self.now, SimEvent::Arrival(batch));
        }
    }

    fn worker(&mut self, pipeline: usize, node: NodeIndex) -> usize {
        self.workers
            .iter()
            .position(|worker| (worker.pipeline, worker.node) == (pipeline, node))
            .unwrap_or_else(|| {
                // Spread evenly, so that no period is in step with another or with the ticks.
                let bucket = Bucket::new((0.3 + self.workers.len() as f64 * 0.618).fract());
                let buckets = [bucket.clone(), bucket];
                self.workers.push(Worker {
                    pipeline,
                    node,
                    assigned: 0.0,
                    lent: 0.0,
                    buckets,
                    sums: [0.0; 3],
                    own_balance: 0.0,
                    strained_at: 0.0,
                });
                self.stations.extend([Station::default(), Station::default()]);
                self.workers.len() - 1
            })
    }

    fn first_station_of(&self, worker: usize) -> usize {
        self.simulation.scenario.fleet.network.hops.len() + 2 * worker
    }

    /// Stops an operator's worker, while the operator is on its way there.
    pub fn pause(&mut self, operator: OperatorIndex, seconds: f64) {
        let first = self.first_station_of(self.worker_of[operator]);
        self.stations[first..first + 2]
            .iter_mut()
            .for_each(|station| station.free_at = station.free_at.max(self.now + seconds));
    }

    fn follow_costs(&mut self) {
        let Simulation { scenario, settings, .. } = self.simulation;
        let node = |operator: usize| &scenario.fleet.nodes[self.placement[operator]];
        let seconds = |(operator, name): (usize, &String)| {
            let drift =
                settings.drifts.get(name).map_or(0.0, |factor| (factor - 1.0) * self.now / settings.duration);
            scenario.operators[operator].cpu_seconds * (1.0 + drift) / node(operator).speed
        };
        self.seconds_per_event = scenario.graph.names.iter().enumerate().map(seconds).collect();
        let cost = |(entry, route): (usize, &Route)| {
            route.cost(self.simulation, &self.seconds_per_event, node(entry).cores)
        };
        self.costs = self.routes.iter().enumerate().map(cost).collect();
    }

    pub fn run_interval(&mut self) {
        self.follow_costs();
        for _ in 0..(self.simulation.settings.interval / TICK).round() as u64 {
            if self.ticks.is_multiple_of(TICKS_PER_RATE) {
                self.sources.iter_mut().for_each(|source| source.follow_trace(self.now));
            }
            (0..self.sources.len()).for_each(|source| self.emit(source));
            self.ticks += 1;
            let end = self.ticks as f64 * TICK;
            while let Some((at, what)) = self.event_queue.next_before(end) {
                self.now = at;
                match what {
                    SimEvent::Arrival(batch) => self.arrive(batch),
                    SimEvent::Free(station) => self.attend(station),
                }
            }
            self.now = end;
            self.account_for_limits();
        }
    }

    fn account_for_limits(&mut self) {
        let scenario = &self.simulation.scenario;
        for (index, worker) in
            self.workers.iter_mut().enumerate().filter(|_| scenario.overheads.worker_cores > 0.0)
        {
            if self.worker_of.contains(&index) {
                let work = TICK * scenario.overheads.worker_cores / scenario.fleet.nodes[worker.node].speed;
                worker.buckets[1].charge(self.now, work);
                worker.sums[0] += work;
            }
        }
        let mut any_loan = false;
        for Worker { assigned, lent, sums, own_balance, .. } in &mut self.workers {
            (sums[1], sums[2]) = (sums[1] + (*assigned + *lent) * TICK, sums[2] + *lent * TICK);
            *own_balance = (*own_balance + *assigned * TICK).clamp(-*assigned / 10.0, *assigned / 10.0);
            any_loan |= *lent > 0.0;
        }
        if any_loan
            && self.lenders.values_mut().fold(false, |changed, lender| lender.end_loans(self.now) | changed)
        {
            self.enforce();
        }
    }

    fn emit(&mut self, source: usize) {
        let (source, end) = (&mut self.sources[source], self.now + TICK);
        let (operator, mut events, mut born) = (source.operator, source.tick(), end);
        self.counts.offered[operator] += events;
        // Those that make the 95th percentile have waited for nearly twice the mean.
        born -= 1.9 * self.simulation.scenario.operators[operator].gather_seconds;
        let scheduler = self.services[self.simulation.pipeline_of[operator]].scheduler;
        if let Scheduler::MicroBatch(size) = scheduler {
            let (held, since) =
                (source.held.0 + events, if source.held.0 > 0.0 { source.held.1 } else { self.now });
            events = if end - since >= LONGEST_BATCH_WAIT_SECONDS { held } else { held - held % size as f64 };
            source.held = (held - events, if events > 0.0 { end } else { since });
            // Those that make the 95th percentile have waited for nearly all of their batch.
            born -= 0.95 * ((size - 1) as f64 / source.rate).min(LONGEST_BATCH_WAIT_SECONDS);
        }
        // Without sorting, no priority may always come first in its tick.
        let first = if scheduler == Scheduler::Fifo { self.ticks as usize } else { 0 };
        for priority in (first..first + RANKS).map(|turn| turn % RANKS) {
            let events = events * self.simulation.settings.mix[priority];
            if events > 0.0 {
                self.arrive(Batch {
                    bound_for: Stop::Operator(operator),
                    priority,
                    events,
                    born,
                    whole_at: end,
                    parts: 1,
                });
            }
        }
    }

    fn service_at(&self, stop: Stop) -> &Service {
        &self.services[self.simulation.pipeline_of[Counts::operator_at(self.simulation, stop)]]
    }

    fn arrive(&mut self, batch: Batch) {
        let service = self.service_at(batch.bound_for);
        let lane = service.scheduler.lane(batch.priority);
        let index = match batch.bound_for {
            Stop::Operator(operator) => {
                self.first_station_of(self.worker_of[operator]) + usize::from(lane != HIGH)
            }
            Stop::Link(stream) => self.crossings[stream].map_or(0, |crossing| crossing.hop),
        };
        let station = &mut self.stations[index];
        if station.free_at <= self.now && station.is_empty() {
            return self.serve(index, batch);
        }
        station.push(lane, batch);
        *self.counts.waiting_at(self.simulation, batch.bound_for) += batch.events;
        self.keep_attending(index);
    }

    fn keep_attending(&mut self, index: usize) {
        let station = &mut self.stations[index];
        if !station.is_empty() && !std::mem::replace(&mut station.attended, true) {
            let at = station.free_at.max(self.now);
            self.event_queue.plan(at, SimEvent::Free(index));
        }
    }

    fn attend(&mut self, index: usize) {
        let mut station = std::mem::take(&mut self.stations[index]);
        while let Some(stale) = station.pop_stale(|batch| {
            self.service_at(batch.bound_for).stale_after[batch.priority]
                .is_some_and(|age| self.now - batch.born > age)
        }) {
            *self.counts.waiting_at(self.simulation, stale.bound_for) -= stale.events;
            self.counts.shed[Counts::operator_at(self.simulation, stale.bound_for)] += stale.events;
        }
        let next = if station.free_at <= self.now { station.pop() } else { None };
        station.attended = false;
        self.stations[index] = station;
        if let Some(batch) = next {
            *self.counts.waiting_at(self.simulation, batch.bound_for) -= batch.events;
            self.serve(index, batch);
        }
        self.keep_attending(index);
    }

    fn serve(&mut self, station: usize, batch: Batch) {
        match batch.bound_for {
            Stop::Operator(entry) => self.process(station, entry, batch),
            Stop::Link(stream) => {
                let (scenario, Some(crossing)) = (&self.simulation.scenario, self.crossings[stream]) else {
                    return;
                };
                let sent = self.now + batch.events * crossing.seconds_per_event;
                self.stations[station].free_at = sent;
                self.counts.wan_bytes += if crossing.between_sites {
                    batch.events * scenario.streams[stream].size_bytes
                } else {
                    0.0
                };
                let whole_at = sent.max(batch.whole_at + crossing.seconds_per_event) + crossing.delay;
                let onward =
                    Batch { bound_for: Stop::Operator(scenario.graph.streams[stream].1), whole_at, ..batch };
                self.event_queue.plan(self.now + crossing.delay, SimEvent::Arrival(onward));
            }
        }
    }

    /// Returns the CPU seconds that a tick's events take beside their own work.
    fn overhead(&self, entry: OperatorIndex, batch: &Batch) -> f64 {
        let Simulation { scenario, settings, gather_seconds, pipeline_of, .. } = self.simulation;
        if scenario.overheads == Default::default() && scenario.operators[entry].batch_cpu_seconds == 0.0 {
            return 0.0;
        }
        let most_batches = settings.mix[batch.priority] * TICK / gather_seconds[pipeline_of[entry]];
        let has_crossed = !scenario.graph.inputs[entry].is_empty();
        let seconds = self.routes[entry].overhead(scenario, batch.events, most_batches, has_crossed);
        seconds / scenario.fleet.nodes[self.placement[entry]].speed
    }

    fn process(&mut self, station: usize, entry: OperatorIndex, batch: Batch) {
        let (cost, index) = (self.costs[entry], self.worker_of[entry]);
        let (work, own) =
            (batch.events * cost.work + self.overhead(entry, &batch), station - self.first_station_of(index));
        let worker = &mut self.workers[index];
        let throttled_before = worker.buckets[own].throttled_seconds;
        let free_at = worker.buckets[own].run(self.now, work, cost.cores);
        let throttled = worker.buckets[own].throttled_seconds > throttled_before;
        if own == HIGH {
            worker.buckets[1].charge(self.now, work);
        }
        (worker.sums[0], worker.own_balance) = (worker.sums[0] + work, worker.own_balance - work);
        self.stations[station].free_at = free_at;
        self.counts.entered[entry] += batch.events;

        let whole_at = free_at.max(batch.whole_at + cost.passage);
        for &(sink, events) in &self.routes[entry].sinks {
            self.counts.finish(sink, batch.priority, batch.events * events, whole_at - batch.born);
        }
        for exit in 0..self.routes[entry].exits.len() {
            let (stream, events) = self.routes[entry].exits[exit];
            self.arrive(Batch {
                bound_for: Stop::Link(stream),
                events: batch.events * events,
                whole_at,
                ..batch
            });
        }
        if self.simulation.settings.reflex {
            let endangered =
                whole_at - batch.born > self.service_at(batch.bound_for).endangered_after[batch.priority];
            self.strain(index, endangered && throttled);
        }
    }

    fn strain(&mut self, worker: usize, starved: bool) {
        let worker = &mut self.workers[worker];
        if (starved || (worker.lent > 0.0 && worker.own_balance < 0.0))
            && self.now - worker.strained_at >= lending::STRAIN_REPORT_SECONDS
        {
            worker.strained_at = self.now;
            let uid = self.simulation.pipeline_name(worker.pipeline);
            if self
                .lenders
                .get_mut(&worker.node)
                .is_some_and(|lender| lender.on_strain(uid, starved, self.now))
            {
                self.enforce();
            }
        }
    }
}
