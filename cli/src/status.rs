//! `status`.

use serde_json::{Map, Value, json};
use weir_model::{
    priority::NAMES,
    units::{show_bytes, show_duration, show_number},
};
use weir_proto::v1 as pb;

use crate::{
    client,
    decisions::finding_json,
    latencies::Latencies,
    output::{Outcome, Report, header, shown, table, word},
};

pub async fn run(args: &client::Args, server: &str) -> Outcome {
    let status = args.connect(server).await?.get_status(pb::GetStatusRequest {}).await?.into_inner();
    let pipelines: Vec<Pipeline> = status.pipelines.iter().map(Pipeline::new).collect();
    let columns = header(&["NODE", "STATE", "SITE", "CPU", "SPEED", "ENFORCEMENT"]);
    let mut text = table("", [columns].into_iter().chain(status.nodes.iter().map(node_row)));
    text.extend(pipelines.iter().map(Pipeline::text));
    if pipelines.is_empty() {
        text += "\nNo pipelines. Start one with `weir apply FILE`.\n";
    }
    text.extend(status.warnings.iter().map(|warning| format!("\nwarning: {warning}")));
    let link = |link: &pb::LinkLatency| json!({"from": link.from, "to": link.to, "latency_ms": link.latency_seconds * 1e3});
    let json = json!({
        "nodes": status.nodes.iter().map(node_json).collect::<Value>(),
        "pipelines": pipelines.iter().map(Pipeline::json).collect::<Value>(),
        "links": status.links.iter().map(link).collect::<Value>(),
        "warnings": status.warnings,
    });
    Report::done(text, json)
}

/// `None` for an agent that has never called.
pub fn enforcement(agent: &pb::AgentHello) -> Option<String> {
    (agent.enforcement() != pb::Enforcement::Unspecified)
        .then(|| word(agent.enforcement().as_str_name(), "ENFORCEMENT_"))
}

/// With the reason, where it is not a cgroup.
pub fn describe_enforcement(agent: &pb::AgentHello) -> String {
    let kind = enforcement(agent).unwrap_or("-".to_owned());
    if agent.enforcement_note.is_empty() { kind } else { format!("{kind} ({})", agent.enforcement_note) }
}

fn node_state(node: &pb::NodeStatus) -> String {
    word(node.state().as_str_name(), "NODE_STATE_")
}

fn node_row(node: &pb::NodeStatus) -> Vec<String> {
    let agent = node.agent.clone().unwrap_or_default();
    let cpu = shown(Some(agent.capacity_millicores.into()).filter(|cpu| *cpu > 0.0), |cpu| format!("{cpu}m"));
    let speed = shown(node.capacity.map(|capacity| capacity.speed), show_number);
    vec![node.name.clone(), node_state(node), agent.site.clone(), cpu, speed, describe_enforcement(&agent)]
}

fn node_json(node: &pb::NodeStatus) -> Value {
    let agent = node.agent.clone().unwrap_or_default();
    json!({
        "name": node.name,
        "state": node_state(node),
        "site": agent.site,
        "address": agent.address,
        "enforcement": enforcement(&agent),
        "enforcement_note": agent.enforcement_note,
        "capacity_millicores": Some(agent.capacity_millicores).filter(|cpu| *cpu > 0),
        "memory_bytes": node.capacity.map(|capacity| capacity.memory_bytes),
        "speed": node.capacity.map(|capacity| capacity.speed),
    })
}

/// A pipeline's status with its parts joined up.
struct Pipeline<'a> {
    status: &'a pb::PipelineStatus,
    written: pb::Pipeline,
    revision: u64,
    /// In the file's order.
    operators: Vec<Operator<'a>>,
}

struct Operator<'a> {
    name: String,
    ownership: pb::Ownership,
    status: Option<&'a pb::OperatorStatus>,
    metrics: Option<&'a pb::OperatorMetrics>,
    levels: Option<&'a pb::OperatorLevels>,
    totals: Option<&'a pb::OperatorTotals>,
}

impl<'a> Pipeline<'a> {
    fn new(status: &'a pb::PipelineStatus) -> Self {
        let pb::Deployment { pipeline, revision, mut operators, .. } =
            status.deployment.clone().unwrap_or_default();
        let written = pipeline.unwrap_or_default();
        let operator = |pb::Operator { name, .. }: &pb::Operator| {
            let metrics = status
                .metrics
                .iter()
                .flat_map(|metrics| &metrics.operators)
                .find(|metrics| metrics.name == *name);
            let levels = metrics.and_then(|metrics| metrics.levels.as_ref());
            let ownership = operators.remove(name).unwrap_or_default();
            let status = status.workers.get(&ownership.node).and_then(|worker| worker.operators.get(name));
            let totals = levels.and_then(|levels| levels.totals.as_ref());
            Operator { name: name.clone(), ownership, status, metrics, levels, totals }
        };
        Pipeline { status, operators: written.operators.iter().map(operator).collect(), written, revision }
    }

