//! Writes the reference of the operators from their manuals and from the code that reads their settings.

use std::collections::BTreeSet;

use serde_json::Value;
use weir_model::files::schema;

use crate::{KINDS, api::Kind};

mod shared;

/// Returns the forms that a value can take, apart from lists of them.
fn forms(schema: &Value) -> Vec<&Value> {
    let inner = schema["anyOf"].as_array().filter(|_| schema["description"].is_null());
    match inner {
        Some(all) => all.iter().flat_map(forms).collect(),
        None if schema["items"].is_object() => forms(&schema["items"]),
        None => vec![schema],
    }
}

fn type_of(schema: &Value) -> String {
    let choices = |all: &Vec<Value>| {
        all.iter()
            .filter_map(Value::as_str)
            .map(|name| format!("`{}`", name.replace('|', "\\|")))
            .collect::<Vec<_>>()
            .join(", ")
    };
    match (schema["description"].as_str(), schema["anyOf"].as_array(), schema["enum"].as_array()) {
        (Some(quantity), ..) => quantity.split(", like").next().unwrap_or_default().to_owned(),
        (_, Some(all), _) => all
            .iter()
            .map(type_of)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .rev()
            .collect::<Vec<_>>()
            .join(", or "),
        (.., Some(all)) if all.contains(&true.into()) => "true or false".to_owned(),
        (.., Some(all)) => choices(all),
        _ if is_secret(schema) => "a secret".to_owned(),
        _ if schema["type"] == "array" => "a list".to_owned(),
        _ if schema["type"] == "object" => "a mapping".to_owned(),
        _ => "text".to_owned(),
    }
}

fn is_secret(schema: &Value) -> bool {
    schema["properties"]["env"].is_object()
}

/// Lists each setting's path, its type, and whether it is required.
fn settings(schema: &Value, parent: &str) -> Vec<(String, String, bool)> {
    let mut found: Vec<(String, String, bool)> = Vec::new();
    for form in forms(schema).into_iter().filter(|form| !is_secret(form)) {
        for (name, inner) in form["properties"].as_object().into_iter().flatten() {
            let is_required =
                form["required"].as_array().is_some_and(|all| all.contains(&name.as_str().into()));
            found.push((format!("{parent}{name}"), type_of(inner), is_required));
            found.extend(settings(inner, &format!("{parent}{name}.")));
        }
        found.extend(
            form.get("additionalProperties").map(|inner| settings(inner, parent)).unwrap_or_default(),
        );
    }
    found
}

fn meaning(kind: &Kind, path: &str) -> Option<&'static str> {
    kind.manual.settings.iter().chain(shared::SETTINGS).find(|(own, _)| *own == path).map(|(_, text)| *text)
}

fn section(kind: &Kind) -> String {
    let (name, manual) = (kind.name, kind.manual);
    let row = |(path, kind_of_value, is_required): (String, String, bool)| {
        let (mark, text) =
            (if is_required { " (required)" } else { "" }, meaning(kind, &path).unwrap_or_default());
        format!("| `{path}`{mark} | {kind_of_value} | {} |\n", text.replace('|', "\\|"))
    };
    let mut all = settings(&schema::config(kind), "");
    all.sort_by_key(|(path, ..)| {
        kind.manual
            .settings
            .iter()
            .position(|(own, _)| Some(*own) == path.split('.').next())
            .unwrap_or(usize::MAX)
    });
    let rows: String = all.into_iter().map(row).collect();
    let example = if manual.example.starts_with('{') {
        format!(" {}", manual.example)
    } else {
        format!("\n{}", manual.example).replace('\n', "\n  ")
    };
    format!(
        "\n## {name}\n\n{}\n\n```yaml\nkind: {name}\nconfig:{example}\n```\n\n| setting | takes | meaning |\n|---|---|---|\n{rows}",
        manual.about
    )
}

pub fn markdown() -> String {
    let index: String =
        KINDS.iter().map(|kind| format!("| [`{0}`](#{0}) | {1}. |\n", kind.name, kind.summary)).collect();
    let sections: String = KINDS.iter().map(section).collect();
    format!(
        "# Operators\n\n[Pipelines](../pipelines.md) says how operators are put together. A setting that names a field can \
        name a [nested one](../pipelines.md#fields), and [Sources and sinks](../connectors.md) explains formats and secrets.\n\n\
        | kind | what it does |\n|---|---|\n{index}{sections}"
    )
}

#[cfg(test)]
mod tests {
    use weir_model::files::Document;

    use super::*;
    use crate::{CATALOG, api::Config};

    #[test]
    fn each_manual_describes_just_the_settings_that_its_kind_reads_and_has_a_valid_example() {
        let (mut faults, mut used) = (Vec::new(), BTreeSet::new());
        for kind in KINDS {
            let read: Vec<String> =
                settings(&schema::config(kind), "").into_iter().map(|(path, ..)| path).collect();
            faults.extend(
                read.iter()
                    .filter(|path| meaning(kind, path).is_none())
                    .map(|path| format!("{} lacks {path}", kind.name)),
            );
            let unread = kind.manual.settings.iter().filter(|(path, _)| !read.iter().any(|own| own == path));
            faults.extend(unread.map(|(path, _)| format!("{} does not read {path}", kind.name)));
            used.extend(read);

            let example = section(kind)
                .split("```yaml\n")
                .last()
                .unwrap()
                .split("```")
                .next()
                .unwrap()
                .replace('\n', "\n    ");
            let mut config = None;
            let _ = Document::parse("example", &format!("operators:\n  - {example}")).unwrap().pipeline_with(
                CATALOG,
                |pipeline| {
                    config = Some(Config::new(&pipeline.operators[0]));
                    Default::default()
                },
            );
            faults.extend(config.unwrap().err().map(|problems| format!("{}: {problems}", kind.name)));
            assert!(!kind.manual.about.is_empty(), "{}", kind.name);
        }
        faults.extend(
            shared::SETTINGS
                .iter()
                .filter(|(path, _)| !used.contains(*path))
                .map(|(path, _)| format!("nobody reads {path}")),
        );
        assert!(faults.is_empty(), "{faults:#?}");
    }
}
