//! Stores the record of decisions.
//! Their inputs and spans are large and seldom read, so they are in `details`.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use prost::Message;
use rusqlite::{Connection, OpenFlags, params};
use weir_proto::v1::{self as pb, DecisionFilter};

use super::{FILE, Store, check_version, decode};

/// These limits apply to each kind of decision, so that idle ones push out no action, and actions no move.
const DECISIONS_KEPT: i64 = 100_000;
const DETAILS_KEPT_BYTES: i64 = 100 << 20;
/// The full record of a decision follows its draft within this time, if it comes at all.
const DRAFT_WAIT: Duration = Duration::from_secs(120);

/// This is a stored format.
#[derive(Message)]
struct Spans {
    #[prost(message, repeated, tag = "1")]
    spans: Vec<pb::Span>,
}

/// A selection says which decisions are wanted.
#[derive(Clone, Default)]
pub struct Selection {
    /// An empty name means all pipelines.
    pub pipeline: String,
    /// This includes the decisions about the pipeline's instances.
    pub with_instances: bool,
    pub filter: DecisionFilter,
}

impl Selection {
    /// Returns an SQL condition with the pipeline as `?1`.
    /// Each case has its own text, so SQLite can pick an index.
    fn condition(&self) -> String {
        let of_pipeline = match self.pipeline.is_empty() {
            true => "?1 = ''",
            false if self.with_instances => "(pipeline = ?1 OR instr(pipeline, ?1 || '@') = 1)",
            false => "pipeline = ?1",
        };
        format!("{of_pipeline} AND kind >= {}", self.filter as i32)
    }
}

/// Returns the narrowest filter that lets the decision through.
fn kind(decision: &pb::Decision) -> i32 {
    let is_action = !decision.limits.is_empty()
        || decision.shedding.is_some()
        || decision.finding.is_some()
        || !decision.dropped_state.is_empty();
    match decision.migrations.is_empty() {
        false => DecisionFilter::Moves,
        true if is_action => DecisionFilter::Actions,
        true => DecisionFilter::Unspecified,
    }
    .into()
}

fn decision(row: &rusqlite::Row) -> anyhow::Result<pb::Decision> {
    Ok(pb::Decision { id: row.get::<_, i64>(0)? as u64, ..decode(row, 1)? })
}

/// Writes a decision's row, and returns its id.
fn write(connection: &Connection, decision: &pb::Decision, kind: i32) -> anyhow::Result<u64> {
    let change: i64 =
        connection
            .query_row("UPDATE store SET changes = changes + 1 RETURNING changes", [], |row| row.get(0))?;
    let id = (decision.id > 0).then_some(decision.id as i64);
    let time = decision.time.unwrap_or_default().seconds;
    let is_pending = decision.effect.as_ref().is_some_and(|effect| effect.kind() == pb::EffectKind::Pending);
    let row = params![
        id,
        decision.pipeline,
        decision.outcome,
        decision.encode_to_vec(),
        time,
        kind,
        is_pending,
        change
    ];
    connection.execute("REPLACE INTO decisions VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)", row)?;
    Ok(connection.last_insert_rowid() as u64)
}

/// A draft is stored with the change that it makes, so that no crash leaves a change without a record.
/// Its kind is negative, which hides it until the full record replaces it or is given up on.
pub(super) fn add_draft(connection: &Connection, draft: &mut pb::Decision) -> anyhow::Result<()> {
    draft.time = Some(SystemTime::now().into());
    draft.id = write(connection, draft, -1 - kind(draft))?;
    Ok(())
}

