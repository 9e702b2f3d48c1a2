//! Serves the calls that agents keep open.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use weir_mesh::Shutdown;
use weir_model::{Problems, pipeline::check_name};
use weir_proto::v1::{self as pb, attach_request, attach_response, control_service_server::ControlService};

use crate::{cluster::Cluster, state::State};

pub const ANSWER_WAIT: Duration = Duration::from_secs(10);

type Outgoing = mpsc::Sender<Result<pb::AttachResponse, Status>>;

/// Puts questions to agents.
#[derive(Default)]
pub struct Calls {
    /// By node.
    open: Mutex<HashMap<String, Outgoing>>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<pb::CheckResult>>>,
}

impl Calls {
    /// `None` if the agent is not connected.
    pub async fn send(&self, node: &str, message: attach_response::Message) -> Option<()> {
        let call = self.open.lock().get(node).cloned()?;
        call.send(Ok(pb::AttachResponse { message: Some(message) })).await.ok()
    }

    /// Whether operators could run on its node.
    pub async fn check(&self, node: &str, operators: Vec<pb::Operator>) -> Result<pb::CheckResult, Status> {
        let (id, (answer, answered)) = (rand::random(), oneshot::channel());
        self.waiting.lock().insert(id, answer);
        let exchange = async {
            self.send(node, attach_response::Message::Check(pb::Check { id, operators })).await?;
            answered.await.ok()
        };
        let result = timeout(ANSWER_WAIT, exchange).await.ok().flatten();
        self.waiting.lock().remove(&id);
        result.ok_or_else(|| {
            Status::failed_precondition(format!("the agent on {node} does not answer; nothing was changed"))
        })
    }
}

pub struct Control {
    pub cluster: Arc<Cluster>,
    pub detach: Shutdown,
}

#[tonic::async_trait]
impl ControlService for Control {
    type AttachStream = ReceiverStream<Result<pb::AttachResponse, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<pb::AttachRequest>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let mut incoming = request.into_inner();
        let first = timeout(ANSWER_WAIT, incoming.message()).await.unwrap_or(Ok(None))?;
        let Some(attach_request::Message::Hello(hello)) = first.and_then(|request| request.message) else {
            return Err(Status::invalid_argument("the first message must be a hello"));
        };
        let (cluster, detach, name) = (self.cluster.clone(), self.detach.clone(), hello.name.clone());
        cluster.commit(|state| admit(state, hello))?;
        let (outgoing, responses) = mpsc::channel(4);
        cluster.calls.open.lock().insert(name.clone(), outgoing.clone());
        tokio::spawn(async move {
            tracing::info!("{name} attached");
            tokio::select! {
                () = send_assignments(&cluster, &name, &outgoing) => {}
                () = receive(&cluster, &name, incoming) => tracing::warn!("{name} is disconnected"),
                () = detach.cancelled() => {}
            }
            cluster.calls.open.lock().remove(&name);
            cluster.disconnect(&name);
        });
        Ok(Response::new(ReceiverStream::new(responses)))
    }

    async fn show(
        &self,
        request: Request<Streaming<pb::ShowRequest>>,
    ) -> Result<Response<pb::ShowResponse>, Status> {
        self.cluster.watches.answer(request.into_inner()).await;
        Ok(Response::new(pb::ShowResponse {}))
    }
}

fn admit(state: &mut State, hello: pb::AgentHello) -> Result<(), Status> {
    let (name, mut problems) = (&hello.name, Problems::default());
    check_name("name", name, &mut problems);
    check_name("site", &hello.site, &mut problems);
    problems.positive("", "capacity_millicores", hello.capacity_millicores.into());
    if hello.site == *name
        || state.nodes.contains_key(&hello.site)
        || state.nodes.values().any(|node| node.agent.site == *name)
    {
        problems.add("name", "a node and a site would have the same name", "change --name or --site");
    }
    problems.or(())?;
    // An analyzer started on the wrong directory would otherwise stop every pipeline in the fleet.
    if !hello.store_id.is_empty() && hello.store_id != state.store_id {
        let fix =
            "start the analyzer with its old --data-dir, or stop the agent and remove its `agent.state`";
        tracing::warn!("{name} is refused, since it runs pipelines that this store does not know; {fix}");
        return Err(Status::failed_precondition(format!(
            "this agent runs pipelines of another store; {fix}"
        )));
    }
    let node = state.nodes.entry(name.clone()).or_default();
    match (node.connected, node.agent.id == hello.id) {
        (true, true) => return Err(Status::unavailable("this agent's last call has not timed out yet")),
        (true, false) => {
            return Err(Status::already_exists(format!(
                "another agent is attached as `{name}`; choose another --name"
            )));
        }
        (false, false) if !node.agent.id.is_empty() => {
            tracing::warn!("{name} has a new agent, without the old one's state")
        }
        _ => {}
    }
    (node.agent, node.connected) = (hello, true);
    Ok(())
}

async fn send_assignments(cluster: &Cluster, node: &str, outgoing: &Outgoing) {
    let (mut state, mut sent) = (cluster.watch_state(), None);
    // Room first: a slow agent then gets the newest assignment, and skips those in between.
    while let Ok(room) = outgoing.reserve().await {
        let assignment = state.borrow_and_update().clone().assignment(node);
        let content = Some((assignment.deployments.clone(), assignment.peers.clone()));
        if sent != content {
            sent = content;
            room.send(Ok(pb::AttachResponse {
                message: Some(attach_response::Message::Assignment(assignment)),
            }));
        }
        if state.changed().await.is_err() {
            return;
        }
    }
}

async fn receive(cluster: &Cluster, node: &str, mut incoming: Streaming<pb::AttachRequest>) {
    while let Ok(Some(request)) = incoming.message().await {
        match request.message {
            Some(attach_request::Message::Status(status)) => {
                cluster.statuses.send_modify(|statuses| drop(statuses.insert(node.to_owned(), status)));
            }
            Some(attach_request::Message::CheckResult(result)) => {
                let _ = cluster.calls.waiting.lock().remove(&result.id).map(|answer| answer.send(result));
            }
            Some(attach_request::Message::Hello(_)) | None => {}
        }
    }
}
