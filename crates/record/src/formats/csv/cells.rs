//! What a cell means: a gap, a boolean, a number or text.

use weir_model::catalog::Decimal;

use crate::{
    Value,
    formats::{flat_json::plain_number, json::is_failed_reading},
};

/// This says how a stream writes its numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Numbers {
    /// This mark is the decimal one. The other mark, spaces and apostrophes group thousands.
    With(Decimal),
    /// Points are decimal, and nothing says that `1,5` is a number.
    Plain,
    /// Nothing says which mark is decimal, so a cell has to show that by itself.
    Either,
}

/// This is a column's type, as the first rows of a file show it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Column {
    Unknown,
    Numbers,
    /// The column has only whole numbers so far, which may be ids.
    Whole,
    /// The column has words and no numbers so far.
    Words,
    /// The column holds ids, or the user has declared it text.
    Text,
}

/// This says whether a number's spelling suggests a reading or an id.
#[derive(PartialEq)]
enum Spelling {
    Reading,
    /// A number like `12E3`, `+4930` or `05.5` is a reading among readings, and otherwise an id.
    Doubtful,
    /// A number like `007` or `+4930123456` is an id.
    Id,
}

impl From<Option<Decimal>> for Numbers {
    fn from(stated: Option<Decimal>) -> Numbers {
        stated.map_or(Numbers::Plain, Numbers::With)
    }
}

/// Parses a number with that decimal mark. Its thousands may be grouped, as in `1.019,75`.
fn parse(cell: &str, decimal: Decimal) -> Option<Value<'static>> {
    let (mark, other) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
    let magnitude = cell.strip_prefix(['-', '+', '\u{2212}']).unwrap_or(cell);
    if !magnitude.starts_with(|c: char| c.is_ascii_digit() || c == mark) {
        return None;
    }
    let (whole, fraction) = magnitude.split_at(magnitude.find(mark).unwrap_or(magnitude.len()));
    let groups: Vec<&str> = whole.split([other, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}']).collect();
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..]
            .iter()
            .all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()))
        && !cell.starts_with('+')
        && cell.parse::<std::net::Ipv4Addr>().is_err();
    let sign = if cell.starts_with(['-', '\u{2212}']) { "-" } else { "" };
    let digits = (groups.len() == 1 || is_grouped).then(|| groups.concat())?;
    Value::parse_number(&format!("{sign}{digits}{}", fraction.replacen(mark, ".", 1)))
}

impl Numbers {
    /// Returns the decimal mark that a file's cells agree on, or `fallback` if they show none or both.
    pub fn shown_by<'a>(cells: impl Iterator<Item = &'a String>, fallback: Numbers) -> Numbers {
        let (mut point, mut comma) = (false, false);
        for cell in cells.filter(|cell| cell.contains(['.', ','])) {
            let [as_point, as_comma] =
                [Decimal::Point, Decimal::Comma].map(|mark| parse(cell, mark).is_some());
            (point, comma) = (point || (as_point && !as_comma), comma || (as_comma && !as_point));
        }
        match (point, comma) {
            (true, false) => Numbers::With(Decimal::Point),
            (false, true) => Numbers::With(Decimal::Comma),
            _ => fallback,
        }
    }

    /// The error says that the cell could be either of two numbers.
    fn parse(self, cell: &str) -> Result<Option<Value<'static>>, String> {
        let [point, comma] = [Decimal::Point, Decimal::Comma].map(|mark| move || parse(cell, mark));
        Ok(match self {
            Numbers::Plain => point().filter(|_| cell.contains('.') || !cell.contains([',', ' '])),
            Numbers::With(Decimal::Point) => point(),
            Numbers::With(Decimal::Comma) => comma(),
            Numbers::Either => match (point(), comma()) {
                (Some(a), Some(b)) if a != b => {
                    let (a, b) = (a.key(), b.key());
                    return Err(format!("`{cell}` could be {a} or {b}; set `decimal` to point or comma"));
                }
                (a, b) => a.or(b),
            },
        })
    }
}

/// Respells an accountant's negative, `(3.25)` or `3.25-`, or full-width digits. Other ASCII gives `None`.
fn respelt(cell: &str) -> Option<String> {
    let narrow = |c: char| {
        char::from_u32(u32::from(c).wrapping_sub(0xfee0)).filter(char::is_ascii_graphic).unwrap_or(c)
    };
    let negative = cell.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).or(cell.strip_suffix('-'));
    negative
        .map(|magnitude| format!("-{magnitude}"))
        .or_else(|| (!cell.is_ascii()).then(|| cell.chars().map(narrow).collect()))
}

