//! Model files, for the operators that score records.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{basics::units::NUMBER, reader::Fields};

#[derive(Clone, Debug, PartialEq)]
pub enum DecisionTree {
    /// A leaf holds text, a number or a boolean.
    Leaf(Value),
    Branch {
        field: String,
        threshold: f64,
        at_most: Box<DecisionTree>,
        above: Box<DecisionTree>,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinearModel {
    pub intercept: f64,
    pub coefficients: BTreeMap<String, f64>,
}

pub(super) fn decision_tree(fields: &Fields) -> Option<DecisionTree> {
    super::layout::version(fields);
    node(fields, "tree")
}

fn node(parent: &Fields, key: &'static str) -> Option<DecisionTree> {
    let example = "{field: temperature, threshold: 30, at_most: cold, above: hot}";
    parent.require(key, example)?.one_or_mapping(
        |leaf| leaf.code().map(|_| DecisionTree::Leaf(leaf.json())),
        |fields| {
            let field = fields.require("field", "temperature").and_then(|field| field.text());
            let threshold = fields.require("threshold", "30").and_then(|field| field.quantity(&NUMBER));
            let [at_most, above] = ["at_most", "above"].map(|key| node(fields, key).map(Box::new));
            Some(DecisionTree::Branch {
                field: field?,
                threshold: threshold?,
                at_most: at_most?,
                above: above?,
            })
        },
    )
}

pub(super) fn linear_model(fields: &Fields) -> Option<LinearModel> {
    super::layout::version(fields);
    let intercept = fields.quantity("intercept", &NUMBER).unwrap_or_default();
    let coefficients = fields.require("coefficients", "{temperature: 0.4, humidity: -1.2}")?;
    Some(LinearModel { intercept, coefficients: coefficients.table(|weight| weight.quantity(&NUMBER))? })
}
