//! The pipelines and the fleet that some files and directories describe together.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use weir_model::{
    Problem, Problems,
    files::{Document, FileError},
};
use weir_proto::v1 as pb;

use super::{
    carried::{self, Carried},
    output::{Failure, note},
};
use crate::commands::offline::cases;

const FLEET_KEYS: [&str; 3] = ["sites", "links", "nodes"];
const MOST_ENTRIES: usize = 100_000;
/// Also ends a loop of links.
const DEEPEST: usize = 16;

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Kind {
    Pipeline,
    Scenario,
    Fleet,
}

impl Kind {
    /// `None` if it has none of their keys.
    pub fn of(document: &Document) -> Option<Kind> {
        let has = |keys: &[&str]| keys.iter().any(|key| document.has(key));
        match has(&FLEET_KEYS) {
            // A scenario has no name, so the other key is the stray one.
            true if has(&["name"]) && has(&["operators"]) => Some(Kind::Pipeline),
            true if has(&["operators"]) => Some(Kind::Scenario),
            true => Some(Kind::Fleet),
            false if has(&["name", "operators", "streams", "for_each", "engine"]) => Some(Kind::Pipeline),
            false => has(&["prices"]).then_some(Kind::Fleet),
        }
    }
}

#[derive(Default)]
pub struct Bundle {
    pub pipelines: Vec<(Document, pb::Pipeline)>,
    pub fleets: Vec<(Document, pb::Fleet)>,
    pub carried: Carried,
}

/// YAML and JSON files, in the order of their paths. Hidden ones are left out, and so are those of tests.
fn walk(directory: &Path, depth: usize, seen: &mut usize, found: &mut Vec<PathBuf>) -> Result<(), Failure> {
    let refuse = |why: String| Failure::BadInput(format!("cannot read {}: {why}", directory.display()));
    let entries = directory.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|error| refuse(error.to_string()))?;
    *seen += entries.len();
    if depth > DEEPEST || *seen > MOST_ENTRIES {
        return Err(refuse(
            "it lies too deep, or among too many files; check that it is the right directory".to_owned(),
        ));
    }
    entries.sort();
    for path in entries
        .into_iter()
        .filter(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")))
    {
        let is_document = path
            .extension()
            .is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end.eq_ignore_ascii_case(known)));
        let has_tests = || {
            path.extension().is_some_and(|end| end == cases::EXTENSION)
                && ["yaml", "yml", "json"].iter().any(|end| path.with_extension(end).is_file())
        };
        if path.is_dir() && !has_tests() {
            walk(&path, depth + 1, seen, found)?;
        } else if is_document && (path.is_file() || !path.exists()) {
            found.push(path);
        }
    }
    Ok(())
}

pub fn documents_in(directory: &Path) -> Result<Vec<PathBuf>, Failure> {
    let mut files = Vec::new();
    walk(directory, 0, &mut 0, &mut files).map(|()| files)
}

