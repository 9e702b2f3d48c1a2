//! Loads a model, and runs it on one record at a time.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use anyhow::{Context, anyhow, bail, ensure};
use tract_onnx::{prelude::*, tract_hir::infer::Factoid};
use weir_record::{Record, Value, formats::json};

use super::OnnxSettings;
use crate::api::{Build, BuildArgs, BuiltOperator, Input, Operator, Out};

/// No record holds more numbers than this.
const MOST_VALUES: usize = 1 << 20;

struct Scorer {
    config: OnnxSettings,
    plan: Arc<TypedRunnableModel>,
    /// These are the type and the shape of each of the model's inputs.
    inputs: Vec<(DatumType, Vec<usize>)>,
    output: usize,
}

/// The library asserts some of what a model can get wrong.
fn guarded<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("the model is not consistent")))
}

impl Build for OnnxSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let bytes = std::fs::read(args.file(&self.model)?)?;
        let scorer = guarded(|| Scorer::load(self, &bytes))
            .with_context(|| format!("cannot use {} as a model", self.model))?;
        Ok(BuiltOperator::operator(scorer))
    }
}

impl Scorer {
    fn load(config: &OnnxSettings, mut bytes: &[u8]) -> anyhow::Result<Scorer> {
        // Read like this, a model cannot name other files of the node as its weights.
        let mut model = tract_onnx::onnx().with_ignore_output_shapes(true).model_for_read(&mut bytes)?;
        let (tensors, fields) = (model.input_outlets()?.len(), config.inputs.len());
        ensure!(
            tensors == 1 || tensors == fields,
            "it has {tensors} inputs, and `inputs` names {fields} fields"
        );
        let mut inputs = Vec::new();
        for index in 0..tensors {
            let fact = model.input_fact(index)?;
            let kind = fact
                .datum_type
                .concretize()
                .filter(DatumType::is_number)
                .context("it takes more than numbers")?;
            // A length that the model leaves open is that of the batch, unless it is the last.
            let (rank, width) = (fact.shape.dims().count(), fields / tensors);
            let length = |(axis, dim): (usize, &tract_onnx::tract_hir::infer::DimFact)| {
                let fixed = dim.concretize().and_then(|dim| usize::try_from(dim.as_i64()?).ok());
                fixed.unwrap_or(if axis + 1 == rank { width } else { 1 })
            };
            let shape: Vec<usize> =
                if rank == 0 { vec![1, width] } else { fact.shape.dims().enumerate().map(length).collect() };
            let values = shape.iter().fold(1usize, |values, length| values.saturating_mul(*length));
            ensure!(
                (width..=MOST_VALUES).contains(&values),
                "it takes {values} values, and `inputs` names {width} fields"
            );
            model.set_input_fact(index, InferenceFact::dt_shape(kind, &shape))?;
            inputs.push((kind, shape));
        }
        let names: Vec<&str> = model
            .output_outlets()?
            .iter()
            .map(|outlet| model.outlet_label(*outlet).unwrap_or_default())
            .collect();
        let output = match &config.output {
            Some(name) => names
                .iter()
                .position(|own| own == name)
                .with_context(|| format!("its outputs are {}, not `{name}`", names.join(", ")))?,
            None => 0,
        };
        Ok(Scorer { config: config.clone(), plan: model.into_optimized()?.into_runnable()?, inputs, output })
    }

    fn score(&self, record: &Record) -> anyhow::Result<serde_json::Value> {
        let mut tensors = tvec![];
        for ((kind, shape), fields) in
            self.inputs.iter().zip(self.config.inputs.chunks(self.config.inputs.len() / self.inputs.len()))
        {
            let mut values = Vec::new();
            for field in fields {
                match record.get(field) {
                    Some(Value::Json(list)) if list.starts_with('[') => values.extend(
                        serde_json::from_str::<Vec<f64>>(list)
                            .map_err(|_| anyhow!("the field `{field}` is not a list of numbers"))?,
                    ),
                    Some(Value::Bool(flag)) => values.push(f64::from(flag)),
                    _ => values.push(record.number(field).map_err(anyhow::Error::msg)?),
                }
            }
            let wanted: usize = shape.iter().product();
            ensure!(
                values.len() == wanted,
                "the model takes {wanted} values, and the record has {}",
                values.len()
            );
            tensors.push(Tensor::from_shape(shape, &values)?.cast_to_dt(*kind)?.into_owned().into_tvalue());
        }
        let outputs = self.plan.run(tensors)?;
        let result = outputs.get(self.output).context("the model has no output")?;
        let mut values = values_of(result)?;
        Ok(if values.len() == 1 { values.remove(0) } else { values.into() })
    }
}

