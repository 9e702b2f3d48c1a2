//! Keeps one pipeline's worker process running, in its cgroup and under its limit.

use std::{
    os::fd::OwnedFd,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf, pipe},
    },
    process::{Child, Command},
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::codec::LengthDelimitedCodec;
use weir_mesh::{Backoff, telemetry};
use weir_model::pipeline::priority::Ration;
use weir_operators::api::{clock, host::Host};
use weir_proto::{
    v1 as pb,
    worker::{self as wire, from_worker, to_worker},
};
use weir_worker::process::{
    self,
    socket::{self, Outgoing},
};

use crate::{
    assigned::Assigned,
    channels::{queue::Queue, watch::WatchBuffer},
    confinement::Confinement,
    cpu::Enforcer,
    disk::Disk,
    limiter::Limiter,
    move_spans::MoveSpans,
    rest::{self, Rest},
    router::Router,
    workers::{WorkerChannels, Workers},
};

/// This is enough time to write a large checkpoint.
const STOP_WAIT: Duration = Duration::from_secs(20);
/// A worker that lived this long was not in a crash loop.
const HEALTHY_AFTER: Duration = Duration::from_secs(30);
const LONGEST_LINE: u64 = 8192;
/// A worker that starts is looked at this often, until it has not been throttled so many times in a row.
const START_CHECK: (Duration, u32) = (Duration::from_millis(100), 10);
/// It borrows for no more checks than this, since its events can ask for themselves.
const MOST_START_CHECKS: u32 = 100;
/// A worker's threads seldom run at once. An arena and a cache of large blocks for each, and the stacks of those
/// that have ended, would be a third of an idle worker's memory. The thresholds make it give back what a
/// checkpoint has needed.
const TUNABLES: (&str, &str) = (
    "GLIBC_TUNABLES",
    "glibc.malloc.arena_max=1:glibc.malloc.tcache_max=256:glibc.pthread.stack_cache_size=0:\
     glibc.malloc.mmap_threshold=1048576:glibc.malloc.trim_threshold=2097152",
);

type Desired = watch::Receiver<Option<Arc<pb::Deployment>>>;

/// This is all that a supervisor uses of its node.
pub struct Environment {
    pub name: String,
    /// Workers are further processes of this program.
    pub program: PathBuf,
    pub disk: Arc<Disk>,
    pub host: Host,
    pub confinement: Confinement,
    pub enforcer: Arc<Enforcer>,
    pub assigned: Arc<Assigned>,
    pub workers: Arc<Workers>,
    pub router: Router,
    pub stopping: weir_mesh::Shutdown,
}

pub struct Supervisor {
    node: Arc<Environment>,
    uid: String,
    desired: Desired,
    queue: Arc<Queue<wire::ToWorker>>,
    feed: Arc<WatchBuffer>,
}

/// This is one run of the worker process.
struct Run<'a> {
    supervisor: &'a Supervisor,
    pipeline: &'a str,
    team: &'a str,
    pid: u32,
    after_crash: bool,
    rest: Mutex<Rest>,
    limiter: Mutex<Limiter>,
    spans: Mutex<MoveSpans>,
}

impl Supervisor {
    pub fn new(
        node: Arc<Environment>,
        WorkerChannels { uid, desired, queue, feed }: WorkerChannels,
    ) -> Supervisor {
        Supervisor { node, uid, desired, queue, feed }
    }

