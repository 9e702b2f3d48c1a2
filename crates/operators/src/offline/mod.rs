//! Runs a whole pipeline on sample files, on one thread and in simulated time. No source and no sink is built.

mod flow;
pub mod sample;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use flow::Flow;
use sample::Sample;
use weir_model::{
    catalog::Role,
    pipeline::{self, fields::FieldSet, streams},
    suggest,
};
use weir_proto::v1 as pb;
use weir_record::Record;

use crate::{
    CATALOG,
    api::{Config, clock},
};

pub struct Rejection {
    pub operator: String,
    /// This is the dead letter, as a stream from the output `rejected` would carry it.
    pub letter: Record,
}

#[derive(Default)]
pub struct Outcome {
    /// Each sink has the records that it would have got, in the order of the file's operators.
    pub outputs: Vec<(String, Vec<Record>)>,
    pub rejected: Vec<Rejection>,
    /// These are the fields that each source's records had.
    pub fields: BTreeMap<String, FieldSet>,
    /// Each of these operators goes by times of arrival, although its records have a time in this field.
    pub unused_times: BTreeMap<String, String>,
}

/// The pipeline's variables must be filled in, and its carried files lie in `directory`. `inputs` has a file for each
/// source, and may have one that stands in for the database of an `annotate`.
pub fn run(
    pipeline: &pb::Pipeline,
    directory: &Path,
    inputs: &BTreeMap<String, PathBuf>,
) -> anyhow::Result<Outcome> {
    ensure!(pipeline.engine.is_none(), "its operators are in another engine, so only that can run them");
    let shape = pipeline::validate(pipeline, CATALOG)?;
    let mut configs = pipeline.operators.iter().map(Config::new).collect::<Result<Vec<_>, _>>()?;
    let takes_input =
        |(own, config): &(&pb::Operator, &Config)| config.role() == Role::Source || own.kind == "annotate";
    let known: Vec<&str> = pipeline
        .operators
        .iter()
        .zip(&configs)
        .filter(takes_input)
        .map(|(own, _)| own.name.as_str())
        .collect();
    if let Some(stranger) = inputs.keys().find(|name| !known.contains(&name.as_str())) {
        anyhow::bail!("there is input for `{stranger}`, which is not a source; {}", suggest(stranger, known));
    }
    let mut samples = Vec::new();
    for (index, operator) in pipeline.operators.iter().enumerate() {
        match (inputs.get(&operator.name), configs[index].role()) {
            (Some(path), Role::Source) => {
                let behind = streams::behind(pipeline, &operator.name);
                let behind = shape
                    .graph
                    .order
                    .iter()
                    .filter(|next| behind.contains(shape.graph.names[**next].as_str()));
                let times = behind.filter_map(|next| configs[*next].event_time().cloned());
                samples
                    .push((index, Sample::open(path, configs[index].decoding())?.timed_by(times.collect())));
            }
            (None, Role::Source) => anyhow::bail!(
                "the source `{}` has no input; give it a file, which may be empty",
                operator.name
            ),
            (Some(path), _) => configs[index] = with_table(operator, path)?,
            (None, _) => {}
        }
    }
    let outcome = Flow::new(pipeline, &shape.graph, configs, directory).and_then(|flow| feed(flow, samples));
    clock::simulate(None);
    outcome
}

fn with_table(annotate: &pb::Operator, path: &Path) -> anyhow::Result<Config> {
    let (mut operator, path) = (annotate.clone(), std::path::absolute(path)?);
    let settings = &mut operator.config.get_or_insert_default().fields;
    settings.retain(|key, _| ["key", "table_key", "otherwise"].contains(&key.as_str()));
    settings.insert("table".to_owned(), path.to_str().context("its path is not UTF-8")?.into());
    Ok(Config::new(&operator)?)
}

/// Gives the sources' rows to the pipeline in the order of their times. Rows without one take turns.
fn feed(mut flow: Flow, mut samples: Vec<(usize, Sample)>) -> anyhow::Result<Outcome> {
    loop {
        let heads = samples
            .iter_mut()
            .enumerate()
            .map(|(place, (_, sample))| Ok(sample.peek()?.map(|order| (order, place))));
        let Some((_, place)) = heads.collect::<anyhow::Result<Vec<_>>>()?.into_iter().flatten().min() else {
            break;
        };
        let (source, sample) = &mut samples[place];
        sample.take().map_or(Ok(()), |row| flow.read(*source, row))?;
    }
    let fields = samples
        .into_iter()
        .filter(|(_, own)| !own.fields.is_empty())
        .map(|(source, own)| (flow.name(source).to_owned(), own.fields));
    Ok(Outcome { fields: fields.collect(), ..flow.end()? })
}
