//! The parts of a running analyzer. Each owns its state, and none knows how a change is carried out.

pub mod agents;
pub mod clock;
pub mod counters;
pub mod database;
pub mod desired;
pub mod files;
pub mod history;
pub mod journal;
pub mod ledger;
pub mod locks;
pub mod observations;
mod retries;
pub mod revocations;
pub mod rollout_reports;
pub mod services;
mod topics;
pub mod traces;
pub mod tuners;

use std::time::Duration;

use agents::{Agents, Statuses};
use desired::DesiredState;
use weir_control::state::State;
use weir_mesh::Shutdown;
use weir_model::{ids::PipelineName, pipeline::template::site_of};

/// A waiter also looks again unprompted, at first soon and then seldom, for what it cannot subscribe to.
const LOOK_GAPS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));

/// A step that stores what should be, and waits for agents to report that it is, needs no more than this.
#[derive(Clone, Copy)]
pub struct Cluster<'a> {
    pub desired: &'a DesiredState,
    pub agents: &'a Agents,
    pub shutdown: &'a Shutdown,
}

impl Cluster<'_> {
    /// Returns the first answer that `look` gives within `wait`. It looks again at every change of the
    /// deployment that it is `about`, or of the nodes that have to do with that.
    pub async fn until<T>(
        self,
        about: &PipelineName,
        wait: Duration,
        mut look: impl FnMut(&State, &Statuses) -> Option<T>,
    ) -> Option<T> {
        let watch = async {
            let mut gap = LOOK_GAPS.0;
            loop {
                let mut topics = vec![self.desired.watch_deployment(about)];
                let state = self.desired.state();
                if let Some(own) = state.deployments.get(about) {
                    let partners = site_of(&own.pipeline).into_iter().flat_map(|_| own.partners.values());
                    let receivers =
                        partners.flat_map(|partner| partner.operators.values()).map(|owner| &owner.node);
                    let nodes = own.agents().into_iter().chain(own.copy_holders.values()).chain(receivers);
                    topics.extend(nodes.map(|node| self.agents.watch_node(node)));
                }
                if let Some(answer) = look(&self.desired.state(), &self.agents.statuses()) {
                    return answer;
                }
                drop(state);
                let changes = topics.iter_mut().map(|topic| Box::pin(topic.changed())).collect::<Vec<_>>();
                if tokio::time::timeout(gap, futures_util::future::select_all(changes)).await.is_err() {
                    gap = (gap * 2).min(LOOK_GAPS.1);
                }
            }
        };
        tokio::time::timeout(wait, watch).await.ok()
    }
}