    pub async fn run(self) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
        let mut after_crash = false;
        while !self.node.stopping.is_cancelled() && !self.node.workers.retire(&self.uid) {
            let pipeline = self
                .desired
                .borrow()
                .as_ref()
                .and_then(|own| own.pipeline.as_ref().map(|own| (own.name.clone(), own.team.clone())));
            let ((name, team), started) = (pipeline.unwrap_or_default(), Instant::now());
            let outcome = self.run_process(&name, &team, after_crash).await;
            after_crash = outcome.is_err();
            self.update(|status| {
                *status = pb::WorkerStatus {
                    restarts: status.restarts,
                    restarted_at: status.restarted_at,
                    ..Default::default()
                }
            });
            let Err(error) = outcome else { continue };
            tracing::error!(pipeline = name, "the worker failed and will start again: {error:#}");
            self.feed.add_line(&self.node.name, format!("the worker failed and will start again: {error:#}"));
            self.update(|status| {
                (status.restarts, status.error) = (status.restarts + 1, format!("{error:#}"));
                status.restarted_at = Some(std::time::SystemTime::now().into());
            });
            if started.elapsed() > HEALTHY_AFTER {
                backoff.reset();
            }
            let _ = timeout(backoff.next_wait(), self.stop_wanted()).await;
        }
    }

    async fn stop_wanted(&self) {
        let mut desired = self.desired.clone();
        tokio::select! {
            _ = desired.wait_for(Option::is_none) => {}
            () = self.node.stopping.cancelled() => {}
        }
    }

    fn update(&self, change: impl FnOnce(&mut pb::WorkerStatus)) {
        self.node
            .workers
            .status
            .send_modify(|status| change(status.workers.entry(self.uid.clone()).or_default()));
    }

    async fn run_process(&self, pipeline: &str, team: &str, after_crash: bool) -> anyhow::Result<()> {
        let directory = self.node.disk.snapshots(&self.uid);
        let furnished = tokio::task::block_in_place(|| self.node.confinement.prepare_directory(&directory));
        furnished.with_context(|| format!("cannot make {}", directory.display()))?;
        let (mut child, socket, printed) =
            spawn(&self.node, pipeline).with_context(|| match &self.node.confinement.launcher {
                Some(launcher) => format!("cannot start it through {}", launcher.display()),
                None => "cannot start it".to_owned(),
            })?;
        let pid = child.id().unwrap_or_default();
        let relay =
            tokio::spawn(relay(printed, self.node.name.clone(), pipeline.to_owned(), self.feed.clone()));
        // The worker waits for its setup, so it does nothing outside its cgroup.
        let group = tokio::task::block_in_place(|| {
            self.node.enforcer.confine(&format!("{pipeline}-{}", self.uid), pid)
        });
        let error =
            group.as_ref().err().map(|error| format!("it throttles itself: {error:#}")).unwrap_or_default();
        self.update(|status| (status.pid, status.error) = (pid, error));
        let run = Run {
            supervisor: self,
            pid,
            rest: Mutex::default(),
            after_crash,
            pipeline,
            team,
            limiter: Mutex::new(Limiter::new(group.ok().flatten())),
            spans: Mutex::default(),
        };

        let (input, output) = socket.into_split();
        let told_to_stop = AtomicBool::new(false);
        let talk = async {
            // Reading goes on after the stop, so that the worker does not block on its last messages.
            let write = async {
                let _ = run.write(output, &told_to_stop).await;
                std::future::pending().await
            };
            tokio::select! {
                () = run.read(input) => {}
                () = write => {}
                () = run.lend_for_starts() => {}
            }
            let _ = timeout(STOP_WAIT, child.wait()).await;
        };
        let overdue = async {
            loop {
                self.stop_wanted().await;
                if self.node.stopping.is_cancelled() {
                    // The limit is lifted, since a starved worker would be slow to save.
                    run.limiter.lock().lift();
                }
                tokio::time::sleep(STOP_WAIT).await;
                // The worker may have been wanted again before it was told to stop.
                if told_to_stop.load(Ordering::Relaxed) || self.stop_wanted().now_or_never().is_some() {
                    break;
                }
            }
        };
        tokio::select! {
            () = talk => {}
            () = overdue => {}
        }
        let _ = child.start_kill();
        let status = child.wait().await?;
        run.limiter.lock().end_stragglers();
        let last_words = timeout(Duration::from_millis(200), relay).await.ok().and_then(Result::ok);
        // A worker that ends well has saved its state, whoever asked it to.
        if told_to_stop.into_inner() || status.success() {
            Ok(())
        } else {
            Err(anyhow::anyhow!("it ended with {status}{}", last_words.unwrap_or_default()))
        }
    }
}

fn spawn(node: &Environment, pipeline: &str) -> std::io::Result<(Child, UnixStream, pipe::Receiver)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut command = Command::new(node.confinement.launcher.as_ref().unwrap_or(&node.program));
    if node.confinement.launcher.is_some() {
        command.arg(&node.program);
    }
    if node.confinement.user.is_some() {
        command.env_remove("HOME").env_remove("USER");
    }
    if std::env::var_os(TUNABLES.0).is_none() {
        command.env(TUNABLES.0, TUNABLES.1);
    }
    // The worker has its own process group, so that Ctrl-C reaches it only as an orderly stop.
    command.args([process::SUBCOMMAND, pipeline]).process_group(0).kill_on_drop(true);
    let (printed, output) = std::io::pipe()?;
    let child = command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(output).spawn()?;
    Ok((child, UnixStream::from_std(ours)?, pipe::Receiver::from_owned_fd(printed.into())?))
}

