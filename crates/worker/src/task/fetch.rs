//! Fetches an operator's part of the copy of a lost node's checkpoint from its holder, and then the files that it names.

use std::sync::Arc;

use weir_operators::api::clock::{Nanos, SECOND};
use weir_proto::v1::{self as pb, frame::Body};

use crate::{
    state::{
        files::{self, FileId, Files, Pin},
        shipping::Puller,
    },
    storage,
    stream::transfer::Download,
};

const ASK_AGAIN: Nanos = SECOND;

/// This is the operator's snapshot, if the copy has it.
pub type Fetched = Result<Option<pb::OperatorSnapshot>, String>;

pub struct Fetch {
    files: Arc<Files>,
    download: Download,
    ask_at: Nanos,
    /// The snapshot waits here for its files.
    snapshot: Option<(pb::OperatorSnapshot, Vec<Pin>)>,
    puller: Puller,
}

impl Fetch {
    pub fn new(files: Arc<Files>) -> Fetch {
        Fetch {
            files,
            download: Download::new(0),
            ask_at: Nanos::MIN,
            snapshot: None,
            puller: Puller::default(),
        }
    }

    pub fn received_bytes(&self) -> u64 {
        self.download.received + self.puller.received_bytes
    }

    /// Makes the requests that are due, and returns when there are more.
    pub fn flush(&mut self, now: Nanos, mut send: impl FnMut(Body)) -> Option<Nanos> {
        if self.snapshot.is_some() {
            self.puller.ask(now, |request| send(Body::FileRequest(request)));
            return self.puller.wake_at();
        }
        if self.ask_at <= now {
            self.ask_at = now + ASK_AGAIN;
            send(Body::ChunkAck(pb::ChunkAck {
                received_bytes: self.download.received,
                ..Default::default()
            }));
        }
        Some(self.ask_at)
    }

    /// Returns the outcome once there is one. The files stay pinned for as long as the fetch lives.
    pub fn on_frame(
        &mut self,
        body: &Body,
        operator: (&str, u64),
        sent_at: Nanos,
        now: Nanos,
    ) -> Option<Fetched> {
        match body {
            Body::Chunk(chunk) if self.snapshot.is_none() => {
                let snapshot =
                    match self.on_chunk(chunk, sent_at)?.map(|mut copy| copy.operators.remove(operator.0)) {
                        Ok(Some(snapshot)) if snapshot.instance == operator.1 => snapshot,
                        other => return Some(other.map(|_| None)),
                    };
                let wanted: Vec<_> = files::of_state(&snapshot).collect();
                self.puller.want(&wanted, true);
                self.snapshot =
                    Some((snapshot, wanted.iter().map(|file| self.files.pin(FileId::of(file))).collect()));
            }
            Body::FilePiece(piece) => {
                if let Err(error) = self.puller.on_piece(&self.files.directory, piece, now) {
                    return Some(Err(error.to_string()));
                }
            }
            _ => {}
        }
        self.snapshot
            .as_mut()
            .filter(|_| self.puller.is_done())
            .map(|(snapshot, _)| Ok(Some(std::mem::take(snapshot))))
    }

    /// Returns the checkpoint once it is whole. It is empty if the holder has none.
    fn on_chunk(&mut self, chunk: &pb::Chunk, sent_at: Nanos) -> Option<Result<pb::Checkpoint, String>> {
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
