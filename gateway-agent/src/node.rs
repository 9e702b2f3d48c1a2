//! Makes this node match its assignment.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use weir_mesh::Shutdown;
use weir_model::{lending::Lender, priority};
use weir_proto::{
    v1 as pb,
    worker::{self as wire, to_worker},
};

use crate::{
    cpu::Enforcer,
    disk::Disk,
    feed::Feed,
    fetch::{self, Wanted},
    host::Host,
    peers::{self, Peers},
    queue::Queue,
    supervisor::Supervisor,
};

/// Samples wait here only until the next report.
const MOST_SAMPLES: usize = 4096;

pub struct Node {
    pub name: String,
    pub program: PathBuf,
    pub disk: Disk,
    pub host: Host,
    pub wanted_files: watch::Sender<BTreeMap<String, Wanted>>,
    pub enforcer: Enforcer,
    pub peers: Peers,
    pub status: watch::Sender<pb::AgentStatus>,
    pub lender: watch::Sender<Lender>,
    /// What limits and loans may add up to; 0 turns lending off.
    lendable_millicores: u32,
    pub stopping: Shutdown,
    pub tasks: TaskTracker,
    /// The store and generation of the assignment in force.
    in_force: Mutex<(String, u64)>,
    /// By deployment uid.
    workers: Mutex<HashMap<String, WorkerHandle>>,
    samples: Mutex<Vec<pb::WorkerSample>>,
}

struct WorkerHandle {
    /// `None` once the node has no part in the deployment.
    desired: watch::Sender<Option<Arc<pb::Deployment>>>,
    queue: Arc<Queue<wire::ToWorker>>,
    feed: Arc<Feed>,
}

impl Node {
    pub fn new(
        name: String,
        program: PathBuf,
        disk: Disk,
        host: Host,
        enforcer: Enforcer,
        peers: Peers,
        lendable_millicores: u32,
    ) -> Node {
        Node {
            name,
            program,
            disk,
            host,
            wanted_files: watch::Sender::default(),
            enforcer,
            peers,
            status: watch::Sender::default(),
            lender: watch::Sender::default(),
            lendable_millicores,
            stopping: Shutdown::new(),
            tasks: TaskTracker::new(),
            in_force: Mutex::default(),
            workers: Mutex::default(),
            samples: Mutex::default(),
        }
    }

    /// Runs what ran before, without waiting for the control plane.
    pub fn resume(self: &Arc<Self>) {
        self.disk.assignment.iter().for_each(|assignment| self.converge(assignment.clone()));
    }

    /// Empty when nothing runs, so that any analyzer may have the node.
    pub fn store_in_use(&self) -> String {
        if self.workers.lock().is_empty() { String::new() } else { self.in_force.lock().0.clone() }
    }

    pub fn assign(self: &Arc<Self>, assignment: pb::Assignment) {
        let (store_id, generation) = self.in_force.lock().clone();
        if assignment.store_id == store_id && assignment.generation < generation {
            return tracing::warn!(
                "refused assignment {}, since {generation} is in force",
                assignment.generation
            );
        }
        if let Err(error) = self.disk.save(&assignment) {
            tracing::warn!("cannot save the assignment, so a restart would wait for the analyzer: {error}");
        }
        self.converge(assignment);
    }

    fn converge(self: &Arc<Self>, assignment: pb::Assignment) {
        let files = fetch::wanted(&assignment, &self.name);
        if self.wanted_files.send_if_modified(|wanted| std::mem::replace(wanted, files.clone()) != files) {
            self.host.files.sweep(assignment.deployments.iter());
        }
        *self.in_force.lock() = (assignment.store_id, assignment.generation);
        peers::connect(self, assignment.peers);
        let mut pipelines = assignment.deployments.iter().flat_map(|deployment| &deployment.pipeline);
        self.peers.paced.store(pipelines.any(priority::uses_lanes), Ordering::Relaxed);
        self.lender.send_modify(|lender| {
            lender.assign(&self.name, self.lendable_millicores, assignment.deployments.iter())
        });
        // A uid names a directory and a cgroup.
        let usable = |uid: &str| !uid.is_empty() && uid.chars().all(|c| c.is_ascii_alphanumeric());
        let deployments = assignment.deployments.into_iter().filter(|deployment| usable(&deployment.uid));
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
            let handle = WorkerHandle {
                desired: watch::Sender::new(Some(deployment)),
                queue: Arc::default(),
                feed: Arc::default(),
            };
            let supervisor = Supervisor::new(
                self.clone(),
                uid.clone(),
                handle.desired.subscribe(),
                handle.queue.clone(),
                handle.feed.clone(),
            );
            self.tasks.spawn(supervisor.run());
            workers.insert(uid, handle);
        }
        self.status.send_modify(|status| {
            status.generation = assignment.generation;
            workers.keys().for_each(|uid| _ = status.workers.entry(uid.clone()).or_default());
        });
    }

    /// Forgets a stopped worker, unless it has been asked for again.
    pub fn retire(&self, uid: &str) -> bool {
        let mut workers = self.workers.lock();
        let unwanted = workers.get(uid).is_none_or(|handle| handle.desired.borrow().is_none());
        if unwanted {
            workers.remove(uid).inspect(|handle| handle.feed.close());
            let _ = std::fs::remove_dir_all(self.disk.snapshots(uid));
            self.status.send_modify(|status| drop(status.workers.remove(uid)));
        }
        unwanted
    }

    pub fn feed(&self, uid: &str) -> Option<Arc<Feed>> {
        Some(self.workers.lock().get(uid)?.feed.clone())
    }

    pub fn deliver(&self, from: &str, packet: pb::Packet) {
        if let Some(handle) = self.workers.lock().get(&packet.uid) {
            let lane = priority::rank(packet.lane());
            let routed = wire::Routed { node: from.to_owned(), packet: Some(packet) };
            handle.queue.push(lane, wire::ToWorker { message: Some(to_worker::Message::Routed(routed)) });
        }
    }

    pub fn ask_for_samples(&self) {
        let request = wire::ToWorker { message: Some(to_worker::Message::TakeSample(wire::TakeSample {})) };
        self.workers.lock().values().for_each(|handle| handle.queue.push_control(request.clone()));
    }

    pub fn add_sample(&self, sample: pb::WorkerSample) {
        let mut samples = self.samples.lock();
        if samples.len() < MOST_SAMPLES {
            samples.insert(0, sample);
        }
    }

    /// Newest first.
    pub fn take_samples(&self) -> Vec<pb::WorkerSample> {
        std::mem::take(&mut self.samples.lock())
    }

    /// Workers save their state and end, and links close.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.enforcer.release();
    }
}
