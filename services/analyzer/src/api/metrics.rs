//! Serves the analyzer's metrics, with the gateways' figures, since Prometheus may not reach the gateways.

use weir_control::{health::figures, state::Deployment};
use weir_mesh::telemetry::metrics::Readings;
use weir_model::{
    pipeline::priority::{NAMES, rank},
    units::word,
};
use weir_proto::v1 as pb;

use super::status::{Scope, View};
use crate::api::Api;

/// Measurements are those of the loop's last interval, so a scrape calls no other service.
pub fn read(api: &Api, readings: &mut Readings) {
    let snapshot = api.executor.observations.snapshot();
    let status = View::new(api, weir_control::state::State::clone(&api.executor.desired.state()), &snapshot)
        .describe(&Scope::default());
    for node in &status.nodes {
        let site = node.agent.as_ref().map_or("", |agent| &agent.site);
        let labels = [
            ("node", node.name.as_str()),
            ("site", site),
            ("state", &word(node.state().as_str_name(), "NODE_STATE_")),
        ];
        readings.add("weir_node_state", "1 for the state that a node is in", &labels, 1.0);
        let expiry = node.certificate_expires_at.map(|time| time.seconds as f64);
        readings.add(
            "weir_node_certificate_expiry_timestamp_seconds",
            "When its newest certificate expires",
            &labels[..1],
            expiry,
        );
    }
    status.rollouts.iter().for_each(|rollout| read_rollout(rollout, readings));
    api.executor.ledger.totals().iter().for_each(|savings| read_savings(savings, readings));
    for link in &snapshot.links {
        let (labels, bps) =
            ([("from", link.from.as_str()), ("to", &link.to)], link.bandwidth.map(|own| own.bps / 8.0));
        readings.add("weir_link_bandwidth_bytes_per_second", "As last measured", &labels, bps);
    }
    for service in ["monitor", "planner", "tuner"] {
        let is_failing = f64::from(api.services.warnings.current().contains_key(service));
        readings.add(
            "weir_service_failing",
            "Whether its last call to a service failed, or brought a warning",
            &[("service", service)],
            is_failing,
        );
    }
    for pipeline in &status.pipelines {
        pipeline.deployment.iter().for_each(|own| read_pipeline(pipeline, &own.clone().into(), readings));
    }
}

fn read_savings(savings: &pb::Savings, readings: &mut Readings) {
    let name = ("pipeline", savings.pipeline.as_str());
    readings.add(
        "weir_savings_measured_seconds_total",
        "Time in which a pipeline was measured",
        &[name],
        savings.seconds,
    );
    readings.add(
        "weir_savings_cpu_used_seconds_total",
        "CPU that it used",
        &[name],
        savings.cpu_used_core_seconds,
    );
    for (case, usage) in
        [("actual", savings.actual), ("baseline", savings.baseline), ("advised", savings.advised)]
    {
        let Some(usage) = usage else { continue };
        let mut add = |metric, help, value: f64| readings.add(metric, help, &[name, ("case", case)], value);
        add(
            "weir_savings_cpu_reserved_seconds_total",
            "CPU limits over time; only `actual` is measured",
            usage.cpu_reserved_core_seconds,
        );
        add(
            "weir_savings_wan_bytes_total",
            "Events sent between sites; only `actual` is measured",
            usage.wan_bytes,
        );
        add("weir_savings_cost_dollars_total", "What that costs at the declared prices", usage.usd);
        add(
            "weir_savings_on_time_seconds_total",
            "Time within the objective; only `actual` is measured",
            usage.on_time_seconds,
        );
    }
}

