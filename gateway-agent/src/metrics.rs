//! What Prometheus reads from an agent.

use weir_mesh::telemetry::metrics::Readings;
use weir_proto::v1 as pb;

use crate::workers::Workers;

pub fn read(
    node: &str,
    is_attached: bool,
    assignment: &pb::Assignment,
    workers: &Workers,
    readings: &mut Readings,
) {
    let (status, own, attached) = (workers.status.borrow().clone(), [("node", node)], f64::from(is_attached));
    readings.add("weir_agent_attached", "Whether it is attached to the analyzer", &own, attached);
    readings.add("weir_agent_links", "Agents that it has a link to", &own, status.linked.len() as f64);
    for (uid, usage) in workers.usage() {
        let deployment = assignment.deployments.iter().find(|deployment| deployment.uid == uid);
        let pipeline = deployment.and_then(|deployment| deployment.pipeline.as_ref());
        let Some((pipeline, worker)) = pipeline.zip(status.workers.get(&uid)) else { continue };
        let mut add =
            |name, help, value: f64| readings.add(name, help, &[own[0], ("pipeline", &pipeline.name)], value);
        add(
            "weir_agent_worker_limit_cores",
            "The CPU limit in force, with any loan",
            f64::from(worker.limit_millicores) / 1e3,
        );
        add("weir_agent_worker_restarts_total", "Times that it has died", worker.restarts.into());
        add("weir_agent_worker_cpu_seconds_total", "CPU time used", usage.cpu_seconds);
        add(
            "weir_agent_worker_throttled_seconds_total",
            "Time held back by its limit",
            usage.throttled_seconds,
        );
        add("weir_agent_worker_events_total", "Events taken in, summed over its operators", usage.events);
    }
}
