//! Snapshots on disk, between a stop and the next start. A file is a CRC-32 and an `OperatorSnapshot`.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;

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
        let unusable = |cause: &dyn std::fmt::Display| {
            format!("cannot use {}: {cause}; remove it and restart the agent to start afresh", path.display())
        };
        Some(match fs::read(&path).map(Bytes::from) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => Err(unusable(&error)),
            Ok(file) => match file.split_first_chunk() {
                Some((crc32, snapshot)) if *crc32 == crc32fast::hash(snapshot).to_le_bytes() => {
                    Ok(file.slice(4..))
                }
                _ => Err(unusable(&"it is damaged")),
            },
        })
    }

    /// Once the operator runs on, its snapshot is out of date.
    pub fn remove(&self, operator: &str, instance: u64) -> io::Result<()> {
        fs::remove_file(self.path(operator, instance)).and_then(|()| self.lock.sync_all())
    }

    pub fn write(&self, operator: &str, instance: u64, snapshot: &[u8]) -> io::Result<()> {
        let path = self.path(operator, instance);
        let partial = path.with_extension("partial");
        let mut file = File::create(&partial)?;
        file.write_all(&crc32fast::hash(snapshot).to_le_bytes())?;
        file.write_all(snapshot)?;
        file.sync_all()?;
        fs::rename(partial, path)?;
        self.lock.sync_all()
    }
}
