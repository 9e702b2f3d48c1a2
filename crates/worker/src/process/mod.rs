//! The worker process: one pipeline's operators on one node.
//!
//! Frames for other nodes go through its agent, on the socket
//! that is its standard input.

mod bookkeeping;
mod checkpointer;
mod confinement;
mod pool;
mod run_queue;
mod runner;
mod sessions;
mod signals;
pub mod socket;
mod syncer;
#[cfg(test)]
mod tests;
mod throttle;
mod turn_timer;

use std::{
    collections::HashMap,
    io::{self, BufReader, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    process::ExitCode,
    sync::Arc,
};

use anyhow::Context;
use checkpointer::{CheckpointMailbox, Checkpointer};
use parking_lot::{Mutex, RwLock};
use pool::{OperatorHandle, Pool};
use runner::Member;
use sessions::Sessions;
use signals::UntilSignalled;
use socket::Outgoing;
use syncer::Syncer;
use throttle::Throttle;
use weir_model::{
    catalog::Role,
    pipeline::{
        priority::{self, HIGH, LOW, MEDIUM, PRIORITIES, Rank},
        replicas,
    },
};
use weir_operators::api::{
    clock::{self, Nanos},
    fsync::FAILURE_PREFIX,
    host::Host,
};
use weir_proto::{
    v1::{self as pb, frame::Body},
    worker::{self as wire, from_worker, to_worker},
};

use crate::{
    operator::order_log::OrderLog,
    plan::{self, partners::Partners},
    state::files::Files,
    storage::CheckpointStore,
    stream::packed,
    task::Envelope,
};

/// This first argument makes a Weir binary a worker. The pipeline's name follows, for `ps`.
pub const SUBCOMMAND: &str = "worker";

/// Keyed state gets one part in this many of a worker's memory. The rest is for queues, checkpoints and programs.
const STATE_SHARE: u64 = 3;

/// All of a worker's threads share this.
struct Shared {
    node: String,
    host: Arc<Host>,
    files: Arc<Files>,
    order_log: Arc<OrderLog>,
    syncer: Arc<Syncer>,
    taps: RwLock<Vec<pb::Tap>>,
    checkpoints: CheckpointMailbox,
    throttle: Mutex<Throttle>,
    pool: Arc<Pool>,
    partners: RwLock<Partners>,
    agent: Mutex<Box<dyn Write + Send>>,
    /// This says why the worker could not use its last checkpoint, until an operator has reported it.
    setback: Mutex<Option<String>>,
    rest: Mutex<Rest>,
}

#[derive(Clone, Copy, PartialEq)]
enum Rest {
    /// Some operator has had a turn since the last sample.
    Stirred,
    Still,
    /// The agent has been told that the worker is at rest, and no longer asks for samples.
    Announced,
}

impl Shared {
    fn new(
        node: String,
        (host, files, order_log): (Host, Arc<Files>, OrderLog),
        agent: impl Write + Send + 'static,
        setback: Option<String>,
    ) -> Shared {
        Shared {
            node,
            files,
            order_log: Arc::new(order_log),
            syncer: Arc::default(),
            host: Arc::new(host),
            taps: RwLock::default(),
            checkpoints: CheckpointMailbox::default(),
            throttle: Mutex::default(),
            pool: Arc::default(),
            partners: RwLock::default(),
            agent: Mutex::new(Box::new(agent)),
            setback: Mutex::new(setback),
            rest: Mutex::new(Rest::Stirred),
        }
    }

    /// Notes that an operator has had a turn. No sample is taken between that and the `record` of the turn.
    fn stir(&self, record: impl FnOnce()) {
        let mut rest = self.rest.lock();
        record();
        if std::mem::replace(&mut *rest, Rest::Stirred) == Rest::Announced {
            self.tell_agent(from_worker::Message::Stirred(wire::Stirred {}));
        }
    }

    /// The frames for other workers go in one write, so that the agent wakes once.
    fn send(&self, envelopes: impl IntoIterator<Item = Envelope>) {
        let mut outgoing = Outgoing::default();
        for mut addressed in envelopes {
            let Some(uid) = self.partners.read().readdress(&mut addressed.frame) else { continue };
            if addressed.node == self.node && !addressed.for_copies && uid.is_empty() {
                self.deliver(addressed);
                continue;
            }
            let packet = pb::Packet {
                uid,
                lane: PRIORITIES[if addressed.for_copies { LOW } else { lane_of(&addressed.frame) }].into(),
                for_copies: addressed.for_copies,
                sent_at: addressed.sent_at,
                ..Default::default()
            };
            let routed =
                from_worker::Message::Routed(wire::Routed { node: addressed.node, packet: Some(packet) });
            let start = packed::encode_frame(addressed.frame, &addressed.events);
            outgoing.add_with_frame(
                &wire::FromWorker { message: Some(routed) },
                &start,
                addressed.events.bytes,
            );
            if outgoing.is_full() {
                self.write_to_agent(std::mem::take(&mut outgoing));
            }
        }
        self.write_to_agent(outgoing);
    }

    fn deliver(&self, addressed: Envelope) {
        match addressed.frame.body {
            Some(body) if addressed.frame.to.is_empty() => self.checkpoints.on_frame(addressed.node, body),
            _ => self.pool.deliver(addressed),
        }
    }

    /// Returns the outputs of an operator that someone is watching.
    fn watched(&self, operator: &str) -> Vec<String> {
        let is_on_it =
            |tap: &&pb::Tap| tap.operator == operator || tap.operator == replicas::operator_of(operator);
        self.taps.read().iter().filter(is_on_it).map(|tap| tap.output.clone()).collect()
    }

    fn report(&self, operator: &str, status: pb::OperatorStatus) {
        self.tell_agent(from_worker::Message::Update(wire::OperatorUpdate {
            operator: operator.to_owned(),
            status: Some(status),
        }));
    }

    fn report_strain(&self, now: Nanos, endangered: bool) {
        let strain = self.throttle.lock().strain(now, endangered);
        strain.into_iter().for_each(|strain| self.tell_agent(from_worker::Message::Strain(strain)));
    }

    fn tell_agent(&self, message: from_worker::Message) {
        let mut outgoing = Outgoing::default();
        outgoing.add(&wire::FromWorker { message: Some(message) });
        self.write_to_agent(outgoing);
    }

    fn answer(&self, id: u64, state: pb::ReplicaState) {
        self.tell_agent(from_worker::Message::Inspected(wire::Inspected { id, state: Some(state) }));
    }

    /// Gives dead letters to the agent, in messages that stay well below the largest.
    fn hand_over(&self, dead_letters: Vec<pb::DeadLetter>) {
        let (mut letters, mut bytes, count) = (Vec::new(), 0, dead_letters.len());
        for (letter, number) in dead_letters.into_iter().zip(1..) {
            bytes += prost::Message::encoded_len(&letter);
            letters.push(letter);
            if bytes >= 1 << 20 || number == count {
                bytes = 0;
                self.tell_agent(from_worker::Message::DeadLetters(wire::DeadLetters {
                    letters: std::mem::take(&mut letters),
                }));
            }
        }
    }

    fn write_to_agent(&self, outgoing: Outgoing) {
        // An operator with nothing to send must not wait for one that is sending.
        if !outgoing.is_empty() {
            // If the agent is gone, the reading side stops the worker.
            let _ = outgoing.write_to(&mut *self.agent.lock());
        }
    }
}

fn lane_of(frame: &pb::Frame) -> Rank {
    match &frame.body {
        Some(Body::Batch(batch)) => priority::rank(batch.lane()),
        // If a sync overtook the batches that it describes, they would seem lost.
        Some(Body::Sync(sync)) => {
            sync.lanes.iter().rposition(|lane| lane.sent > lane.retained).unwrap_or(HIGH)
        }
        Some(Body::Chunk(_) | Body::Progress(_)) => MEDIUM,
        Some(Body::FilePiece(_)) => LOW,
        _ => HIGH,
    }
}

struct Worker {
    shared: Arc<Shared>,
    members: HashMap<String, Member>,
    /// These operators may still have a program to end and its files to remove.
    retiring: Vec<OperatorHandle>,
    /// These threads end sessions at brokers.
    farewells: Vec<std::thread::JoinHandle<()>>,
    /// No limit lets the worker use more cores than the node has.
    cores: u32,
    /// These are the memory limit for any pipeline and the limit for this one.
    memory_bytes: (u64, u64),
    /// No cgroup sees to that limit.
    limits_own_memory: bool,
    stateful_operators: usize,
    sessions: Sessions,
    /// This is the checkpoint found at the start, or why it cannot be read. Operators take their parts out.
    stored: Result<pb::Checkpoint, String>,
    /// These are the clock and the CPU time at the last sample.
    sampled: (Nanos, Nanos),
}

/// Runs as a worker if this process was started as one.
pub fn run_if_asked() -> Option<ExitCode> {
    std::env::args_os().nth(1).filter(|argument| argument == SUBCOMMAND)?;
    weir_mesh::telemetry::start_logs_only("weir-worker");
    // One dead thread would stall the pipeline unseen. A dead worker is reported and restarted.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(101);
    }));
    Some(run().map_or_else(|error| fail(&format_args!("{error:#}")), |()| ExitCode::SUCCESS))
}

