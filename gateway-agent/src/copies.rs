//! The copies of other nodes' checkpoints that this agent holds: `copies/UID/EPOCH.NODE`, each a CRC-32
//! and a `Checkpoint`. They go straight to disk and back, on a thread of their own.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::mpsc::{Receiver, SyncSender, sync_channel},
};

use parking_lot::Mutex;
use prost::Message;
use weir_mesh::{private, sealed};
use weir_operators::api::clock;
use weir_proto::v1::{self as pb, frame::Body};
use weir_worker::LARGEST_SNAPSHOT;

use crate::disk::is_uid;

/// A packet that finds no room is dropped, and sent again.
const MOST_PACKETS: usize = 256;
const LARGEST_PACKET: usize = 128 << 10;
const PIECE_BYTES: u64 = 1 << 20;
const HEADER_BYTES: u64 = size_of::<u32>() as u64;

/// `None` only wakes the thread.
type CopyMessage = Option<(String, pb::Packet)>;

pub struct Copies {
    letters: SyncSender<CopyMessage>,
    /// These are the duties from an assignment that the thread has yet to see.
    duties: Mutex<Option<Vec<pb::CopyDuty>>>,
}

impl Copies {
    pub fn new() -> (Copies, Receiver<CopyMessage>) {
        let (letters, mail) = sync_channel(MOST_PACKETS);
        (Copies { letters, duties: Mutex::default() }, mail)
    }

    pub fn assign(&self, mut duties: Vec<pb::CopyDuty>) {
        duties.retain(|duty| is_uid(&duty.uid) && !duty.node.contains('/'));
        *self.duties.lock() = Some(duties);
        let _ = self.letters.try_send(None);
    }

    pub fn deliver(&self, from: &str, packet: pb::Packet) {
        if packet.frame.len() <= LARGEST_PACKET {
            let _ = self.letters.try_send(Some((from.to_owned(), packet)));
        }
    }
}

/// Stores and serves copies for ever.
pub fn keep(
    copies: &Copies,
    mail: Receiver<CopyMessage>,
    directory: PathBuf,
    status: &tokio::sync::watch::Sender<pb::AgentStatus>,
    route: impl Fn(&str, pb::Packet),
) {
    let mut copy_store = CopyStore { directory, duties: Vec::new(), arriving: HashMap::new() };
    for message in mail {
        let duties =
            copies.duties.lock().take().filter(|duties| *duties != copy_store.duties || duties.is_empty());
        let mut has_changed = duties.map(|duties| copy_store.assign(duties)).is_some();
        if let Some((from, packet)) = message
            && let Ok(frame) = pb::Frame::decode(packet.frame)
        {
            let to = frame.from.clone();
            match copy_store.answer(&packet.uid, &from, frame, &mut has_changed) {
                Ok(None) => {}
                Ok(body) => {
                    let frame = pb::Frame { to, body, ..Default::default() }.encode_to_vec().into();
                    route(
                        &from,
                        pb::Packet { uid: packet.uid, sent_at: clock::now(), frame, ..Default::default() },
                    );
                }
                Err(error) => tracing::warn!("cannot use the copy of the checkpoint of {from}: {error}"),
            }
        }
        if has_changed {
            let held = copy_store.held();
            status.send_if_modified(|status| std::mem::replace(&mut status.copies, held.clone()) != held);
        }
    }
}

struct CopyStore {
    directory: PathBuf,
    duties: Vec<pb::CopyDuty>,
    /// The key is the deployment's uid and the sending node.
    arriving: HashMap<(String, String), Arrival>,
}

struct Arrival {
    id: u64,
    file: File,
    received: u64,
    crc32: crc32fast::Hasher,
}

/// Returns each file in a directory, with the parts of its name before and after the first dot.
fn files(directory: &Path) -> impl Iterator<Item = (PathBuf, String, String)> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        let (epoch, node) = name.split_once('.').unwrap_or((&name, ""));
        (entry.path(), epoch.to_owned(), node.to_owned())
    })
}

