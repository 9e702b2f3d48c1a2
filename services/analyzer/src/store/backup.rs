//! A backup is one SQLite file, whichever database it is of: the store, and a table `files` with the pieces of the
//! carried files.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use rusqlite::{Connection, OpenFlags};
use weir_control::state::{Restored, State};
use weir_mesh::{DataDir, Usage, sealed};
use weir_operators::CATALOG;

use super::{
    FILE, Store, files,
    postgres::{self, Postgres, Server},
    sql::{Sql, Value, places, values},
    sqlite,
};

/// These tables are in both databases.
const TABLES: [&str; 14] = [
    "store",
    "runs",
    "nodes",
    "deployments",
    "definitions",
    "instances",
    "fleet",
    "access",
    "decisions",
    "details",
    "savings",
    "calibration",
    "history",
    "audit",
];
const PATIENCE: Duration = Duration::from_secs(120);

pub fn carried(state: &State) -> BTreeSet<&String> {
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

fn copy_tables(from: &dyn Sql, to: &dyn Sql) -> anyhow::Result<()> {
    TABLES.iter().try_for_each(|table| {
        to.execute(&format!("DELETE FROM {table}"), values![])?;
        from.each(&format!("SELECT * FROM {table}"), values![], &mut |row| {
            to.execute(&format!("INSERT INTO {table} VALUES ({})", places(row.0.len())), row.0)
        })
    })
}

/// Makes a backup of the store on `server`, or else of the one in `data_dir`. The file that it returns has no name, so
/// nothing is left when it is closed.
pub(crate) fn make(data_dir: &Path, server: Option<&Arc<Server>>) -> anyhow::Result<File> {
    let scratch = tempfile::Builder::new().prefix(".backup").tempdir_in(data_dir)?;
    let (path, files) = (scratch.path().join(FILE), super::files(data_dir));
    // A connection of its own reads one moment of the store, and holds no commit up.
    let shared = server.map(|server| Postgres::new(server, None).with_patience(PATIENCE));
    match &shared {
        None => copy_database(&read_only(&data_dir.join(FILE))?, &path)?,
        Some(shared) => {
            let copy = Store::open(&path)?.0;
            shared.begin()?;
            shared.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")?;
            copy.write(|| copy_tables(shared, &*copy))?;
        }
    }
    let (state, shared) = (Store::open(&path)?.load(CATALOG)?, shared.map(|own| Store(Box::new(own))));
    let backup = Connection::open(&path)?;
    backup.pragma_update(None, "journal_mode", "DELETE")?;
    let backup: &dyn Sql = &backup;
    backup.write(|| {
        backup.execute("CREATE TABLE files (sha256 TEXT NOT NULL, piece BLOB NOT NULL) STRICT", values![])?;
        for sha256 in carried(&state) {
            shared.iter().try_for_each(|shared| shared.fetch_file(sha256, &files))?;
            // A file that only agents have is left out, and is fetched from them after a restore.
            let Some(file) = files.path(sha256).filter(|file| file.exists()) else { continue };
            files::in_pieces(&file, |_, piece| {
                backup.execute(
                    "INSERT INTO files VALUES (?1, ?2)",
                    values![sha256.as_str(), Value::Blob(piece)],
                )
            })?;
        }
        Ok(())
    })?;
    Ok(File::open(path)?)
}

/// This sums up what a backup holds.
pub struct Contents {
    pub pipelines: Vec<String>,
    pub nodes: usize,
}

impl Contents {
    fn of(state: &State) -> Contents {
        Contents {
            nodes: state.nodes.len(),
            pipelines: state.names().into_iter().map(ToString::to_string).collect(),
        }
    }
}

fn unusable(backup: &Path) -> impl Fn(anyhow::Error) -> Usage {
    move |error| Usage(format!("cannot restore {}: {error:#}", backup.display()))
}

/// Makes a store in a directory that has none. Nothing is there unless all of it is.
pub fn restore(backup: &Path, data_dir: &Path, trusts_agents: bool) -> anyhow::Result<Contents> {
    let source = open(backup).map_err(unusable(backup))?;
    let directory = DataDir::claim(data_dir, "analyzer")?;
    let target = directory.path().join(FILE);
    // A log left by another database would be played into this one.
    if target.exists() || target.with_extension("db-wal").exists() {
        let fix = "move that directory aside, or choose another --data-dir";
        return Err(Usage(format!("{} has a store already; {fix}", data_dir.display())).into());
    }
    let scratch = tempfile::Builder::new().prefix(".restore").tempdir_in(directory.path())?;
    let (path, state) =
        revive(&source, [scratch.path(), directory.path()], trusts_agents).map_err(unusable(backup))?;
    fs::rename(path, &target).and_then(|()| sealed::sync(&target))?;
    Ok(Contents::of(&state))
}

/// Does what [`restore`] does, in a PostgreSQL database.
pub fn restore_to_postgres(backup: &Path, url: &str, trusts_agents: bool) -> anyhow::Result<Contents> {
    let (source, scratch) = (open(backup).map_err(unusable(backup))?, tempfile::tempdir()?);
    let target = Postgres::new(&Server::parse(url)?.into(), None).with_patience(PATIENCE);
    let (path, state) = revive(&source, [scratch.path(); 2], trusts_agents).map_err(unusable(backup))?;
    let fill = || {
        copy_tables(&*Store::open(&path)?.0, &target)?;
        carried(&state).into_iter().try_for_each(|sha256| {
            let file = super::files(scratch.path()).path(sha256).filter(|file| file.exists());
            file.map_or(Ok(()), |file| files::add(&target, sha256, &file))
        })
    };
    let fix = "choose an empty one, or stop its analyzers and run `DROP SCHEMA weir CASCADE` in it";
    ensure!(
        postgres::create_with(&target, fill)?,
        Usage(format!("that database has a store already; {fix}"))
    );
    Ok(Contents::of(&state))
}

/// Makes a store of the backup in the directory `scratch`, and puts its files below `data_dir`.
fn revive(
    source: &Connection,
    [scratch, data_dir]: [&Path; 2],
    trusts_agents: bool,
) -> anyhow::Result<(PathBuf, State)> {
    let path = scratch.join(FILE);
    copy_database(source, &path)?;
    Connection::open(&path)?.execute_batch("DROP TABLE files; VACUUM")?;
    let mut store = Store::open(&path)?;
    let old = store.load(CATALOG)?;
    for sha256 in carried(&old) {
        files::unpack(
            source,
            "SELECT piece FROM files WHERE sha256 = ?1 ORDER BY rowid",
            sha256,
            &super::files(data_dir),
        )?;
    }
    // The new generation is above any that the lost store, or an earlier restore, can have given out.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let generation = now.max(old.generation + (1 << 32));
    let restored =
        Some(Restored { backup_generation: old.generation, resumed_generation: generation, trusts_agents });
    let mut new = State { generation, restored, ..old.clone() };
    new.nodes.iter_mut().for_each(|(_, node)| Arc::make_mut(node).awaited = true);
    // Any invitation may have been used after the backup, and any person signed out.
    let access = Arc::make_mut(&mut new.access);
    access.invitations.clear();
    access.tokens.retain(|_, token| token.grant.is_some());
    store.save(&old, &new, &mut [])?;
    Ok((path, new))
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
    sqlite::check_version(&backup)?;
    Ok(backup)
}
