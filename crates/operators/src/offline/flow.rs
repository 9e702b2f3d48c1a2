//! Passes records from operator to operator, and fires their timers as the simulated time goes by.

use std::{collections::VecDeque, path::Path, time::Duration};

use anyhow::{Context, ensure};
use tempfile::TempDir;
use weir_model::{
    catalog::{self, Role},
    graph::Graph,
    pipeline::{priority::MEDIUM, streams},
};
use weir_proto::v1 as pb;
use weir_record::{Record, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Outcome, Rejection,
    sample::{SampleRow, TIME_FIELDS},
};
use crate::api::{
    BuiltOperator, Cause, Config, Emitted, Input, Item, MAIN, Operator, OperatorContext, OperatorSpec, Out,
    Port, REJECTED,
    clock::{self, MILLISECOND, Nanos, SECOND},
    event_time,
    host::Host,
    paths::PathPolicy,
};

/// A program or a database that keeps an operator waiting for this long has failed.
const LONGEST_TROUBLE: Nanos = 15 * SECOND;
/// The operators' clocks count nanoseconds, so they stop after about a century.
const LONGEST_RUN_MILLIS: i64 = 3_000_000_000_000;

struct Node {
    name: String,
    config: Config,
    id_field: String,
    paths: Vec<String>,
    /// Sources and sinks have none.
    logic: Option<Box<dyn Operator>>,
    /// For each port, these are the operators that take it.
    receivers: Vec<Vec<usize>>,
    output: Vec<Record>,
    unused_time: Option<String>,
}

struct Delivery {
    from: usize,
    to: usize,
    cause: Cause,
    record: Record,
}

type Queue = VecDeque<Delivery>;

pub struct Flow {
    nodes: Vec<Node>,
    order: Vec<usize>,
    rejected: Vec<Rejection>,
    /// The first row had this time, in Unix milliseconds, and the clock has run this long since.
    start: Option<i64>,
    clock: Nanos,
    /// No result depends on when a program answers, so it may take its records in batches.
    is_linear: bool,
    _scratch: TempDir,
}

impl Flow {
    pub fn new(
        pipeline: &pb::Pipeline,
        graph: &Graph,
        configs: Vec<Config>,
        directory: &Path,
    ) -> anyhow::Result<Flow> {
        let (scratch, directory) = (tempfile::tempdir()?, std::path::absolute(directory.join("."))?);
        let host = Host {
            paths: PathPolicy { allowed: vec![directory.canonicalize()?], denied: Vec::new() },
            programs: vec!["*".to_owned()],
            unpacked_files: Some(directory),
            scratch: scratch.path().into(),
            ..Host::default()
        };
        let is_linear = configs.iter().all(|own| own.timeout_seconds().is_none())
            && graph.inputs.iter().all(|own| own.len() <= 1);
        let node = |(index, (operator, config)): (usize, (&pb::Operator, Config))| {
            let senders = graph.upstream(index).map(|sender| graph.names[sender].clone()).collect();
            let spec = OperatorSpec {
                name: operator.name.clone(),
                files: operator.files.clone(),
                senders,
                ..OperatorSpec::of(config.clone())
            };
            let built = (config.role() == Role::Transform)
                .then(|| BuiltOperator::new(&spec, &[], &OperatorContext::alone(host.clone()), 0));
            let logic =
                match built.transpose().with_context(|| format!("`{}` cannot start", operator.name))? {
                    Some(BuiltOperator::Operator(logic)) => Some(logic),
                    _ => None,
                };
            let takers = |port: &str| {
                let own = graph.outputs[index].iter().map(|stream| &pipeline.streams[*stream]);
                own.filter(|stream| streams::outputs(stream).any(|output| output == port))
                    .filter_map(|stream| graph.find(&stream.to))
                    .collect()
            };
            let receivers =
                [catalog::MAIN, catalog::REJECTED].into_iter().chain(config.routes()).map(takers).collect();
            let (name, id_field, paths) =
                (operator.name.clone(), operator.id_field.clone(), config.settings().paths());
            anyhow::Ok(Node {
                name,
                config,
                id_field,
                paths,
                logic,
                receivers,
                output: Vec::new(),
                unused_time: None,
            })
        };
        let nodes = pipeline.operators.iter().zip(configs).enumerate().map(node).collect::<Result<_, _>>()?;
        clock::simulate(Some(0));
        Ok(Flow {
            nodes,
            order: graph.order.clone(),
            rejected: Vec::new(),
            start: None,
            clock: 0,
            is_linear,
            _scratch: scratch,
        })
    }

