//! Takes typed values out of a [`Tree`], and notes every fault instead of stopping at the first.
//!
//! Run on no file at all, the same code generates the JSON Schema of what it would have read.

pub(crate) mod tree;

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use serde_json::{Value as Json, json};
use tree::{Tree, Value};

use crate::{
    ProblemKind,
    basics::{
        problem::{Problems, join, suggest},
        units::Unit,
    },
};

/// A field is one value, with its path.
pub struct Field<'a> {
    pub(crate) tree: &'a Tree,
    path: String,
    problems: &'a RefCell<Problems>,
    sketch: Option<SchemaCollector>,
}

/// This collects the schemas that a value was read as.
#[derive(Clone, Default)]
struct SchemaCollector(Rc<RefCell<Vec<Json>>>);

impl SchemaCollector {
    fn schema(&self) -> Json {
        match &self.0.borrow()[..] {
            [] => json!({}),
            [only] => only.clone(),
            several => json!({"anyOf": several}),
        }
    }
}

/// This is a mapping that is being read. A key that nobody asks for is reported as unknown.
pub struct Fields<'a> {
    field: &'a Field<'a>,
    entries: &'a [(String, Tree)],
    /// These keys have been asked for. The flag says whether the key is required.
    asked: RefCell<Vec<(&'static str, bool, Option<SchemaCollector>)>>,
}

/// Returns the schema of the mapping that `read` reads.
pub(crate) fn schema<T>(read: impl FnOnce(&Fields) -> T) -> Json {
    let (tree, sketch) = (Tree { value: Value::Map(Vec::new()), at: (0, 0) }, SchemaCollector::default());
    let problems = &RefCell::default();
    Field { tree: &tree, path: String::new(), problems, sketch: Some(sketch.clone()) }.mapping(read);
    sketch.schema()
}

/// Reads the mapping at the root of `tree`.
pub(crate) fn read<T: Default>(tree: &Tree, path: &str, read: impl FnOnce(&Fields) -> T) -> (T, Problems) {
    let problems = RefCell::default();
    let value = Field { tree, path: path.to_owned(), problems: &problems, sketch: None }.mapping(read);
    (value.unwrap_or_default(), problems.into_inner())
}

impl<'a> Field<'a> {
    pub fn fail<T>(&self, message: impl Into<String>, fix: impl Into<String>) -> Option<T> {
        self.problems.borrow_mut().add(&self.path, message, fix);
        None
    }

    /// Refuses a secret that is written in the file. `what` names it without its value.
    pub fn fail_as_secret<T>(&self, what: &str, fix: impl Into<String>) -> Option<T> {
        self.problems.borrow_mut().add_secret(&self.path, what, fix);
        None
    }

    fn expected<T>(&self, what: &str, fix: impl Into<String>) -> Option<T> {
        self.fail(format!("expected {what}, found {}", self.tree.value.describe()), fix)
    }

