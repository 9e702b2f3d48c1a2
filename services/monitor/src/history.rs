//! Each node's recent reports, timed by their arrival so that gateways' clocks play no part.

use std::collections::{BTreeSet, VecDeque};

use dashmap::DashMap;
use prost::Message;
use weir_model::Problems;
use weir_proto::v1 as pb;

use crate::summary::Summary;

const KEPT_SECONDS: f64 = 600.0;
const MOST_REPORTS: usize = 1200;
const MOST_BYTES_OF_A_NODE: usize = 32 << 20;
const MOST_NODES: usize = 20_000;
const LONGEST_NAME: usize = 512;
const LONGEST_INTERVAL_SECONDS: f64 = 86_400.0;
const DEFAULT_WINDOW_SECONDS: f64 = 10.0;
/// A node is silent once this many of its reports are missing, and a second more.
const MISSED_REPORTS: f64 = 3.0;

#[derive(Default)]
pub struct History {
    nodes: DashMap<String, VecDeque<(f64, pb::ReportRequest)>>,
}

impl History {
    /// `now` is in seconds, on any steady clock.
    pub fn record(&self, now: f64, report: pb::ReportRequest) -> Result<(), Problems> {
        validate(&report)?;
        let (mut problems, nodes) =
            (Problems::default(), self.nodes.len() + usize::from(!self.nodes.contains_key(&report.node)));
        problems.at_most("nodes", nodes, MOST_NODES);
        problems.or(())?;
        let most = (MOST_BYTES_OF_A_NODE / report.encoded_len()).clamp(1, MOST_REPORTS);
        let mut reports = self.nodes.entry(report.node.clone()).or_default();
        while reports.len() >= most || reports.front().is_some_and(|(at, _)| now - at > KEPT_SECONDS) {
            reports.pop_front();
        }
        reports.push_back((now, report));
        Ok(())
    }

    /// Returns a node's last report as it would read now.
    pub fn repeat(&self, now: f64, node: &str) -> Option<pb::ReportRequest> {
        let (at, mut report) = self.nodes.get(node)?.back()?.clone();
        report
            .links
            .iter_mut()
            .flat_map(|link| &mut link.bandwidth)
            .for_each(|own| own.age_seconds += now - at);
        Some(report)
    }

    /// Those that have reported and are not silent.
    pub fn nodes(&self, now: f64) -> usize {
        self.nodes.iter().filter(|reports| !is_silent(reports, now)).count()
    }

    pub fn snapshot(&self, now: f64, window_seconds: f64) -> Result<pb::Snapshot, Problems> {
        self.snapshot_of(now, window_seconds, Default::default())
    }

    /// Of only these nodes and these pipelines. An empty set means all.
    pub fn snapshot_of(
        &self,
        now: f64,
        window_seconds: f64,
        [only, pipelines]: [BTreeSet<String>; 2],
    ) -> Result<pb::Snapshot, Problems> {
        let mut problems = Problems::default();
        problems.non_negative("", "window_seconds", window_seconds);
        problems.or(())?;
        let window =
            if window_seconds == 0.0 { DEFAULT_WINDOW_SECONDS } else { window_seconds.min(KEPT_SECONDS) };
        let mut summary = Summary::of(pipelines);
        let mut add = |reports: &VecDeque<(f64, pb::ReportRequest)>| {
            let in_window = reports.iter().rev().take_while(|(at, _)| now - at <= window).count();
            summary.add_node(reports.iter().rev().take(in_window.max(1)).map(|(_, report)| report));
        };
        if only.is_empty() {
            self.nodes.retain(|_, reports| !is_silent(reports, now));
            self.nodes.iter().for_each(|reports| add(&reports));
        }
        let named = only.iter().filter_map(|name| self.nodes.get(name));
        named.filter(|reports| !is_silent(reports, now)).for_each(|reports| add(&reports));
        Ok(summary.finish(window))
    }
}

fn is_silent(reports: &VecDeque<(f64, pb::ReportRequest)>, now: f64) -> bool {
    reports.back().is_none_or(|(at, report)| now - at > MISSED_REPORTS * report.interval_seconds + 1.0)
}

