//! The analyzer's SQLite database. Rows hold `weir.v1` messages, beside the columns to find them by.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use prost::Message;
use rusqlite::{Connection, params};
use weir_proto::v1 as pb;

use crate::state::{Node, Restored, State};

pub const FILE: &str = "weir.db";

/// Each entry takes the schema to the next version. Add to the end; never change one.
const MIGRATIONS: [&str; 2] = [
    "
    CREATE TABLE store (id TEXT NOT NULL, generation INTEGER NOT NULL) STRICT;
    INSERT INTO store VALUES (lower(hex(randomblob(16))), 0);
    CREATE TABLE nodes (name TEXT PRIMARY KEY, agent BLOB NOT NULL, drained INTEGER NOT NULL) STRICT;
    CREATE TABLE deployments (name TEXT PRIMARY KEY, deployment BLOB NOT NULL) STRICT;
    CREATE TABLE decisions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        pipeline TEXT NOT NULL,
        outcome INTEGER NOT NULL,
        decision BLOB NOT NULL
    ) STRICT;
    CREATE INDEX decisions_by_pipeline ON decisions (pipeline, id);
",
    "
    ALTER TABLE store ADD COLUMN backup_generation INTEGER;
    ALTER TABLE store ADD COLUMN resumed_generation INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE store ADD COLUMN trusts_agents INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE nodes ADD COLUMN lost INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE nodes ADD COLUMN awaited INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE decisions ADD COLUMN time INTEGER NOT NULL DEFAULT 0;
    UPDATE decisions SET time = unixepoch();
    CREATE INDEX decisions_by_time ON decisions (time);
    CREATE TABLE runs (number INTEGER PRIMARY KEY, id INTEGER NOT NULL, generation INTEGER NOT NULL) STRICT;
    INSERT INTO runs VALUES (1, 0, 0);
",
];
const RUNS_KEPT: i64 = 100_000;
const DECISIONS_KEPT: i64 = 100_000;

pub struct Store(Connection);

/// Returns the version, unless it is newer than this release.
pub fn check_version(connection: &Connection) -> anyhow::Result<usize> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let known = MIGRATIONS.len();
    anyhow::ensure!(
        version as usize <= known,
        "it has schema version {version} and this release knows {known}; upgrade Weir"
    );
    Ok(version as usize)
}