impl CopyStore {
    fn duty(&self, uid: &str, node: &str) -> Option<&pb::CopyDuty> {
        self.duties.iter().find(|duty| duty.uid == uid && duty.node == node)
    }

    fn assign(&mut self, duties: Vec<pb::CopyDuty>) {
        self.arriving
            .retain(|(uid, node), _| duties.iter().any(|duty| (&duty.uid, &duty.node) == (uid, node)));
        self.duties = duties;
        for (directory, uid, _) in files(&self.directory) {
            let unwanted = files(&directory).filter(|(_, _, node)| self.duty(&uid, node).is_none());
            unwanted.for_each(|(path, ..)| drop(fs::remove_file(path)));
            let _ = fs::remove_dir(directory);
        }
    }

    /// Returns the epoch and the path of a node's newest whole copy.
    fn find(&self, uid: &str, node: &str) -> Option<(u64, PathBuf)> {
        let own = files(&self.directory.join(uid)).filter(|(_, _, name)| name == node);
        own.filter_map(|(path, epoch, _)| Some((epoch.parse().ok()?, path))).max()
    }

    fn held(&self) -> Vec<pb::HeldCopy> {
        let held = |pb::CopyDuty { uid, node, .. }: &pb::CopyDuty| {
            Some(pb::HeldCopy { epoch: self.find(uid, node)?.0, uid: uid.clone(), node: node.clone() })
        };
        self.duties.iter().filter_map(held).collect()
    }

    /// Stores or reads a chunk. A node that the assignment does not allow to do so gets no answer.
    fn answer(
        &mut self,
        uid: &str,
        from: &str,
        frame: pb::Frame,
        has_changed: &mut bool,
    ) -> io::Result<Option<Body>> {
        Ok(match frame.body {
            Some(Body::Chunk(chunk))
                if self
                    .duty(uid, from)
                    .is_some_and(|duty| !duty.frozen && chunk.replaced_at >= duty.replaced_at) =>
            {
                let stored = self.store(uid, from, frame.epoch, &chunk);
                let ack =
                    stored.inspect_err(|_| drop(self.arriving.remove(&(uid.to_owned(), from.to_owned()))))?;
                *has_changed |= ack.received_bytes == chunk.total_bytes;
                Some(Body::ChunkAck(ack))
            }
            Some(Body::ChunkAck(ack))
                if self
                    .duty(uid, &frame.to)
                    .is_some_and(|duty| duty.readers.iter().any(|reader| reader == from)) =>
            {
                Some(Body::Chunk(self.read(uid, &frame.to, ack.received_bytes)?))
            }
            _ => None,
        })
    }

    fn store(&mut self, uid: &str, node: &str, epoch: u64, chunk: &pb::Chunk) -> io::Result<pb::ChunkAck> {
        let (directory, key) = (self.directory.join(uid), (uid.to_owned(), node.to_owned()));
        let partial = directory.join(format!("partial.{node}"));
        if self.arriving.get(&key).is_none_or(|arrival| arrival.id != chunk.move_id) {
            private::create_directory(&directory)?;
            let mut file = private::create(&partial)?;
            file.write_all(&chunk.total_crc32.to_le_bytes())?;
            self.arriving.insert(
                key.clone(),
                Arrival { id: chunk.move_id, file, received: 0, crc32: Default::default() },
            );
        }
        let arrival = self.arriving.get_mut(&key).ok_or(io::ErrorKind::NotFound)?;
        let end = chunk.offset.saturating_add(chunk.data.len() as u64);
        if end > chunk.total_bytes.min(LARGEST_SNAPSHOT) {
            return Err(io::Error::other("it is larger than it says, or than 1 GiB"));
        }
        let fits = chunk.offset == arrival.received
            && !chunk.data.is_empty()
            && crc32fast::hash(&chunk.data) == chunk.crc32;
        if fits {
            arrival.file.write_all(&chunk.data)?;
            arrival.crc32.update(&chunk.data);
            arrival.received = end;
        }
        // The sender asks with an empty chunk when it hears of no progress.
        let rewind = chunk.data.is_empty() && chunk.offset > arrival.received;
        let ack = pb::ChunkAck { move_id: chunk.move_id, received_bytes: arrival.received, rewind };
        if fits && end == chunk.total_bytes {
            if arrival.crc32.clone().finalize() != chunk.total_crc32 {
                return Err(io::Error::other("it arrived with the wrong checksum"));
            }
            arrival.file.sync_all()?;
            let whole = directory.join(format!("{epoch}.{node}"));
            fs::rename(partial, &whole)?;
            let older = files(&directory).filter(|(path, _, name)| name == node && *path != whole);
            older.for_each(|(path, ..)| drop(fs::remove_file(path)));
            sealed::sync(&directory).and_then(|()| sealed::sync(&whole))?;
        }
        Ok(ack)
    }

