//! The agent: runs pipelines on a node, enforces their CPU limits and migrates their operators.

mod assigned;
mod capacity;
mod channels;
pub mod confinement;
mod control;
mod copies;
pub mod cpu;
mod dead_letters;
mod disk;
mod engines;
mod enrolment;
mod fetch;
mod limiter;
mod metrics;
mod move_spans;
mod node;
mod peers;
mod report;
mod rest;
mod router;
#[cfg(test)]
mod stored;
mod supervisor;
mod workers;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Context;
use confinement::Confinement;
use tonic::service::Routes;
use weir_mesh::{
    Dialer, Listener, MAX_MESSAGE_BYTES, Role, ServeArgs, Shutdown, Usage, default_address,
    file_store::{FileServer, FileStore},
    tls::TlsArgs,
};
use weir_model::{
    Problems, check_name,
    units::{CORES, SIZE, Unit, parse_duration},
};
use weir_operators::api::{host::Host, paths::PathPolicy};
use weir_proto::v1::{
    self as pb,
    file_service_server::{self, FileServiceServer},
    peer_service_server::{self, PeerServiceServer},
};
pub use weir_worker::process::run_if_asked as run_worker_if_asked;

use crate::{
    cpu::Enforcer,
    disk::Disk,
    enrolment::Enrolment,
    node::{Node, NodeDependencies, NodeSettings},
};

const MOST_UNSENT_SPANS: usize = 256;
const ALL_INTERFACES: &str = "0.0.0.0:7704";

/// Run pipelines on this machine
#[derive(clap::Parser)]
#[command(name = "weir-agent", version)]
pub struct Args {
    /// The node's name [default: the one in its certificate, or the host name]
    #[arg(long, env = "WEIR_NODE")]
    name: Option<String>,
    /// Join the fleet with a token from `weir node invite`, which also sets its name and site
    #[arg(long, value_name = "TOKEN", env = "WEIR_JOIN_TOKEN", hide_env_values = true)]
    join: Option<String>,
    /// The site that the node is at, unless it has joined or the fleet lists it
    #[arg(long, default_value = "default")]
    site: String,
    /// What the site is, unless the analyzer's fleet file says
    #[arg(long, value_parser = ["edge", "cloud"], default_value = "edge")]
    site_kind: String,
    /// The address that other agents connect to [default: 127.0.0.1:7704; once it has joined, 0.0.0.0:7704]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// How other agents reach that address [default: the address itself, or the one that faces the analyzer]
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// The analyzer's address, or those of several with commas between them
    #[arg(long, value_name = "ADDR", env = "WEIR_SERVER", default_value = default_address::ANALYZER)]
    analyzer: String,
    /// The monitor's address, or those of all its replicas [default: 127.0.0.1:7701; once it has joined, the one that the analyzer names]
    #[arg(long, value_name = "ADDR")]
    monitor: Option<String>,
    /// An HTTP CONNECT proxy to reach other agents through
    #[arg(long, value_name = "ADDR")]
    peer_proxy: Option<String>,
    /// Never pass events on between two other nodes that cannot reach each other
    #[arg(long, env = "WEIR_NO_RELAY", value_parser = clap::builder::BoolishValueParser::new())]
    no_relay: bool,
    /// Where the agent keeps its identity, its assignment, and checkpoints and spools
    #[arg(long, value_name = "DIR", default_value = "weir-data/agent")]
    data_dir: PathBuf,
    /// A directory whose files pipelines may use; relative paths start at the first [default: none]
    #[arg(long, value_name = "DIR")]
    allow_path: Vec<PathBuf>,
    /// A directory that pipelines may not use, even inside an allowed one
    #[arg(long, value_name = "DIR")]
    deny_path: Vec<PathBuf>,
    /// A directory of passwords, tokens and keys that pipelines may name but not read as data
    #[arg(long, value_name = "DIR")]
    secret_path: Vec<PathBuf>,
    /// A program that external operators may run, as their `command` names it; `*` allows any [default: none]
    #[arg(long, value_name = "PROGRAM")]
    allow_program: Vec<String>,
    /// The CPU to offer, such as 1.5 or 500m [default: all that the agent may use]
    #[arg(long, value_parser = |text: &str| positive(&CORES, text))]
    cores: Option<f64>,
    /// The memory to offer, such as 512MiB [default: all that the agent may use]
    #[arg(long, value_parser = |text: &str| positive(&SIZE, text))]
    memory: Option<f64>,
    /// The user that workers run as: a name, UID or UID:GID [default: nobody for root, else the agent's own]
    #[arg(long, value_name = "USER", env = "WEIR_WORKER_USER")]
    worker_user: Option<String>,
    /// The most memory that one worker may use [default: three quarters of all that the agent may]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| positive(&SIZE, text))]
    worker_memory: Option<f64>,
    /// A program that runs each worker's command in its own process, such as an emulator or a profiler
    #[arg(long, value_name = "PROGRAM")]
    worker_launcher: Option<PathBuf>,
    /// How to enforce CPU limits; `auto` takes a cgroup if there is one to be had
    #[arg(long, env = "WEIR_ENFORCEMENT", value_enum, default_value = "auto")]
    enforcement: cpu::Wanted,
    /// The cgroup to make workers' cgroups in [default: the agent's own]
    #[arg(long, value_name = "DIR")]
    cgroup_root: Option<PathBuf>,
    /// Never lend a worker spare CPU between the tuner's intervals
    #[arg(long)]
    no_lending: bool,
    /// How often to report to the monitor and probe links; what is idle gets every fortieth
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5s")]
    report_interval: Duration,
    #[command(flatten)]
    engines: engines::Args,
    #[command(flatten)]
    serve: ServeArgs,
}

