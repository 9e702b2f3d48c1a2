//! Fills a store from state of another layout: that of other settings, or of snapshot format 2.

use anyhow::{Context, anyhow, ensure};
use prost::{
    Message,
    encoding::{self, WireType},
};

use super::Kept;
use crate::api::{
    clock::Nanos,
    state::{END_OF_FIELD, Entry, State},
};

/// Adds a key that the store does not have.
pub fn add(
    store: &State,
    table: usize,
    key: &[u8],
    value: &impl Kept,
    touched_at: Nanos,
) -> anyhow::Result<()> {
    let mut store = store.lock();
    store.put(Entry { table, key, touched_at, alarm: value.alarm(), value: &value.encode_to_vec() }, true);
    store.make_room().map_err(|error| anyhow!(error))
}

/// Copies every key into an empty store, with `change` applied to its value.
pub fn rewrite<T: Kept>([from, to]: [&State; 2], change: impl Fn(&mut T)) -> anyhow::Result<()> {
    let mut next = Some(0);
    while let Some(start) = next {
        let mut slice = Vec::new();
        let keep =
            &mut |entry: Entry| slice.push((entry.key.to_vec(), T::decode(entry.value), entry.touched_at));
        next = from.lock().scan(start, keep).map_err(|error| anyhow!(error))?;
        for (key, value, touched_at) in slice {
            let mut value = value?;
            change(&mut value);
            add(to, 0, &key, &value, touched_at)?;
        }
    }
    Ok(())
}

/// In format 2, each key is one of these followed by its value. Both are length-delimited.
#[derive(Message)]
struct Header {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(int64, tag = "2")]
    touched_at: Nanos,
}

/// Reads a table of format 2 into the store, and shows `each` its values.
pub fn upgrade<T: Kept>(
    mut state: &[u8],
    store: &State,
    table: usize,
    mut each: impl FnMut(&T),
) -> anyhow::Result<()> {
    while !state.is_empty() {
        let Header { key, touched_at } = Header::decode_length_delimited(&mut state)?;
        let value = T::decode_length_delimited(&mut state)?;
        each(&value);
        add_once(store, table, &key, &value, touched_at)?;
    }
    Ok(())
}

fn add_once(
    store: &State,
    table: usize,
    key: &[u8],
    value: &impl Kept,
    touched_at: Nanos,
) -> anyhow::Result<()> {
    let mut is_known = false;
    store.lock().get(table, key, &mut |_| is_known = true).map_err(|error| anyhow!(error))?;
    ensure!(!is_known, "it has a key twice");
    add(store, table, key, value, touched_at)
}

/// In format 2, `running-count` and `window-average` have a string with tag 1 for each key, and then these.
#[derive(Message)]
struct Columns {
    #[prost(uint64, repeated, tag = "2")]
    counts: Vec<u64>,
    #[prost(double, repeated, tag = "3")]
    sums: Vec<f64>,
    #[prost(bytes = "vec", tag = "4")]
    priorities: Vec<u8>,
}

fn next_key<'a>(rest: &mut &'a [u8]) -> anyhow::Result<Option<&'a [u8]>> {
    let Some(after) = rest.strip_prefix(&[1 << 3 | WireType::LengthDelimited as u8]) else { return Ok(None) };
    *rest = after;
    let length = usize::try_from(encoding::decode_varint(rest)?)?;
    rest.split_off(..length).context("a key is cut short").map(Some)
}

/// Reads such columns into the store. `value` gets a key's count, sums and priority.
pub fn upgrade_columns<T: Kept>(
    state: &[u8],
    store: &State,
    value: impl Fn(u64, &[f64], u8) -> T,
) -> anyhow::Result<()> {
    let (mut rest, mut rows) = (state, 0);
    while next_key(&mut rest)?.is_some() {
        rows += 1;
    }
    let Columns { counts, sums, priorities } = Columns::decode(rest)?;
    let width = sums.len().checked_div(rows).unwrap_or_default();
    ensure!(
        [counts.len(), priorities.len(), sums.len()] == [rows, rows, rows * width],
        "its columns differ in length"
    );
    rest = state;
    for (row, count) in counts.into_iter().enumerate() {
        let key = [next_key(&mut rest)?.unwrap_or_default(), &[END_OF_FIELD]].concat();
        // A key with no count had been forgotten.
        if count > 0 {
            add_once(store, 0, &key, &value(count, &sums[row * width..][..width], priorities[row]), 0)?;
        }
    }
    Ok(())
}
