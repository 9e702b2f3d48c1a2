//! What an agent keeps in its data directory.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::Context;
use prost::Message;
use weir_mesh::{DataDir, sealed};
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

impl Disk {
    pub fn open(path: &Path) -> anyhow::Result<Disk> {
        let directory = DataDir::claim(path, "agent")?;
        let id_path = directory.path().join("agent.id");
        let id = match fs::read_to_string(&id_path) {
            Ok(id) if !id.trim().is_empty() => id.trim().to_owned(),
            _ => {
                let id = format!("{:032x}", rand::random::<u128>());
                let written = fs::write(&id_path, &id).and_then(|()| sealed::sync(&id_path));
                written.with_context(|| format!("cannot write {}", id_path.display()))?;
                id
            }
        };
        let state_path = directory.path().join("agent.state");
        let state =
            sealed::read(&state_path).and_then(|state| Ok(State::decode(&*state.unwrap_or_default())?));
        let state = state.inspect_err(|error| {
            tracing::warn!(
                "nothing runs until the analyzer answers, since {} cannot be used: {error}",
                state_path.display()
            )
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
        let path = self.path().join("agent.state");
        sealed::write_unsynced(&path, &state)?;
        tokio::task::spawn_blocking(move || sealed::sync(&path));
        Ok(())
    }

    pub fn snapshots(&self, uid: &str) -> PathBuf {
        self.path().join("snapshots").join(uid)
    }
}
