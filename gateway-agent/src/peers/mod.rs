//! Links to other agents. One link to each carries all pipelines' frames, both ways.

mod bandwidth;
mod fragments;
mod link;
mod pacer;
mod probe;
mod relay;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub use link::Service;
use pacer::Pacer;
use parking_lot::Mutex;
use probe::Probe;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use weir_mesh::{Channel, Dialer, Role, Usage};
use weir_model::pipeline::priority;
use weir_operators::api::clock::{self, Nanos, SECOND};
use weir_proto::v1::{self as pb, peer_message::Message};

use crate::channels::queue::Queue;

const MOST_PEERS: usize = 4096;
const LINK_WAIT: Nanos = 5 * SECOND;

/// An idle node reports, and an idle link is probed, once in this many intervals, since traffic costs money.
pub const IDLE_INTERVALS: u32 = 40;
/// Besides the fleet's relays, a peer is sought at so many of the nodes that this one has dialled.
const MOST_OWN_RELAYS: usize = 4;

/// The callback takes the sender's name and the packet.
type Deliver = Box<dyn Fn(&str, pb::Packet) + Send + Sync>;

/// This is all that links know of the node at their own end.
pub struct LocalEnd {
    pub name: String,
    /// Links keep its list of linked nodes up to date.
    pub status: watch::Sender<pb::AgentStatus>,
    pub address: std::net::SocketAddr,
    pub deliver: Deliver,
    pub stopping: weir_mesh::Shutdown,
    pub tasks: tokio_util::task::TaskTracker,
}

pub struct Peers {
    local: LocalEnd,
    dialer: Dialer,
    probe_interval: Duration,
    known: Mutex<HashMap<String, Entry>>,
    /// Each of the fleet's relays maps to its address, and a channel to that.
    relays: Mutex<BTreeMap<String, (String, Channel)>>,
    /// Pacing costs some CPU and speed, so it is on only while a pipeline here has priorities.
    pub paced: AtomicBool,
}

#[derive(Default)]
struct Entry {
    peer: Arc<Peer>,
    /// A peer in the assignment has its address here, and a guard that stops the dialling when dropped.
    dialling: Option<(String, DropGuard)>,
}

#[derive(Default)]
struct Peer {
    queue: Queue<pb::PeerMessage>,
    probe: Mutex<Probe>,
    pacer: Mutex<Pacer>,
    meter: Mutex<bandwidth::Meter>,
    /// Packets have found no link since this time.
    unlinked_since: Mutex<Option<Nanos>>,
    /// A packet has gone either way since the last probe.
    is_in_use: AtomicBool,
    /// The last link that was made went through a relay.
    is_relayed: AtomicBool,
    /// This node has got through to the peer on this channel.
    dialled: Mutex<Option<Channel>>,
    /// Cancelling the token closes the link.
    link: watch::Sender<Option<Arc<CancellationToken>>>,
}

impl Peer {
    fn send_padded(&self, numbers: std::ops::Range<u64>) {
        for number in numbers {
            // Random bytes cannot be compressed on the way.
            let padding = rand::random::<[u8; bandwidth::PROBE_PIECE_BYTES]>().to_vec().into();
            self.queue.push_control(pb::PeerMessage {
                message: Some(Message::Gauge(pb::Gauge { number, padding })),
            });
        }
    }
}

impl Peers {
    pub fn new(local: LocalEnd, dialer: Dialer, probe_interval: Duration) -> Peers {
        Peers {
            local,
            dialer,
            probe_interval,
            known: Mutex::default(),
            relays: Mutex::default(),
            paced: AtomicBool::default(),
        }
    }

    pub fn revoke(&self, keys: Vec<String>) {
        if let Some(own) = &self.dialer.tls {
            own.revoke(keys);
        }
    }

    pub fn channel(&self, from: &str, to: &str, address: &str) -> Result<Channel, Usage> {
        let mut dialer = self.dialer.clone();
        // The headers let a proxy treat pairs of nodes differently, as the link emulator does.
        dialer.proxy.iter_mut().for_each(|proxy| {
            proxy.headers = vec![("weir-from", from.to_owned()), ("weir-to", to.to_owned())]
        });
        dialer.channel_to(Role::Agent(to.to_owned()), address)
    }

