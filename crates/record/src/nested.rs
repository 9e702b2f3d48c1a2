//! Fields inside objects and lists, named by paths such as `device.id` and `axes.0`.
//!
//! Nested values are JSON text, which operators cannot borrow from. So the paths that an operator names are looked
//! up once, and put behind the end of the record's map. There only a search by name finds them, and no copy of the
//! record's fields takes them along.

use serde_json::value::RawValue;

use crate::{RawField, Record, RecordBuilder, Value, formats::json, raw::RawFields};

/// A record that has revealed fields ends in this byte, and any other in the end of its map.
pub(crate) const END_OF_REVEALED: u8 = 0xfe;
/// Each step parses what lies below it.
const MOST_STEPS: usize = 32;

/// Returns whether a name could be that of a nested field. A field that has this very name comes first.
#[inline]
pub fn is_path(name: &str) -> bool {
    name.as_bytes().contains(&b'.') && name.split('.').count() <= MOST_STEPS
}

/// Returns the rest of `path`, if it leads into `field`.
fn below<'a>(field: &RawField, path: &'a str) -> Option<&'a str> {
    path.get(field.name.len()..).filter(|_| path.as_bytes().starts_with(field.name))?.strip_prefix('.')
}

fn object_in(field: &RawField) -> Option<Record> {
    let Value::Json(text) = Value::decode(field.value)? else { return None };
    json::parse(text).ok()
}

/// Returns the item of a list at which `path` starts, as a record that has it under its index.
fn item_in(field: &RawField, path: &str) -> Option<Record> {
    let (Value::Json(text), index) = (Value::decode(field.value)?, path.split('.').next()?) else {
        return None;
    };
    let (items, mut item) = (serde_json::from_str::<Vec<&RawValue>>(text).ok()?, RecordBuilder::new(64));
    json::push(&mut item, index, items.get(index.parse::<usize>().ok()?)?).ok()?;
    Some(item.finish())
}

/// Returns a list as a record that has each item under its index.
fn items_in(field: &RawField) -> Option<Record> {
    let Value::Json(text) = Value::decode(field.value)? else { return None };
    let (items, mut record) =
        (serde_json::from_str::<Vec<&RawValue>>(text).ok()?, RecordBuilder::new(text.len()));
    items
        .into_iter()
        .enumerate()
        .try_for_each(|(index, item)| json::push(&mut record, &index.to_string(), item))
        .ok()?;
    Some(record.finish())
}

fn list_of(items: &Record) -> String {
    let mut text = Vec::new();
    for (_, item) in items.fields().filter(|(index, _)| !is_path(index)) {
        text.extend((!text.is_empty()).then_some(b','));
        item.write_json(&mut text);
    }
    format!("[{}]", String::from_utf8_lossy(&text))
}

