//! Keeps the store in an SQLite file, for one analyzer.

use std::path::Path;

use anyhow::Context;
use rusqlite::{
    Connection, params_from_iter,
    types::{Assign, ValueRef},
};
use weir_mesh::private;

use super::sql::{Row, Sql, Value};

/// This is the schema version of the first release.
const FIRST_VERSION: usize = 4;

/// The first entry makes `FIRST_VERSION`, and each other one the next. Add to the end; never change one.
const MIGRATIONS: [&str; 3] = [
    "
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
",
    "
    CREATE TABLE savings (
        step INTEGER NOT NULL, start INTEGER NOT NULL, pipeline TEXT NOT NULL, entry BLOB NOT NULL,
        PRIMARY KEY (step, start, pipeline)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE calibration (calibration BLOB NOT NULL) STRICT;
    INSERT INTO calibration VALUES (x'');
",
    "
    ALTER TABLE store ADD COLUMN last_decision INTEGER NOT NULL DEFAULT 0;
    UPDATE store SET last_decision = coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'decisions'), 0);
    ALTER TABLE decisions ADD COLUMN team TEXT NOT NULL DEFAULT 'default';
    CREATE TABLE instances (name TEXT PRIMARY KEY, definition BLOB NOT NULL) STRICT;
    CREATE TABLE history (
        uid TEXT NOT NULL, step INTEGER NOT NULL, time INTEGER NOT NULL, points BLOB NOT NULL,
        PRIMARY KEY (step, time, uid)
    ) STRICT;
    CREATE INDEX history_by_uid ON history (uid, step, time);
    CREATE TABLE audit (
        id INTEGER PRIMARY KEY, time INTEGER NOT NULL, caller TEXT NOT NULL, subject TEXT NOT NULL,
        team TEXT NOT NULL, entry BLOB NOT NULL
    ) STRICT;
    ",
];
pub const VERSION: usize = FIRST_VERSION + MIGRATIONS.len() - 1;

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

pub fn open(path: &Path) -> anyhow::Result<Connection> {
    let open = || -> anyhow::Result<Connection> {
        // SQLite gives its other files the mode of this one.
        if !path.exists() {
            private::create(path)?;
        }
        ["db", "db-wal", "db-shm"].iter().for_each(|ending| private::restrict(&path.with_extension(ending)));
        let mut connection = Connection::open(path)?;
        let applied = check_version(&connection)?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
        // A commit transfers ownership of an operator, so it must survive a power cut.
        connection.pragma_update(None, "synchronous", "FULL")?;
        let transaction = connection.transaction()?;
        MIGRATIONS[applied..].iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        transaction.pragma_update(None, "user_version", VERSION as u32)?;
        transaction.commit()?;
        Ok(connection)
    };
    open().with_context(|| format!("cannot open {}", path.display()))
}

impl rusqlite::ToSql for Value {
    fn to_sql(&self, to: Assign) -> rusqlite::Result<()> {
        match self {
            Value::Integer(number) => number.to_sql(to),
            Value::Text(text) => text.to_sql(to),
            Value::Blob(bytes) => bytes.to_sql(to),
        }
    }
}

impl Sql for Connection {
    fn each(
        &self,
        query: &str,
        values: Vec<Value>,
        take: &mut dyn FnMut(Row) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut statement = self.prepare_cached(query)?;
        let (columns, mut rows) = (statement.column_count(), statement.query(params_from_iter(values))?);
        while let Some(row) = rows.next()? {
            let value = |column| {
                anyhow::Ok(match row.get_ref(column)? {
                    ValueRef::Text(_) => Value::Text(row.get(column)?),
                    ValueRef::Blob(bytes) => Value::Blob(bytes.to_vec()),
                    _ => Value::Integer(row.get(column)?),
                })
            };
            take(Row((0..columns).map(value).collect::<anyhow::Result<_>>()?))?;
        }
        Ok(())
    }

    fn execute(&self, statement: &str, values: Vec<Value>) -> anyhow::Result<()> {
        self.prepare_cached(statement)?.execute(params_from_iter(values))?;
        Ok(())
    }

    fn begin(&self) -> anyhow::Result<()> {
        Ok(self.execute_batch("BEGIN IMMEDIATE")?)
    }

    fn commit(&self) -> anyhow::Result<()> {
        Ok(self.execute_batch("COMMIT")?)
    }

    fn roll_back(&self) {
        // It fails where SQLite has rolled back by itself.
        let _ = self.execute_batch("ROLLBACK");
    }
}
