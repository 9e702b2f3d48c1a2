//! A log of changes. It is in memory whole, and each checkpoint appends what is new to its file.
//!
//! It consists of blocks, each a length, a CRC-32 and entries. Its last bytes may be in the checkpoint itself.

use std::{io, ops::RangeInclusive};

use bytes::Buf;
use hashbrown::HashTable;
use weir_model::pipeline::replicas::KEY_GROUPS;
use weir_operators::api::state::{Entry, GROUP_BITS, key_group, key_hash};
use weir_proto::v1 as pb;

use super::{
    entry::{self, Stored},
    files::{Files, StateFile},
};

const HEADER_BYTES: usize = 8;
/// Less than this rides in the checkpoint, whose page has the room.
const LONGEST_TAIL: usize = 1536;

pub struct Log {
    pub id: u64,
    bytes: Vec<u8>,
    /// The last block has no header yet, and starts here.
    open_block: Option<usize>,
    /// For each key group, this has the bits of each key's hash that follow the group, and where its entry is.
    index: Vec<HashTable<(u32, u32)>>,
    pub entries: u64,
    /// This counts the bytes of the entries that no later one has replaced.
    pub live_bytes: u64,
    file: Option<StateFile>,
    written: usize,
}

fn digits(hash: u64) -> u32 {
    (hash << GROUP_BITS >> 32) as u32
}

fn spread(digits: u32) -> u64 {
    u64::from(digits).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn next_block<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, crc32) = (rest.try_get_u32_le().ok()?, rest.try_get_u32_le().ok()?);
    rest.split_off(..length as usize).filter(|block| !block.is_empty() && crc32fast::hash(block) == crc32)
}

fn is_sound(mut rest: &[u8]) -> bool {
    while !rest.is_empty() {
        if next_block(&mut rest).is_none() {
            return false;
        }
    }
    true
}

impl Log {
    pub fn new(id: u64) -> Log {
        let (bytes, index) = Default::default();
        Log { id, bytes, open_block: None, index, entries: 0, live_bytes: 0, file: None, written: 0 }
    }

    /// Reads what `layer` has beyond this log, which is an earlier form of it.
    pub fn follow(&mut self, layer: &pb::Layer, files: &Files) -> io::Result<()> {
        let (known, length) = (self.bytes.len(), layer.length as usize);
        if length > 0 && self.file.is_none() {
            self.file = Some(files.open(layer.id)?);
        }
        if let Some(file) = self.file.as_ref().filter(|_| length > known) {
            let wanted =
                if file.has(layer.length) && length < u32::MAX as usize { length - known } else { 1 };
            self.bytes.resize(known + wanted, 0);
            let read = file.read_at(&mut self.bytes[known..], known as u64, is_sound);
            read.inspect_err(|_| self.bytes.truncate(known))?;
        }
        let tail = layer.tail.get(known.saturating_sub(length)..).filter(|tail| is_sound(tail));
        self.bytes.extend_from_slice(tail.ok_or_else(|| io::Error::other("its log of changes is damaged"))?);
        let (bytes, mut end) = (std::mem::take(&mut self.bytes), known);
        while let Some(block) = next_block(&mut &bytes[end..]) {
            let mut offset = end + HEADER_BYTES;
            end = offset + block.len();
            for stored in entry::all(block) {
                self.note(&bytes, &stored, key_hash(stored.entry.key), offset);
                offset += stored.bytes.len();
            }
        }
        (self.bytes, self.written) = (bytes, length);
        Ok(())
    }

    fn note(
        &mut self,
        bytes: &[u8],
        Stored { entry: new, bytes: own, .. }: &Stored,
        hash: u64,
        offset: usize,
    ) {
        self.index.resize_with(KEY_GROUPS as usize, HashTable::new);
        let (table, digits) = (&mut self.index[key_group(hash) as usize], digits(hash));
        let at = |offset: u32| entry::read(&mut &bytes[offset as usize..]);
        let is_it = |(own, offset): &(u32, u32)| {
            *own == digits && at(*offset).is_some_and(|old| old.is(new.table, new.key))
        };
        self.live_bytes += own.len() as u64;
        match table.find_mut(spread(digits), is_it) {
            Some((_, old)) => {
                self.live_bytes -=
                    at(std::mem::replace(old, offset as u32)).map_or(0, |old| old.bytes.len() as u64)
            }
            None => {
                table.insert_unique(spread(digits), (digits, offset as u32), |(digits, _)| spread(*digits));
                self.entries += 1;
            }
        }
    }