impl Store {
    /// Opens a store only for reading decisions. `path` is a data directory, its database, or a backup.
    pub fn open_record(path: &Path) -> anyhow::Result<Store> {
        let open = || -> anyhow::Result<Store> {
            let inside = [FILE.to_owned(), format!(".weir/analyzer/{FILE}")].map(|file| path.join(file));
            let file = inside.iter().map(|file| file.as_path()).chain([path]).find(|file| file.is_file());
            let connection = Connection::open_with_flags(
                file.context("no store is there")?,
                OpenFlags::SQLITE_OPEN_READ_ONLY,
            )?;
            ensure!(check_version(&connection)? > 0, "it is not a store");
            Ok(Store(connection))
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Adds a decision and gives it its id, or rewrites the one that has its id.
    pub fn record(
        &mut self,
        decision: &mut pb::Decision,
        inputs: Option<&pb::DecisionInputs>,
    ) -> anyhow::Result<()> {
        let transaction = self.0.transaction()?;
        let id = write(&transaction, decision, kind(decision))?;
        if let Some(inputs) = inputs {
            transaction.execute(
                "REPLACE INTO details VALUES (?1, x'', ?2)",
                params![id as i64, inputs.encode_to_vec()],
            )?;
        }
        transaction.commit()?;
        decision.id = id;
        Ok(())
    }

    pub fn show_drafts(&mut self, older_than: Duration) -> anyhow::Result<()> {
        let query = "UPDATE decisions SET kind = -1 - kind WHERE kind < 0 AND time <= unixepoch() - ?1";
        self.0.execute(query, [older_than.as_secs() as i64])?;
        Ok(())
    }

    /// Stores the spans of several decisions, each given by its id.
    pub fn record_spans(&mut self, all: Vec<(u64, Vec<pb::Span>)>) -> anyhow::Result<()> {
        let transaction = self.0.transaction()?;
        for (id, spans) in all {
            let query = "INSERT INTO details VALUES (?1, ?2, x'') ON CONFLICT DO UPDATE SET spans = ?2";
            transaction.execute(query, params![id as i64, Spans { spans }.encode_to_vec()])?;
        }
        Ok(transaction.commit()?)
    }

    /// Deletes old decisions. Age counts back from the newest one, so a quiet fleet keeps its last ones.
    pub fn prune(&mut self, older_than: Duration) -> anyhow::Result<()> {
        let query = "DELETE FROM decisions WHERE time < min(unixepoch(), (SELECT max(time) FROM decisions)) - ?1 AND outcome != ?2";
        self.0.execute(query, params![older_than.as_secs() as i64, pb::Outcome::InProgress as i32])?;
        self.show_drafts(DRAFT_WAIT)?;
        self.prune_to(DECISIONS_KEPT, DETAILS_KEPT_BYTES)
    }

    pub(super) fn prune_to(&mut self, kept: i64, kept_bytes: i64) -> anyhow::Result<()> {
        let of_its_kind = "OVER (PARTITION BY kind ORDER BY id DESC)";
        let ranks = format!("SELECT id, outcome, count(*) {of_its_kind} AS rank FROM decisions");
        self.0.execute(
&format!("DELETE FROM decisions WHERE id IN (SELECT id FROM ({ranks}) WHERE rank > ?1 AND outcome != ?2)"),
params![kept, pb::Outcome::InProgress as i32],
)?;
        self.0.execute("DELETE FROM details WHERE id NOT IN (SELECT id FROM decisions)", [])?;
        let each =
            "SELECT id, kind, length(spans) + length(inputs) AS size FROM details JOIN decisions USING (id)";
        let sizes = format!("SELECT id, sum(size) {of_its_kind} AS bytes FROM ({each})");
        self.0.execute(
            &format!("DELETE FROM details WHERE id IN (SELECT id FROM ({sizes}) WHERE bytes > ?1)"),
            [kept_bytes],
        )?;
        Ok(())
    }

    pub fn decision(&self, id: u64) -> anyhow::Result<Option<pb::Decision>> {
        Ok(self.rows("SELECT id, decision FROM decisions WHERE id = ?1", [id as i64], decision)?.pop())
    }

    pub fn inputs(&self, id: u64) -> anyhow::Result<Option<pb::DecisionInputs>> {
        Ok(self
            .rows("SELECT inputs FROM details WHERE id = ?1 AND inputs != x''", [id as i64], |row| {
                decode(row, 0)
            })?
            .pop())
    }

    pub fn spans(&self, id: u64) -> anyhow::Result<Vec<pb::Span>> {
        let found =
            self.rows("SELECT spans FROM details WHERE id = ?1", [id as i64], |row| decode(row, 0))?.pop();
        Ok(found.map(|Spans { spans }| spans).unwrap_or_default())
    }

    /// Returns up to `count` decisions with ids below `before`, newest first.
    pub fn decisions(
        &self,
        wanted: &Selection,
        before: i64,
        count: u32,
    ) -> anyhow::Result<Vec<pb::Decision>> {
        let query = format!(
            "SELECT id, decision FROM decisions WHERE {} AND id < ?2 ORDER BY id DESC LIMIT ?3",
            wanted.condition()
        );
        self.rows(&query, params![wanted.pipeline, before, count], decision)
    }

    pub fn last_change(&self) -> anyhow::Result<i64> {
        Ok(self.0.query_row("SELECT changes FROM store", [], |row| row.get(0))?)
    }

    /// Returns decisions in the order in which they last changed, each with the number of that change.
    pub fn changed_since(
        &self,
        wanted: &Selection,
        change: i64,
        count: u32,
    ) -> anyhow::Result<Vec<(pb::Decision, i64)>> {
        let from = "SELECT id, decision, change FROM decisions INDEXED BY decisions_by_change";
        let query = format!("{from} WHERE {} AND change > ?2 ORDER BY change LIMIT ?3", wanted.condition());
        self.rows(&query, params![wanted.pipeline, change, count], |row| Ok((decision(row)?, row.get(2)?)))
    }

    pub fn decisions_in_progress(&self) -> anyhow::Result<Vec<pb::Decision>> {
        self.rows(
            "SELECT id, decision FROM decisions WHERE outcome = ?1",
            [pb::Outcome::InProgress as i32],
            decision,
        )
    }

    /// Returns the decisions whose effect has yet to be measured.
    pub fn decisions_pending(&self) -> anyhow::Result<Vec<pb::Decision>> {
        self.rows("SELECT id, decision FROM decisions WHERE pending", [], decision)
    }
}
