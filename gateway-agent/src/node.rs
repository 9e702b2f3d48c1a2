//! Makes this node match its assignment.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use weir_mesh::{MAX_MESSAGE_BYTES, Shutdown};
use weir_model::pipeline::{lending::Lender, priority};
use weir_operators::api::host::Host;
use weir_proto::{
    v1 as pb,
    worker::{self as wire, to_worker},
};

use crate::{
    channels::{queue::Queue, watch::WatchBuffer},
    confinement::{self, Confinement},
    copies::{self, Copies},
    cpu::Enforcer,
    disk::{Disk, is_uid},
    engines::{self, Engines},
    fetch::{self, Wanted},
    metrics::Usage,
    peers::{self, Peers},
    supervisor::Supervisor,
};

/// Samples wait here only until the next report.
const MOST_SAMPLES: usize = 4096;

pub struct NodeSettings {
    pub name: String,
    pub report_interval: std::time::Duration,
    pub capacity_millicores: u32,
    /// If this is set, the node lends spare CPU to workers that are late.
    pub lends: bool,
    pub engines: engines::Args,
}
pub struct NodeDependencies {
    pub disk: Disk,
    pub host: Host,
    pub confinement: Confinement,
    pub enforcer: Enforcer,
    pub peer_dialer: weir_mesh::Dialer,
}

pub struct Node {
    pub name: String,
    pub program: PathBuf,
    pub disk: Disk,
    pub host: Host,
    pub confinement: Confinement,
    pub copies: Copies,
    pub wanted_files: watch::Sender<BTreeMap<String, Wanted>>,
    pub enforcer: Arc<Enforcer>,
    pub peers: Arc<Peers>,
    pub engines: Arc<Engines>,
    pub status: watch::Sender<pb::AgentStatus>,
    pub lender: watch::Sender<Lender>,
    /// Limits and loans may add up to this much. A value of 0 turns lending off.
    lendable_millicores: u32,
    pub attached: AtomicBool,
    pub stopping: Shutdown,
    pub tasks: TaskTracker,
    in_force: Mutex<pb::Assignment>,
    /// The key is the deployment's uid.
    workers: Mutex<HashMap<String, WorkerHandle>>,
    samples: Mutex<Vec<pb::WorkerSample>>,
}

struct WorkerHandle {
    /// The value is `None` once the node has no part in the deployment.
    desired: watch::Sender<Option<Arc<pb::Deployment>>>,
    queue: Arc<Queue<wire::ToWorker>>,
    feed: Arc<WatchBuffer>,
    usage: Usage,
    /// This much memory is set aside for the worker, based on its use at the last sample.
    reserve_bytes: u64,
}

impl engines::Registry for Node {
    fn add_sample(&self, sample: pb::WorkerSample) {
        Node::add_sample(self, sample);
    }

    fn retire(&self, uid: &str) -> bool {
        Node::retire(self, uid)
    }
}

impl Node {
    /// Starts the node with its last assignment, without waiting for the control plane.
    pub fn start(settings: NodeSettings, dependencies: NodeDependencies) -> anyhow::Result<Arc<Node>> {
        let NodeSettings { name, report_interval, capacity_millicores, lends, engines: args } = settings;
        let NodeDependencies { disk, host, confinement, enforcer, peer_dialer } = dependencies;
        let program = std::env::current_exe().context("cannot find this program, to start workers with")?;
        let (status, stopping, tasks) = (watch::Sender::default(), Shutdown::new(), TaskTracker::new());
        let (enforcer, (copies, mail)) = (Arc::new(enforcer), Copies::new());
        let engines = Arc::new(Engines {
            node: name.clone(),
            host: host.clone(),
            enforcer: enforcer.clone(),
            status: status.clone(),
            stopping: stopping.clone(),
            args,
            report_interval,
            capacity_millicores,
            call_router: Default::default(),
            claims: Default::default(),
        });
        let node = Arc::new_cyclic(|own: &std::sync::Weak<Node>| {
            let own = own.clone();
            let local = peers::LocalEnd {
                name: name.clone(),
                status: status.clone(),
                deliver: Box::new(move |from, packet| {
                    _ = own.upgrade().map(|node| node.deliver(from, packet))
                }),
                stopping: stopping.clone(),
                tasks: tasks.clone(),
            };
            Node {
                name,
                program,
                disk,
                host,
                confinement,
                copies,
                wanted_files: watch::Sender::default(),
                enforcer,
                peers: Arc::new(Peers::new(local, peer_dialer, report_interval)),
                engines,
                status,
                lender: watch::Sender::default(),
                lendable_millicores: if lends { capacity_millicores } else { 0 },
                attached: AtomicBool::default(),
                stopping,
                tasks,
                in_force: Mutex::default(),
                workers: Mutex::default(),
                samples: Mutex::default(),
            }
        });
        let holder = node.clone();
        std::thread::Builder::new().name("copies".to_owned()).spawn(move || copies::keep(&holder, mail))?;
        node.disk.assignment.iter().for_each(|assignment| node.converge(assignment.clone()));
        Ok(node)
    }

