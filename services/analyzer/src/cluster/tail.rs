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
use weir_control::state::{self, agents};
use weir_model::{
    catalog::{Config, MAIN, REJECTED},
    refusal,
};
use weir_proto::v1::{self as pb, attach_response, watch::Subject};

use super::{Cluster, calls::ANSWER_WAIT, no_such};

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

async fn ask(cluster: &Cluster, node: &str, uid: &str, subject: &Subject) -> Option<Answer> {
    let (id, (asker, answer)) = (rand::random(), oneshot::channel());
    cluster.watches.0.lock().insert(id, asker);
    let _forget = Unanswered(&cluster.watches, id);
    let watch = pb::Watch { id, uid: uid.to_owned(), subject: Some(subject.clone()) };
    let exchange = async {
        cluster.calls.send(node, attach_response::Message::Watch(watch)).await?;
        answer.await.ok()
    };
    timeout(ANSWER_WAIT, exchange).await.ok()?
}

/// Returns the deployment of that name and its instances. The list is never empty.
fn parts(cluster: &Cluster, name: &str) -> Result<Vec<Arc<pb::Deployment>>, Status> {
    let parts: Vec<_> = cluster.state().parts(name).cloned().collect();
    if parts.is_empty() { Ok(vec![cluster.deployment(name)?]) } else { Ok(parts) }
}

pub fn events(cluster: &Arc<Cluster>, request: pb::TailEventsRequest) -> Result<Shown, Status> {
    let (parts, pb::Tap { operator, output }) =
        (parts(cluster, &request.pipeline)?, request.tap.unwrap_or_default());
    if parts.iter().any(|part| state::has_engine(part)) {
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
        let all = || parts.iter().flat_map(|part| &state::pipeline(part).operators);
        let written = all().find(|written| written.name == operator).ok_or_else(|| {
            no_such(
                &format!("operator of `{}`", request.pipeline),
                &operator,
                all().map(|own| &own.name).collect::<BTreeSet<_>>(),
            )
        })?;
        let config = Config::new("", written)?;
        let outputs = [vec![MAIN, REJECTED], config.routes()].concat();
        if !outputs.contains(&output.as_str()) {
            return Err(no_such(&format!("output of `{operator}`"), &output, outputs));
        }
    }
    Ok(start(cluster, request.pipeline, String::new(), Subject::Tap(pb::Tap { operator, output })))
}

pub fn logs(cluster: &Arc<Cluster>, request: pb::GetLogsRequest) -> Result<Shown, Status> {
    let pb::GetLogsRequest { pipeline, node, last, follow } = request;
    let parts = parts(cluster, &pipeline)?;
    let nodes: BTreeSet<&str> = parts.iter().flat_map(|part| agents(part)).collect();
    if !node.is_empty() && !nodes.contains(node.as_str()) {
        return Err(no_such(&format!("node of `{pipeline}`"), &node, nodes));
    }
    if !node.is_empty() && !follow && !cluster.state().is_connected(&node) {
        return Err(Status::failed_precondition(format!("{node} is disconnected")));
    }
    Ok(start(cluster, pipeline, node, Subject::Logs(pb::LogWatch { last: last.unwrap_or(u32::MAX), follow })))
}

fn start(cluster: &Arc<Cluster>, pipeline: String, only: String, subject: Subject) -> Shown {
    let ((caller, shown), cluster) = (mpsc::channel(4), cluster.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = follow(&cluster, &pipeline, &only, &subject, &caller) => {}
            () = caller.closed() => {}
            () = cluster.shutdown.cancelled() => drop(caller.try_send(Err(Status::unavailable("the analyzer is stopping")))),
        }
    });
    ReceiverStream::new(shown)
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Worker {
    pipeline: String,
    uid: String,
    node: String,
}

/// Watches each worker of the pipeline and its instances, or those on the node `only`, until it is gone.
async fn follow(cluster: &Cluster, pipeline: &str, only: &str, subject: &Subject, caller: &Caller) {
    let once = matches!(subject, Subject::Logs(pb::LogWatch { follow: false, .. }));
    // Returns the worker, once it has no more to show.
    let relay = async |worker: Worker, with_past: bool| {
        let labelled = |mut message: pb::ShowRequest| {
            message.events.iter_mut().for_each(|event| event.pipeline.clone_from(&worker.pipeline));
            message.lines.iter_mut().for_each(|line| line.pipeline.clone_from(&worker.pipeline));
            Ok(message)
        };
        match ask(cluster, &worker.node, &worker.uid, subject).await {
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
    let has_it = |part: &&Arc<pb::Deployment>| match subject {
        Subject::Tap(tap) => tap.operator.is_empty() || part.operators.contains_key(&tap.operator),
        Subject::Logs(_) => true,
    };
    let (mut states, mut relays) = (cluster.watch_state(), FuturesUnordered::new());
    let (mut watched, mut seen) = (BTreeSet::new(), BTreeSet::new());
    loop {
        let state = states.borrow_and_update().clone();
        let mut workers = BTreeSet::new();
        for part in state.parts(pipeline).filter(has_it) {
            let on = |node: &str| Worker {
                pipeline: state::pipeline(part).name.clone(),
                uid: part.uid.clone(),
                node: node.to_owned(),
            };
            workers.extend(agents(part).into_iter().map(on));
        }
        if workers.is_empty() {
            return;
        }
        // A node that comes back to the pipeline has a new worker, whose past output is yet to be shown.
        seen.retain(|worker| once || workers.contains(worker));
        for worker in workers
            .into_iter()
            .filter(|Worker { node, .. }| state.is_connected(node) && (only.is_empty() || only == node))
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
