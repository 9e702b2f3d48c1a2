//! Reads the counters of the Flink tasks on this node. Flink's own rates are far too low after a restart.

use std::{collections::HashMap, time::Duration};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use weir_model::catalog::Flink;
use weir_operators::api::clock;
use weir_proto::v1 as pb;

use super::{plan::Plan, rest::Rest};
use crate::engines::{
    Counter, Job,
    http::{items, text},
};

/// A request makes the JobManager fetch its TaskManagers' metrics, and is answered from the last ones.
const FETCH_WAIT: Duration = Duration::from_millis(250);
/// Values that seldom change are fetched once in this many readings.
const SELDOM: u32 = 10;
/// Weir's Flink library writes this gauge as `BOUND:COUNT,…`, with bounds in microseconds.
const LATENCY: &str = ".weirLatency";
const PENDING: &str = ".pendingRecords";

pub struct FlinkCounter {
    rest: Rest,
    node: String,
    readings: u32,
    /// Gauge ids are keyed by the task's series, and state sizes by the vertex's id.
    gauges: HashMap<String, Vec<String>>,
    state_bytes: HashMap<String, u64>,
}

/// Returns empty counters for a finished vertex, so that a bounded source counts as idle and not unknown.
fn finished(plan: &Plan, job: &str, vertex: &Value, seconds: f64) -> Option<pb::TaskCounters> {
    let id = text(&vertex["id"]);
    let operator = plan.vertices.get(id).filter(|_| vertex["status"] == "FINISHED")?.operator.clone();
    Some(pb::TaskCounters { operator, series: format!("{job}/{id}/finished"), seconds, ..Default::default() })
}

/// Returns a vertex's counters, or `None` unless it runs and all its subtasks have reported.
fn counters(plan: &Plan, job: &str, vertex: &Value) -> Option<pb::TaskCounters> {
    let (id, metrics) = (text(&vertex["id"]), &vertex["metrics"]);
    let own = plan.vertices.get(id).filter(|_| vertex["status"] == "RUNNING")?;
    let count = |name: &str, counts: bool| {
        let count = metrics[name].as_u64().filter(|_| metrics[format!("{name}-complete")] == true)?;
        Some(if counts { count } else { 0 })
    };
    // Flink gives no busy time for a legacy source, nor for a task that was still starting.
    let [busy, idle, held_back] =
        ["busy", "idle", "backpressured"].map(|time| metrics[format!("accumulated-{time}-time")].as_f64());
    let millis = match busy {
        // Unlike the time of the answer, this is the time of the counts.
        Some(busy) => (busy + idle? + held_back?) / vertex["parallelism"].as_f64()?,
        None => vertex["duration"].as_f64()?,
    };
    let [feeds, is_fed] = [0, 1].map(|end| plan.crossings().any(|ends| ends[end].0 == id));
    let side = if own.inputs.is_empty() { "write" } else { "read" };
    Some(pb::TaskCounters {
        operator: own.operator.clone(),
        series: format!("{job}/{id}/{}/{}", vertex["start-time"], busy.is_some()),
        seconds: millis / 1e3,
        events_in: count(&format!("{side}-records"), is_fed || own.inputs.is_empty())?,
        bytes_in: count(&format!("{side}-bytes"), is_fed || own.inputs.is_empty())?,
        events_out: count("write-records", feeds)?,
        bytes_out: count("write-bytes", feeds)?,
        busy_seconds: busy.unwrap_or_default() / 1e3,
        ..Default::default()
    })
}

fn add_gauges(task: &mut pb::TaskCounters, gauges: &[Value]) {
    let mut buckets = std::collections::BTreeMap::<u64, u64>::new();
    for gauge in gauges {
        let (id, value) = (text(&gauge["id"]), text(&gauge["value"]));
        if id.ends_with(PENDING) {
            task.backlog_events = task.backlog_events.saturating_add(value.parse().unwrap_or_default());
            continue;
        }
        let pairs = value.split(',').filter_map(|bucket| bucket.split_once(':'));
        for (bound, count) in pairs.filter_map(|(bound, count)| bound.parse().ok().zip(count.parse().ok())) {
            let sum = buckets.entry(bound).or_default();
            *sum = sum.saturating_add(count);
        }
    }
    if !buckets.is_empty() {
        let (upper_bounds_micros, counts) = buckets.into_iter().unzip();
        let histogram = Some(pb::Histogram { upper_bounds_micros, counts });
        task.latencies.push(pb::PriorityLatency { priority: pb::Priority::Medium.into(), histogram });
    }
}

impl FlinkCounter {
    pub fn new(job: &Job, config: &Flink) -> anyhow::Result<FlinkCounter> {
        let (rest, node) = (Rest::new(job, &config.rest)?, job.engines.node.clone());
        Ok(FlinkCounter { rest, node, readings: 0, gauges: HashMap::new(), state_bytes: HashMap::new() })
    }