/// Ends the worker, and tells its agent why.
fn fail(reason: &dyn std::fmt::Display) -> ! {
    let _ = writeln!(io::stderr(), "{FAILURE_PREFIX}{reason}");
    std::process::exit(1)
}

fn run() -> anyhow::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.local_addr().context("only an agent starts a worker")?;
    let mut input = BufReader::with_capacity(4 << 10, UntilSignalled::new(socket.try_clone()?)?);
    let (to_worker::Message::Setup(setup), _) = receive(&mut input)? else {
        anyhow::bail!("the agent sent no setup")
    };
    confinement::enter(&setup)?;
    let (mut host, files) =
        (Host::from_setup(&setup), Arc::new(Files::new(setup.snapshot_directory.clone().into())));
    let store = CheckpointStore::open(files.clone(), &host);
    let mut store = store.with_context(|| format!("as the user {}", rustix::process::geteuid().as_raw()))?;
    let stored = store.read();
    host.is_set_back = store.setback.is_some();
    let covered = stored.as_ref().map_or(0, |stored| stored.order_covered);
    let order_log =
        OrderLog::open(&files.directory, covered, host.disk.clone()).context("cannot read its order log")?;
    let shared =
        Arc::new(Shared::new(setup.node.clone(), (host, files, order_log), socket, store.setback.take()));
    let checkpointer = Checkpointer::new(shared.clone(), Box::new(store));
    // A checkpoint that cannot be read is left as it is, so no writer is started.
    *shared.checkpoints.failure.write() = stored.as_ref().err().cloned().unwrap_or_default();
    let writer = std::thread::Builder::new().name("checkpoints".to_owned());
    let writer = stored.is_ok().then(|| writer.spawn(move || checkpointer.run())).transpose()?;
    let mut worker = Worker {
        shared,
        stored,
        memory_bytes: (setup.most_memory_bytes, setup.most_memory_bytes),
        limits_own_memory: setup.memory_bytes.is_some(),
        stateful_operators: 0,
        sessions: Sessions::default(),
        members: HashMap::new(),
        farewells: Vec::new(),
        cores: setup.cores,
        retiring: Vec::new(),
        sampled: (clock::now(), clock::process_cpu()),
    };
    let outcome = worker.serve(&mut input);
    // Without word from the agent, state is saved for the next worker.
    worker.members.values().for_each(|member| member.stopping.cancel());
    worker.shared.checkpoints.stop(outcome.as_ref().map_or(true, |stop| stop.save));
    writer.into_iter().for_each(|thread| drop(thread.join()));
    worker.retiring.extend(worker.members.into_values().map(Member::stop));
    worker.retiring.iter().for_each(OperatorHandle::wait_until_ended);
    worker.farewells.into_iter().for_each(|thread| drop(thread.join()));
    if outcome.as_ref().is_ok_and(|stop| stop.deleted) {
        worker.sessions.end_all();
    }
    let closed = |error: &anyhow::Error| error.is::<AgentGone>();
    outcome.map(drop).or_else(|error| if closed(&error) { Ok(()) } else { Err(error) })
}

