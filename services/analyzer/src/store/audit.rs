//! Stores who has changed what.

use std::time::Duration;

use weir_proto::v1 as pb;

use super::{
    Store,
    sql::{blob, of_teams, values},
};
use crate::cluster::clock::unix_time;

impl Store {
    /// Adds entries and gives them their ids, or rewrites those that have one. The entries in `void` are removed.
    pub fn audit(&self, entries: &mut [pb::AuditEntry], void: &[u64]) -> anyhow::Result<()> {
        let sql = &*self.0;
        sql.write(|| {
            let mut last =
                sql.one("SELECT max(id) FROM audit", values![])?.optional(0)?.unwrap_or_default() as u64;
            for entry in entries {
                if entry.id == 0 {
                    last += 1;
                    entry.id = last;
                }
                let time = entry.time.unwrap_or_default().seconds;
                let row = values![entry.id, time, &*entry.caller, &*entry.subject, &*entry.team, blob(entry)];
                sql.put("audit", (1, &["id", "time", "caller", "subject", "team", "entry"]), row)?;
            }
            void.iter().try_for_each(|&id| sql.execute("DELETE FROM audit WHERE id = ?1", values![id]))
        })
    }

    /// Returns up to `count` entries of these teams with ids below `before`, newest first.
    pub fn audit_entries(
        &self,
        wanted: &pb::ListAuditRequest,
        teams: Option<&[String]>,
        (before, count): (i64, u32),
    ) -> anyhow::Result<Vec<pb::AuditEntry>> {
        let mut values = values![before, i64::from(count), &*wanted.caller, &*wanted.subject];
        let query = format!(
            "SELECT entry FROM audit WHERE id < ?1 AND ?3 IN ('', caller) AND {}
             AND (?4 IN ('', subject) OR substr(subject, 1, length(?4) + 1) = ?4 || '@') ORDER BY id DESC LIMIT ?2",
            of_teams(teams, &mut values)
        );
        self.0.rows(&query, values, |row| row.message(0))
    }

    /// Only age counts, so that nobody can push an entry out by making many.
    pub fn prune_audit(&self, older_than: Duration) -> anyhow::Result<()> {
        let before = unix_time().saturating_sub_unsigned(older_than.as_secs());
        self.0.write(|| self.0.execute("DELETE FROM audit WHERE time < ?1", values![before]))
    }
}
