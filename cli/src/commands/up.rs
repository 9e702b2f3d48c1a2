//! `up`.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use serde_json::{Value, json};
use weir_model::units::parse_duration;

use super::status::{describe_enforcement, enforcement};
use crate::{
    common::output::{self, Outcome, Report},
    local::{self, LocalCluster},
};

#[derive(clap::Args)]
pub struct Args {
    /// A fleet file, whose links are emulated [default: edge-1 and edge-2, 20 ms from cloud-1]
    fleet: Option<PathBuf>,
    /// Where pipelines' relative paths start, and where Weir keeps its own files, under .weir
    #[arg(long, value_name = "DIR", default_value = "weir-data")]
    data_dir: PathBuf,
    /// The analyzer's address; all other ports are picked by the system
    #[arg(long, value_name = "ADDR", default_value = weir_mesh::default_address::ANALYZER)]
    listen: String,
    /// Another directory whose files pipelines may use
    #[arg(long, value_name = "DIR")]
    allow_path: Vec<PathBuf>,
    /// A directory of passwords, tokens and keys that pipelines may name but not read as data
    #[arg(long, value_name = "DIR")]
    secret_path: Vec<PathBuf>,
    /// A program that external operators may run, as their `command` names it; `*` allows any [default: none]
    #[arg(long, value_name = "PROGRAM")]
    allow_program: Vec<String>,
    /// A cgroup that pipelines may adopt, with all below it [default: none]
    #[arg(long, value_name = "DIR")]
    allow_cgroup: Vec<PathBuf>,
    /// A systemd unit that pipelines may adopt; `*` allows any [default: none]
    #[arg(long, value_name = "UNIT")]
    allow_unit: Vec<OsString>,
    /// A directory in which each agent listens on NODE.sock, for engines that call Weir, as Storm does
    #[arg(long, value_name = "DIR")]
    engine_sockets: Option<PathBuf>,
    /// How often the control loop decides
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5s")]
    interval: Duration,
    /// How long a node may be disconnected before it counts as lost
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1min")]
    lost_after: Duration,
    /// How the planner searches
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = weir_model::scenario::algorithm::NAMES.map(|(name, _)| name))]
    planner_algorithm: String,
    /// Allow listening in plaintext beyond loopback
    #[arg(long, env = "WEIR_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    insecure: bool,
}

impl Args {
    pub async fn run(self, as_json: bool) -> Outcome {
        let stop = weir_mesh::on_signal().map_err(anyhow::Error::from)?;
        let Args {
            fleet,
            data_dir,
            listen,
            allow_path,
            secret_path,
            allow_program,
            allow_cgroup,
            allow_unit,
            engine_sockets,
            interval,
            lost_after,
            insecure,
            planner_algorithm,
        } = self;
        let cgroups = allow_cgroup.into_iter().flat_map(|path| ["--allow-cgroup".into(), path.into()]);
        let units = allow_unit.into_iter().flat_map(|unit| ["--allow-unit".into(), unit]);
        let fleet = fleet.map_or(local::FleetFile::Text(local::DEFAULT_FLEET), local::FleetFile::Path);
        let options = local::Options {
            fleet,
            data_dir,
            listen,
            allow_path,
            secret_path,
            allow_program,
            agent_flags: cgroups.chain(units).collect(),
            engine_sockets,
            interval,
            lost_after,
            insecure,
            quiet: false,
            analyzer_flags: vec!["--planner-algorithm".into(), planner_algorithm.into()],
        };
        let cluster = LocalCluster::start(options).await?;

        let agents = || cluster.nodes.iter().flat_map(|node| &node.agent);
        if as_json {
            let nodes: Value = agents()
                .map(|agent| json!({"name": agent.name, "enforcement": enforcement(agent)}))
                .collect();
            let processes: Value = cluster.processes().map(|process| json!({"name": process.name, "pid": process.first_pid, "address": process.address})).collect();
            output::print(
                &json!({"server": cluster.server, "dashboard": cluster.dashboard(), "nodes": nodes, "processes": processes}).to_string(),
            );
        } else {
            let nodes = agents()
                .map(|agent| vec![agent.name.clone(), agent.site.clone(), describe_enforcement(agent)]);
            output::print(&format!(
                "Weir is up at {}, with emulated links between:\n{}The dashboard is at {}\nStop it with Ctrl-C.",
                cluster.server,
                output::table("  ", nodes),
                cluster.dashboard()
            ));
        }
        stop.cancelled().await;
        cluster.stop().await;
        Report::done(String::new(), Value::Null)
    }
}