pub fn is_number(cell: &str) -> bool {
    Numbers::Either.parse(cell) != Ok(None)
}

fn look(number: &str) -> Spelling {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    match number.as_bytes() {
        [b'0', b'0'..=b'9', ..] if is_digits(number) => Spelling::Id,
        [b'0', b'0'..=b'9', ..] => Spelling::Doubtful,
        [b'+', digits @ ..] if is_digits(&number[1..]) => match digits.len() {
            ..4 => Spelling::Reading,
            4..7 => Spelling::Doubtful,
            _ => Spelling::Id,
        },
        _ if number.contains(['e', 'E']) && number.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
            Spelling::Doubtful
        }
        _ => Spelling::Reading,
    }
}

/// Returns whether a spreadsheet would run the text as a formula, unless an apostrophe precedes it.
pub fn looks_like_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@'])
}

/// Removes the apostrophe that a CSV sink puts before text that looks like a formula.
pub fn unescaped(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| looks_like_formula(rest.trim_start_matches('\''))).unwrap_or(cell)
}

impl Column {
    /// A stray word among readings, such as `ERR`, does not make them text.
    pub fn of<'a>(cells: impl Iterator<Item = &'a String>) -> Column {
        let (mut measured, mut whole, mut ids, mut codes, mut words) = (0, 0, 0, 0, 0);
        for cell in cells.filter(|cell| !cell.is_empty() && !is_failed_reading(cell)) {
            let is_code =
                || cell.contains(|c: char| c.is_ascii_digit()) && cell.chars().all(char::is_alphanumeric);
            let plain = respelt(cell).filter(|plain| plain.contains(['.', ',']) || !cell.is_ascii());
            let cell = plain.as_ref().filter(|plain| is_number(plain)).unwrap_or(cell);
            match is_number(cell).then(|| look(cell)) {
                Some(Spelling::Reading) if cell.contains(['.', ',', '-', '\u{2212}']) => measured += 1,
                Some(Spelling::Reading) => whole += 1,
                Some(Spelling::Id) => ids += 1,
                Some(Spelling::Doubtful) => {}
                None if is_code() => codes += 1,
                None => words += 1,
            }
        }
        match () {
            () if measured > 0 => Column::Numbers,
            () if ids > 0 || (codes > 0 && 4 * codes >= whole) => Column::Text,
            () if whole > 0 => Column::Whole,
            () if words > 0 => Column::Words,
            () => Column::Unknown,
        }
    }

    pub fn has_numbers(self) -> bool {
        matches!(self, Column::Numbers | Column::Whole)
    }

    /// The error is the reason for rejecting the row.
    pub fn read(self, cell: &str, numbers: Numbers) -> Result<Value<'_>, String> {
        // Most cells are plain numbers, and need none of the checks below.
        let is_plain =
            matches!(numbers, Numbers::Plain | Numbers::With(Decimal::Point)) && self != Column::Text;
        if let Some(number) = plain_number(cell).filter(|_| is_plain) {
            return Ok(number);
        }
        Ok(match cell {
            "" => Value::Null,
            _ if cell.contains('\0') => {
                return Err("it has a NUL inside a value; is it text, in UTF-8?".to_owned());
            }
            _ if self == Column::Text => Value::Text(unescaped(cell)),
            "true" | "True" | "TRUE" => Value::Bool(true),
            "false" | "False" | "FALSE" => Value::Bool(false),
            _ if self != Column::Words && is_failed_reading(cell) => Value::Null,
            _ if self.has_numbers()
                && let Some(plain) = respelt(cell)
                && let Some(number) = numbers.parse(&plain)? =>
            {
                number
            }
            _ => match numbers.parse(cell)? {
                Some(number) if self == Column::Numbers || look(cell) == Spelling::Reading => number,
                Some(number)
                    if self == Column::Whole
                        && look(cell) == Spelling::Doubtful
                        && cell.contains(['+', '.', ',']) =>
                {
                    number
                }
                _ => Value::Text(unescaped(cell)),
            },
        })
    }
}

/// Types a value that stands alone as a cell would be typed.
pub fn lone_value(text: &str) -> Value<'_> {
    Column::Unknown.read(text.trim(), Numbers::Plain).unwrap_or(Value::Text(text))
}
