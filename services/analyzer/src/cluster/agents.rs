//! Holds what agents report, and puts questions to them over the calls that they keep open.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};
use tonic::Status;
pub use weir_control::rollout::trial::Statuses;
use weir_mesh::Shutdown;
use weir_model::{
    ids::{NodeName, OperatorName},
    refusal,
};
use weir_proto::v1::{self as pb, attach_response};

use weir_control::{placement::changes_server, state::State};

use super::topics::Topics;

pub const ANSWER_WAIT: Duration = Duration::from_secs(10);

/// This wait is long because an engine may have to load a job's code.
const ENGINE_WAIT: Duration = Duration::from_secs(120);

pub type Outgoing = mpsc::Sender<Result<pb::AttachResponse, Status>>;

#[derive(Default)]
pub struct Agents {
    statuses: watch::Sender<Statuses>,
    /// Each node maps to its open call, and the token that ends the call.
    open: Mutex<HashMap<NodeName, (Outgoing, Shutdown)>>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<pb::CheckResult>>>,
    nodes: Topics<NodeName>,
}

impl Agents {
    /// Cancelling `end` ends the agent's call.
    pub fn attach(&self, node: &NodeName, call: Outgoing, end: Shutdown) {
        self.open.lock().insert(node.to_owned(), (call, end));
    }

    /// Lets go of a node's call, and keeps its status.
    pub fn hang_up(&self, node: &NodeName) {
        self.open.lock().remove(node);
    }

    pub fn detach(&self, node: &NodeName) {
        self.hang_up(node);
        self.statuses.send_modify(|statuses| drop(statuses.remove(node)));
    }

    pub fn report(&self, node: &NodeName, status: pb::AgentStatus) {
        self.statuses.send_modify(|statuses| drop(statuses.insert(node.clone(), status)));
        self.announce(node);
    }

    /// Wakes those who wait for news of a node.
    pub fn announce(&self, node: &NodeName) {
        self.nodes.notify(node);
    }

    pub fn watch_node(&self, node: &NodeName) -> watch::Receiver<()> {
        self.nodes.subscribe(node)
    }

    /// Ends a node's call unless its agent still answers on it, and returns whether it does.
    pub async fn verify(&self, node: &NodeName) -> bool {
        let end = self.open.lock().get(node).map(|(_, end)| end.clone());
        let answers = self.ask(node, pb::Check::default(), weir_mesh::KEEPALIVE).await.is_ok();
        end.iter().filter(|_| !answers).for_each(Shutdown::cancel);
        answers
    }

    /// No agent can report while the result is held.
    pub fn statuses(&self) -> watch::Ref<'_, Statuses> {
        self.statuses.borrow()
    }

    pub fn watch_statuses(&self) -> watch::Receiver<Statuses> {
        self.statuses.subscribe()
    }

    /// Passes an agent's answer to whoever has asked.
    pub fn answer(&self, result: pb::CheckResult) {
        if let Some(asker) = self.waiting.lock().remove(&result.id) {
            let _ = asker.send(result);
        }
    }

    /// Sends a message to a node's agent. Returns `None` if the agent is not connected.
    pub async fn send(&self, node: &NodeName, message: attach_response::Message) -> Option<()> {
        let (call, _) = self.open.lock().get(node).cloned()?;
        call.send(Ok(pb::AttachResponse { message: Some(message) })).await.ok()
    }

    /// Sends a message that may be lost, without waiting for an agent that is slow to read.
    pub fn try_send(&self, node: &NodeName, message: attach_response::Message) {
        if let Some((call, _)) = self.open.lock().get(node) {
            let _ = call.try_send(Ok(pb::AttachResponse { message: Some(message) }));
        }
    }

    /// Tells a node's agent that the node is removed, and ends its call.
    pub fn dismiss(&self, node: &NodeName) {
        if let Some((call, end)) = self.open.lock().get(node) {
            let _ = call.try_send(Err(refusal::removed("its node was removed")));
            end.cancel();
        }
    }

    /// Asks a node's agent whether these operators of a team could run there.
    pub async fn check(
        &self,
        node: &NodeName,
        team: &str,
        operators: Vec<pb::Operator>,
    ) -> Result<pb::CheckResult, Status> {
        self.ask(node, pb::Check { operators, team: team.to_owned(), ..Default::default() }, ANSWER_WAIT)
            .await
    }

    /// Returns why an operator that runs on `from` could not go on on `to`, if its agent or its server says so.
    pub async fn refusal(
        &self,
        state: &State,
        team: &str,
        operator: &pb::Operator,
        [from, to]: [&NodeName; 2],
    ) -> Option<String> {
        if changes_server(state, operator, from, to) {
            return Some(format!("its server has a loopback address, which means another server on {to}"));
        }
        let (operators, team) = (vec![operator.clone()], team.to_owned());
        let check = pb::Check { operators, team, is_for_move: true, ..Default::default() };
        match self.ask(to, check, ANSWER_WAIT).await {
            Ok(found) => found.problems.get(&operator.name).map(|problem| format!("on {to}, {problem}")),
            Err(status) => Some(status.message().to_owned()),
        }
    }

    /// Asks a node's agent what the pipeline's engine says of its job.
    pub async fn describe(
        &self,
        node: &NodeName,
        pipeline: &pb::Pipeline,
    ) -> Result<pb::CheckResult, Status> {
        self.ask(node, pb::Check { pipeline: Some(pipeline.clone()), ..Default::default() }, ENGINE_WAIT)
            .await
    }

    async fn ask(
        &self,
        node: &NodeName,
        check: pb::Check,
        wait: Duration,
    ) -> Result<pb::CheckResult, Status> {
        let (id, (answer, answered)) = (rand::random(), oneshot::channel());
        self.waiting.lock().insert(id, answer);
        let exchange = async {
            self.send(node, attach_response::Message::Check(pb::Check { id, ..check })).await?;
            answered.await.ok()
        };
        let result = timeout(wait, exchange).await.ok().flatten();
        self.waiting.lock().remove(&id);
        result.ok_or_else(|| Status::failed_precondition(format!("the agent on {node} does not answer")))
    }
}

pub fn operator_status<'a>(
    statuses: &'a Statuses,
    node: &NodeName,
    uid: &str,
    operator: &OperatorName,
) -> Option<&'a pb::OperatorStatus> {
    statuses.get(node)?.workers.get(uid)?.operators.get(operator.as_str())
}
