//! Events that wait on disk for a receiver. A checkpoint names the files, syncs them, and removes the rest.

use std::{
    collections::VecDeque,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use prost::Message;
use weir_mesh::sealed;
use weir_operators::api::clock::{self, Nanos, SECOND};
use weir_proto::v1 as pb;

use super::event::Event;

pub const FILE_WEIGHT: u64 = 256 << 10;
/// This much disk is left free for checkpoints, without which no spool could be emptied again.
const RESERVED_BYTES: u64 = 64 << 20;
const RETRY: Nanos = SECOND;

pub fn directory(scratch: &Path) -> PathBuf {
    scratch.join("spool")
}

pub fn path(directory: &Path, id: u64) -> PathBuf {
    directory.join(format!("{id:016x}"))
}

/// Fails unless the disk has room for `bytes` beside what is left free.
pub fn check_room(directory: &Path, bytes: u64) -> io::Result<()> {
    let disk = rustix::fs::statvfs(directory)?;
    match disk.f_bavail.saturating_mul(disk.f_frsize)
        < bytes + RESERVED_BYTES.min(disk.f_blocks * disk.f_frsize / 4)
    {
        true => Err(io::Error::other("the disk is nearly full")),
        false => Ok(()),
    }
}

pub struct Spool {
    directory: Arc<Path>,
    /// The oldest file comes first, and each has the moment at which it was written.
    files: VecDeque<(pb::SpoolFile, Nanos)>,
    /// These events follow those in the files, and are still in memory.
    newest: VecDeque<Event>,
    newest_weight: u64,
    pub weight: u64,
    pub events: u64,
    /// This counts the events of unreadable files, until they are reported.
    pub lost: u64,
    /// This is the total weight of the files that the spool has finished with.
    pub retired_weight: u64,
    /// This says why a file could not be written or read, and when to try again.
    pub failure: Option<(String, Nanos)>,
}

impl Spool {
    pub fn new(
        directory: Arc<Path>,
        files: Vec<pb::SpoolFile>,
        newest: Vec<pb::Event>,
        cut_at: Nanos,
    ) -> Spool {
        let sum = |part: fn(&pb::SpoolFile) -> u64| files.iter().map(part).sum();
        let mut spool = Spool {
            directory,
            weight: sum(|file| file.weight),
            events: sum(|file| file.events),
            files: files.iter().map(|file| (*file, clock::birth(file.age_nanos, cut_at))).collect(),
            newest: VecDeque::new(),
            newest_weight: 0,
            lost: 0,
            retired_weight: 0,
            failure: None,
        };
        newest.into_iter().for_each(|event| spool.push(Event::from_message(event, cut_at)));
        spool
    }

    pub fn snapshot(&self, now: Nanos) -> (Vec<pb::SpoolFile>, Vec<pb::Event>) {
        let file =
            |(file, at): &(pb::SpoolFile, Nanos)| pb::SpoolFile { age_nanos: clock::age(*at, now), ..*file };
        (
            self.files.iter().map(file).collect(),
            self.newest.iter().map(|event| event.to_message(now)).collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.events == 0
    }

    pub fn unwritten_weight(&self) -> u64 {
        self.newest_weight
    }

    pub fn push(&mut self, event: Event) {
        (self.weight, self.events) = (self.weight + event.weight(), self.events + 1);
        self.newest_weight += event.weight();
        self.newest.push_back(event);
    }

    /// Writes what has gathered, in whole files.
    pub fn spill(&mut self, now: Nanos) {
        self.failure.take_if(|(_, retry_at)| *retry_at <= now);
        while self.newest_weight >= FILE_WEIGHT && self.failure.is_none() {
            if let Err(error) = self.write_file(now) {
                self.failure =
                    Some((format!("cannot write to {}: {error}", self.directory.display()), now + RETRY));
            }
        }
    }

    fn write_file(&mut self, now: Nanos) -> io::Result<()> {
        weir_mesh::private::create_directory(&self.directory)?;
        check_room(&self.directory, 0)?;
        let mut weight = 0;
        let fits = |event: &&Event| (weight < FILE_WEIGHT).then(|| weight += event.weight()).is_some();
        let events: Vec<_> = self.newest.iter().take_while(fits).map(|event| event.to_message(now)).collect();
        let file =
            pb::SpoolFile { id: crate::id::fresh(), events: events.len() as u64, weight, age_nanos: 0 };
        sealed::write_unsynced(
            &path(&self.directory, file.id),
            &pb::SpooledEvents { events }.encode_to_vec(),
        )?;
        self.newest.drain(..file.events as usize);
        self.newest_weight -= weight;
        self.files.push_back((file, now));
        Ok(())
    }

    fn pop_file(&mut self) -> Option<(pb::SpoolFile, Nanos)> {
        let (file, written_at) = self.files.pop_front()?;
        (self.weight, self.events) = (self.weight - file.weight, self.events - file.events);
        self.retired_weight += file.weight;
        Some((file, written_at))
    }

    fn pop_newest(&mut self) -> Option<Event> {
        let event = self.newest.pop_front()?;
        (self.weight, self.events) = (self.weight - event.weight(), self.events - 1);
        self.newest_weight -= event.weight();
        Some(event)
    }

    /// Passes the oldest file's events, or else the oldest event, to `each`. Returns false if it cannot.
    pub fn take(&mut self, now: Nanos, mut each: impl FnMut(Event)) -> bool {
        let Some(&(file, written_at)) = self.files.front() else {
            return self.pop_newest().map(each).is_some();
        };
        let path = path(&self.directory, file.id);
        let read = sealed::read(&path).and_then(|bytes| {
            Ok(pb::SpooledEvents::decode(bytes::Bytes::from(bytes.ok_or(io::ErrorKind::NotFound)?))?.events)
        });
        match read {
            Ok(events) => events.into_iter().for_each(|event| each(Event::from_message(event, written_at))),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => {
                tracing::error!("{} spooled events are lost with {}: {error}", file.events, path.display());
                self.lost += file.events;
            }
            Err(error) => {
                self.failure = Some((format!("cannot read {}: {error}", path.display()), now + RETRY));
                return false;
            }
        }
        self.pop_file().is_some()
    }

    /// Drops the oldest file, or else the oldest event, and counts what went.
    pub fn drop_oldest(&mut self) -> u64 {
        self.pop_file().map_or_else(|| self.pop_newest().is_some().into(), |(file, _)| file.events)
    }
}