fn positive(unit: &Unit, text: &str) -> Result<f64, String> {
    let value = unit.parse(text).map_err(|error| format!("{error}; {}", unit.fix()))?;
    if value > 0.0 && value.is_finite() { Ok(value) } else { Err("it must be above 0".to_owned()) }
}

pub fn main(args: Args) -> ExitCode {
    weir_mesh::run("weir-agent", &args.serve, |shutdown| serve(&args, shutdown))
}

async fn serve(args: &Args, shutdown: Shutdown) -> anyhow::Result<()> {
    let mut dialer = Dialer::new(&args.serve.tls)?;
    if dialer.tls.is_some() && args.join.is_some() {
        return Err(Usage("--join gets it a certificate, so it cannot go with --tls-dir".to_owned()).into());
    }
    let (disk, mut enrolment) = (Disk::open(&args.data_dir)?, None);
    if args.join.is_some() {
        check_before_joining(args, &disk, &dialer).await?;
    }
    if dialer.tls.is_none() {
        let opening = Enrolment::open(disk.path(), &args.analyzer, args.join.as_deref());
        let Some(opened) = shutdown.run_until_cancelled(opening).await else { return Ok(()) };
        enrolment = opened?;
        let tls_dir = enrolment.as_ref().map(|enrolment| enrolment.directory.clone());
        dialer = Dialer::new(&TlsArgs { tls_dir, ..args.serve.tls.clone() })?;
    }
    dialer.keepalive = Some(args.serve.keepalive());
    let name = node_name(args, &dialer)?;
    let site = dialer.tls.as_ref().and_then(|own| own.holder().enrolled_at).unwrap_or(args.site.clone());
    let mut problems = Problems::default();
    check_name("--name", &name, &mut problems);
    check_name("--site", &site, &mut problems);
    problems.or(()).map_err(|problems| Usage(problems.to_string()))?;
    let monitor = args.monitor.clone().or(enrolment.as_ref().map(Enrolment::monitor));
    let monitor = dialer.channel_to(Role::Monitor, monitor.as_deref().unwrap_or(default_address::MONITOR))?;
    let analyzer = dialer.channel_to(Role::Analyzer, &args.analyzer)?;
    let (listener, address) = listen(args, &dialer, enrolment.is_some()).await?;
    let key = dialer.tls.as_ref().map(|own| std::path::absolute(own.key_file())).transpose()?;
    let key_directories = key.as_deref().map(confinement::key_directories).transpose()?.unwrap_or_default();
    let confinement = confinement(args, key, key_directories)?;
    let host = host(args, &disk, &confinement)?;

    let enforcer =
        Enforcer::new(args.enforcement, args.cgroup_root.as_deref(), &cpu::group_name(&name, disk.path()))?;
    enforcer.limit_memory(confinement.shared_memory_bytes);
    let capacity = capacity::measure(args.cores, args.memory, enforcer.ceiling_millicores);
    let site_kind = if args.site_kind == "cloud" { pb::SiteKind::Cloud } else { pb::SiteKind::Edge };
    let hello = pb::AgentHello {
        id: disk.id.clone(),
        name: name.clone(),
        site,
        site_kind: site_kind.into(),
        address,
        capacity_millicores: capacity.millicores,
        lends: !args.no_lending,
        enforcement: enforcer.kind.into(),
        enforcement_note: enforcer.note.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        checkpoint_format: weir_proto::CHECKPOINT_FORMAT,
        loopback_id: loopback_id().unwrap_or_default(),
        connectors: weir_operators::CONNECTORS.iter().map(ToString::to_string).collect(),
        ..Default::default()
    };
    let interval = args.report_interval.max(Duration::from_millis(50));
    let peer_dialer = Dialer {
        proxy: args.peer_proxy.clone().map(|address| weir_mesh::Proxy { address, headers: Vec::new() }),
        ..dialer
    };
    weir_mesh::telemetry::recent::keep(MOST_UNSENT_SPANS);
    let settings = NodeSettings {
        name: name.clone(),
        report_interval: interval,
        capacity_millicores: capacity.millicores,
        lends: !args.no_lending,
        engines: args.engines.clone(),
        address: listener.address,
    };
    let node = Node::start(settings, NodeDependencies { disk, host, confinement, enforcer, peer_dialer })?;
    if let Some(path) = &args.engines.engine_socket {
        match engines::serve(&node.engines, path) {
            Ok(serving) => drop(node.tasks.spawn(serving)),
            Err(refusal) => {
                node.stop().await;
                return Err(refusal.into());
            }
        }
    }
    let scraped = node.clone();
    let listener = listener.with_readings(move |readings| scraped.read_metrics(readings));

    let peer_service = PeerServiceServer::new(peers::Service::new(node.peers.clone(), !args.no_relay))
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let holder = node.assigned.clone();
    let may_fetch = move |peer: &str, sha256: &str| holder.shares_file_with(peer, sha256);
    let files = FileServiceServer::new(FileServer { files: node.host().files.clone(), may_fetch });
    let routes = Routes::new(peer_service).add_service(files);
    let names = [peer_service_server::SERVICE_NAME, file_service_server::SERVICE_NAME];
    let is_busy = tokio::sync::watch::Sender::new(true);
    let steer = async {
        tokio::select! {
            () = shutdown.cancelled() => {}
            () = node.fetcher.run( analyzer.clone()) => {}
            () = control::follow(&node, analyzer, hello, &is_busy) => {}
            Some(()) = async { enrolment?.keep_renewing().await; None } => {}
            () = report::keep_reporting(&name, &node.workers, &node.peers, monitor, (capacity, interval), &is_busy) => {}
        }
        node.stop().await;
    };
    let serve = async {
        let _stop_with_the_server = shutdown.clone().drop_guard();
        listener.serve_routes(routes, &names, shutdown.clone()).await
    };
    tokio::join!(serve, steer).0
}

