//! Serves the calls that agents keep open.

use std::sync::Arc;

use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use weir_control::{
    failover::{self, rejoin},
    membership::{self, MOST_NODES, roster},
    state::State,
};
use weir_mesh::{Caller, Shutdown, tls::Holder};
use weir_model::{Problems, check_name, ids::NodeName, refusal};
use weir_proto::v1::{self as pb, attach_request, attach_response, control_service_server::ControlService};

use crate::{
    act::{executor::Executor, migrate},
    api::tail::TailSessions,
    cluster::{
        Cluster,
        agents::{ANSWER_WAIT, Outgoing},
        clock::{unix_time, uptime},
        traces,
    },
};

const LONGEST_TEXT: usize = 2048;
const DELETIONS_REPEATED: usize = 16;

pub struct Control {
    pub executor: Arc<Executor>,
    pub tails: Arc<TailSessions>,
    pub detach: Shutdown,
}

#[tonic::async_trait]
impl ControlService for Control {
    type AttachStream = ReceiverStream<Result<pb::AttachResponse, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<pb::AttachRequest>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let (caller, mut incoming) = (Caller::of(&request), request.into_inner());
        let first = timeout(ANSWER_WAIT, incoming.message()).await.unwrap_or(Ok(None))?;
        let Some(attach_request::Message::Hello(hello)) = first.and_then(|request| request.message) else {
            return Err(Status::invalid_argument("the first message must be a hello"));
        };
        let (executor, detach, name) =
            (self.executor.clone(), self.detach.child_token(), NodeName::from(hello.name.clone()));
        Caller::speaks_for(caller.clone(), &name)?;
        let holder = caller.map(|Caller(_, Holder { key, expires_at, enrolled_at, .. }, _)| {
            membership::Certificate { key, expires_at, enrolled_at }
        });
        let running = hello.running.iter().flat_map(|running| &running.deployments);
        let running = names_and_uids(running);
        let admitted = executor.desired.commit_decided(|state, drafts| {
            let (before, decisions) = (state.clone(), admit(state, hello, holder.as_ref())?);
            drafts.extend(decisions.iter().map(|(decision, _)| decision.clone()));
            Ok((before, decisions))
        });
        let ((before, decisions), ids) = admitted.inspect_err(|refusal| {
            if refusal.code() == tonic::Code::FailedPrecondition {
                executor
                    .desired
                    .note(&name, |node| node.refusal = Some((refusal.message().to_owned(), uptime())));
            }
        })?;
        for ((decision, inputs), id) in decisions.into_iter().zip(ids) {
            let _ = executor.journal.record(&mut pb::Decision { id, ..decision }, Some(&inputs));
        }
        migrate::finish_committed(&executor, &before);
        let (outgoing, responses) = mpsc::channel(4);
        executor.agents.attach(&name, outgoing.clone(), detach.clone());
        tokio::spawn(async move {
            tracing::info!("{name} attached");
            tokio::select! {
                () = send_assignments(executor.cluster(), &name, running, &outgoing) => {}
                () = receive(executor.cluster(), &name, incoming) => tracing::warn!("{name} is disconnected"),
                () = detach.cancelled() => {}
            }
            executor.agents.detach(&name);
            executor.desired.note(&name, |node| node.connected = false);
        });
        Ok(Response::new(ReceiverStream::new(responses)))
    }

    async fn show(
        &self,
        request: Request<Streaming<pb::ShowRequest>>,
    ) -> Result<Response<pb::ShowResponse>, Status> {
        self.tails.answer(request.into_inner()).await;
        Ok(Response::new(pb::ShowResponse {}))
    }
}

