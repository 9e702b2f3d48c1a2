//! Services and agents that are started one by one, as in production, and stay down until a test starts them again.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
    ops::Deref,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{
    Postgres, Process, Workspace, binary, eventually, free_port, is_running, program_after,
    wan::{CONTROL, Wan},
    weir,
};

pub const SERVICES: [&str; 4] = ["monitor", "planner", "tuner", "analyzer"];
pub const ANALYZERS: [&str; 2] = [CONTROL, "analyzer2"];
pub const NODES: [&str; 4] = ["edge-1", "edge-2", "cloud-1", "cloud-2"];

pub struct Fleet {
    processes: BTreeMap<String, Process>,
    pub workspace: Workspace,
    pub wan: Wan,
    pub addresses: BTreeMap<String, String>,
    /// By process: the words before `weir`, and after.
    pub commands: BTreeMap<String, (Vec<String>, String)>,
    /// These nodes run a `weir-agent` of another build.
    pub other_agents: BTreeMap<String, PathBuf>,
    pub postgres: Option<Postgres>,
    /// Every process gets these variables.
    pub variables: BTreeMap<&'static str, &'static str>,
    /// Data directories, certificates and logs, apart from the files of pipelines.
    own: tempfile::TempDir,
}

impl Fleet {
    /// On loopback, with links that can be cut. Nothing is started.
    pub fn new() -> Fleet {
        let mut fleet = Fleet::at(|_| format!("127.0.0.1:{}", free_port()));
        let (proxy, analyzer) = (fleet.wan.proxy(), fleet.addresses["analyzer"].clone());
        for node in NODES {
            let (relay, flags) =
                (fleet.wan.relay(node, &analyzer), &mut fleet.commands.get_mut(node).unwrap().1);
            *flags = format!("{} --peer-proxy {proxy}", flags.replace(&analyzer, &relay));
        }
        fleet
    }

    /// All of it, started.
    pub fn running(analyzer_flags: &str) -> Fleet {
        let mut fleet = Fleet::new();
        fleet.add_flags("analyzer", analyzer_flags);
        fleet.start_all();
        fleet
    }

    pub fn at(address: impl Fn(&str) -> String) -> Fleet {
        let addresses: BTreeMap<_, _> =
            SERVICES.iter().chain(&NODES).map(|name| (name.to_string(), address(name))).collect();
        let [monitor, planner, tuner, analyzer] = SERVICES.map(|name| addresses[name].clone());
        let (workspace, own) =
            (Workspace { server: analyzer.clone(), ..Workspace::new() }, tempfile::tempdir().unwrap());
        // Under root, workers are nobody.
        for (directory, mode) in [(workspace.directory.path(), 0o777), (own.path(), 0o755)] {
            fs::set_permissions(directory, fs::Permissions::from_mode(mode)).unwrap();
        }
        let command = |(name, address): (&String, &String)| {
            let role = match name.split_once('-') {
                Some((site, _)) => format!(
                    "agent --name {name} --site {site} --site-kind {site} --data-dir {name} --analyzer {analyzer} --monitor {monitor} \
                     --report-interval 250ms --allow-path {}",
                    workspace.directory.path().display()
                ),
                None if name == "analyzer" => format!(
                    "analyzer --data-dir store --monitor {monitor} --planner {planner} --tuner {tuner} --interval 1s"
                ),
                None => name.clone(),
            };
            (name.clone(), (Vec::new(), format!("{role} --listen {address}")))
        };
        let commands = addresses.iter().map(command).collect();
        let (processes, other_agents, wan) = Default::default();
        // A link that a test has cut is to stay cut.
        let variables = [("WEIR_NO_RELAY", "true")].into();
        Fleet { processes, workspace, wan, addresses, commands, other_agents, own, postgres: None, variables }
    }

