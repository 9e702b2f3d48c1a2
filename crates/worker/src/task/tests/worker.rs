//! What a worker process does around its tasks, one step at a time. Its files are the real ones.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use weir_operators::api::host::Host;

use crate::{
    plan::plans,
    storage::{CheckpointStore, copier::Copier, round::Round},
    task::*,
};

pub struct Worker {
    context: TaskContext,
    store: CheckpointStore,
    stored: pb::Checkpoint,
    deployment: pb::Deployment,
    pub tasks: BTreeMap<String, Task>,
    /// Each operator comes before those that feed it, and with its incarnation.
    members: Vec<(String, u64)>,
    /// A round has the operators still to be cut, and the cuts so far.
    round: Option<(Round, VecDeque<String>, Vec<SnapshotPart>)>,
    copier: Copier<(String, u64, CheckpointAck)>,
    wants_sync: bool,
}

impl Worker {
    pub fn start(node: &str, host: Host, memory_bytes: u64) -> Worker {
        let files = Arc::new(Files::new(host.scratch.clone()));
        files.set_memory_bytes(memory_bytes);
        let mut store = CheckpointStore::open(files.clone(), &host).unwrap();
        let stored = store.read().unwrap();
        assert_eq!(store.setback, None);
        let order_log =
            OrderLog::open(&files.directory, stored.order_covered, host.disk.clone()).unwrap().into();
        let (copier, deployment) =
            (Copier::new(files.clone()), stored.deployment.clone().unwrap_or_default());
        let context =
            TaskContext { node: node.into(), operator: OperatorContext::alone(host), files, order_log };
        let (tasks, members, round, wants_sync) = Default::default();
        Worker { context, store, stored, deployment, tasks, members, round, copier, wants_sync }
    }

    pub fn assign(&mut self, deployment: &pb::Deployment, now: Nanos) {
        if deployment.generation >= self.deployment.generation {
            self.deployment = deployment.clone();
        }
        let (plans, mut saved) = (
            plans(&self.deployment, &self.context.node).unwrap(),
            std::mem::take(&mut self.stored.operators),
        );
        let members: Vec<_> = plans.iter().map(|(name, plan)| (name.clone(), plan.incarnation)).collect();
        self.tasks.retain(|name, task| members.contains(&(name.clone(), task.plan.incarnation)));
        if std::mem::replace(&mut self.members, members) != self.members {
            self.round = None;
        }
        for (name, plan) in plans {
            match self.tasks.get_mut(&name) {
                Some(task) => task.converge(plan, now),
                None => drop(self.tasks.insert(
                    name.clone(),
                    Task::new(plan, Ok(saved.remove(&name)), self.context.clone(), now),
                )),
            }
        }
    }

    fn is_holding(&self, name: &String) -> bool {
        self.round.as_ref().is_some_and(|(_, uncut, _)| uncut.contains(name))
    }

    /// Takes one step of a round: it begins the round, cuts an operator, or writes the checkpoint.
    fn checkpoint(&mut self, now: Nanos, random: &mut ChaCha8Rng) {
        let Some((_, uncut, cuts)) = &mut self.round else {
            let need = self.tasks.values().map(Task::need).max();
            if need == Some(CheckpointUrgency::Now)
                || (need >= Some(CheckpointUrgency::Soon) && random.random_bool(0.03))
            {
                let uncut = self.members.iter().map(|(name, _)| name.clone()).collect();
                self.round = Some((Round::begin(&self.store, &self.context.order_log), uncut, Vec::new()));
            }
            return;
        };
        if let Some(name) = uncut.pop_front() {
            return cuts.push(self.tasks.get_mut(&name).unwrap().cut(now, false));
        }
        // Now and then a checkpoint waits for receivers to release what it would otherwise hold.
        if cuts.iter_mut().flat_map(|own| &mut own.part.cut).map(|cut| cut.catch_up()).sum::<u64>() > 0
            && random.random_bool(0.7)
        {
            return;
        }
        let (round, _, mut cuts) = self.round.take().unwrap();
        let receipt = |((name, incarnation), cut): (&(String, u64), &mut SnapshotPart)| {
            Some((name.clone(), *incarnation, cut.receipt.take()?))
        };
        let mut receipts: Vec<_> = self.members.iter().zip(&mut cuts).filter_map(receipt).collect();
        let parts = self.members.iter().map(|(name, _)| name).zip(cuts.into_iter().map(|cut| cut.part));
        let TaskContext { node, order_log, operator, .. } = &self.context;
        let (contents, _) = round
            .write(parts, (&self.deployment, node), &mut self.store, order_log, &operator.host.disk)
            .unwrap();
        let oldest = receipts.iter().map(|(.., receipt)| receipt.generation).min().unwrap_or_default();
        for (name, _, receipt) in &mut receipts {
            receipt.generation = oldest;
            self.tasks.get_mut(name).unwrap().on_written(oldest, now);
        }
        let (guarded, safe) = receipts.into_iter().partition(|(.., receipt)| receipt.guarded);
        self.on_safe(safe, now);
        self.copier.on_checkpoint(contents, guarded);
    }

    fn on_safe(&mut self, receipts: Vec<(String, u64, CheckpointAck)>, now: Nanos) {
        for (name, incarnation, receipt) in receipts {
            let task = self.tasks.get_mut(&name).filter(|task| task.plan.incarnation == incarnation);
            task.into_iter().for_each(|task| task.on_safe(&receipt, now));
        }
    }

    /// Gives each task a turn, and returns the frames to send and how many events have crossed fused streams.
    pub fn step(&mut self, now: Nanos, random: &mut ChaCha8Rng) -> (Vec<Envelope>, u64) {
        while random.random_bool(0.7) {
            self.checkpoint(now, random);
        }
        if self.wants_sync && random.random_bool(0.5) {
            (self.wants_sync, ()) = (false, self.context.order_log.sync());
        }
        let (mut out, mut handed_over) = (Vec::new(), 0);
        self.copier.step(&self.store, now, |node, frame| {
            out.push(Envelope {
                node: node.into(),
                frame,
                sent_at: now,
                for_copies: true,
                ..Default::default()
            })
        });
        for (name, _) in self.members.iter().rev() {
            let ration = [Ration::Nothing, Ration::Urgent, Ration::All, Ration::All, Ration::All]
                [random.random_range(0..5)];
            let (holding, mut task) = (self.is_holding(name), self.tasks.remove(name).unwrap());
            task.step(now, WorkBudget { ration, events: 256 }, holding, &mut Activity::default(), &mut out);
            self.wants_sync |= task.take_wants_sync();
            // Neighbours are fused only now and then, as when one of them is having its turn.
            for receiver in task.plan.outputs.keys().cloned().collect::<Vec<_>>() {
                if let Some(receiver) = self.tasks.get_mut(&receiver).filter(|_| random.random_bool(0.6)) {
                    handed_over += task.hand_over(receiver, holding).events;
                }
            }
            self.tasks.insert(name.clone(), task);
        }
        (out, handed_over)
    }

    pub fn deliver(&mut self, envelope: Envelope, now: Nanos) {
        match (self.tasks.get_mut(&envelope.frame.to), &envelope.frame.body) {
            (Some(task), _) => task.on_frame(envelope, now),
            (None, Some(body)) if envelope.frame.to.is_empty() => {
                let receipts = self.copier.on_frame(&envelope.node, body);
                self.on_safe(receipts, now);
            }
            _ => {}
        }
    }
}
