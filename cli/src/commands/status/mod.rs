//! `status`.

mod latencies;
mod pipeline;
pub mod rollout;

use std::{
    io::{IsTerminal, Write},
    time::Duration,
};

use serde_json::{Value, json};
use weir_model::units::{parse_duration, show_number};
use weir_proto::v1 as pb;

use crate::common::{
    client::{self, Client},
    output::{self, Failure, Outcome, Report, header, shown, table, word},
};
use pipeline::Pipeline;

const MOST_NAMED: usize = 5;
/// In an overview. With more, it shows only those that are not ready.
const MOST_NODES: usize = 20;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const ANSWER_WAIT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// Only this pipeline, or this instance
    pipeline: Option<String>,
    /// Show it again and again, until interrupted
    #[arg(long, short)]
    watch: bool,
    /// How often, with --watch
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "2s", requires = "watch")]
    every: Duration,
    #[command(flatten)]
    client: client::Args,
}

impl Args {
    pub async fn run(self, server: &str, as_json: bool) -> Outcome {
        if self.watch && as_json {
            return Err(Failure::BadInput(
                "--json prints one document, so it cannot go with --watch".to_owned(),
            ));
        }
        let mut client = client::client(self.client.channel(server).await?.with_deadline(ANSWER_WAIT));
        let status = self.fetch(&mut client, !as_json).await?;
        if as_json {
            return Report::done(String::new(), json(&status));
        }
        if self.watch {
            let interrupted = weir_mesh::on_signal().map_err(anyhow::Error::from)?;
            interrupted
                .run_until_cancelled(self.keep_showing(&mut client, self.text(&status, server), server))
                .await;
        } else {
            let _ = writeln!(std::io::stdout(), "{}", painted(&self.text(&status, server)));
        }
        Report::done(String::new(), Value::Null)
    }

    async fn fetch(
        &self,
        client: &mut Client,
        for_a_reader: bool,
    ) -> Result<pb::GetStatusResponse, tonic::Status> {
        let request = pb::GetStatusRequest {
            pipeline: self.pipeline.clone().unwrap_or_default(),
            brief: false,
            nearby: for_a_reader && self.pipeline.is_some(),
        };
        Ok(client.get_status(request).await?.into_inner())
    }

    fn text(&self, status: &pb::GetStatusResponse, server: &str) -> String {
        let pipelines: Vec<Pipeline> = status.pipelines.iter().map(Pipeline::new).collect();
        let mut text = format!(
            "Nodes: {}. Pipelines: {}.\n",
            tally(status.nodes.iter().map(|node| (node_state(node), node.name.as_str())), "ready"),
            tally(
                pipelines.iter().map(|pipeline| (pipeline.verdict().to_owned(), pipeline.name())),
                "on time"
            )
        );
        if weir_mesh::addresses(server).count() > 1 && !status.leader.is_empty() {
            text += &format!("The analyzer at {} leads.\n", status.leader);
        }
        text.extend(status.warnings.iter().map(|warning| format!("warning: {warning}\n")));
        text += &node_table(&status.nodes);
        text += &link_table(&status.links);
        let running = pipelines.iter().map(|pipeline| (pipeline.name(), pipeline)).collect();
        text.extend(status.rollouts.iter().map(|own| rollout::text(own, &running, self.pipeline.is_some())));
        let has_a_row = |pipeline: &Pipeline| {
            status
                .rollouts
                .iter()
                .any(|own| pipeline.name().split_once('@').is_some_and(|(of, _)| of == own.name))
        };
        let is_asked_for = |pipeline: &Pipeline| self.pipeline.as_deref() == Some(pipeline.name());
        text.extend(
            pipelines
                .iter()
                .filter(|pipeline| is_asked_for(pipeline) || !has_a_row(pipeline))
                .map(Pipeline::text),
        );
        if pipelines.is_empty() && status.rollouts.is_empty() {
            text += "\nNo pipelines. Start one with `weir apply FILE`.\n";
        }
        text
    }

    /// Until its reader goes. It outlasts an analyzer that is away.
    async fn keep_showing(&self, client: &mut Client, mut page: String, server: &str) {
        let before = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        while writeln!(std::io::stdout(), "{before}{}\n", painted(&page)).is_ok() {
            tokio::time::sleep(self.every.max(Duration::from_millis(100))).await;
            let failure = |status| format!("problem: there is no status: {}", weir_mesh::describe(&status));
            page = self.fetch(client, true).await.map_or_else(failure, |status| self.text(&status, server));
        }
    }
}

/// Such as "3 ready, 1 lost (edge-2)". Those whose state is not `usual` are named.
fn tally<'a>(states: impl Iterator<Item = (String, &'a str)>, usual: &str) -> String {
    let mut by_state = std::collections::BTreeMap::<String, Vec<&str>>::new();
    states.for_each(|(state, name)| by_state.entry(state).or_default().push(name));
    let count = |(state, names): (&String, &Vec<&str>)| match names.len() {
        count if state == usual || count > MOST_NAMED => format!("{count} {state}"),
        count => format!("{count} {state} ({})", names.join(", ")),
    };
    if by_state.is_empty() {
        "none".to_owned()
    } else {
        by_state.iter().map(count).collect::<Vec<_>>().join(", ")
    }
}

