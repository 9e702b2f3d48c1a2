//! An operator's logic, kept alive through failures: it holds on to its state and tries again.

use std::{fs::File, sync::Arc};

use parking_lot::Mutex;
use weir_operators::api::{
    BuiltOperator, Config, Operator, OperatorContext, OperatorSpec, Out,
    clock::{Nanos, SECOND},
    state::State,
};
use weir_proto::v1 as pb;

use crate::{plan::Plan, state::Store};

const FIRST_RETRY: Nanos = SECOND;
const LONGEST_RETRY: Nanos = 8 * SECOND;

/// This is an operator's state, with the settings that it was built under.
#[derive(Clone)]
pub struct Kept {
    pub written: Arc<pb::Operator>,
    pub config: Config,
    pub state: Vec<u8>,
    pub store: Arc<Mutex<Store>>,
}

/// This is what a snapshot has of an operator's logic.
pub struct Saved {
    pub written: Arc<pb::Operator>,
    pub state: Vec<u8>,
    pub keyed: Option<pb::KeyedState>,
}

pub struct OperatorSlot {
    spec: OperatorSpec,
    written: Arc<pb::Operator>,
    pub context: OperatorContext,
    pub store: Arc<Mutex<Store>>,
    /// While the logic is not built, `Err` holds the state to build it from.
    logic: Result<BuiltOperator, Vec<u8>>,
    /// This is the last error and the time of the next attempt.
    pub failure: Option<(String, Nanos)>,
    retry_delay: Nanos,
    /// The old state is kept here until it has been carried over, and then while the update is on trial. Checkpoints
    /// save it meanwhile, so that the update can still go either way after a crash.
    before: Option<Kept>,
    is_carried_over: bool,
    is_on_trial: bool,
}

fn is_permission_denied(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        let errno = cause.downcast_ref::<rustix::io::Errno>().map(|errno| errno.kind());
        errno.or(cause.downcast_ref().map(std::io::Error::kind)) == Some(std::io::ErrorKind::PermissionDenied)
    })
}

impl OperatorSlot {
    /// Builds the logic of `plan` from `kept`, as far as that can be carried over.
    pub fn new(plan: &Plan, kept: Kept, context: OperatorContext, now: Nanos) -> OperatorSlot {
        let mut slot = OperatorSlot {
            spec: plan.spec.clone(),
            written: plan.written.clone(),
            context,
            store: kept.store.clone(),
            logic: Err(Vec::new()),
            failure: None,
            retry_delay: FIRST_RETRY,
            before: Some(kept),
            is_carried_over: false,
            is_on_trial: plan.is_held,
        };
        slot.build(now);
        slot
    }

    /// Gives a slot that has had no input `state`, and what has been put into its store.
    pub fn restore(&mut self, state: &[u8], now: Nanos) {
        if self.spec.config.role() != weir_model::catalog::Role::Transform {
            self.logic = Err(state.to_vec());
            return self.build(now);
        }
        match self.logic.as_mut().map(|logic| logic.restore(state)) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => self.note_failure(&error, now),
            Err(_) => {}
        }
        self.logic = Err(state.to_vec());
    }

    pub fn reconfigure(&mut self, plan: &Plan, now: Nanos) {
        if plan.spec != self.spec {
            // The old logic goes first: it may hold a port that the new one needs.
            self.close(now);
            let kept = self.before.take().unwrap_or_else(|| Kept {
                written: self.written.clone(),
                config: self.spec.config.clone(),
                state: self.state(now),
                store: self.store.clone(),
            });
            *self = OperatorSlot::new(plan, kept, self.context.clone(), now);
        }
        (self.written, self.is_on_trial) = (plan.written.clone(), plan.is_held);
        self.before.take_if(|_| self.is_carried_over && !plan.is_held);
        if plan.is_parked {
            self.close(now);
        } else if self.failure.is_none() {
            self.build(now);
        }
    }

    fn carry_over(&mut self) -> anyhow::Result<()> {
        let Some(Kept { config: old, state, store, .. }) =
            self.before.as_mut().filter(|_| !self.is_carried_over)
        else {
            return Ok(());
        };
        let fresh = Arc::new(Mutex::new(store.lock().sibling()));
        let stores: [State; 2] = [store.clone(), fresh.clone()];
        let (state, store) = match self.spec.config.continues(&**old) {
            false => (Vec::new(), fresh),
            true => match self.spec.config.carry_over(&**old, stores.each_ref()).transpose()? {
                Some(()) => (state.clone(), fresh),
                None => (std::mem::take(state), store.clone()),
            },
        };
        self.before.take_if(|before| !self.is_on_trial || Arc::ptr_eq(&before.store, &store));
        (self.logic, self.store, self.is_carried_over) = (Err(state), store, true);
        Ok(())
    }

    fn build(&mut self, now: Nanos) {
        if let Err(error) = self.carry_over() {
            return self.note_failure(&error.context("its state cannot be carried over"), now);
        }
        let Err(state) = &self.logic else { return };
        self.context.store = self.store.clone();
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

    /// Rebuilds the logic if a retry is due.
    pub fn retry(&mut self, now: Nanos, out: &mut Out) {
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
    }

    pub fn logic_mut(&mut self) -> Option<&mut BuiltOperator> {
        self.logic.as_mut().ok()
    }

    pub fn logic(&self) -> Option<&BuiltOperator> {
        self.logic.as_ref().ok()
    }

    pub fn operator(&mut self) -> Option<&mut dyn Operator> {
        if let Ok(BuiltOperator::Operator(operator)) = &mut self.logic {
            Some(operator.as_mut())
        } else {
            None
        }
    }

    /// Tells the logic that its state is going into a checkpoint. Returns a file to sync with the checkpoint.
    pub fn on_cut(&mut self) -> Option<File> {
        match self.logic.as_mut().ok()? {
            BuiltOperator::Source(source) => source.on_cut(),
            BuiltOperator::Operator(operator) => operator.transactional()?.on_cut(),
        }
    }

    pub fn on_written(&mut self) {
        match &mut self.logic {
            Ok(BuiltOperator::Source(source)) => source.on_written(),
            Ok(BuiltOperator::Operator(operator)) => {
                operator.transactional().into_iter().for_each(|sink| sink.on_written())
            }
            Err(_) => {}
        }
    }

    pub fn awaits_checkpoint(&self) -> bool {
        matches!(&self.logic, Ok(BuiltOperator::Source(source)) if source.awaits_checkpoint())
    }

    fn state(&mut self, now: Nanos) -> Vec<u8> {
        self.logic.as_mut().map_or_else(|state| state.clone(), |logic| logic.state(now))
    }

    pub fn save(&mut self, now: Nanos) -> Saved {
        let (written, state, store) = match &self.before {
            Some(Kept { written, state, store, .. }) => (written.clone(), state.clone(), store.clone()),
            None => (self.written.clone(), self.state(now), self.store.clone()),
        };
        Saved { written, state, keyed: store.lock().save() }
    }
}
