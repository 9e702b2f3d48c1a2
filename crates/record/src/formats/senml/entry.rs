//! One SenML entry, in either dialect.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::{
    Value,
    formats::{flat_json::plain_number, json::Text},
};

/// RFC 8428 defines this version.
const VERSION: u64 = 10;

#[derive(Default)]
pub struct Entry<'a> {
    pub n: Option<Text<'a>>,
    pub u: Option<Text<'a>>,
    v: Option<&'a RawValue>,
    vs: Option<Text<'a>>,
    vb: Option<bool>,
    s: Option<f64>,
    pub t: Option<f64>,
    /// The base fields are boxed, because few entries have any.
    pub bases: Option<Box<Bases<'a>>>,
}

#[derive(Default)]
pub struct Bases<'a> {
    pub name: Option<Text<'a>>,
    pub unit: Option<Text<'a>>,
    pub time: Option<f64>,
    pub value: Option<&'a RawValue>,
    pub sum: Option<f64>,
}

struct EntryVisitor;

impl<'de: 'a, 'a> Deserialize<'de> for Entry<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EntryVisitor)
    }
}

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Entry<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an entry")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Entry<'de>, A::Error> {
        let mut entry = Entry::default();
        while let Some(Text(label)) = access.next_key()? {
            match &*label {
                "n" => entry.n = access.next_value()?,
                "u" => entry.u = access.next_value()?,
                "v" => entry.v = access.next_value()?,
                "vs" | "sv" | "vd" => entry.vs = access.next_value()?,
                "vb" => entry.vb = access.next_value()?,
                "s" => entry.s = access.next_value()?,
                "t" => entry.t = access.next_value()?,
                "bn" => entry.bases.get_or_insert_default().name = access.next_value()?,
                "bu" => entry.bases.get_or_insert_default().unit = access.next_value()?,
                "bt" => entry.bases.get_or_insert_default().time = access.next_value()?,
                "bv" => entry.bases.get_or_insert_default().value = access.next_value()?,
                "bs" => entry.bases.get_or_insert_default().sum = access.next_value()?,
                "bver" => match access.next_value()? {
                    ..=VERSION => {}
                    version => {
                        return Err(A::Error::custom(format!("version {version} is newer than RFC 8428's")));
                    }
                },
                _ if label.ends_with('_') => {
                    return Err(A::Error::custom(format!("`{label}` must be understood, and is not")));
                }
                _ => _ = access.next_value::<IgnoredAny>()?,
            }
        }
        Ok(entry)
    }
}

/// RIoTBench writes numbers as strings.
pub fn number(raw: &RawValue) -> Option<Value<'static>> {
    let text = raw.get();
    let text = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).map_or(text, str::trim_ascii);
    plain_number(text)
        .or_else(|| Value::parse_number(text))
        .or_else(|| Some(Value::Float(Value::Json(text).number()?)))
}

impl Entry<'_> {
    pub fn name(&self) -> &str {
        self.n.as_ref().map_or("value", |name| &name.0)
    }

    fn not_a_number(&self) -> String {
        format!("the value of `{}` is not a number", self.name())
    }

    fn based(&self, number: Option<f64>, base: f64) -> Result<Value<'static>, String> {
        let sum = number.map(|number| number + base).filter(|sum| sum.is_finite());
        sum.map(Value::Float).ok_or_else(|| self.not_a_number())
    }

    pub fn value(&self, base: f64) -> Result<Option<Value<'_>>, String> {
        Ok(Some(match (self.v, &self.vs, self.vb) {
            // An id too long for an integer would lose digits as a float.
            (Some(raw), None, None)
                if raw.get().len() > 18 && raw.get().bytes().all(|byte| byte.is_ascii_digit()) =>
            {
                Value::parse_number(raw.get()).unwrap_or(Value::Json(raw.get()))
            }
            (Some(raw), None, None) if base == 0.0 => number(raw).ok_or_else(|| self.not_a_number())?,
            (Some(raw), None, None) => self.based(number(raw).and_then(Value::number), base)?,
            (None, Some(text), None) => Value::Text(&text.0),
            (None, None, Some(value)) => Value::Bool(value),
            (None, None, None) => return Ok(None),
            _ => return Err(format!("`{}` has more than one value", self.name())),
        }))
    }

    pub fn sum(&self, base: f64) -> Result<Option<Value<'static>>, String> {
        self.s.map(|sum| self.based(Some(sum), base)).transpose()
    }
}