fn node_table(nodes: &[pb::NodeStatus]) -> String {
    let is_shown = |node: &&pb::NodeStatus| nodes.len() <= MOST_NODES || node.state() != pb::NodeState::Ready;
    let rows: Vec<_> = nodes.iter().filter(is_shown).take(MOST_NODES).map(node_row).collect();
    let rest = if rows.len() < nodes.len() {
        format!("`weir node list` lists all {} nodes.\n", nodes.len())
    } else {
        String::new()
    };
    if rows.is_empty() {
        return rest;
    }
    let columns = header(&["NODE", "STATE", "SITE", "CPU", "SPEED", "ENFORCEMENT"]);
    format!("\n{}{rest}", table("", [columns].into_iter().chain(rows)))
}

/// Lists the narrowest of the links whose bandwidth has been measured.
fn link_table(links: &[pb::LinkLatency]) -> String {
    let mut measured: Vec<_> = links.iter().filter_map(|link| Some((link, link.bandwidth?))).collect();
    measured.sort_by(|a, b| a.1.bps.total_cmp(&b.1.bps));
    let row = |(link, bandwidth): &(&pb::LinkLatency, pb::Bandwidth)| {
        let amount = format!(
            "{}{}",
            if bandwidth.at_least { "at least " } else { "" },
            weir_model::units::show_bandwidth(bandwidth.bps)
        );
        let [latency, age] =
            [link.latency_seconds, bandwidth.age_seconds.round()].map(weir_model::units::show_duration);
        vec![format!("{} -> {}", link.from, link.to), latency, amount, format!("{age} ago")]
    };
    let columns = header(&["LINK", "LATENCY", "BANDWIDTH", "MEASURED"]);
    match measured.is_empty() {
        true => String::new(),
        false => {
            format!("\n{}", table("", [columns].into_iter().chain(measured.iter().take(MOST_NODES).map(row))))
        }
    }
}

/// On a terminal, the lines that need attention get a colour.
fn painted(text: &str) -> String {
    let has_colour =
        std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty());
    let paint = |line: &str| {
        let has = |words: &[&str]| words.iter().any(|word| line.contains(word));
        match () {
            () if !has_colour => line.to_owned(),
            () if has(&[
                "LATE",
                "DEGRADED",
                "FAILED",
                "HALTED",
                "INCOMPLETE",
                "problem: ",
                "finding: ",
                " lost (",
                "  lost  ",
            ]) =>
            {
                format!("\x1b[31m{line}\x1b[0m")
            }
            () if has(&["warning: ", " disconnected "]) => format!("\x1b[33m{line}\x1b[0m"),
            () => line.to_owned(),
        }
    };
    text.trim_end().lines().map(|line| paint(&output::printable(line))).collect::<Vec<_>>().join("\n")
}

fn json(status: &pb::GetStatusResponse) -> Value {
    let link = |link: &pb::LinkLatency| {
        json!({"from": link.from, "to": link.to, "latency_ms": link.latency_seconds * 1e3,
            "bandwidth_bps": link.bandwidth.map(|own| own.bps),
            "bandwidth_is_at_least": link.bandwidth.map(|own| own.at_least),
            "bandwidth_age_s": link.bandwidth.map(|own| own.age_seconds),
        })
    };
    json!({
        "nodes": status.nodes.iter().map(node_json).collect::<Value>(),
        "pipelines": status.pipelines.iter().map(|status| Pipeline::new(status).json()).collect::<Value>(),
        "rollouts": status.rollouts.iter().map(rollout::json).collect::<Value>(),
        "links": status.links.iter().map(link).collect::<Value>(),
        "warnings": status.warnings,
        "leader": Some(&status.leader).filter(|leader| !leader.is_empty()),
    })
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

pub fn node_state(node: &pb::NodeStatus) -> String {
    word(node.state().as_str_name(), "NODE_STATE_")
}

fn node_row(node: &pb::NodeStatus) -> Vec<String> {
    let agent = node.agent.clone().unwrap_or_default();
    let cpu = shown(Some(agent.capacity_millicores.into()).filter(|cpu| *cpu > 0.0), |cpu| format!("{cpu}m"));
    let speed = shown(node.capacity.map(|capacity| capacity.speed), show_number);
    vec![node.name.clone(), node_state(node), agent.site.clone(), cpu, speed, describe_enforcement(&agent)]
}

pub fn node_json(node: &pb::NodeStatus) -> Value {
    let agent = node.agent.clone().unwrap_or_default();
    json!({
        "name": node.name,
        "state": node_state(node),
        "site": agent.site,
        "labels": node.labels,
        "certificate_expires_at": node.certificate_expires_at.map(|time| time.to_string()),
        "address": agent.address,
        "enforcement": enforcement(&agent),
        "enforcement_note": agent.enforcement_note,
        "connectors": agent.connectors,
        "capacity_millicores": Some(agent.capacity_millicores).filter(|cpu| *cpu > 0),
        "memory_bytes": node.capacity.map(|capacity| capacity.memory_bytes),
        "speed": node.capacity.map(|capacity| capacity.speed),
    })
}
