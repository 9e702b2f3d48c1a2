//! The agent's call to the analyzer: assignments come in, and status goes out.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, timeout, timeout_at},
};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::Status;
use weir_mesh::{Backoff, Channel, MAX_MESSAGE_BYTES, telemetry::recent};
use weir_proto::v1::{
    self as pb, attach_request, attach_response, control_service_client::ControlServiceClient,
};

use crate::{node::Node, workers::Workers};

/// A watch can come just before the assignment that it is about.
const WORKER_WAIT: Duration = Duration::from_secs(2);
/// The analyzer asks again after this.
const LONGEST_SHOW: Duration = Duration::from_secs(3600);
/// The wait is long because only a store that is restored from a backup takes a removed node back.
const REMOVED_WAIT: Duration = Duration::from_secs(600);

/// Heartbeats are this far apart while events flow, and while none do.
const HEARTBEATS: (Duration, Duration) = (Duration::from_secs(20), Duration::from_secs(200));
const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// A new leader may be too busy to admit an agent at once, and the next address may be the old one's, which hangs.
const TRIES_AT_LEADER: u32 = 3;

/// Follows the leader's assignments for ever. While no analyzer leads, the last one stays in force.
pub async fn follow(node: &Node, analyzers: Channel, hello: pb::AgentHello, is_busy: &watch::Sender<bool>) {
    let (leader, replicas) = (watch::Sender::new((0, 0)), analyzers.replicas());
    let watches = replicas
        .iter()
        .enumerate()
        .filter(|_| replicas.len() > 1)
        .map(|(index, own)| watch_lead(own, index, &leader));
    tokio::join!(
        futures_util::future::join_all(watches),
        keep_attached(node, &analyzers, hello, leader.subscribe(), is_busy)
    );
}

