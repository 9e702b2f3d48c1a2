//! Makes records. Small ones lie side by side in shared blocks, which spares each an allocation.

use std::cell::{Cell, RefCell};

use bytes::BytesMut;
use minicbor::{Encoder, data::Tag};

use crate::{RawField, Record, Value};

/// This is IANA's CBOR tag for embedded JSON.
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

    /// The caller must make sure that names differ.
    #[inline]
    pub fn push(&mut self, name: &str, value: Value) {
        self.push_text(name);
        let encoder = &mut self.0;
        let _ = match value {
            Value::Null => encoder.null(),
            Value::Bool(value) => encoder.bool(value),
            Value::Integer(number) => encoder.i64(number),
            Value::Float(number) => encoder.f64(number),
            Value::Text(text) => return self.push_text(text),
            Value::Json(text) => {
                encoder.tag(EMBEDDED_JSON).and_then(|encoder| encoder.bytes(text.as_bytes()))
            }
        };
    }

    #[inline(always)]
    fn push_text(&mut self, text: &str) {
        // Short text has its length in its first byte.
        if text.len() < 24 {
            self.0.writer_mut().push(0x60 + text.len() as u8);
            self.0.writer_mut().extend_from_slice(text.as_bytes());
        } else {
            let _ = self.0.str(text);
        }
    }

    /// `value` is a [`RawField::value`].
    pub fn push_raw(&mut self, name: &str, value: &[u8]) {
        self.push_text(name);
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
