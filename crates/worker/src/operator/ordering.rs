//! One operator's part in making output that a crash cannot change: it records its order, replays it, and holds back
//! the events that depend on what is not yet safe.

use std::{collections::VecDeque, sync::Arc};

use weir_model::pipeline::priority::Rank;
use weir_operators::api::clock::{Nanos, SECOND};
use weir_proto::v1 as pb;

use super::{order_log::OrderLog, outputs::Outputs};
use crate::{
    plan::{Plan, order::Hold},
    stream::event::{derive_origin, origin_of},
};

/// A replay waits this long for an input, which may be cut off. The other inputs wait meanwhile.
const LONGEST_REPLAY_WAIT: Nanos = 30 * SECOND;

#[derive(Clone, Copy, PartialEq)]
enum Remedy {
    Sync,
    Checkpoint,
}

pub struct Ordering {
    log: Arc<OrderLog>,
    id: u64,
    /// It has taken this many events in its life.
    pub taken: u64,
    /// It takes its next events in this order. It has waited for the first of them since `waiting_since`.
    pub replay: VecDeque<pb::Take>,
    waiting_since: Option<Nanos>,
    /// This turn's takes gather here, if they are recorded.
    pub takes: Option<Vec<pb::Take>>,
    /// A clock has had a part in this turn.
    pub is_timed: bool,
    /// This is what it has asked for to let held events go, and when.
    asked: Option<(Remedy, Nanos)>,
    /// The last such wait ended at this time, and took this long.
    last_wait: (Nanos, Nanos),
    ask_at: Option<Nanos>,
    pub wants_sync: bool,
    pub wants_checkpoint: bool,
}

impl Ordering {
    pub fn new(plan: &Plan, log: Arc<OrderLog>, taken: u64, replay: Vec<pb::Take>) -> Ordering {
        let id = derive_origin(origin_of(&plan.spec.name), plan.incarnation);
        Ordering {
            replay: log.replay(id, taken, replay),
            log,
            id,
            taken,
            waiting_since: None,
            takes: None,
            is_timed: false,
            asked: None,
            last_wait: (Nanos::MIN / 2, 0),
            ask_at: None,
            wants_sync: false,
            wants_checkpoint: false,
        }
    }

    pub fn begin_turn(&mut self, plan: &Plan, is_stopped: bool, now: Nanos) {
        // An operator that can fail over would not find this node's log, so all its output waits for its copy.
        self.takes = (plan.order.is_recorded && !plan.guarded).then(Vec::new);
        if self.replay.is_empty() || is_stopped {
            return self.waiting_since = None;
        }
        let has_waited = now - *self.waiting_since.get_or_insert(now) >= LONGEST_REPLAY_WAIT;
        // Events that are shed do not come again as they did.
        if has_waited || plan.service.staleness.iter().any(Option::is_some) {
            tracing::warn!(
                operator = plan.spec.name,
                "it no longer waits for its input to come again in the same order"
            );
            self.give_up();
        }
    }

    pub fn give_up(&mut self) {
        (self.replay, self.waiting_since, self.is_timed) = (VecDeque::new(), None, true);
    }

    #[inline(always)]
    pub fn on_taken(&mut self, sender: u64, lane: Rank) {
        self.taken += 1;
        if let Some(next) = self.replay.front_mut() {
            (next.events, self.waiting_since) = (next.events.saturating_sub(1), None);
            self.replay.pop_front_if(|next| next.events == 0);
        }
        if let Some(takes) = &mut self.takes {
            match takes.last_mut().filter(|last| (last.sender, last.lane) == (sender, lane as u32)) {
                Some(last) => last.events += 1,
                None => takes.push(pb::Take { sender, lane: lane as u32, events: 1 }),
            }
        }
    }

    /// Records the turn. Its timing comes first, since the order that follows may depend on it.
    pub fn end_turn(&mut self, plan: &Plan, now: Nanos) {
        let order = plan.order;
        self.waiting_since = self.replay.front().map(|_| self.waiting_since.unwrap_or(now));
        if std::mem::take(&mut self.is_timed) && (order.timing_matters || order.is_recorded) && !plan.guarded
        {
            self.log.bar();
        }
        if let Some(takes) = self.takes.take().filter(|takes| !takes.is_empty()) {
            self.log.record(self.id, self.taken - takes.iter().map(|take| take.events).sum::<u64>(), takes);
        }
    }

    /// Notes that held events have been let go, or that there is nothing to wait for.
    pub fn on_cleared(&mut self, now: Nanos) {
        self.asked.take().inspect(|(_, since)| self.last_wait = (now, now - since));
    }

    /// Lets go what the log allows, and asks for what the rest needs when that is due.
    pub fn release(&mut self, plan: &Plan, outputs: &mut Outputs, now: Nanos) {
        let held = |outputs: &Outputs| outputs.outboxes().filter_map(|own| own.held_back()).min();
        self.ask_at = None;
        if !plan.order.is_uncertain || held(outputs).is_none() {
            return self.on_cleared(now);
        }
        let mut remedy = Remedy::Checkpoint;
        if !plan.guarded {
            let standing = self.log.standing(outputs.outboxes().any(|own| own.hold == Some(Hold::Written)));
            for outbox in outputs.outboxes_mut() {
                if outbox.hold.is_some_and(|hold| outbox.clear_by_log(standing.last, standing.safe(hold)))
                    && (outbox.hold == Some(Hold::Synced)
                        || self.asked.is_some_and(|(own, _)| own == Remedy::Checkpoint))
                {
                    self.on_cleared(now);
                }
            }
            remedy = if standing.is_barred { Remedy::Checkpoint } else { Remedy::Sync };
        }
        let Some(lane) = held(outputs).filter(|_| self.asked.is_none_or(|(asked, _)| asked != remedy)) else {
            return;
        };
        // The disk rests for as long as it has worked, however tight the objective is.
        let (ended_at, took) = self.last_wait;
        let due = ended_at
            + (plan.service.hold_interval[lane] - took).max(took.min(plan.service.hold_interval[lane]));
        if due > now {
            return self.ask_at = Some(due);
        }
        self.asked = Some((remedy, now));
        *if remedy == Remedy::Sync { &mut self.wants_sync } else { &mut self.wants_checkpoint } = true;
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        let give_up_at = self.waiting_since.map(|since| since + LONGEST_REPLAY_WAIT);
        self.ask_at.into_iter().chain(give_up_at).min()
    }
}
