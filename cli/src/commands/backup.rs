//! `backup` and `restore`.

use std::{io::Write, path::PathBuf};

use anyhow::Context;
use serde_json::json;
use weir_model::units::show_bytes;
use weir_proto::v1 as pb;

use crate::common::{
    client,
    output::{Failure, Outcome, Report},
};

#[derive(clap::Args)]
pub struct Backup {
    /// The file to write; an older one is replaced only when the new one is whole
    file: PathBuf,
    #[command(flatten)]
    client: client::Args,
}

impl Backup {
    pub async fn run(self, server: &str) -> Outcome {
        let unwritable = || format!("cannot write {}", self.file.display());
        let path = std::path::absolute(&self.file).with_context(unwritable)?;
        let partial = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path));
        let mut partial =
            partial.map_err(|error| Failure::BadInput(format!("{}: {}", unwritable(), error.kind())))?;
        let mut pieces =
            self.client.connect(server).await?.get_backup(pb::GetBackupRequest {}).await?.into_inner();
        let mut bytes = 0;
        while let Some(piece) = pieces.message().await? {
            partial.write_all(&piece.data).with_context(unwritable)?;
            bytes += piece.data.len();
        }
        partial.as_file().sync_all().with_context(unwritable)?;
        partial.persist(&path).with_context(unwritable)?;
        weir_mesh::sealed::sync(&path).with_context(unwritable)?;
        Report::done(
            format!("{} is written ({})", self.file.display(), show_bytes(bytes as f64)),
            json!({"file": self.file.to_string_lossy(), "bytes": bytes}),
        )
    }
}

#[derive(clap::Args)]
pub struct Restore {
    /// A file from `weir backup`
    file: PathBuf,
    /// The analyzer's data directory, which must have no store yet; under `weir up`, DIR/.weir/analyzer
    #[arg(long, value_name = "DIR", required_unless_present = "store")]
    data_dir: Option<PathBuf>,
    /// A PostgreSQL database that has no store yet, in place of a data directory
    #[arg(long, value_name = "URL", env = "WEIR_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Take the pipelines that were applied after the backup from the agents that run them
    #[arg(long)]
    trust_agents: bool,
}

impl Restore {
    pub fn run(self) -> Outcome {
        let restored = match (&self.store, &self.data_dir) {
            (Some(_), Some(_)) => {
                return Err(Failure::BadInput("pass either --data-dir, or --store or WEIR_STORE".to_owned()));
            }
            (Some(url), None) => {
                weir_analyzer::backup::restore_to_postgres(&self.file, url, self.trust_agents)?
            }
            (None, directory) => weir_analyzer::backup::restore(
                &self.file,
                &directory.clone().unwrap_or_default(),
                self.trust_agents,
            )?,
        };
        let (directory, pipelines, nodes) =
            (self.data_dir.map(|own| own.display().to_string()), restored.pipelines, restored.nodes);
        Report::done(
            format!(
                "{} has the store again (pipelines: {}, nodes: {nodes}); start the analyzer on it",
                directory.as_deref().unwrap_or("the database"),
                pipelines.len()
            ),
            json!({"data_dir": directory, "pipelines": pipelines, "nodes": nodes}),
        )
    }
}
