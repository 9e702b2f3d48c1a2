//! Adds to a record the columns of its row in a table.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use hashbrown::HashMap;
use weir_model::catalog::{self, Otherwise};

use crate::{
    formats::message::Message,
    logic::{Input, Operator, Out},
    record::{Record, RecordBuilder, Value},
};

/// It is held in memory, at a few times this.
const LARGEST_TABLE: u64 = 32 << 20;

pub struct Annotate {
    config: catalog::Annotate,
    rows: HashMap<Vec<u8>, Record>,
    /// Every column, null.
    blank: Record,
}

impl Annotate {
    pub fn load(config: &catalog::Annotate, path: &Path) -> anyhow::Result<Annotate> {
        Annotate::read(config, path).with_context(|| format!("cannot use {} as a table", config.table))
    }

    fn read(config: &catalog::Annotate, path: &Path) -> anyhow::Result<Annotate> {
        ensure!(path.metadata()?.len() <= LARGEST_TABLE, "it is larger than 32 MiB");
        let text = match &config.key_separator {
            None => std::fs::read(path)?,
            Some(separator) => {
                let text = std::fs::read_to_string(path)?;
                text.split_inclusive('\n')
                    .map(|line| line.replacen(separator, ",", 1))
                    .collect::<String>()
                    .into()
            }
        };
        let (mut table, mut records) = (Message::new(text.into(), &config.decoding, None), Vec::new());
        let mut annotate =
            Annotate { config: config.clone(), rows: HashMap::default(), blank: Record::from_iter([]) };
        while let Some(row) = table.next(&mut records) {
            let added = row
                .map_err(|bad| anyhow!(bad.reason))
                .and_then(|()| records.drain(..).try_for_each(|row| annotate.add(&row)));
            match (added, table.line()) {
                (Err(error), Some(line)) => return Err(error.context(format!("line {line}"))),
                (added, _) => added?,
            }
        }
        ensure!(!annotate.rows.is_empty(), "it has no rows");
        Ok(annotate)
    }

    fn add(&mut self, row: &Record) -> anyhow::Result<()> {
        let column = &self.config.table_key;
        let key = row.get(column).with_context(|| {
            format!("there is no column `{column}`; name the one to match with `table_key`")
        })?;
        let mut others = RecordBuilder::new(row.0.len());
        row.raw_fields().filter(|field| !field.is(column)).for_each(|field| others.copy(field));
        let others = others.finish();
        if others.fields().any(|(name, _)| self.blank.raw(name).is_none()) {
            self.blank =
                self.blank.completed_by(&others.fields().map(|(name, _)| (name, Value::Null)).collect());
        }
        match self.rows.insert(key.key().as_bytes().into(), others.clone()) {
            Some(earlier) if earlier != others => bail!("`{}` has two different rows; remove one", key.key()),
            _ => Ok(()),
        }
    }
}

impl Operator for Annotate {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let catalog::Annotate { key, table, otherwise, .. } = &self.config;
        match (self.rows.get(&*record.key(key)?), otherwise) {
            (Some(row), _) => out.push(record.completed_by(row)),
            (None, Otherwise::Clear) => out.push(record.completed_by(&self.blank)),
            (None, Otherwise::Reject) => return Err(format!("its `{key}` is not in {table}")),
            (None, Otherwise::Drop) => {}
        }
        Ok(())
    }
}
