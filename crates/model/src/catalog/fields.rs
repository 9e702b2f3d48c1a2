//! Which fields an operator reads, and which its output has.

use std::collections::BTreeSet;

/// This says which fields of an operator's input its output has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Kept {
    All,
    None,
    /// The output may have any field.
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub struct FieldUse {
    /// Each is a setting below `config`, and a field that it names.
    pub reads: Vec<(&'static str, String)>,
    kept: Kept,
    added: Vec<String>,
    dropped: Vec<String>,
}

fn owned(names: impl IntoIterator<Item = impl AsRef<str>>) -> impl Iterator<Item = String> {
    names.into_iter().map(|name| name.as_ref().to_owned())
}

impl FieldUse {
    /// The output has the fields of the input.
    pub fn passing() -> FieldUse {
        FieldUse { kept: Kept::All, ..FieldUse::default() }
    }

    /// The output has only these fields.
    pub fn making(names: impl IntoIterator<Item = impl AsRef<str>>) -> FieldUse {
        FieldUse { kept: Kept::None, ..FieldUse::default() }.adding(names)
    }

    pub fn reading(
        mut self,
        setting: &'static str,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> FieldUse {
        self.reads.extend(owned(names).map(|name| (setting, name)));
        self
    }

    pub fn adding(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> FieldUse {
        self.added.extend(owned(names));
        self
    }

    pub fn dropping(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> FieldUse {
        self.dropped.extend(owned(names));
        self
    }

    pub fn added(&self) -> &[String] {
        &self.added
    }

    /// Returns the fields of the output, given those of the input. `None` stands for fields that are not known.
    pub fn output(&self, input: Option<&BTreeSet<String>>) -> Option<BTreeSet<String>> {
        let mut fields = match self.kept {
            Kept::All => input?.clone(),
            Kept::None => BTreeSet::new(),
            Kept::Unknown => return None,
        };
        self.dropped.iter().for_each(|name| _ = fields.remove(name));
        fields.extend(self.added.iter().cloned());
        Some(fields)
    }
}