/// Passes what a worker prints to the agent's log and to watchers. Returns why it failed, if it said so.
async fn relay(printed: pipe::Receiver, node: String, pipeline: String, feed: Arc<WatchBuffer>) -> String {
    let (mut printed, mut line, mut cause) = (BufReader::new(printed), Vec::new(), String::new());
    while (&mut printed).take(LONGEST_LINE).read_until(b'\n', &mut line).await.is_ok_and(|read| read > 0) {
        let text = String::from_utf8_lossy(line.trim_ascii_end()).into_owned();
        telemetry::logs::relay("", ("pipeline", &pipeline), &text);
        if let Some(failure) = text.strip_prefix(weir_operators::api::fsync::FAILURE_PREFIX) {
            cause = format!(": {failure}");
        } else if text.starts_with("memory allocation of") {
            cause = ", at its memory limit".to_owned();
        }
        feed.add_line(&node, text);
        line.clear();
    }
    cause
}

fn add_message(outgoing: &mut Outgoing, mut message: wire::ToWorker) {
    let frame = match &mut message.message {
        Some(to_worker::Message::Routed(wire::Routed { packet: Some(packet), .. })) => {
            std::mem::take(&mut packet.frame)
        }
        _ => Default::default(),
    };
    outgoing.add_with_frame(&message, &[], frame);
}

/// Clones the value so as to unlock the channel, which the node writes to while it holds other locks.
fn latest(desired: &mut Desired) -> Option<Arc<pb::Deployment>> {
    desired.borrow_and_update().clone()
}

