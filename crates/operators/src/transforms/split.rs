//! Splits a record into parts.

use serde_json::value::RawValue;
use smallvec::SmallVec;
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{names, optional_text},
    },
    reader::Fields,
};
use weir_record::{RawField, Record, RecordBuilder, Value, formats::json, is_path};

use crate::api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out};

pub const KIND: Kind =
    Kind::new("split", "Makes a record of each of some fields, or of each item of a list", read)
        .stateless()
        .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Makes one record, called a part, of each of several fields or of each item of a list. Give \
        either `fields` or `list`. A part has `field` and `value`, the record's other fields, and the \
        `_split`, `_parts` and (from a list) `_item` by which a [`join`](#join) gathers it. For example, \
        splitting `{\"id\":\"a\",\"t\":8.5,\"h\":60}` by `t` and `h` gives two parts, of which the first \
        has `\"field\":\"t\"`, `\"value\":8.5` and `\"id\":\"a\"`.\n\n\
        A listed field that is missing gives a part with a null value, and an empty list gives nothing. \
        A record is rejected if it has none of the `fields`, if another of its fields has one of those \
        five names, or if its parts would take 16 MiB.",
    example: "{fields: [temperature, humidity]}",
    settings: &[
        ("fields", "The fields that each become a part."),
        ("list", "The field that holds a list, each of whose items becomes a part."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub enum Split {
    Fields(Vec<String>),
    List(String),
}

fn read(fields: &Fields) -> Option<Config> {
    match (names(fields, "fields"), optional_text(fields, "list")) {
        (named, None) if !named.is_empty() => Some(Config::of(Split::Fields(named))),
        (named, Some(list)) if named.is_empty() => Some(Config::of(Split::List(list))),
        _ => fields.fail("a split is by some fields or by one list", "give `fields: [a, b]` or `list: a`"),
    }
}

impl Settings for Split {
    fn fields(&self) -> FieldUse {
        let part = FieldUse::passing().adding([FIELD, VALUE, ID, PARTS]);
        match self {
            Split::Fields(names) => part.reading("fields", names).dropping(names),
            Split::List(name) => part.reading("list", [name]).dropping([name]).adding([ITEM]),
        }
    }

    fn optional_fields(&self) -> Vec<&str> {
        match self {
            Split::Fields(names) => names.iter().map(String::as_str).collect(),
            Split::List(_) => Vec::new(),
        }
    }
}

impl Build for Split {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(self.clone()))
    }
}

pub const FIELD: &str = "field";
pub const VALUE: &str = "value";
/// These fields hold the id that a record's parts share, their number, and an item's index in its list.
pub const ID: &str = "_split";
pub const PARTS: &str = "_parts";
pub const ITEM: &str = "_item";
/// The total is bounded because each part repeats the rest of its record.
pub const MOST_BYTES_OF_PARTS: usize = 16 << 20;

#[inline(always)]
pub fn is_of_a_part(field: &RawField) -> bool {
    [FIELD, VALUE, ID, PARTS, ITEM].iter().any(|name| field.is(name))
}

/// Returns the fields that all parts of `record` have in common, which are those that `take` leaves.
fn stem<'a>(
    (record, split): (&'a Record, &[String]),
    mut take: impl FnMut(&RawField<'a>) -> bool,
    parts: usize,
    out: &Out,
) -> Result<Record, String> {
    let mut stem = RecordBuilder::new(record.size() + 32);
    // The id has 53 bits, so that it passes through any language's JSON unchanged.
    let id = (out.cause.origin ^ out.cause.offset.wrapping_mul(0x9e37_79b9_7f4a_7c15)) >> 11;
    stem.push(ID, Value::Integer(id as i64));
    stem.push(PARTS, Value::Integer(parts as i64));
    for field in record.raw_fields() {
        if take(&field) {
            continue;
        }
        if is_of_a_part(&field) {
            let name = String::from_utf8_lossy(field.name);
            return Err(format!("its field `{name}` would be overwritten; rename it first"));
        }
        stem.copy(field);
    }
    let nested = split.iter().filter(|name| is_path(name));
    let stem = nested.fold(stem.finish(), |stem, path| stem.without(path));
    if (stem.size() + 128) * parts > MOST_BYTES_OF_PARTS {
        return Err("its parts would take more than 16 MiB".to_owned());
    }
    Ok(stem)
}

impl Operator for Split {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        match &*self {
            Split::Fields(names) => {
                let mut values: SmallVec<[_; 8]> = smallvec::smallvec![None; names.len()];
                let slots = values.as_mut_slice();
                let stem = stem(
                    (record, names),
                    |field| {
                        let index = names.iter().position(|name| field.is(name));
                        index.map(|index| slots[index] = Some(field.value)).is_some()
                    },
                    names.len(),
                    out,
                );
                if values.iter().all(Option::is_none) && names.iter().all(|name| record.raw(name).is_none()) {
                    return Err("the record has none of the `fields`".to_owned());
                }
                let stem = stem?;
                for (name, value) in names.iter().zip(values.iter().copied()) {
                    let mut part = RecordBuilder::new(stem.size() + 64);
                    part.push(FIELD, Value::Text(name));
                    match value.or_else(|| record.raw_value(name)) {
                        Some(value) => part.push_raw(VALUE.as_bytes(), value),
                        None => part.push(VALUE, Value::Null),
                    }
                    part.copy_all(&stem);
                    out.push(part.finish());
                }
            }
            Split::List(name) => {
                let not_a_list = || format!("the field `{name}` is not a list");
                let Value::Json(list) = record.require(name)? else { return Err(not_a_list()) };
                let items: Vec<&RawValue> = serde_json::from_str(list).map_err(|_| not_a_list())?;
                let stem =
                    stem((record, std::slice::from_ref(name)), |field| field.is(name), items.len(), out)?;
                let part = |(index, item): (usize, &RawValue)| {
                    let mut part = RecordBuilder::new(stem.size() + 64);
                    part.push(FIELD, Value::Text(name));
                    json::push(&mut part, VALUE, item).map_err(|_| not_a_list())?;
                    part.push(ITEM, Value::Integer(index as i64));
                    part.copy_all(&stem);
                    Ok::<_, String>(part.finish())
                };
                let parts: Vec<Record> = items.into_iter().enumerate().map(part).collect::<Result<_, _>>()?;
                parts.into_iter().for_each(|part| out.push(part));
            }
        }
        Ok(())
    }
}
