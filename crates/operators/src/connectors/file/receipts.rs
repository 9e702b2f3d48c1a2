//! A file sink's account of what it has written since a checkpoint.
//!
//! A file cannot take rows and their receipts in one step. So the sink notes what it is about to write, writes it,
//! and notes that it has. A crash between the two leaves one write in doubt, which the file itself then settles.
//! Nothing here is synced but the start of each file. After a power cut, the sink goes back to the last length that
//! it knows to have been synced, and writes the rest again.

use std::{
    fs::{File, Metadata},
    io::{self, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use prost::Message;

use crate::api::{
    fsync::Disk,
    host::Host,
    ring::{Entries, Ring},
};

/// This says how long a file was, once all of that had been synced.
#[derive(Clone, PartialEq, Message)]
pub struct Extent {
    #[prost(uint64, tag = "1")]
    pub length: u64,
    #[prost(uint64, tag = "2")]
    pub inode: u64,
    #[prost(string, tag = "3")]
    pub boot_id: String,
    /// Others append to it too, so what follows may be theirs.
    #[prost(bool, tag = "4")]
    pub is_shared: bool,
    /// The sink had stopped, so nothing that follows is its own.
    #[prost(bool, tag = "5")]
    pub is_closed: bool,
}

/// These are rows on their way into the file.
#[derive(Clone, Message)]
pub struct Rows {
    #[prost(bytes = "vec", tag = "1")]
    pub bytes: Vec<u8>,
    #[prost(fixed64, repeated, tag = "2")]
    pub receipts: Vec<u64>,
    #[prost(uint32, repeated, tag = "3")]
    pub lengths: Vec<u32>,
}

#[derive(Message)]
struct Intent {
    #[prost(uint64, tag = "1")]
    offset: u64,
    #[prost(fixed32, tag = "2")]
    crc32: u32,
    #[prost(fixed64, repeated, tag = "3")]
    receipts: Vec<u64>,
    #[prost(uint32, repeated, tag = "4")]
    lengths: Vec<u32>,
}

#[derive(prost::Oneof)]
enum Step {
    #[prost(message, tag = "1")]
    Synced(Extent),
    #[prost(message, tag = "2")]
    Intent(Intent),
    /// This many rows of the last intent are in the file.
    #[prost(uint64, tag = "3")]
    Written(u64),
}

#[derive(Message)]
struct Note {
    #[prost(oneof = "Step", tags = "1, 2, 3")]
    step: Option<Step>,
}

/// Returns how many rows of these lengths fit in `bytes`, and how many bytes they take.
pub fn whole_rows_in(lengths: &[u32], bytes: u64) -> (usize, u64) {
    let ends =
        lengths.iter().scan(0, |end, length| Some(*end + u64::from(*length)).inspect(|next| *end = *next));
    ends.take_while(|end| *end <= bytes).fold((0, 0), |(rows, _), end| (rows + 1, end))
}

impl Rows {
    pub fn drop_first(&mut self, rows: usize) {
        let bytes: usize = self.lengths.drain(..rows).map(|length| length as usize).sum();
        self.bytes.drain(..bytes);
        self.receipts.drain(..rows);
    }
}

impl Intent {
    /// Returns how many of its rows the file has. Only a write that was cut short can end before they do.
    fn rows_in(&self, file: &Path) -> usize {
        let read = || {
            let (file, length) =
                (File::open(file).ok()?, self.lengths.iter().map(|own| u64::from(*own)).sum());
            let mut found =
                vec![0; file.metadata().ok()?.len().saturating_sub(self.offset).min(length) as usize];
            file.read_exact_at(&mut found, self.offset).ok()?;
            let (rows, end) = whole_rows_in(&self.lengths, found.len() as u64);
            let is_cut_short = end < length && found[..end as usize].ends_with(b"\n");
            (is_cut_short || crc32fast::hash(&found) == self.crc32).then_some(rows)
        };
        read().unwrap_or_default()
    }
}

/// The name of a file of notes starts with its operator's.
fn remove_others(own: &Path) -> Option<()> {
    let (name, operator) = (own.file_name()?.to_str()?, own.file_prefix()?);
    let is_other = |path: &PathBuf| {
        let stem = path.file_stem().and_then(|stem| stem.to_str());
        path.file_prefix() == Some(operator)
            && stem.is_some_and(|stem| stem != name && stem.ends_with(".receipts"))
    };
    let others = own.parent()?.read_dir().ok()?.flatten().map(|entry| entry.path()).filter(is_other);
    others.for_each(|path| drop(std::fs::remove_file(path)));
    Some(())
}

/// After a sync has failed, what it was to write can read as zeros.
fn has_holes(path: &Path, extent: &Extent) -> bool {
    let search = || {
        let mut file = File::open(path)
            .ok()
            .filter(|file| file.metadata().is_ok_and(|now| now.ino() == extent.inode))?;
        file.seek(SeekFrom::Start(extent.length)).ok()?;
        BufReader::new(file).bytes().map_while(Result::ok).find(|byte| *byte == 0)
    };
    search().is_some()
}

/// This is what the notes say of the time after a checkpoint.
pub struct Found {
    path: PathBuf,
    entries: Entries,
    covered: u64,
    /// These events are in the file, in this order.
    pub receipts: Vec<u64>,
    pub extent: Option<Extent>,
    /// A power cut or a failed sync has left the file undefined beyond `extent`, and all that was there will come again.
    pub must_go_back: bool,
}

impl Found {
    /// The checkpoint has `extent`, and covers the notes up to the one numbered `covered`.
    pub fn read(
        path: PathBuf,
        file: &Path,
        extent: Option<Extent>,
        covered: u64,
        host: &Host,
    ) -> io::Result<Found> {
        let mut entries = Ring::read(&path, covered)?;
        // A sink with no checkpoint goes on from the notes of one that has crashed, but not from those of one that has ended.
        let last = entries.last_key_value().and_then(|(_, entry)| Note::decode(&entry[..]).ok()?.step);
        if extent.is_none() && matches!(last, Some(Step::Synced(Extent { is_closed: true, .. }))) {
            entries.clear();
        }
        let mut found = Found { path, entries, covered, receipts: Vec::new(), extent, must_go_back: false };
        let (mut intent, mut synced) = (None, (covered, 0));
        for (number, entry) in found.entries.range(covered + 1..) {
            match Note::decode(&entry[..])?.step {
                Some(Step::Intent(next)) => intent = Some(next),
                Some(Step::Written(rows)) => found
                    .receipts
                    .extend(intent.take().into_iter().flat_map(|own| own.receipts).take(rows as usize)),
                Some(Step::Synced(extent)) => {
                    (found.extent, synced) = (Some(extent), (*number, found.receipts.len()))
                }
                None => {}
            }
        }
        let is_own = |extent: &Extent| {
            // Whoever has written the file since the boot, it was not this sink.
            let since_boot = host.boot.time.map(|boot| boot..=SystemTime::now());
            let is_untouched = |now: &Metadata| {
                !since_boot.as_ref().zip(now.modified().ok()).is_some_and(|(span, at)| span.contains(&at))
            };
            let is_same = file.metadata().is_ok_and(|now| {
                now.ino() == extent.inode && (extent.boot_id == host.boot.id || is_untouched(&now))
            });
            is_same
                && !extent.is_shared
                && !extent.is_closed
                && !host.is_set_back
                && Ring::exists(&found.path)
        };
        if found
            .extent
            .as_ref()
            .is_some_and(|extent| extent.boot_id != host.boot.id || has_holes(file, extent))
        {
            found.must_go_back = found.extent.as_ref().is_some_and(is_own);
            found.receipts.truncate(synced.1);
            found.entries.retain(|number, _| *number <= synced.0);
        } else if let Some(intent) = intent {
            let (rows, last) =
                (intent.rows_in(file), found.entries.last_key_value().map_or(0, |(last, _)| *last));
            found.receipts.extend(intent.receipts.iter().take(rows));
            found.entries.insert(last + 1, Note { step: Some(Step::Written(rows as u64)) }.encode_to_vec());
        }
        Ok(found)
    }

    /// The file must have been mended and synced, since notes that a power cut has voided are dropped here.
    pub fn carry_on(&self, disk: &Disk) -> io::Result<Receipts> {
        Ok(Receipts {
            ring: Ring::create(&self.path, self.covered, &self.entries, disk)?,
            cut: 0,
            unswept: Some(self.path.clone()),
        })
    }
}

pub struct Receipts {
    ring: Ring,
    cut: u64,
    /// This is its path, until it has removed the notes that the same operator made under other settings.
    unswept: Option<PathBuf>,
}

impl Receipts {
    fn note(&mut self, step: Step) -> io::Result<()> {
        self.ring.add(|out| step.encode(out));
        self.ring.write()
    }

    /// Returns the number of the last note.
    pub fn position(&self) -> u64 {
        self.ring.last
    }

    /// Notes that the file has been synced. That survives a power cut, with all the notes before it.
    pub fn synced(&mut self, extent: Extent, disk: &Disk) -> io::Result<()> {
        self.note(Step::Synced(extent))?;
        self.ring.take_unsynced().iter().try_for_each(|file| disk.sync(file))
    }

    pub fn will_write(&mut self, Rows { bytes, receipts, lengths }: &Rows, offset: u64) -> io::Result<()> {
        let (crc32, receipts, lengths) = (crc32fast::hash(bytes), receipts.clone(), lengths.clone());
        self.note(Step::Intent(Intent { offset, crc32, receipts, lengths }))
    }

    pub fn has_written(&mut self, rows: usize) -> io::Result<()> {
        self.note(Step::Written(rows as u64))
    }

    pub fn on_cut(&mut self) {
        self.cut = self.ring.last;
    }

    pub fn on_written(&mut self) {
        self.ring.cover(self.cut);
        self.unswept.take().and_then(|own| remove_others(&own));
    }
}
