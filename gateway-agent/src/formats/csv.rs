//! CSV as spreadsheets save it: any of four separators, decimal commas, a title above the header.

use std::io::{self, Read, Seek};

use csv_core::ReadRecordResult;
use weir_model::suggest;

use super::lines::{LONGEST_ROW, Lines, NOT_UTF8, Position};
use crate::record::{Record, RecordBuilder, Value};

/// On a tie the first wins: a comma is the likeliest to be part of a value.
const SEPARATORS: [u8; 4] = *b"\t;|,";
const ROWS_SNIFFED: usize = 40;

pub struct Table {
    splitter: Splitter,
    pub columns: Vec<String>,
    /// The columns that are not to be typed.
    text: Vec<String>,
    numbers: Numbers,
}

struct Splitter {
    parser: Box<csv_core::Reader>,
    row: Vec<u8>,
    text: Vec<u8>,
    ends: Vec<usize>,
}

/// `None` at the end of the file.
type Row<T> = io::Result<Option<Result<T, String>>>;

impl Splitter {
    fn new(separator: u8) -> Splitter {
        let parser = Box::new(csv_core::ReaderBuilder::new().delimiter(separator).build());
        Splitter { parser, row: Vec::new(), text: Vec::new(), ends: Vec::new() }
    }

    /// The next row's cells, trimmed. A quoted cell may span lines.
    fn next<R: Read + Seek>(&mut self, lines: &mut Lines<R>) -> Row<Vec<&str>> {
        self.row.clear();
        self.parser.reset();
        if !lines.read(&mut self.row)? {
            return Ok(None);
        }
        let (after_first_line, first_line_bytes) = (lines.position, self.row.len());
        let (mut read, mut written, mut cells) = (0, 0, 0);
        while self.row != b"\n" {
            self.text.resize(self.row.len() + 1, 0);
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
            if self.row.len() > LONGEST_ROW || !lines.read_ahead(&mut self.row)? {
                // Only this line is bad. Those that the open quote swallowed get their own turn.
                lines.give_back(after_first_line)?;
                self.row.truncate(first_line_bytes);
                return Ok(Some(Err("a quote is never closed, or the row is longer than 1 MiB".into())));
            }
        }
        let starts = std::iter::once(&0).chain(&self.ends);
        let cell =
            |(&start, &end): (&usize, &usize)| std::str::from_utf8(&self.text[start..end]).map(str::trim);
        let cells: Result<Vec<&str>, _> = starts.zip(&self.ends[..cells]).map(cell).collect();
        Ok(Some(cells.map_err(|_| NOT_UTF8.into())))
    }
}

/// How many cells there are up to the last that has something in it.
fn width(cells: &[impl AsRef<str>]) -> usize {
    cells.iter().rposition(|cell| !cell.as_ref().is_empty()).map_or(0, |last| last + 1)
}

/// What the top of a file looks like under one separator.
struct Sniff {
    separator: u8,
    /// Those that are not empty, each with the position after it.
    rows: Vec<(Vec<String>, Position)>,
    /// The commonest width, and how many rows have it.
    width: usize,
    agreeing: usize,
}

impl Sniff {
    fn new<R: Read + Seek>(lines: &mut Lines<R>, start: Position, separator: u8) -> io::Result<Sniff> {
        lines.seek(start)?;
        let (mut splitter, mut rows) = (Splitter::new(separator), Vec::new());
        for _ in 0..ROWS_SNIFFED {
            match splitter.next(lines)? {
                None => break,
                Some(Ok(cells)) if width(&cells) > 0 && !cells[0].starts_with("sep=") => {
                    rows.push((cells.into_iter().map(str::to_owned).collect::<Vec<_>>(), lines.position));
                }
                // A header that cannot be read must not be passed over for the row below it.
                Some(Err(reason)) if rows.is_empty() && reason == NOT_UTF8 => {
                    return Err(invalid(format!(
                        "line {} is not UTF-8; save the file as UTF-8",
                        lines.position.line
                    )));
                }
                _ => {}
            }
        }
        let count = |wanted: usize| rows.iter().filter(|(cells, _)| cells.len() == wanted).count();
        let (agreeing, cell_count) =
            rows.iter().map(|(cells, _)| (count(cells.len()), cells.len())).max().unwrap_or_default();
        let mut widths: Vec<usize> =
            rows.iter().filter(|row| row.0.len() == cell_count).map(|row| width(&row.0)).collect();
        widths.sort_unstable();
        let width = widths.get(widths.len() / 2).copied().unwrap_or_default();
        Ok(Sniff { separator, rows, width, agreeing: if cell_count > 1 { agreeing } else { 0 } })
    }
}

