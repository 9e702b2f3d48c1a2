//! An operator's logic, kept alive through failures: it holds on to its state and tries again.

use std::fs::File;

use bytes::Bytes;
use weir_operators::api::{
    BuiltOperator, Config, OperatorContext, OperatorSpec, Out,
    clock::{Nanos, SECOND},
};

use crate::plan::Plan;

const FIRST_RETRY: Nanos = SECOND;
const LONGEST_RETRY: Nanos = 8 * SECOND;

pub struct OperatorSlot {
    spec: OperatorSpec,
    pub context: OperatorContext,
    /// While the logic is not built, `Err` holds the state to build it from.
    logic: Result<BuiltOperator, Vec<u8>>,
    /// This is the last error and the time of the next attempt.
    pub failure: Option<(String, Nanos)>,
    retry_delay: Nanos,
    /// The state that a move brought is kept until it changes, since encoding it again for a checkpoint would
    /// lengthen the pause.
    pub as_arrived: Option<Bytes>,
    /// The old settings and state are kept here while an update that changed the state is on trial.
    pub before: Option<(Config, Vec<u8>)>,
}

fn is_permission_denied(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        let errno = cause.downcast_ref::<rustix::io::Errno>().map(|errno| errno.kind());
        errno.or(cause.downcast_ref().map(std::io::Error::kind)) == Some(std::io::ErrorKind::PermissionDenied)
    })
}

impl OperatorSlot {
    pub fn new(spec: OperatorSpec, state: Vec<u8>, context: OperatorContext, now: Nanos) -> OperatorSlot {
        let mut slot = OperatorSlot {
            spec,
            context,
            logic: Err(state),
            failure: None,
            retry_delay: FIRST_RETRY,
            as_arrived: None,
            before: None,
        };
        slot.build(now);
        slot
    }

    /// Loads the state into a slot that was built without any, ahead of a move.
    pub fn restore(&mut self, state: Bytes, now: Nanos) {
        match self.logic.as_mut().map(|logic| logic.restore(&state)) {
            Ok(Ok(())) => {
                self.as_arrived = Some(state);
                return;
            }
            Ok(Err(error)) => self.note_failure(&error, now),
            Err(_) => {}
        }
        self.logic = Err(state.to_vec());
    }

    /// Builds a slot from state that was made under the settings `old`. It carries over what it can, and
    /// keeps the original during a trial.
    pub fn carrying_over(
        plan: &Plan,
        (old, state): (Config, Vec<u8>),
        context: OperatorContext,
        now: Nanos,
    ) -> OperatorSlot {
        let new = |state| OperatorSlot::new(plan.spec.clone(), state, context, now);
        match plan.spec.config.carry_over(&old, &state) {
            Some(carried) => OperatorSlot { before: plan.is_held.then_some((old, state)), ..new(carried) },
            None => new(state),
        }
    }

    pub fn reconfigure(&mut self, plan: &Plan, now: Nanos) {
        if plan.spec != self.spec {
            // The old logic goes first: it may hold a port that the new one needs.
            self.close(now);
            let old = self.before.take().unwrap_or_else(|| (self.spec.config.clone(), self.state(now)));
            *self = OperatorSlot::carrying_over(plan, old, self.context.clone(), now);
        }
        self.before.take_if(|_| !plan.is_held);
        if plan.is_parked {
            self.close(now);
        } else if self.failure.is_none() {
            self.build(now);
        }
    }

    fn build(&mut self, now: Nanos) {
        let Err(state) = &self.logic else { return };
        match BuiltOperator::new(&self.spec, state, &self.context, now) {
            Ok(logic) => (self.logic, self.failure) = (Ok(logic), None),
            Err(error) => self.note_failure(&error, now),
        }
    }

    fn note_failure(&mut self, error: &anyhow::Error, now: Nanos) {
        let mut failure = format!("{error:#}");
        if is_permission_denied(error) {
            failure += &format!(
                "; workers run as the user {}, by the agent's --worker-user",
                rustix::process::geteuid().as_raw()
            );
        }
        self.failure = Some((failure, now + self.retry_delay));
        self.retry_delay = (self.retry_delay * 2).min(LONGEST_RETRY);
    }

    /// Drops the logic and keeps only its state.
    pub fn close(&mut self, now: Nanos) {
        let logic = std::mem::replace(&mut self.logic, Err(Vec::new()));
        self.logic = Err(logic.map_or_else(|state| state, |logic| logic.into_state(now)));
    }

    pub fn fail(&mut self, error: &anyhow::Error, now: Nanos) {
        self.close(now);
        self.note_failure(error, now);
    }

    /// Returns the logic if it works, after rebuilding it if a retry is due.
    pub fn ready(&mut self, now: Nanos, out: &mut Out) -> Option<&mut BuiltOperator> {
        if self.failure.as_ref().is_some_and(|(_, retry_at)| *retry_at <= now) {
            self.build(now);
            if let Ok(BuiltOperator::Operator(operator)) = &mut self.logic
                && let Err(error) = operator.flush(out)
            {
                self.fail(&error, now);
            }
        } else if self.failure.is_none() {
            self.retry_delay = FIRST_RETRY;
        }
        self.logic.as_mut().ok()
    }

    pub fn logic(&self) -> Option<&BuiltOperator> {
        self.logic.as_ref().ok()
    }

    /// Tells the logic that its state is going into a checkpoint. Returns a file to sync with the checkpoint.
    pub fn on_cut(&mut self) -> Option<File> {
        match self.logic.as_mut().ok()? {
            BuiltOperator::Source(source) => source.on_cut(),
            BuiltOperator::Operator(operator) => operator.written_file(),
        }
    }

    pub fn compact(&mut self) {
        if let Ok(BuiltOperator::Operator(operator)) = &mut self.logic {
            operator.compact();
        }
    }

    pub fn on_written(&mut self) {
        if let Ok(BuiltOperator::Source(source)) = &mut self.logic {
            source.on_written();
        }
    }

    pub fn awaits_checkpoint(&self) -> bool {
        matches!(&self.logic, Ok(BuiltOperator::Source(source)) if source.awaits_checkpoint())
    }

    pub fn state(&mut self, now: Nanos) -> Vec<u8> {
        self.logic.as_mut().map_or_else(|state| state.clone(), |logic| logic.state(now))
    }
}
