//! Reports to the monitor.

use std::time::Duration;

use tokio::time::MissedTickBehavior;
use weir_mesh::Channel;
use weir_proto::v1::{self as pb, monitor_service_client::MonitorServiceClient};

use crate::node::Node;

/// Longer than a quota's period, so that a throttled worker answers too. A later sample goes
/// with the next report.
const SAMPLE_WAIT: Duration = Duration::from_millis(120);

/// Never returns. A report that fails is dropped: the monitor counts that time as unknown.
pub async fn keep_reporting(node: &Node, monitor: Channel, capacity: pb::Capacity, interval: Duration) {
    let mut client = MonitorServiceClient::new(monitor.with_deadline(interval.max(Duration::from_secs(3))));
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut failing = false;
    loop {
        ticks.tick().await;
        node.ask_for_samples();
        tokio::time::sleep(SAMPLE_WAIT.min(interval / 2)).await;
        let report = pb::ReportRequest {
            node: node.name.clone(),
            capacity: Some(capacity),
            links: node.peers.latencies(&node.name),
            workers: node.take_samples(),
            interval_seconds: interval.as_secs_f64(),
        };
        let outcome = client.report(report).await;
        match (std::mem::replace(&mut failing, outcome.is_err()), outcome) {
            (false, Err(status)) => {
                tracing::warn!("cannot report to the monitor: {}", weir_mesh::describe(&status))
            }
            (true, Ok(_)) => tracing::info!("reporting to the monitor"),
            _ => {}
        }
    }
}
