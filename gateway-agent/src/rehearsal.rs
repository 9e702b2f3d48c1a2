//! Runs operators on one thread, outside any worker, to learn about a file before it is used.

use std::{path::Path, time::Duration};

use weir_model::{catalog::Config, priority::MEDIUM};

use crate::{clock, operators::Logic, paths::PathPolicy, record::Record};

/// Passes the rows of the source that starts `chain` through the rest of it. For each row, `each`
/// gets what came out. Returns the CPU time that it took.
fn run(
    chain: &[Config],
    directory: &Path,
    mut each: impl FnMut(&[Record], Option<String>),
) -> anyhow::Result<Duration> {
    let paths = PathPolicy { allowed: vec![directory.canonicalize()?], denied: Vec::new() };
    let mut chain =
        chain.iter().map(|config| Logic::new(config, &[], &paths, 0)).collect::<Result<Vec<_>, _>>()?;
    let Some((Logic::Source(source), operators)) = chain.split_first_mut() else {
        anyhow::bail!("a chain starts with a source")
    };
    let (start, mut records, mut next) = (clock::thread_cpu(), Vec::new(), Vec::new());
    while let Some(row) = source.next(clock::Nanos::MAX, &mut records)? {
        for logic in operators.iter_mut() {
            let Logic::Operator(operator) = logic else { continue };
            records.drain(..).for_each(|record| drop(operator.process(&record, &mut { MEDIUM }, &mut next)));
            std::mem::swap(&mut records, &mut next);
        }
        each(&records, row.rejection);
        records.clear();
    }
    Ok(Duration::from_nanos(clock::age(start, clock::thread_cpu())))
}

/// The CPU time that a chain of operators needs for all that its source reads. Paths start at `directory`.
pub fn cpu_time(chain: &[Config], directory: &Path) -> anyhow::Result<Duration> {
    run(chain, directory, |_, _| {})
}

/// Calls `each` with every row's records, or with the reason for which the row is rejected.
pub fn read(
    source: &Config,
    directory: &Path,
    mut each: impl FnMut(Result<Vec<serde_json::Value>, String>),
) -> anyhow::Result<()> {
    let to_json = |record: &Record| {
        let mut text = Vec::new();
        record.write_json(&mut text);
        serde_json::from_slice(&text).map_err(|error| error.to_string())
    };
    let row = |records: &[Record], rejection: Option<String>| {
        each(rejection.map_or_else(|| records.iter().map(to_json).collect(), Err))
    };
    run(std::slice::from_ref(source), directory, row).map(drop)
}
