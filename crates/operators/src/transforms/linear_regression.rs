//! Scores records with a linear model from a file.

use weir_model::{
    catalog::{
        Settings,
        settings::{required_text, text_or},
    },
    files::{Document, models::LinearModel},
    reader::Fields,
};
use weir_record::Value;

use crate::api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Operator, Out};

pub const KIND: Kind = Kind::new("linear-regression", "Scores records with a linear model", read).stateless();

#[derive(Clone, Debug, PartialEq)]
struct ScorerSettings {
    model: String,
    into: String,
}

fn read(fields: &Fields) -> Option<Config> {
    let into = text_or(fields, "into", "prediction");
    Some(Config::of(ScorerSettings { model: required_text(fields, "model", "model.json")?, into }))
}

impl Settings for ScorerSettings {
    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        vec![("model", &self.model)]
    }
}

impl Build for ScorerSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let model = Document::open_as(self.model.clone(), &args.file(&self.model)?)?.linear_model()?;
        Ok(BuiltOperator::operator(Scorer { model, into: self.into.clone() }))
    }
}

struct Scorer {
    model: LinearModel,
    into: String,
}

impl Operator for Scorer {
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
