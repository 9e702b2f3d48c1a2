//! The copies of other nodes' checkpoints that an agent holds. Each is `UID/EPOCH.NODE`, a CRC-32 and a `Checkpoint`,
//! with the files of its keyed state in `UID/files.NODE`. They go straight to disk and back.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use weir_mesh::{private, sealed};
use weir_operators::api::{clock::Nanos, fsync::Disk};
use weir_proto::v1::{self as pb, frame::Body};

use crate::{
    state::{
        files::{self, FileId},
        shipping::{self, Puller},
    },
    stream::transfer::LARGEST_SNAPSHOT,
};

const PIECE_BYTES: u64 = 1 << 20;
const HEADER_BYTES: u64 = size_of::<u32>() as u64;

pub struct CopyStore {
    directory: PathBuf,
    disk: Disk,
    duties: Vec<pb::CopyDuty>,
    /// The key is the deployment's uid and the sending node.
    copies: BTreeMap<(String, String), Copy>,
    /// The list of [`CopyStore::held`] may have changed.
    pub has_changed: bool,
}

struct Copy {
    /// This is the deployment's directory, and that of the node's files in it.
    directory: PathBuf,
    files: PathBuf,
    node: String,
    /// The whole copy names these files, which are synced up to these lengths.
    named: BTreeMap<FileId, u64>,
    puller: Puller,
    arrival: Option<Arrival>,
}

struct Arrival {
    id: u64,
    epoch: u64,
    file: File,
    received: u64,
    crc32: crc32fast::Hasher,
    /// The checkpoint has arrived, and names these files.
    wanted: Option<Vec<pb::StoredFile>>,
    is_whole: bool,
}

/// Returns each entry of a directory, with the parts of its name before and after the first dot.
fn entries(directory: &Path) -> impl Iterator<Item = (PathBuf, String, String)> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        let (epoch, node) = name.split_once('.').unwrap_or((&name, ""));
        (entry.path(), epoch.to_owned(), node.to_owned())
    })
}

/// Returns the epoch and the path of each of a node's whole copies.
fn whole_copies(directory: &Path, node: &str) -> impl Iterator<Item = (u64, PathBuf)> {
    entries(directory)
        .filter(move |(_, _, name)| name == node)
        .filter_map(|(path, epoch, _)| Some((epoch.parse().ok()?, path)))
}

fn files_named_by(path: &Path) -> io::Result<Vec<pb::StoredFile>> {
    let checkpoint =
        super::decode(sealed::read(path)?.unwrap_or_default().into()).map_err(io::Error::other)?;
    Ok(checkpoint.operators.values().flat_map(files::of_state).collect())
}

impl CopyStore {
    pub fn new(directory: PathBuf, disk: Disk) -> CopyStore {
        CopyStore { directory, disk, duties: Vec::new(), copies: BTreeMap::new(), has_changed: false }
    }

    fn duty(&self, uid: &str, node: &str) -> Option<&pb::CopyDuty> {
        self.duties.iter().find(|duty| duty.uid == uid && duty.node == node)
    }

    /// Removes every other copy. The uids and names must be safe to use in paths.
    pub fn assign(&mut self, duties: Vec<pb::CopyDuty>) {
        if duties == self.duties && !duties.is_empty() {
            return;
        }
        self.copies.retain(|(uid, node), _| duties.iter().any(|duty| (&duty.uid, &duty.node) == (uid, node)));
        // A node that has been replaced since it began a copy must not finish it.
        for duty in
            duties.iter().filter(|duty| self.duty(&duty.uid, &duty.node) != Some(duty)).collect::<Vec<_>>()
        {
            self.copies
                .get_mut(&(duty.uid.clone(), duty.node.clone()))
                .into_iter()
                .for_each(|copy| copy.arrival = None);
        }
        (self.duties, self.has_changed) = (duties, true);
        for (directory, uid, _) in entries(&self.directory) {
            let unwanted = entries(&directory).filter(|(_, _, node)| self.duty(&uid, node).is_none());
            unwanted
                .for_each(|(path, ..)| drop(fs::remove_file(&path).or_else(|_| fs::remove_dir_all(path))));
            let _ = fs::remove_dir(directory);
        }
    }

