//! The memory of records. Each record owns a buffer, and each thread keeps those of the records that it drops.
//!
//! An event thus passes an operator with no call of the allocator and no atomic count of references, and a new
//! record lands in memory that is still in the CPU's cache.

use std::cell::RefCell;

/// Buffers come in multiples of this size.
const STEP: usize = 64;
/// Buffers of more steps than this are not kept.
const SIZES: usize = 16;
/// This is about what a busy worker has on the way between its operators.
const MOST_SPARE_BYTES: usize = 512 << 10;

struct Spares {
    by_size: [Vec<Box<[u8]>>; SIZES],
    bytes: usize,
}

thread_local! {
    static SPARES: RefCell<Spares> =
        const { RefCell::new(Spares { by_size: [const { Vec::new() }; SIZES], bytes: 0 }) };
}

/// Returns a buffer of more than `bytes`, which may still hold an earlier record.
#[inline]
pub fn take(bytes: usize) -> Box<[u8]> {
    let size = bytes / STEP;
    let spare = SPARES.try_with(|spares| {
        let spares = &mut *spares.borrow_mut();
        spares.by_size.get_mut(size)?.pop().inspect(|buffer| spares.bytes -= buffer.len())
    });
    spare.ok().flatten().unwrap_or_else(|| allocate(size))
}

/// If the spares are at their bound, one gives way, so that they come to have the sizes that are in use.
#[cold]
fn allocate(size: usize) -> Box<[u8]> {
    let _ = SPARES.try_with(|spares| {
        let Spares { by_size, bytes } = &mut *spares.borrow_mut();
        if *bytes >= MOST_SPARE_BYTES && size < SIZES {
            let commonest = by_size.iter_mut().max_by_key(|alike| alike.len());
            *bytes -= commonest.and_then(Vec::pop).map_or(0, |buffer| buffer.len());
        }
    });
    vec![0; (size + 1) * STEP].into()
}

#[inline]
pub fn give_back(buffer: Box<[u8]>) {
    let _ = SPARES.try_with(|spares| {
        let spares = &mut *spares.borrow_mut();
        if let Some(alike) = spares.by_size.get_mut((buffer.len() / STEP).wrapping_sub(1))
            && spares.bytes < MOST_SPARE_BYTES
        {
            spares.bytes += buffer.len();
            alike.push(buffer);
        }
    });
}

/// Queues are bounded by the sizes of their records, so a buffer must not be much larger than its record.
#[inline(always)]
pub fn is_wasteful(buffer: &[u8], used: usize) -> bool {
    buffer.len() > used + used / 2 + 2 * STEP
}

/// Moves the first `used` bytes to a buffer of more than `bytes`.
#[cold]
pub fn resize(buffer: Box<[u8]>, used: usize, bytes: usize) -> Box<[u8]> {
    let mut new = take(bytes);
    new[..used].copy_from_slice(&buffer[..used]);
    give_back(buffer);
    new
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Record, RecordBuilder, Value};

    #[test]
    fn a_record_shows_nothing_of_the_one_that_had_its_buffer() {
        let first = Record::from_iter([("secret", Value::Text(&"x".repeat(100)))]);
        let place = first.bytes().as_ptr();
        drop(first);
        let second = Record::from_iter([("a", Value::Text(&"y".repeat(60)))]);
        assert_eq!(second.bytes().as_ptr(), place);
        assert_eq!(second.json(), format!(r#"{{"a":"{}"}}"#, "y".repeat(60)));

        assert_eq!(second.size(), 66);
    }

    #[test]
    fn memory_is_bounded_for_small_records_and_for_spares() {
        assert_eq!(RecordBuilder::new(1 << 20).finish().buffer.len(), STEP);
        drop(vec![Record::from_bytes(&[0; 500]); 10_000]);
        let kept: usize = SPARES.with_borrow(|own| own.by_size.iter().flatten().map(|one| one.len()).sum());
        assert!(kept.abs_diff(MOST_SPARE_BYTES) <= 512, "{kept}");
        drop(Record::from_bytes(&[0; 200]));
        assert_eq!(SPARES.with_borrow(|own| own.by_size[200 / STEP].len()), 1);
    }
}