    pub fn name(&self, index: usize) -> &str {
        &self.nodes[index].name
    }

    pub fn read(&mut self, source: usize, row: SampleRow) -> anyhow::Result<()> {
        row.millis.map_or(Ok(()), |millis| self.advance(millis))?;
        let (cause, mut queue) = (
            Cause { origin: source as u64, offset: row.number, born: 0, priority: MEDIUM, branch: 0 },
            Queue::new(),
        );
        if let Some(bad) = row.rejection {
            self.reject(source, cause, &bad.reason, ("text", Value::Text(&bad.text)), &mut queue);
        }
        for (index, record) in row.records.into_iter().enumerate() {
            let arrival = row.arrival_field.as_deref().filter(|name| record.raw(name).is_none());
            let record = arrival
                .map(|name| record.with(&[(name, Value::Integer(clock::wall_millis()))]))
                .unwrap_or(record);
            self.emit(source, (cause, index), MAIN, record, &mut queue);
        }
        self.deliver(queue, row.millis.is_none())
    }

    /// Fires the timers that are due before `millis`, each at its own time.
    fn advance(&mut self, millis: i64) -> anyhow::Result<()> {
        let start = *self.start.get_or_insert(millis);
        let until = millis.saturating_sub(start).clamp(0, LONGEST_RUN_MILLIS) * MILLISECOND;
        loop {
            let timers = self
                .order
                .iter()
                .filter_map(|index| Some((self.nodes[*index].logic.as_ref()?.next_timer()?, *index)));
            let next = timers.filter(|(due, _)| *due < until).min_by_key(|(due, _)| *due);
            self.clock = self.clock.max(next.map_or(until, |(due, _)| due));
            clock::simulate(Some(start + self.clock / MILLISECOND));
            let (Some((_, index)), time) = (next, self.clock) else { return Ok(()) };
            let mut queue = Queue::new();
            self.call(index, &mut queue, |logic, out| logic.on_timer(time, out))?;
            self.deliver(queue, false)?;
        }
    }

    /// With `sets_time`, the row had no time that could be found, so the clock follows what is made of it.
    fn deliver(&mut self, mut queue: Queue, sets_time: bool) -> anyhow::Result<()> {
        while let Some(Delivery { from, to, cause, record }) = queue.pop_front() {
            let node = &mut self.nodes[to];
            if node.logic.is_none() {
                let id = Some(node.id_field.as_str()).filter(|name| !name.is_empty());
                let record =
                    id.map(|name| record.with(&[(name, Value::Text(&cause.id()))])).unwrap_or(record);
                match node.config.check_record(record.revealing(&node.paths).as_ref().unwrap_or(&record)) {
                    Ok(()) => node.output.push(record),
                    Err(reason) => {
                        self.reject(to, cause, &reason, ("record", Value::Json(&record.json())), &mut queue)
                    }
                }
                continue;
            }
            let revealed = record.revealing(&node.paths);
            let goes_by_arrival =
                node.config.event_time().is_some_and(|time| time.read_if_there(&record, None) == Ok(None));
            if goes_by_arrival && !sets_time && node.unused_time.is_none() {
                let is_time = |name: &&str| TIME_FIELDS.iter().any(|usual| usual.eq_ignore_ascii_case(name));
                node.unused_time = record.fields().map(|(name, _)| name).find(is_time).map(str::to_owned);
            }
            let (seen, time) =
                (revealed.as_ref().unwrap_or(&record), node.config.event_time().filter(|_| sets_time));
            if let Some(millis) = time.and_then(|time| event_time::read(time, seen, || None).ok()) {
                self.advance(millis)?;
            }
            let (sender, time) = (self.nodes[from].name.clone(), self.clock);
            self.call(to, &mut queue, |logic, out| {
                out.caused_by(cause);
                match logic.process(&Input { record: seen, sender: &sender, time }, out) {
                    Err(reason) => out.reject(reason, record.clone()),
                    Ok(()) if out.take_pass() => out.push(record.clone()),
                    Ok(()) => {}
                }
                true
            })?;
        }
        Ok(())
    }