    fn child(&self, tree: &'a Tree, path: String) -> Field<'a> {
        Field { tree, path, problems: self.problems, sketch: None }
    }

    /// While a schema is being generated, this notes it and returns `None`, so the value counts as absent.
    fn sketched_as(&self, schema: impl FnOnce() -> Json) -> Option<()> {
        let Some(sketch) = &self.sketch else { return Some(()) };
        let schema = schema();
        if !sketch.0.borrow().contains(&schema) {
            sketch.0.borrow_mut().push(schema);
        }
        None
    }

    fn sketch_of<T>(&self, read: impl FnOnce(&Field) -> T) -> Json {
        let sketch = SchemaCollector::default();
        read(&Field { sketch: Some(sketch.clone()), ..self.child(self.tree, String::new()) });
        sketch.schema()
    }

    /// Puts words into the schema that the caller looks for by itself.
    pub fn also_takes(&self, words: &[&str]) {
        self.sketched_as(|| json!({"enum": words}));
    }

    pub fn json(&self) -> Json {
        self.tree.to_json()
    }

    /// Reads text in another language, such as CEL, in which a number is text too.
    pub fn code(&self) -> Option<String> {
        self.sketched_as(|| json!({"type": ["string", "number", "boolean"]}))?;
        if let Value::Float(number) = self.tree.value { Some(format!("{number:?}")) } else { self.text() }
    }

    pub fn text(&self) -> Option<String> {
        self.sketched_as(|| json!({"type": ["string", "integer", "boolean"]}))?;
        match &self.tree.value {
            Value::Text(text) => Some(text.clone()),
            Value::Integer(number) => Some(number.to_string()),
            Value::Bool(value) => Some(value.to_string()),
            Value::Float(_) => self.expected("text", "put it in quotes"),
            _ => self.expected("text", "write one name or word here"),
        }
    }

    pub fn flag(&self) -> Option<bool> {
        self.sketched_as(|| json!({"enum": [true, false, "yes", "no", "on", "off"]}))?;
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
        self.sketched_as(|| {
            let bare = if unit.bare(1.0).is_ok() { json!({"type": "number"}) } else { json!({"const": 0}) };
            let written = json!({"type": "string", "pattern": "^ *[-+.0-9]"});
            json!({"description": format!("{}, like {}", unit.what, unit.example), "anyOf": [bare, written]})
        })?;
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
        self.sketched_as(|| {
            let numbers = choices.iter().filter_map(|(name, _)| name.parse::<u32>().ok()).map(Json::from);
            json!({"enum": choices.iter().map(|(name, _)| Json::from(*name)).chain(numbers).collect::<Json>()})
        })?;
        let text = self.text()?;
        match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
            Some((_, value)) => Some(*value),
            None => self
                .fail(format!("`{text}` is not a choice here"), suggest(&text, choices.iter().map(|c| c.0))),
        }
    }

    /// An item that cannot be read becomes a default, so that the others keep their index.
    pub fn list<T: Default>(&self, read: impl Fn(&Field) -> Option<T>) -> Option<Vec<T>> {
        self.sketched_as(|| json!({"type": "array", "items": self.sketch_of(&read)}))?;
        let Value::List(items) = &self.tree.value else {
            return self.expected("a list", "write it as `[a, b]`, or one `- item` a line");
        };
        let item =
            |(index, tree)| read(&self.child(tree, format!("{}[{index}]", self.path))).unwrap_or_default();
        Some(items.iter().enumerate().map(item).collect())
    }

    /// Reads a list of names, or a single name.
    pub fn names(&self) -> Option<Vec<String>> {
        self.one_or_list(|item| item.text())
    }

    pub fn one_or_list(&self, read: impl Fn(&Field) -> Option<String>) -> Option<Vec<String>> {
        match &self.tree.value {
            _ if self.sketch.is_some() => self.list(&read).or(read(self).map(|one| vec![one])),
            Value::List(items) if items.is_empty() => {
                self.fail("the list is empty", "name one, or remove the key")
            }
            Value::List(_) => self.list(read),
            _ => read(self).map(|one| vec![one]),
        }
    }

    /// Reads text, or a table of texts that `join` combines into one.
    pub fn text_or_table(
        &self,
        join: impl FnOnce(BTreeMap<String, String>) -> Option<String>,
    ) -> Option<String> {
        let table = || self.table(|value| value.text());
        match &self.tree.value {
            _ if self.sketch.is_some() => self.text().or(table().and_then(join)),
            // A value that could not be read has been reported.
            Value::Map(entries) => table().filter(|table| table.len() == entries.len()).and_then(join),
            _ => self.text(),
        }
    }