    /// Adds another replica of a service, such as `tuner2`, and tells those who call it. Do it before `use_tls`.
    pub fn replicate(&mut self, service: &str, name: &str) {
        let (first, own) = (self.addresses[service].clone(), format!("127.0.0.1:{}", free_port()));
        let flag = format!("--{service} ");
        for (caller, (_, flags)) in self.commands.iter_mut() {
            let reached = if service == CONTROL && NODES.contains(&&**caller) {
                self.wan.relay(caller, &own)
            } else {
                own.clone()
            };
            if let Some(list) = flags.split_once(&flag).and_then(|(_, rest)| rest.split(' ').next()) {
                *flags = flags.replace(&format!("{flag}{list}"), &format!("{flag}{list},{reached}"));
            }
        }
        let flags = self.commands[service]
            .1
            .replace(&first, &own)
            .replace("--data-dir store", &format!("--data-dir {name}"));
        self.commands.insert(name.into(), (Vec::new(), flags));
        if service == CONTROL {
            self.workspace.server += &format!(",{own}");
        }
        self.addresses.insert(name.into(), own);
    }

    /// Puts two analyzers on a PostgreSQL server. Returns false after saying that the test is skipped.
    pub fn use_postgres(&mut self) -> bool {
        self.postgres = Postgres::start(Some(free_port()));
        let Some(url) = self.postgres.as_ref().map(Postgres::url) else { return false };
        self.add_flags(CONTROL, &format!("--store {url}"));
        self.replicate(CONTROL, ANALYZERS[1]);
        true
    }

    /// Waits until an analyzer leads, and returns it and the other.
    pub fn leader(&self) -> [&'static str; 2] {
        let leader =
            eventually("one leads", || self.weir(&["status"]).json["leader"].as_str().map(str::to_owned));
        if leader == self.addresses[CONTROL] { ANALYZERS } else { [ANALYZERS[1], CONTROL] }
    }

    /// Returns a client that knows only this analyzer.
    pub fn client_of(&self, analyzer: &str) -> Workspace {
        Workspace { server: self.addresses[analyzer].clone(), ..self.workspace.clone() }
    }

    pub fn add_flags(&mut self, name: &str, flags: &str) {
        self.commands.get_mut(name).unwrap().1 += &format!(" {flags}");
    }

    pub fn own(&self, name: &str) -> PathBuf {
        self.own.path().join(name)
    }

    /// Returns the identity's directory. Flags may follow the role.
    pub fn issue(&self, role: &str, name: &str) -> PathBuf {
        let words: Vec<&str> = ["certs", "issue"].into_iter().chain(role.split(' ')).chain([name]).collect();
        weir(&[&words[..], &["--dir", self.own("ca").to_str().unwrap()]].concat()).ok();
        self.own("ca").join(name)
    }

    pub fn use_tls(&mut self) {
        weir(&["certs", "init", "--dir", self.own("ca").to_str().unwrap()]).ok();
        for (name, (_, flags)) in self.commands.clone() {
            // An agent of the first release knows only the role that all services share.
            let role = flags.split(' ').next().filter(|own| *own == "agent" || self.other_agents.is_empty());
            self.add_flags(
                &name,
                &format!("--tls-dir {}", self.issue(role.unwrap_or("service"), &name).display()),
            );
        }
        self.workspace.identity = Some(self.issue("admin", "ops"));
    }

    pub fn command(&self, name: &str) -> Command {
        let (before, after) = &self.commands[name];
        let other = self.other_agents.get(name);
        let mut command = program_after(before, other.map_or(binary("weir"), PathBuf::as_path));
        command
            .args(after.split_whitespace().skip(other.iter().len()))
            .current_dir(self.own.path())
            .env_remove("WEIR_WORKER_USER");
        // An agent that is killed for good would leave its cgroup behind.
        command.env("WEIR_ENFORCEMENT", "cooperative").env("NO_COLOR", "1").envs(&self.variables);
        command
    }

    /// Returns once it listens.
    pub fn start(&mut self, name: &str) {
        let log =
            fs::File::options().create(true).append(true).open(self.own(&format!("{name}.log"))).unwrap();
        let mut process = Process::spawn(self.command(name).stderr(log));
        let ready = BufReader::new(process.0.stdout.take().unwrap()).lines().next();
        assert!(ready.is_some(), "{name} did not start");
        assert!(self.processes.insert(name.into(), process).is_none());
    }