    /// Reads a chunk of a node's copy. The chunk is empty if there is no copy.
    fn read(&self, uid: &str, node: &str, offset: u64) -> io::Result<pb::Chunk> {
        let Some((_, path)) = self.find(uid, node) else { return Ok(pb::Chunk::default()) };
        let (file, mut header) = (File::open(path)?, [0; HEADER_BYTES as usize]);
        file.read_exact_at(&mut header, 0)?;
        let total_bytes = file.metadata()?.len() - HEADER_BYTES;
        let offset = offset.min(total_bytes);
        let mut data = vec![0; (total_bytes - offset).min(PIECE_BYTES) as usize];
        file.read_exact_at(&mut data, HEADER_BYTES + offset)?;
        let (crc32, total_crc32) = (crc32fast::hash(&data), u32::from_le_bytes(header));
        Ok(pb::Chunk { offset, data: data.into(), crc32, total_bytes, total_crc32, ..Default::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_node_writes_a_copy_and_only_its_readers_read_it() {
        let directory = tempfile::tempdir().unwrap();
        let mut copy_store =
            CopyStore { directory: directory.path().into(), duties: Vec::new(), arriving: HashMap::new() };
        let duty = pb::CopyDuty {
            uid: "u".into(),
            node: "a.1".into(),
            readers: vec!["b".into()],
            ..Default::default()
        };
        let put = |copy_store: &mut CopyStore, from, data: &'static [u8]| {
            let (crc32, total_bytes) = (crc32fast::hash(data), data.len() as u64);
            let chunk = pb::Chunk {
                move_id: crc32.into(),
                data: data.into(),
                crc32,
                total_bytes,
                total_crc32: crc32,
                ..Default::default()
            };
            let frame =
                pb::Frame { epoch: total_bytes, body: Some(Body::Chunk(chunk)), ..Default::default() };
            copy_store.answer("u", from, frame, &mut false).unwrap().is_some()
        };
        let get = |copy_store: &mut CopyStore, from| {
            let frame = pb::Frame {
                to: "a.1".into(),
                body: Some(Body::ChunkAck(Default::default())),
                ..Default::default()
            };
            let Some(Body::Chunk(chunk)) = copy_store.answer("u", from, frame, &mut false).unwrap() else {
                return None;
            };
            Some(chunk.data)
        };
        copy_store.assign(vec![duty.clone()]);
        assert!(
            put(&mut copy_store, "a.1", b"earlier")
                && put(&mut copy_store, "a.1", b"later")
                && !put(&mut copy_store, "b", b"forged")
        );
        copy_store.assign(vec![pb::CopyDuty { frozen: true, ..duty.clone() }]);
        assert!(!put(&mut copy_store, "a.1", b"replaced"));
        copy_store.assign(vec![pb::CopyDuty { replaced_at: 1, ..duty.clone() }]);
        assert!(!put(&mut copy_store, "a.1", b"unaware"));
        assert_eq!(
            (get(&mut copy_store, "b"), get(&mut copy_store, "c"), copy_store.held()[0].epoch),
            (Some("later".into()), None, 5)
        );
        copy_store.assign(Vec::new());
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    }
}
