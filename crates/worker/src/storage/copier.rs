//! Sends a worker's last checkpoint to the agent that holds its copy, which then asks for what it lacks of the files.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use weir_operators::api::clock::{self, Nanos, SECOND};
use weir_proto::v1::{self as pb, frame::Body};

use super::CheckpointWriter;
use crate::{
    state::{
        files::{FileId, Files, Pin},
        shipping,
    },
    stream::transfer::{LARGEST_SNAPSHOT, Upload},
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
    replaced_at: u64,
    operators: Vec<(String, u64)>,
}

impl Contents {
    pub fn of(deployment: &pb::Deployment, checkpoint: &pb::Checkpoint, node: &str) -> Contents {
        let is_here = |owner: &pb::Ownership| {
            owner.node == node || owner.r#move.as_ref().is_some_and(|own| own.to == node)
        };
        let own = || deployment.operators.iter().filter(|(_, owner)| is_here(owner));
        // The copy that an operator is still to be restored from may be this node's own.
        let is_restoring =
            own().any(|(name, owner)| owner.recovery.is_some() && !checkpoint.operators.contains_key(name));
        let copied = own().filter(|(_, owner)| owner.copied && !is_restoring);
        let operators =
            copied.filter_map(|(name, _)| Some((name.clone(), checkpoint.operators.get(name)?.epoch)));
        Contents {
            holder: deployment.copy_holders.get(node).cloned().unwrap_or_default(),
            replaced_at: deployment.replaced_at.get(node).copied().unwrap_or_default(),
            operators: operators.collect(),
        }
    }
}

struct Sending<R> {
    upload: Upload,
    receipts: Vec<R>,
    /// The holder may ask for these, up to these lengths.
    files: BTreeMap<FileId, (u64, Pin)>,
    began_at: Nanos,
    bytes: u64,
}

/// `R` is a receipt, which an operator that waits for the copy gets once that is safe.
pub struct Copier<R> {
    files: Arc<Files>,
    pub contents: Contents,
    /// These are the receipts of the checkpoint that is yet to be copied.
    waiting: Option<Vec<R>>,
    sending: Option<Sending<R>>,
    answers: Vec<pb::FilePiece>,
    next_at: Nanos,
}

impl<R> Copier<R> {
    pub fn new(files: Arc<Files>) -> Copier<R> {
        Copier {
            files,
            contents: Contents::default(),
            waiting: None,
            sending: None,
            answers: Vec::new(),
            next_at: 0,
        }
    }

    pub fn on_checkpoint(&mut self, contents: Contents, receipts: Vec<R>) {
        let is_awaited = self.sending.as_ref().is_some_and(|sending| !sending.receipts.is_empty());
        if contents != self.contents || (!receipts.is_empty() && !is_awaited) {
            (self.sending, self.next_at) = (None, Nanos::MIN);
        }
        self.waiting = (!contents.operators.is_empty()).then_some(receipts);
        self.contents = contents;
    }

    pub fn is_sending(&self) -> bool {
        self.sending.is_some()
    }

    /// Returns the receipts of a copy that has become safe.
    pub fn on_frame(&mut self, node: &str, body: &Body) -> Vec<R> {
        let Some(sending) = self.sending.as_mut().filter(|_| node == self.contents.holder) else {
            return Vec::new();
        };
        let is_offered = |file: pb::StoredFile| {
            sending.files.get(&FileId::of(&file)).is_some_and(|(own, _)| file.length <= *own)
        };
        match body {
            Body::FileRequest(request) if request.file.is_some_and(is_offered) => {
                let piece = shipping::read_piece(&self.files.directory, *request);
                sending.bytes += piece.data.len() as u64;
                self.answers.push(piece);
            }
            Body::ChunkAck(ack) => sending.upload.on_ack(ack),
            _ => {}
        }
        let Some(sent) = self.sending.take_if(|sending| sending.upload.is_done()) else { return Vec::new() };
        if sent.receipts.is_empty() {
            self.next_at =
                sent.began_at + IDLE_INTERVAL.max(clock::nanos(sent.bytes as f64 / IDLE_BYTES_PER_SECOND));
        }
        sent.receipts
    }

    /// Returns when it next has something to do.
    pub fn step(
        &mut self,
        store: &dyn CheckpointWriter,
        now: Nanos,
        mut send: impl FnMut(&str, pb::Frame),
    ) -> Option<Nanos> {
        if let Some(receipts) = self.waiting.take_if(|_| self.sending.is_none() && self.next_at <= now) {
            match self.read(store) {
                Ok(copy) => {
                    let named = super::named_by(&copy).into_iter().filter(|(id, _)| !id.is_spool);
                    let files: BTreeMap<_, _> =
                        named.map(|(id, length)| (id, (length, self.files.pin(id)))).collect();
                    let window = if receipts.is_empty() { IDLE_WINDOW_BYTES } else { GUARDED_WINDOW_BYTES };
                    let upload = Upload::new(crate::id::fresh(), copy.encode_to_vec().into(), window, now)
                        .naming_files(!files.is_empty());
                    self.sending = Some(Sending {
                        upload,
                        receipts,
                        files,
                        began_at: now,
                        bytes: copy.encoded_len() as u64,
                    });
                }
                Err(cause) => {
                    tracing::warn!("cannot copy its checkpoint: {cause}");
                    (self.waiting, self.next_at) = (Some(receipts), now + IDLE_INTERVAL);
                }
            }
        }
        let Contents { holder, replaced_at, operators } = &self.contents;
        let epoch = operators.iter().map(|(_, epoch)| *epoch).max().unwrap_or_default();
        let mut send = |body| send(holder, pb::Frame { epoch, body: Some(body), ..Default::default() });
        self.answers.drain(..).for_each(|piece| send(Body::FilePiece(piece)));
        let Some(Sending { upload, .. }) = &mut self.sending else {
            return self.waiting.as_ref().map(|_| self.next_at);
        };
        upload.flush(now, |chunk| send(Body::Chunk(pb::Chunk { replaced_at: *replaced_at, ..chunk })));
        upload.wake_at()
    }

    fn read(&self, store: &dyn CheckpointWriter) -> Result<pb::Checkpoint, String> {
        let pb::Checkpoint { format_version, mut operators, .. } = store.last()?;
        operators.retain(|name, _| self.contents.operators.iter().any(|(copied, _)| copied == name));
        let copy = pb::Checkpoint { format_version, operators, ..Default::default() };
        if copy.encoded_len() as u64 > LARGEST_SNAPSHOT {
            return Err("what it has apart from keyed state is larger than 1 GiB".to_owned());
        }
        Ok(copy)
    }
}