    pub fn start_all(&mut self) {
        let replicas = self.commands.keys().filter(|name| name.ends_with("r2")).cloned();
        for name in replicas.chain(SERVICES.into_iter().chain(NODES).map(str::to_owned)).collect::<Vec<_>>() {
            if !self.processes.contains_key(&name) {
                self.start(&name);
            }
        }
        NODES.into_iter().for_each(|node| self.wait_for_state(node, "ready"));
    }

    pub fn log(&self, name: &str) -> String {
        fs::read_to_string(self.own(&format!("{name}.log"))).unwrap_or_default()
    }

    pub fn pid(&self, name: &str) -> u32 {
        self.processes[name].0.id()
    }

    pub fn workers(&self, node: &str) -> Vec<u64> {
        let (mut system, agent) = (sysinfo::System::new(), sysinfo::Pid::from_u32(self.pid(node)));
        system.refresh_processes_specifics(
            sysinfo::ProcessesToUpdate::All,
            true,
            sysinfo::ProcessRefreshKind::nothing().without_tasks(),
        );
        let children = system.processes().values().filter(|process| process.parent() == Some(agent));
        children.map(|process| process.pid().as_u32().into()).collect()
    }

    /// With `Signal::KILL`, an agent's workers are left to find out.
    pub fn end(&mut self, name: &str, signal: Signal) {
        self.processes.remove(name).unwrap().end(signal);
    }

    /// Kills a process and its workers at once. What they have written and not synced is still there.
    pub fn crash(&mut self, name: &str) {
        super::signal(self.pid(name).into(), Signal::STOP);
        let workers = self.kill_workers(name);
        self.end(name, Signal::KILL);
        eventually("its workers are gone", || workers.iter().all(|pid| !is_running(*pid)).then_some(()));
    }

    pub fn kill_workers(&self, node: &str) -> Vec<u64> {
        let workers = self.workers(node);
        workers.iter().for_each(|pid| _ = kill_process(Pid::from_raw(*pid as i32).unwrap(), Signal::KILL));
        workers
    }

    /// Stops an agent and its workers for a while, as a machine that hangs.
    pub fn freeze(&self, node: &str, meanwhile: impl FnOnce()) {
        let processes = [vec![self.pid(node).into()], self.workers(node)].concat();
        processes.iter().for_each(|pid| super::signal(*pid, Signal::STOP));
        meanwhile();
        processes.iter().for_each(|pid| super::signal(*pid, Signal::CONT));
    }

    /// Makes the sites `a` and `b` shops, with edge-1 and edge-2. Each has an empty file SITE.jsonl.
    pub fn declare_shops(&self) {
        let sites = "sites: [{name: a, kind: edge, labels: {kind: shop}}, {name: b, kind: edge, labels: {kind: shop}}, {name: hub, kind: cloud}]
nodes: [{name: edge-1, site: a}, {name: edge-2, site: b}, {name: cloud-1, site: hub}, {name: cloud-2, site: hub}]";
        self.weir(&["apply", &self.write("sites.yaml", sites)]).ok();
        ["a.jsonl", "b.jsonl"].into_iter().for_each(|name| self.append(name, ""));
    }

    pub fn state_of(&self, node: &str) -> Value {
        let status = self.weir(&["status"]).json;
        let found = status["nodes"].as_array().into_iter().flatten().find(|found| found["name"] == node);
        found.map(|found| found["state"].clone()).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_state(&self, node: &str, state: &str) {
        eventually(&format!("{node} is {state}"), || (self.state_of(node) == state).then_some(()));
    }
}

impl Deref for Fleet {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.wan.heal(None);
        // One that a test has frozen could not end.
        self.processes
            .values()
            .for_each(|process| _ = kill_process(Pid::from_child(&process.0), Signal::CONT));
        self.postgres.iter().for_each(|postgres| postgres.signal(Signal::CONT));
        if std::thread::panicking() {
            for name in self.commands.keys() {
                let log = self.log(name);
                let lines: Vec<&str> = log.lines().collect();
                eprintln!("--- {name}\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
            }
            eprintln!("{}", self.weir(&["status"]).json["pipelines"]);
        }
    }
}
