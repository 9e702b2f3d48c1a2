//! Scores records with a decision tree from a file.

use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{required_text, text_or},
    },
    files::{Document, models::DecisionTree},
    reader::Fields,
};
use weir_record::Value;

use crate::api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out};

pub const KIND: Kind =
    Kind::new("decision-tree", "Scores records with a decision tree", read).stateless().described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Passes each record on with the leaf that it reaches in a decision tree. A record is rejected if \
        a field that the tree reads is null or missing. Weir does not train models.\n\n\
        The model has one key, `tree`. Each test in it has a `field`, a `threshold`, and the branches \
        `at_most` and `above`. A branch is another test or a leaf, which is text, a number or a boolean. \
        An example is `tree: {field: temperature, threshold: 30, at_most: fine, above: hot}`. A path can \
        have 63 tests.",
    example: "{model: tree.yaml}",
    settings: &[
        ("model", "A [carried file](../pipelines.md#carried-files) with the tree, in YAML or JSON."),
        ("into", "The field that gets the leaf. The default is `class`."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
struct ScorerSettings {
    model: String,
    into: String,
}

fn read(fields: &Fields) -> Option<Config> {
    let into = text_or(fields, "into", "class");
    Some(Config::of(ScorerSettings { model: required_text(fields, "model", "model.json")?, into }))
}

impl Settings for ScorerSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().adding([&self.into])
    }

    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        vec![("model", &self.model)]
    }
}

impl Build for ScorerSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let model = Document::open_as(self.model.clone(), &args.file(&self.model)?)?.decision_tree()?;
        Ok(BuiltOperator::operator(Scorer { model, into: self.into.clone() }))
    }
}

struct Scorer {
    model: DecisionTree,
    into: String,
}

impl Operator for Scorer {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let mut node = &self.model;
        let leaf = loop {
            match node {
                DecisionTree::Leaf(leaf) => break leaf,
                DecisionTree::Branch { field, threshold, at_most, above } => {
                    node = if super::nested_number(record, field)? <= *threshold { at_most } else { above }
                }
            }
        };
        let number = || leaf.as_i64().map(Value::Integer).or(leaf.as_f64().map(Value::Float));
        let value = leaf.as_str().map(Value::Text).or(leaf.as_bool().map(Value::Bool)).or_else(number);
        out.push(record.with(&[(&self.into, value.unwrap_or(Value::Null))]));
        Ok(())
    }
}