    /// Lets an operator work, and queues what it makes.
    fn call(
        &mut self,
        index: usize,
        queue: &mut Queue,
        work: impl FnOnce(&mut dyn Operator, &mut Out) -> bool,
    ) -> anyhow::Result<bool> {
        let (Node { name, logic: Some(logic), .. }, mut out) = (&mut self.nodes[index], Out::default())
        else {
            return Ok(false);
        };
        let logic = logic.as_mut();
        wait_until(logic, &mut out, |logic| logic.has_room())
            .with_context(|| format!("`{name}` has failed"))?;
        let outcome = work(logic, &mut out);
        if !self.is_linear || !outcome {
            wait_until(logic, &mut out, |logic| logic.is_drained())
                .with_context(|| format!("`{name}` has failed"))?;
        }
        for Item { cause, index: part, made } in out.items {
            match made {
                Emitted::Record(port, record) => self.emit(index, (cause, part), port, record, queue),
                Emitted::Rejection(reason, record) => {
                    self.reject(index, cause, &reason, ("record", Value::Json(&record.json())), queue)
                }
            }
        }
        Ok(outcome)
    }

    fn emit(
        &self,
        from: usize,
        (cause, part): (Cause, usize),
        port: Port,
        record: Record,
        queue: &mut Queue,
    ) {
        let origin =
            xxh3_64_with_seed(&[from as u64, part as u64].map(u64::to_le_bytes).concat(), cause.origin);
        let delivery =
            |to: &usize| Delivery { from, to: *to, cause: Cause { origin, ..cause }, record: record.clone() };
        queue.extend(self.nodes[from].receivers[port].iter().map(delivery));
    }

    fn reject(
        &mut self,
        index: usize,
        cause: Cause,
        reason: &str,
        evidence: (&str, Value),
        queue: &mut Queue,
    ) {
        let operator = self.nodes[index].name.clone();
        let letter: Record =
            [("operator", Value::Text(&operator)), ("reason", Value::Text(reason)), evidence]
                .into_iter()
                .collect();
        self.emit(index, (cause, usize::MAX), REJECTED, letter.clone(), queue);
        self.rejected.push(Rejection { operator, letter });
    }

    /// Closes every window, upstream first. No more time passes, so the end of a file is no silence.
    pub fn end(mut self) -> anyhow::Result<Outcome> {
        for index in self.order.clone() {
            // A join gives up on a record only by its timer.
            let waits =
                self.nodes[index].config.tells_senders_apart() || !self.nodes[index].config.takes_instances();
            let mut has_more = true;
            while has_more {
                let mut queue = Queue::new();
                has_more =
                    self.call(index, &mut queue, |logic, out| match logic.next_timer().filter(|_| waits) {
                        Some(due) => (logic.on_timer(due, out), true).1,
                        None => logic.on_end(out),
                    })?;
                self.deliver(queue, false)?;
            }
        }
        let unused_times = self
            .nodes
            .iter()
            .filter_map(|node| Some((node.name.clone(), node.unused_time.clone()?)))
            .collect();
        let sinks = self.nodes.into_iter().filter(|node| node.config.role() == Role::Sink);
        Ok(Outcome {
            outputs: sinks.map(|node| (node.name, node.output)).collect(),
            rejected: self.rejected,
            unused_times,
            ..Outcome::default()
        })
    }
}

/// Waits for an operator's program or database, in real time.
fn wait_until(
    logic: &mut dyn Operator,
    out: &mut Out,
    is_ready: impl Fn(&dyn Operator) -> bool,
) -> anyhow::Result<()> {
    let (mut since, mut made) = (None, out.items.len());
    while !is_ready(logic) {
        logic.flush(out)?;
        if is_ready(logic) || std::mem::replace(&mut made, out.items.len()) < made {
            since = None;
            continue;
        }
        ensure!(
            clock::now() - *since.get_or_insert_with(clock::now) < LONGEST_TROUBLE,
            "{}",
            logic.condition().trouble
        );
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
