//! A run is a file of entries in the order of their keys' hashes. It takes no memory, however large it is.
//!
//! Its hashes are divided evenly into buckets. It starts with a directory that has 64 bytes for each: the offset,
//! length and CRC-32 of the bucket's entries, a Bloom filter of its keys, and a CRC-32 of all that. So one small
//! read tells that a key is absent, and a second finds one that is there.

use std::{
    io,
    ops::{Range, RangeInclusive},
};

use bytes::{Buf, BufMut};
use weir_model::pipeline::replicas::KEY_GROUPS;
use weir_operators::api::state::GROUP_BITS;
use weir_proto::v1 as pb;

use super::files::{Files, StateFile};

const SLOT_BYTES: usize = 64;
const FILTER_BYTES: usize = 44;
const FILTER_PROBES: u32 = 5;
/// A bucket has about this many entries, or this many bytes if that is fewer.
const BUCKET_ENTRIES: u64 = 32;
const BUCKET_BYTES: u64 = 2048;
const GROUP_SHIFT: u32 = u64::BITS - GROUP_BITS;

/// The groups must not be empty.
pub fn hashes_of(groups: &Range<u32>) -> RangeInclusive<u64> {
    u64::from(groups.start) << GROUP_SHIFT..=(u64::from(groups.end) << GROUP_SHIFT).wrapping_sub(1)
}

pub fn groups_of(message: Option<pb::KeyGroups>) -> io::Result<Range<u32>> {
    let groups = message.map(|groups| groups.start..groups.end);
    groups
        .filter(|own| !own.is_empty() && own.end <= KEY_GROUPS)
        .ok_or_else(|| io::Error::other("a layer has no keys"))
}

pub fn to_message(groups: &Range<u32>) -> Option<pb::KeyGroups> {
    Some(pb::KeyGroups { start: groups.start, end: groups.end })
}

fn filter_bits(hash: u64) -> impl Iterator<Item = (usize, u8)> {
    let mixed = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bit = move |probe: u32| ((mixed >> (4 + 12 * probe) & 0xfff) as usize * 8 * FILTER_BYTES) >> 12;
    (0..FILTER_PROBES).map(bit).map(|bit| (bit / 8, 1 << (bit % 8)))
}

struct Bucket<'a> {
    offset: u64,
    length: usize,
    crc32: u32,
    filter: &'a [u8],
}

fn buckets(directory: &[u8]) -> impl Iterator<Item = Bucket<'_>> + Clone {
    directory.chunks_exact(SLOT_BYTES).map(|mut slot| {
        let (offset, length, crc32) = (slot.get_u64_le(), slot.get_u32_le() as usize, slot.get_u32_le());
        Bucket { offset, length, crc32, filter: &slot[..FILTER_BYTES] }
    })
}

fn is_sound(directory: &[u8]) -> bool {
    let is_sound =
        |slot: &[u8]| slot[SLOT_BYTES - 4..] == crc32fast::hash(&slot[..SLOT_BYTES - 4]).to_le_bytes();
    directory.chunks_exact(SLOT_BYTES).all(is_sound)
}

pub struct Run {
    pub file: StateFile,
    pub groups: Range<u32>,
    buckets: u64,
    pub length: u64,
    pub entries: u64,
}

impl Run {
    pub fn open(layer: &pb::Layer, files: &Files) -> io::Result<Run> {
        let (file, groups) = (files.open(layer.id)?, groups_of(layer.divided)?);
        if !file.has(layer.length) || layer.buckets > layer.length / SLOT_BYTES as u64 {
            file.read_at(&mut [], 0, |_| false)?;
        }
        Ok(Run { file, groups, buckets: layer.buckets, length: layer.length, entries: layer.entries })
    }

    pub fn to_message(&self) -> pb::Layer {
        let Run { buckets, length, entries, .. } = *self;
        pb::Layer {
            id: self.file.id.id,
            length,
            buckets,
            entries,
            divided: to_message(&self.groups),
            ..Default::default()
        }
    }

    fn bucket_of(&self, hash: u64) -> u64 {
        let within = hash.saturating_sub(*hashes_of(&self.groups).start()) / self.groups.len() as u64;
        (((u128::from(within) * u128::from(self.buckets)) >> GROUP_SHIFT) as u64).min(self.buckets - 1)
    }

    /// For the bucket after the last, this wraps to the hash after the run's.
    fn first_hash(&self, bucket: u64) -> u64 {
        let within = (u128::from(bucket) << GROUP_SHIFT).div_ceil(self.buckets.into()) as u64;
        hashes_of(&self.groups).start().wrapping_add(within.wrapping_mul(self.groups.len() as u64))
    }

