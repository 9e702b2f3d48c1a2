//! What an agent keeps in its data directory.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use parking_lot::Mutex;
use prost::Message;
use weir_mesh::{DataDir, private, sealed, versioned};
use weir_proto::v1 as pb;

const FORMAT: u32 = 1;
const TRASH: &str = "snapshots.removed";

pub struct Disk {
    directory: DataDir,
    pub id: String,
    /// This assignment was in force when the agent last stopped.
    pub assignment: Option<pb::Assignment>,
    saver: Arc<Saver>,
}

struct Saver {
    path: PathBuf,
    unsaved: Mutex<Option<pb::Assignment>>,
    writing: Mutex<()>,
}

impl Saver {
    fn flush(&self) {
        let _alone = self.writing.lock();
        let Some(assignment) = self.unsaved.lock().take() else { return };
        if let Err(error) = versioned::write(&self.path, &State { assignment: Some(assignment) }, FORMAT) {
            tracing::warn!("cannot save the assignment, so a restart would wait for the analyzer: {error}");
        }
    }
}

/// Returns whether a uid is safe to use in the name of a directory or a cgroup.
pub fn is_uid(uid: &str) -> bool {
    !uid.is_empty() && uid.chars().all(|c| c.is_ascii_alphanumeric())
}

/// The file `agent.state` holds this message after its version.
#[derive(Message)]
struct State {
    #[prost(message, optional, tag = "2")]
    assignment: Option<pb::Assignment>,
}

impl Disk {
    pub fn open(path: &Path) -> anyhow::Result<Disk> {
        let directory = DataDir::claim(path, "agent")?;
        let own =
            ["agent.id", "agent.state", "snapshots", "copies", "engines", crate::dead_letters::DIRECTORY];
        own.iter().for_each(|name| private::restrict(&directory.path().join(name)));
        // An agent that was killed may have left files that it had begun to remove.
        let _ = fs::remove_dir_all(directory.path().join(TRASH));
        let id_path = directory.path().join("agent.id");
        let id = match fs::read_to_string(&id_path) {
            Ok(id) if !id.trim().is_empty() => id.trim().to_owned(),
            _ => {
                let id = format!("{:032x}", rand::random::<u128>());
                let written = private::create(&id_path)
                    .and_then(|mut file| file.write_all(id.as_bytes()))
                    .and_then(|()| sealed::sync(&id_path));
                written.with_context(|| format!("cannot write {}", id_path.display()))?;
                id
            }
        };
        let state_path = directory.path().join("agent.state");
        let assignment = match versioned::read::<State>(&state_path, FORMAT) {
            Ok(state) => state.and_then(|state| state.assignment),
            Err(newer @ versioned::Error::Newer { .. }) => {
                anyhow::bail!("cannot use {}: {newer}", state_path.display())
            }
            Err(error) => {
                let path = state_path.display();
                tracing::warn!(
                    "nothing runs until the analyzer answers, since {path} cannot be used: {error}"
                );
                None
            }
        };
        let saver =
            Arc::new(Saver { path: state_path, unsaved: Mutex::default(), writing: Mutex::default() });
        Ok(Disk { directory, id, assignment, saver })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Saves the assignment in the background, since a paused operator may be waiting. A worker's checkpoint
    /// has the deployment too, so no worker acts on what a crash could undo.
    pub fn save(&self, assignment: pb::Assignment) {
        if self.saver.unsaved.lock().replace(assignment).is_none() {
            let saver = self.saver.clone();
            tokio::task::spawn_blocking(move || saver.flush());
        }
    }

    /// Waits until the last assignment is saved.
    pub fn flush(&self) {
        tokio::task::block_in_place(|| self.saver.flush());
    }

    /// Removes the directories of workers that went while the agent was down.
    pub fn sweep(&self, is_wanted: impl Fn(&str) -> bool) {
        let directories = fs::read_dir(self.snapshots("")).into_iter().flatten().flatten();
        for unwanted in directories.filter(|entry| !is_wanted(&entry.file_name().to_string_lossy())) {
            self.flush();
            self.discard(&unwanted.path());
        }
    }

    /// Takes a directory away at once, and removes its files in the background, since a spool may have many.
    pub fn discard(&self, directory: &Path) {
        let trash = self.path().join(TRASH);
        let moved = trash.join(format!("{:016x}", rand::random::<u64>()));
        match private::create_directory(&trash).and_then(|()| fs::rename(directory, &moved)) {
            Ok(()) => drop(tokio::task::spawn_blocking(move || fs::remove_dir_all(moved))),
            // A full disk may have no room for one more directory.
            Err(_) => drop(fs::remove_dir_all(directory)),
        }
    }

    pub fn snapshots(&self, uid: &str) -> PathBuf {
        self.path().join("snapshots").join(uid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_though_it_does_not_decode() {
        let directory = tempfile::tempdir().unwrap();
        sealed::write(&directory.path().join("agent.state"), b"\x08\x63\x10\x01").unwrap();
        assert!(Disk::open(directory.path()).err().unwrap().to_string().contains("newer release"));
    }
}
