//! Two neighbours that share a checkpoint are fused: events go from one's queue into the other's, with no
//! frames, credit or copies. The stream keeps its numbers, so frames can take over at any event.

use super::Task;
use crate::{
    operator::running::RunningOperator,
    plan::{MoveRole, Neighbour, Plan},
    stream::outbox::HandOver,
};

fn is_at_rest_beside(known: &Neighbour, plan: &Plan) -> bool {
    known.shares_fate
        && (known.epoch, known.incarnation) == (plan.epoch, plan.incarnation)
        && plan.role == MoveRole::Run
}

impl Task {
    /// Passes on the events that the receiver has room for, if the two can be fused. While the sender is
    /// `holding` for a checkpoint, it keeps copies.
    pub fn hand_over(&mut self, receiver: &mut Task, holding: bool) -> HandOver {
        let Some(outbox) = self.running.as_mut().and_then(|running| running.outbox(&receiver.name)) else {
            return HandOver::default();
        };
        let is_allowed =
            !self.fenced && !receiver.fenced && is_at_rest_beside(&outbox.receiver, &receiver.plan);
        // An input that gets no events is left alone, so that it costs its operator's next turn nothing.
        if is_allowed && outbox.is_fused_and_empty() {
            return HandOver::default();
        }
        let inbox = receiver.running.as_mut().and_then(|running| running.inbox(&self.name));
        outbox.hand_over(
            inbox.filter(|inbox| is_allowed && is_at_rest_beside(&inbox.sender, &self.plan)),
            holding,
        )
    }

    /// Returns whether events wait for a fused receiver.
    pub fn has_events_to_hand_over(&self) -> bool {
        self.running.as_ref().is_some_and(RunningOperator::has_events_to_hand_over)
    }
}
