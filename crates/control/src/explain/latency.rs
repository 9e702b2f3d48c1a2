//! Works out where an event's time goes, from what workers measure at each step.

use std::collections::HashMap;

use weir_model::{Problems, graph::Graph, ids::NodeName, pipeline::slo, units::show_duration};
use weir_proto::v1 as pb;

use crate::{
    health::{Health, figures},
    state::Deployment,
};

fn parts(delays: &pb::Delays) -> [f64; 4] {
    [delays.queue_seconds, delays.processing_seconds, delays.throttling_seconds, delays.link_seconds]
}

fn from_parts([queue_seconds, processing_seconds, throttling_seconds, link_seconds]: [f64; 4]) -> pb::Delays {
    pb::Delays { queue_seconds, processing_seconds, throttling_seconds, link_seconds }
}

fn sum(stages: &[pb::Stage]) -> [f64; 4] {
    let add =
        |total: [f64; 4], delays: &pb::Delays| std::array::from_fn(|kind| total[kind] + parts(delays)[kind]);
    stages.iter().flat_map(|stage| &stage.delays).fold([0.0; 4], add)
}

struct Measurements<'a> {
    metrics: &'a pb::PipelineMetrics,
    links: &'a [pb::LinkLatency],
}

impl Measurements<'_> {
    /// Returns the share of a wait that is due to throttling. Idle time does not count, since events wait
    /// only while their worker runs or is stopped by its CPU limit.
    fn stopped_share(&self, node: &str) -> f64 {
        let worker = self.metrics.workers.iter().find(|worker| worker.node == node);
        let (stopped, running) =
            worker.map_or((0.0, 0.0), |worker| (worker.throttled_share, worker.used_millicores / 1e3));
        if stopped > 0.0 { stopped / (stopped + running) } else { 0.0 }
    }

    fn probed_seconds(&self, a: &str, b: &str) -> f64 {
        let joins = |link: &&pb::LinkLatency| [(a, b), (b, a)].contains(&(&link.from, &link.to));
        self.links.iter().find(joins).map_or(0.0, |link| link.latency_seconds)
    }

    /// Returns the delays on the way from `sender` through `operator`, or `None` if no event came that way.
    fn stage(
        &self,
        operator: &pb::OperatorMetrics,
        sender: Option<&pb::OperatorMetrics>,
    ) -> Option<pb::Stage> {
        let (timing, stopped) = (operator.timing.as_ref()?, self.stopped_share(NodeName::of(&operator.node)));
        // A sink measures an event's latency before it handles the event, so its handling time is left out.
        let handling = if operator.latencies.is_empty() { timing.handling_seconds } else { 0.0 };
        let on_cpu = handling * (1.0 - stopped);
        let mut delays = from_parts([
            timing.queued_seconds * (1.0 - stopped),
            on_cpu,
            (timing.queued_seconds + handling) * stopped,
            0.0,
        ]);
        if let Some(sender) = sender {
            let theirs = sender.timing.as_ref()?;
            let transit = (timing.transits.get(&sender.name)?.seconds - theirs.handling_seconds).max(0.0);
            let crosses = sender.node != operator.node;
            let flight =
                if crosses { self.probed_seconds(&sender.node, &operator.node).min(transit) } else { 0.0 };
            // Output waits because its receiver takes no more, and a stopped worker takes nothing in.
            let held_up = transit - flight;
            delays.throttling_seconds += (held_up + theirs.unsent_seconds) * stopped;
            delays.queue_seconds +=
                (theirs.unsent_seconds + if crosses { 0.0 } else { held_up }) * (1.0 - stopped);
            delays.link_seconds = if crosses { flight + held_up * (1.0 - stopped) } else { 0.0 };
        }
        Some(pb::Stage {
            operator: operator.name.clone(),
            node: operator.node.clone(),
            from_node: sender.map(|sender| sender.node.clone()).unwrap_or_default(),
            delays: Some(delays),
        })
    }

    fn slowest_path(&self, pipeline: &pb::Pipeline, sink: &str) -> Option<Vec<pb::Stage>> {
        let graph = Graph::check(&pipeline.operators, &pipeline.streams, &mut Problems::default())?;
        let measured: HashMap<&str, _> =
            self.metrics.operators.iter().map(|operator| (operator.name.as_str(), operator)).collect();
        let of = |operator: usize| measured.get(graph.names[operator].as_str()).copied();
        // Each operator's entry has the time to get through it, its stage, and the operator before it.
        let mut slowest: Vec<Option<(f64, pb::Stage, Option<usize>)>> = vec![None; graph.names.len()];
        for &operator in &graph.order {
            let through = |sender: Option<usize>| {
                let before = sender.map_or(Some(0.0), |sender| Some(slowest[sender].as_ref()?.0))?;
                let stage = self.stage(of(operator)?, sender.and_then(of))?;
                Some((before + parts(&stage.delays?).iter().sum::<f64>(), stage, sender))
            };
            let senders =
                graph.upstream(operator).map(Some).chain(graph.inputs[operator].is_empty().then_some(None));
            slowest[operator] = senders.filter_map(through).max_by(|a, b| a.0.total_cmp(&b.0));
        }
        let backwards = std::iter::successors(slowest[graph.find(sink)?].as_ref(), |(_, _, sender)| {
            slowest[(*sender)?].as_ref()
        });
        let mut stages: Vec<_> = backwards.map(|(_, stage, _)| stage.clone()).collect();
        stages.reverse();
        Some(stages)
    }
}

