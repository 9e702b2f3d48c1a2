//! Scores records with a model in ONNX.

#[cfg(feature = "onnx")]
mod scorer;

use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{distinct_names, optional_text, required_text, text_or},
    },
    reader::Fields,
};

use crate::api::{Config, Kind, Manual};

pub const KIND: Kind =
    Kind::new("onnx", "Scores records with a model in ONNX", read).stateless().described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "It runs the model inside the worker, with [tract](https://github.com/sonos/tract). Only a build with the \
        cargo feature `onnx` has it, as from `cargo install --locked --path cli --features onnx`, and Weir places it \
        only on such agents.\n\n\
        The model takes one tensor with all the `inputs` as one row, or one tensor for each of them. A result of one \
        value becomes a number or a text, and a larger one a list. A record with a gap in its inputs is rejected. The \
        weights must be inside the file. From scikit-learn, export classifiers with `zipmap=False` and \
        whole numbers as labels. Its linear models, random forest classifiers and neural networks work, but `Scaler`, \
        regression trees and binary gradient boosting do not. `weir validate` says if a model does not load.",
    example: "{model: bearing.onnx, inputs: [rms, peak, temperature], into: risk}",
    settings: &[
        ("model", "This is the model's file, which travels with the pipeline."),
        (
            "inputs",
            "These fields are the model's input, in its order. Each holds a number or a list of numbers.",
        ),
        ("output", "This names the model's output that is wanted. The default is its first."),
        ("into", "This field takes the result. The default is `prediction`."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
struct OnnxSettings {
    model: String,
    inputs: Vec<String>,
    output: Option<String>,
    into: String,
}

fn read(fields: &Fields) -> Option<Config> {
    let (model, inputs) = (
        required_text(fields, "model", "model.onnx"),
        fields.require("inputs", "[rms, peak]").and_then(distinct_names),
    );
    let (output, into) = (optional_text(fields, "output"), text_or(fields, "into", "prediction"));
    Some(Config::of(OnnxSettings { model: model?, inputs: inputs?, output, into }))
}

impl Settings for OnnxSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("inputs", &self.inputs).adding([&self.into])
    }

    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        vec![("model", &self.model)]
    }
}

#[cfg(not(feature = "onnx"))]
impl crate::api::Build for OnnxSettings {
    fn build(&self, _: &crate::api::BuildArgs) -> anyhow::Result<crate::api::BuiltOperator> {
        anyhow::bail!("this build of Weir lacks the cargo feature `onnx`")
    }

    /// The model may be for agents that have the feature.
    fn check_carried_files(&self, _: &crate::api::BuildArgs) -> anyhow::Result<()> {
        Ok(())
    }
}
