//! Takes each packet to a worker, to the holder of copies, or to another node.

use std::sync::Arc;

use weir_proto::v1 as pb;

use crate::{copies::Copies, peers::Peers, workers::Workers};

/// These are the receivers on this node.
#[derive(Clone)]
pub struct Receivers {
    pub copies: Arc<Copies>,
    pub workers: Arc<Workers>,
}

impl Receivers {
    /// Delivers a packet. The operator, or the holder of the copy, checks whether `from` may send it.
    pub fn deliver(&self, from: &str, packet: pb::Packet) {
        if packet.for_copies { self.copies.deliver(from, packet) } else { self.workers.deliver(from, packet) }
    }
}

#[derive(Clone)]
pub struct Router {
    pub node: String,
    pub local: Receivers,
    pub peers: Arc<Peers>,
}

impl Router {
    pub fn route(&self, to: &str, packet: pb::Packet) {
        if to == self.node { self.local.deliver(to, packet) } else { self.peers.send(to, packet) }
    }
}
