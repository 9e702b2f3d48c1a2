//! The lease says which analyzer leads. Only the server's clock says when it ends.

use std::{sync::Arc, time::Duration};

use weir_control::state::Access;

use super::{Postgres, Server, create_with};
use crate::store::sql::{Row, Sql, values};

/// A lease that is not renewed ends after this long.
pub const LEASE: Duration = Duration::from_secs(4);

#[derive(Clone, PartialEq)]
pub struct Holder {
    pub term: i64,
    pub address: String,
    /// By this the leader knows that a call was passed on by one who can read the store.
    pub secret: String,
}

pub struct Lease(Postgres);

fn holder(row: &Row) -> anyhow::Result<Holder> {
    Ok(Holder { term: row.integer(0)?, address: row.text(1)?.to_owned(), secret: row.text(2)?.to_owned() })
}

fn next_end() -> String {
    format!("clock_timestamp() + interval '{} milliseconds'", LEASE.as_millis())
}

impl Lease {
    pub fn new(server: &Arc<Server>) -> Lease {
        Lease(Postgres::new(server, None).with_patience(LEASE / 2))
    }

    fn sql(&self) -> &dyn Sql {
        &self.0
    }

    /// Makes the store if there is none, and checks its version.
    pub fn prepare(server: &Arc<Server>) -> anyhow::Result<()> {
        create_with(&Postgres::new(server, None), || Ok(())).map(drop)
    }

    /// Returns `None` if the lease has ended.
    pub fn holder(&self) -> anyhow::Result<Option<Holder>> {
        let query = "SELECT term, address, secret FROM lease WHERE ends > clock_timestamp()";
        Ok(self.sql().rows(query, values![], holder)?.pop())
    }

    /// Begins a new term, unless another analyzer was quicker.
    pub fn take(&self, address: &str) -> anyhow::Result<Option<Holder>> {
        // A leader that hangs in the middle of a transaction holds a lock on its term.
        self.0.run(
            "SELECT pg_terminate_backend(pid) FROM pg_locks, lease
             WHERE ends <= clock_timestamp() AND relation = 'lease'::regclass AND mode = 'RowShareLock'
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        )?;
        let query = format!(
            "UPDATE lease SET term = term + 1, address = ?1, secret = ?2, ends = {}
             WHERE ends <= clock_timestamp() RETURNING term, address, secret",
            next_end()
        );
        let secret = format!("{:032x}", rand::random::<u128>());
        Ok(self.sql().rows(&query, values![address, &*secret], holder)?.pop())
    }

    /// Returns false if another term has begun.
    pub fn renew(&self, term: i64) -> anyhow::Result<bool> {
        let query = format!("UPDATE lease SET ends = {} WHERE term = ?1 RETURNING term", next_end());
        Ok(!self.sql().rows(&query, values![term], |_| Ok(()))?.is_empty())
    }

    pub fn release(&self, term: i64) -> anyhow::Result<()> {
        self.sql().each("UPDATE lease SET ends = '-infinity' WHERE term = ?1", values![term], &mut |_| Ok(()))
    }

    /// A standby needs this for the few calls that it answers itself.
    pub fn access(&self) -> anyhow::Result<Access> {
        self.sql().one("SELECT access FROM access", values![])?.message(0)
    }
}
