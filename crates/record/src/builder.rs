//! Makes records. Small ones lie side by side in shared blocks, which spares each an allocation.

use std::cell::{Cell, RefCell};

use bytes::BytesMut;

use crate::{RawField, Record, Value, raw::RawFields, words};

/// This is IANA's CBOR tag for embedded JSON.
const EMBEDDED_JSON: u64 = 262;
// These are the first bytes of CBOR's items, from RFC 8949. They are written here to be inlined.
const POSITIVE: u8 = 0x00;
const NEGATIVE: u8 = 0x20;
const BYTES: u8 = 0x40;
const TEXT: u8 = 0x60;
const BEGIN_MAP: u8 = 0xbf;
const TAG: u8 = 0xc0;
const FALSE: u8 = 0xf4;
const NULL: u8 = 0xf6;
const FLOAT: u8 = 0xfb;
const END: u8 = 0xff;
/// A block lives as long as any record in it, so what is kept for long is [`Record::detached`].
const BLOCK_BYTES: usize = 4096;

thread_local! {
    static BLOCK: RefCell<BytesMut> = RefCell::default();
    static SPARE_DRAFT: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Records that are made for different purposes live for different times, so each purpose has its own block.
#[derive(Default)]
pub struct Block(BytesMut);

impl Block {
    /// Returns a copy that lies beside the others that were made here. A large record gets memory of its own.
    pub fn copy(&mut self, record: &Record) -> Record {
        if record.0.len() > BLOCK_BYTES / 4 {
            Record(record.detached())
        } else {
            store(&mut self.0, &record.0)
        }
    }

    /// Puts the records that this thread makes during `work` into this block and its successors.
    pub fn use_for<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let earlier = BLOCK.replace(std::mem::take(&mut self.0));
        let outcome = work();
        self.0 = BLOCK.replace(earlier);
        outcome
    }
}

pub struct RecordBuilder(Vec<u8>);

impl RecordBuilder {
    #[inline]
    pub fn new(capacity: usize) -> RecordBuilder {
        let mut draft = SPARE_DRAFT.take();
        draft.reserve(capacity);
        draft.push(BEGIN_MAP);
        RecordBuilder(draft)
    }

    /// The caller must make sure that names differ.
    #[inline(always)]
    pub fn push(&mut self, name: &str, value: Value) {
        self.put_text(name.as_bytes(), name.len());
        self.put(value);
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, value: Value) {
        match value {
            Value::Null => self.0.push(NULL),
            Value::Bool(value) => self.0.push(FALSE + u8::from(value)),
            Value::Integer(number @ 0..) => self.put_head(POSITIVE, number as u64),
            Value::Integer(number) => self.put_head(NEGATIVE, !number as u64),
            Value::Float(number) => self.put_wide(FLOAT, number.to_bits(), 8),
            Value::Text(text) => self.put_text(text.as_bytes(), text.len()),
            Value::Json(text) => {
                self.put_head(TAG, EMBEDDED_JSON);
                self.put_head(BYTES, text.len() as u64);
                self.0.extend_from_slice(text.as_bytes());
            }
        }
    }

    /// Writes the first `length` bytes, which must be UTF-8.
    #[inline(always)]
    pub(crate) fn put_text(&mut self, bytes: &[u8], length: usize) {
        self.put_head(TEXT, length as u64);
        words::append(bytes, length, &mut self.0);
    }

    /// Writes the start of a CBOR item in its shortest form.
    #[inline(always)]
    fn put_head(&mut self, major_type: u8, argument: u64) {
        let size: u8 = match argument {
            ..24 => return self.0.push(major_type | argument as u8),
            24..0x100 => 0,
            0x100..0x1_0000 => 1,
            0x1_0000..0x1_0000_0000 => 2,
            _ => 3,
        };
        self.put_wide(major_type | (24 + size), argument, 1 << size);
    }