    fn entries(&self) -> Option<&'a [(String, Tree)]> {
        match &self.tree.value {
            Value::Map(entries) => Some(entries),
            _ => self.expected("a mapping", "write it as `{key: value}`, or one `key: value` a line"),
        }
    }

    /// Reads a value that has a short form, and a long form as a mapping.
    pub fn one_or_mapping<T>(
        &self,
        one: impl FnOnce(&Field) -> Option<T>,
        mapping: impl FnOnce(&Fields) -> Option<T>,
    ) -> Option<T> {
        self.one_or_table(one, |field| field.mapping(mapping)?)
    }

    /// Reads a value that is either a mapping whose keys the user chooses, or something else.
    pub fn one_or_table<T>(
        &self,
        one: impl FnOnce(&Field) -> Option<T>,
        table: impl FnOnce(&Field) -> Option<T>,
    ) -> Option<T> {
        match self.tree.value {
            _ if self.sketch.is_some() => one(self).or(table(self)),
            Value::Map(_) => table(self),
            _ => one(self),
        }
    }

    /// Reads a mapping whose keys the user chooses.
    pub fn table<T>(&self, read: impl Fn(&Field) -> Option<T>) -> Option<BTreeMap<String, T>> {
        self.named_table(|_, field| read(field))
    }

    pub fn named_table<T>(&self, read: impl Fn(&str, &Field) -> Option<T>) -> Option<BTreeMap<String, T>> {
        let values = || self.sketch_of(|field| read("name", field));
        self.sketched_as(|| json!({"type": "object", "additionalProperties": values()}))?;
        let entry = |(key, tree): &'a (String, Tree)| {
            Some((key.clone(), read(key, &self.child(tree, join(&self.path, key)))?))
        };
        Some(self.entries()?.iter().filter_map(entry).collect())
    }

    /// Reads a mapping whose keys are fixed.
    pub fn mapping<T>(&self, read: impl FnOnce(&Fields) -> T) -> Option<T> {
        let fields = Fields { field: self, entries: self.entries()?, asked: RefCell::default() };
        let value = read(&fields);
        let asked = fields.asked.borrow();
        self.sketched_as(|| {
            let schema = |(key, _, sketch): &(&str, _, Option<SchemaCollector>)| Some((key.to_string(), sketch.as_ref()?.schema()));
            let properties: serde_json::Map<_, _> = asked.iter().filter_map(schema).collect();
            let required: Json = asked.iter().filter(|(_, required, _)| *required).map(|asked| asked.0).collect();
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
        })?;
        for (key, _) in fields.entries.iter().filter(|(key, _)| asked.iter().all(|asked| asked.0 != key)) {
            let fix = self.problems.borrow().suggest(key, asked.iter().map(|asked| asked.0));
            self.problems.borrow_mut().add_as(
                ProblemKind::UnknownKey,
                join(&self.path, key),
                format!("unknown key `{key}`"),
                fix,
            );
        }
        Some(value)
    }
}

impl<'a> Fields<'a> {
    /// A key with no value counts as absent.
    pub fn get(&self, key: &'static str) -> Option<Field<'a>> {
        self.ask(key, false)
    }

    /// Returns whether the key is there, without reading it.
    pub fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|(name, tree)| name == key && !matches!(tree.value, Value::Null))
    }

    /// Returns a key even if it has no value, for keys where that differs from being absent.
    pub fn get_present(&self, key: &'static str) -> Option<Field<'a>> {
        let as_written = || self.entries.iter().find(|(name, _)| name == key);
        self.get(key).or_else(|| Some(self.field.child(&as_written()?.1, join(&self.field.path, key))))
    }

    fn ask(&self, key: &'static str, required: bool) -> Option<Field<'a>> {
        // A second request for a key is conditional, so only the first one goes into the schema.
        if self.asked.borrow().iter().all(|asked| asked.0 != key) {
            let sketch = self.field.sketch.as_ref().map(|_| SchemaCollector::default());
            self.asked.borrow_mut().push((key, required, sketch.clone()));
            if sketch.is_some() {
                return Some(Field { sketch, ..self.field.child(self.field.tree, String::new()) });
            }
        }
        let (_, tree) =
            self.entries.iter().find(|(name, tree)| name == key && !matches!(tree.value, Value::Null))?;
        Some(self.field.child(tree, join(&self.field.path, key)))
    }

    pub fn require(&self, key: &'static str, example: &str) -> Option<Field<'a>> {
        self.ask(key, true).or_else(|| {
            let (message, fix) = (format!("`{key}` is missing"), format!("add it, as in `{key}: {example}`"));
            self.field.problems.borrow_mut().add(join(&self.field.path, key), message, fix);
            None
        })
    }

    pub fn fail<T>(&self, message: &str, fix: &str) -> Option<T> {
        self.field.fail(message, fix)
    }

    /// Reports the key, if it is there.
    pub fn refuse(&self, key: &'static str, message: &str, fix: &str) {
        self.get(key).and_then(|field| field.fail::<()>(message, fix));
    }

    /// Returns the key's text, which is empty if the key is absent.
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
