//! Receives the rounds of an [`Offering`](super::offering::Offering). It reads each as it comes, so that the last adds
//! little to the pause.

use std::{ops::Range, sync::Arc};

use prost::Message;
use weir_operators::api::clock::Nanos;
use weir_proto::v1::{self as pb, frame::Body};

use super::overlap;
use crate::{
    state::{
        Store,
        files::{FileId, Files, Pin},
        shipping::Puller,
    },
    stream::transfer::Download,
};

pub struct Intake {
    files: Arc<Files>,
    round: u64,
    download: Download,
    /// This round's offer has arrived, and its files are on their way.
    offer: Option<pb::Offer>,
    puller: Puller,
    pins: Vec<(FileId, Pin)>,
    ack: Option<pb::ChunkAck>,
    is_round_whole: bool,
    /// These are as of the last round that has arrived whole.
    pub snapshot: Option<pb::OperatorSnapshot>,
    pub store: Store,
    pub is_last: bool,
    pub whole_rounds: u64,
    offer_bytes: u64,
    /// The sender's files are on this node, so those that it names are here.
    pub is_local: bool,
}

impl Intake {
    pub fn new(id: u64, files: Arc<Files>, groups: Range<u32>) -> Intake {
        Intake {
            store: Store::new(files.clone(), groups),
            files,
            round: 0,
            download: Download::new(id),
            offer: None,
            puller: Puller::default(),
            pins: Vec::new(),
            ack: None,
            is_round_whole: false,
            snapshot: None,
            is_last: false,
            whole_rounds: 0,
            offer_bytes: 0,
            is_local: false,
        }
    }

    pub fn received_bytes(&self) -> u64 {
        self.offer_bytes + self.download.received + self.puller.received_bytes
    }

    /// This is when the sender took the snapshot of this round, on this machine's clock.
    pub fn taken_at(&self) -> Nanos {
        self.download.stopped_at
    }

    /// Returns the files that have begun to arrive, which no checkpoint names yet.
    pub fn unfinished_files(&self) -> impl Iterator<Item = FileId> {
        self.pins.iter().map(|(id, _)| *id).filter(|id| !id.is_spool && self.puller.have.contains_key(id))
    }

    /// Says where it stands, at the next chance.
    pub fn announce(&mut self) {
        let (move_id, received_bytes) = (self.download.move_id, self.download.received);
        self.ack.get_or_insert(pb::ChunkAck { move_id, received_bytes, ..Default::default() });
    }

    pub fn on_frame(&mut self, body: &Body, sent_at: Nanos, now: Nanos) -> Result<(), String> {
        match body {
            Body::Chunk(chunk) if chunk.move_id != self.download.move_id => {}
            Body::Chunk(chunk) if chunk.round < self.round || self.is_last => self.announce(),
            Body::Chunk(chunk) => {
                if std::mem::replace(&mut self.round, chunk.round) < chunk.round {
                    self.offer_bytes +=
                        std::mem::replace(&mut self.download, Download::new(chunk.move_id)).received;
                    (self.offer, self.is_round_whole) = (None, false);
                }
                let whole = self.download.on_chunk(chunk, sent_at)?;
                self.ack = self.download.take_ack().map(|ack| pb::ChunkAck {
                    rewind: ack.rewind || self.ack.is_some_and(|earlier| earlier.rewind),
                    ..ack
                });
                if let Some(bytes) = whole {
                    self.begin(
                        pb::Offer::decode(bytes)
                            .map_err(|error| format!("its snapshot cannot be read: {error}"))?,
                        now,
                    )?;
                }
            }
            Body::FilePiece(piece) => self.write(piece, now)?,
            _ => {}
        }
        self.offer.take_if(|_| self.puller.is_done()).map_or(Ok(()), |offer| self.finish(offer))
    }

    fn write(&mut self, piece: &pb::FilePiece, now: Nanos) -> Result<(), String> {
        self.puller.on_piece(&self.files.directory, piece, now).map_err(|error| error.to_string())
    }

    fn begin(&mut self, mut offer: pb::Offer, now: Nanos) -> Result<(), String> {
        self.is_round_whole = false;
        self.pins = offer.files.iter().map(FileId::of).map(|id| (id, self.files.pin(id))).collect();
        self.puller.want(if self.is_local { &[] } else { &offer.files }, true);
        // They have been counted as part of the offer.
        let before = self.puller.received_bytes;
        offer.pieces.drain(..).try_for_each(|piece| self.write(&piece, now))?;
        (self.puller.received_bytes, self.offer) = (before, Some(offer));
        Ok(())
    }

    fn finish(&mut self, offer: pb::Offer) -> Result<(), String> {
        let mut snapshot = offer.snapshot.unwrap_or_default();
        overlap::put_back(
            &mut snapshot,
            self.snapshot.take().unwrap_or_default(),
            &offer.overlaps,
            offer.elapsed_nanos,
        )
        .ok_or("its worker restarted, and lost what it had been sent")?;
        self.store.follow(&snapshot.keyed.take().unwrap_or_default()).map_err(|error| error.to_string())?;
        (self.snapshot, self.is_last, self.is_round_whole) = (Some(snapshot), offer.last, true);
        self.whole_rounds += 1;
        self.announce();
        Ok(())
    }

    /// Sends what is due, and returns when there is more.
    pub fn flush(&mut self, now: Nanos, mut send: impl FnMut(Body)) -> Option<Nanos> {
        if let Some(ack) = self.ack.take() {
            send(Body::ChunkAck(pb::ChunkAck { round: self.round, has_files: self.is_round_whole, ..ack }));
        }
        self.offer.as_ref()?;
        self.puller.ask(now, |request| send(Body::FileRequest(request)));
        self.puller.wake_at()
    }

    /// Hands over the store, which has followed the last round.
    pub fn take_store(&mut self) -> Store {
        let empty = self.store.sibling();
        std::mem::replace(&mut self.store, empty)
    }
}
