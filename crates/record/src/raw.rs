//! Walks the fields of a record without decoding them.

/// This is a field as it lies in a record. Skipping or copying one decodes nothing.
#[derive(Clone, Copy)]
pub struct RawField<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    pub(super) whole: &'a [u8],
}

/// Returns where the content of the CBOR item at the start of `bytes` begins and ends.
#[inline(always)]
fn extent(bytes: &[u8]) -> Option<(usize, usize)> {
    let head = match bytes {
        [short @ 0x60..=0x77, ..] => return Some((1, usize::from(short - 0x5f))),
        [0xfb, ..] => return Some((1, 9)),
        [0xd9, ..] => 3,
        _ => 0,
    };
    let first = *bytes.get(head)?;
    let width = match first & 0x1f {
        0..=23 => 0,
        size @ 24..=27 => 1 << (size - 24),
        _ => return None,
    };
    let start = head + 1 + width;
    if !matches!(first >> 5, 2 | 3) {
        return Some((start, start));
    }
    let digits = bytes.get(head + 1..start)?;
    let length = digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit));
    Some((start, start.checked_add(if width == 0 { (first & 0x1f).into() } else { length })?))
}

impl<'a> RawField<'a> {
    /// Returns the value's bytes, if the value is text.
    #[inline]
    pub fn text(&self) -> Option<&'a [u8]> {
        self.value.get(extent(self.value).filter(|_| self.value[0] >> 5 == 3)?.0..)
    }

    #[inline(always)]
    pub fn is(&self, name: &str) -> bool {
        // Names are short, and calling `memcmp` costs more than comparing them here.
        self.name.len() == name.len() && self.name.iter().zip(name.as_bytes()).all(|(a, b)| a == b)
    }

    pub fn is_among(&self, names: &[String]) -> bool {
        names.iter().any(|name| self.is(name))
    }
}

/// The iterator ends at the first byte that is not a valid field.
pub struct RawFields<'a>(pub(super) &'a [u8]);

impl<'a> Iterator for RawFields<'a> {
    type Item = RawField<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<RawField<'a>> {
        let (name_start, name_end) = extent(self.0)?;
        let end = name_end.checked_add(extent(self.0.get(name_end..)?)?.1)?;
        let whole;
        (whole, self.0) = self.0.split_at_checked(end)?;
        Some(RawField { name: &whole[name_start..name_end], value: &whole[name_end..], whole })
    }
}
