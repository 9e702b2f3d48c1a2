//! Writes a batch of rows, and its entry in the table of receipts, in one transaction.

use std::{collections::BTreeSet, ops::Range, pin::pin, sync::Arc, time::Duration};

use anyhow::anyhow;
use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt, TryStreamExt, stream};
use hashbrown::HashMap;
use smallvec::{SmallVec, smallvec};
use tokio::time::Instant;
use tokio_postgres::{
    Client, Statement, Transaction,
    error::DbError,
    types::{Format, IsNull, ToSql, Type, to_sql_checked},
};
use weir_proto::v1 as pb;
use weir_record::{Record, Value};

use super::{
    PostgresSink,
    cells::{self, Times},
    client::Connection,
    table::Table,
};
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator,
        host::Host,
        probe::{Failure, Probe, within},
    },
    connectors::transactional_sink::{COMMIT_SECONDS, Entry, Ledger, Server, Session, TransactionalSink},
};

/// These classes of SQLSTATE blame a row: bad data, a constraint, a view's check, a size, or a trigger's exception.
const ABOUT_A_ROW: &[&str] = &["22", "23", "44", "54000", "P0"];
/// The table is looked at again after this time, so that new columns are filled.
const DESCRIPTION_LASTS: Duration = Duration::from_secs(5);
/// A COPY takes three round trips, which fewer rows than this do not repay.
const LEAST_FOR_COPY: usize = 32;
const COPY_PIECE_BYTES: usize = 64 << 10;
const INSERTS_IN_FLIGHT: usize = 512;
const MOST_STATEMENTS: usize = 256;
const MOST_FIELDS_NAMED: usize = 8;

/// Row security, and the parsers of some types, use codes that otherwise blame the statement.
fn is_about_a_row(error: &DbError) -> bool {
    let place = error.where_().and_then(|places| places.lines().next()).unwrap_or_default();
    let is_in_a_cell =
        (place.starts_with("COPY ") && place.contains(", column ")) || place.contains("portal parameter $");
    let code = error.code().code();
    ABOUT_A_ROW.iter().any(|start| code.starts_with(start))
        || (code == "42501" && error.routine() == Some("ExecWithCheckOptions"))
        || (is_in_a_cell && (code.starts_with("42") || code == "XX000"))
}

impl Build for PostgresSink {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let server = Target { config: self.clone(), host: args.context.host.clone() };
        Ok(BuiltOperator::operator(TransactionalSink::start(server, args)?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        self.database.credentials(host).map(drop)
    }

    fn probe(&self, host: &Host, _: bool) -> Option<Probe> {
        let (config, host) = (self.clone(), host.clone());
        Some(Box::pin(async move {
            config
                .connect(&host)
                .await
                .map(drop)
                .map_err(|failure| failure.context(format!("cannot write to {}", config.database.shown())))
        }))
    }
}

impl PostgresSink {
    /// Also returns whether the table of receipts exists.
    async fn connect(&self, host: &Host) -> Result<(Connection, Table, bool), Failure> {
        let connection = self.database.connect(host, true).await?;
        let client = &connection.client;
        let table = Table::describe(client, self).await?;
        // A column that must have a value can fail the rehearsal, which has none.
        match client.batch_execute(&table.rehearsal()).await {
            Err(error) if error.code().is_some_and(|code| code.code().starts_with("23")) => {}
            outcome => outcome?,
        }
        let has_receipts =
            client.query_one("SELECT to_regclass($1) IS NOT NULL", &[&table.receipts]).await?.try_get(0)?;
        if has_receipts {
            client
                .batch_execute(&format!(
                    "EXPLAIN DELETE FROM {0} WHERE batch = 0; EXPLAIN INSERT INTO {0} DEFAULT VALUES",
                    table.receipts
                ))
                .await?;
        } else if !table.may_create_receipts {
            let fix = format!("grant CREATE on its schema, or grant the use of: {}", create_receipts(&table));
            return Err(Failure::Refused(anyhow!("the user may not make the table of receipts; {fix}")));
        }
        Ok((connection, table, has_receipts))
    }
}

fn create_receipts(table: &Table) -> String {
    let columns = "sink text, batch bigint, epoch bigint NOT NULL, receipts bytea NOT NULL";
    format!("CREATE TABLE IF NOT EXISTS {} ({columns}, PRIMARY KEY (sink, batch))", table.receipts)
}

struct Target {
    config: PostgresSink,
    host: Arc<Host>,
}

async fn read_ledger(client: &Client, table: &Table, ledger: &mut Ledger) -> Result<Vec<Entry>, Failure> {
    let query = format!(
        "SELECT batch, epoch, receipts FROM {} WHERE sink = $1 AND batch > $2 ORDER BY batch",
        table.receipts
    );
    let mut entries = Vec::new();
    for row in client.query(&query, &[&ledger.name, &(ledger.position as i64)]).await? {
        let receipts = row
            .try_get::<_, &[u8]>(2)?
            .as_chunks()
            .0
            .iter()
            .map(|bytes| u64::from_le_bytes(*bytes))
            .collect();
        entries.push(Entry { epoch: row.try_get::<_, i64>(1)? as u64, receipts });
        ledger.position = row.try_get::<_, i64>(0)? as u64;
    }
    Ok(entries)
}

impl Server for Target {
    type Session = Inserter;

