//! Stores the record of decisions.
//! Their inputs and spans are large and seldom read, so they are in `details`.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use prost::Message;
use rusqlite::{Connection, OpenFlags};
use weir_model::pipeline::DEFAULT_TEAM;
use weir_proto::v1::{self as pb, DecisionFilter};

use super::{
    FILE, Store,
    sql::{Row, Sql, Value, blob, of_teams, values},
    sqlite::check_version,
};
use crate::cluster::clock::unix_time;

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
    /// `None` means all teams.
    pub teams: Option<Vec<String>>,
}

impl Selection {
    /// Returns an SQL condition and its values, of which the second and the third are `others`. Each case has its own
    /// text, so that the database can pick an index. `pipeline` is how to name that column.
    fn condition(&self, pipeline: &str, others: [i64; 2]) -> (String, Vec<Value>) {
        let of_pipeline = match self.pipeline.is_empty() {
            true => "?1 = ''".to_owned(),
            false if self.with_instances => {
                "(pipeline = ?1 OR substr(pipeline, 1, length(?1) + 1) = ?1 || '@')".to_owned()
            }
            false => format!("{pipeline} = ?1"),
        };
        let mut values = values![&*self.pipeline, others[0], others[1]];
        let of_teams = of_teams(self.teams.as_deref(), &mut values);
        (format!("{of_pipeline} AND {of_teams} AND kind >= {}", self.filter as i32), values)
    }
}

/// Returns the narrowest filter that lets the decision through.
fn kind(decision: &pb::Decision) -> i32 {
    let is_action = !decision.limits.is_empty()
        || decision.shedding.is_some()
        || decision.finding.is_some()
        || !decision.dropped_state.is_empty();
    match weir_control::policy::review::moves_state(decision) {
        true => DecisionFilter::Moves,
        false if is_action => DecisionFilter::Actions,
        false => DecisionFilter::Unspecified,
    }
    .into()
}

fn decision(row: &Row) -> anyhow::Result<pb::Decision> {
    Ok(pb::Decision { id: row.integer(0)? as u64, ..row.message(1)? })
}

/// Writes the decisions' rows, and returns their ids. A draft's kind is negative.
fn write(sql: &dyn Sql, decisions: &[pb::Decision], are_drafts: bool) -> anyhow::Result<Vec<u64>> {
    let (all, new) = (decisions.len() as i64, decisions.iter().filter(|own| own.id == 0).count() as i64);
    let query = "UPDATE store SET changes = changes + ?1, last_decision = last_decision + ?2 RETURNING changes, last_decision";
    let counts = sql.one(query, values![all, new])?;
    let (mut last_id, mut ids) = ((counts.integer(1)? - new) as u64, Vec::new());
    for (decision, change) in decisions.iter().zip(counts.integer(0)? - all + 1..) {
        last_id += u64::from(decision.id == 0);
        let id = if decision.id == 0 { last_id } else { decision.id };
        let row = values![
            id,
            &*decision.pipeline,
            i64::from(decision.outcome),
            blob(decision),
            decision.time.unwrap_or_default().seconds,
            i64::from(if are_drafts { -1 - kind(decision) } else { kind(decision) }),
            decision.effect.as_ref().is_some_and(|effect| effect.kind() == pb::EffectKind::Pending),
            change,
            if decision.team.is_empty() { DEFAULT_TEAM } else { &decision.team }
        ];
        let columns = ["id", "pipeline", "outcome", "decision", "time", "kind", "pending", "change", "team"];
        sql.put("decisions", (1, &columns), row)?;
        ids.push(id);
    }
    Ok(ids)
}

