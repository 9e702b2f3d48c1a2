//! Makes the store's tables on a PostgreSQL server. They have the columns of SQLite's, in the same order.

use weir_mesh::Usage;

use super::Postgres;
use crate::store::{
    sql::{Sql, values},
    sqlite::VERSION,
};

const TABLES: &str = "
    CREATE TABLE version (version bigint NOT NULL);
    CREATE TABLE lease (term bigint PRIMARY KEY, address text NOT NULL, secret text NOT NULL, ends timestamptz NOT NULL);
    INSERT INTO lease VALUES (0, '', '', '-infinity');
    CREATE TABLE files (sha256 text, number bigint, used bigint NOT NULL, piece bytea NOT NULL, PRIMARY KEY (sha256, number));
    CREATE TABLE store (
        id text PRIMARY KEY, generation bigint NOT NULL, backup_generation bigint, resumed_generation bigint NOT NULL,
        trusts_agents bigint NOT NULL, changes bigint NOT NULL, last_decision bigint NOT NULL
    );
    INSERT INTO store VALUES (replace(gen_random_uuid()::text, '-', ''), 0, NULL, 0, 0, 0, 0);
    CREATE TABLE runs (number bigint PRIMARY KEY, id bigint NOT NULL, generation bigint NOT NULL);
    INSERT INTO runs VALUES (1, 0, 0);
    CREATE TABLE nodes (
        name text PRIMARY KEY, agent bytea NOT NULL, drained bigint NOT NULL, lost bigint NOT NULL,
        awaited bigint NOT NULL, identity bytea NOT NULL
    );
    CREATE TABLE deployments (name text PRIMARY KEY, deployment bytea NOT NULL);
    CREATE TABLE definitions (name text PRIMARY KEY, definition bytea NOT NULL);
    CREATE TABLE instances (name text PRIMARY KEY, definition bytea NOT NULL);
    CREATE TABLE fleet (declared bytea NOT NULL, file bytea NOT NULL);
    INSERT INTO fleet VALUES ('', '');
    CREATE TABLE access (access bytea NOT NULL);
    INSERT INTO access VALUES ('');
    CREATE TABLE decisions (
        id bigint PRIMARY KEY, pipeline text NOT NULL, outcome bigint NOT NULL, decision bytea NOT NULL,
        time bigint NOT NULL, kind bigint NOT NULL, pending bigint NOT NULL, change bigint NOT NULL, team text NOT NULL
    );
    CREATE INDEX decisions_by_pipeline ON decisions (pipeline, id, kind);
    CREATE INDEX decisions_by_time ON decisions (time);
    CREATE INDEX decisions_that_move ON decisions (id) WHERE kind >= 2;
    CREATE INDEX decisions_by_change ON decisions (change);
    CREATE TABLE details (id bigint PRIMARY KEY, spans bytea NOT NULL, inputs bytea NOT NULL);
    CREATE TABLE savings (step bigint, start bigint, pipeline text, entry bytea NOT NULL, PRIMARY KEY (step, start, pipeline));
    CREATE TABLE calibration (calibration bytea NOT NULL);
    INSERT INTO calibration VALUES ('');
    CREATE TABLE history (uid text, step bigint, time bigint, points bytea NOT NULL, PRIMARY KEY (step, time, uid));
    CREATE INDEX history_by_uid ON history (uid, step, time);
    CREATE TABLE audit (
        id bigint PRIMARY KEY, time bigint NOT NULL, caller text NOT NULL, subject text NOT NULL, team text NOT NULL,
        entry bytea NOT NULL
    );
";

/// Makes the tables and has `fill` write to them, all or nothing. Returns false if the database has a store already.
pub fn create_with(postgres: &Postgres, fill: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<bool> {
    let sql: &dyn Sql = postgres;
    let count = |query: &str| sql.one(&format!("SELECT count(*) FROM {query}"), values![])?.integer(0);
    sql.write(|| {
        // Analyzers that start together take turns.
        postgres.run("SELECT pg_advisory_xact_lock(hashtext('weir'))")?;
        if count("pg_tables WHERE schemaname = 'weir' AND tablename = 'version'")? > 0 {
            return match sql.one("SELECT version FROM version", values![])?.integer(0)? {
                version if version == VERSION as i64 => Ok(false),
                version => Err(Usage(format!(
                    "the store has schema version {version} and this release knows {VERSION}; upgrade Weir"
                ))
                .into()),
            };
        }
        // Its user may have been given the schema, and no right to make one.
        if count("pg_namespace WHERE nspname = 'weir'")? == 0 {
            postgres.run("CREATE SCHEMA weir")?;
        }
        postgres.run(&format!("{TABLES} INSERT INTO version VALUES ({VERSION})"))?;
        fill().map(|()| true)
    })
}