    pub fn in_force(&self) -> pb::Assignment {
        self.in_force.lock().clone()
    }

    pub fn is_deleted(&self, uid: &str) -> bool {
        self.in_force.lock().deleted.iter().any(|deleted| deleted == uid)
    }

    pub fn shares_file_with(&self, peer: &str, sha256: &str) -> bool {
        weir_mesh::file_store::is_needed_on(self.in_force.lock().deployments.iter(), peer, sha256)
    }

    /// Returns whether the node has no workers, in which case any analyzer may take it over.
    pub fn is_idle(&self) -> bool {
        self.workers.lock().is_empty()
    }

    pub fn assign(self: &Arc<Self>, assignment: pb::Assignment) {
        let pb::Assignment { store_id, generation, .. } = self.in_force();
        if !self.is_idle() && store_id == assignment.store_id && generation > assignment.generation {
            return tracing::warn!(
                "refused assignment {}, since {generation} is in force",
                assignment.generation
            );
        }
        self.disk.save(assignment.clone());
        self.converge(assignment);
        let running: Vec<String> = self.workers.lock().keys().cloned().collect();
        self.disk.sweep(|uid| running.iter().any(|running| running == uid));
    }

    /// Stops all work on a node that was removed. Its operators have been given up, or run elsewhere by now.
    pub fn leave(self: &Arc<Self>) {
        let pb::Assignment { store_id, generation, run, revoked_keys, .. } = self.in_force();
        self.assign(pb::Assignment { store_id, generation, run, revoked_keys, ..Default::default() });
    }

    fn converge(self: &Arc<Self>, assignment: pb::Assignment) {
        let files = fetch::wanted(&assignment, &self.name);
        if self.wanted_files.send_if_modified(|wanted| std::mem::replace(wanted, files.clone()) != files) {
            self.host.files.sweep(assignment.deployments.iter().flat_map(|deployment| &deployment.pipeline));
        }
        *self.in_force.lock() = assignment.clone();
        self.copies.assign(assignment.copies);
        self.peers.revoke(assignment.revoked_keys);
        peers::connect(&self.peers, assignment.peers);
        let mut pipelines = assignment.deployments.iter().flat_map(|deployment| &deployment.pipeline);
        self.peers.paced.store(pipelines.any(priority::uses_lanes), Ordering::Relaxed);
        self.lender.send_modify(|lender| {
            lender.assign(&self.name, self.lendable_millicores, assignment.deployments.iter())
        });
        let deployments = assignment.deployments.into_iter().filter(|deployment| is_uid(&deployment.uid));
        let mut wanted: HashMap<_, _> =
            deployments.map(|deployment| (deployment.uid.clone(), Arc::new(deployment))).collect();

        let mut workers = self.workers.lock();
        for (uid, handle) in workers.iter() {
            let deployment = wanted.remove(uid);
            handle
                .desired
                .send_if_modified(|desired| std::mem::replace(desired, deployment.clone()) != deployment);
        }
        for (uid, deployment) in wanted {
            let has_engine = deployment.pipeline.iter().any(|pipeline| pipeline.engine.is_some());
            let handle = WorkerHandle {
                desired: watch::Sender::new(Some(deployment)),
                queue: Arc::default(),
                feed: Arc::default(),
                usage: Usage::default(),
                reserve_bytes: 0,
            };
            let (node, desired) = (self.clone(), handle.desired.subscribe());
            let (queue, feed) = (handle.queue.clone(), handle.feed.clone());
            if has_engine {
                let (engines, directory) = (self.engines.clone(), self.disk.snapshots(&uid));
                let supervisor = engines::Supervisor {
                    engines,
                    registry: node,
                    directory,
                    uid: uid.clone(),
                    desired,
                    queue,
                    feed,
                };
                self.tasks.spawn(supervisor.run());
            } else {
                self.tasks.spawn(Supervisor::new(node, uid.clone(), desired, queue, feed).run());
            }
            workers.insert(uid, handle);
        }
        self.status.send_modify(|status| {
            status.generation = assignment.generation;
            workers.keys().for_each(|uid| _ = status.workers.entry(uid.clone()).or_default());
        });
    }

