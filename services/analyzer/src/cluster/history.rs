//! Keeps the points for each pipeline's charts. They go to the store every few intervals.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tonic::Status;
use weir_control::{
    health::{figures, workers},
    history::sum_up,
    policy::pipeline_round::PipelineRound,
};
use weir_model::pipeline::priority::PRIORITIES;
use weir_proto::v1 as pb;

use super::database::Database;
use crate::store::history::{STEPS, Series, timestamp};

const INTERVALS_KEPT: u32 = 240;
/// A crash loses the points of this many intervals, or of this long if that is less.
const MOST_UNSAVED: (u32, Duration) = (4, Duration::from_secs(60));
const SUM_INTERVAL: Duration = Duration::from_secs(60);

pub struct History {
    database: Arc<Database>,
    interval: Duration,
    /// These points have gathered since that time.
    unsaved: Mutex<(Series, Instant)>,
}

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().min(1 << 50) as i64
}

impl History {
    pub fn new(database: Arc<Database>, interval: Duration) -> History {
        History { database, interval, unsaved: Mutex::new((Series::new(), Instant::now())) }
    }

    /// Adds a point for each pipeline.
    pub fn add(&self, cases: &[PipelineRound]) {
        let (mut unsaved, time) = (self.unsaved.lock(), Some(SystemTime::now().into()));
        for case in cases {
            let points = unsaved.0.entry(case.deployment.uid.clone()).or_default();
            // They pile up only while the store fails.
            points.drain(..points.len().saturating_sub(INTERVALS_KEPT as usize));
            points.push(pb::HistoryPoint { time, ..point(case).unwrap_or_default() });
        }
    }

    pub fn save_if_due(&self) {
        if self.unsaved.lock().1.elapsed() >= MOST_UNSAVED.1.min(self.interval * MOST_UNSAVED.0) {
            let _ = self.save();
        }
    }

    pub fn save(&self) -> Result<(), Status> {
        let (series, since) = &mut *self.unsaved.lock();
        *since = Instant::now();
        if !series.is_empty() {
            self.database.with(|store| store.add_history(now(), series))?;
            series.clear();
        }
        Ok(())
    }

    /// Sums old points up, and never returns.
    pub async fn keep_summing_up(&self) {
        loop {
            let _ = self
                .database
                .with(|store| store.sum_history_up(now(), millis(self.interval * INTERVALS_KEPT)));
            tokio::time::sleep(SUM_INTERVAL).await;
        }
    }

    /// Returns a deployment's points at the finest step that covers the period.
    pub fn get(&self, uid: &str, period: Option<Duration>) -> Result<pb::GetHistoryResponse, Status> {
        let fine = self.interval * INTERVALS_KEPT;
        let (period, [coarse, coarser]) = (millis(period.unwrap_or(fine)), STEPS);
        let step =
            [(0, millis(fine)), coarse].into_iter().find(|(_, kept)| period <= *kept).unwrap_or(coarser).0;
        let (unsaved, since) = (self.unsaved.lock(), now() - period);
        let [mut points, mut rest] = self.database.with(|store| store.history(uid, step, since))?;
        rest.extend(unsaved.0.get(uid).into_iter().flatten().cloned());
        if step == 0 {
            points.append(&mut rest);
            points.retain(|point| point.time.is_some_and(|time| time.seconds >= timestamp(since).seconds));
            points.drain(..points.len().saturating_sub(INTERVALS_KEPT as usize));
        }
        points.extend(rest.last().and_then(|last| last.time).map(|time| sum_up(&rest, time)));
        let interval_seconds = if step == 0 { self.interval.as_secs_f64() } else { step as f64 / 1e3 };
        Ok(pb::GetHistoryResponse { points, interval_seconds })
    }
}

fn point(case: &PipelineRound) -> Option<pb::HistoryPoint> {
    let (figures, metrics) = case.figures.zip(case.metrics)?;
    let all = figures::by_priority(case.deployment, metrics);
    let worst = |priority: &pb::Priority| {
        figures::worst(all.iter().filter(|point| point.priority() == *priority)).cloned()
    };
    let worker = |worker: &pb::WorkerMetrics| pb::WorkerPoint {
        node: worker.node.clone(),
        limit_millicores: worker.mean_limit_millicores,
        used_millicores: worker.used_millicores,
    };
    Some(pb::HistoryPoint {
        time: None,
        figures: Some(figures),
        priorities: PRIORITIES.iter().filter_map(worst).collect(),
        workers: workers(case.deployment, metrics).map(worker).collect(),
    })
}
