//! Keeps the list of this node's workers, with what they use and what they may borrow.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;
use weir_mesh::MAX_MESSAGE_BYTES;
use weir_model::pipeline::{lending::Lender, priority};
use weir_proto::{
    v1 as pb,
    worker::{self as wire, to_worker},
};

use crate::{
    channels::{queue::Queue, watch::WatchBuffer},
    confinement,
    dead_letters::{self, DeadLetters},
    disk::{Disk, is_uid},
    engines,
};

/// Samples wait here only until the next report.
const MOST_SAMPLES: usize = 4096;

pub struct Workers {
    pub status: watch::Sender<pb::AgentStatus>,
    pub lender: watch::Sender<Lender>,
    pub dead_letters: DeadLetters,
    disk: Arc<Disk>,
    shared_memory_bytes: u64,
    /// The key is the deployment's uid.
    workers: Mutex<HashMap<String, WorkerHandle>>,
    samples: Mutex<Vec<pb::WorkerSample>>,
}

/// A new worker's supervisor gets these ends of its channels.
pub struct WorkerChannels {
    pub uid: String,
    pub desired: watch::Receiver<Option<Arc<pb::Deployment>>>,
    pub queue: Arc<Queue<wire::ToWorker>>,
    pub feed: Arc<WatchBuffer>,
}

struct WorkerHandle {
    /// The value is `None` once the node has no part in the deployment.
    desired: watch::Sender<Option<Arc<pb::Deployment>>>,
    queue: Arc<Queue<wire::ToWorker>>,
    feed: Arc<WatchBuffer>,
    usage: Usage,
    /// This much memory is set aside for the worker, based on its use at the last sample.
    reserve_bytes: u64,
    memory_bytes: u64,
}

/// Usage is the sum of a worker's samples since its pipeline came to this node.
#[derive(Clone, Default)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub throttled_seconds: f64,
    pub events: f64,
}

impl Usage {
    pub fn add(&mut self, sample: &pb::WorkerSample) {
        self.cpu_seconds += sample.cpu_seconds;
        self.throttled_seconds += sample.throttled_seconds;
        self.events += sample.operators.iter().map(|operator| operator.events_in as f64).sum::<f64>();
    }
}

impl engines::Registry for Workers {
    fn add_sample(&self, sample: pb::WorkerSample) {
        Workers::add_sample(self, sample);
    }

    fn retire(&self, uid: &str) -> bool {
        Workers::retire(self, uid)
    }
}

impl Workers {
    pub fn new(disk: Arc<Disk>, shared_memory_bytes: u64) -> Workers {
        Workers {
            status: watch::Sender::default(),
            lender: watch::Sender::default(),
            dead_letters: DeadLetters::new(disk.path().join(dead_letters::DIRECTORY)),
            disk,
            shared_memory_bytes,
            workers: Mutex::default(),
            samples: Mutex::default(),
        }
    }

    /// Gives each worker its deployment, and calls `start` for each deployment that has no worker yet.
    pub fn assign(&self, deployments: Vec<pb::Deployment>, generation: u64, start: impl Fn(WorkerChannels)) {
        let deployments = deployments.into_iter().filter(|deployment| is_uid(&deployment.uid));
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
                usage: Usage::default(),
                reserve_bytes: 0,
                memory_bytes: 0,
            };
            let (desired, queue, feed) =
                (handle.desired.subscribe(), handle.queue.clone(), handle.feed.clone());
            start(WorkerChannels { uid: uid.clone(), desired, queue, feed });
            workers.insert(uid, handle);
        }
        self.status.send_modify(|status| {
            status.generation = generation;
            workers.keys().for_each(|uid| _ = status.workers.entry(uid.clone()).or_default());
        });
    }

    /// Removes the directories of workers that went while the agent was down.
    pub fn sweep(&self) {
        let running: Vec<String> = self.workers.lock().keys().cloned().collect();
        self.disk.sweep(|uid| running.iter().any(|running| running == uid));
    }

    pub fn deliver(&self, from: &str, packet: pb::Packet) {
        if packet.frame.len() <= MAX_MESSAGE_BYTES
            && let Some(handle) = self.workers.lock().get(&packet.uid)
        {
            let lane = priority::rank(packet.lane());
            let routed = wire::Routed { node: from.to_owned(), packet: Some(packet) };
            handle.queue.push(lane, wire::ToWorker { message: Some(to_worker::Message::Routed(routed)) });
        }
    }

    /// Returns whether the node has no workers, in which case any analyzer may take it over.
    pub fn is_idle(&self) -> bool {
        self.workers.lock().is_empty()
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

    /// Keeps what a worker has rejected, with the revision that it runs.
    pub fn keep(&self, uid: &str, mut letters: Vec<pb::DeadLetter>) {
        // A worker that is leaving the node has no deployment any more, and its last letters count too.
        let deployment = self.workers.lock().get(uid).and_then(|handle| handle.desired.borrow().clone());
        let revision = deployment
            .map_or(0, |own| if own.applied_revision == 0 { own.revision } else { own.applied_revision });
        letters.iter_mut().for_each(|letter| letter.revision = revision);
        match tokio::task::block_in_place(|| self.dead_letters.keep(uid, letters)) {
            Ok(()) => {
                _ = self.status.send_if_modified(|status| {
                    let place = status.dead_letters.binary_search_by(|own| own.as_str().cmp(uid));
                    place.map_err(|index| status.dead_letters.insert(index, uid.to_owned())).is_err()
                })
            }
            Err(error) => tracing::warn!(uid, "cannot keep dead letters: {error}"),
        }
    }

    pub fn sweep_dead_letters(&self, deleted: &[String]) {
        self.status.send_if_modified(|status| {
            let kept = self.dead_letters.sweep(deleted);
            std::mem::replace(&mut status.dead_letters, kept) != status.dead_letters
        });
    }

    /// Passes a question on to a worker. The answer goes to the watcher with its id.
    pub fn inspect(&self, uid: &str, request: wire::Inspect) {
        let request = to_worker::Message::Inspect(request);
        if let Some(handle) = self.workers.lock().get(uid) {
            handle.queue.push_control(wire::ToWorker { message: Some(request) });
        }
    }

    pub fn ask_for_samples(&self) {
        let pids: Vec<(String, u32)> =
            self.status.borrow().workers.iter().map(|(uid, worker)| (uid.clone(), worker.pid)).collect();
        for (uid, pid) in pids {
            let used = confinement::used_memory(pid);
            self.workers.lock().get_mut(&uid).into_iter().for_each(|handle| {
                (handle.memory_bytes, handle.reserve_bytes) = (used, confinement::memory_reserve(used))
            });
        }
        let workers = self.workers.lock();
        let reserved: u64 = workers.values().map(|handle| handle.reserve_bytes).sum();
        for handle in workers.values() {
            let memory_share_bytes = confinement::memory_share(
                self.shared_memory_bytes,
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
        confinement::memory_share(self.shared_memory_bytes, workers.len(), others.sum())
    }

    pub fn add_sample(&self, mut sample: pb::WorkerSample) {
        if let Some(handle) = self.workers.lock().get_mut(&sample.uid) {
            handle.usage.add(&sample);
            sample.memory_bytes = handle.memory_bytes;
        }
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
}