    /// Returns the nodes at which to seek a peer.
    fn relays_to(&self, peer: &str) -> BTreeMap<String, Channel> {
        let is_other = |(name, _): &(String, Channel)| name != peer && *name != self.local.name;
        let dialled =
            |(name, entry): (&String, &Entry)| Some((name.clone(), entry.peer.dialled.lock().clone()?));
        let own: BTreeMap<_, _> = self.known.lock().iter().filter_map(dialled).filter(is_other).collect();
        let relays = self.relays.lock();
        let of_fleet =
            relays.iter().map(|(name, (_, channel))| (name.clone(), channel.clone())).filter(is_other);
        of_fleet.chain(own.into_iter().take(MOST_OWN_RELAYS)).collect()
    }

    /// Queues a packet. If the link has been down for long, the packet is dropped and its operator sends it
    /// again, or the link would come back to hours of stale frames.
    pub fn send(&self, to: &str, packet: pb::Packet) {
        let Some(peer) = self.known.lock().get(to).map(|entry| entry.peer.clone()) else { return };
        peer.is_in_use.store(true, Ordering::Relaxed);
        let is_linked = peer.link.borrow().is_some();
        let mut unlinked_since = peer.unlinked_since.lock();
        *unlinked_since = (!is_linked).then(|| unlinked_since.unwrap_or_else(clock::now));
        if unlinked_since.is_some_and(|since| clock::now() - since > LINK_WAIT) {
            return peer.queue.clear();
        }
        let lane = priority::rank(packet.lane());
        let push = |packet| peer.queue.push(lane, pb::PeerMessage { message: Some(Message::Packet(packet)) });
        if self.paced.load(Ordering::Relaxed) { fragments::cut(packet).for_each(push) } else { push(packet) }
    }

    /// Measures the bandwidth to a peer, if there is a link and the budget allows.
    pub fn probe(&self, to: &str) {
        let peer = self.known.lock().get(to).map(|entry| entry.peer.clone());
        if let Some(peer) = peer.filter(|peer| peer.link.borrow().is_some()) {
            let numbers = peer.meter.lock().probe(clock::now());
            peer.send_padded(numbers);
        }
    }

    pub fn latencies(&self, from: &str) -> Vec<pb::LinkLatency> {
        let latency = |(name, entry): (&String, &Entry)| {
            let latency_seconds = clock::seconds(entry.peer.probe.lock().latency()?);
            let (meter, now) = (entry.peer.meter.lock(), clock::now());
            let (bandwidth, sent_bps) = (meter.bandwidth(now), meter.sent_bps(now));
            Some(pb::LinkLatency {
                from: from.to_owned(),
                to: name.clone(),
                latency_seconds,
                bandwidth,
                sent_bps,
            })
        };
        self.known.lock().iter().filter_map(latency).collect()
    }

    /// A caller may have its assignment before this node has its own, so any name is taken.
    fn accept(&self, name: &str) -> Option<Arc<Peer>> {
        let mut known = self.known.lock();
        (known.len() < MOST_PEERS || known.contains_key(name))
            .then(|| known.entry(name.to_owned()).or_default().peer.clone())
    }
}

/// Keeps links to exactly the peers of an assignment, and to those who call.
pub fn connect(peers: &Arc<Peers>, addresses: BTreeMap<String, String>, relays: BTreeMap<String, String>) {
    let mut old = peers.relays.lock();
    let relay = |(name, address): (String, String)| {
        let kept = old.remove(&name).filter(|(known, _)| *known == address).map(|(_, channel)| channel);
        let channel = kept.or_else(|| peers.channel(&peers.local.name, &name, &address).ok())?;
        Some((name, (address, channel)))
    };
    *old = relays.into_iter().filter_map(relay).collect();
    drop(old);
    let mut known = peers.known.lock();
    known.retain(|name, entry| {
        let link = entry.peer.link.borrow().clone();
        let keep = addresses.contains_key(name) || (entry.dialling.is_none() && link.is_some());
        link.filter(|_| !keep).inspect(|link| link.cancel());
        keep
    });
    for (name, address) in addresses {
        let entry = known.entry(name.clone()).or_default();
        if entry.dialling.as_ref().is_none_or(|(dialled, _)| *dialled != address) {
            let stop = peers.local.stopping.child_token();
            entry.dialling = Some((address.clone(), stop.clone().drop_guard()));
            let (own, peer) = (peers.clone(), entry.peer.clone());
            let dialling = async move {
                tokio::join!(
                    link::keep_dialling(&own, &name, &address, &peer),
                    relay::keep_meeting(&own, &name, &peer)
                )
            };
            peers.local.tasks.spawn(async move { stop.run_until_cancelled(dialling).await });
        }
    }
}
