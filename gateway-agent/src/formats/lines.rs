//! Reads lines of bounded length, and knows where it stands.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

pub const LONGEST_ROW: usize = 1 << 20;
pub const TOO_LONG: &str = "the row is longer than 1 MiB";
pub const NOT_UTF8: &str = "the row is not UTF-8";
const MOST_CREDIT: i64 = 16 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    pub byte: u64,
    /// How many lines are behind it.
    pub line: u64,
}

pub struct Lines<R> {
    reader: BufReader<R>,
    pub position: Position,
    /// Reading earns it, and reading ahead in vain costs more, so that no text takes quadratic time.
    credit: i64,
}

impl<R: Read + Seek> Lines<R> {
    /// Stands after the byte-order mark, if there is one.
    pub fn new(source: R) -> io::Result<Lines<R>> {
        Lines::with_capacity(64 << 10, source)
    }

    pub fn with_capacity(capacity: usize, source: R) -> io::Result<Lines<R>> {
        let mut lines = Lines {
            reader: BufReader::with_capacity(capacity, source),
            position: Position::default(),
            credit: MOST_CREDIT,
        };
        let unreadable = |cause| Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        match lines.reader.fill_buf()? {
            [0xef, 0xbb, 0xbf, ..] => lines.seek(Position { byte: 3, line: 0 })?,
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return unreadable("it is UTF-16; save it as UTF-8"),
            [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => {
                return unreadable("it is compressed, or a spreadsheet; save it as text");
            }
            _ => {}
        }
        Ok(lines)
    }

    pub fn source(&self) -> &R {
        self.reader.get_ref()
    }

    pub fn source_mut(&mut self) -> &mut R {
        self.reader.get_mut()
    }

    pub fn seek(&mut self, position: Position) -> io::Result<()> {
        self.reader.seek(SeekFrom::Start(position.byte))?;
        self.position = position;
        Ok(())
    }

    /// Like [`Lines::read`], for a row that may turn out not to go on. False too if that has happened too often.
    pub fn read_ahead(&mut self, row: &mut Vec<u8>) -> io::Result<bool> {
        Ok(self.credit > 0 && self.read(row)?)
    }

    /// Goes back to where reading ahead began.
    pub fn give_back(&mut self, position: Position) -> io::Result<()> {
        self.credit -= 2 * self.position.byte.saturating_sub(position.byte) as i64;
        self.seek(position)
    }

    /// Appends the next line and a `\n`, however the line ended. False at the end of the file.
    /// Of a row longer than [`LONGEST_ROW`], only enough to tell so is kept.
    pub fn read(&mut self, row: &mut Vec<u8>) -> io::Result<bool> {
        let start = self.position.byte;
        loop {
            let available = self.reader.fill_buf()?;
            let end = memchr::memchr2(b'\n', b'\r', available);
            let text = &available[..end.unwrap_or(available.len())];
            row.extend_from_slice(&text[..text.len().min((LONGEST_ROW + 1).saturating_sub(row.len()))]);
            let (taken, by_return) =
                (text.len() + usize::from(end.is_some()), end.is_some_and(|end| available[end] == b'\r'));
            self.consume(taken);
            if by_return && self.reader.fill_buf()?.first() == Some(&b'\n') {
                self.consume(1);
            }
            if end.is_some() || taken == 0 {
                break;
            }
        }
        let found = self.position.byte > start;
        if found {
            row.push(b'\n');
            self.position.line += 1;
        }
        Ok(found)
    }

    fn consume(&mut self, bytes: usize) {
        self.reader.consume(bytes);
        self.position.byte += bytes as u64;
        self.credit = MOST_CREDIT.min(self.credit + bytes as i64);
    }
}
