//! The first rows of a table, which show its separator and where its header is.

use std::io::{self, Read, Seek};

use super::{
    cells::is_number,
    invalid,
    splitter::{SplitError, Splitter, width},
};
use crate::formats::{
    json::is_failed_reading,
    lines::{LONGEST_ROW, Lines, Position},
};

/// On a tie, the earlier separator wins.
pub const SEPARATORS: [u8; 4] = *b",\t;|";
pub const ROWS_FOR_LAYOUT: usize = 40;
/// Data loggers write these units between the names and the readings. The list is in lower case.
const UNITS: &str = "% c f k v a w s °c °f degc degf volts mv ma kw kwh hz pa kpa hpa mbar bar psi mm m/s km/h \
    w/m^2 w/m2 ppm rpm lux l/s m3/h %rh ts rn avg smp min max tot std";

pub struct Sample {
    pub separator: u8,
    /// These are the rows that are not empty, each with the position after it.
    pub rows: Vec<(Vec<String>, Position)>,
    /// `cells` is the commonest number of cells, and `agreeing` is how many rows have it.
    cells: usize,
    agreeing: usize,
}

impl Sample {
    pub fn take<R: Read + Seek>(
        lines: &mut Lines<R>,
        start: Position,
        separator: u8,
        most: usize,
    ) -> io::Result<Sample> {
        lines.seek(start)?;
        let (mut splitter, mut rows, mut bytes) = (Splitter::new(separator), Vec::new(), 0);
        for _ in 0..most {
            match splitter.next(lines)? {
                None => break,
                Some(Ok(cells)) if width(&cells) > 0 && !cells[0].starts_with("sep=") => {
                    rows.push((cells.into_iter().map(str::to_owned).collect::<Vec<_>>(), lines.position));
                    bytes += splitter.row.len();
                }
                // A header that cannot be read must not be passed over for the row below it.
                Some(Err(SplitError::NotUtf8)) if rows.is_empty() => {
                    let line = lines.position.line;
                    return Err(invalid(format!(
                        "line {line} is not UTF-8; save the file as text, in UTF-8"
                    )));
                }
                _ => {}
            }
            if bytes > LONGEST_ROW && rows.len() > 1 {
                break;
            }
        }
        let first = || rows.iter().take(ROWS_FOR_LAYOUT).map(|(cells, _)| cells.len());
        let count = |wanted: usize| (first().filter(|cells| *cells == wanted).count(), wanted);
        let (agreeing, cells) = first().map(count).max().unwrap_or_default();
        Ok(Sample { separator, rows, cells, agreeing: if cells > 1 { agreeing } else { 0 } })
    }

    /// Counts the rows that have this many cells.
    pub fn fitting(&self, columns: usize) -> usize {
        self.rows.iter().filter(|(cells, _)| cells.len() == columns).count()
    }

    /// The right separator has the highest score. A tie goes to one that leaves no other inside a cell.
    pub fn score(&self, columns: usize) -> (usize, usize, bool) {
        let is_clean =
            |cell: &String| !cell.bytes().any(|byte| SEPARATORS.contains(&byte)) || is_number(cell);
        (self.fitting(columns), self.agreeing, self.rows.iter().flat_map(|(cells, _)| cells).all(is_clean))
    }

    /// Returns the sorted widths of the rows that have the commonest number of cells.
    pub fn widths(&self) -> Vec<usize> {
        let usual = self.rows.iter().filter(|(cells, _)| cells.len() == self.cells);
        let mut widths: Vec<usize> = usual.map(|(cells, _)| width(cells)).collect();
        widths.sort_unstable();
        widths
    }

    /// Returns the indices of the header and of the first row of data.
    pub fn header(&self) -> Option<(usize, usize)> {
        let cells = |index: usize| &self.rows[index].0[..];
        // Campbell's loggers write a station line, the names, the units and the processing.
        if self.rows.len() > 1 && cells(0)[0] == "TOA5" {
            return Some((1, self.rows.len().min(4)));
        }
        let widths = self.widths();
        let usual = *widths.get(widths.len() / 2)?;
        let fitting = || {
            (0..self.rows.len())
                .filter(|&index| cells(index).len() >= usual && width(cells(index)) <= self.cells)
        };
        let has_number = |index: &usize| cells(*index).iter().any(|cell| is_number(cell));
        let full = fitting().find(|&index| width(cells(index)) >= usual)?;
        // Above the first full row there may be a header whose last columns have no name, or only a title.
        let is_no_name = |cell: &String| {
            is_failed_reading(cell)
                || cell.starts_with(|c: char| c.is_ascii_digit() && cell.contains([':', '-', '/']))
        };
        let is_data = |above: usize| {
            let lacks_a_cell = |(name, cell): (&String, &String)| !name.is_empty() && cell.is_empty();
            has_number(&full)
                || cells(full).iter().any(is_no_name)
                || (width(cells(above)) > 1 && cells(above).iter().zip(cells(full)).skip(1).any(lacks_a_cell))
        };
        let is_header = |above: &usize| match is_data(*above) || self.share_of_units(full) == 1.0 {
            true => 2 * width(cells(*above)) >= usual,
            false => {
                width(cells(*above)) >= (usual - 1).max(2)
                    && self.rows[*above].1.line + 1 == self.rows[full].1.line
                    && !fitting().any(|index| has_number(&index))
            }
        };
        let header = fitting().take_while(|index| *index < full).last().filter(is_header).unwrap_or(full);

        let skipped = (header + 1..self.rows.len())
            .take(2)
            .take_while(|index| self.share_of_units(*index) > 0.0)
            .count();
        Some((header, header + 1 + skipped))
    }

    /// Returns the share of units among the cells above numbers. It is 0 if the row has a number or a time.
    fn share_of_units(&self, index: usize) -> f64 {
        // A dash also marks a missing reading, so it counts as a unit only in an otherwise empty row.
        let is_blank = self.rows[index].0.iter().all(|cell| cell.is_empty() || cell == "-");
        let is_unit = |cell: &String| {
            let plain = cell.to_lowercase().replace(' ', "");
            (plain.starts_with(['[', '('])
                && plain.ends_with([']', ')'])
                && !plain.contains(|c: char| c.is_ascii_digit() && plain.starts_with('(')))
                || (is_blank && plain == "-")
                || UNITS.split_whitespace().any(|unit| unit == plain)
        };
        let has_numbers = |column: usize| {
            let below = self.rows[index + 1..].iter().take(ROWS_FOR_LAYOUT);
            below.filter_map(|(cells, _)| cells.get(column)).any(|cell| is_number(cell))
        };
        let cells = &self.rows[index].0;
        if cells.iter().any(|cell| cell.starts_with(|c: char| c.is_ascii_digit()) || is_number(cell))
            || !cells.iter().any(is_unit)
        {
            return 0.0;
        }
        let above_numbers =
            cells.iter().enumerate().filter(|(column, cell)| !cell.is_empty() && has_numbers(*column));
        let units: Vec<bool> = above_numbers.map(|(_, cell)| is_unit(cell)).collect();
        units.iter().filter(|is_unit| **is_unit).count() as f64 / units.len().max(1) as f64
    }
}
