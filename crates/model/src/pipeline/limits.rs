//! Refuses a pipeline that is too large to be checked further.

use prost::Message;
use prost_types::value::Kind;
use weir_proto::v1 as pb;

use crate::{Problems, catalog::Catalog};

pub const MOST_OPERATORS: usize = 512;
pub const MOST_STREAMS: usize = 4096;
const MOST_EXPRESSIONS: usize = 4096;
/// Protobuf decoders stop at 100 levels. A mapping takes three, and the enclosing messages take some more.
const DEEPEST_CONFIG: usize = 24;
const LARGEST_BYTES: usize = 2 << 20;

/// Returns whether the pipeline fits, and has few enough expressions to compile.
pub fn can_be_read(pipeline: &pb::Pipeline, catalog: &dyn Catalog, problems: &mut Problems) -> bool {
    let with_tables = pipeline.operators.iter().filter(|own| catalog.has_expression_tables(&own.kind));
    let settings = with_tables.flat_map(|own| &own.config).flat_map(|config| config.fields.values());
    let entries = |setting: &prost_types::Value| match &setting.kind {
        Some(Kind::StructValue(table)) => table.fields.len(),
        Some(Kind::ListValue(list)) => list.values.len(),
        _ => 0,
    };
    fits(pipeline, problems) && problems.at_most("expressions", settings.map(entries).sum(), MOST_EXPRESSIONS)
}

/// Returns whether the pipeline is small enough to be checked further.
pub fn fits(pipeline: &pb::Pipeline, problems: &mut Problems) -> bool {
    let is_small = pipeline.encoded_len() <= LARGEST_BYTES;
    if !is_small {
        problems.add(
            "operators",
            "the pipeline is larger than 2 MiB",
            "move long tables to carried files, or split it",
        );
    }
    let depth = |operator: &pb::Operator| {
        operator.config.as_ref().map_or(0, |config| depth_of(config.fields.values()))
    };
    let too_deep = pipeline.operators.iter().position(|operator| depth(operator) > DEEPEST_CONFIG);
    if let Some(index) = too_deep {
        problems.add(
            format!("operators[{index}].config"),
            format!("it is nested more than {DEEPEST_CONFIG} deep"),
            "flatten it",
        );
    }
    let engine_config = pipeline.engine.iter().flat_map(|engine| &engine.config);
    is_small
        && problems.at_most(
            "engine.config",
            depth_of(engine_config.flat_map(|config| config.fields.values())),
            DEEPEST_CONFIG,
        )
        && too_deep.is_none()
        && problems.at_most("operators", pipeline.operators.len(), MOST_OPERATORS)
        && problems.at_most("streams", pipeline.streams.len(), MOST_STREAMS)
}

fn depth_of<'a>(values: impl Iterator<Item = &'a prost_types::Value>) -> usize {
    let below = |value: &prost_types::Value| match &value.kind {
        Some(Kind::StructValue(table)) => depth_of(table.fields.values()),
        Some(Kind::ListValue(list)) => depth_of(list.values.iter()),
        _ => 0,
    };
    1 + values.map(below).max().unwrap_or_default()
}
