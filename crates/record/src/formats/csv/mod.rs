//! CSV as spreadsheets save it: any of four separators, decimal commas, a title above the header.

mod cells;
mod sample;
mod splitter;

use std::io::{self, Read, Seek};

pub use cells::{Column, Numbers, lone_value, looks_like_formula};
use cells::{is_number, unescaped};
use sample::{ROWS_FOR_LAYOUT, SEPARATORS, Sample};
use splitter::{Row, Splitter, width};
use weir_model::{catalog::Decoding, suggest};

use super::lines::{Lines, Position};
use crate::{Record, RecordBuilder};

const ROWS_FOR_TYPES: usize = 1000;
const TOTALS: [&str; 6] = ["total", "totals", "grand total", "sum", "summe", "gesamt"];

pub struct Table {
    splitter: Splitter,
    pub columns: Vec<String>,
    types: Vec<Column>,
    numbers: Numbers,
    /// These columns of a file hold no numbers, and are filled in every sampled row but perhaps the last.
    always_filled: Vec<usize>,
    /// This is set if the first rows have a column of numbers.
    pub has_numbers: bool,
}

/// Returns whether a cell is the label of a report's row of totals.
pub fn is_total(cell: &str) -> bool {
    TOTALS.iter().any(|label| cell.trim_end_matches(':').eq_ignore_ascii_case(label))
}

