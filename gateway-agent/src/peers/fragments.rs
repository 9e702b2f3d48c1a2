//! Cuts large frames up, so that an urgent one waits for a piece of another and not for all of it.

use bytes::BytesMut;
use weir_model::pipeline::priority::{self, RANKS};
use weir_proto::v1 as pb;
use weir_worker::LARGEST_MESSAGE;

/// A piece takes a thirtieth of a second at 1 Mbit/s.
pub const PIECE_BYTES: usize = 4096;

pub fn cut(packet: pb::Packet) -> impl Iterator<Item = pb::Packet> {
    let total = packet.frame.len();
    (0..total).step_by(PIECE_BYTES).map(move |start| {
        let end = total.min(start + PIECE_BYTES);
        let (bytes_before, bytes_after) = (start as u32, (total - end) as u32);
        pb::Packet { frame: packet.frame.slice(start..end), bytes_before, bytes_after, ..packet.clone() }
    })
}

/// For each lane, the reassembler holds the frame so far and the `sent_at` that all its fragments carry.
#[derive(Default)]
pub struct Reassembler([(BytesMut, i64); RANKS]);

impl Reassembler {
    /// Returns the whole packet if this piece completes it. A packet with a piece missing is dropped.
    pub fn add(&mut self, piece: pb::Packet) -> Option<pb::Packet> {
        let (frame, sent_at) = &mut self.0[priority::rank(piece.lane())];
        match (piece.bytes_before as usize, piece.bytes_after) {
            (0, 0) => return Some(piece),
            (0, _) => (*frame, *sent_at) = (BytesMut::new(), piece.sent_at),
            (before, _) if (before, piece.sent_at) == (frame.len(), *sent_at) && before < LARGEST_MESSAGE => {
            }
            _ => return None,
        }
        frame.extend_from_slice(&piece.frame);
        (piece.bytes_after == 0).then(|| pb::Packet {
            frame: std::mem::take(frame).freeze(),
            bytes_before: 0,
            ..piece
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_interleave_and_a_frame_with_a_gap_is_dropped_whole() {
        let packet = |lane: pb::Priority, sent_at: i64| {
            let frame = (0..10_000).map(|index| (index * sent_at) as u8).collect();
            pb::Packet { lane: lane.into(), sent_at, frame, ..Default::default() }
        };
        let [low, high, torn, next] =
            [(pb::Priority::Low, 1), (pb::Priority::High, 3), (pb::Priority::Low, 5), (pb::Priority::Low, 7)]
                .map(|(lane, sent_at)| packet(lane, sent_at));
        let mixed = cut(low.clone()).zip(cut(high.clone())).flat_map(<[_; 2]>::from);
        let pieces = mixed.chain(cut(torn).take(1)).chain(cut(next.clone()).skip(1)).chain(cut(next.clone()));
        let mut joiner = Reassembler::default();
        assert_eq!(pieces.filter_map(|piece| joiner.add(piece)).collect::<Vec<_>>(), [low, high, next]);
    }
}
