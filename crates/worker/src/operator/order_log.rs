//! Records the order in which a worker's operators take their input, so that they take it so again after a crash.
//!
//! An entry of the log is one turn of one operator, or a barrier. A barrier marks something that cannot be replayed,
//! such as a timer's firing. Nothing that comes after it counts until a checkpoint covers it.

use std::{
    collections::{HashMap, VecDeque},
    io,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use prost::Message;
use weir_operators::api::{
    fsync::Disk,
    ring::{Entries, Ring},
};
use weir_proto::v1 as pb;

use crate::plan::order::Hold;

/// Entries that no output waits for are written once they take this much memory.
const MOST_UNWRITTEN_BYTES: usize = 64 << 10;

/// An empty one is a barrier.
#[derive(Message)]
struct Turn {
    /// This is a hash of the operator's name and incarnation.
    #[prost(fixed64, tag = "1")]
    operator: u64,
    /// It had taken this many events before.
    #[prost(uint64, tag = "2")]
    taken: u64,
    #[prost(message, repeated, tag = "3")]
    takes: Vec<pb::Take>,
}

pub struct OrderLog {
    path: PathBuf,
    disk: Disk,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The files are made when the first entry is, since most workers never need them.
    ring: Option<Ring>,
    covered: u64,
    synced: u64,
    /// These are the first and the last barrier that no checkpoint covers.
    barriers: Option<(u64, u64)>,
    /// The files cannot be made, and this stands for the number of the last entry.
    unrecorded: u64,
    /// These turns were found at the start. The key is the operator's hash.
    found: HashMap<u64, Vec<Turn>>,
}

/// This says how far the log has got.
pub struct Standing {
    pub last: u64,
    written: u64,
    synced: u64,
    pub is_barred: bool,
}

impl Standing {
    /// Returns the last entry that output under this hold may depend on.
    pub fn safe(&self, hold: Hold) -> u64 {
        match hold {
            Hold::Written => self.written,
            Hold::Synced => self.synced,
        }
    }
}

impl State {
    fn last(&self) -> u64 {
        self.ring.as_ref().map_or(self.unrecorded.max(self.covered), |ring| ring.last)
    }

    fn bar(&mut self, first: u64) {
        self.barriers = Some((self.barriers.map_or(first, |(known, _)| known.min(first)), self.last()));
    }

    /// Without the log, output waits for checkpoints.
    fn write(&mut self) {
        if let Some(ring) = &mut self.ring
            && ring.write().is_err()
        {
            let first = ring.written + 1;
            ring.drop_unwritten();
            ring.written = ring.last;
            self.bar(first);
        }
    }
}

impl OrderLog {
    /// Reads what the last worker has left beyond its checkpoint, which covers the entries up to `covered`.
    pub fn open(directory: &Path, covered: u64, disk: Disk) -> io::Result<OrderLog> {
        let (path, mut state) = (directory.join("order"), State { covered, ..State::default() });
        if Ring::exists(&path) {
            let all = Ring::read(&path, covered)?.split_off(&(covered + 1));
            let entries: Entries = all.into_iter().take_while(|(_, entry)| !entry.is_empty()).collect();
            for turn in entries.values().flat_map(|entry| Turn::decode(&entry[..])) {
                state.found.entry(turn.operator).or_default().push(turn);
            }
            match Ring::create(&path, covered, &entries, &disk) {
                Ok(ring) => (state.synced, state.ring) = (ring.last, Some(ring)),
                // A worker has to start on a full disk too. Its next checkpoint then covers whatever the files have.
                Err(_) => {
                    state.unrecorded = covered + (1 << 32);
                    state.bar(covered + 1);
                }
            }
        }
        Ok(OrderLog { path, disk, state: Mutex::new(state) })
    }

    fn add(&self, turn: Option<Turn>) {
        let state = &mut *self.state.lock();
        if state.ring.is_none() && state.barriers.is_none() {
            state.ring = Ring::create(&self.path, state.covered, &Entries::new(), &self.disk).ok();
        }
        match &mut state.ring {
            Some(ring) => _ = ring.add(|out| turn.iter().for_each(|turn| turn.encode_raw(out))),
            None => state.unrecorded = state.last() + 1,
        }
        if turn.is_none() || state.ring.is_none() {
            state.bar(state.last());
        }
        if state.ring.as_ref().is_some_and(|ring| ring.unwritten_bytes() > MOST_UNWRITTEN_BYTES) {
            state.write();
        }
    }

    /// Notes a turn. It must come before the turn's output can reach another operator.
    pub fn record(&self, operator: u64, taken: u64, takes: Vec<pb::Take>) {
        self.add(Some(Turn { operator, taken, takes }));
    }

    pub fn bar(&self) {
        self.add(None);
    }

    pub fn last(&self) -> u64 {
        self.state.lock().last()
    }

    /// With `writes`, all entries first become safe from the end of this process.
    pub fn standing(&self, writes: bool) -> Standing {
        let state = &mut *self.state.lock();
        if writes {
            state.write();
        }
        let safe = |reached: u64| {
            state.barriers.map_or(reached, |(first, _)| reached.min(first - 1)).max(state.covered)
        };
        let written = safe(state.ring.as_ref().map_or(0, |ring| ring.written));
        Standing {
            last: state.last(),
            written,
            synced: safe(state.synced),
            is_barred: state.barriers.is_some(),
        }
    }

    /// Makes all entries so far survive a power cut. Operators go on meanwhile.
    pub fn sync(&self) {
        let (last, files) = {
            let state = &mut *self.state.lock();
            state.write();
            (state.last(), state.ring.as_mut().map(Ring::take_unsynced))
        };
        let is_synced = files.iter().flatten().all(|file| self.disk.sync(file).is_ok());
        let state = &mut *self.state.lock();
        if !is_synced {
            state.bar(state.synced + 1);
        }
        state.synced = last;
    }

    /// Notes that a checkpoint is on disk whose round began when this entry was the last.
    pub fn cover(&self, covered: u64) {
        let state = &mut *self.state.lock();
        state.covered = covered;
        state.barriers = state
            .barriers
            .filter(|(_, last)| *last > covered)
            .map(|(first, last)| (first.max(covered + 1), last));
        if let Some(ring) = &mut state.ring {
            ring.cover(covered);
        }
    }

    /// Extends `takes`, which follow the first `taken` events of an operator, with what the last worker had recorded.
    pub fn replay(&self, operator: u64, taken: u64, takes: Vec<pb::Take>) -> VecDeque<pb::Take> {
        let mut takes = VecDeque::from(takes);
        let mut known = takes.iter().fold(taken, |known, take| known.saturating_add(take.events));
        for turn in self.state.lock().found.remove(&operator).into_iter().flatten() {
            let mut end = turn.taken;
            for take in turn.takes.into_iter().take_while(|_| turn.taken <= known).collect::<Vec<_>>() {
                end = end.saturating_add(take.events);
                takes.extend((end > known).then(|| pb::Take { events: end - known, ..take }));
                known = known.max(end);
            }
        }
        takes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(sender: u64, events: u64) -> pb::Take {
        pb::Take { sender, lane: 1, events }
    }

    #[test]
    fn a_replay_goes_from_the_checkpoint_to_the_first_barrier_that_it_does_not_cover() {
        let directory = tempfile::tempdir().unwrap();
        let open = |covered| OrderLog::open(directory.path(), covered, Disk::default()).unwrap();
        let log = open(0);
        log.bar();
        log.record(7, 0, vec![take(1, 5), take(2, 3)]);
        log.record(7, 8, vec![take(1, 1)]);
        log.bar();
        log.record(7, 9, vec![take(2, 4)]);
        log.sync();
        assert_eq!(log.standing(false).safe(Hold::Synced), 0);
        log.cover(4);
        assert_eq!(log.standing(false).safe(Hold::Synced), 5);
        // A second crash in the middle of the replay must find the same.
        for _ in 0..2 {
            let log = open(1);
            assert_eq!(log.replay(7, 6, Vec::new()), [take(2, 2), take(1, 1)]);
            log.record(7, 6, vec![take(2, 1)]);
            log.sync();
        }
    }
}