fn confinement(
    args: &Args,
    key: Option<PathBuf>,
    key_directories: Vec<PathBuf>,
) -> Result<Confinement, Usage> {
    let usual = capacity::installed_memory() / 4 * 3;
    let memory_bytes = args.worker_memory.map_or(usual, |bytes| bytes as u64);
    Ok(Confinement {
        user: confinement::user(args.worker_user.as_deref())?,
        key,
        key_directories,
        memory_bytes,
        shared_memory_bytes: memory_bytes.max(usual),
        launcher: args.worker_launcher.clone(),
        teams_began: Default::default(),
    })
}

/// A token works once, so all that can keep the agent from starting is tried before it is spent.
async fn check_before_joining(args: &Args, disk: &Disk, dialer: &Dialer) -> anyhow::Result<()> {
    let mut problems = Problems::default();
    args.name.iter().for_each(|name| check_name("--name", name, &mut problems));
    problems.or(()).map_err(|problems| Usage(problems.to_string()))?;
    args.monitor.iter().try_for_each(|monitor| {
        dialer.channel(monitor).map(drop).or_else(|_| Dialer::visit(monitor, None).map(drop))
    })?;
    host(args, disk, &confinement(args, None, vec![disk.path().join(enrolment::DIRECTORY)])?)?;
    let address = args.listen.as_deref().unwrap_or(ALL_INTERFACES);
    tokio::net::TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    if args.enforcement == cpu::Wanted::Cgroup {
        Enforcer::new(args.enforcement, args.cgroup_root.as_deref(), &cpu::group_name("trial", disk.path()))?
            .release();
    }
    if let Some(directory) = args.engines.engine_socket.as_ref().and_then(|socket| socket.parent()) {
        anyhow::ensure!(!directory.is_file(), "cannot make a socket in {}", directory.display());
    }
    Ok(())
}

