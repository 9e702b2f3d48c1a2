//! Walks the fields of a record without decoding them.

/// This is a field as it lies in a record. Skipping or copying one decodes nothing.
#[derive(Clone, Copy)]
pub struct RawField<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    pub(super) whole: &'a [u8],
}

/// For the first byte of a CBOR item, this has the item's size, or 0 if that byte does not tell. A table spares
/// the branches that values of changing types would make the CPU guess wrongly.
static SIZES: [u8; 256] = {
    let (mut sizes, mut first) = ([0; 256], 0);
    while first < 256 {
        sizes[first] = match first as u8 {
            0x00..=0x17 | 0x20..=0x37 | 0xf4..=0xf6 => 1,
            wide @ (0x18..=0x1b | 0x38..=0x3b | 0xfb) => 1 + (1 << (wide & 3)),
            text @ 0x60..=0x77 => text - 0x5f,
            _ => 0,
        };
        first += 1;
    }
    sizes
};

/// Returns where the name's content begins, where it ends, and where the field ends.
#[inline(always)]
fn bounds(bytes: &[u8]) -> Option<(usize, usize, usize)> {
    if let short @ 0x60..=0x77 = *bytes.first()? {
        let name_end = usize::from(short - 0x5f);
        let first = *bytes.get(name_end)?;
        if let size @ 1.. = SIZES[usize::from(first)] {
            return Some((1, name_end, name_end + usize::from(size)));
        } else if first == 0x78 {
            return Some((1, name_end, name_end + 2 + usize::from(*bytes.get(name_end + 1)?)));
        }
    } else if bytes[0] == 0xff {
        return None;
    }
    any_bounds(bytes)
}

#[cold]
fn any_bounds(bytes: &[u8]) -> Option<(usize, usize, usize)> {
    let (name_start, name_end) = extent(bytes)?;
    Some((name_start, name_end, name_end.checked_add(extent(bytes.get(name_end..)?)?.1)?))
}

/// Returns the bytes of a [`RawField::value`], if it is text.
#[inline(always)]
pub fn text_of(value: &[u8]) -> Option<&[u8]> {
    match value {
        [0x60..=0x77, text @ ..] | [0x78, _, text @ ..] => Some(text),
        [0x79..=0x7b, ..] => value.get(extent(value)?.0..),
        _ => None,
    }
}

/// Returns where the content of the CBOR item at the start of `bytes` begins and ends.
fn extent(bytes: &[u8]) -> Option<(usize, usize)> {
    let head = if bytes.first() == Some(&0xd9) { 3 } else { 0 };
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
        text_of(self.value)
    }

    #[inline(always)]
    pub fn is(&self, name: &str) -> bool {
        crate::words::are_equal(self.name, name.as_bytes())
    }

    #[inline]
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
        let (name_start, name_end, end) = bounds(self.0)?;
        let whole;
        (whole, self.0) = self.0.split_at_checked(end)?;
        Some(RawField { name: &whole[name_start..name_end], value: &whole[name_end..], whole })
    }
}