    async fn gauges(&mut self, job: &str, vertex: &str, task: &mut pb::TaskCounters) -> anyhow::Result<()> {
        let (path, key) = (format!("/jobs/{job}/vertices/{vertex}/metrics"), task.series.clone());
        if !self.gauges.contains_key(&key) || self.readings.is_multiple_of(SELDOM) {
            let listed = self.rest.get(&path).await?;
            let ids = items(&listed).iter().map(|metric| text(&metric["id"]));
            let wanted = ids.filter(|id| id.ends_with(LATENCY) || id.ends_with(PENDING));
            self.gauges.insert(
                key.clone(),
                wanted.map(|id| utf8_percent_encode(id, NON_ALPHANUMERIC).to_string()).collect(),
            );
        }
        let mut values = Vec::new();
        // Flink takes request lines of up to 4 KiB.
        for some in self.gauges[&key].chunks(10) {
            values.extend_from_slice(items(&self.rest.get(&format!("{path}?get={}", some.join(","))).await?));
        }
        // A gauge that is found late would look like a sudden burst, so it begins another series.
        task.series += &format!("/{}", values.len());
        add_gauges(task, &values);
        Ok(())
    }

    async fn state_sizes(&self, job: &str) -> Option<HashMap<String, u64>> {
        let checkpoints = self.rest.get(&format!("/jobs/{job}/checkpoints")).await.ok()?;
        let id = checkpoints["latest"]["completed"]["id"].as_u64()?;
        let details = self.rest.get(&format!("/jobs/{job}/checkpoints/details/{id}")).await.ok()?;
        details["tasks"]
            .as_object()?
            .iter()
            .map(|(vertex, own)| Some((vertex.clone(), own["state_size"].as_u64()?)))
            .collect()
    }
}

#[tonic::async_trait]
impl Counter for FlinkCounter {
    async fn count(&mut self) -> anyhow::Result<Vec<pb::TaskCounters>> {
        let Some((job, plan)) = self.rest.current().await? else { return Ok(Vec::new()) };
        let _ = self.rest.try_get("/jobmanager/metrics?get=numRunningJobs").await?;
        tokio::time::sleep(FETCH_WAIT).await;
        let details = self.rest.get(&format!("/jobs/{}", job.id)).await?;
        if self.readings.is_multiple_of(SELDOM)
            && let Some(sizes) = self.state_sizes(&job.id).await
        {
            self.state_bytes = sizes;
        }
        let mut tasks = Vec::new();
        for vertex in items(&details["vertices"]) {
            let is_here = |task: &pb::TaskCounters| plan.placement.get(&task.operator) == Some(&self.node);
            tasks.extend(finished(&plan, &job.id, vertex, clock::seconds(clock::now())).filter(is_here));
            let Some(mut task) = counters(&plan, &job.id, vertex).filter(is_here) else { continue };
            task.state_bytes = self.state_bytes.get(text(&vertex["id"])).copied().unwrap_or_default();
            self.gauges(&job.id, text(&vertex["id"]), &mut task).await?;
            tasks.push(task);
        }
        self.gauges.retain(|key, _| tasks.iter().any(|task| task.series.starts_with(key)));
        self.readings = self.readings.wrapping_add(1);
        Ok(tasks)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Reads a source vertex that has the same keys as in `GET /jobs/:id`.
    fn source(busy: Value, is_complete: bool) -> Option<pb::TaskCounters> {
        let plan = json!({"nodes": [
            {"id": "1", "description": "[weir p read a]"},
            {"id": "2", "description": "[weir p store b]", "inputs": [{"id": "1"}]},
        ]});
        let metrics = json!({
            "read-bytes": 0, "read-bytes-complete": true, "read-records": 0, "read-records-complete": true,
            "write-bytes": 900, "write-bytes-complete": true,
            "write-records": 30, "write-records-complete": is_complete,
            "accumulated-backpressured-time": 500, "accumulated-idle-time": 6500, "accumulated-busy-time": busy,
        });
        let vertex = json!({
            "id": "1", "status": "RUNNING", "parallelism": 2, "start-time": 7, "duration": 9000, "metrics": metrics,
        });
        counters(&Plan::read(&plan).unwrap(), "job", &vertex)
    }

    #[test]
    fn counts_are_timed_by_the_tasks_own_clock_if_it_has_one() {
        let figures = |task: &pb::TaskCounters| (task.seconds, task.busy_seconds, task.events_in);
        let [timed, legacy] = [json!(1000.0), json!("NaN")].map(|busy| source(busy, true).unwrap());
        assert_eq!((figures(&timed), figures(&legacy)), ((4.0, 1.0, 30), (9.0, 0.0, 30)));
        assert_ne!(timed.series, legacy.series);
        assert_eq!(source(json!(1000.0), false), None);
    }

    #[test]
    fn a_source_that_has_ended_is_idle() {
        let plan = Plan::read(&json!({"nodes": [{"id": "1", "description": "[weir p table a]"}]})).unwrap();
        let idle = |status: &str| finished(&plan, "job", &json!({"id": "1", "status": status}), 7.0);
        let task = idle("FINISHED").unwrap();
        assert_eq!((&*task.operator, task.seconds, task.events_in), ("table", 7.0, 0));
        assert_eq!(idle("CANCELED"), None);
    }

    #[test]
    fn the_gauges_of_subtasks_are_added_up() {
        let gauges = [
            ("0.Latency.weirLatency", "100:2,2047:1"),
            ("1.Latency.weirLatency", "100:3,nonsense"),
            ("2.Latency.weirLatency", ""),
            ("0.Source__a.pendingRecords", "7"),
            ("1.Source__a.pendingRecords", "-1"),
        ];
        let mut task = pb::TaskCounters::default();
        add_gauges(&mut task, &gauges.map(|(id, value)| json!({"id": id, "value": value})));
        let expected = pb::Histogram { upper_bounds_micros: vec![100, 2047], counts: vec![5, 1] };
        assert_eq!((task.backlog_events, &task.latencies[0].histogram), (7, &Some(expected)));
    }
}
