//! A directory that one process has to itself.

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};

#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    /// Creates and locks it. `user` names the kind of program, which others may share it with.
    pub fn claim(path: &Path, user: &str) -> anyhow::Result<DataDir> {
        let cannot_use = || format!("cannot use {} as a data directory", path.display());
        crate::private::create_passage(path).with_context(cannot_use)?;
        let lock = crate::private::create(&path.join(format!("{user}.lock"))).with_context(cannot_use)?;
        match lock.try_lock() {
            Ok(()) => Ok(DataDir { path: path.canonicalize().with_context(cannot_use)?, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!("another {user} is using {}; stop it, or choose another --data-dir", path.display())
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot_use),
        }
    }

    /// Absolute, and free of symbolic links.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_one_user_at_a_time() {
        let directory = tempfile::tempdir().unwrap();
        let first = DataDir::claim(directory.path(), "analyzer").unwrap();
        assert!(
            DataDir::claim(directory.path(), "analyzer")
                .unwrap_err()
                .to_string()
                .contains("another analyzer")
        );
        drop(first);
        assert!(DataDir::claim(directory.path(), "analyzer").is_ok());
    }
}
