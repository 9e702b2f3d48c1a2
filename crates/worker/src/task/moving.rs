//! What a task does at each stage of its move.

use weir_model::pipeline::replicas;
use weir_operators::api::clock::{self, MILLISECOND, Nanos, SECOND};
use weir_proto::v1::{self as pb, MoveOutcome, frame::Body};

use super::{
    Sender, Task,
    arrival::{self, Arrival},
    departure::{self, Departure},
    intake::Intake,
};
use crate::{operator::running::RunningOperator, plan::MoveRole};

/// It tells its neighbours where it runs at these intervals, which grow from the first to the second.
const PRESENCE: (Nanos, Nanos) = (100 * MILLISECOND, 2 * SECOND);

#[derive(Default)]
#[allow(clippy::large_enum_variant)]
pub enum Moving {
    #[default]
    No,
    Out(Departure),
    In(Arrival),
}

impl Task {
    fn new_arrival(&self, id: u64) -> Arrival {
        Arrival::new(id, Intake::new(id, self.context.files.clone(), replicas::groups(&self.name)))
    }

    /// Picks a move up after a restart. The operator has been restored, if the checkpoint had it.
    pub(super) fn remember_move(&mut self, now: Nanos) {
        let is_committed = |id| self.running.as_ref().is_some_and(|running| running.committed_move == id);
        match &self.plan.role {
            MoveRole::Leave(pending) if self.plan.role.is_under_way() => {
                let mut departure = Departure::new(pending.id, self.context.files.clone(), now);
                match is_committed(pending.id) {
                    true => departure.stage = departure::Stage::Committed,
                    false => departure.undo(format!("the worker on {} restarted", pending.from)),
                }
                self.moving = Moving::Out(departure);
            }
            MoveRole::Arrive(pending) if self.running.is_some() => {
                let mut arrival = self.new_arrival(pending.id);
                arrival.enter(if is_committed(pending.id) {
                    arrival::Stage::Committed
                } else {
                    arrival::Stage::Written
                });
                self.moving = Moving::In(arrival);
            }
            _ => {}
        }
    }

    /// Brings its side of a move in line with a new plan.
    pub(super) fn follow_move(&mut self, now: Nanos) {
        match (self.plan.role.clone(), &self.moving) {
            (MoveRole::Leave(pending), Moving::Out(own)) if own.id == pending.id => {}
            (MoveRole::Arrive(pending), Moving::In(own)) if own.id == pending.id => {}
            (MoveRole::Leave(pending), _) => {
                self.moving = Moving::Out(Departure::new(pending.id, self.context.files.clone(), now))
            }
            (MoveRole::Arrive(pending), _) => {
                self.forget();
                (self.moving, self.standby) =
                    (Moving::In(self.new_arrival(pending.id)), Some(self.fresh_slot(true, now)));
            }
            (MoveRole::Run | MoveRole::Parked, _) => (self.moving, self.presence) = (Moving::No, None),
        }
        match (self.plan.role.pending(), &mut self.moving) {
            (Some(pending), Moving::Out(departure)) => {
                departure.follow(pending.phase(), self.plan.generation, now)
            }
            (Some(pending), Moving::In(arrival)) => arrival.follow(pending.phase()),
            _ => {}
        }
    }

    /// Acts on the stage that its move has reached. It must follow whatever may have changed that.
    pub(super) fn settle_move(&mut self, now: Nanos) {
        let mut epoch = self.plan.epoch;
        match &mut self.moving {
            Moving::No => {}
            Moving::Out(departure) => match departure.stage {
                departure::Stage::Undone(_) => epoch = epoch.max(departure.id + 1),
                departure::Stage::Committing => {
                    self.running.iter_mut().for_each(|running| running.committed_move = departure.id);
                    // An operator must be able to leave a broken disk.
                    if self.disk_fails {
                        departure.on_commit_written();
                    }
                }
                _ => {}
            },
            Moving::In(arrival) => {
                epoch = epoch.max(arrival.id);
                if arrival.stage == arrival::Stage::Receiving && arrival.intake.is_last {
                    self.plan.epoch = epoch;
                    self.arrive(now);
                }
            }
        }
        if let Moving::In(arrival) = &mut self.moving {
            match &mut self.running {
                Some(running) if arrival.stage == arrival::Stage::Committed => {
                    running.committed_move = arrival.id
                }
                Some(_) if self.disk_fails && arrival.stage == arrival::Stage::Restored => {
                    arrival.enter(arrival::Stage::Refused("it cannot write checkpoints".to_owned()));
                    self.running = None;
                }
                _ if !arrival.has_operator() => self.running = None,
                _ => {}
            }
        }
        self.plan.epoch = epoch;
        self.follow_epoch(now);
    }

    /// Starts or stops the operator's streams when it starts or stops to run here.
    fn follow_epoch(&mut self, now: Nanos) {
        let (runs, epoch) = (self.is_placed(), self.plan.epoch);
        let (ran, old_epoch) = std::mem::replace(&mut self.placed, (runs, epoch));
        let Some(running) = &mut self.running else { return };
        let has_arrived = matches!(self.moving, Moving::In(_));
        if epoch != old_epoch && !has_arrived {
            running.rerun();
        }
        if runs && (!ran || epoch != old_epoch) {
            running.thaw();
            running.slot.store.lock().hold_runs(false);
            self.presence = self.plan.role.is_under_way().then_some((now, PRESENCE.0));
            self.fenced = false;
        }
        if let Moving::In(arrival @ Arrival { pause: None, .. }) = &mut self.moving
            && runs
            && arrival.intake.is_last
        {
            arrival.pause = Some(clock::age(arrival.intake.taken_at(), now) as Nanos);
        }
    }

