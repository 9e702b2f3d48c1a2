//! Passes events and log lines from a pipeline's agents to a caller, whichever nodes it runs on.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};
use weir_control::state::Deployment;
use weir_model::{
    catalog::{MAIN, REJECTED},
    ids::{NodeName, PipelineName},
    pipeline::replicas,
    refusal,
};
use weir_proto::v1::{self as pb, attach_response, watch::Subject};

use crate::{
    act::executor::Executor,
    cluster::{
        Cluster,
        agents::{ANSWER_WAIT, Agents},
        desired::no_such,
    },
};

/// A node that has stopped answering is asked again after this long.
const REST: Duration = Duration::from_secs(1);

type Caller = mpsc::Sender<Result<pb::ShowRequest, Status>>;
pub type Shown = ReceiverStream<Result<pb::ShowRequest, Status>>;

/// These are the watches that an agent has yet to answer. The key is the watch's id.
#[derive(Default)]
pub struct TailSessions(Mutex<HashMap<u64, oneshot::Sender<Answer>>>);

struct Answer {
    past: pb::ShowRequest,
    live: Streaming<pb::ShowRequest>,
    /// The agent's call ends when this is dropped.
    _call: oneshot::Sender<()>,
}

struct Unanswered<'a>(&'a TailSessions, u64);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl TailSessions {
    /// Hands an agent's stream to whoever asked for it, and returns when nobody is watching any more.
    pub async fn answer(&self, mut live: Streaming<pb::ShowRequest>) {
        let Ok(Ok(Some(past))) = timeout(ANSWER_WAIT, live.message()).await else { return };
        let (asker, (_call, ended)) = (self.0.lock().remove(&past.id), oneshot::channel());
        if asker.is_some_and(|asker| asker.send(Answer { past, live, _call }).is_ok()) {
            let _ = ended.await;
        }
    }
}

pub async fn dead_letters(
    agents: &Agents,
    tails: &TailSessions,
    node: &NodeName,
    uid: &str,
    query: pb::DeadLetterQuery,
) -> Option<pb::DeadLetterPage> {
    ask(agents, tails, node, uid, &Subject::DeadLetters(query)).await?.past.dead_letters
}

/// Asks one replica something, and waits for its answer.
pub async fn inspect(
    agents: &Agents,
    tails: &TailSessions,
    node: &NodeName,
    uid: &str,
    subject: &Subject,
) -> Option<pb::ReplicaState> {
    let Answer { mut live, _call, .. } = ask(agents, tails, node, uid, subject).await?;
    timeout(ANSWER_WAIT, live.message()).await.ok()?.ok()??.state
}

async fn ask(
    agents: &Agents,
    tails: &TailSessions,
    node: &NodeName,
    uid: &str,
    subject: &Subject,
) -> Option<Answer> {
    let (id, (asker, answer)) = (rand::random(), oneshot::channel());
    tails.0.lock().insert(id, asker);
    let _forget = Unanswered(tails, id);
    let watch = pb::Watch { id, uid: uid.to_owned(), subject: Some(subject.clone()) };
    let exchange = async {
        agents.send(node, attach_response::Message::Watch(watch)).await?;
        answer.await.ok()
    };
    timeout(ANSWER_WAIT, exchange).await.ok()?
}

/// Returns the deployment of that name and its instances. The list is never empty.
pub fn parts(executor: &Executor, name: &PipelineName) -> Result<Vec<Arc<Deployment>>, Status> {
    let parts: Vec<_> = executor.desired.state().parts(name).cloned().collect();
    if parts.is_empty() { Ok(vec![executor.desired.deployment(name)?]) } else { Ok(parts) }
}

pub fn events(
    executor: &Arc<Executor>,
    tails: &Arc<TailSessions>,
    request: pb::TailEventsRequest,
) -> Result<Shown, Status> {
    let (parts, pb::Tap { operator, output }) =
        (parts(executor, PipelineName::of(&request.pipeline))?, request.tap.unwrap_or_default());
    if parts.iter().any(|part| part.has_engine()) {
        return Err(Status::failed_precondition(format!(
            "the events of `{}` are in its engine, where Weir does not see them",
            request.pipeline
        )));
    }
    let output = if output.is_empty() { MAIN.to_owned() } else { output };
    if operator.is_empty() && output != REJECTED {
        return Err(refusal::bad_field("tap.operator", "name an operator, or ask for the output `rejected`"));
    }
    if !operator.is_empty() {
        let all = || parts.iter().flat_map(|part| &part.pipeline.operators);
        let written = all()
            .find(|written| [&written.name, replicas::operator_of(&written.name)].contains(&&*operator))
            .ok_or_else(|| {
                no_such(
                    &format!("operator of `{}`", request.pipeline),
                    &operator,
                    all().map(|own| &own.name).collect::<BTreeSet<_>>(),
                )
            })?;
        let config = executor.desired.state().catalog.read("", written)?;
        let outputs = [vec![MAIN, REJECTED], config.routes()].concat();
        if !outputs.contains(&output.as_str()) {
            return Err(no_such(&format!("output of `{operator}`"), &output, outputs));
        }
    }
    Ok(start(executor, tails, request.pipeline, String::new(), Subject::Tap(pb::Tap { operator, output })))
}