    fn state(&self) -> String {
        word(self.status.state().as_str_name(), "PIPELINE_STATE_")
    }

    fn mode(&self) -> &'static str {
        if self.written.mode() == pb::Mode::Advise { "advise" } else { "auto" }
    }

    fn p95_seconds(&self) -> Option<f64> {
        self.status.metrics.as_ref()?.p95_seconds
    }

    fn latencies(&self) -> Option<Latencies<'a>> {
        Some(Latencies::new(&self.written, self.status.metrics.as_ref()?))
    }

    fn measured(&self, node: &str) -> Option<&pb::WorkerMetrics> {
        self.status.metrics.as_ref()?.workers.iter().find(|worker| worker.node == node)
    }

    fn text(&self) -> String {
        let objective = self
            .written
            .slo
            .and_then(|slo| Some(format!(" (objective {})", show_duration(slo.p95_seconds?))))
            .unwrap_or_default();
        let (name, p95) = (&self.written.name, shown(self.p95_seconds(), show_duration));
        let sheds = self.status.deployment.as_ref().is_some_and(|deployment| deployment.shedding);
        let shedding = if sheds { ", shedding" } else { "" };
        let mut text = format!(
            "\n{name}: {}, revision {}, mode {}, p95 {p95}{objective}{shedding}\n",
            self.state(),
            self.revision,
            self.mode()
        );
        let columns =
            header(&["OPERATOR", "NODE", "OFFERED/S", "PROCESSED/S", "TOTAL", "BACKLOG", "STATE SIZE"]);
        text += &table("  ", [columns].into_iter().chain(self.operators.iter().map(Operator::row)));
        text.extend(self.latencies().map(|latencies| latencies.text()));
        for (node, worker) in &self.status.workers {
            let used =
                shown(self.measured(node).map(|worker| worker.used_millicores), |used| format!("{used:.0}m"));
            let loan = if worker.lent_millicores > 0 {
                format!(" ({}m of it lent)", worker.lent_millicores)
            } else {
                String::new()
            };
            text += &format!("  worker on {node}: limit {}m{loan}, using {used}\n", worker.limit_millicores);
        }
        let address =
            |operator: &Operator| Some(format!("  `{}` listens on {}\n", operator.name, operator.address()?));
        text.extend(self.operators.iter().filter_map(address));
        for (name, totals) in
            self.operators.iter().filter_map(|operator| Some((&operator.name, operator.totals?)))
        {
            if totals.rejected > 0 {
                text += &format!(
                    "  warning: `{name}` has rejected records ({}); the last: {}\n",
                    totals.rejected, totals.last_rejection
                );
            }
            if totals.lost > 0 {
                text += &format!(
                    "  warning: events on the streams of `{name}` may have been lost with a disk ({})\n",
                    totals.lost
                );
            }
            if totals.unclassified > 0 {
                text += &format!(
                    "  warning: the priority rule of `{name}` has failed on records ({}); the last: {}\n",
                    totals.unclassified, totals.last_unclassified
                );
            }
            for (count, priority) in totals.shed.iter().zip(NAMES).filter(|(count, _)| **count > 0) {
                text += &format!("  warning: `{name}` has shed events of {priority} priority ({count})\n");
            }
        }
        let spooled = |operator: &Operator| {
            let levels = operator.levels.filter(|levels| levels.spooled_events > 0)?;
            let size = show_bytes(levels.spooled_bytes as f64);
            Some(format!("  `{}` has spooled {} events ({size})\n", operator.name, levels.spooled_events))
        };
        text.extend(self.operators.iter().filter_map(spooled));
        text.extend(self.status.warnings.iter().map(|warning| format!("  warning: {warning}\n")));
        text.extend(self.status.finding.iter().map(|finding| format!("  finding: {}\n", finding.message)));
        text.extend(self.status.problems.iter().map(|problem| format!("  problem: {problem}\n")));
        text
    }

    fn json(&self) -> Value {
        let worker = |(node, worker): (&String, &pb::WorkerStatus)| {
            let measured = self.measured(node);
            json!({
                "node": node,
                "pid": worker.pid,
                "restarts": worker.restarts,
                "copy_holder": self.status.deployment.as_ref().and_then(|deployment| deployment.copy_holders.get(node)),
                "limit_millicores": worker.limit_millicores,
                "lent_millicores": worker.lent_millicores,
                "loans": worker.loans,
                "mean_limit_millicores": measured.map(|worker| worker.mean_limit_millicores),
                "used_millicores": measured.map(|worker| worker.used_millicores),
                "throttled_share": measured.map(|worker| worker.throttled_share),
                "backlog_events": measured.map(|worker| worker.backlog_events),
            })
        };
        let placed = |operator: &Operator| (operator.name.clone(), operator.ownership.node.clone().into());
        let metrics = self.status.metrics.as_ref();
        json!({
            "name": self.written.name,
            "state": self.state(),
            "revision": self.revision,
            "mode": self.mode(),
            "placement": self.operators.iter().map(placed).collect::<Map<_, _>>(),
            "slo_p95_ms": self.written.slo.and_then(|slo| Some(slo.p95_seconds? * 1e3)),
            "p95_ms": self.p95_seconds().map(|seconds| seconds * 1e3),
            "latency": self.latencies().map(|latencies| latencies.json()),
            "shedding": self.status.deployment.as_ref().map(|deployment| deployment.shedding),
            "shed_per_second": metrics.map(|metrics| metrics.shed_per_second),
            "finding": self.status.finding.as_ref().map(finding_json),
            "offered_per_second": metrics.map(|metrics| metrics.offered_per_second),
            "processed_per_second": metrics.map(|metrics| metrics.processed_per_second),
            "workers": self.status.workers.iter().map(worker).collect::<Value>(),
            "operators": self.operators.iter().map(Operator::json).collect::<Value>(),
            "problems": self.status.problems,
            "warnings": self.status.warnings,
        })
    }
}

