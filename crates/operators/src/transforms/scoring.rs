//! Scores records with a model from a file.

use std::path::Path;

use weir_model::{
    catalog::Scoring,
    files::{
        Document,
        models::{DecisionTree, LinearModel},
    },
};
use weir_record::Value;

use crate::api::{Input, Operator, Out};

pub struct Scorer<M> {
    model: M,
    into: String,
}

pub fn tree(config: &Scoring, path: &Path) -> anyhow::Result<Scorer<DecisionTree>> {
    Ok(Scorer {
        model: Document::open_as(config.model.clone(), path)?.decision_tree()?,
        into: config.into.clone(),
    })
}

pub fn linear(config: &Scoring, path: &Path) -> anyhow::Result<Scorer<LinearModel>> {
    Ok(Scorer {
        model: Document::open_as(config.model.clone(), path)?.linear_model()?,
        into: config.into.clone(),
    })
}

impl Operator for Scorer<DecisionTree> {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let mut node = &self.model;
        let leaf = loop {
            match node {
                DecisionTree::Leaf(leaf) => break leaf,
                DecisionTree::Branch { field, threshold, at_most, above } => {
                    node = if record.number(field)? <= *threshold { at_most } else { above }
                }
            }
        };
        let number = || leaf.as_i64().map(Value::Integer).or(leaf.as_f64().map(Value::Float));
        let value = leaf.as_str().map(Value::Text).or(leaf.as_bool().map(Value::Bool)).or_else(number);
        out.push(record.with(&[(&self.into, value.unwrap_or(Value::Null))]));
        Ok(())
    }
}

impl Operator for Scorer<LinearModel> {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let mut prediction = self.model.intercept;
        for (field, weight) in &self.model.coefficients {
            prediction += weight * record.number(field)?;
        }
        if !prediction.is_finite() {
            return Err("the prediction is too large".to_owned());
        }
        out.push(record.with(&[(&self.into, Value::Float(prediction))]));
        Ok(())
    }
}
