//! The little that the store asks of a database. Queries are in the SQL that SQLite and PostgreSQL have in common,
//! with `?1` for the first value.

use anyhow::{Context, bail};
use prost::Message;

#[derive(Clone, Debug)]
pub enum Value {
    Integer(Option<i64>),
    Text(String),
    Blob(Vec<u8>),
}

/// Lists the values for a query.
macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::store::sql::Value::from($value)),*] };
}
pub(super) use values;

impl From<i64> for Value {
    fn from(number: i64) -> Value {
        Value::Integer(Some(number))
    }
}

/// The largest numbers are stored as negative ones, and read back as they were.
impl From<u64> for Value {
    fn from(number: u64) -> Value {
        Value::from(number as i64)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Value {
        Value::from(i64::from(flag))
    }
}

/// PostgreSQL takes no NUL in a text, and no name has one.
impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::Text(text.replace('\0', "\u{fffd}"))
    }
}

pub fn blob(message: &impl Message) -> Value {
    Value::Blob(message.encode_to_vec())
}

pub struct Row(pub Vec<Value>);

impl Row {
    pub fn optional(&self, column: usize) -> anyhow::Result<Option<i64>> {
        let Some(Value::Integer(number)) = self.0.get(column) else { bail!("a stored row lacks a number") };
        Ok(*number)
    }

    pub fn integer(&self, column: usize) -> anyhow::Result<i64> {
        self.optional(column)?.context("a stored row lacks a number")
    }

    pub fn text(&self, column: usize) -> anyhow::Result<&str> {
        let Some(Value::Text(text)) = self.0.get(column) else { bail!("a stored row lacks a text") };
        Ok(text)
    }

    pub fn bytes(&self, column: usize) -> anyhow::Result<&[u8]> {
        let Some(Value::Blob(bytes)) = self.0.get(column) else { bail!("a stored row lacks a message") };
        Ok(bytes)
    }

    pub fn message<M: Message + Default>(&self, column: usize) -> anyhow::Result<M> {
        M::decode(self.bytes(column)?).context("a stored row is damaged")
    }
}

pub trait Sql: Send {
    fn each(
        &self,
        query: &str,
        values: Vec<Value>,
        take: &mut dyn FnMut(Row) -> anyhow::Result<()>,
    ) -> anyhow::Result<()>;
    /// It is only for a transaction. Its error may come with a later query, or with the commit.
    fn execute(&self, statement: &str, values: Vec<Value>) -> anyhow::Result<()>;
    fn begin(&self) -> anyhow::Result<()>;
    fn commit(&self) -> anyhow::Result<()>;
    fn roll_back(&self);
}

impl dyn Sql + '_ {
    pub fn rows<T>(
        &self,
        query: &str,
        values: Vec<Value>,
        read: impl Fn(&Row) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        let mut rows = Vec::new();
        self.each(query, values, &mut |row| read(&row).map(|read| rows.push(read)))?;
        Ok(rows)
    }

    pub fn one(&self, query: &str, values: Vec<Value>) -> anyhow::Result<Row> {
        self.rows(query, values, |row| Ok(Row(row.0.clone())))?.pop().context("a stored row is missing")
    }

    /// Makes all of `work`'s writes, or none.
    pub fn write<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        let outcome = self.begin().and_then(|()| work()).and_then(|value| self.commit().map(|()| value));
        outcome.inspect_err(|_| self.roll_back())
    }

    /// Adds a row, or replaces the one that has the same values in the first `keys` of its `columns`.
    pub fn put(
        &self,
        table: &str,
        (keys, columns): (usize, &[&str]),
        values: Vec<Value>,
    ) -> anyhow::Result<()> {
        let updates =
            Vec::from_iter(columns[keys..].iter().map(|name| format!("{name} = excluded.{name}"))).join(", ");
        let (keys, places, columns) = (columns[..keys].join(", "), places(columns.len()), columns.join(", "));
        let conflict = format!("ON CONFLICT ({keys}) DO UPDATE SET {updates}");
        self.execute(&format!("INSERT INTO {table} ({columns}) VALUES ({places}) {conflict}"), values)
    }
}

pub fn places(count: usize) -> String {
    Vec::from_iter((1..=count).map(|place| format!("?{place}"))).join(", ")
}

/// Returns a condition that holds for the rows of these teams, and adds its values. `None` means all teams.
pub fn of_teams(teams: Option<&[String]>, values: &mut Vec<Value>) -> String {
    let Some(teams) = teams else { return "1 = 1".to_owned() };
    let mut place = |team: &String| {
        values.push(team.as_str().into());
        format!("team = ?{} OR ", values.len())
    };
    format!("({}1 = 0)", teams.iter().map(&mut place).collect::<String>())
}