/// Notes in `leader` the term and this analyzer's index, whenever it takes the lead.
async fn watch_lead(analyzer: &Channel, index: usize, leader: &watch::Sender<(u64, usize)>) {
    let (mut client, mut backoff) = (ControlServiceClient::new(analyzer.for_streams()), Backoff::default());
    loop {
        if let Ok(news) = client.watch_lead(pb::WatchLeadRequest {}).await {
            backoff.reset();
            let mut news = news.into_inner();
            // A leader that has hung may announce a term that is over. It soon finds out, and passes calls on.
            while let Ok(Some(pb::WatchLeadResponse { term })) = news.message().await {
                leader.send_replace((term, index));
            }
        }
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

async fn keep_attached(
    node: &Node,
    analyzers: &Channel,
    hello: pb::AgentHello,
    mut leader: watch::Receiver<(u64, usize)>,
    is_busy: &watch::Sender<bool>,
) {
    let (mut backoff, mut last_failure, mut tries_left) = (Backoff::default(), String::new(), 0);
    loop {
        let attached = || {
            backoff.reset();
            node.attached.store(true, Ordering::Relaxed);
            if !std::mem::take(&mut last_failure).is_empty() {
                tracing::info!("attached to the analyzer");
            }
        };
        let running = node.assigned.get();
        let store_id = if node.workers.is_idle() { String::new() } else { running.store_id.clone() };
        let address = facing(&hello.address, analyzers.address()).await.unwrap_or(hello.address.clone());
        let hello = pb::AgentHello { store_id, address, running: Some(running), ..hello.clone() };
        let called = analyzers.current();
        let ended = tokio::select! {
            ended = attach(node, analyzers, hello, attached, is_busy) => ended.err(),
            () = other_leader(&mut leader, called) => {
                analyzers.prefer(leader.borrow().1);
                tries_left = TRIES_AT_LEADER;
                continue;
            }
        };
        node.attached.store(false, Ordering::Relaxed);
        let failure = ended.as_ref().map_or("it closed the call", weir_mesh::describe);
        if failure != last_failure {
            tracing::warn!("not attached to the analyzer, and trying again: {failure}");
            last_failure = failure.to_owned();
        }
        if ended.as_ref().is_some_and(weir_model::refusal::is_removal) {
            node.leave();
            tokio::time::sleep(REMOVED_WAIT).await;
        }
        if let Ok(Ok(())) = timeout(backoff.next_wait(), leader.changed()).await {
            tries_left = TRIES_AT_LEADER;
        }
        if tries_left > 0 {
            analyzers.prefer(leader.borrow().1);
            tries_left -= 1;
        }
    }
}

/// Returns when an analyzer takes the lead that is not the one which was `called`.
async fn other_leader(leader: &mut watch::Receiver<(u64, usize)>, called: usize) {
    while leader.changed().await.is_ok() && leader.borrow().1 == called {}
}

/// Sends heartbeats for ever. The first comes at once, and so does one when events begin to flow.
async fn keep_beating(
    outgoing: &mpsc::Sender<attach_request::Message>,
    mut is_busy: watch::Receiver<bool>,
    due: &watch::Sender<Option<Instant>>,
) {
    loop {
        let was_busy = *is_busy.borrow_and_update();
        let gap = if was_busy { HEARTBEATS.0 } else { HEARTBEATS.1 };
        due.send_modify(|due| _ = due.get_or_insert(Instant::now() + ANSWER_WAIT));
        let _ = outgoing
            .send(attach_request::Message::Heartbeat(pb::Heartbeat { next_seconds: gap.as_secs_f64() }))
            .await;
        let _ = timeout(gap, is_busy.wait_for(|now| *now && !was_busy).map(drop)).await;
    }
}

/// Returns when a heartbeat has gone unanswered. An analyzer that has never answered one is not expected to.
async fn unanswered(mut due: watch::Receiver<Option<Instant>>, answers: &AtomicBool) {
    loop {
        let Ok(Some(deadline)) = due.wait_for(Option::is_some).await.map(|due| *due) else { return };
        if timeout_at(deadline, due.wait_for(|now| *now != Some(deadline)).map(drop)).await.is_err() {
            if answers.load(Ordering::Relaxed) {
                return;
            }
            let _ = due.changed().await;
        }
    }
}

/// Turns a wildcard address into that of the interface which leads to the analyzer. It sends nothing.
async fn facing(listening: &str, analyzer: &str) -> Option<String> {
    let own = listening.parse::<SocketAddr>().ok().filter(|own| own.ip().is_unspecified())?;
    let socket = tokio::net::UdpSocket::bind((own.ip(), 0)).await.ok()?;
    socket.connect(analyzer).await.ok()?;
    Some(SocketAddr::new(socket.local_addr().ok()?.ip().to_canonical(), own.port()).to_string())
}

async fn attach(
    node: &Node,
    analyzer: &Channel,
    hello: pb::AgentHello,
    attached: impl FnOnce(),
    is_busy: &watch::Sender<bool>,
) -> Result<(), Status> {
    let (results, outgoing_results) = mpsc::channel(16);
    // The transport may hold on to the request stream, so it is ended from here.
    let ended = weir_mesh::Shutdown::new();
    let _end_on_return = ended.clone().drop_guard();
    let statuses = WatchStream::new(node.workers.status.subscribe()).map(attach_request::Message::Status);
    let outgoing = stream::iter([attach_request::Message::Hello(hello)])
        .chain(stream::select(stream::select(statuses, spans()), ReceiverStream::new(outgoing_results)))
        .map(|message| pb::AttachRequest { message: Some(message) })
        .take_until(ended.cancelled_owned());
    let mut client =
        ControlServiceClient::new(analyzer.for_streams()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut incoming = client.attach(outgoing).await?.into_inner();
    attached();
    let (due, answers) = (watch::Sender::new(None), AtomicBool::new(false));
    let mut silence = std::pin::pin!(async {
        tokio::select! {
            () = keep_beating(&results, is_busy.subscribe(), &due) => {}
            () = unanswered(due.subscribe(), &answers) => {}
        }
        analyzer.reconnect();
        Err(Status::unavailable("it has stopped answering"))
    });
    while let Some(response) =
        tokio::select! { biased; next = incoming.message() => next, silent = &mut silence => silent }?
    {
        due.send_if_modified(|due| due.take().is_some());
        match response.message {
            Some(attach_response::Message::Heartbeat(_)) => answers.store(true, Ordering::Relaxed),
            Some(attach_response::Message::Assignment(assignment)) => {
                // It may bring work, and a node that died before its next report would still pass for idle.
                is_busy.send_replace(true);
                node.assign(assignment)
            }
            Some(attach_response::Message::Check(pb::Check { id, pipeline: Some(pipeline), .. })) => {
                let (checking, results) =
                    (crate::engines::check(node.engines.clone(), id, pipeline), results.clone());
                tokio::spawn(async move {
                    results.send(attach_request::Message::CheckResult(checking.await)).await
                });
            }
            Some(attach_response::Message::Check(check)) => {
                let (host, results) = (node.host_for(&check.team), results.clone());
                tokio::task::spawn_blocking(move || {
                    let result = host.check(&check);
                    let _ = results.blocking_send(attach_request::Message::CheckResult(result));
                });
            }
            Some(attach_response::Message::Watch(watch)) => {
                drop(tokio::spawn(show(node.workers.clone(), node.stopping.clone(), analyzer.clone(), watch)))
            }
            Some(attach_response::Message::ProbeLink(pb::ProbeLink { to })) => node.peers.probe(&to),
            None => {}
        }
    }
    Ok(())
}

/// Yields the spans that continue one of the analyzer's traces, as they finish.
fn spans() -> impl Stream<Item = attach_request::Message> {
    stream::repeat(()).filter_map(|()| async {
        recent::added().await;
        let mut spans = recent::take(|_| true);
        spans.retain(|span| span.name.starts_with("agent.") && !span.parent_span_id.is_empty());
        let sent_at = Some(SystemTime::now().into());
        (!spans.is_empty()).then_some(attach_request::Message::Spans(pb::FinishedSpans { spans, sent_at }))
    })
}

async fn show(
    workers: Arc<Workers>,
    stopping: weir_mesh::Shutdown,
    analyzer: Channel,
    pb::Watch { id, uid, subject }: pb::Watch,
) -> Option<()> {
    let mut client = ControlServiceClient::new(analyzer.for_streams().with_deadline(LONGEST_SHOW));
    if let Some(pb::watch::Subject::DeadLetters(query)) = subject {
        let page =
            tokio::task::spawn_blocking(move || workers.dead_letters.answer(&uid, &query)).await.ok()?;
        let answer = pb::ShowRequest { id, dead_letters: Some(page), ..Default::default() };
        return client.show(tokio_stream::once(answer)).boxed().await.ok().map(drop);
    }
    let mut status = workers.status.subscribe();
    tokio::time::timeout(WORKER_WAIT, status.wait_for(|status| status.workers.contains_key(&uid)))
        .await
        .ok()?
        .ok()?;
    let feed = workers.feed(&uid)?;
    let (mut watched, (sender, outgoing)) = (feed.watch(id, subject.clone()?)?, mpsc::channel(1));
    let ask = |query, redrive| workers.inspect(&uid, weir_proto::worker::Inspect { id, query, redrive });
    match subject {
        Some(pb::watch::Subject::State(query)) => ask(Some(query), None),
        Some(pb::watch::Subject::Redrive(letters)) => ask(None, Some(letters)),
        _ => {}
    }

    // The transport may hold on to its stream, so the watcher itself stays here.
    let forward = async {
        while let Some(message) = watched.recv().await
            && sender.send(message).await.is_ok()
        {}
        drop(sender);
        std::future::pending::<()>().await
    };
    tokio::select! {
        _ = client.show(ReceiverStream::new(outgoing)).boxed() => {}
        () = forward => {}
        () = stopping.cancelled() => {}
    }
    drop(watched);
    feed.tidy();
    Some(())
}
