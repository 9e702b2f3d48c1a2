//! Finds a pipeline's tests. Those of `alarms.yaml` are the directories in `alarms.tests`. Each has a file for each
//! source, such as `in.csv`, and what each sink should get, such as `out.expected.jsonl`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};

pub const EXTENSION: &str = "tests";
pub const EXPECTED: &str = ".expected.jsonl";

pub struct Case {
    pub directory: PathBuf,
    /// The key of each map is an operator's name.
    pub inputs: BTreeMap<String, PathBuf>,
    pub expected: BTreeMap<String, PathBuf>,
}

/// Lists a directory's entries in order, without the hidden ones.
pub fn entries(directory: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let all = directory.read_dir().and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut all: Vec<PathBuf> = all.with_context(|| format!("cannot read {}", directory.display()))?;
    all.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    all.sort();
    Ok(all)
}

impl Case {
    pub fn open(directory: PathBuf) -> anyhow::Result<Case> {
        let (mut inputs, mut expected) = (BTreeMap::new(), BTreeMap::new());
        for path in entries(&directory)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let (operator, ending) = name.split_at(name.find('.').unwrap_or(name.len()));
            let files = if ending.eq_ignore_ascii_case(EXPECTED) { &mut expected } else { &mut inputs };
            let is_note = ending.eq_ignore_ascii_case(".md");
            ensure!(
                is_note || files.insert(operator.to_owned(), path).is_none(),
                "{} has two files for `{operator}`",
                directory.display()
            );
        }
        Ok(Case { directory, inputs, expected })
    }

    pub fn all_of(pipeline: &Path) -> anyhow::Result<Vec<Case>> {
        let directory = pipeline.with_extension(EXTENSION);
        let all = if directory.is_dir() { entries(&directory)? } else { Vec::new() };
        all.into_iter().filter(|path| path.is_dir()).map(Case::open).collect()
    }
}