fn identity(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

impl Bundle {
    /// A file that cannot be read is an error, not something to skip: `--prune` would delete what it describes.
    pub fn read(paths: &[PathBuf]) -> Result<Bundle, Failure> {
        let (mut bundle, mut errors, mut skipped, mut seen) =
            (Bundle::default(), Vec::new(), Vec::new(), HashSet::new());
        for path in paths {
            let is_found = path.is_dir();
            let files = if is_found { documents_in(path)? } else { vec![path.clone()] };
            for file in files.into_iter().filter(|file| seen.insert(identity(file))) {
                match bundle.add(&file, is_found) {
                    Ok(true) => {}
                    Ok(false) => skipped.push(file),
                    Err(error) => errors.push((file, error)),
                }
            }
        }
        let carried: HashSet<PathBuf> = bundle.carried.paths().map(identity).collect();
        errors.retain(|(file, _)| paths.contains(file) || !carried.contains(&identity(file)));
        for file in skipped.iter().filter(|file| !carried.contains(&identity(file))) {
            note(&format!("{} is skipped, since it is neither a pipeline nor a fleet", file.display()));
        }
        let errors: Vec<FileError> =
            errors.into_iter().map(|(_, error)| error).chain(bundle.repeats()).collect();
        match bundle.pipelines.len() + bundle.fleets.len() {
            _ if !errors.is_empty() => Err(Failure::BadFiles(errors)),
            0 => Err(Failure::BadInput(
                "there is no pipeline or fleet file there; their names end in .yaml, .yml or .json"
                    .to_owned(),
            )),
            _ => Ok(bundle),
        }
    }

    /// False for a file in a directory that is about something else.
    fn add(&mut self, file: &Path, is_found: bool) -> Result<bool, FileError> {
        let document = Document::open(file)?;
        match Kind::of(&document) {
            None if is_found => return Ok(false),
            // If it is not a sound one, it may be a pipeline or a fleet with a stray key.
            Some(Kind::Scenario) if is_found => return document.scenario().map(|_| false),
            Some(Kind::Fleet) => {
                let fleet = document.fleet_message()?;
                self.fleets.push((document, fleet));
            }
            _ => {
                let pipeline = carried::read_pipeline(&document, file, &mut self.carried)?;
                super::samples::warn(&document, file, &pipeline);
                self.pipelines.push((document, pipeline));
            }
        }
        Ok(true)
    }

    fn repeats(&self) -> Vec<FileError> {
        let repeat = |document: &Document, path: &str, what: String, first: &Document| {
            let mut problems = Problems::default();
            problems.add(path, format!("{} has {what} too", first.name()), "keep one");
            document.explain(problems)
        };
        let mut firsts = std::collections::HashMap::new();
        let names = self
            .pipelines
            .iter()
            .map(|(document, own)| (document, "name", format!("a pipeline `{}`", own.name)));
        let prices = self
            .fleets
            .iter()
            .filter(|(_, own)| own.prices.is_some())
            .map(|(document, _)| (document, "prices", "`prices`".to_owned()));
        names
            .chain(prices)
            .filter_map(|(document, path, what)| {
                Some(repeat(document, path, what.clone(), firsts.insert(what, document)?))
            })
            .collect()
    }

    /// `None` without a fleet file.
    pub fn fleet(&self) -> Option<pb::Fleet> {
        self.fleets.iter().map(|(_, fleet)| fleet.clone()).reduce(|mut sum, next| {
            sum.sites.extend(next.sites);
            sum.links.extend(next.links);
            sum.nodes.extend(next.nodes);
            pb::Fleet { prices: sum.prices.or(next.prices), ..sum }
        })
    }

    /// Finds the files and the lines of problems whose paths are those of an `ApplyRequest`.
    pub fn explain(&self, problems: Problems) -> Failure {
        let mut by_file: Vec<(&Document, Problems)> = Vec::new();
        for problem in problems.0 {
            let Some((document, path)) = self.locate(&problem.path) else {
                return Failure::BadInput(format!(
                    "in the fleet that the analyzer has stored, {}; {}",
                    problem.message, problem.fix
                ));
            };
            match by_file.iter_mut().find(|(known, _)| known.name() == document.name()) {
                Some((_, own)) => own.0.push(Problem { path, ..problem }),
                None => by_file.push((document, Problems(vec![Problem { path, ..problem }]))),
            }
        }
        Failure::BadFiles(
            by_file.into_iter().map(|(document, problems)| document.explain(problems)).collect(),
        )
    }

    fn locate(&self, path: &str) -> Option<(&Document, String)> {
        let Some((list, rest)) = path.split_once('[') else {
            let owner =
                self.fleets.iter().rfind(|(_, fleet)| fleet.prices.is_some()).or(self.fleets.first())?;
            return Some((&owner.0, path.strip_prefix("fleet.")?.to_owned()));
        };
        let (index, rest) = rest.split_once(']')?;
        let mut index: usize = index.parse().ok()?;
        let Some(list) = list.strip_prefix("fleet.") else {
            return Some((&self.pipelines.get(index)?.0, rest.trim_start_matches('.').to_owned()));
        };
        for (document, pb::Fleet { sites, links, nodes, .. }) in &self.fleets {
            let count =
                [sites.len(), links.len(), nodes.len()][FLEET_KEYS.iter().position(|key| *key == list)?];
            match index.checked_sub(count) {
                Some(later) => index = later,
                None => return Some((document, format!("{list}[{index}]{rest}"))),
            }
        }
        None
    }
}
