//! Puts the agent's parts together, and gives each its share of an assignment.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use anyhow::Context;
use tokio_util::task::TaskTracker;
use weir_mesh::{Shutdown, telemetry::metrics::Readings};
use weir_model::pipeline::priority;
use weir_operators::api::host::Host;
use weir_proto::v1 as pb;

use crate::{
    assigned::Assigned,
    confinement::Confinement,
    copies::{self, Copies},
    cpu::Enforcer,
    disk::Disk,
    engines::{self, Engines},
    fetch::{self, Fetcher},
    metrics,
    peers::{self, Peers},
    router::{Receivers, Router},
    supervisor::{Environment, Supervisor},
    workers::{WorkerChannels, Workers},
};

pub struct NodeSettings {
    pub name: String,
    pub report_interval: std::time::Duration,
    pub capacity_millicores: u32,
    /// If this is set, the node lends spare CPU to workers that are late.
    pub lends: bool,
    pub engines: engines::Args,
    /// The agent listens here.
    pub address: std::net::SocketAddr,
}

pub struct NodeDependencies {
    pub disk: Disk,
    pub host: Host,
    pub confinement: Confinement,
    pub enforcer: Enforcer,
    pub peer_dialer: weir_mesh::Dialer,
}

/// Only the agent's start and its call to the analyzer know the node. The parts know each other, if at all.
pub struct Node {
    pub assigned: Arc<Assigned>,
    pub workers: Arc<Workers>,
    pub peers: Arc<Peers>,
    pub engines: Arc<Engines>,
    pub fetcher: Fetcher,
    pub attached: AtomicBool,
    pub stopping: Shutdown,
    pub tasks: TaskTracker,
    copies: Arc<Copies>,
    environment: Arc<Environment>,
    /// Limits and loans may add up to this much. A value of 0 turns lending off.
    lendable_millicores: u32,
}

impl Node {
    /// Starts the node with its last assignment, without waiting for the control plane.
    pub fn start(settings: NodeSettings, dependencies: NodeDependencies) -> anyhow::Result<Arc<Node>> {
        let NodeSettings { name, report_interval, capacity_millicores, lends, engines: args, address } =
            settings;
        let NodeDependencies { disk, host, confinement, enforcer, peer_dialer } = dependencies;
        let program = std::env::current_exe().context("cannot find this program, to start workers with")?;
        let (disk, enforcer, stopping, tasks) =
            (Arc::new(disk), Arc::new(enforcer), Shutdown::new(), TaskTracker::new());
        let workers = Arc::new(Workers::new(disk.clone(), confinement.shared_memory_bytes));
        let engines = Arc::new(Engines {
            node: name.clone(),
            host: host.clone(),
            enforcer: enforcer.clone(),
            status: workers.status.clone(),
            stopping: stopping.clone(),
            args,
            report_interval,
            capacity_millicores,
            call_router: Default::default(),
            claims: Default::default(),
        });
        let (copies, mail) = Copies::new();
        let local = Receivers { copies: Arc::new(copies), workers: workers.clone() };
        let (copies, receivers) = (local.copies.clone(), local.clone());
        let local_end = peers::LocalEnd {
            name: name.clone(),
            status: workers.status.clone(),
            address,
            deliver: Box::new(move |from, packet| receivers.deliver(from, packet)),
            stopping: stopping.clone(),
            tasks: tasks.clone(),
        };
        let peers = Arc::new(Peers::new(local_end, peer_dialer, report_interval));
        let router = Router { node: name.clone(), local, peers: peers.clone() };

        let (own, directory, status) = (router.clone(), disk.path().join("copies"), workers.status.clone());
        let keep = move || {
            copies::keep(&own.local.copies, mail, directory, &status, |to, packet| own.route(to, packet))
        };
        std::thread::Builder::new().name("copies".to_owned()).spawn(keep)?;

        let fetcher = Fetcher {
            node: name.clone(),
            files: host.files.clone(),
            peers: peers.clone(),
            wanted: Default::default(),
        };
        let (assigned, last) = (Arc::<Assigned>::default(), disk.assignment.clone());
        let environment = Arc::new(Environment {
            name,
            program,
            disk,
            host,
            confinement,
            enforcer,
            assigned: assigned.clone(),
            workers: workers.clone(),
            router,
            stopping: stopping.clone(),
        });
        let node = Node {
            assigned,
            workers,
            peers,
            engines,
            fetcher,
            attached: AtomicBool::default(),
            stopping,
            tasks,
            copies,
            environment,
            lendable_millicores: if lends { capacity_millicores } else { 0 },
        };
        last.into_iter().for_each(|assignment| node.converge(assignment));
        Ok(Arc::new(node))
    }

