//! Fetches the copy of a lost node's checkpoint from its holder, one piece at a time.

use weir_operators::api::clock::{Nanos, SECOND};
use weir_proto::v1::{self as pb, frame::Body};

use crate::{storage, stream::transfer::Download};

const ASK_AGAIN: Nanos = SECOND;

pub struct Fetch {
    pub download: Download,
    pub ask_at: Nanos,
}

impl Fetch {
    pub fn new() -> Fetch {
        Fetch { download: Download::new(0), ask_at: Nanos::MIN }
    }

    pub fn request(&mut self, now: Nanos) -> Option<Body> {
        (self.ask_at <= now).then(|| {
            self.ask_at = now + ASK_AGAIN;
            Body::ChunkAck(pb::ChunkAck { received_bytes: self.download.received, ..Default::default() })
        })
    }

    /// Returns the checkpoint once it is whole. It is empty if the holder has none.
    pub fn on_chunk(&mut self, chunk: &pb::Chunk, sent_at: Nanos) -> Option<Result<pb::Checkpoint, String>> {
        if chunk.total_bytes == 0 {
            return Some(Ok(pb::Checkpoint::default()));
        }
        let before = self.download.received;
        let whole = self.download.on_chunk(chunk, sent_at).transpose();
        if self.download.received != before {
            self.ask_at = Nanos::MIN;
        }
        Some(whole?.and_then(|bytes| storage::decode(bytes).map_err(|error| error.to_string())))
    }
}
