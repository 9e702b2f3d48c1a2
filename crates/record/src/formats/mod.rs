//! Converts between text and records. An error is the reason for which a row is rejected.

pub mod csv;
pub mod encode;
mod flat_json;
#[cfg(feature = "influx")]
pub mod influx;
pub mod json;
pub mod lines;
pub mod message;
pub mod rows;
pub mod senml;
mod shape;
mod text;
pub mod time;

const LEFT_OUT: &str = "this build of Weir cannot use that format here";

/// This holds a row that cannot be used, and the reason.
#[derive(Debug, PartialEq)]
pub struct BadRow {
    pub reason: String,
    pub text: String,
    /// This is what it takes to read the row again, beside its text and its source's settings.
    pub context: Option<Box<RowContext>>,
}

#[derive(Debug, Default, PartialEq)]
pub struct RowContext {
    /// A row of CSV stood under this header.
    pub columns: Vec<String>,
    /// Its source would have added these fields.
    pub added: Option<crate::Record>,
}

impl BadRow {
    pub fn new(reason: String, row: &[u8]) -> BadRow {
        let row = row.strip_suffix(b"\n").unwrap_or(row);
        // Of a row that is too long, only the start was ever read.
        let kept = if row.len() > lines::LONGEST_ROW { &row[..1024] } else { row };
        BadRow { reason, text: String::from_utf8_lossy(kept).into_owned(), context: None }
    }

    pub fn context(&mut self) -> &mut RowContext {
        self.context.get_or_insert_default()
    }

    /// Prefixes the reason with the place that the row came from.
    pub fn at(self, place: impl std::fmt::Display) -> BadRow {
        BadRow { reason: format!("{place}: {}", self.reason), ..self }
    }
}

/// Finds a name that occurs twice. Most records are small, and for those a scan is faster than a set.
fn repeated_name<'a>(names: impl ExactSizeIterator<Item = &'a str> + Clone) -> Option<&'a str> {
    if names.len() <= 16 {
        return names
            .clone()
            .enumerate()
            .find(|(index, name)| names.clone().take(*index).any(|other| other == *name))
            .map(|(_, name)| name);
    }
    let mut seen = std::collections::HashSet::new();
    names.into_iter().find(|name| !seen.insert(*name))
}
