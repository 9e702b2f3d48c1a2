//! The thread that writes a worker's checkpoints.
//!
//! A round cuts the operators one by one, each before those that feed it, and events flow on. Until its
//! own cut an operator keeps all that it has sent, so what its receivers' cuts lack is in its own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    time::Duration,
};

use anyhow::Context;
use parking_lot::{Condvar, Mutex, RwLock};
use weir_model::pipeline::durability;
use weir_operators::api::clock::{self, MILLISECOND, Nanos, SECOND};
use weir_proto::v1::{self as pb, frame::Body};

use super::{Shared, pool::OperatorHandle};
use crate::{
    operator::cut::Cut,
    storage::{CheckpointWriter, copier::Copier, round::Round},
    task::{CheckpointAck, CheckpointUrgency, Envelope, SnapshotPart},
};

/// The wait is long because an operator may be waiting for its program to start.
const CUT_WAIT: Duration = Duration::from_secs(60);
const SHORTEST_REST: Nanos = 5 * MILLISECOND;
const RETRY: Nanos = SECOND;
/// To spare the disk, a checkpoint delays the next by one interval per this many bytes, up to a limit.
const BYTES_PER_INTERVAL: f64 = (4 << 20) as f64;
const LONGEST_STRETCH_SECONDS: f64 = 4.0;
/// A checkpoint that no other has followed for this long is written a second time, so that damage to a
/// worker at rest costs nothing.
const SPARE_DELAY: Nanos = 3 * SECOND;
/// An early checkpoint comes after this share of the usual time.
const EARLY_SHARE: f64 = 0.25;
/// While more than this is unreleased, a checkpoint may wait for receivers, to leave out what they release.
const MUCH_UNRELEASED_BYTES: u64 = 512 << 10;
const LONGEST_RELEASE_WAIT: Nanos = 300 * MILLISECOND;
const RELEASE_POLL: Duration = Duration::from_millis(10);
const MOST_FRAMES: usize = 1024;

pub struct SnapshotRequest {
    pub round: u64,
    /// If this is set, the operator ends after this cut.
    pub last: bool,
    pub reply: mpsc::SyncSender<SnapshotPart>,
}

pub struct PendingAck(OperatorHandle, CheckpointAck);

impl PendingAck {
    pub fn deliver(self) {
        self.0.order(|orders| orders.receipts.push(self.1));
    }
}

/// Other threads reach the checkpoint thread through this.
#[derive(Default)]
pub struct CheckpointMailbox {
    requests: Mutex<Requests>,
    changed: Condvar,
    /// This is the number of the round under way, or 0 between rounds.
    round: AtomicU64,
    /// This says why the last checkpoint could not be written, and is empty if it was.
    pub failure: RwLock<String>,
}

#[derive(Default)]
struct Requests {
    need: CheckpointUrgency,
    deployment: Arc<pb::Deployment>,
    /// Each operator comes before those that feed it.
    members: Arc<Vec<(String, OperatorHandle)>>,
    /// These have come from the holder of the copy, or from another node.
    frames: Vec<(String, Body)>,
    /// `Some` stops the thread, and says whether to write a last checkpoint first.
    stop: Option<bool>,
}

impl CheckpointMailbox {
    fn note(&self, change: impl FnOnce(&mut Requests)) {
        change(&mut self.requests.lock());
        self.changed.notify_one();
    }

    pub fn ask(&self, need: CheckpointUrgency) {
        self.note(|requests| requests.need = requests.need.max(need));
    }

    pub fn assign(&self, deployment: pb::Deployment, members: Vec<(String, OperatorHandle)>) {
        self.note(|requests| {
            if *requests.members != members {
                (requests.members, requests.need) =
                    (members.into(), requests.need.max(CheckpointUrgency::Soon));
            }
            requests.deployment = deployment.into();
        });
    }

    pub fn on_frame(&self, node: String, body: Body) {
        self.note(|requests| {
            requests.frames.extend((requests.frames.len() < MOST_FRAMES).then_some((node, body)))
        });
    }

    pub fn stop(&self, save: bool) {
        self.note(|requests| requests.stop = Some(save));
    }

    pub fn round(&self) -> u64 {
        self.round.load(Ordering::SeqCst)
    }
}

