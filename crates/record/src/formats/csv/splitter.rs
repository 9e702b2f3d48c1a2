//! Divides lines into cells.

use std::io::{self, Read, Seek};

use csv_core::ReadRecordResult;

use crate::formats::lines::{LONGEST_ROW, Lines, NOT_UTF8};

/// A spreadsheet has at most this many columns.
const MOST_CELLS: usize = 16_384;

/// The option is `None` at the end of the file.
pub type Row<T, E = String> = io::Result<Option<Result<T, E>>>;

#[derive(Debug)]
pub enum SplitError {
    OpenQuote,
    TooManyCells,
    NotUtf8,
}

impl From<SplitError> for String {
    fn from(error: SplitError) -> String {
        match error {
            SplitError::OpenQuote => "a quote is never closed, or the row is longer than 1 MiB".to_owned(),
            SplitError::TooManyCells => format!("the row has more than {MOST_CELLS} cells"),
            SplitError::NotUtf8 => NOT_UTF8.to_owned(),
        }
    }
}

pub struct Splitter {
    pub separator: u8,
    parser: Box<csv_core::Reader>,
    /// This is the row that was read last.
    pub row: Vec<u8>,
    text: Vec<u8>,
    ends: Vec<usize>,
}

/// Counts the cells up to the last one that is not empty.
pub fn width(cells: &[impl AsRef<str>]) -> usize {
    cells.iter().rposition(|cell| !cell.as_ref().is_empty()).map_or(0, |last| last + 1)
}

impl Splitter {
    pub fn new(separator: u8) -> Splitter {
        let parser = Box::new(csv_core::ReaderBuilder::new().delimiter(separator).build());
        Splitter { separator, parser, row: Vec::new(), text: Vec::new(), ends: Vec::new() }
    }

    /// Returns the next row's cells, without their padding. A quoted cell may span lines.
    pub fn next<R: Read + Seek>(&mut self, lines: &mut Lines<R>) -> Row<Vec<&str>, SplitError> {
        self.row.clear();
        self.parser.reset();
        if !lines.read(&mut self.row)? {
            return Ok(None);
        }
        let (after_first_line, first_line_bytes) = (lines.position, self.row.len());
        let (mut read, mut written, mut cells) = (0, 0, 0);
        while self.row != b"\n" {
            self.text.resize(written + self.row.len() - read + 2, 0);
            self.ends.resize(self.row.len() + 1, 0);
            let step = self.parser.read_record(
                &self.row[read..],
                &mut self.text[written..],
                &mut self.ends[cells..],
            );
            (read, written, cells) = (read + step.1, written + step.2, cells + step.3);
            if step.0 == ReadRecordResult::Record && self.row.len() <= LONGEST_ROW {
                break;
            }
            // The line break is inside a quote, so the cell keeps it as it was written.
            if lines.ending != b"\n" && written > 0 {
                self.text[written - 1] = b'\r';
                self.row.extend(lines.ending.get(1));
            }
            if self.row.len() > LONGEST_ROW || !lines.read_ahead(&mut self.row)? {
                // Only this line is bad. Those that the open quote swallowed get their own turn.
                lines.give_back(after_first_line)?;
                self.row.truncate(first_line_bytes);
                return Ok(Some(Err(SplitError::OpenQuote)));
            }
        }
        if cells > MOST_CELLS {
            return Ok(Some(Err(SplitError::TooManyCells)));
        }
        let starts = std::iter::once(&0).chain(&self.ends);
        let is_padding = |c: char| c == '\0' || (c.is_whitespace() && c != '\r' && c != '\n');
        let cell = |(&start, &end): (&usize, &usize)| {
            std::str::from_utf8(&self.text[start..end]).map(|cell| cell.trim_matches(is_padding))
        };
        let cells: Result<Vec<&str>, _> = starts.zip(&self.ends[..cells]).map(cell).collect();
        Ok(Some(cells.map_err(|_| SplitError::NotUtf8)))
    }
}