/// Admits an agent, and returns the decisions that its arrival has caused.
fn admit(
    state: &mut State,
    mut hello: pb::AgentHello,
    holder: Option<&membership::Certificate>,
) -> Result<Vec<(pb::Decision, pb::DecisionInputs)>, Status> {
    let running = hello.running.take().unwrap_or_default();
    let (name, mut problems) = (NodeName::of(&hello.name), Problems::default());
    check_name("name", name, &mut problems);
    check_name("site", &hello.site, &mut problems);
    problems.positive("", "capacity_millicores", hello.capacity_millicores.into());
    let claims_site = state.fleet.node(name).is_none()
        && state.nodes.get(name).is_none_or(|node| node.identity.site.is_empty());
    if claims_site {
        roster::check_apart(state, name, &hello.site, "change --name or --site", &mut problems);
    }
    if [&hello.id, &hello.address, &hello.version, &hello.enforcement_note, &hello.store_id]
        .iter()
        .any(|text| text.len() > LONGEST_TEXT)
    {
        problems.add("", format!("a text in the hello is longer than {LONGEST_TEXT} bytes"), "shorten it");
    }
    problems.or(())?;
    if state.nodes.len() >= MOST_NODES && !state.nodes.contains_key(name) {
        return Err(Status::resource_exhausted(format!("an analyzer takes at most {MOST_NODES} nodes")));
    }
    membership::recognise(state, &hello, holder)?;
    // An analyzer started on the wrong directory would otherwise stop every pipeline in the fleet.
    if !hello.store_id.is_empty() && hello.store_id != state.store_id {
        let fix =
            "start the analyzer with its old --data-dir, or stop the agent and remove its `agent.state`";
        tracing::warn!("{name} is refused, since it runs pipelines that this store does not know; {fix}");
        return Err(Status::failed_precondition(format!(
            "this agent runs pipelines of another store; {fix}"
        )));
    }
    let has_run_here = running.store_id == state.store_id;
    // A store that was restored does not know of later removals, and the agents have been told of them.
    if has_run_here && state.nodes.get(name).is_some_and(|node| node.awaited) {
        membership::revoke_keys(
            state,
            running.revoked_keys.iter().map(|key| (key.as_str(), None)),
            unix_time(),
        );
    }
    rejoin::catch_up(state, name, running).map_err(|why| {
        tracing::warn!("{name} is refused, and goes on as it is: {why}");
        Status::failed_precondition(why)
    })?;
    let (name, node) = (name.clone(), Arc::make_mut(state.nodes.entry(name.clone()).or_default()));
    match (node.connected, node.agent.id == hello.id) {
        (true, true) => return Err(Status::unavailable("this agent's last call has not timed out yet")),
        (true, false) => {
            return Err(Status::already_exists(format!(
                "another agent is attached as `{name}`; choose another --name"
            )));
        }
        (false, _) => {}
    }
    // An agent that was replaced after the backup has had its operators restored already.
    let is_replaced = node.has_attached() && node.agent.id != hello.id && !(node.awaited && has_run_here);
    (node.agent, node.connected, node.lost, node.awaited) = (hello, true, false, false);
    (node.refusal, node.out_of_reach) = Default::default();
    roster::refresh(state, &name);
    Ok(if is_replaced { failover::restore_in_place(state, &name) } else { Vec::new() })
}

fn names_and_uids<'a>(deployments: impl IntoIterator<Item = &'a pb::Deployment>) -> Vec<(String, String)> {
    let identify = |own: &pb::Deployment| Some((own.pipeline.as_ref()?.name.clone(), own.uid.clone()));
    deployments.into_iter().filter_map(identify).collect()
}

/// `running` has the name and the uid of each deployment that the agent has come with.
async fn send_assignments(
    cluster: Cluster<'_>,
    node: &NodeName,
    mut running: Vec<(String, String)>,
    outgoing: &Outgoing,
) {
    let mut deleted = Vec::new();
    let (mut state, mut sent) = (cluster.desired.watch_state(), None);
    // Room is reserved first, so that a slow agent gets the newest assignment and skips those in between.
    while let Ok(room) = outgoing.reserve().await {
        state.mark_unchanged();
        let (current, share) = cluster.desired.assignment(node);
        if current.nodes.get(node).is_none_or(|node| node.identity.removed) {
            return room.send(Err(refusal::removed("its node was removed")));
        }
        if let Some(share) = share.filter(|share| sent.as_ref() != Some(share)) {
            let is_deleted = |(name, uid): &(String, String)| {
                current.deployments.get(name).is_none_or(|own| own.uid != *uid)
            };
            // The agent may skip an assignment, so the next ones repeat the latest deletions.
            deleted.drain(..deleted.len().saturating_sub(DELETIONS_REPEATED));
            deleted.extend(running.into_iter().filter(is_deleted).map(|(_, uid)| uid));
            let assignment = pb::Assignment { deleted: deleted.clone(), ..share.assignment(&current) };
            running = names_and_uids(&assignment.deployments);
            room.send(Ok(pb::AttachResponse {
                message: Some(attach_response::Message::Assignment(assignment)),
            }));
            sent = Some(share);
        } else {
            drop(room);
        }
        drop(current);
        if state.changed().await.is_err() {
            return;
        }
    }
}

async fn receive(cluster: Cluster<'_>, node: &NodeName, mut incoming: Streaming<pb::AttachRequest>) {
    while let Ok(Some(request)) = incoming.message().await {
        match request.message {
            Some(attach_request::Message::Status(status)) => {
                cluster.agents.report(node, status);
            }
            Some(attach_request::Message::CheckResult(result)) => cluster.agents.answer(result),
            Some(attach_request::Message::Spans(spans)) => _ = traces::receive(node, spans),
            Some(attach_request::Message::Hello(_)) | None => {}
        }
    }
}