fn values_of(tensor: &Tensor) -> anyhow::Result<Vec<serde_json::Value>> {
    fn each<T: Datum>(
        tensor: &Tensor,
        convert: impl Fn(&T) -> serde_json::Value,
    ) -> anyhow::Result<Vec<serde_json::Value>> {
        Ok(tensor.cast_to::<T>()?.to_plain_array_view::<T>()?.iter().map(convert).collect())
    }
    match tensor.datum_type() {
        DatumType::String => each(tensor, |text: &String| text.as_str().into()),
        DatumType::Bool => each(tensor, |flag: &bool| (*flag).into()),
        DatumType::F64 => each(tensor, |number: &f64| (*number).into()),
        kind if kind.is_float() => each(tensor, |number: &f32| crate::connectors::widened(*number).into()),
        kind if kind.is_integer() || kind == DatumType::TDim => each(tensor, |number: &i64| (*number).into()),
        kind => bail!("the model gives {kind:?}, which a record cannot hold"),
    }
}

impl Operator for Scorer {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let score = guarded(|| self.score(record)).map_err(|error| format!("{error:#}"))?;
        let scored = json::parse(&serde_json::json!({"score": score}).to_string())?;
        out.push(record.with(&[(&self.config.into, scored.require("score")?)]));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use tract_onnx::pb::{
        self,
        tensor_shape_proto::{Dimension, dimension},
        type_proto,
    };

    use super::*;

    /// Makes the model `y = relu(x · w)`, whose batch has any size.
    fn model(operation: &str) -> Vec<u8> {
        let float = pb::tensor_proto::DataType::Float as i32;
        let tensor = |name: &str, width: i64| {
            let lengths = [dimension::Value::DimParam("n".into()), dimension::Value::DimValue(width)];
            let dim = lengths.map(|length| Dimension { value: Some(length), ..Default::default() }).into();
            let value = type_proto::Value::TensorType(type_proto::Tensor {
                elem_type: float,
                shape: Some(pb::TensorShapeProto { dim }),
            });
            pb::ValueInfoProto {
                name: name.into(),
                r#type: Some(pb::TypeProto { value: Some(value), ..Default::default() }),
                ..Default::default()
            }
        };
        let node = |op_type: &str, input: &[&str], output: &str| pb::NodeProto {
            op_type: op_type.into(),
            input: input.iter().map(|name| name.to_string()).collect(),
            output: vec![output.into()],
            ..Default::default()
        };
        let float_data = vec![1.0, -1.0, 0.5, 0.0, 0.0, 2.0];
        let graph = pb::GraphProto {
            node: vec![node("MatMul", &["x", "w"], "z"), node(operation, &["z"], "y")],
            initializer: vec![pb::TensorProto {
                name: "w".into(),
                dims: vec![3, 2],
                data_type: float,
                float_data,
                ..Default::default()
            }],
            input: vec![tensor("x", 3)],
            output: vec![tensor("y", 2), tensor("z", 2)],
            ..Default::default()
        };
        let opset_import = vec![pb::OperatorSetIdProto { domain: String::new(), version: 13 }];
        pb::ModelProto { ir_version: 8, graph: Some(graph), opset_import, ..Default::default() }
            .encode_to_vec()
    }

    fn load(bytes: &[u8], inputs: &[&str], output: Option<&str>) -> Result<Scorer, String> {
        let inputs = inputs.iter().map(|name| name.to_string()).collect();
        let config =
            OnnxSettings { model: String::new(), inputs, output: output.map(Into::into), into: "p".into() };
        guarded(|| Scorer::load(&config, bytes)).map_err(|error| format!("{error:#}"))
    }

    fn score(scorer: &Scorer, text: &str) -> String {
        scorer
            .score(&json::parse(text).unwrap())
            .map_or_else(|error| error.to_string(), |score| score.to_string())
    }

    #[test]
    fn fields_and_lists_become_a_row_and_the_wanted_output_comes_back() {
        let scorer = load(&model("Relu"), &["a", "b"], None).unwrap();
        assert_eq!(score(&scorer, r#"{"a":4,"b":[0.2,1]}"#), "[4.1,0.0]");
        assert_eq!(score(&scorer, r#"{"a":4,"b":1}"#), "the model takes 3 values, and the record has 2");
        assert_eq!(score(&scorer, r#"{"a":null,"b":[1,1]}"#), "the field `a` is not a number");
        assert_eq!(
            score(&load(&model("Relu"), &["a"], Some("z")).unwrap(), r#"{"a":[4,0,1]}"#),
            "[4.0,-2.0]"
        );
    }

    #[test]
    fn a_model_that_does_not_fit_is_refused_with_the_cause() {
        let refusal = |bytes: &[u8], inputs: &[&str], output| load(bytes, inputs, output).err().unwrap();
        assert!(refusal(&model("Relu"), &["a", "b", "c", "d"], None).contains("it takes 3 values"));
        assert!(refusal(&model("Relu"), &["a"], Some("q")).contains("its outputs are y, z"));
        assert!(refusal(&model("Wish"), &["a"], None).contains("Wish"));
        let whole = model("Relu");
        assert!((0..whole.len() / 2).all(|end| load(&whole[..end], &["a"], None).is_err()));
    }
}