    pub fn held(&self) -> Vec<pb::HeldCopy> {
        let held = |pb::CopyDuty { uid, node, .. }: &pb::CopyDuty| {
            let (epoch, _) = whole_copies(&self.directory.join(uid), node).max()?;
            Some(pb::HeldCopy { epoch, uid: uid.clone(), node: node.clone() })
        };
        self.duties.iter().filter_map(held).collect()
    }

    /// Stores or reads a piece of a copy. A node that the assignment does not allow to do so gets no answer.
    pub fn answer(&mut self, uid: &str, from: &str, frame: pb::Frame, now: Nanos) -> io::Result<Vec<Body>> {
        let own = self.duty(uid, from).filter(|duty| !duty.frozen).map(|duty| duty.replaced_at);
        let may_read =
            self.duty(uid, &frame.to).is_some_and(|duty| duty.readers.iter().any(|reader| reader == from));
        let directory = self.directory.join(uid);
        let body = match frame.body {
            Some(Body::ChunkAck(ack)) if may_read => {
                return Ok(vec![Body::Chunk(read(&directory, &frame.to, ack.received_bytes)?)]);
            }
            Some(Body::FileRequest(request)) if may_read => {
                return Ok(vec![Body::FilePiece(shipping::read_piece(
                    &directory.join(format!("files.{}", frame.to)),
                    request,
                ))]);
            }
            Some(Body::Chunk(chunk)) if own.is_some_and(|replaced_at| chunk.replaced_at >= replaced_at) => {
                Body::Chunk(chunk)
            }
            Some(Body::FilePiece(piece)) if own.is_some() => Body::FilePiece(piece),
            _ => return Ok(Vec::new()),
        };
        let key = (uid.to_owned(), from.to_owned());
        let copy = self.copies.entry(key.clone()).or_insert_with(|| Copy::open(directory, from));
        let answers = copy.store(body, frame.epoch, &self.disk, now);
        self.has_changed |= copy.arrival.as_ref().is_some_and(|arrival| arrival.is_whole);
        // What was not synced may be wrong after an error, so only the whole copy counts from then on.
        answers.inspect_err(|_| drop(self.copies.remove(&key)))
    }
}

impl Copy {
    fn open(directory: PathBuf, node: &str) -> Copy {
        let whole = whole_copies(&directory, node).max().and_then(|(_, path)| files_named_by(&path).ok());
        let (named, mut puller) = (files::lengths(whole.into_iter().flatten()), Puller::default());
        puller.have.clone_from(&named);
        Copy {
            files: directory.join(format!("files.{node}")),
            directory,
            node: node.to_owned(),
            named,
            puller,
            arrival: None,
        }
    }

    fn partial(&self) -> PathBuf {
        self.directory.join(format!("partial.{}", self.node))
    }

    fn store(&mut self, body: Body, epoch: u64, disk: &Disk, now: Nanos) -> io::Result<Vec<Body>> {
        let rewind = match &body {
            Body::Chunk(chunk) => Some(self.on_chunk(chunk, epoch, disk)?),
            Body::FilePiece(piece) => self.puller.on_piece(&self.files, piece, now).map(|()| None)?,
            _ => None,
        };
        let mut answers = Vec::new();
        let is_due = self.arrival.as_ref().is_some_and(|arrival| arrival.wanted.is_some());
        if is_due {
            self.puller.ask(now, |request| answers.push(Body::FileRequest(request)));
        }
        let has_ended = is_due && self.puller.is_done();
        if has_ended {
            self.keep(disk)?;
        }
        if let Some(Arrival { id, received, is_whole, .. }) =
            self.arrival.as_ref().filter(|_| has_ended || rewind.is_some())
        {
            let (move_id, received_bytes, rewind) = (*id, *received, rewind.unwrap_or_default());
            answers.push(Body::ChunkAck(pb::ChunkAck {
                move_id,
                received_bytes,
                rewind,
                has_files: *is_whole,
                round: 0,
            }));
        }
        Ok(answers)
    }

