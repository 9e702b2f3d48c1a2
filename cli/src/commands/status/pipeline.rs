//! One pipeline's part of `status`.

use serde_json::{Map, Value, json};
use weir_model::{
    pipeline::{engine, priority::NAMES, replicas},
    units::{show_bytes, show_duration, show_number},
};
use weir_proto::v1 as pb;

use super::latencies::Latencies;
use crate::common::output::{finding_json, header, shown, table, word};

/// A pipeline's status with its parts joined up.
pub struct Pipeline<'a> {
    pub status: &'a pb::PipelineStatus,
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
    pub fn new(status: &'a pb::PipelineStatus) -> Self {
        let deployment = status.deployment.clone().unwrap_or_default();
        let revision = weir_control::state::Deployment::from(deployment.clone()).applied_revision();
        let pb::Deployment { pipeline, mut operators, .. } = deployment;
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

    fn engine(&self) -> Option<(&str, &str, &pb::EngineAbilities)> {
        Some((
            &self.written.engine.as_ref()?.kind,
            engine::driver(&self.written)?,
            engine::abilities(&self.written)?,
        ))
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

    pub fn name(&self) -> &str {
        &self.written.name
    }

    /// In a word or two. What needs someone's attention is in capitals.
    pub fn verdict(&self) -> &'static str {
        match (self.status.state(), self.status.figures) {
            _ if self.status.paused => "paused",
            (pb::PipelineState::Degraded, _) => "DEGRADED",
            (pb::PipelineState::Starting, _) => "starting",
            (_, None) => "not measured",
            (_, Some(figures)) if figures.late() => "LATE",
            _ if self.status.rejections.is_some() => "rejecting",
            (_, Some(figures)) if figures.offered_per_second() == 0.0 => "idle",
            _ => "on time",
        }
    }

    pub fn text(&self) -> String {
        let figures = self.status.figures.unwrap_or_default();
        let latency = |p95| {
            format!("p95 {} against {}", show_duration(p95), show_duration(figures.objective_seconds()))
        };
        let cpu = |(used, limit)| match limit {
            0.0 => format!("CPU {used:.0}m"),
            _ => format!("CPU {used:.0}m of {limit:.0}m"),
        };
        let sheds = self.status.deployment.as_ref().is_some_and(|deployment| deployment.shedding);
        let facts = [
            Some(self.verdict().to_owned()),
            figures.p95_seconds.map(latency),
            figures.offered_per_second.map(|rate| show_number(rate) + " events/s"),
            figures.used_millicores.zip(figures.limit_millicores).map(cpu),
            sheds.then(|| "shedding".to_owned()),
        ];
        let facts: Vec<String> = facts.into_iter().flatten().collect();
        let mut text = format!(
            "\n{}: {} ({}, revision {}, mode {})\n",
            self.name(),
            facts.join(", "),
            self.state(),
            self.revision,
            self.mode()
        );
        text.extend(self.status.problems.iter().map(|problem| format!("  problem: {problem}\n")));
        text.extend(self.status.finding.iter().map(|finding| format!("  finding: {}\n", finding.message)));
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
            let limit = match worker.limit_millicores {
                0 if self.written.engine.is_some() => "no limit".to_owned(),
                millicores => format!("limit {millicores}m{loan}"),
            };
            text += &format!("  worker on {node}: {limit}, using {used}\n");
        }
        text.extend(self.engine().map(|(kind, driver, abilities)| {
            let moves = match abilities.cannot_move.as_str() {
                "" => format!(
                    "any move pauses all of it for about {}",
                    show_duration(abilities.restart_seconds)
                ),
                why => format!("nothing can move: {why}"),
            };
            format!("  runs on {kind}, steered from {driver}; {moves}\n")
        }));
        let address =
            |operator: &Operator| Some(format!("  `{}` listens on {}\n", operator.name, operator.address()?));
        text.extend(self.operators.iter().filter_map(address));
        let spooled = |operator: &Operator| {
            let levels = operator.levels.filter(|levels| levels.spooled_events > 0)?;
            let size = show_bytes(levels.spooled_bytes as f64);
            Some(format!("  `{}` has spooled {} events ({size})\n", operator.name, levels.spooled_events))
        };
        text.extend(self.operators.iter().filter_map(spooled));
        text.extend(self.status.warnings.iter().map(|warning| format!("  warning: {warning}\n")));
        text
    }

    pub fn json(&self) -> Value {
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
        let count = |own: &pb::Operator| (own.name.clone(), replicas::count(&self.written, &own.name).into());
        let metrics = self.status.metrics.as_ref();
        json!({
            "name": self.written.name,
            "team": weir_model::pipeline::team(&self.written),
            "instance_of": self.written.part.as_ref().map(|part| &part.of),
            "site": weir_model::pipeline::template::site_of(&self.written),
            "state": self.state(),
            "late": self.status.figures.and_then(|figures| figures.late),
            "revision": self.revision,
            "mode": self.mode(),
            "engine": self.engine().map(|(kind, driver, abilities)| json!({
                "kind": kind,
                "driver": driver,
                "cannot_move": Some(&abilities.cannot_move).filter(|why| !why.is_empty()),
                "restart_ms": abilities.restart_seconds * 1e3,
            })),
            "placement": self.operators.iter().map(placed).collect::<Map<_, _>>(),
            "replicas": replicas::undivided(&self.written).operators.iter().map(count).collect::<Map<_, _>>(),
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
            "rejections": self.status.rejections.as_ref().map(|found| json!({
                "operator": found.operator,
                "count": found.count,
                "share": found.share,
                "reason": found.reason,
                "last_time": found.last_time.map(|time| time.to_string()),
                "severe": found.severe,
            })),
            "paused": self.status.paused,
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
            "avoids": ownership.avoids.iter().map(|(node, until)| (node.clone(), until.to_string().into())).collect::<Map<_, _>>(),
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
            "keyed_state_bytes": levels.map(|levels| levels.keyed_state_bytes),
            "cached_state_bytes": levels.map(|levels| levels.cached_state_bytes),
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
            "absent_fields": levels.map(|levels| &levels.absent_fields),
            "unclassified": totals.map(|totals| totals.unclassified),
            "last_rejection": totals.map(|totals| &totals.last_rejection).filter(|reason| !reason.is_empty()),
        })
    }
}
