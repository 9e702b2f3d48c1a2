//! Reads the rows of a text in any format.

use std::io::{self, Read, Seek};

use weir_model::catalog::{Decoding, Format};

use super::{
    BadRow,
    csv::{self, Table},
    flat_json, json,
    lines::{LONGEST_ROW, Lines, NOT_UTF8, TOO_LONG},
    senml,
    shape::Shape,
};
use crate::{Record, Value};

pub struct Rows<R> {
    pub lines: Lines<R>,
    format: Format,
    senml: senml::Options,
    #[cfg(feature = "influx")]
    time_unit: Option<weir_model::catalog::TimeUnit>,
    table: Option<Table>,
    buffer: Vec<u8>,
    numbers: csv::Numbers,
    /// The JSON is a list or is indented, so lines do not divide it into rows.
    has_items: bool,
    shape: Shape,
}

impl<R: Read + Seek> Rows<R> {
    /// The reader starts at the first row of data.
    pub fn of_file(mut lines: Lines<R>, decoding: &Decoding) -> io::Result<Rows<R>> {
        let table = (decoding.format == Format::Csv).then(|| Table::of_file(&mut lines, decoding));
        Rows::new(lines, decoding, table.transpose()?, None)
    }

    /// `now_millis` is what relative times count from, if that is known.
    pub fn new(
        mut lines: Lines<R>,
        decoding: &Decoding,
        table: Option<Table>,
        now_millis: Option<i64>,
    ) -> io::Result<Rows<R>> {
        let has_items = decoding.format == Format::Jsonl
            && match lines.peek()?.trim_ascii_start() {
                [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
                [b'{', rest @ ..] => {
                    matches!(rest.iter().find(|byte| **byte != b' '), Some(b'\r' | b'\n'))
                        && rest.trim_ascii_start().starts_with(b"\"")
                }
                _ => false,
            };
        let (senml, numbers) =
            (senml::Options { units: decoding.units, now_millis }, decoding.decimal.into());
        let (buffer, shape) = Default::default();
        Ok(Rows {
            lines,
            format: decoding.format,
            senml,
            #[cfg(feature = "influx")]
            time_unit: decoding.time_unit,
            table,
            buffer,
            numbers,
            has_items,
            shape,
        })
    }

    /// Returns whether the text is CSV with numbers below its first row, which shows that row to be a header.
    pub fn has_numbers(&self) -> bool {
        self.table.as_ref().is_some_and(|table| table.has_numbers)
    }

    /// Returns the names of the CSV columns. Other formats have none.
    pub fn columns(&self) -> &[String] {
        self.table.as_ref().map_or(&[], |table| &table.columns)
    }

    /// Appends the next row's records, or returns `None` at the end. An empty row appends nothing.
    pub fn read(&mut self, out: &mut Vec<Record>) -> io::Result<Option<Result<(), BadRow>>> {
        if let Some(table) = &mut self.table {
            let row = table.next(&mut self.lines)?;
            let bad = |reason| {
                let mut bad = BadRow::new(reason, table.row());
                bad.context().columns = table.columns.clone();
                bad
            };
            return Ok(row.map(|row| row.map(|record| out.extend(record)).map_err(bad)));
        }
        if let Some(record) = self.lines.read_in_place(|text| self.shape.fit(text))? {
            out.push(record);
            return Ok(Some(Ok(())));
        }
        self.buffer.clear();
        let read = if self.has_items { Lines::read_item } else { Lines::read };
        if !read(&mut self.lines, &mut self.buffer)? {
            return Ok(None);
        }
        if self.format == Format::Senml && self.read_open_pack(out)? {
            return Ok(Some(Ok(())));
        }
        let row = self.parse_line(out);
        #[cfg(feature = "influx")]
        if self.format == Format::Influx
            && row.as_ref().is_err_and(|reason| reason.ends_with(super::influx::UNCLOSED))
            && self.read_open_point(out)?
        {
            return Ok(Some(Ok(())));
        }
        Ok(Some(row.map_err(|reason| BadRow::new(reason, &self.buffer))))
    }

    /// Reads on while a point's text is open. Unless that gives a sound point, it goes back, as for a pack.
    #[cfg(feature = "influx")]
    fn read_open_point(&mut self, out: &mut Vec<Record>) -> io::Result<bool> {
        // The point is parsed again at each line with a quote, so their number is bounded.
        const MOST_QUOTED_LINES: usize = 256;
        let (first, after_first_line, mut tries) = (self.buffer.len(), self.lines.position, 0);
        let mut known = first;
        while tries < MOST_QUOTED_LINES && known <= LONGEST_ROW && self.lines.read_ahead(&mut self.buffer)? {
            if self.buffer[std::mem::replace(&mut known, self.buffer.len())..].contains(&b'"') {
                match self.parse_line(out) {
                    Ok(()) => return Ok(true),
                    Err(reason) if reason.ends_with(super::influx::UNCLOSED) => tries += 1,
                    Err(_) => break,
                }
            }
        }
        self.buffer.truncate(first);
        self.lines.give_back(after_first_line).map(|()| false)
    }

    fn parse_line(&mut self, out: &mut Vec<Record>) -> Result<(), String> {
        if self.buffer.len() > LONGEST_ROW {
            return Err(TOO_LONG.into());
        }
        let line = std::str::from_utf8(&self.buffer[..self.buffer.len() - 1]).map_err(|_| NOT_UTF8)?;
        match self.format {
            Format::Jsonl if !self.has_items => self.shape.miss(line, flat_json::teach),
            Format::Senml if !self.senml.units => self.shape.miss(line, senml::teach),
            _ => {}
        }
        match self.format {
            _ if line.trim().is_empty() => {}
            Format::Senml => senml::parse(line, self.senml, out)?,
            Format::Jsonl => out.push(json::parse(line)?),
            Format::Value => out.push(
                [("value", csv::Column::Unknown.read(line.trim(), self.numbers)?)].into_iter().collect(),
            ),
            Format::Lines | Format::Csv => out.push([("line", Value::Text(line))].into_iter().collect()),
            #[cfg(feature = "influx")]
            Format::Influx => out.extend(super::influx::parse(line, self.time_unit, self.senml.now_millis)?),
            #[cfg(not(feature = "influx"))]
            Format::Influx => return Err(super::LEFT_OUT.to_owned()),
            Format::Sparkplug => return Err(super::LEFT_OUT.to_owned()),
        }
        Ok(())
    }

    /// Reads on while the line in the buffer leaves a SenML pack open. Unless that gives a sound
    /// pack, it goes back, so that one broken line costs no other.
    fn read_open_pack(&mut self, out: &mut Vec<Record>) -> io::Result<bool> {
        let is_open = |row: &[u8]| row.trim_ascii().starts_with(b"[") && !row.trim_ascii().ends_with(b"]");
        if !is_open(&self.buffer) {
            return Ok(false);
        }
        let (mut pack, after_first_line) = (self.buffer.clone(), self.lines.position);
        while is_open(&pack) && pack.len() <= LONGEST_ROW && self.lines.read_ahead(&mut pack)? {}
        let sound = std::str::from_utf8(&pack).is_ok_and(|pack| senml::parse(pack, self.senml, out).is_ok());
        if !sound {
            self.lines.give_back(after_first_line)?;
        }
        Ok(sound)
    }
}