    pub fn host(&self) -> &Host {
        &self.environment.host
    }

    pub fn host_for(&self, team: &str) -> Host {
        self.environment.confinement.host_for(self.host(), team)
    }

    pub fn read_metrics(&self, readings: &mut Readings) {
        let is_attached = self.attached.load(Ordering::Relaxed);
        metrics::read(&self.environment.name, is_attached, &self.assigned.get(), &self.workers, readings)
    }

    pub fn assign(&self, assignment: pb::Assignment) {
        let pb::Assignment { store_id, generation, .. } = self.assigned.get();
        if !self.workers.is_idle() && store_id == assignment.store_id && generation > assignment.generation {
            return tracing::warn!(
                "refused assignment {}, since {generation} is in force",
                assignment.generation
            );
        }
        self.environment.disk.save(assignment.clone());
        let deleted = assignment.deleted.clone();
        self.converge(assignment);
        self.workers.sweep();
        self.workers.sweep_dead_letters(&deleted);
    }

    /// Stops all work on a node that was removed. Its operators have been given up, or run elsewhere by now.
    pub fn leave(&self) {
        let pb::Assignment { store_id, generation, run, revoked_keys, .. } = self.assigned.get();
        self.assign(pb::Assignment { store_id, generation, run, revoked_keys, ..Default::default() });
    }

    fn converge(&self, assignment: pb::Assignment) {
        let (name, pipelines) =
            (&self.environment.name, || assignment.deployments.iter().flat_map(|own| &own.pipeline));
        let files = fetch::wanted(&assignment, name);
        if self.fetcher.wanted.send_if_modified(|wanted| std::mem::replace(wanted, files.clone()) != files) {
            self.host().files.sweep(pipelines());
        }
        self.assigned.set(assignment.clone());
        self.copies.assign(assignment.copies);
        self.peers.revoke(assignment.revoked_keys);
        peers::connect(&self.peers, assignment.peers, assignment.relays);
        self.peers.paced.store(pipelines().any(priority::uses_lanes), Ordering::Relaxed);
        self.workers.lender.send_modify(|lender| {
            lender.assign(name, self.lendable_millicores, assignment.deployments.iter())
        });
        self.workers
            .assign(assignment.deployments, assignment.generation, |channels| self.supervise(channels));
    }

    fn supervise(&self, channels: WorkerChannels) {
        let has_engine =
            channels.desired.borrow().iter().flat_map(|own| &own.pipeline).any(|own| own.engine.is_some());
        if !has_engine {
            return drop(self.tasks.spawn(Supervisor::new(self.environment.clone(), channels).run()));
        }
        let WorkerChannels { uid, desired, queue, feed } = channels;
        let (engines, registry) = (self.engines.clone(), self.workers.clone());
        let directory = self.environment.disk.snapshots(&uid);
        self.tasks
            .spawn(engines::Supervisor { engines, registry, directory, uid, desired, queue, feed }.run());
    }

    /// Stops the node, and waits while workers save their state and links close.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.environment.disk.flush();
        self.environment.enforcer.release();
    }
}
