//! The target's side of a move.
//!
//! It starts as soon as it has the last round, so that the pause ends one trip over the link after it began. Until the old
//! owner commits it releases no input, and the old owner could take over again.

use weir_operators::api::clock::{MILLISECOND, Nanos};
use weir_proto::v1::{self as pb, HandoverStep, MovePhase, frame::Body};

use super::intake::Intake;

const REPEAT: Nanos = 250 * MILLISECOND;

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Receiving,
    Restored,
    Written,
    Committed,
    /// It cannot take the operator, for this reason.
    Refused(String),
    Undone,
}

pub struct Arrival {
    pub id: u64,
    pub stage: Stage,
    pub intake: Intake,
    tell_at: Nanos,
    /// This is the time from the old owner's stop to this one's start.
    pub pause: Option<Nanos>,
}

impl Arrival {
    pub fn new(id: u64, intake: Intake) -> Arrival {
        Arrival { id, stage: Stage::Receiving, intake, tell_at: Nanos::MIN, pause: None }
    }

    pub fn enter(&mut self, stage: Stage) {
        (self.stage, self.tell_at) = (stage, Nanos::MIN);
    }

    pub fn has_operator(&self) -> bool {
        matches!(self.stage, Stage::Restored | Stage::Written | Stage::Committed)
    }

    pub fn follow(&mut self, phase: MovePhase) {
        match phase {
            MovePhase::Committed if self.has_operator() => self.stage = Stage::Committed,
            MovePhase::Undo if self.stage != Stage::Committed => self.stage = Stage::Undone,
            _ => {}
        }
    }

    pub fn on_frame(&mut self, body: &Body, sent_at: Nanos, now: Nanos) {
        match body {
            Body::Handover(handover) => match handover.step() {
                _ if handover.move_id != self.id || self.stage == Stage::Committed => {}
                HandoverStep::Committed if self.has_operator() => self.stage = Stage::Committed,
                HandoverStep::Undone => self.stage = Stage::Undone,
                _ => {}
            },
            _ if self.stage == Stage::Receiving => self
                .intake
                .on_frame(body, sent_at, now)
                .unwrap_or_else(|cause| self.enter(Stage::Refused(cause))),
            _ => {}
        }
    }

    /// Sends what is due, and returns when there is more.
    pub fn flush(&mut self, now: Nanos, mut send: impl FnMut(Body)) -> Option<Nanos> {
        let (step, refusal) = match &self.stage {
            Stage::Receiving => return self.intake.flush(now, send),
            Stage::Restored => (HandoverStep::Restored, String::new()),
            Stage::Written => (HandoverStep::Written, String::new()),
            Stage::Refused(cause) => (HandoverStep::Refused, cause.clone()),
            Stage::Committed | Stage::Undone => return None,
        };
        if self.tell_at <= now {
            self.intake.flush(now, &mut send);
            send(Body::Handover(pb::Handover { move_id: self.id, step: step.into(), refusal }));
            self.tell_at = now + REPEAT;
        }
        Some(self.tell_at)
    }
}
