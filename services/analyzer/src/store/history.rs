//! Keeps each pipeline's history: every interval for a short time, and coarser steps for longer. Times and steps are
//! in milliseconds, and the step 0 is that of the intervals themselves.

use std::collections::BTreeMap;

use weir_control::history::sum_up;
use weir_proto::v1 as pb;

use super::{
    Store,
    sql::{blob, values},
};

const MINUTE: i64 = 60_000;
const DAY: i64 = 1440 * MINUTE;
/// Each is a step, and for how long its points are kept.
pub const STEPS: [(i64, i64); 2] = [(5 * MINUTE, 2 * DAY), (60 * MINUTE, 30 * DAY)];

/// The key is a deployment's uid.
pub type Series = BTreeMap<String, Vec<pb::HistoryPoint>>;

/// This is a stored format.
#[derive(prost::Message)]
struct Points {
    #[prost(message, repeated, tag = "1")]
    points: Vec<pb::HistoryPoint>,
}

pub fn timestamp(millis: i64) -> prost_types::Timestamp {
    prost_types::Timestamp {
        seconds: millis.div_euclid(1000),
        nanos: millis.rem_euclid(1000) as i32 * 1_000_000,
    }
}

impl Store {
    fn add_points(
        &self,
        uid: &str,
        step: i64,
        time: i64,
        points: Vec<pb::HistoryPoint>,
    ) -> anyhow::Result<()> {
        self.0.put(
            "history",
            (3, &["uid", "step", "time", "points"]),
            values![uid, step, time, blob(&Points { points })],
        )
    }

    pub fn add_history(&self, now: i64, series: &Series) -> anyhow::Result<()> {
        self.0.write(|| {
            series.iter().try_for_each(|(uid, points)| self.add_points(uid, 0, now, points.clone()))
        })
    }

    /// Returns the end of the last period that has been summed up at this step.
    fn summed_until(&self, step: i64) -> anyhow::Result<i64> {
        let last = self.0.one("SELECT max(time) FROM history WHERE step = ?1", values![step])?.optional(0)?;
        Ok(last.map_or(0, |start| start + step))
    }

    /// Sums up the periods that have ended, and forgets what is too old. Intervals are kept for `kept`.
    pub fn sum_history_up(&self, now: i64, kept: i64) -> anyhow::Result<()> {
        let (sql, mut finer) = (&*self.0, 0);
        sql.write(|| {
            for (step, _) in STEPS {
                let mut periods = BTreeMap::<(String, i64), Vec<pb::HistoryPoint>>::new();
                let query =
                    "SELECT uid, time, points FROM history WHERE step = ?1 AND time >= ?2 AND time < ?3";
                sql.each(query, values![finer, self.summed_until(step)?, now - now % step], &mut |row| {
                    let period = periods.entry((row.text(0)?.to_owned(), row.integer(1)? / step * step));
                    row.message(2).map(|Points { points }| period.or_default().extend(points))
                })?;
                for ((uid, start), points) in periods {
                    self.add_points(&uid, step, start, vec![sum_up(&points, timestamp(start + step))])?;
                }
                finer = step;
            }
            let forget = |(step, kept): (i64, i64)| {
                sql.execute(
                    "DELETE FROM history WHERE step = ?1 AND time < ?2",
                    values![step, now - kept - step],
                )
            };
            [(0, kept.max(2 * STEPS[0].0))].into_iter().chain(STEPS).try_for_each(forget)
        })
    }

    fn points(&self, uid: &str, step: i64, since: i64) -> anyhow::Result<Vec<pb::HistoryPoint>> {
        let query = "SELECT points FROM history WHERE uid = ?1 AND step = ?2 AND time >= ?3 ORDER BY time";
        let rows = self.0.rows(query, values![uid, step, since], |row| row.message::<Points>(0))?;
        Ok(rows.into_iter().flat_map(|row| row.points).collect())
    }

    /// Returns the points at this step, oldest first, and the finer ones that have yet to be summed up at it.
    pub fn history(&self, uid: &str, step: i64, since: i64) -> anyhow::Result<[Vec<pb::HistoryPoint>; 2]> {
        let (mut rest, mut coarser) = (Vec::new(), step);
        for finer in STEPS.iter().rev().map(|(own, _)| *own).chain([0]).filter(|own| *own < step) {
            rest.extend(self.points(uid, finer, self.summed_until(coarser)?.max(since))?);
            coarser = finer;
        }
        Ok([self.points(uid, step, since - step)?, rest])
    }
}
