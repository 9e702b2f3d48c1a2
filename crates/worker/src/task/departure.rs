//! The old owner's side of a move. It copies the state while the operator runs, stops it for the last changes, and
//! decides the outcome.
//!
//! It commits once the target has the operator in a checkpoint, and says so once that is in its own. If the target falls
//! silent before, or this worker restarts, it undoes the move and runs on under a higher epoch than the target's.

use std::sync::Arc;

use weir_operators::api::clock::{MILLISECOND, Nanos, SECOND};
use weir_proto::v1::{self as pb, HandoverStep, MovePhase, frame::Body};

use super::offering::Offering;
use crate::{operator::running::RunningOperator, plan::Plan, state::files::Files};

/// A round of this size is short on any link.
const SMALL_ROUND_BYTES: u64 = 48 << 10;
/// A round that takes this much longer than two round trips is worth shrinking further.
const SHORT_ROUND: Nanos = 40 * MILLISECOND;
const MOST_ROUNDS: u64 = 24;
/// This is how long the target may be silent while the operator runs, and while it is paused.
const COPY_PATIENCE: Nanos = 60 * SECOND;
const PAUSE_PATIENCE: Nanos = 5 * SECOND;
/// A program may take this long to restore its state, and a target to write its first checkpoint.
const LONGEST_START: Nanos = 60 * SECOND;
const REPEAT_UNDONE: Nanos = SECOND;

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Preparing,
    Copying,
    Paused,
    /// The commit is waiting for a checkpoint, and can no longer be undone.
    Committing,
    Committed,
    Undone(String),
}

pub struct Departure {
    pub id: u64,
    pub stage: Stage,
    offering: Offering,
    /// The copy began in this generation. A checkpoint with it must precede the pause, so that a restart knows of it.
    pub generation: u64,
    heard_at: Nanos,
    restored_at: Option<Nanos>,
    answer_at: Option<Nanos>,
    /// The operator had taken this many events at the start of the round.
    taken: u64,
    /// Changes have outrun the link, so it takes at most this many events a second.
    pace: Option<f64>,
}

impl Departure {
    pub fn new(id: u64, files: Arc<Files>, now: Nanos) -> Departure {
        Departure {
            id,
            stage: Stage::Preparing,
            offering: Offering::new(id, files),
            generation: u64::MAX,
            heard_at: now,
            restored_at: None,
            answer_at: None,
            taken: 0,
            pace: None,
        }
    }

    pub fn runs(&self) -> bool {
        matches!(self.stage, Stage::Preparing | Stage::Copying | Stage::Undone(_))
    }

    pub fn follow(&mut self, phase: MovePhase, generation: u64, now: Nanos) {
        match phase {
            MovePhase::Copy if self.stage == Stage::Preparing => {
                (self.stage, self.generation, self.heard_at) = (Stage::Copying, generation, now)
            }
            MovePhase::Undo => self.undo(String::new()),
            MovePhase::Committed => self.stage = Stage::Committed,
            _ => {}
        }
    }

    pub fn undo(&mut self, cause: String) {
        if matches!(self.stage, Stage::Preparing | Stage::Copying | Stage::Paused) {
            (self.stage, self.pace, self.answer_at) = (Stage::Undone(cause), None, Some(Nanos::MIN));
            self.offering.abandon();
        }
    }

    pub fn on_commit_written(&mut self) {
        if self.stage == Stage::Committing {
            (self.stage, self.answer_at) = (Stage::Committed, Some(Nanos::MIN));
        }
    }

    pub fn on_frame(&mut self, body: &Body, target: &str, now: Nanos) {
        self.heard_at = now;
        let Body::Handover(handover) = body else { return self.offering.on_frame(body, now) };
        match (handover.step(), &self.stage) {
            _ if handover.move_id != self.id => {}
            (_, Stage::Committed | Stage::Undone(_)) => self.answer_at = Some(Nanos::MIN),
            (HandoverStep::Refused, _) => self.undo(format!("on {target}, {}", handover.refusal)),
            (HandoverStep::Restored, Stage::Paused) => _ = self.restored_at.get_or_insert(now),
            (HandoverStep::Written, Stage::Paused) => self.stage = Stage::Committing,
            // It had handed over before a restart, and could not write that down.
            _ => self.undo("its worker restarted".to_owned()),
        }
    }