#[derive(Debug)]
struct AgentGone;

impl std::fmt::Display for AgentGone {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the agent is gone")
    }
}

fn receive(input: &mut impl Read) -> anyhow::Result<(to_worker::Message, bytes::Bytes)> {
    let (wire::ToWorker { message }, frame) = socket::decode(socket::read(input).context(AgentGone)?)?;
    Ok((message.context("the agent sent an empty message")?, frame))
}

impl Worker {
    fn serve(&mut self, input: &mut impl Read) -> anyhow::Result<wire::Stop> {
        loop {
            let (message, frame) = receive(input)?;
            match message {
                to_worker::Message::Routed(wire::Routed { node, packet }) => {
                    let sent_at = packet.unwrap_or_default().sent_at;
                    match packed::decode_frame(frame) {
                        Ok((frame, events)) => {
                            self.shared.deliver(Envelope { node, frame, events, sent_at, for_copies: false })
                        }
                        Err(error) => tracing::warn!("{node} sent a frame that cannot be read: {error}"),
                    }
                }
                to_worker::Message::Desired(desired) => self.converge(desired)?,
                to_worker::Message::Limit(limit) => {
                    self.shared.pool.set_cores(limit.millicores.div_ceil(1000).min(self.cores) as usize);
                    self.shared.throttle.lock().set(limit, clock::now(), clock::process_cpu())
                }
                to_worker::Message::Taps(wire::Taps { taps }) => *self.shared.taps.write() = taps,
                to_worker::Message::TakeSample(request) => {
                    self.limit_memory(request.memory_share_bytes, self.members.len());
                    self.sample()
                }
                to_worker::Message::Inspect(inspect) => {
                    let name = inspect
                        .query
                        .as_ref()
                        .map(|own| &own.operator)
                        .or(inspect.redrive.as_ref().map(|own| &own.operator));
                    let member = name.and_then(|name| self.members.get(name));
                    member
                        .inspect(|member| member.handle.order(|commands| commands.inspections.push(inspect)));
                }
                to_worker::Message::Stop(stop) => return Ok(stop),
                to_worker::Message::Setup(_) => anyhow::bail!("the agent sent a second setup"),
            }
        }
    }

