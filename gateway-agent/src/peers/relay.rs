//! Links two nodes that cannot dial each other, as when both are behind NAT, through a third that both can dial.
//!
//! Each of the two calls every relay that it knows, and names the other. A relay that has both calls joins their
//! bytes. Inside, one of the two dials and the other accepts as over a socket, so the relay reads and forges nothing.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream, FuturesUnordered},
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncWriteExt, DuplexStream},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{ReaderStream, StreamReader};
use tonic::{Status, Streaming};
use weir_mesh::{Backoff, Caller, Channel, Role, Shutdown};
use weir_proto::v1::{self as pb, peer_service_client::PeerServiceClient};

use super::{MOST_PEERS, Peer, Peers, link};

/// A peer is sought at relays after this long without a link. If there has been a direct one, it is more likely that
/// the peer is down or that its link will return, so the wait is the second.
const DIRECT_WAIT: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(60));
/// The calls to the relays are made afresh after this long at first, and after the second at last.
const ROUNDS: (Duration, Duration) = (Duration::from_secs(4), Duration::from_secs(200));
const HELLO_WAIT: Duration = Duration::from_secs(10);
const PIECE_BYTES: usize = 64 << 10;

struct Waiting {
    incoming: Streaming<pb::RelayRequest>,
    outgoing: mpsc::Sender<Result<pb::RelayResponse, Status>>,
}

/// These calls wait at this node for their other end. The key is the caller's name, and whom it has named.
#[derive(Default)]
pub struct Meetings(Mutex<HashMap<(String, String), Waiting>>);

async fn carry(
    mut from: Streaming<pb::RelayRequest>,
    to: mpsc::Sender<Result<pb::RelayResponse, Status>>,
) -> Option<()> {
    to.send(Ok(pb::RelayResponse::default())).await.ok()?;
    loop {
        to.send(Ok(pb::RelayResponse { data: from.message().await.ok()??.data })).await.ok()?;
    }
}

impl Meetings {
    pub async fn accept(
        &self,
        caller: Option<Caller>,
        mut incoming: Streaming<pb::RelayRequest>,
        stopping: &Shutdown,
    ) -> Result<BoxStream<'static, Result<pb::RelayResponse, Status>>, Status> {
        let first = timeout(HELLO_WAIT, incoming.message()).await.unwrap_or(Ok(None))?;
        let ends =
            first.and_then(|request| request.ends).filter(|ends| ends.from.len().max(ends.to.len()) <= 63);
        let pb::PeerHello { from, to } =
            ends.ok_or_else(|| Status::invalid_argument("the first message must name two nodes"))?;
        Caller::speaks_for(caller, &from)?;
        let ((outgoing, responses), mut waiting) = (mpsc::channel(2), self.0.lock());
        waiting.retain(|_, own| !own.outgoing.is_closed());
        match waiting.remove(&(to.clone(), from.clone())) {
            Some(other) => drop(tokio::spawn(async move {
                tokio::select! {
                    _ = carry(incoming, other.outgoing) => {}
                    _ = carry(other.incoming, outgoing) => {}
                }
            })),
            None if waiting.len() >= MOST_PEERS => {
                return Err(Status::resource_exhausted("too many wait here"));
            }
            None => drop(waiting.insert((from, to), Waiting { incoming, outgoing })),
        }
        Ok(ReceiverStream::new(responses).take_until(stopping.clone().cancelled_owned()).boxed())
    }
}

/// Waits at a relay until the peer has come too, and returns the stream to it.
async fn meet(relay: Channel, ends: pb::PeerHello) -> Result<DuplexStream, Status> {
    let (near, far) = tokio::io::duplex(PIECE_BYTES);
    let (from_near, mut to_near) = tokio::io::split(far);
    let pieces = ReaderStream::with_capacity(from_near, PIECE_BYTES)
        .filter_map(|piece| std::future::ready(piece.ok()));
    let first = pb::RelayRequest { ends: Some(ends), ..Default::default() };
    let outgoing =
        stream::iter([first]).chain(pieces.map(|data| pb::RelayRequest { ends: None, data })).boxed();
    let mut incoming =
        PeerServiceClient::new(relay.for_streams()).relay(outgoing).boxed().await?.into_inner();
    incoming.message().await?.ok_or_else(|| Status::unavailable("the relay has stopped"))?;
    tokio::spawn(async move {
        let mut pieces =
            StreamReader::new(incoming.map_ok(|response| response.data).map_err(std::io::Error::other));
        let _ = tokio::io::copy_buf(&mut pieces, &mut to_near).await;
        let _ = to_near.shutdown().await;
    });
    Ok(near)
}

/// Hands a stream from a relay to this agent's own server, as if the peer had dialled that.
async fn accept(mut address: std::net::SocketAddr, mut stream: DuplexStream) -> std::io::Result<()> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            IpAddr::from(Ipv4Addr::LOCALHOST)
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let mut socket = tokio::net::TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    tokio::io::copy_bidirectional_with_sizes(&mut stream, &mut socket, PIECE_BYTES, PIECE_BYTES)
        .await
        .map(drop)
}

/// Seeks the peer at relays whenever there is no link to it, and never returns.
pub(super) async fn keep_meeting(peers: &Arc<Peers>, name: &str, peer: &Arc<Peer>) {
    let (mut link, mut rounds, mut is_first) =
        (peer.link.subscribe(), Backoff::new(ROUNDS.0, ROUNDS.1), true);
    let ends = pb::PeerHello { from: peers.local.name.clone(), to: name.to_owned() };
    loop {
        let wait = if is_first || peer.is_relayed.load(Relaxed) { DIRECT_WAIT.0 } else { DIRECT_WAIT.1 };
        let _ = timeout(wait, link.wait_for(Option::is_some).map(drop)).await;
        while link.borrow().is_none() {
            let round = sleep(rounds.next_wait());
            let at =
                |(relay, channel): (String, Channel)| meet(channel, ends.clone()).map(|met| (relay, met));
            let mut meetings: FuturesUnordered<_> = peers.relays_to(name).into_iter().map(at).collect();
            // The end that accepts takes every meeting, since the other may pick any of them.
            let first = async {
                while let Some((relay, met)) = meetings.next().await {
                    let Ok(stream) = met else { continue };
                    peer.is_relayed.store(true, Relaxed);
                    if ends.from < ends.to {
                        return (relay, stream);
                    }
                    tokio::spawn(accept(peers.local.address, stream));
                }
                std::future::pending().await
            };
            let (relay, stream) = tokio::select! {
                met = first => met,
                () = round => continue,
                () = link.wait_for(Option::is_some).map(drop) => break,
            };
            drop(meetings);
            tracing::info!("{name} cannot be dialled, and is reached through {relay}");
            if let Ok(channel) = peers.dialer.channel_over(Role::Agent(name.to_owned()), stream) {
                let _ = link::dial(peers, name, peer, &channel.for_streams(), || {}).await;
            }
            rounds.reset();
            sleep(Duration::from_millis(200)).await;
        }
        let _ = link.wait_for(Option::is_none).map(drop).await;
        rounds.reset();
        is_first = false;
    }
}