pub fn breakdown(
    deployment: &Deployment,
    health: &Health,
    links: &[pb::LinkLatency],
) -> pb::LatencyBreakdown {
    let metrics = health.metrics;
    let Some(worst) = figures::worst(figures::by_priority(deployment, metrics).iter()).cloned() else {
        let waiting = if health.backlog_events > 0 {
            format!(", and {} are waiting", health.backlog_events)
        } else {
            String::new()
        };
        let summary = format!("No event reached a sink in the last interval{waiting}.");
        return pb::LatencyBreakdown {
            summary,
            objective_seconds: health.loosest_seconds,
            ..Default::default()
        };
    };
    let stages =
        Measurements { metrics, links }.slowest_path(&deployment.pipeline, &worst.sink).unwrap_or_default();
    pb::LatencyBreakdown {
        summary: summary(&stages, &worst),
        total: Some(from_parts(sum(&stages))),
        stages,
        mean_seconds: slo::latencies(metrics, |sink, _| sink == worst.sink).mean_seconds(),
        p95_seconds: Some(worst.p95_seconds),
        objective_seconds: worst.objective_seconds,
        sink: worst.sink,
    }
}

fn summary(stages: &[pb::Stage], worst: &pb::PriorityPoint) -> String {
    let (p95, objective) = (show_duration(worst.p95_seconds), show_duration(worst.objective_seconds));
    let verdict = if worst.p95_seconds > worst.objective_seconds { "beyond" } else { "within" };
    let opening = format!("At `{}`, p95 is {p95}, {verdict} its objective of {objective}.", worst.sink);
    let total = sum(stages);
    let kind = (0..total.len()).max_by(|a, b| total[*a].total_cmp(&total[*b])).unwrap_or_default();
    let of_kind = |stage: &&pb::Stage| stage.delays.map_or(0.0, |delays| parts(&delays)[kind]);
    let largest =
        stages.iter().max_by(|a, b| of_kind(a).total_cmp(&of_kind(b))).filter(|_| total[kind] > 0.0);
    let Some(pb::Stage { operator, node, from_node, .. }) = largest else { return opening };
    let place = match kind {
        0 => format!("waiting in queues, most of it for `{operator}` on {node}"),
        1 => format!("processing, most of it in `{operator}` on {node}"),
        2 => format!("waiting for CPU that a limit holds back, most of it on {node}"),
        _ => format!("on links, most of it from {from_node} to {node}"),
    };
    let whole: f64 = total.iter().sum();
    format!(
        "{opening} Of the {} that an event takes on average, {:.0}% is spent {place}.",
        show_duration(whole),
        100.0 * total[kind] / whole
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_split_by_how_long_its_worker_was_stopped_and_a_probed_flight_is_the_links() {
        let operator = |name: &str, node: &str, timing| pb::OperatorMetrics {
            name: name.into(),
            node: node.into(),
            timing: Some(timing),
            ..Default::default()
        };
        let sender = operator(
            "a",
            "edge",
            pb::Timing { handling_seconds: 1.0, unsent_seconds: 8.0, ..Default::default() },
        );
        let transits = [("a".into(), pb::Transit { events: 1, seconds: 25.0 })].into();
        let receiver = operator(
            "b",
            "cloud",
            pb::Timing { queued_seconds: 40.0, handling_seconds: 4.0, transits, ..Default::default() },
        );
        let worker = pb::WorkerMetrics {
            node: "cloud".into(),
            used_millicores: 250.0,
            throttled_share: 0.75,
            ..Default::default()
        };
        let metrics = &pb::PipelineMetrics { workers: vec![worker], ..Default::default() };
        let links = &[pb::LinkLatency {
            from: "cloud".into(),
            to: "edge".into(),
            latency_seconds: 20.0,
            ..Default::default()
        }];
        let stage = Measurements { metrics, links }.stage(&receiver, Some(&sender)).unwrap();
        assert_eq!(parts(&stage.delays.unwrap()), [12.0, 1.0, 42.0, 21.0]);
    }
}