    fn converge(&mut self, desired: wire::Desired) -> anyhow::Result<()> {
        let assigned = desired.deployment.context("no deployment")?;
        // A power cut can leave the agent with an assignment that is older than the checkpoint's.
        let stored = self.stored.as_ref().ok().and_then(|stored| stored.deployment.as_ref());
        let deployment =
            stored.filter(|stored| stored.generation > assigned.generation).cloned().unwrap_or(assigned);
        let reserves = deployment.pipeline.as_ref().is_some_and(priority::uses_lanes);
        self.shared.throttle.lock().reserve(reserves, clock::now(), clock::process_cpu());
        let plans = plan::plans(&deployment, &self.shared.node)?;
        self.memory_bytes.1 = plan::memory_limit(self.memory_bytes.0, &deployment);
        let is_stateful =
            |config: &weir_operators::api::Config| config.role() == Role::Transform && config.has_state();
        self.stateful_operators = plans.iter().filter(|(_, plan)| is_stateful(&plan.spec.config)).count();
        self.limit_memory(desired.memory_share_bytes, plans.len());
        self.farewells.retain(|thread| !thread.is_finished());
        self.farewells.extend(self.sessions.follow(&deployment, &plans, &self.shared.host));
        let retired = |name: &String, member: &mut Member| {
            !plans.iter().any(|(planned, plan)| planned == name && plan.incarnation == member.incarnation)
        };
        self.retiring.retain(|operator| !operator.has_ended());
        self.retiring.extend(self.members.extract_if(retired).map(|(_, member)| member.stop()));
        let mut saved = self.stored.as_mut().map(|stored| std::mem::take(&mut stored.operators));
        for (name, plan) in &plans {
            if !self.members.contains_key(name) {
                let saved = saved.as_mut().map(|saved| saved.remove(name)).map_err(|cause| cause.to_string());
                self.members.insert(name.clone(), Member::start(name, plan.incarnation, saved, &self.shared));
            }
        }
        let members: Vec<_> =
            plans.iter().map(|(name, _)| (name.clone(), self.members[name].handle.clone())).collect();
        self.shared.pool.arrange(&members);
        *self.shared.partners.write() = Partners::of(&deployment);
        self.shared.checkpoints.assign(deployment, members);
        plans.into_iter().for_each(|(name, plan)| self.members[&name].converge(plan));
        Ok(())
    }

    fn limit_memory(&self, share_bytes: u64, operators: usize) {
        let bytes = share_bytes.min(self.memory_bytes.1);
        self.shared.files.set_memory_bytes(bytes / STATE_SHARE / self.stateful_operators.max(1) as u64);
        if self.limits_own_memory {
            confinement::limit_memory(bytes, operators);
        }
    }

    fn sample(&mut self) {
        let (now, cpu) = (clock::now(), clock::process_cpu());
        let (then, cpu_then) = std::mem::replace(&mut self.sampled, (now, cpu));
        let throttled = self.shared.throttle.lock().take_held_back();
        // The lock is held until the sample is sent, so that word of the next turn comes after it.
        let mut rest = self.shared.rest.lock();
        let sample = pb::WorkerSample {
            seconds: clock::seconds((now - then).max(1)),
            cpu_seconds: clock::seconds(cpu - cpu_then),
            throttled_seconds: clock::seconds(throttled),
            operators: self.members.values().filter_map(|member| member.meter.lock().take(now)).collect(),
            ..Default::default()
        };
        let mut levels = sample.operators.iter().flat_map(|operator| &operator.levels);
        let at_rest = *rest != Rest::Stirred && levels.all(|levels| levels.backlog_events == 0);
        *rest = if at_rest { Rest::Announced } else { Rest::Still };
        self.shared.tell_agent(from_worker::Message::Sample(wire::Sample { sample: Some(sample), at_rest }));
    }
}