fn invalid(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

impl Table {
    /// Finds the separator and, unless `named` has the columns, the header. It leaves `lines` at the
    /// first row of data.
    pub fn open<R: Read + Seek>(lines: &mut Lines<R>, named: &[String]) -> io::Result<Table> {
        let start = lines.position;
        let sniffs = SEPARATORS.into_iter().rev().map(|separator| Sniff::new(lines, start, separator));
        let best = sniffs.collect::<io::Result<Vec<_>>>()?.into_iter().max_by_key(|sniff| {
            (sniff.rows.iter().filter(|(cells, _)| cells.len() == named.len()).count(), sniff.agreeing)
        });
        let Some(Sniff { separator, rows, width: usual_width, .. }) = best else {
            return Err(invalid("no separator".into()));
        };
        let numbers = Numbers::sniff(separator, rows.iter().flat_map(|(cells, _)| cells));
        if !named.is_empty() {
            let header = rows.first().filter(|(cells, _)| cells == named);
            lines.seek(header.map_or(start, |(_, after)| *after))?;
            return Ok(Table {
                splitter: Splitter::new(separator),
                text: Vec::new(),
                columns: named.to_vec(),
                numbers,
            });
        }
        let Some((header, after)) = rows.iter().find(|(cells, _)| width(cells) >= usual_width) else {
            return Ok(Table {
                splitter: Splitter::new(separator),
                text: Vec::new(),
                columns: Vec::new(),
                numbers,
            });
        };
        let name = |(index, name): (usize, &String)| {
            if name.is_empty() { format!("column_{}", index + 1) } else { name.clone() }
        };
        let columns: Vec<String> = header[..width(header)].iter().enumerate().map(name).collect();
        let line = after.line;
        if let Some(number) = columns.iter().find(|name| value(name, numbers).number().is_some()) {
            return Err(invalid(format!(
                "line {line} should be the header, but has the number {number}; add a header that names every column, or set `columns`"
            )));
        }
        if let Some(name) = super::repeated_name(columns.iter().map(String::as_str)) {
            return Err(invalid(format!("line {line} names two columns `{name}`; rename one")));
        }
        lines.seek(*after)?;
        Ok(Table { splitter: Splitter::new(separator), text: Vec::new(), columns, numbers })
    }

    pub fn keeping_text(self, text: &[String]) -> io::Result<Table> {
        match text.iter().find(|name| !self.columns.is_empty() && !self.columns.contains(name)) {
            Some(name) => Err(invalid(format!(
                "there is no column `{name}`; {}",
                suggest(name, self.columns.iter().map(String::as_str))
            ))),
            None => Ok(Table { text: text.to_vec(), ..self }),
        }
    }

    /// The row that was read last.
    pub fn row(&self) -> &[u8] {
        &self.splitter.row
    }

    /// An empty row gives no record.
    pub fn next<R: Read + Seek>(&mut self, lines: &mut Lines<R>) -> Row<Option<Record>> {
        let (numbers, columns) = (self.numbers, &self.columns);
        let record = |cells: Vec<&str>| {
            if width(&cells) == 0 {
                return Ok(None);
            }
            if cells.len() < columns.len() || width(&cells) > columns.len() {
                return Err(format!("the row has {} cells and the header {}", cells.len(), columns.len()));
            }
            let mut record = RecordBuilder::new(160);
            for (name, cell) in columns.iter().zip(cells) {
                let is_text = !cell.is_empty() && self.text.contains(name);
                record.push(name, if is_text { Value::Text(cell) } else { value(cell, numbers) });
            }
            Ok(Some(record.finish()))
        };
        Ok(self.splitter.next(lines)?.map(|cells| cells.and_then(record)))
    }
}

/// How a file writes its numbers.
#[derive(Clone, Copy)]
enum Numbers {
    DecimalPoint,
    /// Points and spaces then group thousands.
    DecimalComma,
    /// Either mark is decimal: semicolons allow commas, but the first rows do not settle it.
    Either,
}

impl Numbers {
    fn sniff<'a>(separator: u8, cells: impl Iterator<Item = &'a String> + Clone) -> Numbers {
        let has_comma = |cell: &String| cell.contains(',') && Numbers::DecimalComma.parse(cell).is_some();
        let has_point = |cell: &String| {
            Value::parse_number(cell).is_some() && cell.contains('.') && parse_grouped(cell).is_none()
        };
        match separator {
            b';' if cells.clone().any(has_comma) && !cells.clone().any(has_point) => Numbers::DecimalComma,
            b';' => Numbers::Either,
            _ => Numbers::DecimalPoint,
        }
    }

    fn parse(self, cell: &str) -> Option<Value<'static>> {
        if let Some(magnitude) = cell.strip_prefix('\u{2212}') {
            return self.parse(&format!("-{magnitude}"));
        }
        match self {
            Numbers::DecimalPoint => Value::parse_number(cell),
            Numbers::DecimalComma => parse_grouped(cell).or_else(|| Value::parse_number(cell)),
            Numbers::Either => {
                Value::parse_number(cell).or_else(|| Value::parse_number(&cell.replacen(',', ".", 1)))
            }
        }
    }
}

