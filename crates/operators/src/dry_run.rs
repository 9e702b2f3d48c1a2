//! Runs operators on one thread, outside any worker, to learn about a file before it is used.

use std::{path::Path, time::Duration};

use weir_record::Record;

use crate::api::{
    BuildArgs, BuiltOperator, Config, Emitted, Input, OperatorContext, OperatorSpec, Out, clock, host::Host,
    paths::PathPolicy,
};

/// Passes the rows of the source that starts `chain` through the rest of it. For each row, `each`
/// gets what came out. Returns the CPU time that it took.
fn run(
    chain: &[Config],
    directory: &Path,
    mut each: impl FnMut(&[Record], Option<String>),
) -> anyhow::Result<Duration> {
    let paths = PathPolicy { allowed: vec![directory.canonicalize()?], denied: Vec::new() };
    let (host, mut out) = (Host { paths, ..Host::default() }, Out::default());
    let context = || OperatorContext::alone(host.clone());
    let build = |config: &Config| BuiltOperator::new(&OperatorSpec::of(config.clone()), &[], &context(), 0);
    let mut chain = chain.iter().map(build).collect::<Result<Vec<_>, _>>()?;
    let Some((BuiltOperator::Source(source), operators)) = chain.split_first_mut() else {
        anyhow::bail!("a chain starts with a source")
    };
    let (start, mut records) = (clock::thread_cpu(), Vec::new());
    while let Some(row) = source.next(clock::Nanos::MAX, &mut records)? {
        for logic in operators.iter_mut() {
            let BuiltOperator::Operator(operator) = logic else { continue };
            records.drain(..).for_each(|record| {
                drop(operator.process(&Input { record: &record, sender: "", time: 0 }, &mut out));
                if out.take_pass() {
                    out.push(record);
                }
            });
            records.extend(out.items.drain(..).filter_map(|item| {
                if let Emitted::Record(_, record) = item.made { Some(record) } else { None }
            }));
        }
        each(&records, row.rejection.map(|bad| bad.reason));
        records.clear();
    }
    Ok(Duration::from_nanos(clock::age(start, clock::thread_cpu())))
}

/// Returns the CPU time that a chain of operators needs for all that its source reads. Paths start at `directory`.
pub fn cpu_time(chain: &[Config], directory: &Path) -> anyhow::Result<Duration> {
    run(chain, directory, |_, _| {})
}

/// Calls `each` with every row's records, or with the reason for which the row is rejected.
pub fn read(
    source: &Config,
    directory: &Path,
    mut each: impl FnMut(Result<Vec<serde_json::Value>, String>),
) -> anyhow::Result<()> {
    let to_json = |record: &Record| serde_json::from_str(&record.json()).map_err(|error| error.to_string());
    let row = |records: &[Record], rejection: Option<String>| {
        each(rejection.map_or_else(|| records.iter().map(to_json).collect(), Err))
    };
    run(std::slice::from_ref(source), directory, row).map(drop)
}

/// Reads an operator's carried files as it would itself. Their names start at `directory`.
pub fn check_carried_files(config: &Config, directory: &Path) -> anyhow::Result<()> {
    let context =
        OperatorContext::alone(Host { unpacked_files: Some(directory.to_owned()), ..Host::default() });
    let spec = OperatorSpec::of(config.clone());
    config.check_carried_files(&BuildArgs { spec: &spec, state: &[], context: &context, now: 0 })
}