    /// Reads the bucket of a hash into `entries`, or leaves that empty if the run cannot have the hash.
    pub fn read_bucket(&self, hash: u64, entries: &mut Vec<u8>) -> io::Result<()> {
        let mut slot = [0; SLOT_BYTES];
        self.file.read_at(&mut slot, self.bucket_of(hash) * SLOT_BYTES as u64, is_sound)?;
        entries.clear();
        match buckets(&slot).all(|bucket| filter_bits(hash).all(|(byte, bit)| bucket.filter[byte] & bit != 0))
        {
            true => self.read_entries(&slot, entries),
            false => Ok(()),
        }
    }

    /// Returns the entries of all buckets that these hashes fall into.
    pub fn read_range(&self, hashes: &RangeInclusive<u64>) -> io::Result<Vec<u8>> {
        let [first, last] = [hashes.start(), hashes.end()].map(|hash| self.bucket_of(*hash));
        let (mut directory, mut entries) = (vec![0; (last + 1 - first) as usize * SLOT_BYTES], Vec::new());
        self.file.read_at(&mut directory, first * SLOT_BYTES as u64, is_sound)?;
        self.read_entries(&directory, &mut entries).map(|()| entries)
    }

    fn read_entries(&self, directory: &[u8], entries: &mut Vec<u8>) -> io::Result<()> {
        let all = buckets(directory);
        let length = all.clone().map(|bucket| bucket.length).sum::<usize>().min(self.length as usize);
        entries.resize(length, 0);
        let is_sound = |mut rest: &[u8]| {
            all.clone().all(|bucket| {
                rest.split_off(..bucket.length).is_some_and(|own| crc32fast::hash(own) == bucket.crc32)
            })
        };
        self.file.read_at(entries, all.clone().next().map_or(0, |first| first.offset), is_sound)
    }
}

/// Writes a run, a few buckets at a time.
pub struct Writer {
    pub run: Run,
    next_bucket: u64,
    buckets_a_step: u64,
}

impl Writer {
    /// `entries` and `bytes` are estimates. Each step takes in about `step_bytes`.
    pub fn new(file: StateFile, groups: Range<u32>, [entries, bytes]: [u64; 2], step_bytes: u64) -> Writer {
        let buckets = (entries / BUCKET_ENTRIES).max((bytes / BUCKET_BYTES).min(entries)).max(1);
        let run = Run { file, groups, buckets, length: buckets * SLOT_BYTES as u64, entries: 0 };
        Writer { run, next_bucket: 0, buckets_a_step: (buckets * step_bytes / bytes.max(1)).max(1) }
    }

    fn next_buckets(&self) -> Range<u64> {
        self.next_bucket..self.run.buckets.min(self.next_bucket + self.buckets_a_step)
    }

    /// Returns the hashes whose entries the next step needs, or `None` once the run is whole.
    pub fn next_hashes(&self) -> Option<RangeInclusive<u64>> {
        let buckets = Some(self.next_buckets()).filter(|buckets| !buckets.is_empty())?;
        Some(self.run.first_hash(buckets.start)..=self.run.first_hash(buckets.end).wrapping_sub(1))
    }

    /// Writes those entries, which come in the order of their hashes.
    pub fn step(&mut self, mut entries: &[(u64, &[u8])]) -> io::Result<()> {
        let (mut directory, mut data, buckets, count) =
            (Vec::new(), Vec::new(), self.next_buckets(), entries.len());
        for bucket in buckets.clone() {
            let (start, last, mut filter) =
                (data.len(), self.run.first_hash(bucket + 1).wrapping_sub(1), [0; FILTER_BYTES]);
            while let Some(((hash, entry), rest)) =
                entries.split_first().filter(|((hash, _), _)| *hash <= last)
            {
                filter_bits(*hash).for_each(|(byte, bit)| filter[byte] |= bit);
                data.extend_from_slice(entry);
                entries = rest;
            }
            directory.put_u64_le(self.run.length + start as u64);
            directory.put_u32_le((data.len() - start) as u32);
            directory.put_u32_le(crc32fast::hash(&data[start..]));
            directory.put_slice(&filter);
            directory.put_u32_le(crc32fast::hash(&directory[directory.len() + 4 - SLOT_BYTES..]));
        }
        self.run.file.write_at(&data, self.run.length)?;
        self.run.file.write_at(&directory, buckets.start * SLOT_BYTES as u64)?;
        (self.run.length, self.run.entries) =
            (self.run.length + data.len() as u64, self.run.entries + count as u64);
        self.next_bucket = buckets.end;
        Ok(())
    }
}
