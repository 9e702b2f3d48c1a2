//! `${site}` and `${labels.KEY}` in a pipeline's strings.

use prost_types::value::Kind;
use weir_proto::v1 as pb;

const SITE: &str = "site";
const LABEL: &str = "labels.";

pub enum Variable<'a> {
    Site,
    Label(&'a str),
}

/// Other text in `${…}` is left alone, since it may be for a shell. `$${site}` gives `${site}`.
pub fn fill(text: &str, mut value: impl FnMut(Variable) -> Result<String, String>) -> Result<String, String> {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        filled += before;
        rest = after;
        if !after.trim_start().starts_with(SITE) && !after.trim_start().starts_with("label") {
            filled += "${";
        } else if before.ends_with('$') {
            filled += "{";
        } else {
            let (name, behind) = after.split_once('}').ok_or("a `${` has no `}`")?;
            rest = behind;
            filled += &match name.strip_prefix(LABEL) {
                Some(key) if !key.is_empty() => value(Variable::Label(key))?,
                _ if name == SITE => value(Variable::Site)?,
                _ => return Err(format!("`${{{name:.63}}}` is neither `${{site}}` nor `${{labels.KEY}}`")),
            };
        }
    }
    Ok(filled + rest)
}

pub fn has_variable(text: &str) -> bool {
    fill(text, |_| Err(String::new())).is_err()
}

/// Calls `visit` with the path and the text of each string of an operator that may have variables.
pub fn each_string(at: &str, operator: &mut pb::Operator, visit: &mut dyn FnMut(&str, &mut String)) {
    visit(&format!("{at}.pin"), &mut operator.pin);
    visit(&format!("{at}.id_field"), &mut operator.id_field);
    operator
        .allow
        .iter_mut()
        .enumerate()
        .for_each(|(index, place)| visit(&format!("{at}.allow[{index}]"), place));
    if let Some(pb::priority_rule::Rule::Field(text) | pb::priority_rule::Rule::Expression(text)) =
        operator.priority.as_mut().and_then(|priority| priority.rule.as_mut())
    {
        visit(&format!("{at}.priority"), text);
    }
    each_in_config(at, &mut operator.config, visit);
}

pub fn each_in_config(
    at: &str,
    config: &mut Option<prost_types::Struct>,
    visit: &mut dyn FnMut(&str, &mut String),
) {
    for (key, value) in config.iter_mut().flat_map(|config| &mut config.fields) {
        each_in_value(&format!("{at}.config.{key}"), value, visit);
    }
}

fn each_in_value(at: &str, value: &mut prost_types::Value, visit: &mut dyn FnMut(&str, &mut String)) {
    match &mut value.kind {
        Some(Kind::StringValue(text)) => visit(at, text),
        Some(Kind::StructValue(table)) => table
            .fields
            .iter_mut()
            .for_each(|(key, value)| each_in_value(&format!("{at}.{key}"), value, visit)),
        Some(Kind::ListValue(list)) => {
            for (index, value) in list.values.iter_mut().enumerate() {
                each_in_value(&format!("{at}[{index}]"), value, visit);
            }
        }
        _ => {}
    }
}