/// Returns the listener and the address to advertise. A wildcard is resolved at each call to the analyzer.
async fn listen(args: &Args, dialer: &Dialer, has_joined: bool) -> anyhow::Result<(Listener, String)> {
    let default = if has_joined { ALL_INTERFACES } else { default_address::AGENT };
    let listener = Listener::bind(args.listen.as_deref().unwrap_or(default), dialer).await?;
    if args.advertise.is_none() && listener.address.ip().is_unspecified() && !has_joined {
        return Err(Usage(format!(
            "other agents cannot dial {}; add --advertise HOST:PORT",
            listener.address
        ))
        .into());
    }
    let address = args.advertise.clone().unwrap_or_else(|| listener.address.to_string());
    Ok((listener, address))
}

fn node_name(args: &Args, dialer: &Dialer) -> Result<String, Usage> {
    match (dialer.tls.as_ref().map(|own| &own.role), &args.name) {
        (None, name) => Ok(name.clone().or_else(sysinfo::System::host_name).unwrap_or_default()),
        (Some(Role::Agent(own)), name) if name.as_ref().is_none_or(|name| name == own) => Ok(own.clone()),
        (Some(role), name) => {
            let name = name.as_deref().unwrap_or("NAME");
            Err(Usage(format!(
                "its certificate is that of {role}; make one with `weir certs issue agent {name}`"
            )))
        }
    }
}

/// Names the running kernel and the network namespace within it.
fn loopback_id() -> std::io::Result<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/net")?.display()))
}

fn host(args: &Args, disk: &Disk, confinement: &Confinement) -> anyhow::Result<Host> {
    let resolve = |paths: &[PathBuf]| -> Result<Vec<PathBuf>, Usage> {
        let one = |path: &PathBuf| {
            path.canonicalize().map_err(|error| Usage(format!("cannot use {}: {error}", path.display())))
        };
        paths.iter().map(one).collect()
    };
    let secret_paths = resolve(&args.secret_path)?;
    let denied = [resolve(&args.deny_path)?, vec![disk.path().to_owned()], secret_paths.clone()].concat();
    let (allowed, files) = (resolve(&args.allow_path)?, disk.path().join("files"));
    for closed in &confinement.key_directories {
        let overlaps = |open: &&PathBuf| open.starts_with(closed) || closed.starts_with(open);
        if let Some(open) = allowed.iter().chain(&secret_paths).find(overlaps) {
            let (open, closed) = (open.display(), closed.display());
            return Err(Usage(format!(
                "pipelines may use {open}, and the agent's key is in {closed}; keep the two apart"
            ))
            .into());
        }
    }
    let store = FileStore {
        directory: files.clone(),
        takes_files: false,
        owner: confinement.user.as_ref().map(|user| (user.uid, user.gid)),
    };
    let files = store.open().with_context(|| format!("cannot make {}", files.display()))?;
    Ok(Host {
        paths: PathPolicy { allowed, denied },
        secret_paths,
        programs: args.allow_program.clone(),
        closed_to_programs: vec![disk.path().to_owned()],
        insecure: args.serve.tls.insecure,
        files,
        ..Host::default()
    })
}
