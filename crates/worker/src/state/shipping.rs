//! Brings files from another node. The receiver asks for each piece, so a transfer that is cut off goes on from where
//! it was. It asks for only as much at a time as keeps the link's queue short, which leaves room for events.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use weir_operators::api::clock::{MILLISECOND, Nanos, SECOND};
use weir_proto::v1 as pb;

use super::files::{self, FileId, LARGEST_TWIN};

/// Other traffic on the link waits about this long behind a transfer.
const TARGET_DELAY: Nanos = 10 * MILLISECOND;
const PIECE_BYTES: (u64, u64) = (4 << 10, 64 << 10);
const WINDOW_BYTES: (f64, f64) = ((8 << 10) as f64, (4 << 20) as f64);
const FIRST_WINDOW_BYTES: f64 = (64 << 10) as f64;
/// A receiver drops what it has no room for, so small files are not all asked for at once.
const MOST_REQUESTS: usize = 96;
const LEAST_PATIENCE: Nanos = SECOND;

/// Answers a request from the files in a directory. The caller has checked that the file may be sent.
pub fn read_piece(directory: &Path, request: pb::FileRequest) -> pb::FilePiece {
    let file = request.file.unwrap_or_default();
    let mut data = vec![0; file.length.saturating_sub(request.offset).min(PIECE_BYTES.1) as usize];
    let mut read = |path| File::open(path)?.read_exact_at(&mut data, request.offset);
    let path = FileId::of(&file).path(directory);
    match read(path.clone()).or_else(|error| read(FileId::of(&file).twin(directory)).map_err(|_| error)) {
        Ok(()) => pb::FilePiece {
            request: Some(request),
            crc32: crc32fast::hash(&data),
            data: data.into(),
            error: String::new(),
        },
        Err(error) => pb::FilePiece {
            request: Some(request),
            error: format!("cannot read {}: {error}", path.display()),
            ..Default::default()
        },
    }
}

/// Returns the pieces of a file from `offset` on.
pub fn read_pieces(
    directory: &Path,
    file: pb::StoredFile,
    offset: u64,
) -> impl Iterator<Item = pb::FilePiece> {
    let offsets = (offset..file.length).step_by(PIECE_BYTES.1 as usize);
    offsets.map(move |offset| read_piece(directory, pb::FileRequest { file: Some(file), offset }))
}

pub struct Puller {
    /// This much of each file is here.
    pub have: BTreeMap<FileId, u64>,
    wanted: VecDeque<pb::StoredFile>,
    has_twins: bool,
    /// These requests have no answer yet. The oldest comes first, and each has the time at which it was made.
    asked: VecDeque<(pb::StoredFile, u64, Nanos)>,
    window_bytes: f64,
    /// The window has held a request back. One that has not says nothing of the link, and does not grow.
    is_limiting: bool,
    least_round_trip: Nanos,
    /// The window is resized once in each round trip, by the quickest answer since this time.
    round: (Nanos, Nanos),
    patience: Nanos,
    pub received_bytes: u64,
}

impl Default for Puller {
    fn default() -> Puller {
        Puller {
            have: BTreeMap::new(),
            wanted: VecDeque::new(),
            has_twins: false,
            asked: VecDeque::new(),
            window_bytes: FIRST_WINDOW_BYTES,
            is_limiting: false,
            least_round_trip: Nanos::MAX,
            round: (Nanos::MIN, Nanos::MAX),
            patience: LEAST_PATIENCE,
            received_bytes: 0,
        }
    }
}

impl Puller {
    fn has(&self, file: &pb::StoredFile) -> u64 {
        self.have.get(&FileId::of(file)).copied().unwrap_or_default()
    }

    /// Replaces the files that it is after, and forgets all others. With `may_twin`, small state is written twice.
    pub fn want(&mut self, files: &[pb::StoredFile], may_twin: bool) {
        let lengths = files::lengths(files.iter().copied());
        self.have.retain(|id, _| lengths.contains_key(id));
        let mut wanted: Vec<_> = lengths.iter().map(|(id, length)| id.up_to(*length)).collect();
        wanted.sort_by_key(FileId::of);
        let state_bytes =
            wanted.iter().filter(|file| !file.is_spool).fold(0, |sum, file| file.length.saturating_add(sum));
        self.has_twins = may_twin && state_bytes <= LARGEST_TWIN;
        self.wanted = wanted.into_iter().filter(|file| self.has(file) < file.length).collect();
        self.asked.clear();
    }

