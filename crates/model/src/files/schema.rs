//! JSON Schema for editors, sketched by the code that reads the files.

use serde_json::{Value, json};

use super::{layout, reader};
use crate::catalog::KINDS;

fn document(title: &str, mut schema: Value, required: &[&str]) -> Value {
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    (schema["title"], schema["required"]) = (title.into(), required.into());
    schema["properties"]["streams"]["items"]["required"] = json!(["from", "to"]);
    schema
}

pub fn pipeline() -> Value {
    let mut schema =
        document("Weir pipeline", reader::schema(layout::pipeline), &["name", "operators", "streams"]);
    let operator = &mut schema["properties"]["operators"]["items"];
    let kinds = KINDS.iter().map(|kind| json!({"const": kind.name, "description": kind.summary}));
    operator["properties"]["kind"] = json!({"oneOf": kinds.collect::<Value>()});
    operator["required"] = json!(["name", "kind"]);
    let configs = KINDS.iter().map(|kind| {
        let config = reader::schema(kind.read);
        let required: &[&str] = if config["required"] == json!([]) { &[] } else { &["config"] };
        json!({
            "if": {"properties": {"kind": {"const": kind.name}}, "required": ["kind"]},
            "then": {"properties": {"config": config}, "required": required},
        })
    });
    operator["allOf"] = configs.collect();
    schema
}

pub fn scenario() -> Value {
    document("Weir scenario", reader::schema(layout::scenario), &["sites", "nodes", "operators"])
}

pub fn fleet() -> Value {
    document("Weir fleet", reader::schema(layout::scenario), &[])
}