fn read_rollout(rollout: &pb::Rollout, readings: &mut Readings) {
    let state = word(rollout.state().as_str_name(), "ROLLOUT_STATE_");
    readings.add(
        "weir_rollout_state",
        "1 for the state that a rollout is in",
        &[("pipeline", &rollout.name), ("state", &state)],
        1.0,
    );
    let mut counts = std::collections::BTreeMap::<_, f64>::new();
    rollout.instances.iter().for_each(|own| *counts.entry(own.state().as_str_name()).or_default() += 1.0);
    for (state, count) in counts {
        let labels = [("pipeline", rollout.name.as_str()), ("state", &word(state, "INSTANCE_STATE_"))];
        readings.add("weir_rollout_instances", "Instances by their place in the rollout", &labels, count);
    }
}

fn read_pipeline(status: &pb::PipelineStatus, deployment: &Deployment, readings: &mut Readings) {
    let name = &deployment.name;
    let mut add = |metric, help, more: &[(&'static str, &str)], value: Option<f64>| {
        readings.add(metric, help, &[&[("pipeline", name.as_str())], more].concat(), value)
    };
    let state = word(status.state().as_str_name(), "PIPELINE_STATE_");
    add("weir_pipeline_state", "1 for the state that a pipeline is in", &[("state", &state)], Some(1.0));
    if let Some(finding) = &status.finding {
        let kind = word(finding.kind().as_str_name(), "FINDING_KIND_");
        add("weir_pipeline_finding", "1 for why it stays late", &[("kind", &kind)], Some(1.0));
    }
    if let Some(pb::Rejections { operator, share, reason, severe, .. }) = &status.rejections {
        let labels = [("operator", operator.as_str()), ("reason", &weir_model::faults::pattern(reason))];
        add(
            "weir_pipeline_rejected_share",
            "Of an operator's last records, until that is mended",
            &labels[..1],
            Some(*share),
        );
        add(
            "weir_pipeline_rejecting",
            "Whether an operator rejects most of its records",
            &labels[..1],
            Some(f64::from(*severe)),
        );
        add(
            "weir_pipeline_rejection_reason",
            "1 for the commonest reason, with N for each number",
            &labels,
            Some(1.0),
        );
    }
    let Some((figures, metrics)) = status.figures.zip(status.metrics.as_ref()) else { return };
    add(
        "weir_pipeline_late",
        "Whether it misses an objective, falls behind or sheds",
        &[],
        figures.late.map(f64::from),
    );
    add(
        "weir_pipeline_offered_events_per_second",
        "The load at its sources",
        &[],
        figures.offered_per_second,
    );
    add("weir_pipeline_backlog_events", "Events that wait", &[], figures.backlog_events);
    add(
        "weir_pipeline_wan_bytes_per_second",
        "Events on streams between sites",
        &[],
        figures.wan_bytes_per_second,
    );
    for point in figures::by_priority(deployment, metrics) {
        let labels = [("sink", point.sink.as_str()), ("priority", NAMES[rank(point.priority())])];
        add(
            "weir_pipeline_latency_p95_seconds",
            "The 95th percentile of latency",
            &labels,
            Some(point.p95_seconds),
        );
        add("weir_pipeline_objective_seconds", "The bound on it", &labels, Some(point.objective_seconds));
    }
    for worker in &metrics.workers {
        let labels = [("node", worker.node.as_str())];
        add(
            "weir_worker_limit_cores",
            "The mean CPU limit in force, with loans",
            &labels,
            Some(worker.mean_limit_millicores / 1e3),
        );
        add("weir_worker_used_cores", "CPU used", &labels, Some(worker.used_millicores / 1e3));
    }
    for operator in &metrics.operators {
        let Some(totals) = operator.levels.as_ref().and_then(|levels| levels.totals.as_ref()) else {
            continue;
        };
        // These are gauges, since going back to a checkpoint lowers them,
        // which would read as a counter's reset.
        let shed = totals.shed.iter().fold(0, |sum, count| count.saturating_add(sum));
        for (fate, count) in [
            ("taken", totals.events_in),
            ("rejected", totals.rejected),
            ("shed", shed),
            ("lost", totals.lost),
        ] {
            add(
                "weir_operator_events",
                "Events over an operator's life",
                &[("operator", &operator.name), ("fate", fate)],
                Some(count as f64),
            );
        }
    }
}
