//! The threads that give a worker's operators their turns.
//!
//! One thread usually does it all. It takes the operators in the order in which events flow, so an event
//! passes through the whole pipeline on one wake-up. Another thread joins in when a turn waits for something,
//! or when the pipeline stays busy and its limit allows another core.

use std::{sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex, MutexGuard};
use weir_operators::api::clock::{self, Nanos};

use super::{
    run_queue::{RunQueue, RunnerId, stuck_by},
    runner::{Commands, Runner},
    turn_timer::TurnTimer,
};
use crate::task::Envelope;

/// A thread that has not been needed for this long ends.
const SPARE_LIFE: Duration = Duration::from_secs(5);

/// Nothing may call an operator's logic under this lock, since connectors wake it while they hold their own.
#[derive(Default)]
pub struct Pool {
    state: Mutex<State>,
    leader_called: Condvar,
    spare_called: Condvar,
    runner_ended: Condvar,
}

#[derive(Default)]
struct State {
    queue: RunQueue<Runner>,
    /// The leader is the thread that sleeps until the next turn is due, which is at this time.
    leader_until: Option<Nanos>,
    /// The watchdog is a spare thread that looks, at this time, whether a turn is stuck.
    watchdog_until: Option<Nanos>,
    /// A spare thread has been called, and has yet to look for work.
    is_spare_called: bool,
    threads: usize,
}

/// Other threads reach an operator through this.
#[derive(Clone)]
pub struct OperatorHandle {
    pool: Arc<Pool>,
    id: RunnerId,
}

impl PartialEq for OperatorHandle {
    fn eq(&self, other: &OperatorHandle) -> bool {
        self.id == other.id
    }
}

impl OperatorHandle {
    /// Changes the operator's commands and gives it a turn. Commands are never dropped and never wait.
    pub fn order(&self, change: impl FnOnce(&mut Commands)) {
        self.pool.change(|queue| queue.order(self.id, change));
    }

    pub fn wait_until_ended(&self) {
        self.pool.runner_ended.wait_while(&mut self.pool.state.lock(), |state| state.queue.has(self.id));
    }

    pub fn has_ended(&self) -> bool {
        !self.pool.state.lock().queue.has(self.id)
    }
}

fn time_until(moment: Nanos) -> Duration {
    Duration::from_nanos(clock::age(clock::now(), moment))
}

impl Pool {
    /// Adds an operator. It gets no frames until [`Pool::arrange`] has named it.
    pub fn add(self: &Arc<Pool>, runner: impl FnOnce(OperatorHandle) -> Runner) -> OperatorHandle {
        let handle = OperatorHandle { pool: self.clone(), id: self.state.lock().queue.new_id() };
        let runner = Box::new(runner(handle.clone()));
        self.state.lock().queue.add(handle.id, runner);
        handle
    }

    /// Names the worker's operators, each before those that feed it.
    pub fn arrange(self: &Arc<Pool>, members: &[(String, OperatorHandle)]) {
        self.change(|queue| queue.arrange(members.iter().rev().map(|(name, own)| (name.clone(), own.id))));
    }

    pub fn deliver(self: &Arc<Pool>, envelope: Envelope) {
        self.change(|queue| queue.deliver(envelope));
    }

    /// Says how many cores the operators may keep busy.
    pub fn set_cores(self: &Arc<Pool>, cores: usize) {
        self.change(|queue| queue.cores = cores);
    }

    fn change(self: &Arc<Pool>, change: impl FnOnce(&mut RunQueue<Runner>)) {
        let mut state = self.state.lock();
        change(&mut state.queue);
        self.call_help(&mut state, clock::now());
    }

    /// Makes sure that some thread attends to the next turn, since the caller will not.
    fn call_help(self: &Arc<Pool>, state: &mut State, now: Nanos) {
        let Some(due) = state.queue.next_due() else { return };
        let needs_spare = match (state.queue.may_start(now), &mut state.leader_until) {
            (true, Some(until)) => {
                self.call_leader_if_late(until, due);
                false
            }
            (true, None) => true,
            (false, _) => state.watchdog_until.is_none_or(|until| until > stuck_by(due, now)),
        };
        if needs_spare
            && !std::mem::replace(&mut state.is_spare_called, true)
            && !self.spare_called.notify_one()
        {
            let pool = self.clone();
            match std::thread::Builder::new().name("operators".into()).spawn(|| pool.serve()) {
                Ok(_) => state.threads += 1,
                // The pipeline would stall unseen, where a worker that ends is reported and restarted.
                Err(error) if state.threads == 0 => {
                    super::fail(&format_args!("cannot start a thread: {error}"))
                }
                Err(error) => {
                    tracing::warn!("cannot start another thread: {error}");
                    state.is_spare_called = false;
                }
            }
        }
    }

    /// Wakes the leader if it would sleep past `due`. One call is enough, so it then counts as awake.
    fn call_leader_if_late(&self, until: &mut Nanos, due: Nanos) {
        if due < *until {
            *until = Nanos::MIN;
            self.leader_called.notify_one();
        }
    }

    fn serve(self: Arc<Pool>) {
        let (mut state, mut now, mut cursor) = (self.state.lock(), clock::now(), 0);
        let mut timer = TurnTimer::new(clock::thread_cpu(), now);
        state.is_spare_called = false;
        loop {
            if let Some(mut turn) = state.queue.start(&mut cursor, now) {
                self.call_help(&mut state, now);
                let id = turn.id;
                let runner = MutexGuard::unlocked(&mut state, || {
                    // An operator that has ended is dropped here, since that may wait for its program.
                    turn.runner.turn(turn.mail, turn.commands, now, &mut timer).then_some(turn.runner)
                });
                if runner.is_none() {
                    self.runner_ended.notify_all();
                }
                now = clock::now();
                state.queue.finish(id, runner, now);
            } else if !state.queue.is_empty() && self.wait(&mut state, now) {
                now = clock::now();
            } else {
                return state.threads -= 1;
            }
        }
    }

    /// Sleeps as the leader, as the watchdog or as a spare. Returns false if the thread is no longer needed.
    fn wait(&self, state: &mut MutexGuard<State>, now: Nanos) -> bool {
        let due = state.queue.next_due();
        if state.queue.may_start(now) {
            match &mut state.leader_until {
                None => {
                    let until = *state.leader_until.insert(due.unwrap_or(Nanos::MAX));
                    let wait = due.map_or(SPARE_LIFE, |_| time_until(until));
                    self.leader_called.wait_for(state, wait);
                    // An idle worker keeps no thread for its operators. A call changes `leader_until`.
                    return state.leader_until.take() != Some(Nanos::MAX);
                }
                Some(until) => self.call_leader_if_late(until, due.unwrap_or(Nanos::MAX)),
            }
        }
        let look_at = due.map(|due| stuck_by(due, now));
        let watch = look_at.filter(|at| state.watchdog_until.is_none_or(|until| until > *at));
        state.watchdog_until = watch.or(state.watchdog_until);
        let is_unneeded = self.spare_called.wait_for(state, watch.map_or(SPARE_LIFE, time_until)).timed_out();
        state.watchdog_until.take_if(|until| Some(*until) == watch);
        std::mem::take(&mut state.is_spare_called) || watch.is_some() || !is_unneeded
    }
}