    fn arrive(&mut self, now: Nanos) {
        let Moving::In(arrival) = &mut self.moving else { return };
        let (snapshot, standby) = (arrival.intake.snapshot.take().unwrap_or_default(), self.standby.take());
        let Some(mut slot) = standby.filter(|_| snapshot.instance == self.plan.incarnation) else {
            return arrival.enter(arrival::Stage::Refused("the snapshot is of another operator".to_owned()));
        };
        slot.store.lock().adopt(arrival.intake.take_store());
        slot.restore(&snapshot.state, now);
        if let Some((failure, _)) = slot.failure {
            return arrival.enter(arrival::Stage::Refused(failure));
        }
        let order_log = self.context.order_log.clone();
        self.running =
            Some(RunningOperator::new(&self.plan, slot, snapshot, order_log, arrival.intake.taken_at()));
        arrival.enter(arrival::Stage::Restored);
        // Its senders can send to it while it waits for the commit.
        self.presence = Some((now, PRESENCE.0));
    }

    /// Returns whether the operator is to run on this node, as far as moves go.
    pub(super) fn is_placed(&self) -> bool {
        self.running.is_some()
            && match &self.moving {
                Moving::No => self.plan.role == MoveRole::Run,
                Moving::Out(departure) => departure.runs(),
                // If the old owner took over again, it might not make the same output.
                Moving::In(arrival) => arrival.stage == arrival::Stage::Committed || !self.is_unrepeatable(),
            }
    }

    fn is_unrepeatable(&self) -> bool {
        self.plan.order.is_recorded || self.plan.order.timing_matters
    }

    /// Returns whether no other node can take over from an earlier state.
    pub(super) fn is_owner(&self) -> bool {
        self.is_placed()
            && !matches!(&self.moving, Moving::In(arrival) if arrival.stage != arrival::Stage::Committed)
    }

    pub(super) fn on_move_frame(&mut self, node: &str, body: &Body, sent_at: Nanos, now: Nanos) {
        match (self.plan.role.pending(), &mut self.moving) {
            (Some(pending), Moving::Out(departure)) if pending.to == node => {
                departure.on_frame(body, node, now)
            }
            (Some(pending), Moving::In(arrival)) if pending.from == node => {
                arrival.on_frame(body, sent_at, now)
            }
            _ => {}
        }
        self.settle_move(now);
    }

    /// Takes the move's next step, and returns when there is another.
    pub(super) fn step_move(&mut self, now: Nanos, out: &mut Sender) -> Option<Nanos> {
        let pending = self.plan.role.pending()?.clone();
        let mut deadline = None;
        if let (Moving::Out(departure), Some(running)) = (&mut self.moving, &mut self.running) {
            let was_running = departure.runs();
            let may_pause = self.disk_fails || self.checkpointing.written_generation >= departure.generation;
            departure.copy(running, &self.plan, may_pause, now);
            if was_running && !departure.runs() {
                running
                    .pause_inputs(|to, neighbour, body| out.send(self.plan.epoch, to, &neighbour.node, body));
            }
            deadline = departure.watch(&self.plan, &pending.to, now);
        }
        self.settle_move(now);
        let (name, epoch) = (&self.name, self.plan.epoch);
        let wake_at = match &mut self.moving {
            Moving::Out(departure) => {
                departure.flush(now, |body| out.send(epoch, name, &pending.to, body.into()))
            }
            Moving::In(arrival) => {
                arrival.flush(now, |body| out.send(epoch, name, &pending.from, body.into()))
            }
            Moving::No => None,
        };
        // A neighbour may be moving too, or may have restarted with an assignment that names the old owner.
        self.presence.take_if(|_| self.running.is_none());
        if let Some((_, interval)) = self.presence.filter(|(at, _)| *at <= now) {
            for (to, neighbour) in self.running.iter().flat_map(RunningOperator::neighbours) {
                neighbour
                    .speakers
                    .iter()
                    .for_each(|node| out.send(epoch, to, node, Body::Presence(pb::Presence {}).into()));
            }
            self.presence = Some((now + interval, PRESENCE.1.min(2 * interval)));
        }
        [deadline, wake_at, self.presence.map(|(at, _)| at)].into_iter().flatten().min()
    }

    /// Adds what it knows of its move.
    pub(super) fn report_move(&self, status: &mut pb::OperatorStatus) {
        let (outcome, error) = match &self.moving {
            Moving::Out(Departure { stage: departure::Stage::Committed, .. })
            | Moving::In(Arrival { stage: arrival::Stage::Committed, .. }) => (MoveOutcome::Committed, ""),
            Moving::Out(Departure { stage: departure::Stage::Undone(cause), .. }) => {
                (MoveOutcome::Undone, cause.as_str())
            }
            Moving::In(Arrival { stage: arrival::Stage::Refused(cause), .. }) => {
                (MoveOutcome::Undone, cause.as_str())
            }
            Moving::In(Arrival { stage: arrival::Stage::Undone, .. }) => (MoveOutcome::Undone, ""),
            _ => (MoveOutcome::Unspecified, ""),
        };
        (status.move_outcome, status.move_error) = (outcome.into(), error.to_owned());
        if let Moving::In(arrival) = &self.moving {
            (status.transferred_bytes, status.pause_seconds) =
                (arrival.intake.received_bytes(), arrival.pause.map(clock::seconds));
        }
    }
}
