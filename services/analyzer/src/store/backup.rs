//! A backup is one SQLite file: the store, and a table `files` with the pieces of the carried files.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{Read, Write},
    path::Path,
    time::SystemTime,
};

use anyhow::{Context, ensure};
use rusqlite::{Connection, OpenFlags, params};
use weir_control::state::{Restored, State};
use weir_mesh::{
    DataDir, Usage,
    file_store::{FileStore, identify},
    sealed,
};
use weir_operators::CATALOG;

use super::Store;
use crate::store;

const PIECE_BYTES: u64 = 1 << 20;

fn carried(state: &State) -> BTreeSet<&String> {
    let operators = state.pipelines().flat_map(|pipeline| &pipeline.operators);
    operators.flat_map(|operator| operator.files.values()).map(|file| &file.sha256).collect()
}

fn read_only(path: &Path) -> rusqlite::Result<Connection> {
    Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)
}

fn copy_database(from: &Connection, to: &Path) -> anyhow::Result<()> {
    from.execute("VACUUM INTO ?1", [to.to_str().context("the data directory's name is not UTF-8")?])?;
    Ok(())
}

/// Makes a backup. The file that it returns has no name, so nothing is left when it is closed.
pub fn make(data_dir: &Path) -> anyhow::Result<File> {
    let scratch = tempfile::Builder::new().prefix(".backup").tempdir_in(data_dir)?;
    let (path, files) = (scratch.path().join(store::FILE), super::files(data_dir));
    // A connection of its own reads one moment of the store, and holds no commit up.
    copy_database(&read_only(&data_dir.join(store::FILE))?, &path)?;
    let state = Store::open(&path)?.load(CATALOG)?;
    let mut backup = Connection::open(&path)?;
    backup.pragma_update(None, "journal_mode", "DELETE")?;
    let transaction = backup.transaction()?;
    transaction.execute_batch("CREATE TABLE files (sha256 TEXT NOT NULL, piece BLOB NOT NULL) STRICT")?;
    for sha256 in carried(&state) {
        // A file that only agents have is left out, and is fetched from them after a restore.
        let Some(mut file) = files.path(sha256).and_then(|path| File::open(path).ok()) else { continue };
        let mut piece = Vec::new();
        loop {
            piece.clear();
            let length = (&mut file).take(PIECE_BYTES).read_to_end(&mut piece)?;
            transaction.execute("INSERT INTO files VALUES (?1, ?2)", params![sha256, piece])?;
            if (length as u64) < PIECE_BYTES {
                break;
            }
        }
    }
    transaction.commit()?;
    Ok(File::open(path)?)
}

/// This sums up what a backup holds.
pub struct Contents {
    pub pipelines: Vec<String>,
    pub nodes: usize,
}

/// Makes a store in a directory that has none. Nothing is there unless all of it is.
pub fn restore(backup: &Path, data_dir: &Path, trusts_agents: bool) -> anyhow::Result<Contents> {
    let unusable = |error: anyhow::Error| Usage(format!("cannot restore {}: {error:#}", backup.display()));
    let source = open(backup).map_err(unusable)?;
    let directory = DataDir::claim(data_dir, "analyzer")?;
    let target = directory.path().join(store::FILE);
    // A log left by another database would be played into this one.
    if target.exists() || target.with_extension("db-wal").exists() {
        let fix = "move that directory aside, or choose another --data-dir";
        return Err(Usage(format!("{} has a store already; {fix}", data_dir.display())).into());
    }
    let scratch = tempfile::Builder::new().prefix(".restore").tempdir_in(directory.path())?;
    let path = scratch.path().join(store::FILE);
    copy_database(&source, &path)?;
    Connection::open(&path)?.execute_batch("DROP TABLE files; VACUUM")?;
    let mut store = Store::open(&path).map_err(unusable)?;
    let old = store.load(CATALOG).map_err(unusable)?;
    carried(&old)
        .into_iter()
        .try_for_each(|sha256| unpack(&source, sha256, &super::files(directory.path())))
        .map_err(unusable)?;

    // The new generation is above any that the lost store, or an earlier restore, can have given out.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let generation = now.max(old.generation + (1 << 32));
    let restored =
        Some(Restored { backup_generation: old.generation, resumed_generation: generation, trusts_agents });
    let mut new = State { generation, restored, ..old.clone() };
    new.nodes.values_mut().for_each(|node| std::sync::Arc::make_mut(node).awaited = true);
    // Invitations are dropped, since any of them may have been used after the backup.
    std::sync::Arc::make_mut(&mut new.access).invitations.clear();
    store.save(&old, &new, &mut [])?;
    drop(store);
    fs::rename(path, &target).and_then(|()| sealed::sync(&target))?;
    Ok(Contents {
        nodes: new.nodes.len(),
        pipelines: new.names().into_iter().map(ToString::to_string).collect(),
    })
}

fn open(path: &Path) -> anyhow::Result<Connection> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    let check = || {
        let backup = read_only(path)?;
        let verdict: String = backup.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        ensure!(verdict == "ok", "{verdict}");
        backup.prepare("SELECT sha256, piece FROM files")?;
        Ok(backup)
    };
    let backup = check().context("it is damaged, or `weir backup` did not make it")?;
    store::check_version(&backup)?;
    Ok(backup)
}

fn unpack(backup: &Connection, sha256: &str, files: &FileStore) -> anyhow::Result<()> {
    let mut query = backup.prepare("SELECT piece FROM files WHERE sha256 = ?1 ORDER BY rowid")?;
    let mut pieces = query.query_map([sha256], |row| row.get::<_, Vec<u8>>(0))?.peekable();
    let Some(path) = files.path(sha256).filter(|_| pieces.peek().is_some()) else { return Ok(()) };
    weir_mesh::private::create_directory(&files.directory)?;
    let mut file = tempfile::NamedTempFile::new_in(&files.directory)?;
    pieces.try_for_each(|piece| anyhow::Ok(file.write_all(&piece?)?))?;
    ensure!(identify(file.path())?.0 == sha256, "a carried file in it is damaged");
    file.persist(&path)?;
    Ok(sealed::sync(&path)?)
}