impl Run<'_> {
    async fn write(&self, mut output: OwnedWriteHalf, told_to_stop: &AtomicBool) -> std::io::Result<()> {
        let Supervisor { node, uid, queue, feed, .. } = self.supervisor;
        let (mut desired, mut teams_began) =
            (self.supervisor.desired.clone(), node.confinement.teams_began.subscribe());
        let has_program = || {
            let deployment = self.supervisor.desired.borrow().clone();
            let mut operators =
                deployment.iter().flat_map(|own| &own.pipeline).flat_map(|own| &own.operators);
            operators.any(|operator| operator.kind == "external" || operator.kind.starts_with("program-"))
        };
        let mut next = Some(to_worker::Message::Setup(wire::Setup {
            user: node.confinement.user.clone(),
            after_crash: self.after_crash,
            most_memory_bytes: node.confinement.memory_bytes,
            cores: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
            hidden_file: node
                .confinement
                .key
                .as_ref()
                .map(|key| key.display().to_string())
                .unwrap_or_default(),
            hidden_directories: node
                .confinement
                .key_directories
                .iter()
                .map(|closed| closed.display().to_string())
                .collect(),
            memory_bytes: Some(node.confinement.memory_bytes)
                .filter(|_| !self.limiter.lock().limits_memory()),
            ..node.confinement.host_for(&node.host, self.team).to_setup(&node.name, node.disk.snapshots(uid))
        }));
        let (mut lender, mut assigned, mut limit) = (node.workers.lender.subscribe(), None, None);
        let (mut taps, mut is_from_queue) = (feed.taps.subscribe(), false);
        desired.mark_changed();
        taps.mark_changed();
        loop {
            let last = matches!(next, Some(to_worker::Message::Stop(_)));
            told_to_stop.store(last, Ordering::Relaxed);
            let mut outgoing = Outgoing::default();
            for message in [limit.take().map(to_worker::Message::Limit), next].into_iter().flatten() {
                add_message(&mut outgoing, wire::ToWorker { message: Some(message) });
            }
            // What else has gathered goes in the same write, so that the worker wakes once.
            while is_from_queue
                && !outgoing.is_full()
                && let Some(queued) = queue.try_pop(Ration::All)
            {
                if !self.answers_for_worker(&queued) {
                    add_message(&mut outgoing, queued);
                }
            }
            output.write_all_buf(&mut outgoing.into_buf()).await?;
            is_from_queue = false;
            if last {
                return Ok(());
            }
            let loan_ends = async {
                let ends_at = node.workers.lender.borrow().loan(uid)?.1;
                tokio::time::sleep(Duration::from_nanos(clock::age(clock::now(), clock::nanos(ends_at))))
                    .await;
                Some(
                    node.workers
                        .lender
                        .send_if_modified(|lender| lender.end_loans(clock::seconds(clock::now()))),
                )
            };
            (limit, next) = tokio::select! {
                            biased;
                            Ok(()) = desired.changed() => match latest(&mut desired) {
                                // A worker is confined as it starts, so another team needs another worker.
                                Some(deployment) if deployment.pipeline.as_ref().is_some_and(|own| own.team != self.team) => {
                                    (None, Some(to_worker::Message::Stop(wire::Stop { save: true, deleted: false })))
                                }
                                Some(deployment) => {
                                    let memory_share_bytes = node.workers.memory_share(uid);
                                    let desired = wire::Desired { deployment: Some(pb::Deployment::clone(&deployment)), memory_share_bytes };
                                    (self.converge(&deployment, &mut assigned), Some(to_worker::Message::Desired(desired)))
                                }
                                None => (None, Some(to_worker::Message::Stop(wire::Stop { save: false, deleted: node.assigned.is_deleted(uid) }))),
                            },
                            () = node.stopping.cancelled() => (None, Some(to_worker::Message::Stop(wire::Stop { save: true, deleted: false }))),
                            Ok(()) = teams_began.changed() => {
                                let stop = to_worker::Message::Stop(wire::Stop { save: true, deleted: false });
                                (None, (self.team.is_empty() && has_program()).then_some(stop))
                            }
            Ok(()) = lender.changed() => (assigned.and_then(|assigned| self.set_limit(assigned)), None),
                            Ok(()) = taps.changed() => {
                                (None, Some(to_worker::Message::Taps(wire::Taps { taps: taps.borrow_and_update().clone() })))
                            }
                            Some(_) = loan_ends => (None, None),
                            queued = queue.pop(|| Ration::All) => {
                                is_from_queue = true;
                                (None, (!self.answers_for_worker(&queued)).then_some(queued.message).flatten())
                            }
                        };
        }
    }

    /// Lends CPU whenever the worker starts its operators, which takes more than a limit that fits its events. It never returns.
    async fn lend_for_starts(&self) {
        let (Supervisor { node, uid, .. }, mut desired) = (self.supervisor, self.supervisor.desired.clone());
        let stamp = |own: &Option<Arc<pb::Deployment>>| {
            own.as_ref().map(|own| (own.revision, own.operators.values().map(|owner| owner.epoch).max()))
        };
        loop {
            let (started, mut calm) = (stamp(&latest(&mut desired)), 0);
            for _ in 0..MOST_START_CHECKS {
                tokio::time::sleep(START_CHECK.0).await;
                calm = if self.limiter.lock().was_throttled_at_start() { 0 } else { calm + 1 };
                match calm {
                    0 => {
                        _ = node
                            .workers
                            .lender
                            .send_if_modified(|lender| lender.on_start(uid, clock::seconds(clock::now())))
                    }
                    _ if calm >= START_CHECK.1 => break,
                    _ => {}
                }
            }
            if desired.wait_for(|own| stamp(own) != started).await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Takes a sample in place of a worker that is at rest. Returns false if the worker has to get the message.
    fn answers_for_worker(&self, queued: &wire::ToWorker) -> bool {
        let Some(to_worker::Message::TakeSample(request)) = &queued.message else { return false };
        let sample =
            self.rest.lock().repeat(request.memory_share_bytes, || rest::is_asleep(self.pid), clock::now());
        sample.map(|sample| self.add_sample(sample)).is_some()
    }

    fn add_sample(&self, mut sample: pb::WorkerSample) {
        self.limiter.lock().complete(&mut sample);
        let Supervisor { node, uid, .. } = self.supervisor;
        node.workers.add_sample(pb::WorkerSample {
            pipeline: self.pipeline.to_owned(),
            uid: uid.clone(),
            ..sample
        });
    }

    /// Applies a deployment. Like `set_limit`, it returns the limit if that has changed.
    fn converge(&self, deployment: &pb::Deployment, assigned: &mut Option<u32>) -> Option<wire::Limit> {
        let node = &self.supervisor.node;
        // A node that an update leaves keeps its limit until the update is known to start.
        let limit_in = |deployment: &pb::Deployment| deployment.limits_millicores.get(&node.name).copied();
        let wanted =
            limit_in(deployment).or_else(|| limit_in(deployment.previous.as_ref()?)).unwrap_or(u32::MAX);
        let wanted = wanted.min(node.enforcer.ceiling_millicores);
        // The steps of a move have spans of their own.
        let is_step = deployment.operators.values().any(|owner| owner.r#move.is_some());
        let span = match assigned.replace(wanted) == Some(wanted) && is_step {
            true => tracing::Span::none(),
            false => tracing::info_span!("agent.converge", node = node.name, pipeline = self.pipeline),
        };
        let _entered = telemetry::child_of(span, &deployment.traceparent).entered();
        let limit = self.set_limit(wanted);
        self.limiter
            .lock()
            .limit_memory(weir_worker::memory_limit(node.confinement.memory_bytes, deployment));
        self.spans.lock().on_deployment(deployment, &node.name);
        self.supervisor.update(|status| {
            let has_role = |ownership| weir_worker::plan::MoveRole::of(ownership, &node.name).is_some();
            status.operators.retain(|name, _| deployment.operators.get(name).is_some_and(has_role));
        });
        limit
    }

    fn set_limit(&self, assigned: u32) -> Option<wire::Limit> {
        let Supervisor { node, uid, .. } = self.supervisor;
        let lent = node.workers.lender.borrow().loan(uid).map_or(0, |(lent, _)| lent);
        let assigned = assigned.saturating_sub(node.workers.lender.borrow().given(uid));
        let (mut limiter, mut limit) = (self.limiter.lock(), None);
        if !limiter.is_at(assigned, lent) {
            self.supervisor.update(|status| limit = Some(limiter.set(assigned, lent, status)));
        }
        limit
    }

    /// Handles the worker's messages until the worker ends.
    async fn read(&self, input: OwnedReadHalf) {
        let Supervisor { node, uid, .. } = self.supervisor;
        let mut frames =
            LengthDelimitedCodec::builder().max_frame_length(socket::LARGEST_MESSAGE).new_read(input);
        while let Some(Ok(bytes)) = frames.next().await {
            let (wire::FromWorker { message }, frame) = socket::decode(bytes.freeze()).unwrap_or_default();
            match message {
                Some(from_worker::Message::Routed(wire::Routed { node: to, packet })) => {
                    let mut packet = pb::Packet { frame, ..packet.unwrap_or_default() };
                    let is_partner = |uid: &str| {
                        self.supervisor
                            .desired
                            .borrow()
                            .as_ref()
                            .is_some_and(|own| own.partners.contains_key(uid))
                    };
                    if packet.uid.is_empty() {
                        packet.uid = uid.clone();
                    } else if packet.for_copies || !is_partner(&packet.uid) {
                        continue;
                    }
                    node.router.route(&to, packet);
                }
                Some(from_worker::Message::Update(wire::OperatorUpdate { operator, status })) => {
                    let status = status.unwrap_or_default();
                    self.spans.lock().on_status(&operator, &status);
                    self.supervisor.update(|worker| drop(worker.operators.insert(operator, status)));
                }
                Some(from_worker::Message::Sample(wire::Sample { sample, at_rest })) => {
                    let mut sample = sample.unwrap_or_default();
                    self.rest.lock().on_sample(&mut sample, at_rest, clock::now());
                    self.add_sample(sample);
                }
                Some(from_worker::Message::Stirred(_)) => self.rest.lock().end(),
                Some(from_worker::Message::Strain(wire::Strain { endangered, held_back, borrowing })) => {
                    let starved = (self.limiter.lock().was_throttled() || held_back) && endangered;
                    node.workers.lender.send_if_modified(|lender| {
                        (starved || borrowing) && lender.on_strain(uid, starved, clock::seconds(clock::now()))
                    });
                }
                Some(from_worker::Message::Tapped(tapped)) => self.supervisor.feed.add_events(tapped),
                Some(from_worker::Message::DeadLetters(_))
                    if self.supervisor.node.assigned.is_deleted(&self.supervisor.uid) => {}
                Some(from_worker::Message::DeadLetters(own)) => {
                    self.supervisor.node.workers.keep(&self.supervisor.uid, own.letters)
                }
                Some(from_worker::Message::Inspected(inspected)) => self.supervisor.feed.add_state(inspected),
                None => return,
            }
        }
    }
}
