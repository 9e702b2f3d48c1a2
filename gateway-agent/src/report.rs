//! Reports to the monitor.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use tokio::{
    sync::{mpsc, watch},
    time::MissedTickBehavior,
};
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

/// Of an idle node's reports, every so many is whole, since its links' latencies drift.
const WHOLE_EVERY: u32 = 6;
/// An idle worker's use of CPU wavers by up to this much, which is not worth a report.
const CPU_NOISE_CORES: f64 = 0.005;

/// Reports to every replica of the monitor, for ever, and says in `is_busy` whether events flow.
pub async fn keep_reporting(
    node: &str,
    workers: &Workers,
    peers: &Peers,
    monitors: Channel,
    (capacity, interval): (pb::Capacity, Duration),
    is_busy: &watch::Sender<bool>,
) {
    let monitors = monitors.with_deadline(interval.max(Duration::from_secs(3))).replicas();
    let (queues, reports): (Vec<_>, Vec<_>) = monitors.iter().map(|_| mpsc::channel(2)).unzip();
    let senders = monitors.into_iter().zip(reports).map(|(monitor, reports)| keep_sending(monitor, reports));
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let sample = async {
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
                unchanged: false,
            };
            is_busy.send_replace(gist(&report).is_none());
            queues.iter().for_each(|queue| _ = queue.try_send(report.clone()));
        }
    };
    tokio::join!(join_all(senders), sample);
}

/// A report that fails, or finds the queue full, is dropped, and the monitor counts that time as unknown.
async fn keep_sending(monitor: Channel, mut reports: mpsc::Receiver<pb::ReportRequest>) {
    let (address, mut client) = (monitor.address().to_owned(), MonitorServiceClient::new(monitor));
    let (mut failing, mut lull) = (false, IdleReportFilter::default());
    while let Some(report) = reports.recv().await {
        let Some(report) = lull.thin_out(report) else { continue };
        let is_short = report.unchanged;
        let outcome = client.report(report).await;
        if outcome.is_err() {
            lull = IdleReportFilter::default();
        }
        if is_short {
            continue;
        }
        match (std::mem::replace(&mut failing, outcome.is_err()), outcome) {
            (false, Err(status)) => {
                tracing::warn!("cannot report to the monitor at {address}: {}", weir_mesh::describe(&status))
            }
            (true, Ok(_)) => tracing::info!("reporting to the monitor at {address}"),
            _ => {}
        }
    }
}

/// Leaves out the reports that would only say again that nothing happens.
#[derive(Default)]
struct IdleReportFilter {
    /// This is what the last report said, if the node was idle.
    said: Option<Vec<String>>,
    /// This is the CPU that it gave for each worker. A worker's start would otherwise count for the whole lull.
    cores: BTreeMap<String, f64>,
    skipped: u32,
    /// So many reports since have said only that it still holds.
    repeats: u32,
}

impl IdleReportFilter {
    fn thin_out(&mut self, mut report: pb::ReportRequest) -> Option<pb::ReportRequest> {
        let (gist, cores) = (gist(&report), cores(&report));
        let is_alike = |(uid, now): (&String, &f64)| {
            let said = self.cores.get(uid).copied().unwrap_or_default();
            (now - said).abs() <= CPU_NOISE_CORES.max(now.max(said) / 2.0)
        };
        let still_holds = gist.is_some() && gist == self.said && cores.iter().all(is_alike);
        if still_holds && self.skipped + 1 < IDLE_INTERVALS {
            self.skipped += 1;
            return None;
        }
        if still_holds && self.repeats + 1 < WHOLE_EVERY {
            (self.skipped, self.repeats) = (0, self.repeats + 1);
            return Some(pb::ReportRequest { node: report.node, unchanged: true, ..Default::default() });
        }
        if gist.is_some() {
            report.interval_seconds =
                (report.interval_seconds * f64::from(IDLE_INTERVALS)).min(LONGEST_INTERVAL_SECONDS);
        }
        *self = IdleReportFilter { said: gist, cores, skipped: 0, repeats: 0 };
        Some(report)
    }
}

fn cores(report: &pb::ReportRequest) -> BTreeMap<String, f64> {
    let mut sums = BTreeMap::<_, (f64, f64)>::new();
    for worker in &report.workers {
        let (used, seconds) = sums.entry(worker.uid.clone()).or_default();
        (*used, *seconds) = (*used + worker.cpu_seconds, *seconds + worker.seconds);
    }
    sums.into_iter().map(|(uid, (used, seconds))| (uid, used / seconds.max(1e-3))).collect()
}

/// Summarizes an idle node's report. Returns `None` if events move or wait.
fn gist(report: &pb::ReportRequest) -> Option<Vec<String>> {
    let mut facts: Vec<String> = report
        .links
        .iter()
        .map(|link| format!("{} {:?}", link.to, link.bandwidth.map(|own| own.bps)))
        .collect();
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
        // A report that says only that nothing has changed promises nothing of its own.
        let idle: Vec<_> = (0..241).filter_map(|number| Some((number, promised(0)?))).collect();
        assert_eq!(
            idle,
            [(0, 200.0), (40, 0.0), (80, 0.0), (120, 0.0), (160, 0.0), (200, 0.0), (240, 200.0)]
        );
        assert_eq!([1, 1, 0, 0].map(promised), [Some(5.0), Some(5.0), Some(200.0), None]);
    }

    #[test]
    fn an_idle_worker_is_reported_again_when_its_use_of_cpu_has_changed() {
        let mut lull = IdleReportFilter::default();
        let is_sent = |cpu_seconds| {
            let workers = vec![pb::WorkerSample { cpu_seconds, seconds: 1.0, ..Default::default() }];
            lull.thin_out(pb::ReportRequest { workers, ..Default::default() }).is_some()
        };
        assert_eq!(
            [0.058, 0.0, 0.003, 0.0, 0.3, 0.25, 0.1].map(is_sent),
            [true, true, false, false, true, false, true]
        );
    }
}
