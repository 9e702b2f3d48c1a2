//! Takes typed values out of a [`Tree`], and notes every fault instead of stopping at the first.

use std::{cell::RefCell, collections::BTreeMap};

use super::tree::{Tree, Value};
use crate::{Problems, problem::join, suggest, units::Unit};

/// One value, with its path.
pub(crate) struct Field<'a> {
    pub tree: &'a Tree,
    path: String,
    problems: &'a RefCell<Problems>,
}

/// A mapping that is being read. A key that nobody asks for is reported as unknown.
pub(crate) struct Fields<'a> {
    field: &'a Field<'a>,
    entries: &'a [(String, Tree)],
    asked: RefCell<Vec<&'static str>>,
}

/// Reads the mapping at the root of `tree`.
pub(crate) fn read<T: Default>(tree: &Tree, path: &str, read: impl FnOnce(&Fields) -> T) -> (T, Problems) {
    let problems = RefCell::default();
    let value = Field { tree, path: path.to_owned(), problems: &problems }.mapping(read);
    (value.unwrap_or_default(), problems.into_inner())
}

impl<'a> Field<'a> {
    pub fn fail<T>(&self, message: impl Into<String>, fix: impl Into<String>) -> Option<T> {
        self.problems.borrow_mut().add(&self.path, message, fix);
        None
    }

    fn expected<T>(&self, what: &str, fix: impl Into<String>) -> Option<T> {
        self.fail(format!("expected {what}, found {}", self.tree.value.describe()), fix)
    }

    fn child(&self, tree: &'a Tree, path: String) -> Field<'a> {
        Field { tree, path, problems: self.problems }
    }

    pub fn text(&self) -> Option<String> {
        match &self.tree.value {
            Value::Text(text) => Some(text.clone()),
            Value::Integer(number) => Some(number.to_string()),
            Value::Bool(value) => Some(value.to_string()),
            Value::Float(_) => self.expected("text", "put it in quotes"),
            _ => self.expected("text", "write one name or word here"),
        }
    }

    pub fn flag(&self) -> Option<bool> {
        match &self.tree.value {
            Value::Bool(value) => Some(*value),
            Value::Text(text) if ["true", "yes", "on"].contains(&text.to_lowercase().as_str()) => Some(true),
            Value::Text(text) if ["false", "no", "off"].contains(&text.to_lowercase().as_str()) => {
                Some(false)
            }
            _ => self.expected("true or false", "write `true` or `false`"),
        }
    }

    pub fn quantity(&self, unit: &Unit) -> Option<f64> {
        let parsed = match &self.tree.value {
            Value::Integer(number) => unit.bare(*number as f64),
            Value::Float(number) => unit.bare(*number),
            Value::Text(text) => unit.parse(text),
            _ => return self.expected(unit.what, unit.fix()),
        };
        match parsed {
            Ok(value) if value.is_finite() => Some(value),
            Ok(_) => self.fail("the value is not finite", unit.fix()),
            Err(message) => self.fail(message, unit.fix()),
        }
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        let text = self.text()?;
        match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
            Some((_, value)) => Some(*value),
            None => self
                .fail(format!("`{text}` is not a choice here"), suggest(&text, choices.iter().map(|c| c.0))),
        }
    }

    /// An item that cannot be read becomes a default, so that the others keep their index.
    pub fn list<T: Default>(&self, read: impl Fn(&Field) -> Option<T>) -> Option<Vec<T>> {
        let Value::List(items) = &self.tree.value else {
            return self.expected("a list", "write it as `[a, b]`, or one `- item` a line");
        };
        let item =
            |(index, tree)| read(&self.child(tree, format!("{}[{index}]", self.path))).unwrap_or_default();
        Some(items.iter().enumerate().map(item).collect())
    }

    /// A list of names, or a single one.
    pub fn names(&self) -> Option<Vec<String>> {
        match &self.tree.value {
            Value::List(items) if items.is_empty() => {
                self.fail("the list is empty", "name one, or remove the key")
            }
            Value::List(_) => self.list(|item| item.text()),
            _ => self.text().map(|name| vec![name]),
        }
    }

    fn entries(&self) -> Option<&'a [(String, Tree)]> {
        match &self.tree.value {
            Value::Map(entries) => Some(entries),
            _ => self.expected("a mapping", "write it as `{key: value}`, or one `key: value` a line"),
        }
    }

    /// A mapping whose keys the user chooses.
    pub fn table<T>(&self, read: impl Fn(&Field) -> Option<T>) -> Option<BTreeMap<String, T>> {
        let entry = |(key, tree): &'a (String, Tree)| {
            Some((key.clone(), read(&self.child(tree, join(&self.path, key)))?))
        };
        Some(self.entries()?.iter().filter_map(entry).collect())
    }

    /// A mapping whose keys are fixed.
    pub fn mapping<T>(&self, read: impl FnOnce(&Fields) -> T) -> Option<T> {
        let fields = Fields { field: self, entries: self.entries()?, asked: RefCell::default() };
        let value = read(&fields);
        let asked = fields.asked.borrow();
        for (key, _) in fields.entries.iter().filter(|(key, _)| !asked.contains(&key.as_str())) {
            let fix = suggest(key, asked.iter().copied());
            self.problems.borrow_mut().add(join(&self.path, key), format!("unknown key `{key}`"), fix);
        }
        Some(value)
    }
}

impl<'a> Fields<'a> {
    /// A key with no value counts as absent.
    pub fn get(&self, key: &'static str) -> Option<Field<'a>> {
        self.asked.borrow_mut().push(key);
        let (_, tree) =
            self.entries.iter().find(|(name, tree)| name == key && !matches!(tree.value, Value::Null))?;
        Some(self.field.child(tree, join(&self.field.path, key)))
    }

    pub fn require(&self, key: &'static str, example: &str) -> Option<Field<'a>> {
        self.get(key).or_else(|| {
            let (message, fix) = (format!("`{key}` is missing"), format!("add it, as in `{key}: {example}`"));
            self.field.problems.borrow_mut().add(join(&self.field.path, key), message, fix);
            None
        })
    }

    /// Empty when absent.
    pub fn text(&self, key: &'static str) -> String {
        self.get(key).and_then(|field| field.text()).unwrap_or_default()
    }

    pub fn texts(&self, key: &'static str) -> BTreeMap<String, String> {
        self.get(key).and_then(|field| field.table(|value| value.text())).unwrap_or_default()
    }

    pub fn quantity(&self, key: &'static str, unit: &Unit) -> Option<f64> {
        self.get(key)?.quantity(unit)
    }

    pub fn mapping<T>(&self, key: &'static str, read: impl FnOnce(&Fields) -> T) -> Option<T> {
        self.get(key)?.mapping(read)
    }

    pub fn mappings<T: Default>(&self, key: &'static str, read: fn(&Fields) -> T) -> Vec<T> {
        self.get(key).and_then(|field| field.list(|item| item.mapping(read))).unwrap_or_default()
    }
}
