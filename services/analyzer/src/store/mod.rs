//! The store is an SQLite database. Rows hold `weir.v1` messages, beside the columns to find them by.

pub mod backup;
mod decisions;

/// Returns the store of the files that pipelines carry.
pub fn files(data_dir: &Path) -> FileStore {
    FileStore { directory: data_dir.join("files"), takes_files: true, owner: None }
}

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Context;
pub use decisions::Selection;
use prost::Message;
use rusqlite::{Connection, params};
use weir_control::state::{FleetSpec, Node, Restored, State};
use weir_mesh::{file_store::FileStore, private};
use weir_model::catalog::Catalog;
use weir_proto::v1 as pb;

pub const FILE: &str = "weir.db";

/// This is the schema version of the first release.
const FIRST_VERSION: usize = 4;

/// The first entry makes `FIRST_VERSION`, and each other one the next. Add to the end; never change one.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE store (
        id TEXT NOT NULL,
        generation INTEGER NOT NULL,
        backup_generation INTEGER,
        resumed_generation INTEGER NOT NULL,
        trusts_agents INTEGER NOT NULL,
        changes INTEGER NOT NULL
    ) STRICT;
    INSERT INTO store VALUES (lower(hex(randomblob(16))), 0, NULL, 0, 0, 0);
    CREATE TABLE runs (number INTEGER PRIMARY KEY, id INTEGER NOT NULL, generation INTEGER NOT NULL) STRICT;
    INSERT INTO runs VALUES (1, 0, 0);
    CREATE TABLE nodes (
        name TEXT PRIMARY KEY,
        agent BLOB NOT NULL,
        drained INTEGER NOT NULL,
        lost INTEGER NOT NULL,
        awaited INTEGER NOT NULL,
        identity BLOB NOT NULL
    ) STRICT;
    CREATE TABLE deployments (name TEXT PRIMARY KEY, deployment BLOB NOT NULL) STRICT;
    CREATE TABLE definitions (name TEXT PRIMARY KEY, definition BLOB NOT NULL) STRICT;
    CREATE TABLE fleet (declared BLOB NOT NULL, file BLOB NOT NULL) STRICT;
    INSERT INTO fleet VALUES (x'', x'');
    CREATE TABLE access (access BLOB NOT NULL) STRICT;
    INSERT INTO access VALUES (x'');
    CREATE TABLE decisions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        pipeline TEXT NOT NULL,
        outcome INTEGER NOT NULL,
        decision BLOB NOT NULL,
        time INTEGER NOT NULL,
        kind INTEGER NOT NULL,
        pending INTEGER NOT NULL,
        change INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX decisions_by_pipeline ON decisions (pipeline, id, kind);
    CREATE INDEX decisions_by_time ON decisions (time);
    CREATE INDEX decisions_that_move ON decisions (id) WHERE kind >= 2;
    CREATE INDEX decisions_by_change ON decisions (change);
    CREATE TABLE details (id INTEGER PRIMARY KEY, spans BLOB NOT NULL, inputs BLOB NOT NULL) STRICT;
"];
const VERSION: usize = FIRST_VERSION + MIGRATIONS.len() - 1;
const RUNS_KEPT: i64 = 100_000;

pub struct Store(Connection);

/// Returns how many migrations the database has had. It fails if this release cannot read the database.
pub fn check_version(connection: &Connection) -> anyhow::Result<usize> {
    let version = connection.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? as usize;
    match version {
        0 => Ok(0),
        1..FIRST_VERSION => anyhow::bail!("it has schema version {version}, which no release has written"),
        FIRST_VERSION..=VERSION => Ok(version + 1 - FIRST_VERSION),
        _ => anyhow::bail!("it has schema version {version} and this release knows {VERSION}; upgrade Weir"),
    }
}

impl Store {
    pub fn open(path: &Path) -> anyhow::Result<Store> {
        let open = || -> anyhow::Result<Store> {
            // SQLite gives its other files the mode of this one.
            if !path.exists() {
                private::create(path)?;
            }
            ["db", "db-wal", "db-shm"]
                .iter()
                .for_each(|ending| private::restrict(&path.with_extension(ending)));
            let mut connection = Connection::open(path)?;
            let applied = check_version(&connection)?;
            connection.pragma_update(None, "journal_mode", "WAL")?;
            // A commit transfers ownership of an operator, so it must survive a power cut.
            connection.pragma_update(None, "synchronous", "FULL")?;
            let transaction = connection.transaction()?;
            MIGRATIONS[applied..].iter().try_for_each(|migration| transaction.execute_batch(migration))?;
            transaction.pragma_update(None, "user_version", VERSION as u32)?;
            transaction.commit()?;
            Ok(Store(connection))
        };
        open().with_context(|| format!("cannot open {}", path.display()))
    }

    fn rows<T>(
        &self,
        query: &str,
        parameters: impl rusqlite::Params,
        read: impl Fn(&rusqlite::Row) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        self.0.prepare_cached(query)?.query_and_then(parameters, read)?.collect()
    }

