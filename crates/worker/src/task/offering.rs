//! Sends an operator's state to one receiver, in rounds. Each carries what has changed since the one before.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use weir_operators::api::clock::{self, Nanos};
use weir_proto::v1::{self as pb, frame::Body};

use super::overlap;
use crate::{
    state::{
        files::{self, FileId, Files, Pin},
        shipping,
    },
    stream::transfer::Upload,
};

/// Up to this much of the files goes with the offer.
const LARGEST_ENCLOSURE: u64 = 128 << 10;
/// Events wait behind the bytes that are in flight, but behind the last round they wait anyway.
const WINDOW_BYTES: u64 = 128 << 10;
const LAST_WINDOW_BYTES: u64 = 8 << 20;

pub struct Offering {
    id: u64,
    files: Arc<Files>,
    round: u64,
    upload: Option<Upload>,
    /// These are the files of the last round, with their lengths. They must stay until the receiver has them.
    offered: BTreeMap<FileId, (u64, Pin)>,
    /// This is the whole snapshot of the last round, and when it was taken.
    before: Option<(pb::OperatorSnapshot, Nanos)>,
    answers: Vec<pb::FilePiece>,
    pub is_last: bool,
    /// The last round carried this much.
    pub bytes: u64,
    pub began_at: Nanos,
    /// This is the least time from the start of a round to the first answer.
    pub round_trip: Nanos,
}

/// This is a round that may be sent.
pub struct Draft {
    offer: pb::Offer,
    whole: pb::OperatorSnapshot,
    pub bytes: u64,
}

impl Offering {
    pub fn new(id: u64, files: Arc<Files>) -> Offering {
        let (upload, offered, before, answers) = Default::default();
        Offering {
            id,
            files,
            round: 0,
            upload,
            offered,
            before,
            answers,
            is_last: false,
            bytes: 0,
            began_at: 0,
            round_trip: Nanos::MAX,
        }
    }

    /// Lets go of all that it holds.
    pub fn abandon(&mut self) {
        *self = Offering::new(self.id, self.files.clone());
    }

    /// Makes the next round need nothing of the one before but its files, so that a receiver may restart.
    pub fn forget_snapshot(&mut self) {
        self.before = None;
    }

    pub fn rounds(&self) -> u64 {
        self.round
    }

    /// Returns whether the receiver has all that was offered.
    pub fn is_done(&self) -> bool {
        self.upload.as_ref().is_none_or(Upload::is_done)
    }

    fn sent(&self, file: &pb::StoredFile) -> u64 {
        self.offered.get(&FileId::of(file)).map_or(0, |(length, _)| *length)
    }

    pub fn draft(&mut self, whole: pb::OperatorSnapshot, now: Nanos) -> Draft {
        let spool_file = |id: FileId| {
            let known = self.offered.get(&id).map(|(length, _)| *length);
            Some(id.up_to(known.or_else(|| Some(id.path(&self.files.directory).metadata().ok()?.len()))?))
        };
        let files: Vec<_> =
            files::of_state(&whole).chain(files::of_spools(&whole).filter_map(spool_file)).collect();
        let (mut snapshot, mut offer) = (whole.clone(), pb::Offer::default());
        if let Some((before, taken_at)) = &mut self.before {
            (offer.overlaps, offer.elapsed_nanos) =
                (overlap::leave_out(&mut snapshot, before), clock::age(*taken_at, now));
        }
        let missing: u64 = files.iter().map(|file| file.length.saturating_sub(self.sent(file))).sum();
        if missing <= LARGEST_ENCLOSURE {
            let pieces =
                |file: &pb::StoredFile| shipping::read_pieces(&self.files.directory, *file, self.sent(file));
            offer.pieces = files.iter().flat_map(pieces).collect();
        }
        Draft {
            bytes: missing + snapshot.encoded_len() as u64,
            offer: pb::Offer { snapshot: Some(snapshot), files, ..offer },
            whole,
        }
    }

    pub fn send(&mut self, Draft { offer, whole, bytes }: Draft, is_last: bool, now: Nanos) {
        let pinned =
            |file: &pb::StoredFile| (FileId::of(file), (file.length, self.files.pin(FileId::of(file))));
        self.offered = offer.files.iter().map(pinned).collect();
        let data = pb::Offer { last: is_last, ..offer }.encode_to_vec().into();
        let mut upload =
            Upload::new(self.id, data, if is_last { LAST_WINDOW_BYTES } else { WINDOW_BYTES }, now)
                .naming_files(true);
        self.round += 1;
        upload.round = self.round;
        (self.upload, self.before) = (Some(upload), (!is_last).then_some((whole, now)));
        (self.is_last, self.bytes, self.began_at) = (is_last, bytes, now);
    }

    pub fn on_frame(&mut self, body: &Body, now: Nanos) {
        let is_offered = |file: pb::StoredFile| {
            self.offered.get(&FileId::of(&file)).is_some_and(|(length, _)| file.length <= *length)
        };
        match (body, &mut self.upload) {
            // The receiver has heard from an earlier life of this worker, and ignores lower rounds.
            (Body::ChunkAck(ack), upload) if ack.move_id == self.id && ack.round > self.round => {
                (self.round, *upload, self.before, self.is_last) = (ack.round, None, None, false)
            }
            (Body::ChunkAck(ack), Some(upload)) if ack.round == self.round => {
                self.round_trip = self.round_trip.min(now - self.began_at);
                upload.on_ack(ack);
            }
            // The receiver has started over.
            (Body::ChunkAck(ack), Some(upload)) if ack.round == 0 && upload.is_done() => {
                upload.on_ack(&pb::ChunkAck { round: self.round, rewind: true, ..*ack })
            }
            (Body::FileRequest(request), _) if request.file.is_some_and(is_offered) => {
                self.answers.push(shipping::read_piece(&self.files.directory, *request))
            }
            _ => {}
        }
    }

    /// Sends what is due, and returns when there is more.
    pub fn flush(&mut self, now: Nanos, mut send: impl FnMut(Body)) -> Option<Nanos> {
        self.answers.drain(..).for_each(|piece| send(Body::FilePiece(piece)));
        let upload = self.upload.as_mut()?;
        upload.flush(now, |chunk| send(Body::Chunk(chunk)));
        upload.wake_at()
    }
}
