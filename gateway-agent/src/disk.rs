//! What an agent keeps in its data directory.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::Context;
use prost::Message;
use weir_mesh::DataDir;
use weir_proto::v1 as pb;

const FORMAT: u32 = 1;

pub struct Disk {
    directory: DataDir,
    pub id: String,
    /// The assignment that was in force when the agent last stopped.
    pub assignment: Option<pb::Assignment>,
}

/// The file `agent.state`, after a CRC-32.
#[derive(Message)]
struct State {
    #[prost(uint32, tag = "1")]
    format_version: u32,
    #[prost(message, optional, tag = "2")]
    assignment: Option<pb::Assignment>,
}

fn replace(path: &Path, contents: &[u8]) -> io::Result<File> {
    let partial = path.with_extension("partial");
    fs::write(&partial, contents)?;
    fs::rename(partial, path)?;
    File::open(path)
}

impl Disk {
    pub fn open(path: &Path) -> anyhow::Result<Disk> {
        let directory = DataDir::claim(path, "agent")?;
        let id_path = directory.path().join("agent.id");
        let id = match fs::read_to_string(&id_path) {
            Ok(id) if !id.trim().is_empty() => id.trim().to_owned(),
            _ => {
                let id = format!("{:032x}", rand::random::<u128>());
                let written = replace(&id_path, id.as_bytes()).and_then(|file| file.sync_all());
                written.with_context(|| format!("cannot write {}", id_path.display()))?;
                id
            }
        };
        let state_path = directory.path().join("agent.state");
        let state = fs::read(&state_path).ok().and_then(|file| {
            let intact = file
                .split_first_chunk()
                .filter(|(crc32, state)| **crc32 == crc32fast::hash(state).to_le_bytes());
            let state = intact.and_then(|(_, state)| State::decode(state).ok());
            if state.is_none() {
                tracing::warn!(
                    "{} is damaged, so nothing runs until the analyzer answers",
                    state_path.display()
                );
            }
            state
        });
        let State { format_version, assignment } = state.unwrap_or_default();
        anyhow::ensure!(
            format_version <= FORMAT,
            "{} was written by a newer release; upgrade this agent",
            state_path.display()
        );
        Ok(Disk { directory, id, assignment })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// On return the assignment survives the agent. It reaches the platter in the background,
    /// since a paused operator may be waiting on this.
    pub fn save(&self, assignment: &pb::Assignment) -> io::Result<()> {
        let state = State { format_version: FORMAT, assignment: Some(assignment.clone()) }.encode_to_vec();
        let file = replace(
            &self.path().join("agent.state"),
            &[&crc32fast::hash(&state).to_le_bytes()[..], &state].concat(),
        )?;
        let directory = File::open(self.path())?;
        tokio::task::spawn_blocking(move || file.sync_all().and_then(|()| directory.sync_all()));
        Ok(())
    }

    pub fn snapshots(&self, uid: &str) -> PathBuf {
        self.path().join("snapshots").join(uid)
    }
}
