//! Makes a record of each change of a node.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use opcua_types::{DataValue, DateTime, StatusCode, Variant};
use serde_json::{Value as Json, json};
use weir_record::{
    Record,
    formats::{BadRow, json},
};
use xxhash_rust::xxh3::xxh3_64;

use super::session::status_name;
use crate::{
    api::state::{Entry, State, key_of},
    connectors::{
        buffered_source::Decoder,
        source_buffer::{Arrival, SourceBuffer},
        widened,
    },
};

/// A server that does not know a time sends the start of its epoch.
fn unix_millis(time: DateTime) -> Option<i64> {
    (!time.is_null()).then(|| time.as_chrono().timestamp_millis())
}

/// Returns `None` for a structure, which means nothing without its type's definition.
pub fn to_json(value: &Variant) -> Option<Json> {
    Some(match value {
        Variant::Empty => Json::Null,
        Variant::Boolean(own) => json!(own),
        Variant::SByte(own) => json!(own),
        Variant::Byte(own) => json!(own),
        Variant::Int16(own) => json!(own),
        Variant::UInt16(own) => json!(own),
        Variant::Int32(own) => json!(own),
        Variant::UInt32(own) => json!(own),
        Variant::Int64(own) => json!(own),
        Variant::UInt64(own) => json!(own),
        Variant::Float(own) => json!(widened(*own)),
        Variant::Double(own) => json!(own),
        Variant::String(own) => json!(own.value()),
        Variant::LocalizedText(own) => json!(own.text.value()),
        Variant::QualifiedName(own) => json!(own.name.value()),
        Variant::DateTime(own) => json!(unix_millis(**own)),
        Variant::StatusCode(own) => json!(status_name(*own)),
        Variant::ByteString(own) => json!(own.value.as_ref().map(|bytes| BASE64_STANDARD.encode(bytes))),
        Variant::Guid(_) | Variant::XmlElement(_) | Variant::NodeId(_) | Variant::ExpandedNodeId(_) => {
            json!(value.to_string())
        }
        Variant::Variant(inner) => to_json(inner)?,
        Variant::Array(own) => own.values.iter().map(to_json).collect::<Option<_>>()?,
        Variant::ExtensionObject(_) | Variant::DataValue(_) | Variant::DiagnosticInfo(_) => return None,
    })
}

/// Whatever comes with a bad status is no reading, so its value is null.
pub fn describe(change: &DataValue) -> Json {
    let (status, value) = match (change.status(), change.value.as_ref().map_or(Some(Json::Null), to_json)) {
        (status, _) if status.is_bad() => (status, Json::Null),
        (_, None) => (StatusCode::BadDataEncodingUnsupported, Json::Null),
        (status, Some(value)) => (status, value),
    };
    let time = [change.source_timestamp, change.server_timestamp].into_iter().flatten().find_map(unix_millis);
    let quality = if status.is_good() {
        "good"
    } else if status.is_bad() {
        "bad"
    } else {
        "uncertain"
    };
    let mut fields = json!({"value": value, "timestamp": time.unwrap_or_else(|| jiff::Timestamp::now().as_millisecond()), "quality": quality});
    if !status.is_good() {
        fields["status"] = status_name(status).into();
    }
    fields
}

/// Returns a line of JSON.
pub fn line(node: &str, change: &DataValue) -> String {
    format!("{{\"node\":{},{}\n", json!(node), &describe(change).to_string()[1..])
}

/// Reads those lines, and leaves out one that only repeats its node's last. A new subscription starts with such lines.
pub struct News(pub State);

impl Decoder for News {
    fn decode(
        &mut self,
        arrival: &Arrival,
        _: &SourceBuffer,
        out: &mut Vec<Record>,
    ) -> Result<Option<BadRow>, String> {
        let (mut store, mut lasts, mut records, mut bad) = (self.0.lock(), HashMap::new(), Vec::new(), None);
        for line in String::from_utf8_lossy(&arrival.payload).lines() {
            let Ok(record) =
                json::parse(line).map_err(|reason| bad = Some(BadRow::new(reason, line.as_bytes())))
            else {
                continue;
            };
            let (key, hash) = (
                key_of(&[record.require("node")?.key().into_owned()]),
                xxh3_64(line.as_bytes()).to_le_bytes(),
            );
            let (mut last, mut is_new) = (None, true);
            match lasts.get(&key) {
                Some(&(known, was_new)) => (last, is_new) = (Some(known), was_new),
                None => {
                    store.get(0, &key, &mut |entry| (last, is_new) = (entry.value.try_into().ok(), false))?
                }
            }
            if last != Some(hash) {
                lasts.insert(key, (hash, is_new));
                records.push(record);
            }
        }
        for (key, (value, is_new)) in &lasts {
            store.put(Entry { key, value, ..Entry::default() }, *is_new);
        }
        out.extend(records);
        Ok(bad)
    }
}
