//! Writes the reference of the gRPC API from its descriptors, which have the comments of the `.proto` files.

use prost_reflect::{
    DescriptorPool, EnumDescriptor, FieldDescriptor, FileDescriptor, Kind, MessageDescriptor,
    ServiceDescriptor,
};

use super::cell;

/// Only Weir's own programs use what these files define.
const INTERNAL: [&str; 1] = ["weir/v1/peer.proto"];

fn is_public(file: &FileDescriptor) -> bool {
    file.package_name() == "weir.v1" && !INTERNAL.contains(&file.name())
}

fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    let mut locations = file.file_descriptor_proto().source_code_info.iter().flat_map(|info| &info.location);
    locations
        .find(|location| location.path == path)
        .map(|location| cell(location.leading_comments()))
        .unwrap_or_default()
}

fn link(file: &FileDescriptor, full_name: &str) -> String {
    match full_name.strip_prefix("weir.v1.").filter(|_| is_public(file)) {
        Some(name) => format!("[{name}](#{})", name.replace('.', "").to_lowercase()),
        None => full_name.to_owned(),
    }
}

fn type_of(field: &FieldDescriptor) -> String {
    let single = match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            return format!(
                "map of {} to {}",
                type_of(&entry.map_entry_key_field()),
                type_of(&entry.map_entry_value_field())
            );
        }
        Kind::Message(message) => link(&message.parent_file(), message.full_name()),
        Kind::Enum(choices) => link(&choices.parent_file(), choices.full_name()),
        scalar => format!("{scalar:?}"),
    };
    match field.containing_oneof() {
        _ if field.is_list() => format!("repeated {single}"),
        Some(_) if field.field_descriptor_proto().proto3_optional() => format!("optional {single}"),
        Some(group) => format!("{single}, one of `{}`", group.name()),
        None => single,
    }
}

fn section(
    file: &FileDescriptor,
    (full_name, path): (&str, &[i32]),
    columns: &[&str],
    rows: Vec<Vec<String>>,
) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let header =
        rows.first().map(|_| format!("\n| {} |\n{}|\n", columns.join(" | "), "|---".repeat(columns.len())));
    let table: String = header.into_iter().chain(rows.into_iter().map(line)).collect();
    format!("\n### {}\n\n{}\n{table}", full_name.trim_start_matches("weir.v1."), comment(file, path))
}

fn service(service: ServiceDescriptor) -> String {
    let file = service.parent_file();
    let end = |message: MessageDescriptor, streams: bool| {
        format!(
            "{}{}",
            if streams { "stream of " } else { "" },
            link(&message.parent_file(), message.full_name())
        )
    };
    let rows = service.methods().map(|own| {
        vec![
            format!("`{}`", own.name()),
            end(own.input(), own.is_client_streaming()),
            end(own.output(), own.is_server_streaming()),
            comment(&file, own.path()),
        ]
    });
    section(
        &file,
        (service.full_name(), service.path()),
        &["method", "request", "response", "meaning"],
        rows.collect(),
    )
}

fn message(message: MessageDescriptor) -> String {
    let file = message.parent_file();
    let rows = message
        .fields()
        .map(|field| vec![format!("`{}`", field.name()), type_of(&field), comment(&file, field.path())]);
    section(&file, (message.full_name(), message.path()), &["field", "type", "meaning"], rows.collect())
}

fn choices(choices: EnumDescriptor) -> String {
    let file = choices.parent_file();
    let rows =
        choices.values().map(|value| vec![format!("`{}`", value.name()), comment(&file, value.path())]);
    section(&file, (choices.full_name(), choices.path()), &["value", "meaning"], rows.collect())
}

pub fn markdown() -> anyhow::Result<String> {
    let pool = DescriptorPool::decode(weir_proto::FILE_DESCRIPTOR_SET)?;
    let services: String = pool.services().filter(|own| is_public(&own.parent_file())).map(service).collect();
    let messages: String = pool
        .all_messages()
        .filter(|own| is_public(&own.parent_file()) && !own.is_map_entry())
        .map(message)
        .collect();
    let enums: String = pool.all_enums().filter(|own| is_public(&own.parent_file())).map(choices).collect();
    Ok(format!(
        "# The gRPC API\n\nEverything here is in the package `weir.v1`, whose files are in [`proto`](../../proto/weir/v1). \
        [Calling the API](../api.md) has examples.\n\n## Services\n{services}\n## Messages\n{messages}\n## Enums\n{enums}"
    ))
}