    /// Returns how many events the operator may take now.
    pub fn allowance(&self, taken: u64, now: Nanos) -> u64 {
        let seconds = (now - self.offering.began_at) as f64 / SECOND as f64;
        let pace = self.pace.filter(|_| self.stage == Stage::Copying && now - self.heard_at < PAUSE_PATIENCE);
        pace.map_or(u64::MAX, |pace| (self.taken + (pace * seconds) as u64).saturating_sub(taken))
    }

    /// Begins the next round if the last has arrived. It is the last if it would be short, and the operator `may_pause`.
    pub fn copy(&mut self, running: &mut RunningOperator, plan: &Plan, may_pause: bool, now: Nanos) {
        if self.stage != Stage::Copying || !self.offering.is_done() {
            return;
        }
        let Offering { bytes: bytes_before, began_at, round_trip, .. } = self.offering;
        let (rounds, took) = (self.offering.rounds(), now - began_at);
        if plan.is_moved_live {
            // What belongs to no key cannot be sent as changes, and goes only with the last round.
            let snapshot =
                pb::OperatorSnapshot { state: Default::default(), ..running.cut(plan, now).into_snapshot() };
            let draft = self.offering.draft(snapshot, now);
            let has_stalled = rounds > 0 && draft.bytes > bytes_before / 2;
            let is_short = took <= round_trip.saturating_mul(2).saturating_add(SHORT_ROUND)
                && draft.bytes <= 2 * bytes_before;
            if draft.bytes > SMALL_ROUND_BYTES && !(has_stalled && is_short) && rounds < MOST_ROUNDS {
                let rate = (running.ordering.taken - self.taken) as f64 * SECOND as f64 / took.max(1) as f64;
                self.pace = if has_stalled && rounds > 1 { Some((rate / 2.0).max(10.0)) } else { self.pace };
                self.taken = running.ordering.taken;
                running.slot.store.lock().hold_runs(true);
                return self.offering.send(draft, false, now);
            }
        }
        if may_pause {
            running.freeze(now);
            let draft = self.offering.draft(running.cut(plan, now).into_snapshot(), now);
            self.offering.send(draft, true, now);
            (self.stage, self.heard_at) = (Stage::Paused, now);
        }
    }

    /// Gives up on a target that has been silent for too long, and returns when it next might.
    pub fn watch(&mut self, plan: &Plan, target: &str, now: Nanos) -> Option<Nanos> {
        let patience = match self.stage {
            Stage::Copying => COPY_PATIENCE,
            Stage::Paused if plan.spec.config.is_program() => LONGEST_START,
            Stage::Paused => PAUSE_PATIENCE,
            _ => return None,
        };
        let deadline =
            self.restored_at.map_or(Nanos::MAX, |at| at + LONGEST_START).min(self.heard_at + patience);
        if deadline <= now {
            self.undo(format!("{target} did not answer in time"));
        }
        Some(deadline.max(now))
    }

    /// Sends what is due, and returns when there is more.
    pub fn flush(&mut self, now: Nanos, mut send: impl FnMut(Body)) -> Option<Nanos> {
        if self.answer_at.take_if(|at| *at <= now).is_some() {
            let is_undone = self.stage != Stage::Committed;
            let step = if is_undone { HandoverStep::Undone } else { HandoverStep::Committed };
            send(Body::Handover(pb::Handover {
                move_id: self.id,
                step: step.into(),
                refusal: String::new(),
            }));
            self.answer_at = is_undone.then_some(now + REPEAT_UNDONE);
        }
        match self.stage {
            Stage::Copying | Stage::Paused => self.offering.flush(now, send),
            _ => self.answer_at,
        }
    }
}
