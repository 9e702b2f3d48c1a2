//! Makes records.

use crate::{
    RawField, Record, Value, buffers,
    raw::RawFields,
    words::{self, WORD},
};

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
/// A builder writes straight into the buffer that its record will keep.
pub struct RecordBuilder {
    buffer: Box<[u8]>,
    length: usize,
}

impl RecordBuilder {
    #[inline(always)]
    pub fn new(capacity: usize) -> RecordBuilder {
        let mut builder = RecordBuilder { buffer: buffers::take(capacity), length: 0 };
        builder.put_byte(BEGIN_MAP);
        builder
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
            Value::Null => self.put_byte(NULL),
            Value::Bool(value) => self.put_byte(FALSE + u8::from(value)),
            Value::Integer(number @ 0..) => self.put_head(POSITIVE, number as u64),
            Value::Integer(number) => self.put_head(NEGATIVE, !number as u64),
            Value::Float(number) => self.put_wide(FLOAT, number.to_bits(), 8),
            Value::Text(text) => self.put_text(text.as_bytes(), text.len()),
            Value::Json(text) => {
                self.put_head(TAG, EMBEDDED_JSON);
                self.put_head(BYTES, text.len() as u64);
                self.put_bytes(text.as_bytes(), text.len());
            }
        }
    }

    /// Writes the first `length` bytes, which must be UTF-8.
    #[inline(always)]
    pub(crate) fn put_text(&mut self, bytes: &[u8], length: usize) {
        self.put_head(TEXT, length as u64);
        self.put_bytes(bytes, length);
    }

    /// Writes the start of a CBOR item in its shortest form.
    #[inline(always)]
    fn put_head(&mut self, major_type: u8, argument: u64) {
        if argument < 24 {
            return self.put_byte(major_type | argument as u8);
        }
        let size = u8::from(argument > 0xff) + u8::from(argument > 0xffff) + u8::from(argument > 0xffff_ffff);
        self.put_wide(major_type | (24 + size), argument, 1 << size);
    }

    #[inline(always)]
    fn put_wide(&mut self, first: u8, argument: u64, width: usize) {
        let room = self.room(9);
        room[0] = first;
        room[1..].copy_from_slice(&(argument << (64 - 8 * width)).to_be_bytes());
        self.length += 1 + width;
    }

    #[inline(always)]
    fn put_byte(&mut self, byte: u8) {
        self.room(1)[0] = byte;
        self.length += 1;
    }

    /// Writes the first `length` bytes as they are. It is quickest if more follow them.
    #[inline(always)]
    pub(crate) fn put_bytes(&mut self, bytes: &[u8], length: usize) {
        match bytes.first_chunk::<{ 2 * WORD }>() {
            Some(words) if length <= 2 * WORD => self.room(2 * WORD).copy_from_slice(words),
            _ => words::copy(&bytes[..length], self.room(length)),
        }
        self.length += length;
    }

    /// Returns the next `bytes` of the buffer.
    #[inline(always)]
    fn room(&mut self, bytes: usize) -> &mut [u8] {
        let end = self.length + bytes;
        if end > self.buffer.len() {
            self.buffer = buffers::resize(std::mem::take(&mut self.buffer), self.length, end + end / 2);
        }
        &mut self.buffer[self.length..end]
    }

    pub(crate) fn has(&self, name: &[u8]) -> bool {
        RawFields(&self.buffer[1..self.length]).any(|field| field.name == name)
    }

    /// `name` must be UTF-8, and `value` is a [`RawField::value`].
    #[inline(always)]
    pub fn push_raw(&mut self, name: &[u8], value: &[u8]) {
        self.put_text(name, name.len());
        self.put_bytes(value, value.len());
    }

    #[inline(always)]
    pub fn copy(&mut self, field: RawField) {
        self.put_bytes(field.whole, field.whole.len());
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
                self.put_bytes(&record.buffer[start..], end - start);
                edit(self, choice)?;
                start = end + field.whole.len();
            }
            end += field.whole.len();
        }
        self.put_bytes(&record.buffer[start..], end - start);
        Ok(())
    }

    #[inline]
    pub fn copy_all(&mut self, record: &Record) {
        if record.bytes().last() == Some(&crate::nested::END_OF_REVEALED) {
            return record.raw_fields().for_each(|field| self.copy(field));
        }
        self.put_bytes(&record.buffer[1..], record.length.saturating_sub(2));
    }

    pub(crate) fn end_map(&mut self) {
        self.put_byte(END);
    }

    #[inline(always)]
    pub fn finish(self) -> Record {
        self.finish_with(END)
    }

    #[inline(always)]
    pub(crate) fn finish_with(mut self, last: u8) -> Record {
        self.put_byte(last);
        let RecordBuilder { mut buffer, length } = self;
        if buffers::is_wasteful(&buffer, length) {
            buffer = buffers::resize(buffer, length, length);
        }
        Record { buffer, length }
    }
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
            assert!(record.bytes() == general.into_writer(), "{number}");
            assert!(record.fields().map(|(_, value)| value).eq(values), "{number}");
        }
    }
}
