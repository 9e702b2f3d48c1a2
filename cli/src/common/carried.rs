//! The files that a pipeline's operators carry. Their names start at the pipeline's own file.

use std::{
    collections::BTreeMap,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use weir_mesh::{Channel, file_store};
use weir_model::{
    Problems,
    files::{Document, FileError},
    pipeline::template,
};
use weir_operators::{CATALOG, api::Config, dry_run};
use weir_proto::v1::{self as pb, file_service_client::FileServiceClient};

use super::output::Failure;

/// Each is named in every assignment.
const MOST_FILES: usize = 1000;
/// Also ends a loop of links.
const DEEPEST: usize = 32;

/// Each with its hash.
#[derive(Default)]
pub struct Carried(BTreeMap<PathBuf, String>);

/// Reads a pipeline, and checks and hashes its operators' files.
pub fn read_pipeline(
    document: &Document,
    file: &Path,
    carried: &mut Carried,
) -> Result<pb::Pipeline, FileError> {
    let directory = file.parent().unwrap_or(Path::new(""));
    document.pipeline_with(CATALOG, |pipeline| {
        let (example, guessed, _) = template::example(pipeline);
        let mut problems = Problems::default();
        for (index, (operator, example)) in pipeline.operators.iter_mut().zip(&example.operators).enumerate()
        {
            let Ok(config) = Config::new(example) else { continue };
            let (named, mut sound) = (config.carried_files(), true);
            for (setting, name) in &named {
                let at = format!("operators[{index}].config.{setting}");
                if guessed.iter().any(|path| path.starts_with(&at)) {
                    problems.add(at, "every instance carries the same files", "write the name out");
                    sound = false;
                    continue;
                }
                let added =
                    carried.add(directory, name, config.is_program(), &mut operator.files).and_then(|()| {
                        ensure!(
                            operator.files.keys().any(|file| Path::new(file).starts_with(name)),
                            "{name} has no files"
                        );
                        Ok(())
                    });
                if let Err(error) = added {
                    problems.add(at, format!("{error:#}"), "name it as seen from the pipeline's own file");
                    sound = false;
                }
            }
            if let Some((setting, name)) = named.first().filter(|_| sound)
                && let Err(error) = dry_run::check_carried_files(&config, directory)
            {
                problems.add(
                    format!("operators[{index}].config.{setting}"),
                    format!("{error:#}"),
                    format!("correct {name}"),
                );
            }
        }
        problems
    })
}

impl Carried {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    fn add(
        &mut self,
        directory: &Path,
        name: &str,
        may_be_directory: bool,
        files: &mut BTreeMap<String, pb::CarriedFile>,
    ) -> anyhow::Result<()> {
        let path = directory.join(name);
        let unreadable = || format!("cannot read {}", path.display());
        let found = path.metadata().with_context(unreadable)?;
        if found.is_dir() && may_be_directory {
            ensure!(Path::new(name).components().count() < DEEPEST, "{name} lies too deep");
            for entry in path.read_dir().with_context(unreadable)? {
                let child = entry.with_context(unreadable)?.file_name();
                let child =
                    child.to_str().with_context(|| format!("a name in {} is not UTF-8", path.display()))?;
                // These are tools' leavings, and sometimes secrets.
                if !child.starts_with('.') && child != "__pycache__" {
                    self.add(directory, &format!("{}/{child}", name.trim_end_matches('/')), true, files)?;
                }
            }
            return Ok(());
        }
        ensure!(found.is_file(), "{} is not a regular file", path.display());
        ensure!(found.len() <= file_store::LARGEST_FILE, "{} is larger than 256 MiB", path.display());
        ensure!(files.len() < MOST_FILES, "an operator may carry at most {MOST_FILES} files");
        let (sha256, size_bytes) = file_store::identify(&path).with_context(unreadable)?;
        let executable = may_be_directory && found.permissions().mode() & 0o100 != 0;
        self.0.insert(path, sha256.clone());
        files.insert(name.to_owned(), pb::CarriedFile { sha256, size_bytes, executable });
        Ok(())
    }

    /// Sends those that the analyzer lacks.
    pub async fn upload(&self, analyzer: Channel) -> Result<(), Failure> {
        if self.0.is_empty() {
            return Ok(());
        }
        let by_hash: BTreeMap<&String, &PathBuf> =
            self.0.iter().map(|(path, sha256)| (sha256, path)).collect();
        let (mut client, sha256) =
            (FileServiceClient::new(analyzer), by_hash.keys().copied().cloned().collect());
        let missing =
            client.find_missing_files(pb::FindMissingFilesRequest { sha256 }).await?.into_inner().sha256;
        for (sha256, path) in by_hash.into_iter().filter(|(sha256, _)| missing.contains(sha256)) {
            let file = tokio::fs::File::open(path)
                .await
                .with_context(|| format!("cannot read {}", path.display()))?;
            // A piece that cannot be read shows in the hash.
            let pieces =
                file_store::pieces(file).map(|data| pb::PutFileRequest { data: data.unwrap_or_default() });
            if client.put_file(pieces).await?.into_inner().sha256 != *sha256 {
                return Err(Failure::Failed(format!(
                    "{} changed while it was sent; try again",
                    path.display()
                )));
            }
        }
        Ok(())
    }
}