fn invalid(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

/// Returns the sample under the separator that fits best. `preferred` wins a tie.
fn best_sample<R: Read + Seek>(
    lines: &mut Lines<R>,
    start: Position,
    decoding: &Decoding,
    preferred: Option<u8>,
) -> io::Result<Sample> {
    let mut take = |separator| Sample::take(lines, start, separator, ROWS_FOR_LAYOUT);
    let mut best = take(decoding.separator.unwrap_or(SEPARATORS[0]))?;
    let score = |sample: &Sample| {
        let (fitting, agreeing, is_clean) = sample.score(decoding.columns.len());
        (fitting, agreeing, Some(sample.separator) == preferred, is_clean)
    };
    for separator in SEPARATORS.into_iter().skip(1).filter(|_| decoding.separator.is_none()) {
        best = Some(take(separator)?).filter(|other| score(other) > score(&best)).unwrap_or(best);
    }
    Ok(best)
}

/// Returns the number format for a stream that neither states its decimal mark nor shows it.
fn usual_numbers(separator: u8) -> Numbers {
    if separator == b';' { Numbers::Either } else { Numbers::Plain }
}

impl Table {
    /// Infers a file's number format and column types from its first rows. It leaves `lines` at the first row
    /// of data.
    pub fn of_file<R: Read + Seek>(lines: &mut Lines<R>, decoding: &Decoding) -> io::Result<Table> {
        let start = lines.position;
        let separator = best_sample(lines, start, decoding, None)?.separator;
        let sample = Sample::take(lines, start, separator, ROWS_FOR_TYPES)?;
        let (mut table, data) = Table::open(lines, start, &sample, decoding)?;
        let rows = || sample.rows[data..].iter().map(|(cells, _)| cells);
        if decoding.decimal.is_none() {
            table.numbers = Numbers::shown_by(rows().flatten(), table.numbers);
        }
        for (index, column) in table.types.iter_mut().enumerate().filter(|(_, own)| **own != Column::Text) {
            *column = Column::of(rows().filter_map(|cells| cells.get(index)));
        }
        let above = || rows().take(rows().len().saturating_sub(1));
        let is_filled = |index: &usize| {
            above().len() > 0 && above().all(|cells| cells.get(*index).is_some_and(|cell| !cell.is_empty()))
        };
        table.always_filled = (0..table.types.len())
            .filter(|index| !table.types[*index].has_numbers())
            .filter(is_filled)
            .collect();
        table.has_numbers = table.types.iter().any(|column| column.has_numbers());
        Ok(table)
    }

    /// What a cell means does not depend on the message's other cells. The first message that fits the
    /// `columns` settles the `separator` of its stream.
    pub fn of_message<R: Read + Seek>(
        lines: &mut Lines<R>,
        decoding: &Decoding,
        separator: &mut Option<u8>,
    ) -> io::Result<Table> {
        let (start, named) = (lines.position, decoding.columns.len());
        let sample = match decoding.separator.or(*separator).filter(|_| named > 0) {
            Some(known) => Sample::take(lines, start, known, 1)?,
            None => best_sample(lines, start, decoding, *separator)?,
        };
        let (table, data) = Table::open(lines, start, &sample, decoding)?;
        if named == 0 && data > 0 && data == sample.rows.len() {
            return Err(invalid("it has only a header; for messages without one, set `columns`".to_owned()));
        }
        if table.columns.len() > 1 && sample.fitting(table.columns.len()) > 0 {
            *separator = Some(sample.separator);
        }
        Ok(table)
    }

    /// Returns the table, and the index of the sample's first row of data.
    fn open<R: Read + Seek>(
        lines: &mut Lines<R>,
        start: Position,
        sample: &Sample,
        decoding: &Decoding,
    ) -> io::Result<(Table, usize)> {
        let (columns, data) = match &decoding.columns {
            named if named.is_empty() => Table::read_header(sample)?,
            named => {
                let is_header = |cells: &[String]| cells.iter().map(|cell| unescaped(cell)).eq(named);
                (named.clone(), sample.rows.first().is_some_and(|(cells, _)| is_header(cells)).into())
            }
        };
        lines.seek(data.checked_sub(1).map_or(start, |last| sample.rows[last].1))?;
        let column = |name: &String| {
            columns
                .iter()
                .find(|own| *own == name)
                .or(columns.iter().find(|own| own.eq_ignore_ascii_case(name)))
        };
        if let Some(name) = decoding.text.iter().find(|name| !columns.is_empty() && column(name).is_none()) {
            let fix = suggest(name, columns.iter().map(String::as_str));
            return Err(invalid(format!("there is no column `{name}`; {fix}")));
        }
        let stated = |name| {
            if decoding.text.iter().any(|text| column(text) == Some(name)) {
                Column::Text
            } else {
                Column::Unknown
            }
        };
        let table = Table {
            splitter: Splitter::new(sample.separator),
            types: columns.iter().map(stated).collect(),
            numbers: decoding.decimal.map_or(usual_numbers(sample.separator), Numbers::With),
            columns,
            always_filled: Vec::new(),
            has_numbers: false,
        };
        Ok((table, data))
    }

    fn read_header(sample: &Sample) -> io::Result<(Vec<String>, usize)> {
        let Some((header, data)) = sample.header() else { return Ok((Vec::new(), 0)) };
        let (header, Position { line, .. }) = &sample.rows[header];
        let name = |(index, name): (usize, &String)| {
            if name.is_empty() { format!("column_{}", index + 1) } else { unescaped(name).to_owned() }
        };
        let count = sample.widths().pop().unwrap_or_default().max(width(header));
        let columns: Vec<String> = header.iter().take(count).enumerate().map(name).collect();
        let is_reading = |name: &&String| {
            Column::Unknown.read(name, Numbers::Either).ok().is_none_or(|value| value.number().is_some())
        };
        if let Some(number) = columns.iter().filter(|name| is_number(name)).find(is_reading) {
            return Err(invalid(format!(
                "line {line} should be the header, but has the number {number}; add a header that names every column, or set `columns`"
            )));
        }
        match super::repeated_name(columns.iter().map(String::as_str)) {
            Some(name) => Err(invalid(format!("line {line} names two columns `{name}`; rename one"))),
            None => Ok((columns, data)),
        }
    }

    /// Returns the row that was read last.
    pub fn row(&self) -> &[u8] {
        &self.splitter.row
    }

    /// An empty row gives no record.
    pub fn next<R: Read + Seek>(&mut self, lines: &mut Lines<R>) -> Row<Option<Record>> {
        let (numbers, columns, separator) =
            (self.numbers, &self.columns, char::from(self.splitter.separator));
        let record = |cells: Vec<&str>| {
            if width(&cells) == 0 {
                return Ok(None);
            }
            if cells.len() < columns.len() || width(&cells) > columns.len() {
                let (has, wanted) = (cells.len(), columns.len());
                return Err(format!(
                    "the row has {has} cells and the header {wanted}, with {separator:?} as the `separator`"
                ));
            }
            // A meter may well have a channel called `total`, but that comes with its time.
            if self.always_filled.iter().any(|index| cells[*index].is_empty()) && is_total(cells[0]) {
                return Err("it looks like a row of totals, and not a reading".to_owned());
            }
            let mut record = RecordBuilder::new(160);
            for ((name, column), cell) in columns.iter().zip(&self.types).zip(cells) {
                record.push(name, column.read(cell, numbers)?);
            }
            Ok(Some(record.finish()))
        };
        Ok(self.splitter.next(lines)?.map(|cells| record(cells?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: impl AsRef<[u8]>) -> io::Result<Vec<String>> {
        read_as(text.as_ref(), &Decoding::default())
    }

    fn read_as(text: &[u8], decoding: &Decoding) -> io::Result<Vec<String>> {
        let mut lines = Lines::new(io::Cursor::new(text))?;
        let mut table = Table::of_file(&mut lines, decoding)?;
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
            let unicode_text = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
            for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                assert_eq!(
                    read(unicode_text.encode_utf16().flat_map(unit).collect::<Vec<_>>()).unwrap(),
                    expected
                );
            }
        }
    }

    #[test]
    fn a_point_groups_thousands_only_where_commas_are_decimal() {
        assert_eq!(
            read("a;b;c\n1.200;−1.019,75;1\u{a0}200\n").unwrap(),
            [r#"{"a":1200,"b":-1019.75,"c":1200}"#]
        );
        assert_eq!(read("a;b\n1.200;0.125\n").unwrap(), [r#"{"a":1.2,"b":0.125}"#]);
        assert_eq!(read("a\tb\n1.200\t2,5\n").unwrap(), [r#"{"a":1200,"b":2.5}"#]);
        for unclear in ["a;b;c\n1.200;2,5;0.125\n", "a;b\n1.200;2\n"] {
            assert_eq!(
                read(unclear).unwrap(),
                ["`1.200` could be 1.2 or 1200; set `decimal` to point or comma"]
            );
        }
    }

    #[test]
    fn addresses_and_the_columns_named_as_text_stay_as_they_are() {
        let with_text = |name: &str| {
            read_as(
                b"ip;t;version\n10.100.200.123;21,5;1.100\n",
                &Decoding { text: vec![name.into()], ..Default::default() },
            )
        };
        assert_eq!(with_text("version").unwrap(), [r#"{"ip":"10.100.200.123","t":21.5,"version":"1.100"}"#]);
        assert!(with_text("verison").unwrap_err().to_string().contains("did you mean `version`"));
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

    #[test]
    fn a_column_has_one_type() {
        let text = "v,phone,id,n\n+2.5E+00,+4930123456,\"01\",12E3\n-1.0E+00,+4930,\"7A3F\",7\n+4.5,4930,\"12E3\",ERR\n";
        assert_eq!(
            read(text).unwrap(),
            [
                r#"{"v":2.5,"phone":"+4930123456","id":"01","n":"12E3"}"#,
                r#"{"v":-1.0,"phone":"+4930","id":"7A3F","n":7}"#,
                r#"{"v":4.5,"phone":"4930","id":"12E3","n":"ERR"}"#,
            ]
        );
    }

    #[test]
    fn a_data_loggers_export_gives_only_its_readings() {
        let table = "\"TIMESTAMP\",\"RECORD\",\"AirT\"\r\n\"TS\",\"RN\",\"Deg C\"\r\n\"\",\"\",\"Avg\"\r\n\
        \"2026-03-01 00:10:00\",0,21.5\r\n\"2026-03-01 00:20:00\",1,\"NAN\"\r\n";
        for station in [
            "\"TOA5\",\"North\",\"CR1000\",\"1234\",\"Std.32\",\"a.CR1\",\"5\",\"T\"\r\n",
            "Station North\r\n",
            "",
        ] {
            assert_eq!(
                read(format!("{station}{table}")).unwrap(),
                [
                    r#"{"TIMESTAMP":"2026-03-01 00:10:00","RECORD":0,"AirT":21.5}"#,
                    r#"{"TIMESTAMP":"2026-03-01 00:20:00","RECORD":1,"AirT":null}"#,
                ]
            );
        }
        assert_eq!(read("id,t\ndock,ERR\ndock,2\n").unwrap().len(), 2);
    }

    #[test]
    fn a_last_column_without_a_name_is_still_a_column() {
        assert_eq!(read("a,b,\n1,2,3\n4,5,6\n").unwrap()[0], r#"{"a":1,"b":2,"column_3":3}"#);
        assert_eq!(read("a,b,\nu,v,w\nx,y,z\n").unwrap()[0], r#"{"a":"u","b":"v","column_3":"w"}"#);
        assert_eq!(read("Plant 4,week 9,\na,b,c\n4,5,6\n").unwrap(), [r#"{"a":4,"b":5,"c":6}"#]);
    }

    #[test]
    fn a_quoted_cell_keeps_its_line_breaks() {
        assert_eq!(
            read("a,b\r\n1,\"x\r\n\r\ny\nz\r\"\r\n2,3\r\n").unwrap()[0],
            r#"{"a":1,"b":"x\r\n\r\ny\nz\r"}"#
        );
    }

    #[test]
    fn a_reports_units_totals_and_ways_of_writing_numbers_mislead_nobody() {
        let rows = read("meter,at,kwh\n,,-\na,9:00,(3.25)\ntotal,9:00,4.5-\nb,9:01,２１．５\nTotal,,13.75\n")
            .unwrap();
        let expected = [
            r#"{"meter":"a","at":"9:00","kwh":-3.25}"#,
            r#"{"meter":"total","at":"9:00","kwh":-4.5}"#,
            r#"{"meter":"b","at":"9:01","kwh":21.5}"#,
            "it looks like a row of totals, and not a reading",
        ];
        assert_eq!(rows, expected);

        assert_eq!(read("note,v\n(1),2\n").unwrap(), [r#"{"note":"(1)","v":2}"#]);
    }

    #[test]
    fn a_first_row_without_a_reading_is_still_a_row() {
        for (text, first) in [
            (
                "sensor,,t\ndock,west,ERR\nyard,east,21.5\n",
                r#"{"sensor":"dock","column_2":"west","t":"ERR"}"#,
            ),
            ("site,t,h\ndock,-,-\nyard,20,50\n", r#"{"site":"dock","t":"-","h":"-"}"#),
            (
                "time,t,\n2026-03-01 10:00,NAN,fault\n2026-03-01 10:01,21.5,ok\n",
                r#"{"time":"2026-03-01 10:00","t":null,"column_3":"fault"}"#,
            ),
            (
                "sensor,t,\ndock,,offline\nyard,21.5,ok\n",
                r#"{"sensor":"dock","t":null,"column_3":"offline"}"#,
            ),
        ] {
            assert_eq!(read(text).unwrap()[0], first);
        }
    }

    #[test]
    fn an_id_keeps_its_spelling_however_many_plain_ones_came_before() {
        let rows = read(format!("id\n{}007\n12E3\n", "12\n".repeat(ROWS_FOR_TYPES))).unwrap();
        assert_eq!(rows[ROWS_FOR_TYPES..], [r#"{"id":"007"}"#, r#"{"id":"12E3"}"#]);
    }
}
