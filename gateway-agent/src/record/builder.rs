//! Makes records. Small ones lie side by side in shared blocks, which spares each an allocation.

use std::cell::{Cell, RefCell};

use bytes::BytesMut;
use minicbor::{Encoder, data::Tag};

use super::{RawField, Record, Value};

/// The IANA tag for embedded JSON.
const EMBEDDED_JSON: Tag = Tag::new(262);
/// A block lives as long as any record in it, so what is kept for long is [`Record::detached`].
const BLOCK_BYTES: usize = 4096;

thread_local! {
    static BLOCK: RefCell<BytesMut> = RefCell::default();
    static SPARE_DRAFT: Cell<Vec<u8>> = Cell::default();
}

pub struct RecordBuilder(Encoder<Vec<u8>>);

// Encoding into a vector cannot fail.
impl RecordBuilder {
    pub fn new(capacity: usize) -> RecordBuilder {
        let mut draft = SPARE_DRAFT.take();
        draft.reserve(capacity);
        let mut encoder = Encoder::new(draft);
        let _ = encoder.begin_map();
        RecordBuilder(encoder)
    }

    /// The caller sees to it that names differ.
    #[inline]
    pub fn push(&mut self, name: &str, value: Value) {
        let _ = self.0.str(name).and_then(|encoder| match value {
            Value::Null => encoder.null(),
            Value::Bool(value) => encoder.bool(value),
            Value::Integer(number) => encoder.i64(number),
            Value::Float(number) => encoder.f64(number),
            Value::Text(text) => encoder.str(text),
            Value::Json(text) => encoder.tag(EMBEDDED_JSON)?.bytes(text.as_bytes()),
        });
    }

    /// `value` is a [`RawField::value`].
    pub fn push_raw(&mut self, name: &str, value: &[u8]) {
        let _ = self.0.str(name);
        self.0.writer_mut().extend_from_slice(value);
    }

    pub fn copy(&mut self, field: RawField) {
        self.0.writer_mut().extend_from_slice(field.whole);
    }

    pub fn copy_all(&mut self, record: &Record) {
        self.0
            .writer_mut()
            .extend_from_slice(record.0.get(1..record.0.len().saturating_sub(1)).unwrap_or_default());
    }

    pub fn finish(mut self) -> Record {
        let _ = self.0.end();
        let mut draft = self.0.into_writer();
        if draft.len() > BLOCK_BYTES / 4 {
            draft.shrink_to_fit();
            return Record(draft.into());
        }
        let record = BLOCK.with_borrow_mut(|block| {
            if block.capacity() < draft.len() {
                *block = BytesMut::with_capacity(BLOCK_BYTES);
            }
            block.extend_from_slice(&draft);
            block.split().freeze()
        });
        draft.clear();
        SPARE_DRAFT.set(draft);
        Record(record)
    }
}