pub struct Checkpointer {
    shared: Arc<Shared>,
    store: Box<dyn CheckpointWriter>,
    copier: Copier<PendingAck>,
    rounds: u64,
    /// These are the earliest starts for a checkpoint that is needed now, early and soon.
    rested_at: Nanos,
    early_at: Nanos,
    due_at: Nanos,
    spare_at: Option<Nanos>,
}

impl Checkpointer {
    pub fn new(shared: Arc<Shared>, store: Box<dyn CheckpointWriter>) -> Checkpointer {
        Checkpointer {
            copier: Copier::new(shared.files.clone()),
            shared,
            store,
            rounds: 0,
            rested_at: 0,
            early_at: 0,
            due_at: 0,
            spare_at: None,
        }
    }

    pub fn run(mut self) {
        let shared = self.shared.clone();
        let (mailbox, mut copier_at) = (&shared.checkpoints, None);
        loop {
            let mut requests = mailbox.requests.lock();
            let start_at = |requests: &Requests| match requests.need {
                CheckpointUrgency::None => None,
                CheckpointUrgency::Soon => Some(self.due_at.max(self.rested_at)),
                CheckpointUrgency::Early => Some(self.early_at.max(self.rested_at)),
                CheckpointUrgency::Now => Some(self.rested_at),
            };
            if requests.stop.is_none() && requests.frames.is_empty() {
                let wake_at = start_at(&requests).into_iter().chain(copier_at).chain(self.spare_at).min();
                let wait = wake_at.map_or(3600 * SECOND as u64, |at| clock::age(clock::now(), at));
                mailbox.changed.wait_for(&mut requests, Duration::from_nanos(wait));
            }
            let (frames, stop) = (std::mem::take(&mut requests.frames), requests.stop);
            let is_due = start_at(&requests).is_some_and(|at| at <= clock::now());
            if is_due {
                requests.need = CheckpointUrgency::None;
            }
            drop(requests);
            if let Some(save) = stop {
                if save {
                    self.attempt(true);
                    self.store.write_spare();
                }
                return;
            }
            frames
                .iter()
                .flat_map(|(node, body)| self.copier.on_frame(node, body))
                .for_each(PendingAck::deliver);
            if is_due {
                self.attempt(false);
            }
            if self.spare_at.take_if(|at| *at <= clock::now()).is_some()
                && mailbox.requests.lock().need == CheckpointUrgency::None
            {
                self.store.write_spare();
            }
            let sent_at = clock::now();
            copier_at = self.copier.step(&*self.store, sent_at, |node, frame| {
                shared.send([Envelope {
                    node: node.to_owned(),
                    frame,
                    sent_at,
                    for_copies: true,
                    ..Default::default()
                }])
            });
        }
    }

    fn attempt(&mut self, last: bool) {
        let (shared, started) = (self.shared.clone(), clock::now());
        let (mailbox, members) = (&shared.checkpoints, shared.checkpoints.requests.lock().members.clone());
        self.rounds += 1;
        mailbox.round.store(self.rounds, Ordering::SeqCst);
        let outcome = self.write(&members, last, started);
        mailbox.round.store(0, Ordering::SeqCst);
        self.rested_at = clock::now() + if outcome.is_ok() { SHORTEST_REST } else { RETRY };
        if !matches!(outcome, Ok(true)) {
            mailbox.ask(CheckpointUrgency::Now);
        }
        let failure = outcome.err().map(|error| format!("{error:#}")).unwrap_or_default();
        if std::mem::replace(&mut *mailbox.failure.write(), failure.clone()) != failure {
            match failure.as_str() {
                "" => tracing::info!("checkpoints are written again"),
                failure => tracing::error!("no checkpoint can be made, so its sources wait: {failure}"),
            }
            members.iter().for_each(|(_, member)| member.order(|_| {}));
        }
    }

