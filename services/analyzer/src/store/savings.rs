//! Keeps what pipelines have taken, by the minute and by the hour, and the cost model's calibration.

use std::collections::BTreeMap;

use weir_control::{calibration::Calibration, savings::Entry};

use super::{
    Store,
    sql::{blob, values},
};

/// Times are in seconds since 1970.
pub const MINUTE: i64 = 60;
const HOUR: i64 = 3600;
const MINUTES_KEPT: i64 = 3 * HOUR;

/// Returns the length of the rows that cover the period from `since` to `now`, and the start of the first.
fn rows_for(since: i64, now: i64) -> (i64, i64) {
    let step = if now - since <= MINUTES_KEPT { MINUTE } else { HOUR };
    (step, since - since.rem_euclid(step))
}

impl Store {
    /// Adds entries to the minute and the hour of `time`, and forgets what is older than `kept_seconds`.
    pub fn add_savings(
        &mut self,
        time: i64,
        entries: &BTreeMap<String, Entry>,
        kept_seconds: i64,
    ) -> anyhow::Result<()> {
        let sql = &*self.0;
        sql.write(|| {
            for (step, kept) in [(MINUTE, MINUTES_KEPT.min(kept_seconds)), (HOUR, kept_seconds)] {
                let (start, mut sums) = (time - time.rem_euclid(step), entries.clone());
                let query = "SELECT pipeline, entry FROM savings WHERE step = ?1 AND start = ?2";
                sql.each(query, values![step, start], &mut |row| {
                    sums.get_mut(row.text(0)?)
                        .map_or(Ok(()), |sum| row.message(1).map(|stored| sum.add(&stored)))
                })?;
                for (pipeline, sum) in &sums {
                    let row = values![step, start, pipeline.as_str(), blob(sum)];
                    sql.put("savings", (3, &["step", "start", "pipeline", "entry"]), row)?;
                }
                sql.execute(
                    "DELETE FROM savings WHERE step = ?1 AND start < ?2",
                    values![step, start.saturating_sub(kept)],
                )?;
            }
            Ok(())
        })
    }

    /// Sums up a pipeline and its instances, or all if the name is empty. It also returns when the period begins.
    pub fn savings(
        &self,
        pipeline: &str,
        since: i64,
        now: i64,
    ) -> anyhow::Result<(i64, BTreeMap<String, Entry>)> {
        let ((step, start), mut sums) = (rows_for(since, now), BTreeMap::<String, Entry>::new());
        let query = "SELECT pipeline, entry FROM savings WHERE step = ?1 AND start >= ?2
                     AND (?3 IN ('', pipeline) OR substr(pipeline, 1, length(?3) + 1) = ?3 || '@')";
        self.0.each(query, values![step, start, pipeline], &mut |row| {
            sums.entry(row.text(0)?.to_owned()).or_default().add(&row.message(1)?);
            Ok(())
        })?;
        Ok((start, sums))
    }

    pub fn calibration(&self) -> anyhow::Result<Calibration> {
        self.0.one("SELECT calibration FROM calibration", values![])?.message(0)
    }

    pub fn set_calibration(&self, calibration: &Calibration) -> anyhow::Result<()> {
        self.0.write(|| self.0.execute("UPDATE calibration SET calibration = ?1", values![blob(calibration)]))
    }
}
