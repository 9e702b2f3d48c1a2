//! Serves the calls that agents keep open.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use prost::Message;
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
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
    cluster::{
        Cluster,
        agents::{ANSWER_WAIT, Outgoing},
        clock::{unix_time, uptime},
        traces,
    },
    lead::{Seats, Term},
};

const LONGEST_TEXT: usize = 2048;
const DELETIONS_REPEATED: usize = 16;

/// A node with a larger assignment than this serves many others, and gets their changes in batches.
const LARGE_BYTES: usize = 64 << 10;
/// A heartbeat may come this much later than it was promised.
const HEARTBEAT_GRACE: Duration = Duration::from_secs(10);
/// An agent that sends no heartbeats is asked this often whether it is there.
const SILENT_AGENT_CHECK: Duration = Duration::from_secs(20);
const LONGEST_SILENCE: Duration = Duration::from_secs(86_400);

/// A whole fleet calls at once when the leader changes, and each commit takes a thread while it waits for its turn.
static ADMISSIONS: Semaphore = Semaphore::const_new(8);

/// It outlasts terms, since a standby answers `WatchLead` itself.
pub struct Control {
    pub seats: Seats,
    pub shutdown: Shutdown,
}

fn term_of<T>(request: &Request<T>) -> Result<Arc<Term>, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::unavailable("this analyzer does not lead"))
}

#[tonic::async_trait]
impl ControlService for Control {
    type AttachStream = ReceiverStream<Result<pb::AttachResponse, Status>>;

    type WatchLeadStream = BoxStream<'static, Result<pb::WatchLeadResponse, Status>>;

    async fn watch_lead(
        &self,
        _: Request<pb::WatchLeadRequest>,
    ) -> Result<Response<Self::WatchLeadStream>, Status> {
        let mut last = None;
        let news = WatchStream::new(self.seats.subscribe()).filter_map(move |seat| {
            let term = seat.leading().map(|term| term.holder.as_ref().map_or(0, |holder| holder.term as u64));
            let is_new = std::mem::replace(&mut last, term) != term;
            std::future::ready(term.filter(|_| is_new).map(|term| Ok(pb::WatchLeadResponse { term })))
        });
        Ok(Response::new(news.take_until(self.shutdown.clone().cancelled_owned()).boxed()))
    }