    fn name(&self) -> String {
        self.config.database.shown()
    }

    async fn open(&self, ledger: &mut Ledger) -> Result<(Inserter, Vec<Entry>), Failure> {
        within(COMMIT_SECONDS, async {
            let (connection, table, has_receipts) = self.config.connect(&self.host).await?;
            if !has_receipts {
                connection.client.batch_execute(&create_receipts(&table)).await?;
            }
            let entries = read_ledger(&connection.client, &table, ledger).await?;
            let (config, described_at, (rows, statements, unknown)) =
                (self.config.clone(), Instant::now(), Default::default());
            Ok((
                Inserter {
                    config,
                    connection,
                    table,
                    described_at,
                    rows,
                    statements,
                    unknown,
                    needed_from: 0,
                },
                entries,
            ))
        })
        .await
    }
}

/// A cell goes as text, so that the server's own parser for the column's type reads it.
#[derive(Debug)]
struct Cell<'a>(Option<&'a [u8]>);

impl ToSql for Cell<'_> {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(self.0.unwrap_or_default());
        Ok(if self.0.is_some() { IsNull::No } else { IsNull::Yes })
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

#[derive(Default)]
struct Rows {
    text: Vec<u8>,
    /// Each is a part of `text`, or null.
    cells: Vec<Option<Range<usize>>>,
    /// Rows that follow each other and give the same columns share these, and a range of `cells`.
    runs: Vec<(Vec<usize>, Range<usize>)>,
}

impl Rows {
    fn cell(&self, cell: &Option<Range<usize>>) -> Option<&[u8]> {
        cell.clone().map(|range| &self.text[range])
    }

    async fn copy(
        &self,
        transaction: &Transaction<'_>,
        statement: &Statement,
        width: usize,
        cells: Range<usize>,
    ) -> Result<(), tokio_postgres::Error> {
        let (mut sink, mut piece) = (pin!(transaction.copy_in::<_, Bytes>(statement).await?), Vec::new());
        for row in self.cells[cells].chunks(width) {
            for (index, cell) in row.iter().enumerate() {
                cells::write_for_copy(self.cell(cell), &mut piece);
                piece.push(if index + 1 == width { b'\n' } else { b'\t' });
            }
            if piece.len() >= COPY_PIECE_BYTES {
                sink.send(std::mem::replace(&mut piece, Vec::with_capacity(2 * COPY_PIECE_BYTES)).into())
                    .await?;
            }
        }
        sink.send(piece.into()).await?;
        sink.finish().await.map(drop)
    }

    /// Sends the rows without waiting for each answer. The server takes them in order.
    async fn insert(
        &self,
        transaction: &Transaction<'_>,
        rows: Vec<(Statement, Range<usize>)>,
    ) -> Result<(), tokio_postgres::Error> {
        let insert = |(statement, cells): (Statement, Range<usize>)| async move {
            let cells: Vec<Cell> = self.cells[cells].iter().map(|cell| Cell(self.cell(cell))).collect();
            transaction.execute_raw(&statement, cells).await.map(drop)
        };
        stream::iter(rows).map(insert).buffered(INSERTS_IN_FLIGHT).try_collect().await
    }
}

struct Inserter {
    config: PostgresSink,
    connection: Connection,
    table: Table,
    described_at: Instant,
    rows: Rows,
    statements: HashMap<String, Statement>,
    /// Records have had these fields, for which there is no column.
    unknown: BTreeSet<String>,
    needed_from: u64,
}

async fn prepared(
    statements: &mut HashMap<String, Statement>,
    transaction: &Transaction<'_>,
    text: String,
) -> Result<Statement, tokio_postgres::Error> {
    if let Some(statement) = statements.get(&text) {
        return Ok(statement.clone());
    }
    if statements.len() >= MOST_STATEMENTS {
        statements.clear();
    }
    let statement = transaction.prepare(&text).await?;
    statements.insert(text, statement.clone());
    Ok(statement)
}

