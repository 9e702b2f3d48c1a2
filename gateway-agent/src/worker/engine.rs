//! An operator's logic, kept alive through failures: it holds on to its state and tries again.

use weir_model::catalog::Config;
use weir_proto::v1 as pb;

use crate::{
    clock::{Nanos, SECOND},
    operators::Logic,
    paths::PathPolicy,
};

const RETRY_DELAY: Nanos = SECOND;
/// A file of bad rows must not become a log of bad rows.
const REJECTIONS_LOGGED: u64 = 10;

pub struct Engine {
    config: Config,
    /// Or the state to build it from.
    logic: Result<Logic, Vec<u8>>,
    /// With the time of the next attempt.
    pub failure: Option<(String, Nanos)>,
}

impl Engine {
    pub fn new(config: Config, state: Vec<u8>, paths: &PathPolicy, now: Nanos) -> Engine {
        let mut engine = Engine { config, logic: Err(state), failure: None };
        engine.build(paths, now);
        engine
    }

    /// State carries over where it means the same.
    pub fn reconfigure(&mut self, config: &Config, paths: &PathPolicy, now: Nanos) {
        if *config != self.config {
            let state = if config.continues(&self.config) { self.state(now) } else { Vec::new() };
            *self = Engine::new(config.clone(), state, paths, now);
        }
    }

    fn build(&mut self, paths: &PathPolicy, now: Nanos) {
        let Err(state) = &self.logic else { return };
        match Logic::new(&self.config, state, paths, now) {
            Ok(logic) => (self.logic, self.failure) = (Ok(logic), None),
            Err(error) => self.failure = Some((format!("{error:#}"), now + RETRY_DELAY)),
        }
    }

    pub fn fail(&mut self, error: &anyhow::Error, now: Nanos) {
        self.logic = Err(self.state(now));
        self.failure = Some((format!("{error:#}"), now + RETRY_DELAY));
    }

    /// The logic, if it works or can be made to.
    pub fn ready(&mut self, paths: &PathPolicy, now: Nanos) -> Option<&mut Logic> {
        if self.failure.as_ref().is_some_and(|(_, retry_at)| *retry_at <= now) {
            self.build(paths, now);
            if let Ok(Logic::Operator(operator)) = &mut self.logic
                && let Err(error) = operator.flush()
            {
                self.fail(&error, now);
            }
        }
        self.logic.as_mut().ok()
    }

    pub fn logic(&self) -> Option<&Logic> {
        self.logic.as_ref().ok()
    }

    pub fn state(&self, now: Nanos) -> Vec<u8> {
        self.logic.as_ref().map_or_else(Vec::clone, |logic| logic.state(now))
    }
}

fn shortened(mut reason: String) -> String {
    reason.truncate(reason.floor_char_boundary(300));
    reason
}

pub fn count_unclassified(totals: &mut pb::OperatorTotals, reason: String) {
    (totals.unclassified, totals.last_unclassified) = (totals.unclassified + 1, shortened(reason));
}

pub fn count_rejection(totals: &mut pb::OperatorTotals, operator: &str, reason: String) {
    let reason = shortened(reason);
    totals.rejected += 1;
    if totals.rejected <= REJECTIONS_LOGGED || totals.rejected.is_power_of_two() {
        tracing::warn!(operator, rejected = totals.rejected, "rejected a record: {reason}");
    }
    totals.last_rejection = reason;
}