/// A number with a decimal comma, whose thousands may be grouped: `1.019,75`.
fn parse_grouped(cell: &str) -> Option<Value<'static>> {
    let (whole, fraction) =
        cell.split_once(',').map_or((cell, None), |(whole, fraction)| (whole, Some(fraction)));
    let groups: Vec<&str> = whole.split(['.', ' ', '\u{a0}', '\u{202f}']).collect();
    let lead = groups[0].trim_start_matches('-');
    let grouped = (1..=3).contains(&lead.len())
        && !lead.starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    let grouped = grouped && cell.parse::<std::net::Ipv4Addr>().is_err();
    let digits = (groups.len() == 1 || grouped).then(|| groups.concat())?;
    Value::parse_number(&fraction.map_or(digits.clone(), |fraction| format!("{digits}.{fraction}")))
}

/// A value that stands alone, typed as a cell would be.
pub fn lone_value(text: &str) -> Value<'_> {
    value(text.trim(), Numbers::DecimalPoint)
}

fn value(cell: &str, numbers: Numbers) -> Value<'_> {
    // `007` and `+4930` are identifiers, which would lose digits as numbers.
    let is_identifier = matches!(cell.as_bytes(), [b'0', b'0'..=b'9', ..] | [b'+', ..]);
    match cell {
        "" => Value::Null,
        "true" | "True" | "TRUE" => Value::Bool(true),
        "false" | "False" | "FALSE" => Value::Bool(false),
        _ if is_identifier => Value::Text(cell),
        _ => numbers.parse(cell).unwrap_or(Value::Text(cell)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> io::Result<Vec<String>> {
        let mut lines = Lines::new(io::Cursor::new(text))?;
        let mut table = Table::open(&mut lines, &[])?;
        let rows = std::iter::from_fn(|| table.next(&mut lines).unwrap());
        Ok(rows
            .filter_map(|row| row.map_or_else(Some, |record| record.map(|record| record.json())))
            .collect())
    }

    #[test]
    fn every_way_of_saving_a_table_gives_the_same_records() {
        let expected = [r#"{"id":"007","t":1.5,"note":"a, b"}"#, r#"{"id":"x","t":-2,"note":null}"#];
        for text in [
            "id,t,note\n007,1.5,\"a, b\"\nx,-2,\n",
            "\u{feff}id,t,note\r\n007,1.5,\"a, b\"\r\n\r\n,,\r\nx,-2,",
            "id;t;note\r007;1,5;a, b\rx;-2;\r",
            "sep=;\nid;t;note;\n007;1,5;a, b;\nx;-2;;\n",
            "Readings,,\n\nid , t , note\n007, 1.5 ,\"a, b\"\nx,-2,\n",
            "Plant 4, week 9\nid\tt\tnote\n007\t1.5\ta, b\nx\t-2\t\n",
        ] {
            assert_eq!(read(text).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn a_point_groups_thousands_only_where_commas_are_decimal() {
        assert_eq!(
            read("a;b;c\n1.200;−1.019,75;1\u{a0}200\n").unwrap(),
            [r#"{"a":1200,"b":-1019.75,"c":1200}"#]
        );
        assert_eq!(read("a;b;c\n1.200;2,5;0.125\n").unwrap(), [r#"{"a":1.2,"b":2.5,"c":0.125}"#]);
    }

    #[test]
    fn addresses_and_the_columns_named_as_text_stay_as_they_are() {
        let mut lines = Lines::new(io::Cursor::new("ip;t;version\n10.100.200.123;21,5;1.100\n")).unwrap();
        let mut table = Table::open(&mut lines, &[]).unwrap().keeping_text(&["version".into()]).unwrap();
        let record = table.next(&mut lines).unwrap().unwrap().unwrap().unwrap();
        assert_eq!(record.json(), r#"{"ip":"10.100.200.123","t":21.5,"version":"1.100"}"#);
        assert!(table.keeping_text(&["IP".into()]).err().unwrap().to_string().contains("did you mean `ip`"));
    }

    #[test]
    fn a_bad_row_costs_only_itself() {
        let rows = read("a,b\n1,\"two\nlines\"\n1,2,3\n4,5\n\"open,6\n7,8\n").unwrap();
        assert_eq!(
            [&rows[0], &rows[2], &rows[4]],
            [r#"{"a":1,"b":"two\nlines"}"#, r#"{"a":4,"b":5}"#, r#"{"a":7,"b":8}"#]
        );
        assert!(rows[1].contains("3 cells") && rows[3].contains("never closed"));
    }

    #[test]
    fn a_missing_or_ambiguous_header_is_refused() {
        assert!(read("a,1\nb,2\n").unwrap_err().to_string().contains("add a header"));
        assert!(read("a,a\n1,2\n").unwrap_err().to_string().contains("two columns"));
    }
}
