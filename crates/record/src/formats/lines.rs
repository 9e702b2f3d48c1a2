//! Reads lines of bounded length, and knows where it stands.

use std::io::{self, Read, Seek};

use super::text::Text;

pub const LONGEST_ROW: usize = 1 << 20;
pub const TOO_LONG: &str = "the row is longer than 1 MiB";
pub const NOT_UTF8: &str = "the row is not UTF-8";
const MOST_CREDIT: i64 = 16 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    pub byte: u64,
    /// This many lines come before the position.
    pub line: u64,
}

pub struct Lines<R> {
    text: Text<R>,
    /// The last line ended with these bytes.
    pub ending: &'static [u8],
    pub position: Position,
    /// Reading earns credit and reading ahead in vain costs more, so that no text takes quadratic time.
    credit: i64,
}

impl<R: Read + Seek> Lines<R> {
    /// The reader starts after the byte-order mark, if there is one.
    pub fn new(source: R) -> io::Result<Lines<R>> {
        Lines::with_capacity(32 << 10, source)
    }

    pub fn with_capacity(capacity: usize, source: R) -> io::Result<Lines<R>> {
        let (text, byte) = Text::new(capacity, source)?;
        Ok(Lines { text, ending: b"", position: Position { byte, line: 0 }, credit: MOST_CREDIT })
    }

    /// Returns some of the bytes that come next, without consuming them.
    pub fn peek(&mut self) -> io::Result<&[u8]> {
        self.text.available()
    }

    pub fn source(&self) -> &R {
        self.text.source.get_ref()
    }

    pub fn source_mut(&mut self) -> &mut R {
        self.text.source.get_mut()
    }

    pub fn seek(&mut self, position: Position) -> io::Result<()> {
        self.text.seek(position.byte)?;
        self.position = position;
        Ok(())
    }

    /// Reads a line that may have to be given back. It also returns false once the credit is used up.
    pub fn read_ahead(&mut self, row: &mut Vec<u8>) -> io::Result<bool> {
        Ok(self.credit > 0 && self.read(row)?)
    }

    /// Goes back to where reading ahead began.
    pub fn give_back(&mut self, position: Position) -> io::Result<()> {
        self.credit -= 2 * self.position.byte.saturating_sub(position.byte) as i64;
        self.seek(position)
    }

    /// Appends the next line and a `\n`, however the line ended. Returns false at the end of the file. Of a
    /// row longer than [`LONGEST_ROW`], only enough to tell so is kept. NULs around a line are padding, from
    /// a C string or from a power cut, and are left out.
    pub fn read(&mut self, row: &mut Vec<u8>) -> io::Result<bool> {
        let (start, before) = (self.position.byte, row.len());
        loop {
            let available = self.text.available()?;
            let end = memchr::memchr2(b'\n', b'\r', available);
            let text = &available[..end.unwrap_or(available.len())];
            let kept = &text[text.iter().take_while(|byte| **byte == 0 && row.len() == before).count()..];
            row.extend_from_slice(&kept[..kept.len().min((LONGEST_ROW + 1).saturating_sub(row.len()))]);
            let taken = text.len() + usize::from(end.is_some());
            self.ending = if end.is_some_and(|end| available[end] == b'\r') { b"\r" } else { b"\n" };
            self.consume(taken);
            if self.ending == b"\r" && self.text.available()?.first() == Some(&b'\n') {
                self.ending = b"\r\n";
                self.consume(1);
            }
            if end.is_some() || taken == 0 {
                break;
            }
        }
        let found = self.position.byte > start;
        if found {
            while (before + 1..=LONGEST_ROW).contains(&row.len()) && row.pop_if(|byte| *byte == 0).is_some() {
            }
            row.push(b'\n');
            self.position.line += 1;
        }
        Ok(found)
    }

    /// Lets `parse` read the next line where it lies in the buffer, and say how long that is. If no line break
    /// follows, nothing is consumed.
    #[inline]
    pub fn read_in_place<T>(
        &mut self,
        parse: impl FnOnce(&[u8]) -> Option<(T, usize)>,
    ) -> io::Result<Option<T>> {
        let available = self.text.available()?;
        let Some((parsed, length)) = parse(available) else { return Ok(None) };
        self.ending = match available[length..] {
            [b'\n', ..] => b"\n",
            [b'\r', b'\n', ..] => b"\r\n",
            _ => return Ok(None),
        };
        self.consume(length + self.ending.len());
        self.position.line += 1;
        Ok(Some(parsed))
    }

    /// Works like [`Lines::read`], but for the next item of a JSON list or the next indented object.
    pub fn read_item(&mut self, row: &mut Vec<u8>) -> io::Result<bool> {
        let (mut depth, mut quoted, mut escaped, mut is_whole) = (0u64, false, false, false);
        while !is_whole {
            let mut taken = 0;
            for &byte in self.text.available()? {
                taken += 1;
                self.position.line += u64::from(byte == b'\n');
                let is_between = depth == 0 && !quoted && b"[],\0 \t\r\n".contains(&byte);
                if !is_between && row.len() <= LONGEST_ROW {
                    row.push(byte);
                }
                match (quoted, byte) {
                    _ if is_between => is_whole = !row.is_empty(),
                    // No string spans lines, so a quote that is missing costs only its own item.
                    (true, b'\n') => quoted = false,
                    (_, b'"') if !escaped => quoted = !quoted,
                    (false, b'{' | b'[') => depth += 1,
                    (false, b'}' | b']') => (depth, is_whole) = (depth.saturating_sub(1), depth <= 1),
                    _ => {}
                }
                escaped = quoted && !escaped && byte == b'\\';
                if is_whole {
                    break;
                }
            }
            self.consume(taken);
            is_whole |= taken == 0;
        }
        row.extend((!row.is_empty()).then_some(b'\n'));
        Ok(!row.is_empty())
    }

    fn consume(&mut self, bytes: usize) {
        let bytes = self.text.consume(bytes);
        self.position.byte += bytes;
        self.credit = MOST_CREDIT.min(self.credit + bytes as i64);
    }
}