pub fn logs(
    executor: &Arc<Executor>,
    tails: &Arc<TailSessions>,
    request: pb::GetLogsRequest,
) -> Result<Shown, Status> {
    let pb::GetLogsRequest { pipeline, node, last, follow } = request;
    let parts = parts(executor, PipelineName::of(&pipeline))?;
    let nodes: BTreeSet<&NodeName> = parts.iter().flat_map(|part| part.agents()).collect();
    if !node.is_empty() && !nodes.contains(NodeName::of(&node)) {
        return Err(no_such(&format!("node of `{pipeline}`"), &node, nodes));
    }
    if !node.is_empty() && !follow && !executor.desired.state().is_connected(NodeName::of(&node)) {
        return Err(Status::failed_precondition(format!("{node} is disconnected")));
    }
    Ok(start(
        executor,
        tails,
        pipeline,
        node,
        Subject::Logs(pb::LogWatch { last: last.unwrap_or(u32::MAX), follow }),
    ))
}

fn start(
    executor: &Arc<Executor>,
    tails: &Arc<TailSessions>,
    pipeline: String,
    only: String,
    subject: Subject,
) -> Shown {
    let ((caller, shown), executor, tails) = (mpsc::channel(4), executor.clone(), tails.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = follow(executor.cluster(), &tails, PipelineName::of(&pipeline), &only, &subject, &caller) => {}
            () = caller.closed() => {}
            () = executor.shutdown.cancelled() => drop(caller.try_send(Err(Status::unavailable("the analyzer is stopping")))),
        }
    });
    ReceiverStream::new(shown)
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Worker {
    pipeline: String,
    uid: String,
    node: NodeName,
}

/// Watches each worker of the pipeline and its instances, or those on the node `only`, until it is gone.
async fn follow(
    cluster: Cluster<'_>,
    tails: &TailSessions,
    pipeline: &PipelineName,
    only: &str,
    subject: &Subject,
    caller: &Caller,
) {
    let once = matches!(subject, Subject::Logs(pb::LogWatch { follow: false, .. }));
    // Returns the worker, once it has no more to show.
    let relay = async |worker: Worker, with_past: bool| {
        let labelled = |mut message: pb::ShowRequest| {
            message.events.iter_mut().for_each(|event| event.pipeline.clone_from(&worker.pipeline));
            message.lines.iter_mut().for_each(|line| line.pipeline.clone_from(&worker.pipeline));
            Ok(message)
        };
        match ask(cluster.agents, tails, &worker.node, &worker.uid, subject).await {
            Some(Answer { past, mut live, _call }) => {
                let _ = caller.send(labelled(if with_past { past } else { Default::default() })).await;
                while let Ok(Some(message)) = live.message().await {
                    let _ = caller.send(labelled(message)).await;
                }
            }
            None if once => drop(
                caller
                    .send(Err(Status::unavailable(format!("the agent on {} does not answer", worker.node))))
                    .await,
            ),
            None => tokio::time::sleep(REST).await,
        }
        worker
    };
    let has_it = |part: &&Arc<Deployment>| match subject {
        Subject::Tap(tap) => tap.operator.is_empty() || part.replicas_of(&tap.operator).next().is_some(),
        _ => true,
    };
    let (mut states, mut relays) = (cluster.desired.watch_state(), FuturesUnordered::new());
    let (mut watched, mut seen) = (BTreeSet::new(), BTreeSet::new());
    loop {
        let state = states.borrow_and_update().clone();
        let mut workers = BTreeSet::new();
        for part in state.parts(pipeline).filter(has_it) {
            let on = |node: &NodeName| Worker {
                pipeline: part.name.to_string(),
                uid: part.uid.clone(),
                node: node.to_owned(),
            };
            workers.extend(part.agents().into_iter().map(on));
        }
        if workers.is_empty() {
            return;
        }
        // A node that comes back to the pipeline has a new worker, whose past output is yet to be shown.
        seen.retain(|worker| once || workers.contains(worker));
        for worker in workers
            .into_iter()
            .filter(|Worker { node, .. }| state.is_connected(node) && (only.is_empty() || *node == only))
        {
            if !(once && seen.contains(&worker)) && watched.insert(worker.clone()) {
                relays.push(relay(worker.clone(), seen.insert(worker)));
            }
        }
        if once && relays.is_empty() {
            return;
        }
        tokio::select! {
            Some(worker) = relays.next() => drop(watched.take(&worker)),
            _ = states.changed() => {}
        }
    }
}