    /// Forgets a stopped worker, unless it has been asked for again.
    pub fn retire(&self, uid: &str) -> bool {
        // The assignment is saved first, so that an older one cannot find the worker's checkpoint gone.
        self.disk.flush();
        let mut workers = self.workers.lock();
        let unwanted = workers.get(uid).is_none_or(|handle| handle.desired.borrow().is_none());
        if unwanted {
            workers.remove(uid).inspect(|handle| handle.feed.close());
            self.disk.discard(&self.disk.snapshots(uid));
            self.status.send_modify(|status| drop(status.workers.remove(uid)));
        }
        unwanted
    }

    pub fn feed(&self, uid: &str) -> Option<Arc<WatchBuffer>> {
        Some(self.workers.lock().get(uid)?.feed.clone())
    }

    pub fn route(&self, to: &str, packet: pb::Packet) {
        if to == self.name { self.deliver(to, packet) } else { self.peers.send(to, packet) }
    }

    /// Delivers a packet. The operator, or the holder of the copy, checks whether `from` may send it.
    pub fn deliver(&self, from: &str, packet: pb::Packet) {
        if packet.for_copies {
            self.copies.deliver(from, packet);
        } else if packet.frame.len() <= MAX_MESSAGE_BYTES
            && let Some(handle) = self.workers.lock().get(&packet.uid)
        {
            let lane = priority::rank(packet.lane());
            let routed = wire::Routed { node: from.to_owned(), packet: Some(packet) };
            handle.queue.push(lane, wire::ToWorker { message: Some(to_worker::Message::Routed(routed)) });
        }
    }

    pub fn ask_for_samples(&self) {
        let pids: Vec<(String, u32)> =
            self.status.borrow().workers.iter().map(|(uid, worker)| (uid.clone(), worker.pid)).collect();
        for (uid, pid) in pids {
            let reserve_bytes = confinement::memory_reserve(confinement::used_memory(pid));
            self.workers
                .lock()
                .get_mut(&uid)
                .into_iter()
                .for_each(|handle| handle.reserve_bytes = reserve_bytes);
        }
        let workers = self.workers.lock();
        let reserved: u64 = workers.values().map(|handle| handle.reserve_bytes).sum();
        for handle in workers.values() {
            let memory_share_bytes = confinement::memory_share(
                self.confinement.shared_memory_bytes,
                workers.len(),
                reserved - handle.reserve_bytes,
            );
            let request = to_worker::Message::TakeSample(wire::TakeSample { memory_share_bytes });
            handle.queue.push_control(wire::ToWorker { message: Some(request) });
        }
    }

    pub fn memory_share(&self, uid: &str) -> u64 {
        let workers = self.workers.lock();
        let others =
            workers.iter().filter(|(other, _)| *other != uid).map(|(_, handle)| handle.reserve_bytes);
        confinement::memory_share(self.confinement.shared_memory_bytes, workers.len(), others.sum())
    }

    pub fn add_sample(&self, sample: pb::WorkerSample) {
        self.workers.lock().get_mut(&sample.uid).into_iter().for_each(|handle| handle.usage.add(&sample));
        let used_millicores = (1e3 * sample.cpu_seconds / sample.seconds).ceil() as u32;
        self.lender.send_if_modified(|lender| lender.on_use(&sample.uid, used_millicores));
        let mut samples = self.samples.lock();
        if samples.len() < MOST_SAMPLES {
            samples.insert(0, sample);
        }
    }

    /// Returns each worker's usage with its deployment's uid.
    pub fn usage(&self) -> Vec<(String, Usage)> {
        self.workers.lock().iter().map(|(uid, handle)| (uid.clone(), handle.usage.clone())).collect()
    }

    /// Takes the waiting samples, newest first.
    pub fn take_samples(&self) -> Vec<pb::WorkerSample> {
        std::mem::take(&mut self.samples.lock())
    }

    /// Stops the node, and waits while workers save their state and links close.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.disk.flush();
        self.enforcer.release();
    }
}