    #[inline(always)]
    fn put_wide(&mut self, first: u8, argument: u64, width: usize) {
        let end = self.0.len() + 1 + width;
        self.0.push(first);
        self.0.extend_from_slice(&(argument << (64 - 8 * width)).to_be_bytes());
        self.0.truncate(end);
    }

    pub(crate) fn has(&self, name: &[u8]) -> bool {
        RawFields(&self.0[1..]).any(|field| field.name == name)
    }

    /// `name` must be UTF-8, and `value` is a [`RawField::value`].
    #[inline(always)]
    pub fn push_raw(&mut self, name: &[u8], value: &[u8]) {
        self.put_text(name, name.len());
        self.0.extend_from_slice(value);
    }

    #[inline]
    pub fn copy(&mut self, field: RawField) {
        self.0.extend_from_slice(field.whole);
    }

    /// Copies a record's fields, but lets `edit` deal with each one for which `choose` has a choice.
    #[inline]
    pub fn copy_except<T, E>(
        &mut self,
        record: &Record,
        choose: impl Fn(&RawField) -> Option<T>,
        mut edit: impl FnMut(&mut RecordBuilder, T) -> Result<(), E>,
    ) -> Result<(), E> {
        // Neighbouring fields are copied together.
        let (mut start, mut end) = (1, 1);
        for field in record.raw_fields() {
            if let Some(choice) = choose(&field) {
                self.0.extend_from_slice(&record.0[start..end]);
                edit(self, choice)?;
                start = end + field.whole.len();
            }
            end += field.whole.len();
        }
        self.0.extend_from_slice(record.0.get(start..end).unwrap_or_default());
        Ok(())
    }

    #[inline]
    pub fn copy_all(&mut self, record: &Record) {
        self.0.extend_from_slice(record.0.get(1..record.0.len().saturating_sub(1)).unwrap_or_default());
    }

    pub fn finish(mut self) -> Record {
        self.0.push(END);
        let mut draft = self.0;
        if draft.len() > BLOCK_BYTES / 4 {
            draft.shrink_to_fit();
            return Record(draft.into());
        }
        let record = BLOCK.with_borrow_mut(|block| store(block, &draft));
        draft.clear();
        SPARE_DRAFT.set(draft);
        record
    }
}

#[inline(always)]
fn store(block: &mut BytesMut, bytes: &[u8]) -> Record {
    if block.capacity() < bytes.len() {
        *block = BytesMut::with_capacity(BLOCK_BYTES);
    }
    block.extend_from_slice(bytes);
    Record(block.split().freeze())
}

#[cfg(test)]
mod tests {
    use minicbor::{Encoder, data::Tag};

    use super::*;

    #[test]
    fn its_bytes_are_those_of_a_general_encoder() {
        let edges = (0..63).flat_map(|bits| [(1 << bits) - 1, 1 << bits]).chain([23, 24, i64::MAX]);
        for number in edges.flat_map(|number: i64| [number, !number]) {
            let text = "x".repeat(number.unsigned_abs().min(70_000) as usize);
            let (float, is_odd) = (number as f64 / 3.0, number % 2 != 0);
            let values = [
                Value::Integer(number),
                Value::Float(float),
                Value::Text(&text),
                Value::Json(&text),
                Value::Bool(is_odd),
                Value::Null,
            ];
            let mut general = Encoder::new(Vec::new());
            general
                .begin_map()
                .unwrap()
                .str("a")
                .unwrap()
                .i64(number)
                .unwrap()
                .str("b")
                .unwrap()
                .f64(float)
                .unwrap();
            general.str("c").unwrap().str(&text).unwrap().str("d").unwrap().tag(Tag::new(262)).unwrap();
            general.bytes(text.as_bytes()).unwrap().str("e").unwrap().bool(is_odd).unwrap();
            general.str("f").unwrap().null().unwrap().end().unwrap();
            let record: Record = ["a", "b", "c", "d", "e", "f"].into_iter().zip(values).collect();
            assert!(record.0 == general.into_writer(), "{number}");
            assert!(record.fields().map(|(_, value)| value).eq(values), "{number}");
        }
    }
}
