//! The whole system on one machine: a process for each service and each node, and emulated links.

mod emulator;
mod process;

use std::{ffi::OsString, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use weir_agent::cpu;
use weir_mesh::{DataDir, Usage, tls::TlsArgs};
use weir_model::{Problems, check_name, files::Document, scenario::fleet::Fleet};
use weir_proto::v1 as pb;

use crate::common::{client, output::Failure};
use emulator::Emulator;
use process::Process;

pub const DEFAULT_FLEET: &str = include_str!("default-fleet.yaml");
const ANY_PORT: &str = "127.0.0.1:0";
const READY_WAIT: Duration = Duration::from_secs(30);
/// Each is a process, and more are for its workers.
const MOST_NODES: usize = 256;

pub enum FleetFile {
    Path(PathBuf),
    Text(&'static str),
}

pub struct Options {
    pub fleet: FleetFile,
    pub data_dir: PathBuf,
    pub listen: String,
    pub allow_path: Vec<PathBuf>,
    pub secret_path: Vec<PathBuf>,
    pub allow_program: Vec<String>,
    /// Flags that every agent gets as they are.
    pub agent_flags: Vec<OsString>,
    pub analyzer_flags: Vec<OsString>,
    /// Where each agent makes its engine socket, as NODE.sock.
    pub engine_sockets: Option<PathBuf>,
    pub interval: Duration,
    pub lost_after: Duration,
    pub insecure: bool,
    /// Log only errors, unless `WEIR_LOG` says otherwise.
    pub quiet: bool,
}

pub struct LocalCluster {
    pub server: String,
    pub nodes: Vec<pb::NodeStatus>,
    pub emulator: Arc<Emulator>,
    /// In the order in which they stop: the analyzer undoes its moves while agents still listen.
    stages: [Vec<Process>; 3],
    /// With the names of the agents' cgroups in it.
    cgroup: Option<(cpu::Base, Vec<String>)>,
    own_files: DataDir,
}

fn arguments<const N: usize>(list: [&dyn AsRef<std::ffi::OsStr>; N]) -> Vec<OsString> {
    list.map(|argument| argument.as_ref().to_owned()).into()
}

fn read_fleet(file: &FleetFile) -> Result<Fleet, Failure> {
    let document = match file {
        FleetFile::Path(path) => Document::open(path)?,
        FleetFile::Text(text) => Document::parse("the built-in fleet", text)?,
    };
    let (fleet, mut problems) = (document.fleet()?, Problems::default());
    fleet
        .sites
        .iter()
        .enumerate()
        .for_each(|(index, site)| check_name(&format!("sites[{index}].name"), &site.name, &mut problems));
    fleet
        .nodes
        .iter()
        .enumerate()
        .for_each(|(index, node)| check_name(&format!("nodes[{index}].name"), &node.name, &mut problems));
    if fleet.nodes.len() > MOST_NODES {
        problems.add(
            "nodes",
            format!("one machine runs at most {MOST_NODES} nodes"),
            "use `weir plan` for a fleet of this size",
        );
    }
    Ok(problems.or(fleet).map_err(|problems| document.explain(problems))?)
}

impl LocalCluster {
    /// Returns once every node is ready. If it fails, nothing is left running.
    pub async fn start(options: Options) -> Result<LocalCluster, Failure> {
        let fleet = read_fleet(&options.fleet)?;
        let own_files = DataDir::claim(&options.data_dir.join(".weir"), "cluster")?;
        let emulator = Emulator::start(fleet).await?;
        // Claimed before any child exists: with version 2, only a process that is alone in its
        // cgroup can turn that into a parent of others. Without one, each agent says why.
        let cgroup = cpu::Base::claim(None).ok().map(|base| (base, Vec::new()));
        let mut cluster = LocalCluster {
            server: String::new(),
            nodes: Vec::new(),
            emulator,
            stages: Default::default(),
            cgroup,
            own_files,
        };
        let started = async {
            let monitor = cluster.start_services(&options).await?;
            cluster.start_agents(&options, &monitor).await?;
            cluster.wait_until_ready(options.insecure).await
        };
        match started.await {
            Ok(()) => Ok(cluster),
            Err(failure) => {
                cluster.stop().await;
                Err(failure)
            }
        }
    }

    /// Returns the monitor's address.
    async fn start_services(&mut self, options: &Options) -> anyhow::Result<String> {
        let fleet = match &options.fleet {
            FleetFile::Path(path) => path.clone(),
            FleetFile::Text(text) => {
                let path = self.own_files.path().join("fleet.yaml");
                weir_mesh::private::create(&path)
                    .and_then(|mut file| std::io::Write::write_all(&mut file, text.as_bytes()))
                    .with_context(|| format!("cannot write {}", path.display()))?;
                path
            }
        };
        let (data_dir, interval) =
            (self.own_files.path().join("analyzer"), format!("{}s", options.interval.as_secs_f64()));
        let mut analyzer =
            arguments([&"analyzer", &"--data-dir", &data_dir, &"--fleet", &fleet, &"--interval", &interval]);
        analyzer.extend(arguments([&"--lost-after", &format!("{}s", options.lost_after.as_secs_f64())]));
        analyzer.extend(options.insecure.then(|| "--insecure".into()));
        analyzer.extend(options.analyzer_flags.iter().cloned());
        for role in ["monitor", "planner", "tuner"] {
            let mut own = arguments([&role]);
            if role == "tuner" {
                own.extend(arguments([&"--data-dir", &self.own_files.path().join(role)]));
            }
            let process = Process::start(role, own, ANY_PORT, options.quiet).await?;
            analyzer.extend(arguments([&format!("--{role}"), &process.address]));
            self.stages[2].push(process);
        }
        let analyzer = Process::start("analyzer", analyzer, &options.listen, options.quiet).await?;
        let bound = analyzer.address.parse::<SocketAddr>();
        self.stages[0].push(analyzer);
        self.server = match bound? {
            any if any.ip().is_unspecified() => format!("localhost:{}", any.port()),
            address => address.to_string(),
        };
        Ok(self.stages[2][0].address.clone())
    }

    async fn start_agents(&mut self, options: &Options, monitor: &str) -> anyhow::Result<()> {
        let report_interval =
            format!("{}s", (options.interval / 2).min(Duration::from_secs(1)).as_secs_f64());
        let mut shared = arguments([
            &"agent",
            &"--analyzer",
            &self.server,
            &"--monitor",
            &monitor,
            &"--report-interval",
            &report_interval,
        ]);
        shared.extend(arguments([
            &"--peer-proxy",
            &self.emulator.address,
            &"--deny-path",
            &self.own_files.path(),
            &"--worker-user",
            &rustix::process::geteuid().as_raw().to_string(),
        ]));
        shared.extend(
            options.allow_program.iter().flat_map(|program| arguments([&"--allow-program", program])),
        );
        let allowed =
            [&options.data_dir].into_iter().chain(&options.allow_path).map(|path| ("--allow-path", path));
        for (flag, path) in allowed.chain(options.secret_path.iter().map(|path| ("--secret-path", path))) {
            let path = path
                .canonicalize()
                .map_err(|error| Usage(format!("cannot use {}: {error}", path.display())))?;
            shared.extend(arguments([&flag, &path]));
        }
        shared.extend(self.cgroup.iter().flat_map(|(base, _)| arguments([&"--cgroup-root", &base.path()])));
        shared.extend(options.insecure.then(|| "--insecure".into()));
        shared.extend(options.agent_flags.iter().cloned());

        let fleet = &self.emulator.fleet;
        for (index, node) in fleet.nodes.iter().enumerate() {
            let data_dir = self.own_files.path().join("agents").join(&node.name);
            self.cgroup
                .iter_mut()
                .for_each(|(_, groups)| groups.push(cpu::group_name(&node.name, &data_dir)));
            let (cores, memory) = (node.cores.to_string(), node.memory_bytes.max(1.0).to_string());
            let mut own = arguments([
                &"--name",
                &node.name,
                &"--site",
                &fleet.sites[node.site].name,
                &"--data-dir",
                &data_dir,
            ]);
            let socket =
                options.engine_sockets.iter().map(|directory| directory.join(format!("{}.sock", node.name)));
            own.extend(socket.flat_map(|path| arguments([&"--engine-socket", &path])));
            let all = [shared.clone(), own, arguments([&"--cores", &cores, &"--memory", &memory])].concat();
            let agent = Process::start(&node.name, all, ANY_PORT, options.quiet).await?;
            self.emulator.register(index, agent.address.clone());
            self.stages[1].push(agent);
        }
        Ok(())
    }

    async fn wait_until_ready(&mut self, insecure: bool) -> Result<(), Failure> {
        let mut client =
            client::Args { tls: TlsArgs { insecure, ..TlsArgs::default() }, ..Default::default() }
                .connect(&self.server)
                .await?;
        let ready = async {
            loop {
                self.nodes = client.get_status(pb::GetStatusRequest::default()).await?.into_inner().nodes;
                // The store may remember nodes of an earlier fleet.
                self.nodes.retain(|node| self.emulator.fleet.node(&node.name).is_some());
                if self.nodes.iter().all(|node| {
                    matches!(
                        node.state(),
                        pb::NodeState::Ready | pb::NodeState::Drained | pb::NodeState::Removed
                    )
                }) {
                    return Ok(());
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(READY_WAIT, ready)
            .await
            .unwrap_or(Err(Failure::Failed("not every agent attached to the analyzer".into())))
    }

    pub fn dashboard(&self) -> String {
        format!("http://{}/", self.server)
    }

    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.stages.iter().flatten()
    }

    pub async fn stop(self) {
        for stage in self.stages {
            let stopping: Vec<_> = stage.into_iter().map(Process::stop).collect();
            for process in stopping {
                let _ = process.await;
            }
        }
        // An agent removes its own, unless it was killed.
        self.cgroup.iter().for_each(|(base, groups)| groups.iter().for_each(|group| base.sweep(group)));
    }
}
