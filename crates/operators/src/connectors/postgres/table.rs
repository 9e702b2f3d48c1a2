//! What a sink needs to know of its table, and the statements that follow from that.

use anyhow::anyhow;
use hashbrown::HashMap;
use tokio_postgres::Client;
use weir_model::suggest;

use super::{PostgresSink, Upsert, cells::Shape, client::quoted};
use crate::api::probe::Failure;

/// A name counts as it is written, or else as SQL would fold it.
const FIND: &str = "
    SELECT c.oid, n.nspname::text, c.relname::text, c.relkind IN ('r', 'p') AND NOT c.relrowsecurity AND NOT c.relhasrules,
        has_schema_privilege(n.oid, 'CREATE')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'f') AND (
        pg_table_is_visible(c.oid) AND ARRAY[c.relname::text, quote_ident(c.relname)] && ARRAY[$1, lower($1)]
        OR ARRAY[n.nspname || '.' || c.relname, format('%I.%I', n.nspname, c.relname)] && ARRAY[$1, lower($1)])
    ORDER BY $1 IN (c.relname::text, n.nspname || '.' || c.relname) DESC LIMIT 1";

/// The server fills generated columns itself.
const COLUMNS: &str = "
    SELECT a.attname::text, a.atthasdef OR a.attidentity <> '' OR t.typdefault IS NOT NULL,
        EXISTS (SELECT FROM pg_constraint k WHERE k.conrelid = a.attrelid AND k.contype = 'p' AND a.attnum = ANY (k.conkey))
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = '' AND a.attidentity <> 'a'
    ORDER BY a.attnum";

#[derive(PartialEq)]
pub struct Column {
    pub name: String,
    pub shape: Shape,
    /// Leaving it out of a row is the same as giving it null.
    pub is_plain: bool,
    is_key: bool,
}

#[derive(PartialEq)]
pub struct Table {
    /// Both names are quoted, and have their schema.
    name: String,
    pub receipts: String,
    pub columns: Vec<Column>,
    by_name: HashMap<String, usize>,
    /// COPY cannot upsert, and knows no views, rules or row security.
    pub takes_copy: bool,
    pub may_create_receipts: bool,
}

impl Table {
    pub async fn describe(client: &Client, config: &PostgresSink) -> Result<Table, Failure> {
        let Some(found) = client.query_opt(FIND, &[&config.table]).await? else {
            return Err(Failure::Refused(anyhow!("the database has no table `{}`", config.table)));
        };
        let (oid, schema, is_ordinary): (u32, &str, bool) =
            (found.try_get(0)?, found.try_get(1)?, found.try_get(3)?);
        let [name, receipts] = [found.try_get(2)?, &*config.receipts_table]
            .map(|own| format!("{}.{}", quoted(schema), quoted(own)));
        let takes_copy = is_ordinary && config.upsert.is_none();
        let (typed, mut columns) = (client.prepare(&format!("SELECT * FROM {name}")).await?, Vec::new());
        for row in client.query(COLUMNS, &[&oid]).await? {
            let (name, has_default, is_primary): (String, bool, bool) =
                (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
            let shape = typed
                .columns()
                .iter()
                .find(|own| own.name() == name)
                .map_or(Shape::Other, |own| Shape::of(own.type_()));
            let is_key = is_primary && config.upsert == Some(Upsert::OnPrimaryKey);
            columns.push(Column { name, shape, is_plain: takes_copy && !has_default, is_key });
        }
        let by_name =
            columns.iter().enumerate().map(|(index, column)| (column.name.clone(), index)).collect();
        let mut table =
            Table { name, receipts, columns, by_name, takes_copy, may_create_receipts: found.try_get(4)? };
        match &config.upsert {
            Some(Upsert::On(keys)) => keys.iter().try_for_each(|key| table.mark_key(key))?,
            Some(Upsert::OnPrimaryKey) if !table.columns.iter().any(|column| column.is_key) => {
                let cause = anyhow!(
                    "`{}` has no primary key that a record can give; list columns in `upsert`",
                    config.table
                );
                return Err(Failure::Refused(cause));
            }
            _ => {}
        }
        Ok(table)
    }

    fn mark_key(&mut self, key: &str) -> Result<(), Failure> {
        let Some((index, _)) = self.find(key) else {
            let fix = suggest(key, self.columns.iter().map(|column| column.name.as_str()));
            return Err(Failure::Refused(anyhow!("`upsert` names `{key}`, which is no column; {fix}")));
        };
        self.columns[index].is_key = true;
        Ok(())
    }

    /// Returns a field's column, and whether their names agree in letter case too.
    pub fn find(&self, field: &str) -> Option<(usize, bool)> {
        let in_other_case = || self.columns.iter().position(|column| column.name.eq_ignore_ascii_case(field));
        self.by_name.get(field).map(|index| (*index, true)).or_else(|| Some((in_other_case()?, false)))
    }

    fn listed(&self, columns: impl IntoIterator<Item = usize>, each: impl Fn(String) -> String) -> String {
        Vec::from_iter(columns.into_iter().map(|index| each(quoted(&self.columns[index].name)))).join(", ")
    }

    pub fn copy(&self, columns: &[usize]) -> String {
        format!("COPY {} ({}) FROM STDIN", self.name, self.listed(columns.iter().copied(), |name| name))
    }

    /// An upsert changes only the columns that the record has.
    fn on_conflict(&self, columns: &[usize]) -> String {
        let keys =
            self.listed((0..self.columns.len()).filter(|index| self.columns[*index].is_key), |name| name);
        let others = columns.iter().copied().filter(|index| !self.columns[*index].is_key);
        match self.listed(others, |name| format!("{name} = excluded.{name}")) {
            _ if keys.is_empty() => String::new(),
            changes if changes.is_empty() => format!("ON CONFLICT ({keys}) DO NOTHING"),
            changes => format!("ON CONFLICT ({keys}) DO UPDATE SET {changes}"),
        }
    }

    pub fn insert(&self, columns: &[usize]) -> String {
        let names = self.listed(columns.iter().copied(), |name| name);
        let values = Vec::from_iter((1..=columns.len()).map(|number| format!("${number}"))).join(", ");
        format!("INSERT INTO {} ({names}) VALUES ({values}) {}", self.name, self.on_conflict(columns))
    }

    /// This writes nothing, and fails if the user may not insert or no unique index fits the upsert.
    pub fn rehearsal(&self) -> String {
        format!("EXPLAIN INSERT INTO {} DEFAULT VALUES {}", self.name, self.on_conflict(&[]))
    }
}