    pub fn load(&self, catalog: &'static dyn Catalog) -> anyhow::Result<State> {
        let query = "SELECT id, generation, backup_generation, resumed_generation, trusts_agents FROM store";
        let (store_id, generation, backup_generation, resumed, trusts_agents): (
            String,
            i64,
            Option<i64>,
            i64,
            bool,
        ) = self.0.query_row(query, [], |row| row.try_into())?;
        let nodes =
            self.rows("SELECT name, agent, drained, lost, awaited, identity FROM nodes", [], |row| {
                let (agent, drained, lost, awaited) =
                    (decode(row, 1)?, row.get(2)?, row.get(3)?, row.get(4)?);
                Ok((
                    row.get::<_, String>(0)?.into(),
                    Arc::new(Node {
                        agent,
                        drained,
                        lost,
                        awaited,
                        identity: decode(row, 5)?,
                        ..Node::default()
                    }),
                ))
            })?;
        let definitions = self.rows("SELECT name, definition FROM definitions", [], |row| {
            Ok((row.get::<_, String>(0)?.into(), Arc::new(decode(row, 1)?)))
        })?;
        let mut fleet = self.rows("SELECT declared, file FROM fleet", [], |row| {
            FleetSpec::new(decode(row, 0)?, decode(row, 1)?).context("the stored fleet is damaged")
        })?;
        let mut access = self.rows("SELECT access FROM access", [], |row| decode(row, 0))?;
        let deployments = self.rows("SELECT name, deployment FROM deployments", [], |row| {
            Ok((row.get::<_, String>(0)?.into(), Arc::new(decode::<pb::Deployment>(row, 1)?.into())))
        })?;
        let runs = self.rows("SELECT id, generation FROM runs ORDER BY number", [], |row| {
            Ok((row.get::<_, i64>(0)? as u64, row.get::<_, i64>(1)? as u64))
        })?;
        Ok(State {
            catalog,
            runs: runs.into(),
            store_id,
            generation: generation as u64,
            deployments: deployments.into_iter().collect(),
            definitions: definitions.into_iter().collect(),
            nodes: nodes.into_iter().collect(),
            fleet: Arc::new(fleet.pop().unwrap_or_default()),
            access: Arc::new(access.pop().unwrap_or_default()),
            restored: backup_generation.map(|at| Restored {
                backup_generation: at as u64,
                resumed_generation: resumed as u64,
                trusts_agents,
            }),
        })
    }

    pub fn begin_run(&self) -> anyhow::Result<()> {
        self.0.execute("INSERT INTO runs (id, generation) SELECT random(), generation FROM store", [])?;
        self.0.execute("DELETE FROM runs WHERE number <= last_insert_rowid() - ?1", [RUNS_KEPT])?;
        Ok(())
    }

    /// Writes what differs, all or nothing. `drafts` are the decisions behind it, which get their ids.
    pub fn save(&mut self, old: &State, new: &State, drafts: &mut [pb::Decision]) -> anyhow::Result<()> {
        let transaction = self.0.transaction()?;
        drafts.iter_mut().try_for_each(|draft| decisions::add_draft(&transaction, draft))?;
        let backup_generation = new.restored.map(|restored| restored.backup_generation as i64);
        transaction.execute(
            "UPDATE store SET generation = ?1, backup_generation = ?2, trusts_agents = ?3, resumed_generation = ?4",
            params![
                new.generation as i64,
                backup_generation,
                new.restored.is_some_and(|restored| restored.trusts_agents),
                new.restored.map_or(0, |restored| restored.resumed_generation as i64)
            ],
        )?;
        for (name, node) in changed(&old.nodes, &new.nodes) {
            let Node { agent, drained, lost, awaited, identity, .. } = node;
            transaction.execute(
                "REPLACE INTO nodes VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
                params![
                    name.as_str(),
                    agent.encode_to_vec(),
                    drained,
                    lost,
                    awaited,
                    identity.encode_to_vec()
                ],
            )?;
        }
        for (name, definition) in changed(&old.definitions, &new.definitions) {
            transaction.execute(
                "REPLACE INTO definitions VALUES (?1, ?2)",
                params![name.as_str(), definition.encode_to_vec()],
            )?;
        }
        if !Arc::ptr_eq(&old.fleet, &new.fleet) {
            let both = [&new.fleet.message, &new.fleet.file].map(Message::encode_to_vec);
            transaction.execute("UPDATE fleet SET declared = ?1, file = ?2", both)?;
        }
        if !Arc::ptr_eq(&old.access, &new.access) {
            transaction.execute("UPDATE access SET access = ?1", [new.access.encode_to_vec()])?;
        }
        for (name, deployment) in
            new.deployments.iter().filter(|(_, deployment)| deployment.generation == new.generation)
        {
            transaction.execute(
                "REPLACE INTO deployments VALUES (?1, ?2)",
                params![name.as_str(), deployment.to_message().encode_to_vec()],
            )?;
        }
        for (table, names) in [
            ("nodes", gone(&old.nodes, &new.nodes)),
            ("definitions", gone(&old.definitions, &new.definitions)),
            ("deployments", gone(&old.deployments, &new.deployments)),
        ] {
            for name in names {
                transaction.execute(&format!("DELETE FROM {table} WHERE name = ?1"), [name])?;
            }
        }
        Ok(transaction.commit()?)
    }
}

type Table<K, T> = BTreeMap<K, Arc<T>>;

fn changed<'a, K: Ord, T>(
    old: &'a Table<K, T>,
    new: &'a Table<K, T>,
) -> impl Iterator<Item = (&'a K, &'a T)> {
    let differs = |(name, row): &(&K, &Arc<T>)| old.get(*name).is_none_or(|was| !Arc::ptr_eq(was, row));
    new.iter().filter(differs).map(|(name, row)| (name, &**row))
}

fn gone<'a, K: Ord + AsRef<str>, T>(old: &'a Table<K, T>, new: &Table<K, T>) -> Vec<&'a str> {
    old.keys().filter(|name| !new.contains_key(*name)).map(K::as_ref).collect()
}

fn decode<M: Message + Default>(row: &rusqlite::Row, column: usize) -> anyhow::Result<M> {
    M::decode(row.get_ref(column)?.as_blob()?).context("a stored row is damaged")
}
