//! One link between two agents, from either end.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};
use weir_mesh::{Backoff, Caller, Channel, MAX_MESSAGE_BYTES};
use weir_model::pipeline::priority::Ration;
use weir_operators::api::clock;
use weir_proto::v1::{
    self as pb, peer_message::Message, peer_service_client::PeerServiceClient,
    peer_service_server::PeerService,
};

use super::{
    IDLE_INTERVALS, Peer, Peers, fragments::Reassembler, pacer::Pacer, probe::Probe, relay::Meetings,
};

/// The agent whose name sorts first dials. The other does too, if it has heard nothing for this long.
const SECOND_DIALLER_WAIT: Duration = Duration::from_secs(2);
const HELLO_WAIT: Duration = Duration::from_secs(10);
/// A new link is probed quickly at first, so that ages are right from its start.
const FIRST_PROBE_GAP: Duration = Duration::from_millis(50);

/// A link is dead if nothing has come for this long after a probe.
const SILENCE: Duration = Duration::from_secs(25);
/// While a link goes through a relay, a direct one is tried this often.
const DIRECT_RETRY: Duration = Duration::from_secs(1800);

fn wrap(message: Message) -> pb::PeerMessage {
    pb::PeerMessage { message: Some(message) }
}

async fn next_message(peers: &Peers, peer: &Peer) -> pb::PeerMessage {
    let paced = || peers.paced.load(Ordering::Relaxed);
    let message = peer.queue.pop(|| if paced() { peer.pacer.lock().ration() } else { Ration::All }).await;
    if let Some(Message::Packet(packet)) = &message.message {
        let (bytes, now) = (prost::Message::encoded_len(packet), clock::now());
        if paced()
            && let Some(number) = peer.pacer.lock().on_sent(bytes, now)
        {
            peer.queue.push_control(wrap(Message::Mark(pb::Mark { number })));
        }
        if let Some(number) = peer.meter.lock().on_sent(bytes, now) {
            peer.queue.push_control(wrap(Message::Gauge(pb::Gauge { number, ..Default::default() })));
        }
    }
    message
}

/// The link to a peer stays open for as long as this value lives.
struct Link {
    peers: Arc<Peers>,
    name: String,
    peer: Arc<Peer>,
    closed: Arc<CancellationToken>,
    /// Something has come since the last look.
    has_heard: AtomicBool,
    /// This end has not probed for so long that it does so when the other end does, which saves packets.
    is_probe_due: AtomicBool,
}

impl Link {
    fn new(peers: &Arc<Peers>, name: &str, peer: &Arc<Peer>) -> Link {
        Link {
            peers: peers.clone(),
            name: name.to_owned(),
            peer: peer.clone(),
            closed: Arc::new(peers.local.stopping.child_token()),
            has_heard: AtomicBool::new(true),
            is_probe_due: AtomicBool::new(false),
        }
    }

    fn is_current(&self) -> bool {
        self.peer.link.borrow().as_ref().is_some_and(|current| Arc::ptr_eq(current, &self.closed))
    }

