//! Warns of fields that a pipeline names and its sample files lack. A sample need not show every field, so this is
//! no error.

use std::{collections::BTreeMap, path::Path};

use weir_model::{
    Problems,
    files::Document,
    pipeline::{
        self,
        fields::{self, FieldSet},
        template,
    },
};
use weir_operators::{CATALOG, offline::sample::Sample};
use weir_proto::v1 as pb;

use super::output::{note, printable};
use crate::commands::offline::cases::Case;

const MOST_ROWS: usize = 1000;

/// The pipeline's variables must be filled in.
pub fn misspelt(
    document: &Document,
    pipeline: &pb::Pipeline,
    sampled: &BTreeMap<String, FieldSet>,
) -> Vec<String> {
    let (Ok(shape), mut problems) = (pipeline::validate(pipeline, CATALOG), Problems::default()) else {
        return Vec::new();
    };
    fields::check((pipeline, &[]), &shape, sampled, &mut problems);
    problems
        .0
        .iter_mut()
        .for_each(|problem| problem.message = format!("warning: in the sample, {}", problem.message));
    problems
        .0
        .into_iter()
        .take(50)
        .map(|problem| document.explain(Problems(vec![problem])).to_string())
        .collect()
}

/// Looks at the inputs of the pipeline's tests, and at the files beside it that its sources name.
pub fn warn(document: &Document, file: &Path, written: &pb::Pipeline) {
    let (pipeline, cases, mut sampled) =
        (template::example(written).0, Case::all_of(file).unwrap_or_default(), BTreeMap::new());
    for operator in &pipeline.operators {
        let Some(settings) =
            CATALOG.settings(operator).filter(|own| own.role() == weir_model::catalog::Role::Source)
        else {
            continue;
        };
        let beside = settings.path().map(|path| file.with_file_name(path));
        let files = cases.iter().filter_map(|case| case.inputs.get(&operator.name).cloned()).chain(beside);
        for mut sample in files
            .filter(|path| path.is_file())
            .filter_map(|path| Sample::open(&path, settings.decoding()).ok())
        {
            std::iter::from_fn(|| sample.peek().ok()?.and_then(|_| sample.take()))
                .take(MOST_ROWS)
                .for_each(drop);
            sampled.entry(operator.name.clone()).or_insert_with(FieldSet::new).extend(sample.fields);
        }
    }
    sampled.retain(|_, fields| !fields.is_empty());
    misspelt(document, &pipeline, &sampled)
        .iter()
        .flat_map(|warning| warning.lines())
        .for_each(|line| note(&printable(line)));
}