impl Operator<'_> {
    fn address(&self) -> Option<&String> {
        self.status.map(|status| &status.address).filter(|address| !address.is_empty())
    }

    fn row(&self) -> Vec<String> {
        let node = match &self.ownership {
            pb::Ownership { r#move: Some(pending), .. } => format!("{} -> {}", pending.from, pending.to),
            pb::Ownership { node, recovery: Some(_), .. } => format!("{node} (restoring)"),
            pb::Ownership { node, held: true, .. } => format!("{node} (held)"),
            pb::Ownership { node, .. } => node.clone(),
        };
        let count = |count: Option<u64>| count.map_or("-".to_owned(), |count| count.to_string());
        let finished = if self.levels.is_some_and(|levels| levels.finished) { " (all)" } else { "" };
        vec![
            self.name.clone(),
            node,
            shown(self.metrics.and_then(|metrics| metrics.offered_per_second), show_number),
            shown(self.metrics.map(|metrics| metrics.processed_per_second), show_number),
            count(self.totals.map(|totals| totals.events_in)) + finished,
            count(self.levels.map(|levels| levels.backlog_events)),
            shown(self.levels.map(|levels| levels.state_bytes as f64), show_bytes),
        ]
    }

    fn json(&self) -> Value {
        let Operator { name, ownership, status, metrics, levels, totals } = self;
        json!({
            "name": name,
            "node": ownership.node,
            "state": status.map(|status| word(status.state().as_str_name(), "OPERATOR_STATE_")),
            "address": self.address(),
            "held": ownership.held,
            "copied": ownership.copied,
            "restoring_from": ownership.recovery.as_ref().map(|recovery| &recovery.holder),
            "moving_to": ownership.r#move.as_ref().map(|pending| &pending.to),
            "offered_per_second": metrics.and_then(|metrics| metrics.offered_per_second),
            "processed_per_second": metrics.map(|metrics| metrics.processed_per_second),
            "input_size_bytes": metrics.and_then(|metrics| metrics.input_size_bytes),
            "output_size_bytes": metrics.and_then(|metrics| metrics.output_size_bytes),
            "selectivity": metrics.and_then(|metrics| metrics.selectivity),
            "cpu_seconds_per_event": metrics.and_then(|metrics| metrics.cpu_seconds_per_event),
            "state_bytes": levels.map(|levels| levels.state_bytes),
            "backlog_events": levels.map(|levels| levels.backlog_events),
            "spooled_events": levels.map(|levels| levels.spooled_events),
            "spooled_bytes": levels.map(|levels| levels.spooled_bytes),
            "lost": totals.map(|totals| totals.lost),
            "finished": levels.map(|levels| levels.finished),
            "events_in": totals.map(|totals| totals.events_in),
            "events_out": totals.map(|totals| totals.events_out),
            "rejected": totals.map(|totals| totals.rejected),
            "shed": totals.map(|totals| {
                let count = |(rank, name): (usize, &str)| (name.to_owned(), totals.shed.get(rank).copied().unwrap_or_default().into());
                NAMES.into_iter().enumerate().map(count).collect::<Map<_, _>>()
            }),
            "unclassified": totals.map(|totals| totals.unclassified),
            "last_rejection": totals.map(|totals| &totals.last_rejection).filter(|reason| !reason.is_empty()),
        })
    }
}
