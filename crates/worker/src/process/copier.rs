//! Sends a worker's last checkpoint to the agent that holds its copy.

use std::path::Path;

use prost::Message;
use weir_mesh::sealed;
use weir_operators::api::clock::{self, Nanos, SECOND};
use weir_proto::v1::{self as pb, frame::Body};

use super::checkpointer::PendingAck;
use crate::{
    storage,
    stream::transfer::{LARGEST_SNAPSHOT, Upload},
    task::Envelope,
};

/// A copy that nobody waits for is made this often, and takes at most this much of a link on average.
const IDLE_INTERVAL: Nanos = 30 * SECOND;
const IDLE_BYTES_PER_SECOND: f64 = 65_536.0;
/// The windows are small because events wait behind the bytes that are in flight.
const IDLE_WINDOW_BYTES: u64 = 128 << 10;
const GUARDED_WINDOW_BYTES: u64 = 2 << 20;

/// This names a copy's holder, and the operators in the copy with their epochs.
#[derive(Clone, Default, PartialEq)]
pub struct Contents {
    pub holder: String,
    pub replaced_at: u64,
    pub operators: Vec<(String, u64)>,
}

#[derive(Default)]
pub struct Copier {
    contents: Contents,
    /// These hold the acknowledgements of the checkpoint that is yet to be copied, and of the one being uploaded.
    waiting: Option<Vec<PendingAck>>,
    upload: Option<(Upload, Vec<PendingAck>)>,
    next_at: Nanos,
}

impl Copier {
    /// `receipts` are for the operators that wait for the copy.
    pub fn on_checkpoint(&mut self, contents: Contents, receipts: Vec<PendingAck>) {
        let is_awaited = self.upload.as_ref().is_some_and(|(_, receipts)| !receipts.is_empty());
        if contents != self.contents || (!receipts.is_empty() && !is_awaited) {
            (self.upload, self.next_at) = (None, Nanos::MIN);
        }
        self.waiting = (!contents.operators.is_empty()).then_some(receipts);
        self.contents = contents;
    }

    pub fn is_sending(&self) -> bool {
        self.upload.is_some()
    }

    pub fn on_ack(&mut self, node: &str, ack: &pb::ChunkAck) {
        self.upload
            .iter_mut()
            .filter(|_| node == self.contents.holder)
            .for_each(|(upload, _)| upload.on_ack(ack));
        if let Some((_, receipts)) = self.upload.take_if(|(upload, _)| upload.is_done()) {
            receipts.into_iter().for_each(PendingAck::deliver);
        }
    }

    /// Returns when it next has something to do.
    pub fn step(&mut self, checkpoint: &Path, now: Nanos, mut send: impl FnMut(Envelope)) -> Option<Nanos> {
        if let Some(receipts) = self.waiting.take_if(|_| self.upload.is_none() && self.next_at <= now) {
            match self.read(checkpoint) {
                Ok(copy) => {
                    let rest = IDLE_INTERVAL.max(clock::nanos(copy.len() as f64 / IDLE_BYTES_PER_SECOND));
                    let (window, rest) = if receipts.is_empty() {
                        (IDLE_WINDOW_BYTES, rest)
                    } else {
                        (GUARDED_WINDOW_BYTES, 0)
                    };
                    self.next_at = now + rest;
                    self.upload = Some((Upload::new(rand::random(), copy.into(), window, now), receipts));
                }
                Err(cause) => {
                    tracing::warn!("cannot copy its checkpoint: {cause}");
                    (self.waiting, self.next_at) = (Some(receipts), now + IDLE_INTERVAL);
                }
            }
        }
        let Some((upload, _)) = &mut self.upload else { return self.waiting.as_ref().map(|_| self.next_at) };
        let epoch = self.contents.operators.iter().map(|(_, epoch)| *epoch).max().unwrap_or_default();
        upload.flush(now, |chunk| {
            let chunk = pb::Chunk { replaced_at: self.contents.replaced_at, ..chunk };
            let frame = pb::Frame { epoch, body: Some(Body::Chunk(chunk)), ..Default::default() };
            send(Envelope {
                node: self.contents.holder.clone(),
                frame,
                sent_at: now,
                for_copies: true,
                ..Default::default()
            })
        });
        upload.wake_at()
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>, String> {
        let bytes = sealed::read(path).map_err(|error| error.to_string())?.unwrap_or_default();
        let mut copy = pb::Checkpoint {
            deployment: None,
            ..storage::decode(bytes.into()).map_err(|error| error.to_string())?
        };
        copy.operators.retain(|name, _| self.contents.operators.iter().any(|(copied, _)| copied == name));
        if copy.encoded_len() as u64 > LARGEST_SNAPSHOT {
            return Err("it is larger than 1 GiB".to_owned());
        }
        Ok(copy.encode_to_vec())
    }
}