    /// Streams the queue only once the link is in use, so that a failed attempt loses nothing.
    fn outgoing(&self) -> BoxStream<'static, pb::PeerMessage> {
        let (peers, peer, closed) = (self.peers.clone(), self.peer.clone(), self.closed.clone());
        let in_use = async move {
            let is_this = |link: &Option<_>| link.as_ref().is_some_and(|link| Arc::ptr_eq(link, &closed));
            let _ = peer.link.subscribe().wait_for(is_this).await;
            stream::unfold((peers, peer), async |(peers, peer)| {
                Some((next_message(&peers, &peer).await, (peers, peer)))
            })
        };
        stream::once(in_use)
            .flatten()
            .take_until(CancellationToken::clone(&self.closed).cancelled_owned())
            .boxed()
    }

    fn publish(&self, linked: bool) {
        self.peers.local.status.send_modify(|status| {
            status.linked.retain(|name| *name != self.name);
            status.linked.extend(linked.then(|| self.name.clone()));
        });
    }

    async fn run(self, mut incoming: BoxStream<'static, Result<Option<pb::PeerMessage>, Status>>) {
        // The estimates start afresh, since the peer may have rebooted and reset its clock.
        *self.peer.probe.lock() = Probe::default();
        *self.peer.pacer.lock() = Pacer::default();
        self.peer.meter.lock().on_connected();
        self.peer.link.send_replace(Some(self.closed.clone())).inspect(|older| older.cancel());
        let receive = async {
            let mut joiner = Reassembler::default();
            while let Some(Ok(message)) = incoming.next().await {
                message
                    .and_then(|message| message.message)
                    .into_iter()
                    .for_each(|message| self.on_message(message, &mut joiner));
            }
        };
        tokio::select! {
            () = self.closed.cancelled() => {}
            () = receive => {}
            () = self.keep_probing() => {}
        }
    }

    fn ping(&self) {
        self.peer.queue.push_control(wrap(Message::Ping(pb::Ping { sent_at: clock::now() })));
    }

    /// Returns when the link is dead.
    async fn keep_probing(&self) {
        let (mut gap, mut skipped, interval) = (FIRST_PROBE_GAP, 0, self.peers.probe_interval);
        // This adds up the gaps and reads no clock, so that time in which this node stood still does not count.
        let mut unanswered = None;
        loop {
            unanswered =
                unanswered.filter(|_| !self.has_heard.swap(false, Ordering::Relaxed)).map(|time| time + gap);
            if unanswered > Some(SILENCE) {
                return self.peer.dialled.lock().iter().for_each(Channel::reconnect);
            }
            if skipped >= IDLE_INTERVALS / 2 && !self.is_probe_due.load(Ordering::Relaxed) {
                skipped = 0;
            }
            skipped += 1;
            if gap < interval
                || skipped >= IDLE_INTERVALS
                || self.peer.is_in_use.swap(false, Ordering::Relaxed)
                || self.peer.probe.lock().latency().is_none()
            {
                self.has_heard.store(false, Ordering::Relaxed);
                self.ping();
                (skipped, unanswered) = (0, unanswered.or(Some(Duration::ZERO)));
            }
            self.is_probe_due.store(skipped >= IDLE_INTERVALS / 2, Ordering::Relaxed);
            tokio::time::sleep(gap).await;
            gap = (gap * 2).min(interval);
        }
    }

    fn on_message(&self, message: Message, joiner: &mut Reassembler) {
        let now = clock::now();
        self.has_heard.store(true, Ordering::Relaxed);
        match message {
            Message::Packet(piece) => {
                self.peer.is_in_use.store(true, Ordering::Relaxed);
                let Some(packet) = joiner.add(piece) else { return };
                let sent_at = self.peer.probe.lock().to_local(packet.sent_at, now);
                (self.peers.local.deliver)(&self.name, pb::Packet { sent_at, ..packet });
            }
            Message::Ping(ping) => {
                let is_queued = self.peer.meter.lock().is_queued(now);
                self.peer.queue.push_control(wrap(Message::Pong(pb::Pong {
                    ping_sent_at: ping.sent_at,
                    sent_at: now,
                    is_queued,
                })));
                if self.is_probe_due.swap(false, Ordering::Relaxed) {
                    self.ping();
                }
            }
            Message::Gauge(pb::Gauge { number, .. }) => self
                .peer
                .queue
                .push_control(wrap(Message::GaugeAck(pb::GaugeAck { number, arrived_at: now }))),
            Message::GaugeAck(pb::GaugeAck { number, arrived_at }) => {
                let probe = self.peer.probe.lock();
                let (arrived_at, Some(latency)) = (probe.to_local(arrived_at, now), probe.latency()) else {
                    return;
                };
                drop(probe);
                // A peer's clock is not trusted to be sane.
                let numbers = self.peer.meter.lock().on_answer(
                    number,
                    arrived_at.max(now - 3600 * clock::SECOND),
                    latency,
                );
                self.peer.send_padded(numbers);
            }
            Message::Pong(pong) => {
                let is_queued = pong.is_queued || self.peer.meter.lock().is_queued(now);
                let mut probe = self.peer.probe.lock();
                let first = probe.latency().is_none();
                if !is_queued
                    || probe.latency().is_none_or(|known| now.saturating_sub(pong.ping_sent_at) < 2 * known)
                {
                    probe.observe(pong.ping_sent_at, pong.sent_at, now);
                }
                // It counts as a link once it has worked both ways.
                if first {
                    self.publish(true);
                }
            }
            Message::Mark(pb::Mark { number }) => {
                self.peer.queue.push_control(wrap(Message::MarkAck(pb::MarkAck { number })))
            }
            Message::MarkAck(pb::MarkAck { number }) => {
                self.peer.pacer.lock().on_answer(number, now);
                self.peer.queue.wake();
            }
            Message::Hello(_) => {}
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.closed.cancel();
        if self.is_current() {
            *self.peer.probe.lock() = Probe::default();
            self.publish(false);
            self.peer.link.send_replace(None);
        }
    }
}

