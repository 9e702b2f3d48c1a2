//! The agent's call to the analyzer: assignments come in, and status goes out.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::mpsc;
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

/// Follows the analyzer's assignments for ever. While the analyzer is away, the last one stays in force.
pub async fn follow(node: &Node, analyzer: Channel, analyzer_address: &str, hello: pb::AgentHello) {
    let (mut backoff, mut last_failure) = (Backoff::default(), String::new());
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
        let address = facing(&hello.address, analyzer_address).await.unwrap_or(hello.address.clone());
        let hello = pb::AgentHello { store_id, address, running: Some(running), ..hello.clone() };
        let ended = attach(node, &analyzer, hello, attached).await.err();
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
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

/// Turns a wildcard address into that of the interface which leads to the analyzer. It sends nothing.
async fn facing(listening: &str, analyzer: &str) -> Option<String> {
    let own = listening.parse::<SocketAddr>().ok().filter(|own| own.ip().is_unspecified())?;
    let socket = tokio::net::UdpSocket::bind((own.ip(), 0)).await.ok()?;
    socket.connect(weir_mesh::authority_of(analyzer)).await.ok()?;
    Some(SocketAddr::new(socket.local_addr().ok()?.ip().to_canonical(), own.port()).to_string())
}

async fn attach(
    node: &Node,
    analyzer: &Channel,
    hello: pb::AgentHello,
    attached: impl FnOnce(),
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
    while let Some(response) = incoming.message().await? {
        match response.message {
            Some(attach_response::Message::Assignment(assignment)) => node.assign(assignment),
            Some(attach_response::Message::Check(pb::Check { id, pipeline: Some(pipeline), .. })) => {
                let (checking, results) =
                    (crate::engines::check(node.engines.clone(), id, pipeline), results.clone());
                tokio::spawn(async move {
                    results.send(attach_request::Message::CheckResult(checking.await)).await
                });
            }
            Some(attach_response::Message::Check(check)) => {
                let (host, results) = (node.host().clone(), results.clone());
                tokio::task::spawn_blocking(move || {
                    let result = host.check(&check);
                    let _ = results.blocking_send(attach_request::Message::CheckResult(result));
                });
            }
            Some(attach_response::Message::Watch(watch)) => {
                drop(tokio::spawn(show(node.workers.clone(), node.stopping.clone(), analyzer.clone(), watch)))
            }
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
    let mut status = workers.status.subscribe();
    tokio::time::timeout(WORKER_WAIT, status.wait_for(|status| status.workers.contains_key(&uid)))
        .await
        .ok()?
        .ok()?;
    let feed = workers.feed(&uid)?;
    let (mut watched, (sender, outgoing)) = (feed.watch(id, subject?)?, mpsc::channel(1));
    let mut client = ControlServiceClient::new(analyzer.for_streams().with_deadline(LONGEST_SHOW));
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