impl Store {
    pub fn open(path: &Path) -> anyhow::Result<Store> {
        let open = || -> anyhow::Result<Store> {
            let mut connection = Connection::open(path)?;
            let version = check_version(&connection)?;
            connection.pragma_update(None, "journal_mode", "WAL")?;
            // A commit transfers ownership of an operator, so it must survive a power cut.
            connection.pragma_update(None, "synchronous", "FULL")?;
            let transaction = connection.transaction()?;
            MIGRATIONS[version..].iter().try_for_each(|migration| transaction.execute_batch(migration))?;
            transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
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

    pub fn load(&self) -> anyhow::Result<State> {
        let query = "SELECT id, generation, backup_generation, resumed_generation, trusts_agents FROM store";
        let (store_id, generation, backup_generation, resumed, trusts_agents): (
            String,
            i64,
            Option<i64>,
            i64,
            bool,
        ) = self.0.query_row(query, [], |row| row.try_into())?;
        let nodes = self.rows("SELECT name, agent, drained, lost, awaited FROM nodes", [], |row| {
            let (drained, lost, awaited) = (row.get(2)?, row.get(3)?, row.get(4)?);
            Ok((row.get(0)?, Node { agent: decode(row, 1)?, drained, lost, awaited, ..Node::default() }))
        })?;
        let deployments = self.rows("SELECT name, deployment FROM deployments", [], |row| {
            Ok((row.get(0)?, Arc::new(decode(row, 1)?)))
        })?;
        let runs = self.rows("SELECT id, generation FROM runs ORDER BY number", [], |row| {
            Ok((row.get::<_, i64>(0)? as u64, row.get::<_, i64>(1)? as u64))
        })?;
        Ok(State {
            runs: runs.into(),
            store_id,
            generation: generation as u64,
            deployments: deployments.into_iter().collect(),
            nodes: nodes.into_iter().collect(),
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

    /// Writes what differs, all or nothing.
    pub fn save(&mut self, old: &State, new: &State) -> anyhow::Result<()> {
        let transaction = self.0.transaction()?;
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
        for (name, node) in new.nodes.iter().filter(|(name, node)| old.nodes.get(*name) != Some(node)) {
            transaction.execute(
                "REPLACE INTO nodes VALUES (?1, ?2, ?3, ?4, ?5)",
                params![name, node.agent.encode_to_vec(), node.drained, node.lost, node.awaited],
            )?;
        }
        for (name, deployment) in
            new.deployments.iter().filter(|(_, deployment)| deployment.generation == new.generation)
        {
            transaction.execute(
                "REPLACE INTO deployments VALUES (?1, ?2)",
                params![name, deployment.encode_to_vec()],
            )?;
        }
        for name in old.deployments.keys().filter(|name| !new.deployments.contains_key(*name)) {
            transaction.execute("DELETE FROM deployments WHERE name = ?1", [name])?;
        }
        Ok(transaction.commit()?)
    }

    /// Adds a decision and gives it its id, or rewrites the one that has its id.
    pub fn record(&mut self, decision: &mut pb::Decision) -> anyhow::Result<()> {
        let transaction = self.0.transaction()?;
        let id = (decision.id > 0).then_some(decision.id as i64);
        let time = decision.time.unwrap_or_default().seconds;
        let row = params![id, decision.pipeline, decision.outcome, decision.encode_to_vec(), time];
        transaction.execute("REPLACE INTO decisions VALUES (?1, ?2, ?3, ?4, ?5)", row)?;
        let id = transaction.last_insert_rowid();
        transaction.execute("DELETE FROM decisions WHERE id <= ?1", [id - DECISIONS_KEPT])?;
        transaction.commit()?;
        decision.id = id as u64;
        Ok(())
    }

    /// Age counts back from the newest decision, so a quiet fleet keeps its last ones.
    pub fn prune(&mut self, older_than: Duration) -> anyhow::Result<()> {
        let query = "DELETE FROM decisions WHERE time < min(unixepoch(), (SELECT max(time) FROM decisions)) - ?1 AND outcome != ?2";
        self.0.execute(query, params![older_than.as_secs() as i64, pb::Outcome::InProgress as i32])?;
        Ok(())
    }

    /// Newest first, from below the id `before`. An empty `pipeline` means all.
    pub fn decisions(&self, pipeline: &str, before: i64, count: u32) -> anyhow::Result<Vec<pb::Decision>> {
        let query = "SELECT id, decision FROM decisions WHERE id < ?1 AND (?2 = '' OR pipeline = ?2) ORDER BY id DESC LIMIT ?3";
        self.rows(query, params![before, pipeline, count], decision)
    }

    pub fn decisions_in_progress(&self) -> anyhow::Result<Vec<pb::Decision>> {
        self.rows(
            "SELECT id, decision FROM decisions WHERE outcome = ?1",
            [pb::Outcome::InProgress as i32],
            decision,
        )
    }
}

fn decode<M: Message + Default>(row: &rusqlite::Row, column: usize) -> anyhow::Result<M> {
    M::decode(row.get_ref(column)?.as_blob()?).context("a stored row is damaged")
}

fn decision(row: &rusqlite::Row) -> anyhow::Result<pb::Decision> {
    Ok(pb::Decision { id: row.get::<_, i64>(0)? as u64, ..decode(row, 1)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_saved_is_loaded_again() {
        let directory = tempfile::tempdir().unwrap();
        let open = || Store::open(&directory.path().join("db")).unwrap();
        let empty = open().load().unwrap();
        let mut state = State { generation: 7, ..empty.clone() };
        state.nodes.insert("gw".into(), Node { drained: true, lost: true, ..Node::default() });
        state.deployments.insert(
            "p".into(),
            Arc::new(pb::Deployment { generation: 7, revision: 2, ..Default::default() }),
        );
        open().save(&empty, &state).unwrap();
        assert_eq!(open().load().unwrap(), state);

        let mut decisions =
            ["p", "q", "p"].map(|name| pb::Decision { pipeline: name.into(), ..Default::default() });
        decisions.iter_mut().for_each(|decision| open().record(decision).unwrap());
        decisions[0].reason = "rewritten".into();
        open().record(&mut decisions[0]).unwrap();
        assert_eq!(open().decisions("p", i64::MAX, 9).unwrap(), [decisions[2].clone(), decisions[0].clone()]);
        assert_eq!(open().decisions("", 3, 1).unwrap(), [decisions[1].clone()]);
    }

    #[test]
    fn a_store_of_the_first_version_opens_whole_and_only_old_decisions_are_pruned() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        let rows = "PRAGMA user_version = 1; UPDATE store SET generation = 9;
            INSERT INTO nodes VALUES ('gw', x'12026777', 1); INSERT INTO deployments VALUES ('p', x'1802');
            INSERT INTO decisions VALUES (4, 'p', 4, x'2a026f6b');";
        Connection::open(&path).unwrap().execute_batch(&format!("{}{rows}", MIGRATIONS[0])).unwrap();
        let mut store = Store::open(&path).unwrap();
        let State { generation, nodes, deployments, restored, .. } = store.load().unwrap();
        assert_eq!((generation, deployments["p"].revision, restored), (9, 2, None));
        assert!(nodes["gw"].drained && !nodes["gw"].lost && nodes["gw"].agent.name == "gw");

        for (days, outcome) in [(3, pb::Outcome::Done), (3, pb::Outcome::InProgress), (1, pb::Outcome::Done)]
        {
            let time = Some((std::time::SystemTime::now() - Duration::from_secs(days * 86_400)).into());
            store.record(&mut pb::Decision { time, outcome: outcome.into(), ..Default::default() }).unwrap();
        }
        store.prune(Duration::from_secs(2 * 86_400)).unwrap();
        let kept = store.decisions("", i64::MAX, 9).unwrap();
        assert_eq!(
            (kept.iter().map(|decision| decision.id).collect(), &*kept[2].reason),
            (vec![7, 6, 4], "ok")
        );
    }

    #[test]
    fn a_newer_schema_is_refused_untouched() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(format!("{:#}", Store::open(&path).err().unwrap()).contains("schema version 99"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
