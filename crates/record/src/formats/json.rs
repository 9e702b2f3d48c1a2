//! One JSON object a line. Fields keep their order, and nested values their text.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::{Record, RecordBuilder, Value};

/// The text is borrowed unless it has escapes.
#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

struct Object<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Object(Vec::with_capacity(8)))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut access: A) -> Result<Self, A::Error> {
        while let Some(entry) = access.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

/// A row is one line, so the parser's own line number would only mislead.
pub(super) fn describe(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}

pub fn parse(line: &str) -> Result<Record, String> {
    super::flat_json::parse(line).map_or_else(|| parse_any(line), Ok).or_else(|reason| {
        match with_gaps(line) {
            Cow::Owned(mended) => parse_any(&mended),
            Cow::Borrowed(_) => Err(reason),
        }
    })
}

/// Returns whether this is what C, Python or JavaScript prints for a reading that has failed.
pub(super) fn is_failed_reading(word: &str) -> bool {
    let word = word.strip_prefix(['-', '+']).unwrap_or(word);
    ["nan", "NaN", "NAN", "inf", "Inf", "INF", "Infinity"].contains(&word)
}

/// Puts null for each failed reading, which JSON has no word for.
pub(super) fn with_gaps(text: &str) -> Cow<'_, str> {
    replace_bare_words(text, |word| is_failed_reading(word).then(|| "null".to_owned()))
}

/// Offers `replace` each number and word that stands outside a string.
pub fn replace_bare_words(text: &str, replace: impl Fn(&str) -> Option<String>) -> Cow<'_, str> {
    let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    let (mut result, mut copied, mut at, mut quoted) = (String::new(), 0, 0, false);
    while let Some(byte) = text.as_bytes().get(at) {
        let word = if quoted { 0 } else { text.as_bytes()[at..].iter().take_while(is_in_word).count() };
        if let Some(new) = text.get(at..at + word).filter(|word| !word.is_empty()).and_then(&replace) {
            result.extend([&text[copied..at], &new]);
            copied = at + word;
        }
        quoted ^= *byte == b'"';
        at += if quoted && *byte == b'\\' { 2 } else { word.max(1) };
    }
    if copied == 0 { text.into() } else { (result + &text[copied..]).into() }
}

pub(super) fn parse_any(line: &str) -> Result<Record, String> {
    let not_json = |error| format!("not a JSON object: {}", describe(&error));
    let Object(entries) = serde_json::from_str(line).map_err(not_json)?;
    if let Some(name) = super::repeated_name(entries.iter().map(|(name, _)| name.0.as_ref())) {
        return Err(format!("the field `{name}` appears twice"));
    }
    let mut record = RecordBuilder::new(line.len() + 16);
    for (Text(name), raw) in &entries {
        push(&mut record, name, raw).map_err(not_json)?;
    }
    Ok(record.finish())
}

pub fn push(record: &mut RecordBuilder, name: &str, raw: &RawValue) -> serde_json::Result<()> {
    match raw.get() {
        "null" => record.push(name, Value::Null),
        "true" => record.push(name, Value::Bool(true)),
        "false" => record.push(name, Value::Bool(false)),
        text if text.starts_with('"') => {
            record.push(name, Value::Text(&serde_json::from_str::<Text>(text)?.0))
        }
        // JSON has line breaks only between its tokens, and sinks write a record a line.
        text if text.contains(['\n', '\r']) => {
            record.push(name, Value::Json(&text.split(['\n', '\r']).map(str::trim).collect::<String>()))
        }
        text => record.push(name, Value::parse_number(text).unwrap_or(Value::Json(text))),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_comes_out_as_it_went_in() {
        let line = r#"{"z":1,"a":-0.25,"id":89014103211118510720,"s":"é\n\"","n":null,"t":true,"o":{"k":[1,2]},"big":1e999}"#;
        assert_eq!(parse(line).unwrap().json(), line);
    }

    #[test]
    fn an_indented_object_comes_out_on_one_line() {
        assert_eq!(parse("{\r\n \"a\": [\r\n  1,\n  \" b \"\n ]\n}").unwrap().json(), r#"{"a":[1," b "]}"#);
    }

    #[test]
    fn what_is_not_one_object_is_rejected() {
        for line in ["[1]", "{\"a\":1", "{} {}", "{\"a\":1,\"a\":2}", "{\"a\":none}"] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