/// Dials whenever there is no link. It ends only for an address that cannot be used.
pub(super) async fn keep_dialling(peers: &Arc<Peers>, name: &str, address: &str, peer: &Arc<Peer>) {
    let channel = match peers.channel(&peers.local.name, name, address) {
        Ok(channel) => channel.for_streams(),
        Err(error) => return tracing::warn!("cannot dial {name}: {error}"),
    };
    let (mut link, mut backoff, mut failures) = (peer.link.subscribe(), Backoff::default(), 0);
    loop {
        let is_unlinked =
            tokio::time::timeout(DIRECT_RETRY, link.wait_for(Option::is_none).map(drop)).await.is_ok();
        if !is_unlinked && !peer.is_relayed.load(Ordering::Relaxed) {
            continue;
        }
        if *peers.local.name > *name
            && tokio::time::timeout(SECOND_DIALLER_WAIT, link.changed()).await.is_ok()
        {
            continue;
        }
        let is_through = || {
            peer.is_relayed.store(false, Ordering::Relaxed);
            *peer.dialled.lock() = Some(channel.clone());
        };
        match dial(peers, name, peer, &channel, is_through).await {
            Ok(()) => (failures, _) = (0, backoff.reset()),
            Err(status) => {
                failures += 1;
                // The warning waits for six failures, since the peer may only be restarting.
                if failures == 6 {
                    tracing::warn!("cannot reach {name} at {address}: {}", weir_mesh::describe(&status));
                }
            }
        }
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

/// Makes a link, and returns when that has ended. It calls `is_through` once the peer has answered.
pub(super) async fn dial(
    peers: &Arc<Peers>,
    name: &str,
    peer: &Arc<Peer>,
    channel: &Channel,
    is_through: impl FnOnce(),
) -> Result<(), Status> {
    let link = Link::new(peers, name, peer);
    let hello =
        wrap(Message::Hello(pb::PeerHello { from: link.peers.local.name.clone(), to: link.name.clone() }));
    let outgoing = stream::iter([hello])
        .chain(link.outgoing())
        .map(|message| pb::ExchangeRequest { message: Some(message) })
        .boxed();
    let mut client = PeerServiceClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    // The future is boxed, since the compiler cannot otherwise prove that this call is `Send`.
    let incoming = client.exchange(outgoing).boxed().await?.into_inner();
    is_through();
    link.run(incoming.map(|response| Ok(response?.message)).boxed()).await;
    Ok(())
}

pub struct Service {
    peers: Arc<Peers>,
    /// It is absent on a node that relays for nobody.
    meetings: Option<Meetings>,
}

impl Service {
    pub fn new(peers: Arc<Peers>, relays: bool) -> Service {
        Service { peers, meetings: relays.then(Meetings::default) }
    }
}

#[tonic::async_trait]
impl PeerService for Service {
    type ExchangeStream = BoxStream<'static, Result<pb::ExchangeResponse, Status>>;

    type RelayStream = BoxStream<'static, Result<pb::RelayResponse, Status>>;

    async fn relay(
        &self,
        request: Request<Streaming<pb::RelayRequest>>,
    ) -> Result<Response<Self::RelayStream>, Status> {
        let meetings = self
            .meetings
            .as_ref()
            .ok_or_else(|| Status::failed_precondition("this node relays for nobody"))?;
        meetings
            .accept(Caller::of(&request), request.into_inner(), &self.peers.local.stopping)
            .await
            .map(Response::new)
    }

    async fn exchange(
        &self,
        request: Request<Streaming<pb::ExchangeRequest>>,
    ) -> Result<Response<Self::ExchangeStream>, Status> {
        let (peers, caller, mut incoming) = (&self.peers, Caller::of(&request), request.into_inner());
        let first = tokio::time::timeout(HELLO_WAIT, incoming.message()).await.unwrap_or(Ok(None))?;
        let Some(Message::Hello(hello)) = first.and_then(|request| request.message?.message) else {
            return Err(Status::invalid_argument("the first message must be a hello"));
        };
        Caller::speaks_for(caller, &hello.from)?;
        if hello.to != peers.local.name {
            return Err(Status::failed_precondition(format!(
                "this is {}, not {:.63}",
                peers.local.name, hello.to
            )));
        }
        let peer = peers.accept(&hello.from).ok_or_else(|| Status::resource_exhausted("too many peers"))?;
        let link = Link::new(peers, &hello.from, &peer);
        let outgoing = link.outgoing().map(|message| Ok(pb::ExchangeResponse { message: Some(message) }));
        peers.local.tasks.spawn(link.run(incoming.map(|request| Ok(request?.message)).boxed()));
        Ok(Response::new(outgoing.boxed()))
    }
}