impl Inserter {
    /// Returns false if the ledger has an entry that the sink does not know.
    async fn write(
        &mut self,
        rows: &Rows,
        ledger: &Ledger,
        entry: &Entry,
        needed_from: u64,
    ) -> Result<bool, tokio_postgres::Error> {
        let Inserter { connection, table, statements, .. } = self;
        let transaction = connection.client.transaction().await?;
        // The server must end a transaction whose sink has vanished, and must not answer before it has synced.
        let terms = format!(
            "SET LOCAL statement_timeout = '{COMMIT_SECONDS}s'; SET LOCAL idle_in_transaction_session_timeout = '{COMMIT_SECONDS}s';
            SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
        );
        // Of two sessions that write the same entry, the second waits for the first, and then finds it.
        let claim = format!(
            "INSERT INTO {0} (sink, batch, epoch, receipts) SELECT $1, $2, $3, $4
            WHERE NOT EXISTS (SELECT FROM {0} WHERE sink = $1::text AND batch >= $2::bigint) ON CONFLICT DO NOTHING",
            table.receipts
        );
        let claim = prepared(statements, &transaction, claim).await?;
        let receipts: Vec<u8> = entry.receipts.iter().flat_map(|receipt| receipt.to_le_bytes()).collect();
        let values: [&(dyn ToSql + Sync); 4] =
            [&ledger.name, &(ledger.position as i64 + 1), &(entry.epoch as i64), &receipts];
        let both = futures_util::future::try_join(
            transaction.batch_execute(&terms),
            transaction.execute(&claim, &values),
        );
        if both.await?.1 == 0 {
            return Ok(false);
        }
        let mut single = Vec::new();
        for (columns, cells) in &rows.runs {
            let width = columns.len();
            if table.takes_copy && cells.len() >= LEAST_FOR_COPY * width {
                rows.insert(&transaction, std::mem::take(&mut single)).await?;
                let statement = prepared(statements, &transaction, table.copy(columns)).await?;
                rows.copy(&transaction, &statement, width, cells.clone()).await?;
            } else {
                let statement = prepared(statements, &transaction, table.insert(columns)).await?;
                single.extend(
                    cells.clone().step_by(width).map(|start| (statement.clone(), start..start + width)),
                );
            }
        }
        rows.insert(&transaction, single).await?;
        if needed_from > std::mem::replace(&mut self.needed_from, needed_from) {
            let forget = format!("DELETE FROM {} WHERE sink = $1 AND batch < $2", table.receipts);
            transaction.execute(&forget, &[&ledger.name, &(needed_from.min(ledger.position) as i64)]).await?;
        }
        transaction.commit().await.map(|()| true)
    }
}

impl Session for Inserter {
    async fn prepare(&mut self) -> Result<(), Failure> {
        if self.described_at.elapsed() > DESCRIPTION_LASTS {
            self.table = Table::describe(&self.connection.client, &self.config).await?;
            self.unknown.retain(|field| self.table.find(field).is_none());
            self.statements.clear();
            self.described_at = Instant::now();
        }
        Ok(())
    }

    fn add(&mut self, record: &Record) -> Result<(), String> {
        let Inserter { config, table, rows: Rows { text, cells, runs }, unknown, .. } = self;
        let mut values: SmallVec<[Option<Value>; 32]> = smallvec![None; table.columns.len()];
        for (name, value) in record.fields() {
            match table.find(name) {
                Some((index, is_exact)) if is_exact || values[index].is_none() => values[index] = Some(value),
                _ if unknown.len() < MOST_FIELDS_NAMED && !unknown.contains(name) => {
                    _ = unknown.insert(name.chars().take(64).collect())
                }
                _ => {}
            }
        }
        if values.iter().all(Option::is_none) {
            return Err(format!("no field of the record is a column of `{}`", config.table));
        }
        let given =
            || (0..values.len()).filter(|index| values[*index].is_some() || table.columns[*index].is_plain);
        let (first, times) = (cells.len(), Times { unit: config.time_unit, zone: &config.time_zone });
        for index in given() {
            let (column, start, value) =
                (&table.columns[index], text.len(), values[index].filter(|value| *value != Value::Null));
            if let Some(Err(fault)) = value.map(|value| cells::write(&column.shape, value, times, text)) {
                cells.truncate(first);
                return Err(format!("the field `{}` {fault}", column.name));
            }
            cells.push(value.map(|_| start..text.len()));
        }
        match runs.last_mut().filter(|(columns, _)| columns.iter().copied().eq(given())) {
            Some((_, run)) => run.end = cells.len(),
            None => runs.push((given().collect(), first..cells.len())),
        }
        Ok(())
    }

    async fn commit(&mut self, ledger: &Ledger, entry: &Entry, needed_from: u64) -> Result<u64, Failure> {
        let rows = std::mem::take(&mut self.rows);
        match self.write(&rows, ledger, entry, needed_from).await {
            Ok(true) => Ok(ledger.position + 1),
            Ok(false) => Err(anyhow!("an earlier session of the sink has committed meanwhile").into()),
            Err(error) => Err(match error.as_db_error() {
                Some(said) if is_about_a_row(said) => Failure::Refused(anyhow!("{}", said.message())),
                _ => Failure::Passing(Failure::from(error).into_error()),
            }),
        }
    }

    fn warning(&self) -> String {
        match Vec::from_iter(self.unknown.iter().map(String::as_str)).join("`, `") {
            _ if self.unknown.is_empty() => String::new(),
            fields => format!("`{}` has no column for `{fields}`, so that is left out", self.config.table),
        }
    }
}
