//! The parts of a running analyzer. Each owns its state, and none knows how a change is carried out.

pub mod agents;
pub mod clock;
pub mod counters;
pub mod database;
pub mod desired;
pub mod journal;
pub mod locks;
pub mod observations;
mod retries;
pub mod revocations;
pub mod rollout_reports;
pub mod services;
pub mod traces;

use std::time::Duration;

use agents::{Agents, Statuses};
use desired::DesiredState;
use weir_control::state::State;
use weir_mesh::Shutdown;

/// A step that stores what should be, and waits for agents to report that it is, needs no more than this.
#[derive(Clone, Copy)]
pub struct Cluster<'a> {
    pub desired: &'a DesiredState,
    pub agents: &'a Agents,
    pub shutdown: &'a Shutdown,
}

impl Cluster<'_> {
    /// Returns the first answer that `look` gives within `wait`. It looks again at every change.
    pub async fn until<T>(
        self,
        wait: Duration,
        mut look: impl FnMut(&State, &Statuses) -> Option<T>,
    ) -> Option<T> {
        let (mut state, mut statuses) = (self.desired.watch_state(), self.agents.watch_statuses());
        let watch = async {
            loop {
                let current = state.borrow_and_update().clone();
                if let Some(answer) = look(&current, &statuses.borrow_and_update()) {
                    return answer;
                }
                tokio::select! {
                    _ = state.changed() => {}
                    _ = statuses.changed() => {}
                }
            }
        };
        tokio::time::timeout(wait, watch).await.ok()
    }
}