/// A draft is stored with the change that it makes, so that no crash leaves a change without a record.
/// It is hidden until the full record replaces it or is given up on.
pub(super) fn add_drafts(sql: &dyn Sql, drafts: &mut [pb::Decision]) -> anyhow::Result<()> {
    if !drafts.is_empty() {
        drafts.iter_mut().for_each(|draft| draft.time = Some(SystemTime::now().into()));
        write(sql, drafts, true)?.into_iter().zip(drafts).for_each(|(id, draft)| draft.id = id);
    }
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
            Ok(Store(Box::new(connection)))
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Adds a decision and gives it its id, or rewrites the one that has its id.
    pub fn record(
        &mut self,
        decision: &mut pb::Decision,
        inputs: Option<&pb::DecisionInputs>,
    ) -> anyhow::Result<()> {
        let sql = &*self.0;
        decision.id = sql.write(|| {
            let id = write(sql, std::slice::from_ref(decision), false)?[0];
            let details = |inputs| values![id, Value::Blob(Vec::new()), blob(inputs)];
            inputs.into_iter().try_for_each(|inputs| {
                sql.put("details", (1, &["id", "spans", "inputs"]), details(inputs))
            })?;
            Ok(id)
        })?;
        Ok(())
    }

    pub fn show_drafts(&mut self, older_than: Duration) -> anyhow::Result<()> {
        let query = "UPDATE decisions SET kind = -1 - kind WHERE kind < 0 AND time <= ?1";
        // Another analyzer's clock may have been ahead.
        let before = if older_than.is_zero() { i64::MAX } else { unix_time() - older_than.as_secs() as i64 };
        self.0.write(|| self.0.execute(query, values![before]))
    }

    /// Stores the spans of several decisions, each given by its id.
    pub fn record_spans(&mut self, all: Vec<(u64, Vec<pb::Span>)>) -> anyhow::Result<()> {
        let query = "INSERT INTO details VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET spans = ?2";
        let add =
            |(id, spans)| self.0.execute(query, values![id, blob(&Spans { spans }), Value::Blob(Vec::new())]);
        self.0.write(|| all.into_iter().try_for_each(add))
    }

    /// Deletes old decisions. Age counts back from the newest one, so a quiet fleet keeps its last ones.
    pub fn prune(&mut self, older_than: Duration) -> anyhow::Result<()> {
        let newest =
            self.0.one("SELECT max(time) FROM decisions", values![])?.optional(0)?.unwrap_or_default();
        let before = newest.min(unix_time()).saturating_sub_unsigned(older_than.as_secs());
        let query = "DELETE FROM decisions WHERE time < ?1 AND outcome != ?2";
        self.0.write(|| self.0.execute(query, values![before, pb::Outcome::InProgress as i64]))?;
        self.show_drafts(DRAFT_WAIT)?;
        self.prune_to(DECISIONS_KEPT, DETAILS_KEPT_BYTES)
    }

    pub(super) fn prune_to(&mut self, kept: i64, kept_bytes: i64) -> anyhow::Result<()> {
        let (sql, of_its_kind) = (&*self.0, "OVER (PARTITION BY kind ORDER BY id DESC)");
        let ranks = format!("SELECT id, outcome, count(*) {of_its_kind} AS rank FROM decisions");
        let each =
            "SELECT id, kind, length(spans) + length(inputs) AS size FROM details JOIN decisions USING (id)";
        let sizes = format!("SELECT id, sum(size) {of_its_kind} AS bytes FROM ({each}) AS sized");
        sql.write(|| {
            sql.execute(
                &format!("DELETE FROM decisions WHERE id IN (SELECT id FROM ({ranks}) AS ranks WHERE rank > ?1 AND outcome != ?2)"),
                values![kept, pb::Outcome::InProgress as i64],
            )?;
            sql.execute("DELETE FROM details WHERE NOT EXISTS (SELECT 1 FROM decisions WHERE id = details.id)", values![])?;
            sql.execute(
                &format!("DELETE FROM details WHERE id IN (SELECT id FROM ({sizes}) AS sizes WHERE bytes > ?1)"),
                values![kept_bytes],
            )
        })
    }

    pub fn decision(&self, id: u64) -> anyhow::Result<Option<pb::Decision>> {
        Ok(self.0.rows("SELECT id, decision FROM decisions WHERE id = ?1", values![id], decision)?.pop())
    }

    pub fn inputs(&self, id: u64) -> anyhow::Result<Option<pb::DecisionInputs>> {
        let query = "SELECT inputs FROM details WHERE id = ?1 AND length(inputs) > 0";
        Ok(self.0.rows(query, values![id], |row| row.message(0))?.pop())
    }

    pub fn spans(&self, id: u64) -> anyhow::Result<Vec<pb::Span>> {
        let found =
            self.0.rows("SELECT spans FROM details WHERE id = ?1", values![id], |row| row.message(0))?.pop();
        Ok(found.map(|Spans { spans }| spans).unwrap_or_default())
    }

    /// Returns up to `count` decisions with ids below `before`, newest first.
    pub fn decisions(
        &self,
        wanted: &Selection,
        before: i64,
        count: u32,
    ) -> anyhow::Result<Vec<pb::Decision>> {
        let (condition, values) = wanted.condition("pipeline", [before, count.into()]);
        let query = format!(
            "SELECT id, decision FROM decisions WHERE {condition} AND id < ?2 ORDER BY id DESC LIMIT ?3"
        );
        self.0.rows(&query, values, decision)
    }

    pub fn last_change(&self) -> anyhow::Result<i64> {
        self.0.one("SELECT changes FROM store", values![])?.integer(0)
    }

    /// Returns decisions in the order in which they last changed, each with the number of that change.
    pub fn changed_since(
        &self,
        wanted: &Selection,
        change: i64,
        count: u32,
    ) -> anyhow::Result<Vec<(pb::Decision, i64)>> {
        // The expression keeps the database from the index by pipeline, with which it would read all of one's decisions.
        let (condition, values) = wanted.condition("pipeline || ''", [change, count.into()]);
        let query = format!(
            "SELECT id, decision, change FROM decisions WHERE {condition} AND change > ?2 ORDER BY change LIMIT ?3"
        );
        self.0.rows(&query, values, |row| Ok((decision(row)?, row.integer(2)?)))
    }

    pub fn decisions_in_progress(&self) -> anyhow::Result<Vec<pb::Decision>> {
        self.0.rows(
            "SELECT id, decision FROM decisions WHERE outcome = ?1",
            values![pb::Outcome::InProgress as i64],
            decision,
        )
    }

    /// Returns the decisions whose effect has yet to be measured.
    pub fn decisions_pending(&self) -> anyhow::Result<Vec<pb::Decision>> {
        self.0.rows("SELECT id, decision FROM decisions WHERE pending = 1 ORDER BY id", values![], decision)
    }
}
