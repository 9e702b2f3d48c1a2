//! The files that a pipeline's operators carry. Their names start at the pipeline's own file.

use std::{
    collections::BTreeMap,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use weir_agent::rehearsal;
use weir_mesh::{Channel, file_store};
use weir_model::{
    Problems,
    catalog::Config,
    files::{Document, FileError},
};
use weir_proto::v1::{self as pb, file_service_client::FileServiceClient};

use crate::output::Failure;

/// Each is named in every assignment.
const MOST_FILES: usize = 1000;
/// Also ends a loop of links.
const DEEPEST: usize = 32;

/// By hash.
#[derive(Default)]
pub struct Carried(BTreeMap<String, PathBuf>);

/// Reads a pipeline, and checks and hashes its operators' files.
pub fn read_pipeline(document: &Document, file: &Path) -> Result<(pb::Pipeline, Carried), FileError> {
    let (directory, mut carried) = (file.parent().unwrap_or(Path::new("")), Carried::default());
    let pipeline = document.pipeline_with(|pipeline| {
        let mut problems = Problems::default();
        for (index, operator) in pipeline.operators.iter_mut().enumerate() {
            let Ok(config) = Config::new("", operator) else { continue };
            let (named, mut sound) = (config.carried_files(), true);
            for (setting, name) in &named {
                let at = format!("operators[{index}].config.{setting}");
                let added = carried
                    .add(directory, name, matches!(config, Config::External(_)), &mut operator.files)
                    .and_then(|()| {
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
                && let Err(error) = rehearsal::check_carried_files(&config, directory)
            {
                problems.add(
                    format!("operators[{index}].config.{setting}"),
                    format!("{error:#}"),
                    format!("correct {name}"),
                );
            }
        }
        problems
    })?;
    Ok((pipeline, carried))
}

impl Carried {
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
        self.0.insert(sha256.clone(), path);
        files.insert(name.to_owned(), pb::CarriedFile { sha256, size_bytes, executable });
        Ok(())
    }

    /// Sends those that the analyzer lacks.
    pub async fn upload(self, analyzer: Channel) -> Result<(), Failure> {
        if self.0.is_empty() {
            return Ok(());
        }
        let (mut client, sha256) = (FileServiceClient::new(analyzer), self.0.keys().cloned().collect());
        let missing =
            client.find_missing_files(pb::FindMissingFilesRequest { sha256 }).await?.into_inner().sha256;
        for (sha256, path) in self.0.iter().filter(|(sha256, _)| missing.contains(sha256)) {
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