    pub fn put(&mut self, entry: Entry, is_removed: bool, hash: u64) {
        let (mut bytes, most) = (std::mem::take(&mut self.bytes), entry.key.len() + entry.value.len() + 64);
        // Doubling would take far more of a small worker's memory than its log is allowed.
        if bytes.capacity() - bytes.len() < most {
            bytes.reserve_exact(most + bytes.len() / 4);
        }
        if self.open_block.is_none() {
            self.open_block = Some(bytes.len());
            bytes.extend_from_slice(&[0; HEADER_BYTES]);
        }
        let offset = bytes.len();
        entry::write(entry, is_removed, &mut bytes);
        self.note(&bytes, &Stored { entry, is_removed, bytes: &bytes[offset..] }, hash, offset);
        self.bytes = bytes;
    }

    fn at(&self, offset: u32) -> Option<Stored<'_>> {
        entry::read(&mut &self.bytes[offset as usize..])
    }

    pub fn get(&self, table: usize, key: &[u8], hash: u64) -> Option<Stored<'_>> {
        let (index, digits) = (self.index.get(key_group(hash) as usize)?, digits(hash));
        let candidates = index.iter_hash(spread(digits)).filter(|(own, _)| *own == digits);
        candidates.filter_map(|(_, offset)| self.at(*offset)).find(|stored| stored.is(table, key))
    }

    /// Visits the current entries whose hashes are in the range, in no order.
    pub fn each<'a>(&'a self, hashes: &RangeInclusive<u64>, mut visit: impl FnMut(u64, Stored<'a>)) {
        let (first, last) = (*hashes.start(), *hashes.end());
        let near = (key_group(first), digits(first))..=(key_group(last), digits(last));
        for (group, index) in (0..=key_group(last)).zip(&self.index).skip(key_group(first) as usize) {
            for stored in
                index.iter().filter(|own| near.contains(&(group, own.0))).filter_map(|own| self.at(own.1))
            {
                let hash = key_hash(stored.entry.key);
                if hashes.contains(&hash) {
                    visit(hash, stored);
                }
            }
        }
    }

    pub fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub fn memory_bytes(&self) -> u64 {
        self.bytes.capacity() as u64 + 16 * self.entries
    }

    pub fn has_file(&self) -> bool {
        self.written > 0
    }

    /// Returns whether writing the log anew would keep it in the checkpoint, and spare it a file.
    pub fn is_worth_rewriting(&self) -> bool {
        !self.has_file()
            && self.bytes.len() > LONGEST_TAIL
            && self.live_bytes as usize <= LONGEST_TAIL - HEADER_BYTES
    }

    /// Ends the last block, and appends to the file what the checkpoint has no room for. What cannot be written
    /// stays in the checkpoint.
    pub fn save(&mut self, files: &Files, has_twin: bool) {
        if let Some(start) = self.open_block.take() {
            let (header, block) = self.bytes[start..].split_at_mut(HEADER_BYTES);
            header.copy_from_slice(
                [block.len() as u32, crc32fast::hash(block)].map(u32::to_le_bytes).as_flattened(),
            );
            if self.bytes.len() - self.written > LONGEST_TAIL {
                self.file = self.file.take().or_else(|| files.create(self.id, has_twin).ok());
                let write = |file: &&StateFile| {
                    file.write_at(&self.bytes[self.written..], self.written as u64).is_ok()
                };
                self.written = self.file.as_ref().filter(write).map_or(self.written, |_| self.bytes.len());
            }
        }
    }

    pub fn to_message(&self) -> pb::Layer {
        let tail = self.bytes[self.written..].to_vec().into();
        pb::Layer { id: self.id, length: self.written as u64, tail, ..Default::default() }
    }
}
