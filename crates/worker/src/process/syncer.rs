//! The thread that syncs the order log. It is not the checkpoints' own, since held events would wait for a whole round.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::pool::OperatorHandle;
use crate::operator::order_log::OrderLog;

#[derive(Default)]
pub struct Syncer {
    /// These operators wait for the next sync. `None` means that the thread has not been needed yet.
    waiting: Mutex<Option<Vec<OperatorHandle>>>,
    asked: Condvar,
}

impl Syncer {
    /// Gives the operator a turn once all that is in the log now has been synced.
    pub fn ask(self: &Arc<Syncer>, log: &Arc<OrderLog>, operator: OperatorHandle) {
        let mut waiting = self.waiting.lock();
        if waiting.is_none() {
            let (syncer, log) = (self.clone(), log.clone());
            if let Err(error) =
                std::thread::Builder::new().name("order".to_owned()).spawn(move || syncer.serve(&log))
            {
                super::fail(&format_args!("cannot start a thread: {error}"));
            }
        }
        waiting.get_or_insert_default().push(operator);
        self.asked.notify_one();
    }

    fn serve(&self, log: &OrderLog) {
        loop {
            let mut waiting = self.waiting.lock();
            self.asked.wait_while(&mut waiting, |waiting| waiting.as_ref().is_none_or(Vec::is_empty));
            let operators = waiting.replace(Vec::new());
            drop(waiting);
            log.sync();
            operators.into_iter().flatten().for_each(|operator| operator.order(|_| {}));
        }
    }
}