impl Record {
    fn own(&self, name: &str) -> Option<RawField<'_>> {
        self.raw_fields().find(|field| field.is(name))
    }

    /// Returns the [`RawField::value`] at the end of a path.
    fn follow(&self, path: &str) -> Option<Vec<u8>> {
        let inside = |field: RawField| {
            let rest = below(&field, path)?;
            object_in(&field).or_else(|| item_in(&field, rest))?.follow(rest)
        };
        self.own(path).map(|field| field.value.to_vec()).or_else(|| self.raw_fields().find_map(inside))
    }

    /// Returns a copy in which these paths can be looked up like other fields, or `None` if it has none of them.
    pub fn revealing(&self, paths: &[String]) -> Option<Record> {
        let nested = paths.iter().filter(|path| is_path(path) && self.own(path).is_none());
        let mut found = nested.filter_map(|path| Some((path, self.follow(path)?))).peekable();
        found.peek()?;
        let mut copy = RecordBuilder::new(self.size() + 64);
        copy.copy_all(self);
        copy.end_map();
        found.for_each(|(path, value)| copy.push_raw(path.as_bytes(), &value));
        Some(copy.finish_with(END_OF_REVEALED))
    }

    /// `rest` starts at the end of the record's map.
    #[cold]
    pub(crate) fn revealed<'a>(rest: &'a [u8], name: &str) -> Option<RawField<'a>> {
        RawFields(rest.get(1..rest.len() - 1)?).find(|field| field.is(name))
    }

    /// Changes the object or the list that `path` leads into, if there is one and no field has that very name.
    fn change_inside(&self, path: &str, change: impl Fn(&Record, &str) -> Record) -> Option<Record> {
        let inside = |field: RawField| {
            let rest = below(&field, path)?;
            let name = &path[..field.name.len()];
            let in_list = || {
                Some(list_of(&change(&items_in(&field).filter(|_| item_in(&field, rest).is_some())?, rest)))
            };
            Some((name, object_in(&field).map(|object| change(&object, rest).json()).or_else(in_list)?))
        };
        let may_nest = is_path(path) && self.own(path).is_none();
        let (name, object) = self.raw_fields().filter(|_| may_nest).find_map(inside)?;
        Some(self.with_flat(&[(name, Value::Json(&object))]))
    }

    #[cold]
    pub(crate) fn with_nested(&self, changes: &[(&str, Value)]) -> Record {
        changes.iter().fold(self.clone(), |record, &(path, value)| {
            let nested = record.change_inside(path, |object, rest| object.with(&[(rest, value)]));
            nested.unwrap_or_else(|| record.with_flat(&[(path, value)]))
        })
    }

    /// Returns a copy without a field, which may be nested.
    pub fn without(&self, path: &str) -> Record {
        self.change_inside(path, Record::without).unwrap_or_else(|| {
            let mut rest = RecordBuilder::new(self.size());
            self.raw_fields().filter(|field| !field.is(path)).for_each(|field| rest.copy(field));
            rest.finish()
        })
    }

    /// Returns these fields in this order. Nested ones stay in their objects, and an item of a list gets its path
    /// for a name.
    pub fn only(&self, paths: &[impl AsRef<str>]) -> Record {
        let (paths, mut kept) = (paths.iter().map(AsRef::as_ref), RecordBuilder::new(48));
        for path in paths.clone() {
            if let Some(field) = self.own(path) {
                kept.copy(field);
                continue;
            }
            let mut parents = self.raw_fields().filter(|field| is_path(path) && below(field, path).is_some());
            match parents.find_map(|field| Some((field, object_in(&field)?))) {
                Some((parent, _)) if kept.has(parent.name) || paths.clone().any(|own| parent.is(own)) => {}
                Some((parent, object)) => {
                    let inner: Vec<&str> = paths.clone().filter_map(|own| below(&parent, own)).collect();
                    kept.push(&path[..parent.name.len()], Value::Json(&object.only(&inner).json()));
                }
                None if is_path(path) => {
                    self.follow(path).into_iter().for_each(|item| kept.push_raw(path.as_bytes(), &item))
                }
                None => {}
            }
        }
        kept.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = r#"{"d":{"id":"a\"b","at":{"x":1,"y":2}},"axes":[5,{"z":6}],"m.v":7,"m":{"v":8}}"#;

    #[test]
    fn revealed_fields_are_found_by_name_and_go_into_no_copy() {
        let paths = ["d.id", "d.at.y", "axes.0", "axes.1.z", "m.v", "d.none", "axes.9"].map(String::from);
        let record = json::parse(TEXT).unwrap().revealing(&paths).unwrap();
        let found = paths.each_ref().map(|path| record.get(path).map(|value| value.key().into_owned()));
        assert_eq!(found.map(Option::unwrap_or_default), ["a\"b", "2", "5", "6", "7", "", ""]);
        assert_eq!(record.json(), TEXT);
        assert_eq!(
            record.completed_by(&json::parse(r#"{"n":1}"#).unwrap()).get("n"),
            Some(Value::Integer(1))
        );
        assert_eq!(record.with(&[("n", Value::Null)]).get("d.id"), None);
        assert_eq!(record.revealing(&paths[..1]).unwrap().get("axes.0"), None);
    }

    #[test]
    fn nested_fields_are_set_dropped_and_kept_in_place() {
        let (record, one) = (json::parse(TEXT).unwrap(), Value::Integer(0));
        let listed = record.with(&[("axes.1.z", one), ("axes.0", Value::Null)]);
        assert_eq!(
            [&listed, &listed.without("axes.0")].map(|own| own.get("axes").unwrap().key().into_owned()),
            [r#"[null,{"z":0}]"#, r#"[{"z":0}]"#]
        );
        let changed = record.with(&[("d.at.x", one), ("d.n", one), ("m.v", one), ("new.n", one)]);
        assert_eq!(
            changed.without("d.id").without("axes").json(),
            r#"{"d":{"at":{"x":0,"y":2},"n":0},"m.v":0,"m":{"v":8},"new.n":0}"#
        );
        assert_eq!(
            record.only(&["axes.0", "d.at.y", "none", "d.id"]).json(),
            r#"{"axes.0":5,"d":{"at":{"y":2},"id":"a\"b"}}"#
        );
    }
}
