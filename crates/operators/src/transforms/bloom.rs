//! Tests an id against a list that is too long to hold.

use std::{fs::File, path::Path};

use anyhow::{Context, bail, ensure};
use weir_model::catalog::{self, Otherwise};
use weir_record::{
    Value,
    formats::{csv::lone_value, lines::Lines},
};
use xxhash_rust::xxh3::xxh3_64;

use crate::api::{Input, Operator, Out};

pub struct BloomFilter {
    config: catalog::BloomFilter,
    /// The filter is given hashes that every node agrees on, so a move changes no answer.
    filter: fastbloom::BloomFilter,
}

fn each_member(path: &Path, separator: Option<&str>, mut each: impl FnMut(&str)) -> anyhow::Result<()> {
    let (mut lines, mut line) = (Lines::new(File::open(path)?)?, Vec::new());
    while lines.read(&mut line)? {
        let member = std::str::from_utf8(&line)
            .with_context(|| format!("line {} is not UTF-8", lines.position.line))?;
        let member = separator.and_then(|separator| member.split(separator).next()).unwrap_or(member);
        // A spreadsheet may have quoted the member.
        let member = member.trim().trim_matches('"');
        if !member.is_empty() {
            each(member);
        }
        // A record holds the id 7.0 as a number, whose key is `7`, so that key is a member too.
        if let number @ Value::Float(_) = lone_value(member)
            && number.key() != member
        {
            each(&number.key());
        }
        line.clear();
    }
    Ok(())
}

impl BloomFilter {
    pub fn load(config: &catalog::BloomFilter, path: &Path) -> anyhow::Result<BloomFilter> {
        let load = || {
            let (mut members, mut in_all, separator) =
                (0, vec![",", ";", "\t"], config.key_separator.as_deref());
            each_member(path, separator, |member| {
                members += 1;
                in_all.retain(|separator| member.contains(separator));
            })?;
            ensure!(members > 0, "it is empty");
            if let (Some(found), None) = (in_all.first(), separator) {
                bail!("it has several columns; to use the first, set `key_separator: {found:?}`");
            }
            let filter = fastbloom::BloomFilter::with_false_pos(config.false_positive_rate);
            let mut filter = filter.seed(&0).expected_items(members);
            each_member(path, separator, |member| _ = filter.insert_hash(xxh3_64(member.as_bytes())))?;
            Ok(BloomFilter { config: config.clone(), filter })
        };
        load().with_context(|| format!("cannot use {} as a list of members", config.members))
    }
}

impl Operator for BloomFilter {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let catalog::BloomFilter { field, otherwise, clear, members, .. } = &self.config;
        match (self.filter.contains_hash(xxh3_64(&record.key(field)?)), otherwise) {
            (true, _) => out.push((*record).clone()),
            (false, Otherwise::Clear) => out.push(record.with(&[(clear, Value::Null)])),
            (false, Otherwise::Reject) => return Err(format!("its `{field}` is not in {members}")),
            (false, Otherwise::Drop) => {}
        }
        Ok(())
    }
}
