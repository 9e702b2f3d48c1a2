//! The analyzer's SQLite database. Rows hold `weir.v1` messages, beside the columns to find them by.

mod decisions;

use std::{path::Path, sync::Arc};

use anyhow::Context;
pub use decisions::Selection;
use prost::Message;
use rusqlite::{Connection, params};

use crate::state::{Node, Restored, State};

pub const FILE: &str = "weir.db";

/// Each entry takes the schema to the next version. Add to the end; never change one.
const MIGRATIONS: [&str; 3] = [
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
    "
    ALTER TABLE store ADD COLUMN changes INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE decisions ADD COLUMN kind INTEGER NOT NULL DEFAULT -1;
    ALTER TABLE decisions ADD COLUMN pending INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE decisions ADD COLUMN change INTEGER NOT NULL DEFAULT 0;
    DROP INDEX decisions_by_pipeline;
    CREATE INDEX decisions_by_pipeline ON decisions (pipeline, id, kind);
    CREATE INDEX decisions_that_move ON decisions (id) WHERE kind >= 2;
    CREATE INDEX decisions_by_change ON decisions (change);
    CREATE TABLE details (id INTEGER PRIMARY KEY, spans BLOB NOT NULL, inputs BLOB NOT NULL) STRICT;
",
];
const RUNS_KEPT: i64 = 100_000;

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
            if version < MIGRATIONS.len() {
                decisions::classify(&transaction)?;
            }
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
}

fn decode<M: Message + Default>(row: &rusqlite::Row, column: usize) -> anyhow::Result<M> {
    M::decode(row.get_ref(column)?.as_blob()?).context("a stored row is damaged")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use weir_proto::v1 as pb;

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
        decisions.iter_mut().for_each(|decision| _ = open().record(decision, None).unwrap());
        decisions[0].reason = "rewritten".into();
        open().record(&mut decisions[0], None).unwrap();
        let of_p = Selection { pipeline: "p".into(), ..Selection::default() };
        let changed = open().changed_since(&of_p, 1, 9).unwrap();
        assert_eq!(changed, [(decisions[2].clone(), 3), (decisions[0].clone(), 4)]);
        assert_eq!(
            open().decisions(&of_p, i64::MAX, 9).unwrap(),
            [decisions[2].clone(), decisions[0].clone()]
        );
        assert_eq!(open().decisions(&Selection::default(), 3, 1).unwrap(), [decisions[1].clone()]);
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
            store
                .record(&mut pb::Decision { time, outcome: outcome.into(), ..Default::default() }, None)
                .unwrap();
        }
        store.prune(Duration::from_secs(2 * 86_400)).unwrap();
        let kept = store.decisions(&Selection::default(), i64::MAX, 9).unwrap();
        assert_eq!(
            (kept.iter().map(|decision| decision.id).collect(), &*kept[2].reason),
            (vec![7, 6, 4], "ok")
        );
    }

    #[test]
    fn decisions_of_the_second_version_are_sorted_by_kind() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        // One has a reason alone, one a change of limits, and one a migration.
        let rows = "PRAGMA user_version = 2; INSERT INTO decisions VALUES
            (1, 'p', 1, x'2a026f6b', 5), (2, 'p', 4, x'4200', 5), (3, 'p', 4, x'4a00', 5);";
        Connection::open(&path)
            .unwrap()
            .execute_batch(&[MIGRATIONS[0], MIGRATIONS[1], rows].concat())
            .unwrap();
        let store = Store::open(&path).unwrap();
        let ids = |filter| {
            let found = store.decisions(&Selection { filter, ..Selection::default() }, i64::MAX, 9).unwrap();
            found.iter().map(|decision| decision.id).collect::<Vec<_>>()
        };
        use pb::DecisionFilter::{Actions, Moves, Unspecified};
        assert_eq!([Unspecified, Actions, Moves].map(ids), [vec![3, 2, 1], vec![3, 2], vec![3]]);
        assert_eq!((store.inputs(3).unwrap(), store.spans(3).unwrap()), (None, vec![]));
    }

    #[test]
    fn the_oldest_inputs_go_first_and_their_decisions_stay() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = Store::open(&directory.path().join("db")).unwrap();
        let inputs = pb::DecisionInputs { release: "r".repeat(100), ..Default::default() };
        (0..3).for_each(|_| _ = store.record(&mut pb::Decision::default(), Some(&inputs)).unwrap());
        store.record_spans(vec![(3, vec![pb::Span::default()])]).unwrap();
        store.prune_details(250).unwrap();
        assert_eq!([1, 2, 3].map(|id| store.inputs(id).unwrap()), [None, Some(inputs.clone()), Some(inputs)]);
        assert!(store.decision(1).unwrap().is_some() && store.spans(3).unwrap().len() == 1);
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
