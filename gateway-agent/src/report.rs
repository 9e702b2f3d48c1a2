//! Reports to the monitor.

use std::time::Duration;

use tokio::time::MissedTickBehavior;
use weir_mesh::Channel;
use weir_proto::v1::{self as pb, monitor_service_client::MonitorServiceClient};

use crate::{
    peers::{IDLE_INTERVALS, Peers},
    workers::Workers,
};

/// This is longer than a quota's period, so that a throttled worker answers too. A later sample goes with the
/// next report.
const SAMPLE_WAIT: Duration = Duration::from_millis(120);
/// The monitor accepts no longer interval.
const LONGEST_INTERVAL_SECONDS: f64 = 86_400.0;

/// Reports for ever. A report that fails is dropped, and the monitor counts that time as unknown.
pub async fn keep_reporting(
    node: &str,
    workers: &Workers,
    peers: &Peers,
    monitor: Channel,
    capacity: pb::Capacity,
    interval: Duration,
) {
    let mut client = MonitorServiceClient::new(monitor.with_deadline(interval.max(Duration::from_secs(3))));
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut failing, mut lull) = (false, IdleReportFilter::default());
    loop {
        ticks.tick().await;
        workers.ask_for_samples();
        tokio::time::sleep(SAMPLE_WAIT.min(interval / 2)).await;
        let report = pb::ReportRequest {
            node: node.to_owned(),
            capacity: Some(capacity),
            links: peers.latencies(node),
            workers: workers.take_samples(),
            interval_seconds: interval.as_secs_f64(),
        };
        let Some(report) = lull.thin_out(report) else { continue };
        let outcome = client.report(report).await;
        if outcome.is_err() {
            lull = IdleReportFilter::default();
        }
        match (std::mem::replace(&mut failing, outcome.is_err()), outcome) {
            (false, Err(status)) => {
                tracing::warn!("cannot report to the monitor: {}", weir_mesh::describe(&status))
            }
            (true, Ok(_)) => tracing::info!("reporting to the monitor"),
            _ => {}
        }
    }
}

/// Leaves out the reports that would only say again that nothing happens.
#[derive(Default)]
struct IdleReportFilter {
    /// This is what the last report said, if the node was idle.
    said: Option<Vec<String>>,
    skipped: u32,
}

impl IdleReportFilter {
    fn thin_out(&mut self, mut report: pb::ReportRequest) -> Option<pb::ReportRequest> {
        let gist = gist(&report);
        if gist.is_some() && gist == self.said && self.skipped + 1 < IDLE_INTERVALS {
            self.skipped += 1;
            return None;
        }
        if gist.is_some() {
            report.interval_seconds =
                (report.interval_seconds * f64::from(IDLE_INTERVALS)).min(LONGEST_INTERVAL_SECONDS);
        }
        *self = IdleReportFilter { said: gist, skipped: 0 };
        Some(report)
    }
}

/// Summarizes an idle node's report. Returns `None` if events move or wait.
fn gist(report: &pb::ReportRequest) -> Option<Vec<String>> {
    let mut facts: Vec<String> = report.links.iter().map(|link| link.to.clone()).collect();
    for pb::WorkerSample { uid, limit_millicores, operators, .. } in &report.workers {
        for pb::OperatorSample { name, epoch, events_in, events_out, levels, .. } in operators {
            if events_in + events_out + levels.as_ref().map_or(0, |levels| levels.backlog_events) > 0 {
                return None;
            }
            facts.push(format!("{uid} {limit_millicores} {name} {epoch} {levels:?}"));
        }
    }
    facts.sort();
    facts.dedup();
    Some(facts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_node_reports_seldom_and_says_so_and_the_first_event_is_reported_at_once() {
        let mut lull = IdleReportFilter::default();
        let mut promised = |events_in| {
            let operators = vec![pb::OperatorSample { events_in, ..Default::default() }];
            let workers = vec![pb::WorkerSample { operators, ..Default::default() }];
            let report = pb::ReportRequest { workers, interval_seconds: 5.0, ..Default::default() };
            lull.thin_out(report).map(|report| report.interval_seconds)
        };
        let idle: Vec<_> = (0..14).map(|_| promised(0)).collect();
        assert_eq!(idle, [&[Some(60.0)], &[None; 11][..], &[Some(60.0), None]].concat());
        assert_eq!([1, 1, 0, 0].map(promised), [Some(5.0), Some(5.0), Some(60.0), None]);
    }
}
