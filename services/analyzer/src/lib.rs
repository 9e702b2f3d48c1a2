//! The analyzer runs the control loop (monitor, analyze, plan, execute) and keeps the record of decisions.
//!
//! [`weir_control`] makes the decisions.
//! `act` carries them out by storing desired state, which agents follow.
//! `lead` picks the one analyzer that does so, and has the others pass their calls on to it.

mod act;
mod api;
mod cluster;
mod lead;
mod store;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use api::{
    enrolment::CertificateIssuer,
    provider::{self, Provider},
};
use cluster::{revocations::RevocationList, services::Services, tuners::Tuners};
use lead::{Seats, Setting, election, front};
pub use store::backup;
use store::{Store, postgres::Server};
use weir_mesh::{DataDir, Role, ServeArgs, Shutdown, Usage, default_address};
use weir_model::{
    files::Document,
    units::{parse_duration, parse_lifetime},
};
use weir_proto::v1 as pb;

/// Run the control loop and keep the record
#[derive(clap::Parser, Debug)]
#[command(name = "weir-analyzer", version)]
pub struct Args {
    /// The address that clients and agents connect to
    #[arg(long, value_name = "ADDR", default_value = default_address::ANALYZER)]
    listen: String,
    /// How other analyzers reach that address [default: the address itself]
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// A PostgreSQL database that any number of analyzers share, as postgres://… [default: SQLite, in --data-dir]
    #[arg(long, value_name = "URL", env = "WEIR_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Where pipelines, assignments and decisions are stored; with --store, only a cache of carried files
    #[arg(long, value_name = "DIR", default_value = "weir-data/analyzer")]
    data_dir: PathBuf,
    /// A fleet file, applied at start as far as it has changed since the last
    #[arg(long, value_name = "FILE")]
    fleet: Option<PathBuf>,
    /// The authority from `weir certs init`, with which it enrols nodes and renews their certificates
    #[arg(long, value_name = "DIR")]
    ca_dir: Option<PathBuf>,
    /// How long an enrolled node's certificate lasts; its agent renews it after about half of that
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime, default_value = "30d", requires = "ca_dir")]
    certificate_lifetime: Duration,
    /// Where enrolled nodes find the monitor [default: --monitor, with a loopback host meaning the analyzer's]
    #[arg(long, value_name = "ADDR", requires = "ca_dir")]
    advertise_monitor: Option<String>,
    /// The monitor's address, or those of its replicas with commas between them
    #[arg(long, value_name = "ADDR", default_value = default_address::MONITOR)]
    monitor: String,
    /// The planner's address, or those of its replicas
    #[arg(long, value_name = "ADDR", default_value = default_address::PLANNER)]
    planner: String,
    /// The tuner's address, or those of its replicas
    #[arg(long, value_name = "ADDR", default_value = default_address::TUNER)]
    tuner: String,
    /// How often to decide; keep it at twice the agents' report interval or more
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "15s")]
    interval: Duration,
    /// How long a node may be disconnected before it counts as lost
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1min")]
    lost_after: Duration,
    /// How many operators Weir may move in a minute of its own accord, in the whole fleet
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), default_value_t = 30)]
    moves_per_minute: u32,
    /// How the planner searches: auto, annealing, mcts, mcts-uct, tdts-sarsa, cloud-only or tcep
    #[arg(long, value_name = "NAME", value_parser = weir_model::scenario::algorithm::parse, default_value = "auto")]
    planner_algorithm: pb::Algorithm,
    /// How long decisions and savings are kept
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "30d")]
    keep_decisions: Duration,
    /// How long the audit log is kept
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime, default_value = "400d")]
    keep_audit: Duration,
    #[command(flatten)]
    provider: provider::Args,
    #[command(flatten)]
    serve: ServeArgs,
}

pub fn main(args: Args) -> ExitCode {
    weir_mesh::run("weir-analyzer", &args.serve, |shutdown| serve(&args, shutdown))
}

/// Reads a decision and its inputs from a data directory, its database or a backup, with no analyzer running.
pub fn read_decision(
    store: &Path,
    id: u64,
) -> anyhow::Result<Option<(pb::Decision, Option<pb::DecisionInputs>)>> {
    let store = Store::open_record(store)?;
    store.decision(id)?.map(|decision| Ok((decision, store.inputs(id)?))).transpose()
}

async fn serve(args: &Args, shutdown: Shutdown) -> anyhow::Result<()> {
    let read = |path| {
        Document::open(path).and_then(|document| document.fleet_message().map(|file| (document, file)))
    };
    let fleet = args.fleet.as_deref().map(read).transpose().map_err(|error| Usage(error.to_string()))?;
    let (dialer, server) =
        (args.serve.dialer(Role::Analyzer)?, args.store.as_deref().map(Server::parse).transpose()?);
    weir_mesh::telemetry::recent::keep(cluster::traces::MOST_WAITING_SPANS);
    cluster::counters::start_counting();
    let directory = DataDir::claim(&args.data_dir, "analyzer")?;
    let listener = weir_mesh::Listener::bind(&args.listen, &dialer).await?;
    if server.is_some() && args.advertise.is_none() && listener.address.ip().is_unspecified() {
        return Err(Usage(format!(
            "other analyzers cannot dial {}; add --advertise HOST:PORT",
            listener.address
        ))
        .into());
    }
    args.advertise.iter().try_for_each(|address| dialer.channel(address).map(drop))?;
    let monitor = args.advertise_monitor.as_ref().unwrap_or(&args.monitor);
    let open = |ca_dir| {
        CertificateIssuer::open(ca_dir, listener.tls.clone(), args.certificate_lifetime, monitor.clone())
            .map(Arc::new)
    };
    let setting = Setting {
        address: args.advertise.clone().unwrap_or_else(|| listener.address.to_string()),
        data_dir: directory.path().to_owned(),
        server: server.map(Arc::new),
        issuer: args.ca_dir.as_deref().map(open).transpose()?,
        provider: Provider::new(&args.provider, dialer.tls.is_some())?.map(Arc::new),
        services: Services {
            tls: listener.tls.clone(),
            revocation_list: args.ca_dir.as_deref().map(RevocationList::beside),
            monitor: dialer.channel_to(Role::Monitor, &args.monitor)?,
            planner: dialer.channel_to(Role::Planner, &args.planner)?,
            tuners: Tuners::new(dialer.channel_to(Role::Tuner, &args.tuner)?),
            warnings: Default::default(),
            interval: args.interval.max(Duration::from_millis(100)),
        },
        dialer,
        shutdown: shutdown.clone(),
    };
    let (setting, seats) = (Arc::new(setting), Seats::default());
    let analyzer = election::Analyzer { args, fleet: fleet.as_ref(), setting: &setting, seats: &seats };
    let first_term = analyzer.prepare()?;
    // It has a task of its own, since the election blocks its task while the store hangs.
    let (served, stop_with_the_server) = ((setting.clone(), seats.clone()), shutdown.clone().drop_guard());
    let serve = tokio::spawn(async move {
        let _stop = stop_with_the_server;
        front::serve(listener, &served.0, &served.1).await
    });
    let lead = async {
        let _stop_on_failure = shutdown.clone().drop_guard();
        analyzer.run(first_term).await
    };
    let (served, led) = tokio::join!(serve, lead);
    led.and(served?)
}
