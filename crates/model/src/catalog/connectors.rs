//! The connectors that a build may leave out, and which of them an operator needs.

use prost_types::value::Kind;
use weir_proto::v1 as pb;

/// Returns the names of their cargo features. It reads no settings, since placement asks for every node.
pub fn needed_by(operator: &pb::Operator) -> impl Iterator<Item = &'static str> {
    let setting = |key: &str| operator.config.as_ref()?.fields.get(key)?.kind.as_ref();
    let (server, has_format) = match operator.kind.rsplit_once('-') {
        Some((server, "source" | "sink")) => (server, true),
        _ if operator.kind == "annotate" && setting("url").is_some() => ("postgres", false),
        _ if operator.kind == "onnx" => ("onnx", false),
        _ => ("", false),
    };
    let format = match has_format.then(|| setting("format")).flatten() {
        Some(Kind::StringValue(format)) => format.trim(),
        _ => "",
    };
    let servers =
        ["kafka", "modbus", "onnx", "opcua", "postgres"].into_iter().filter(move |name| *name == server);
    servers.chain(["influx", "sparkplug"].into_iter().filter(|name| name.eq_ignore_ascii_case(format)))
}