    /// Returns whether the sender must go back to what has arrived.
    fn on_chunk(&mut self, chunk: &pb::Chunk, epoch: u64, disk: &Disk) -> io::Result<bool> {
        let partial = self.partial();
        let arrival = match self.arrival.take().filter(|arrival| arrival.id == chunk.move_id) {
            Some(arrival) => arrival,
            None => {
                if !self.directory.exists() {
                    private::create_directory(&self.directory)?;
                    self.directory.ancestors().take(2).try_for_each(|own| disk.sync_name(own))?;
                }
                let mut file = private::create(&partial)?;
                file.write_all(&chunk.total_crc32.to_le_bytes())?;
                Arrival {
                    id: chunk.move_id,
                    epoch,
                    file,
                    received: 0,
                    crc32: Default::default(),
                    wanted: None,
                    is_whole: false,
                }
            }
        };
        let (arrival, end) =
            (self.arrival.insert(arrival), chunk.offset.saturating_add(chunk.data.len() as u64));
        if end > chunk.total_bytes.min(LARGEST_SNAPSHOT) {
            return Err(io::Error::other("it is larger than it says, or than 1 GiB"));
        }
        if chunk.offset != arrival.received
            || chunk.data.is_empty()
            || crc32fast::hash(&chunk.data) != chunk.crc32
        {
            // The sender asks with an empty chunk when it hears of no progress.
            return Ok(chunk.data.is_empty() && chunk.offset > arrival.received);
        }
        arrival.file.write_all(&chunk.data)?;
        arrival.crc32.update(&chunk.data);
        arrival.received = end;
        if end == chunk.total_bytes {
            if arrival.crc32.clone().finalize() != chunk.total_crc32 {
                return Err(io::Error::other("it arrived with the wrong checksum"));
            }
            let wanted = arrival.wanted.insert(files_named_by(&partial)?);
            self.puller.want(wanted, false);
            let needed = wanted.iter().map(FileId::of).chain(self.named.keys().copied()).collect();
            self.remove_all_but(&needed);
        }
        Ok(false)
    }

    fn remove_all_but(&self, needed: &HashSet<FileId>) {
        FileId::all_in(&self.files)
            .into_iter()
            .filter(|id| !needed.contains(id))
            .for_each(|id| id.remove(&self.files));
    }

    /// Makes what has arrived the whole copy.
    fn keep(&mut self, disk: &Disk) -> io::Result<()> {
        let partial = self.partial();
        let Some(arrival) = &mut self.arrival else { return Ok(()) };
        let named = files::lengths(arrival.wanted.take().into_iter().flatten());
        for (id, _) in named.iter().filter(|(id, length)| self.named.get(id) < Some(length)) {
            let path = id.path(&self.files);
            disk.sync(&File::open(&path)?)?;
            if !self.named.contains_key(id) {
                path.ancestors().take(3).try_for_each(|own| disk.sync_name(own))?;
            }
        }
        let whole = self.directory.join(format!("{}.{}", arrival.epoch, self.node));
        disk.sync(&arrival.file)
            .and_then(|()| fs::rename(partial, &whole))
            .and_then(|()| disk.sync_name(&whole))?;
        let others: Vec<_> =
            whole_copies(&self.directory, &self.node).filter(|(_, path)| *path != whole).collect();
        // One with a higher epoch would be taken for the newer, though its files are about to go.
        if !others.is_empty() {
            others
                .into_iter()
                .try_for_each(|(_, path)| fs::remove_file(path))
                .and_then(|()| disk.sync_name(&whole))?;
        }
        (arrival.is_whole, self.named) = (true, named);
        self.remove_all_but(&self.named.keys().copied().collect());
        Ok(())
    }
}

/// Reads a chunk of a node's copy. The chunk is empty if there is no copy.
fn read(directory: &Path, node: &str, offset: u64) -> io::Result<pb::Chunk> {
    let Some((_, path)) = whole_copies(directory, node).max() else { return Ok(pb::Chunk::default()) };
    let (file, mut header) = (File::open(path)?, [0; HEADER_BYTES as usize]);
    file.read_exact_at(&mut header, 0)?;
    let total_bytes = file.metadata()?.len() - HEADER_BYTES;
    let offset = offset.min(total_bytes);
    let mut data = vec![0; (total_bytes - offset).min(PIECE_BYTES) as usize];
    file.read_exact_at(&mut data, HEADER_BYTES + offset)?;
    let (crc32, total_crc32) = (crc32fast::hash(&data), u32::from_le_bytes(header));
    Ok(pb::Chunk { offset, data: data.into(), crc32, total_bytes, total_crc32, ..Default::default() })
}
