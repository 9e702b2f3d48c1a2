//! Keeps the carried files in PostgreSQL, where every analyzer finds them.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{Read, Write},
    path::Path,
};

use anyhow::ensure;
use weir_mesh::{
    file_store::{FileStore, KEPT_UNUSED, identify},
    sealed,
};

use super::{
    Store,
    sql::{Sql, Value, values},
};
use crate::cluster::clock::unix_time;

const PIECE_BYTES: u64 = 1 << 20;

/// Hands a file to `take` in numbered pieces. Even an empty file has one.
pub(super) fn in_pieces(
    path: &Path,
    mut take: impl FnMut(i64, Vec<u8>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut file = File::open(path)?;
    for number in 0.. {
        let mut piece = Vec::new();
        let length = (&mut file).take(PIECE_BYTES).read_to_end(&mut piece)?;
        take(number, piece)?;
        if (length as u64) < PIECE_BYTES {
            break;
        }
    }
    Ok(())
}

pub(super) fn add(sql: &dyn Sql, sha256: &str, path: &Path) -> anyhow::Result<()> {
    in_pieces(path, |number, piece| {
        let row = values![sha256, number, unix_time(), Value::Blob(piece)];
        sql.put("files", (2, &["sha256", "number", "used", "piece"]), row)
    })
}

/// Writes a file from the pieces that `query` finds for its hash, unless it finds none.
pub(super) fn unpack(sql: &dyn Sql, query: &str, sha256: &str, files: &FileStore) -> anyhow::Result<()> {
    let Some(path) = files.path(sha256).filter(|path| !path.exists()) else { return Ok(()) };
    weir_mesh::private::create_directory(&files.directory)?;
    let (mut file, mut is_there) = (tempfile::NamedTempFile::new_in(&files.directory)?, false);
    sql.each(query, values![sha256], &mut |row| {
        is_there = true;
        Ok(file.write_all(row.bytes(0)?)?)
    })?;
    if is_there {
        ensure!(identify(file.path())?.0 == sha256, "a carried file in it is damaged");
        file.persist(&path)?;
        sealed::sync(&path)?;
    }
    Ok(())
}

impl Store {
    pub fn add_file(&self, sha256: &str, path: &Path) -> anyhow::Result<()> {
        self.0.write(|| add(&*self.0, sha256, path))
    }

    /// Copies a file into `files`, if only the store has it.
    pub fn fetch_file(&self, sha256: &str, files: &FileStore) -> anyhow::Result<()> {
        unpack(&*self.0, "SELECT piece FROM files WHERE sha256 = ?1 ORDER BY number", sha256, files)
    }

    /// Counts these files as used now, and removes those that have long not been. Returns all that are left.
    pub fn use_files<'a>(
        &self,
        used: impl IntoIterator<Item = &'a String>,
        sweeps: bool,
    ) -> anyhow::Result<BTreeSet<String>> {
        let (sql, now) = (&*self.0, unix_time());
        sql.write(|| {
            for sha256 in used {
                sql.execute("UPDATE files SET used = ?1 WHERE sha256 = ?2 AND number = 0", values![now, sha256.as_str()])?;
            }
            if sweeps {
                let query = "DELETE FROM files WHERE sha256 IN (SELECT sha256 FROM files WHERE number = 0 AND used < ?1)";
                sql.execute(query, values![now - KEPT_UNUSED.as_secs() as i64])?;
            }
            let left = sql.rows("SELECT sha256 FROM files WHERE number = 0", values![], |row| Ok(row.text(0)?.to_owned()))?;
            Ok(left.into_iter().collect())
        })
    }
}
