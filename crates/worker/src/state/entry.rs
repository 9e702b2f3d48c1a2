//! How a log or a run stores one entry: a byte with its table and flags, its key, its times and its value.

use prost::encoding::{decode_varint, encode_varint};
use weir_operators::api::state::{Entry, TABLES};

const TABLE: u8 = 0x0f;
const REMOVED: u8 = 0x10;
const TOUCHED: u8 = 0x20;
const ALARM: u8 = 0x40;

pub struct Stored<'a> {
    pub entry: Entry<'a>,
    /// The entry says that the key has no value, whatever older layers say.
    pub is_removed: bool,
    pub bytes: &'a [u8],
}

pub fn write(Entry { table, key, touched_at, alarm, value }: Entry, is_removed: bool, out: &mut Vec<u8>) {
    let flags = [(is_removed, REMOVED), (touched_at != 0, TOUCHED), (alarm.is_some(), ALARM)];
    out.push(
        flags.into_iter().filter(|(is_set, _)| *is_set).fold(table as u8, |byte, (_, flag)| byte | flag),
    );
    encode_varint(key.len() as u64, out);
    out.extend_from_slice(key);
    for time in (touched_at != 0).then_some(touched_at).into_iter().chain(alarm) {
        encode_varint(time as u64, out);
    }
    encode_varint(value.len() as u64, out);
    out.extend_from_slice(value);
}

#[inline(always)]
fn delimited<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = decode_varint(rest).ok()?;
    rest.split_off(..usize::try_from(length).ok()?)
}

/// Reads the next entry, or returns `None` if there is no whole one.
#[inline(always)]
pub fn read<'a>(rest: &mut &'a [u8]) -> Option<Stored<'a>> {
    let (start, flags) = (*rest, *rest.split_off_first()?);
    let (table, key) = (usize::from(flags & TABLE), delimited(rest)?);
    let mut time = |flag| {
        if flags & flag == 0 { Some(None) } else { decode_varint(rest).ok().map(|time| Some(time as i64)) }
    };
    let (touched_at, alarm) = (time(TOUCHED)?.unwrap_or_default(), time(ALARM)?);
    let entry = Entry { table, key, touched_at, alarm, value: delimited(rest)? };
    (table < TABLES).then(|| Stored {
        entry,
        is_removed: flags & REMOVED != 0,
        bytes: &start[..start.len() - rest.len()],
    })
}

pub fn all(mut rest: &[u8]) -> impl Iterator<Item = Stored<'_>> {
    std::iter::from_fn(move || read(&mut rest))
}

impl Stored<'_> {
    #[inline(always)]
    pub fn is(&self, table: usize, key: &[u8]) -> bool {
        self.entry.table == table && self.entry.key == key
    }
}
