//! JSON Schema for editors, sketched by the code that reads the files.

use serde_json::{Value, json};

use super::layout;
use crate::{
    catalog::{ENGINES, KINDS, Kind},
    reader,
};

fn document(title: &str, mut schema: Value, required: &[&str]) -> Value {
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    (schema["title"], schema["required"]) = (title.into(), required.into());
    schema["properties"]["streams"]["items"]["required"] = json!(["from", "to"]);
    schema
}

pub fn pipeline() -> Value {
    let mut schema = document("Weir pipeline", reader::schema(layout::pipeline), &["name"]);
    with_kinds(&mut schema["properties"]["operators"]["items"], KINDS, &["name"]);
    with_kinds(&mut schema["properties"]["engine"], ENGINES, &["kind", "pin"]);
    schema["if"] = json!({"required": ["engine"]});
    schema["else"] = json!({
        "required": ["operators", "streams"],
        "properties": {"operators": {"items": {"required": ["kind"]}}},
    });
    schema
}

fn with_kinds<T>(schema: &mut Value, kinds: &[Kind<T>], required: &[&str]) {
    let names = kinds.iter().map(|kind| json!({"const": kind.name, "description": kind.summary}));
    schema["properties"]["kind"] = json!({"oneOf": names.collect::<Value>()});
    schema["required"] = required.into();
    let configs = kinds.iter().map(|kind| {
        let config = reader::schema(kind.read);
        let required: &[&str] = if config["required"] == json!([]) { &[] } else { &["config"] };
        json!({
            "if": {"properties": {"kind": {"const": kind.name}}, "required": ["kind"]},
            "then": {"properties": {"config": config}, "required": required},
        })
    });
    schema["allOf"] = configs.collect();
}

pub fn scenario() -> Value {
    document("Weir scenario", reader::schema(layout::scenario), &["sites", "nodes", "operators"])
}

pub fn fleet() -> Value {
    document("Weir fleet", reader::schema(layout::scenario), &[])
}
