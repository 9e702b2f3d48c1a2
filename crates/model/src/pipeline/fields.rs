//! Follows fields from the sources to the sinks, to find settings that name a field which never comes.

use std::collections::{BTreeMap, BTreeSet};

use prost_types::value::Kind;
use weir_proto::v1 as pb;

use super::{CheckedPipeline, priority::Classifier, streams, template::EXAMPLE};
use crate::{
    basics::problem::Problems,
    catalog::{REJECTED, Role},
};

pub type FieldSet = BTreeSet<String>;

const DEAD_LETTER: [&str; 4] = ["operator", "reason", "record", "text"];

/// Returns the fields that a source's `fields` lists.
fn declared(source: &pb::Operator) -> Option<FieldSet> {
    let name = |value: &prost_types::Value| match value.kind.as_ref()? {
        Kind::StringValue(name) => Some(name.clone()),
        Kind::NumberValue(number) => Some(number.to_string()),
        _ => None,
    };
    let value = source.config.as_ref()?.fields.get("fields")?;
    match value.kind.as_ref()? {
        Kind::ListValue(list) => list.values.iter().map(name).collect(),
        _ => Some([name(value)?].into()),
    }
}

/// What lies inside an object is not known, unless some of it is listed.
fn has(known: &FieldSet, name: &str) -> bool {
    let is_parent = |parent: &str| {
        let inside = format!("{parent}.");
        known.range(inside.clone()..).next().is_some_and(|own| own.starts_with(&inside))
    };
    known.contains(name)
        || is_parent(name)
        || name.match_indices('.').any(|(end, _)| known.contains(&name[..end]))
}

/// Reports each field that an operator names and cannot get. Variables must have been filled in, with a stand-in at
/// the `guessed` paths. `sampled` has the fields that some sources were seen to give.
pub fn check(
    (written, guessed): (&pb::Pipeline, &[String]),
    shape: &CheckedPipeline,
    sampled: &BTreeMap<String, FieldSet>,
    problems: &mut Problems,
) {
    let CheckedPipeline { graph, configs, classifiers } = shape;

    let mut outputs: Vec<Option<FieldSet>> = vec![None; configs.len()];
    for &index in graph.order.iter().filter(|index| **index < configs.len()) {
        let (operator, config) = (&written.operators[index], &configs[index]);
        // A name that differs from site to site could be any.
        let has_guesses = guessed.iter().any(|path| path.starts_with(&format!("operators[{index}].config")));
        let varies = |name: &str| has_guesses && name.contains(EXAMPLE);
        let of_stream = |stream: &usize| {
            let (stream, mut fields) = (&written.streams[*stream], FieldSet::new());
            for output in streams::outputs(stream) {
                match output {
                    REJECTED => fields.extend(DEAD_LETTER.map(String::from)),
                    _ => fields.extend(outputs[graph.find(&stream.from)?].clone()?),
                }
            }
            Some(fields)
        };
        let input = graph.inputs[index].iter().map(of_stream).collect::<Option<Vec<_>>>().map(|all| {
            let id = Some(operator.id_field.clone()).filter(|name| !name.is_empty());
            all.into_iter().flatten().chain(id).collect::<FieldSet>()
        });
        let used = config.fields();
        let output = match config.role() {
            Role::Source => used.output(None).or_else(|| {
                let given = declared(operator).or_else(|| sampled.get(&operator.name).cloned())?;
                Some(given.into_iter().chain(used.added().iter().cloned()).collect())
            }),
            _ => used.output(input.as_ref()),
        };
        let output = output.filter(|fields| !fields.iter().any(|name| varies(name)));

        let mut expect = |setting: &str, name: &str, known: &Option<FieldSet>| {
            let Some(known) = known.as_ref().filter(|known| !has(known, name) && !varies(name)) else {
                return;
            };
            let fix = problems.suggest(name, known.iter().map(String::as_str));
            let message = format!("no record comes to `{}` with a field `{name}`", operator.name);
            problems.add(format!("operators[{index}].{setting}"), message, fix);
        };
        used.reads.iter().for_each(|(setting, name)| expect(&format!("config.{setting}"), name, &input));
        for (setting, expression) in config.expressions() {
            expression.fields().iter().for_each(|name| expect(&format!("config.{setting}"), name, &input));
        }
        match &classifiers[index] {
            Some(Classifier::Field(name)) => expect("priority", name, &output),
            Some(Classifier::Expression(rule)) => {
                rule.fields().iter().for_each(|name| expect("priority", name, &output))
            }
            _ => {}
        }
        outputs[index] = output;
    }
}