    async fn attach(
        &self,
        request: Request<Streaming<pb::AttachRequest>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let (term, caller, mut incoming) = (term_of(&request)?, Caller::of(&request), request.into_inner());
        let first = timeout(ANSWER_WAIT, incoming.message()).await.unwrap_or(Ok(None))?;
        let Some(attach_request::Message::Hello(hello)) = first.and_then(|request| request.message) else {
            return Err(Status::invalid_argument("the first message must be a hello"));
        };
        let (executor, detach, name) =
            (term.api.executor.clone(), term.detach.child_token(), NodeName::from(hello.name.clone()));
        Caller::speaks_for(caller.clone(), &name)?;
        let holder = caller.map(|Caller { holder: Holder { key, expires_at, enrolled_at, .. }, .. }| {
            membership::Certificate { key, expires_at, enrolled_at }
        });
        let running = hello.running.iter().flat_map(|running| &running.deployments);
        let running = names_and_uids(running);
        // The agent may have a new address, and its last call then looks well until its next heartbeat is overdue.
        if executor
            .desired
            .state()
            .nodes
            .get(&name)
            .is_some_and(|node| node.connected && node.agent.id == hello.id)
        {
            executor.agents.verify(&name).await;
        }
        let turn = ADMISSIONS.acquire().await;
        let admitted = executor.desired.commit_decided(|state, drafts| {
            let decisions = admit(state, hello, holder.as_ref())?;
            drafts.extend(decisions.iter().map(|(decision, _)| decision.clone()));
            Ok(decisions)
        });
        drop(turn);
        let (decisions, ids) = admitted.inspect_err(|refusal| {
            if refusal.code() == tonic::Code::FailedPrecondition {
                executor
                    .desired
                    .note(&name, |node| node.refusal = Some((refusal.message().to_owned(), uptime())));
            }
        })?;
        for ((decision, inputs), id) in decisions.into_iter().zip(ids) {
            let _ = executor.journal.record(&mut pb::Decision { id, ..decision }, Some(&inputs));
        }

        let (outgoing, responses) = mpsc::channel(4);
        executor.agents.attach(&name, outgoing.clone(), detach.clone());
        tokio::spawn(async move {
            tracing::info!("{name} attached");
            let beats = Shutdown::new();
            let ask_while_silent = async {
                while timeout(SILENT_AGENT_CHECK, beats.cancelled()).await.is_err() {
                    executor.agents.verify(&name).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                () = ask_while_silent => {}
                () = send_assignments(executor.cluster(), &name, running, &outgoing) => {}
                () = receive(executor.cluster(), &name, incoming, &outgoing, &beats) => tracing::warn!("{name} is disconnected"),
                () = detach.cancelled() => {}
            }
            // A term that is over keeps its last picture of the fleet.
            if term.detach.is_cancelled() {
                return executor.agents.hang_up(&name);
            }
            executor.agents.detach(&name);
            executor.desired.note(&name, |node| node.connected = false);
            executor.agents.announce(&name);
        });
        Ok(Response::new(ReceiverStream::new(responses)))
    }

    async fn show(
        &self,
        request: Request<Streaming<pb::ShowRequest>>,
    ) -> Result<Response<pb::ShowResponse>, Status> {
        term_of(&request)?.api.tails.answer(request.into_inner()).await;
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
    let mut changes = cluster.desired.watch_assignment(node);
    // Room is reserved first, so that a slow agent gets the newest assignment and skips those in between.
    while let Ok(room) = outgoing.reserve().await {
        changes.mark_unchanged();
        let (current, assignment) = cluster.desired.assignment(node);
        if current.nodes.get(node).is_none_or(|node| node.identity.removed) {
            return room.send(Err(refusal::removed("its node was removed")));
        }
        let is_deleted =
            |(name, uid): &(String, String)| current.deployments.get(name).is_none_or(|own| own.uid != *uid);
        // The agent may skip an assignment, so the next ones repeat the latest deletions.
        deleted.drain(..deleted.len().saturating_sub(DELETIONS_REPEATED));
        deleted.extend(running.into_iter().filter(is_deleted).map(|(_, uid)| uid));
        let assignment = pb::Assignment { deleted: deleted.clone(), ..assignment };
        running = names_and_uids(&assignment.deployments);
        let bytes = assignment.encoded_len();
        room.send(Ok(pb::AttachResponse { message: Some(attach_response::Message::Assignment(assignment)) }));
        drop(current);
        if bytes > LARGE_BYTES {
            tokio::time::sleep(Duration::from_micros(bytes as u64).min(Duration::from_secs(1))).await;
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}

async fn receive(
    cluster: Cluster<'_>,
    node: &NodeName,
    mut incoming: Streaming<pb::AttachRequest>,
    outgoing: &Outgoing,
    beats: &Shutdown,
) {
    let mut patience = Duration::MAX;
    while let Ok(Ok(Some(request))) = timeout(patience, incoming.message()).await {
        match request.message {
            Some(attach_request::Message::Heartbeat(pb::Heartbeat { next_seconds })) => {
                beats.cancel();
                patience = Duration::try_from_secs_f64(next_seconds).unwrap_or_default().min(LONGEST_SILENCE)
                    + HEARTBEAT_GRACE;
                // If there is no room, the agent has other messages to hear.
                let answer = attach_response::Message::Heartbeat(pb::Heartbeat::default());
                let _ = outgoing.try_send(Ok(pb::AttachResponse { message: Some(answer) }));
            }
            Some(attach_request::Message::Status(status)) => {
                cluster.agents.report(node, status);
            }
            Some(attach_request::Message::CheckResult(result)) => cluster.agents.answer(result),
            Some(attach_request::Message::Spans(spans)) => _ = traces::receive(node, spans),
            Some(attach_request::Message::Hello(_)) | None => {}
        }
    }
}
