//! Lists what differs between two pipelines or two fleets, value by value.

use std::{collections::BTreeMap, sync::LazyLock};

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde_json::Value;
use weir_proto::v1 as pb;

/// This pool holds the Protobuf descriptors of the public API.
pub static CONTRACTS: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(weir_proto::FILE_DESCRIPTOR_SET).unwrap_or_default());

/// Compares two messages. `kind` is the name of their Protobuf type.
pub fn differences<M: Message>(kind: &str, old: &M, new: &M) -> Vec<pb::Difference> {
    let as_json = |message: &M| {
        let mut dynamic = DynamicMessage::new(CONTRACTS.get_message_by_name(&format!("weir.v1.{kind}"))?);
        dynamic.transcode_from(message).ok()?;
        let options = SerializeOptions::new().use_proto_field_name(true).stringify_64_bit_integers(false);
        dynamic.serialize_with_options(serde_json::value::Serializer, &options).ok()
    };
    let mut found = Vec::new();
    compare("", as_json(old).as_ref(), as_json(new).as_ref(), &mut found);
    found
}

/// Returns the text that tells an item from the others in its list.
fn identity(item: &Value) -> Option<String> {
    let text = |key: &str| item.get(key)?.as_str();
    let stream = || Some(format!("{} -> {}", text("from")?, text("to")?));
    let link = || {
        Some(item.get("between")?.as_array()?.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", "))
    };
    text("name").map(str::to_owned).or_else(stream).or_else(link)
}

/// Returns a value's parts by their paths, or `None` if the value is compared whole.
fn children<'a>(path: &str, value: &'a Value) -> Option<BTreeMap<String, &'a Value>> {
    match value {
        Value::Object(fields) => {
            Some(fields.iter().map(|(key, value)| (format!("{path}.{key}"), value)).collect())
        }
        Value::Array(items) => {
            let named: Option<BTreeMap<_, _>> =
                items.iter().map(|item| Some((format!("{path}[{}]", identity(item)?), item))).collect();
            named.filter(|named| named.len() == items.len())
        }
        _ => None,
    }
}

fn compare(path: &str, old: Option<&Value>, new: Option<&Value>, found: &mut Vec<pb::Difference>) {
    if old == new {
        return;
    }
    // JSON leaves an empty list out, but a list's first items should be reported like any later ones.
    let is_list = old.or(new).is_some_and(Value::is_array);
    let parts =
        [old, new].map(|side| side.map_or(is_list.then(BTreeMap::new), |value| children(path, value)));
    let count = found.len();
    if let [Some(old), Some(new)] = parts {
        let paths: std::collections::BTreeSet<&String> = old.keys().chain(new.keys()).collect();
        paths
            .into_iter()
            .for_each(|path| compare(path, old.get(path).copied(), new.get(path).copied(), found));
        if found.len() > count {
            return;
        }
    }
    // If both lists have the same items, only their order differs, so only their names are shown.
    let shown = |value: Option<&Value>| match value {
        Some(Value::Array(items))
            if old.and(new).is_some() && items.iter().all(|item| identity(item).is_some()) =>
        {
            Value::from_iter(items.iter().filter_map(identity)).to_string()
        }
        value => value.map(Value::to_string).unwrap_or_default(),
    };
    found.push(pb::Difference {
        path: path.trim_start_matches('.').to_owned(),
        old: shown(old),
        new: shown(new),
    });
}

#[cfg(test)]
mod tests {
    use weir_model::files::Document;
    use weir_operators::CATALOG;

    use super::*;

    #[test]
    fn items_are_compared_by_name_and_a_new_order_is_a_difference_too() {
        let [source, sink] = [
            "{name: in, kind: file-source, config: {path: a}}",
            "{name: out, kind: file-sink, config: {path: b}}",
        ];
        let pipeline = |head: &str, operators: [&str; 2]| {
            let text = format!(
                "name: p\n{head}\noperators: [{}]\nstreams: [{{from: in, to: out}}]",
                operators.join(", ")
            );
            Document::parse("test", &text).unwrap().pipeline(CATALOG).unwrap()
        };
        let lines = |new: pb::Pipeline| {
            let found = differences("Pipeline", &pipeline("", [source, sink]), &new);
            found
                .into_iter()
                .map(|pb::Difference { path, old, new }| format!("{path} {old} {new}"))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            lines(pipeline("allow: {region: eu}", [&sink.replace(": b", ": c"), source])),
            [r#"allow  ["region=eu"]"#, r#"operators[out].config.path "b" "c""#]
        );
        assert_eq!(lines(pipeline("", [sink, source])), [r#"operators ["in","out"] ["out","in"]"#]);
        assert!(lines(pipeline("", [source, sink])).is_empty());
    }
}