    pub fn is_done(&self) -> bool {
        self.wanted.is_empty()
    }

    /// Makes the requests that are due.
    pub fn ask(&mut self, now: Nanos, mut send: impl FnMut(pb::FileRequest)) {
        if self.wake_at().is_some_and(|at| at <= now) {
            (self.window_bytes, self.patience) =
                (WINDOW_BYTES.0, (2 * self.patience).min(4 * LEAST_PATIENCE));
            self.asked.clear();
        }
        let mut in_flight: u64 = self.asked.iter().map(|(file, offset, _)| file.length - offset).sum();
        let last = self.asked.back().map(|(file, ..)| *file);
        let is_behind =
            |file: &&pb::StoredFile| last.is_some_and(|last| FileId::of(file) < FileId::of(&last));
        for file in self.wanted.iter().skip_while(is_behind) {
            let mut offset = last
                .filter(|last| FileId::of(last) == FileId::of(file))
                .map_or(self.has(file), |own| own.length);
            while offset < file.length {
                if in_flight as f64 >= self.window_bytes || self.asked.len() >= MOST_REQUESTS {
                    self.is_limiting = self.asked.len() < MOST_REQUESTS;
                    return;
                }
                let end = file
                    .length
                    .min(offset + (self.window_bytes as u64 / 16).clamp(PIECE_BYTES.0, PIECE_BYTES.1));
                let piece = FileId::of(file).up_to(end);
                send(pb::FileRequest { file: Some(piece), offset });
                self.asked.push_back((piece, offset, now));
                (in_flight, offset) = (in_flight + end - offset, end);
            }
        }
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        self.asked.front().map(|(.., asked_at)| asked_at + self.patience)
    }

    /// Writes a piece into `directory`, if it is the next of its file.
    pub fn on_piece(&mut self, directory: &Path, piece: &pb::FilePiece, now: Nanos) -> io::Result<()> {
        let pb::FileRequest { file: Some(file), offset } = piece.request.unwrap_or_default() else {
            return Ok(());
        };
        let id = FileId::of(&file);
        let Ok(index) = self.wanted.binary_search_by_key(&id, FileId::of) else { return Ok(()) };
        let is_next = offset == self.has(&file) && crc32fast::hash(&piece.data) == piece.crc32;
        match self.asked.iter().position(|(own, at, _)| (*own, *at) == (file, offset)) {
            Some(0) if is_next => {
                self.asked.pop_front().into_iter().for_each(|(.., asked_at)| self.adapt(asked_at, now))
            }
            // An earlier piece was lost, so all from there on is asked for again.
            Some(_) => self.asked.clear(),
            None if is_next => self.asked.clear(),
            None => {}
        }
        let end = match piece.error.as_str() {
            _ if !is_next => return Ok(()),
            "" => offset + piece.data.len() as u64,
            // A spool's file that is missing here is counted as lost when its turn comes, as it would have been there.
            _ if file.is_spool => u64::MAX,
            error => return Err(io::Error::other(error)),
        };
        let path = id.path(directory);
        let write = |path: &Path| files::open_to_write(path)?.write_all_at(&piece.data, offset);
        write(&path)
            .map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))?;
        if self.has_twins && !file.is_spool {
            let _ = write(&id.twin(directory));
        }
        self.received_bytes += piece.data.len() as u64;
        self.have.insert(id, end);
        if end >= self.wanted[index].length {
            self.wanted.remove(index);
        }
        Ok(())
    }

    fn adapt(&mut self, asked_at: Nanos, now: Nanos) {
        let round_trip = (now - asked_at).max(1);
        (self.least_round_trip, self.round.1) =
            (self.least_round_trip.min(round_trip), self.round.1.min(round_trip));
        self.patience = LEAST_PATIENCE.max(4 * round_trip);
        if asked_at >= self.round.0 {
            let growth = (self.least_round_trip + TARGET_DELAY) as f64 / self.round.1 as f64;
            let most = if std::mem::take(&mut self.is_limiting) { 2.0 } else { 1.0 };
            self.window_bytes =
                (self.window_bytes * growth.clamp(0.5, most)).clamp(WINDOW_BYTES.0, WINDOW_BYTES.1);
            self.round = (now, Nanos::MAX);
        }
    }
}
