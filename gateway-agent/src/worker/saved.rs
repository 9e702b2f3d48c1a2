//! Snapshots on disk, between a stop and the next start. A file is a CRC-32 and an `OperatorSnapshot`.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use weir_mesh::sealed;

/// The worker of an agent that was killed may still be writing.
const LOCK_ATTEMPTS: u32 = 300;
const LOCK_RETRY: Duration = Duration::from_millis(50);

pub struct Saved {
    directory: PathBuf,
    lock: File,
}

impl Saved {
    pub fn open(directory: PathBuf) -> anyhow::Result<Saved> {
        let lock = fs::create_dir_all(&directory).and_then(|()| File::open(&directory));
        let lock = lock.with_context(|| format!("cannot use {}", directory.display()))?;
        for _ in 0..LOCK_ATTEMPTS {
            if lock.try_lock().is_ok() {
                // The directories of programs whose worker was killed.
                let left = fs::read_dir(&directory)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .filter(|entry| entry.path().is_dir());
                left.for_each(|entry| drop(fs::remove_dir_all(entry.path())));
                return Ok(Saved { directory, lock });
            }
            std::thread::sleep(LOCK_RETRY);
        }
        anyhow::bail!("another worker is using {}", directory.display())
    }

    fn path(&self, operator: &str, instance: u64) -> PathBuf {
        self.directory.join(format!("{operator}.{instance}.snapshot"))
    }

    pub fn read(&self, operator: &str, instance: u64) -> Option<Result<Bytes, String>> {
        let path = self.path(operator, instance);
        let unusable = |cause| {
            format!("cannot use {}: {cause}; remove it and restart the agent to start afresh", path.display())
        };
        sealed::read(&path).map_err(unusable).map(|snapshot| snapshot.map(Bytes::from)).transpose()
    }

    /// Once the operator runs on, its snapshot is out of date.
    pub fn remove(&self, operator: &str, instance: u64) -> io::Result<()> {
        fs::remove_file(self.path(operator, instance)).and_then(|()| self.lock.sync_all())
    }

    pub fn write(&self, operator: &str, instance: u64, snapshot: &[u8]) -> io::Result<()> {
        sealed::write(&self.path(operator, instance), snapshot)
    }
}
