//! Scores records with a linear model from a file.

use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{required_text, text_or},
    },
    files::{Document, models::LinearModel},
    reader::Fields,
};
use weir_record::Value;

use crate::api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out};

pub const KIND: Kind = Kind::new("linear-regression", "Scores records with a linear model", read)
    .stateless()
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Passes each record on with a linear model's prediction, which is the intercept plus each field \
        times its coefficient. A record is rejected if one of those fields is null or missing. Weir does \
        not train models.\n\n\
        The model has `coefficients` and an optional `intercept`, whose default is 0. An example is \
        `{intercept: 14, coefficients: {temperature: 0.3, humidity: -0.02}}`.",
    example: "{model: linear.yaml}",
    settings: &[
        ("model", "A [carried file](../pipelines.md#carried-files) with the model, in YAML or JSON."),
        ("into", "The field that gets the prediction. The default is `prediction`."),
    ],
};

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
    fn fields(&self) -> FieldUse {
        FieldUse::passing().adding([&self.into])
    }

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
            prediction += weight * super::nested_number(record, field)?;
        }
        if !prediction.is_finite() {
            return Err("the prediction is too large".to_owned());
        }
        out.push(record.with(&[(&self.into, Value::Float(prediction))]));
        Ok(())
    }
}