fn validate(report: &pb::ReportRequest) -> Result<(), Problems> {
    let mut problems = Problems::default();
    if report.node.is_empty() {
        problems.add("node", "the name is missing", "add one");
    }
    if problems.positive("", "interval_seconds", report.interval_seconds) > LONGEST_INTERVAL_SECONDS {
        problems.add("interval_seconds", "it is longer than a day", "report more often");
    }
    let operators = || report.workers.iter().flat_map(|worker| &worker.operators);
    let names =
        report.workers.iter().flat_map(|worker| [&worker.pipeline, &worker.uid]).chain([&report.node]);
    if names.chain(operators().map(|operator| &operator.name)).any(|name| name.len() > LONGEST_NAME) {
        problems.add("", format!("a name is longer than {LONGEST_NAME} bytes"), "shorten it");
    }
    // Each priority gets a histogram.
    if operators()
        .flat_map(|operator| &operator.latencies)
        .any(|lane| pb::Priority::try_from(lane.priority).is_err())
    {
        problems.add("workers", "a latency has an unknown priority", "use high, medium or low");
    }
    problems.positive("capacity", "speed", report.capacity.unwrap_or_default().speed);
    for (index, link) in report.links.iter().enumerate() {
        let at = format!("links[{index}]");
        problems.non_negative(&at, "latency_seconds", link.latency_seconds);
        problems.non_negative(&at, "sent_bps", link.sent_bps);
        if let Some(bandwidth) = link.bandwidth {
            problems.positive(&at, "bandwidth.bps", bandwidth.bps);
            problems.non_negative(&at, "bandwidth.age_seconds", bandwidth.age_seconds);
        }
    }
    for (index, worker) in report.workers.iter().enumerate() {
        let at = format!("workers[{index}]");
        problems.positive(&at, "seconds", worker.seconds);
        problems.non_negative(&at, "cpu_seconds", worker.cpu_seconds);
        problems.non_negative(&at, "throttled_seconds", worker.throttled_seconds);
        problems.non_negative(&at, "granted_cpu_seconds", worker.granted_cpu_seconds);
        problems.non_negative(&at, "lent_cpu_seconds", worker.lent_cpu_seconds);
        for (index, operator) in worker.operators.iter().enumerate() {
            let at = format!("{at}.operators[{index}]");
            problems.non_negative(&at, "seconds", operator.seconds);
            problems.non_negative(&at, "cpu_seconds", operator.cpu_seconds);
            problems.non_negative(&at, "offered_events", operator.offered_events());
            if let Some(timing) = &operator.timing {
                let own = [
                    timing.queued_seconds,
                    timing.handling_seconds,
                    timing.unsent_seconds,
                    timing.busy_seconds,
                ];
                for seconds in timing.transits.values().map(|transit| transit.seconds).chain(own) {
                    problems.non_negative(&at, "timing", seconds);
                }
            }
            operator
                .output_shares
                .iter()
                .for_each(|share| _ = problems.non_negative(&at, "output_shares", *share));
        }
    }
    problems.or(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn operator(name: &str, output: &str, events_in: u64, events_out: u64) -> pb::OperatorSample {
        pb::OperatorSample {
            name: name.into(),
            seconds: 1.0,
            events_in,
            bytes_in: events_in * 400,
            events_out,
            bytes_out: events_out * 100,
            cpu_seconds: events_in as f64 * 1e-4,
            outputs: output.split_terminator(',').map(Into::into).collect(),
            ..Default::default()
        }
    }

    fn source(offered: f64, read: u64) -> pb::OperatorSample {
        pb::OperatorSample { offered_events: Some(offered), ..operator("in", "filter", read, read) }
    }

    fn report(node: &str, operators: Vec<pb::OperatorSample>) -> pb::ReportRequest {
        let worker = pb::WorkerSample {
            pipeline: "p".into(),
            seconds: 1.0,
            cpu_seconds: 0.25,
            operators,
            ..Default::default()
        };
        let capacity = Some(pb::Capacity { speed: 2.0, ..Default::default() });
        pb::ReportRequest {
            node: node.into(),
            capacity,
            workers: vec![worker],
            interval_seconds: 1.0,
            ..Default::default()
        }
    }

    fn metrics(history: &History, now: f64, name: &str) -> Option<pb::OperatorMetrics> {
        let pipeline = history.snapshot(now, 10.0).unwrap().pipelines.pop()?;
        pipeline.operators.into_iter().find(|operator| operator.name == name)
    }

    #[test]
    fn offered_load_passes_through_a_starved_operator() {
        let history = History::default();
        history
            .record(0.0, report("edge", vec![source(1000.0, 300), operator("filter", "out", 300, 150)]))
            .unwrap();
        history.record(0.0, report("cloud", vec![operator("out", "", 150, 0)])).unwrap();
        let filter = metrics(&history, 0.5, "filter").unwrap();
        assert_eq!((filter.offered_per_second, filter.processed_per_second), (Some(1000.0), 300.0));
        assert_eq!(
            (filter.selectivity, filter.input_size_bytes, filter.output_size_bytes),
            (Some(0.5), Some(400.0), Some(100.0))
        );
        assert!(
            (filter.cpu_seconds_per_event() - 2e-4).abs() < 1e-12,
            "a core of speed 2 does twice the work"
        );
        assert_eq!(metrics(&history, 0.5, "out").unwrap().offered_per_second, Some(500.0));
    }

    #[test]
    fn what_was_not_measured_is_absent() {
        let history = History::default();
        history.record(0.0, report("edge", vec![source(10.0, 10), operator("filter", "out", 0, 0)])).unwrap();
        history.record(4.0, report("cloud", vec![operator("out", "", 0, 0)])).unwrap();
        assert_eq!(metrics(&history, 4.0, "filter").unwrap().selectivity, None);
        assert_eq!(metrics(&history, 4.0, "out").unwrap().offered_per_second, None);
        // The edge has now missed three reports.
        assert_eq!(metrics(&history, 4.5, "filter"), None);
        assert_eq!(metrics(&history, 4.5, "out").unwrap().offered_per_second, None);
    }

    #[test]
    fn a_moved_operator_keeps_its_rate_and_is_on_its_newest_node() {
        let history = History::default();
        history.record(0.0, report("old", vec![operator("filter", "", 100, 0)])).unwrap();
        history
            .record(
                1.0,
                report("new", vec![pb::OperatorSample { epoch: 2, ..operator("filter", "", 100, 0) }]),
            )
            .unwrap();
        let filter = metrics(&history, 1.0, "filter").unwrap();
        assert_eq!((filter.node.as_str(), filter.processed_per_second), ("new", 100.0));
    }
}
