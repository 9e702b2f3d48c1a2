//! Keeps the store on a PostgreSQL server, which any number of analyzers share.

mod lease;
mod schema;
mod server;

use std::{cell::RefCell, pin::pin, sync::Arc, time::Duration};

use anyhow::{anyhow, ensure};
use futures_util::{StreamExt, stream};
pub use lease::{Holder, LEASE, Lease};
pub use schema::create_with;
pub use server::Server;
use server::{Session, wait};
use tokio_postgres::types::{ToSql, Type};
use weir_mesh::Shutdown;

use super::sql::{Row, Sql, Value, values};

const PATIENCE: Duration = Duration::from_secs(5);
/// So many statements, or bytes, go out before their answers are awaited.
const MOST_UNSENT: (usize, usize) = (1000, 8 << 20);

/// Only the analyzer that holds the lease in this term can write.
#[derive(Clone)]
pub struct Fence {
    pub term: i64,
    /// Once this is cancelled the term is over, and the next leader reads what it has left in the store.
    pub lost: Shutdown,
}

pub struct Postgres {
    server: Arc<Server>,
    /// Each answer of the server has to come within this time.
    patience: Duration,
    fence: Option<Fence>,
    session: RefCell<Option<Session>>,
    /// These statements have yet to be sent. It is `None` outside a transaction.
    unsent: RefCell<Option<Unsent>>,
}

#[derive(Default)]
struct Unsent {
    statements: Vec<(String, Vec<Value>)>,
    bytes: usize,
}

fn typed(values: &[Value]) -> Vec<(&(dyn ToSql + Sync), Type)> {
    let mut typed: Vec<(&(dyn ToSql + Sync), Type)> = Vec::new();
    for value in values {
        typed.push(match value {
            Value::Integer(number) => (number, Type::INT8),
            Value::Text(text) => (text, Type::TEXT),
            Value::Blob(bytes) => (bytes, Type::BYTEA),
        });
    }
    typed
}

fn read(row: &tokio_postgres::Row) -> Result<Row, tokio_postgres::Error> {
    let value = |(index, column): (usize, &tokio_postgres::Column)| match *column.type_() {
        Type::TEXT => row.try_get(index).map(Value::Text),
        Type::BYTEA => row.try_get(index).map(Value::Blob),
        _ => row.try_get(index).map(Value::Integer),
    };
    row.columns().iter().enumerate().map(value).collect::<Result<_, _>>().map(Row)
}

impl Postgres {
    /// It connects when it is first used, and again after any failure.
    pub fn new(server: &Arc<Server>, fence: Option<Fence>) -> Postgres {
        Postgres {
            server: server.clone(),
            patience: PATIENCE,
            fence,
            session: None.into(),
            unsent: None.into(),
        }
    }

    pub fn with_patience(self, patience: Duration) -> Postgres {
        Postgres { patience, ..self }
    }

    /// A failure ends the session, and with it any transaction, so that no late answer can be taken for another's.
    fn with_session<T>(
        &self,
        work: impl FnOnce(&tokio_postgres::Client) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let open = self.session.take().filter(|session| !session.client.is_closed());
        let session = match open {
            Some(session) => session,
            None if self.unsent.borrow().is_some() => {
                return Err(anyhow!("PostgreSQL has closed the connection"));
            }
            None => self.server.connect(self.patience)?,
        };
        let outcome = work(&session.client)?;
        self.session.replace(Some(session));
        Ok(outcome)
    }

    /// Runs statements that have no values.
    pub fn run(&self, statements: &str) -> anyhow::Result<()> {
        self.flush()?;
        self.with_session(|client| Ok(wait(self.patience, client.batch_execute(statements))??))
    }

    fn flush(&self) -> anyhow::Result<()> {
        let unsent = self.unsent.borrow_mut().as_mut().map(std::mem::take).unwrap_or_default().statements;
        if unsent.is_empty() {
            return Ok(());
        }
        self.with_session(|client| {
            let sent = unsent
                .iter()
                .map(async |(statement, values)| client.query_typed(statement, &typed(values)).await);
            let mut answers = pin!(stream::iter(sent).buffered(unsent.len()));
            while wait(self.patience, answers.next())?.transpose()?.is_some() {}
            Ok(())
        })
    }
}

impl Sql for Postgres {
    fn each(
        &self,
        query: &str,
        values: Vec<Value>,
        take: &mut dyn FnMut(Row) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.flush()?;
        self.with_session(|client| {
            let rows =
                wait(self.patience, client.query_typed_raw(&query.replace('?', "$"), typed(&values)))??;
            let mut rows = pin!(rows.ready_chunks(256));
            while let Some(chunk) = wait(self.patience, rows.next())? {
                chunk.into_iter().try_for_each(|row| take(read(&row?)?))?;
            }
            Ok(())
        })
    }

    fn execute(&self, statement: &str, values: Vec<Value>) -> anyhow::Result<()> {
        let is_full = {
            let mut unsent = self.unsent.borrow_mut();
            let Unsent { statements, bytes } =
                unsent.as_mut().ok_or_else(|| anyhow!("there is no transaction"))?;
            *bytes += values
                .iter()
                .map(|value| if let Value::Blob(own) = value { own.len() } else { 0 })
                .sum::<usize>();
            statements.push((statement.replace('?', "$"), values));
            statements.len() >= MOST_UNSENT.0 || *bytes >= MOST_UNSENT.1
        };
        if is_full { self.flush() } else { Ok(()) }
    }

    fn begin(&self) -> anyhow::Result<()> {
        const DEPOSED: &str =
            "this analyzer no longer leads, since it has lost its lease in PostgreSQL; try again";
        ensure!(self.fence.as_ref().is_none_or(|fence| !fence.lost.is_cancelled()), DEPOSED);
        self.run("BEGIN ISOLATION LEVEL READ COMMITTED")?;
        self.unsent.replace(Some(Unsent::default()));
        let Some(Fence { term, lost }) = &self.fence else { return Ok(()) };
        // The lock keeps the term from changing until this transaction ends, and lets the lease be renewed.
        let query = "SELECT term FROM lease WHERE term = ?1 FOR KEY SHARE";
        if (self as &dyn Sql).rows(query, values![*term], |_| Ok(()))?.is_empty() {
            lost.cancel();
            anyhow::bail!(DEPOSED);
        }
        Ok(())
    }

    fn commit(&self) -> anyhow::Result<()> {
        self.flush()?;
        let outcome = self.run("COMMIT");
        self.unsent.replace(None);
        outcome.map_err(|error| {
            // What is in memory may now differ from what is stored, so it is given up and read back.
            self.fence.iter().for_each(|fence| fence.lost.cancel());
            error.context("it is not known whether the change was stored; look before you make it again")
        })
    }

    fn roll_back(&self) {
        self.unsent.replace(None);
        self.session.replace(None);
    }
}