    /// Cuts the operators and writes the checkpoint. Returns false if the operators changed meanwhile.
    fn write(
        &mut self,
        members: &Arc<Vec<(String, OperatorHandle)>>,
        last: bool,
        started: Nanos,
    ) -> anyhow::Result<bool> {
        let Shared { checkpoints: mailbox, node, order_log, host, .. } = &*self.shared;
        let round = Round::begin(&*self.store, order_log);
        let mut cuts = Vec::new();
        for (name, member) in members.iter() {
            let (reply, cut) = mpsc::sync_channel(1);
            member.order(|orders| orders.cut = Some(SnapshotRequest { round: self.rounds, last, reply }));
            let give_up = clock::now() + CUT_WAIT.as_nanos() as Nanos;
            cuts.push(loop {
                match cut.recv_timeout(Duration::from_millis(50)) {
                    Ok(cut) => break cut,
                    // An operator that was retired never answers.
                    Err(_) if mailbox.requests.lock().is_void(members, last) => return Ok(false),
                    Err(_) => anyhow::ensure!(clock::now() < give_up, "`{name}` does not answer"),
                }
            });
        }
        self.leave_out_released(&mut cuts);
        let deployment = match &*mailbox.requests.lock() {
            requests if requests.is_void(members, last) || members.is_empty() => {
                return Ok(members.is_empty());
            }
            requests => requests.deployment.clone(),
        };
        let receipt = |((_, member), cut): (&(String, OperatorHandle), &mut SnapshotPart)| {
            Some(PendingAck(member.clone(), cut.receipt.take()?))
        };
        let mut receipts: Vec<_> = members.iter().zip(&mut cuts).filter_map(receipt).collect();
        let parts = members.iter().map(|(name, _)| name).zip(cuts.into_iter().map(|cut| cut.part));
        let written = round.write(parts, (&deployment, node), &mut *self.store, order_log, &host.disk);
        let (contents, bytes) =
            written.with_context(|| format!("cannot write {}", self.store.path().display()))?;

        let pipeline = deployment.pipeline.clone().unwrap_or_default();
        let interval = durability::checkpoint_seconds(&pipeline);
        // Whoever sets an interval has weighed the disk's wear against memory.
        let early_share = if pipeline.checkpoint_interval_seconds.is_some() { 1.0 } else { EARLY_SHARE };
        let stretch = (interval * bytes as f64 / BYTES_PER_INTERVAL).min(LONGEST_STRETCH_SECONDS);
        self.due_at = started + clock::nanos(interval + stretch);
        self.early_at = started + clock::nanos(interval * early_share + stretch);
        self.spare_at = Some(clock::now() + SPARE_DELAY);
        // Each acknowledgement gives the oldest generation, since a move needs the neighbours here to know of it too.
        let oldest =
            receipts.iter().map(|PendingAck(_, receipt)| receipt.generation).min().unwrap_or_default();
        receipts.iter_mut().for_each(|PendingAck(_, receipt)| receipt.generation = oldest);
        receipts
            .iter()
            .for_each(|PendingAck(member, _)| member.order(|orders| orders.written = Some(oldest)));
        let (guarded, safe): (Vec<_>, _) =
            receipts.into_iter().partition(|PendingAck(_, receipt)| receipt.guarded);
        safe.into_iter().for_each(PendingAck::deliver);
        self.copier.on_checkpoint(contents, guarded);
        Ok(true)
    }

    /// A busy sender would otherwise write most of its events to its own disk, moments before they are safe on
    /// their receiver's.
    fn leave_out_released(&self, parts: &mut [SnapshotPart]) {
        let (mailbox, give_up) = (&self.shared.checkpoints, clock::now() + LONGEST_RELEASE_WAIT);
        // This thread also sends the copy, which would stand still meanwhile.
        let is_awaited = self.copier.is_sending() || parts.iter().any(|part| part.is_awaited);
        loop {
            let unreleased: u64 = parts.iter_mut().flat_map(|own| &mut own.part.cut).map(Cut::catch_up).sum();
            let mut requests = mailbox.requests.lock();
            let is_pressed = is_awaited || requests.need == CheckpointUrgency::Now || requests.stop.is_some();
            if unreleased <= MUCH_UNRELEASED_BYTES || is_pressed || clock::now() >= give_up {
                return;
            }
            mailbox.changed.wait_for(&mut requests, RELEASE_POLL);
        }
    }
}

impl Requests {
    /// Returns whether a round that began with these members has become useless.
    fn is_void(&self, members: &Arc<Vec<(String, OperatorHandle)>>, last: bool) -> bool {
        !last && (!Arc::ptr_eq(&self.members, members) || self.stop == Some(false))
    }
}
