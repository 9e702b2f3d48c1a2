//! The analyzer runs the control loop (monitor, analyze, plan, execute) and keeps the record of decisions.
//!
//! [`weir_control`] makes the decisions.
//! `act` carries them out by storing desired state, which agents follow.

mod act;
mod api;
mod cluster;
mod store;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use api::enrolment::{CertificateIssuer, Enrolment};
use cluster::{revocations::RevocationList, services::Services};
pub use store::backup;
use tonic::service::Routes;
use weir_control::{policy::budget::MoveBudget, rollout::declare};
use weir_mesh::{
    DataDir, MAX_MESSAGE_BYTES, ServeArgs, Shutdown, Usage, default_address, file_store::FileServer,
};
use weir_model::{
    files::Document,
    units::{parse_duration, parse_lifetime},
};
use weir_operators::CATALOG;
use weir_proto::v1::{
    self as pb,
    analyzer_service_server::{self, AnalyzerServiceServer},
    control_service_server::{self, ControlServiceServer},
    enrolment_service_server::{self, EnrolmentServiceServer},
    file_service_server::{self, FileServiceServer},
};

use crate::{
    act::executor::Executor,
    api::decisions::DecisionLog,
    cluster::{database::Database, desired::DesiredState, journal::Journal},
    store::Store,
};

/// After a signal, changes in progress get this long to finish or be undone.
const SETTLE_WAIT: Duration = Duration::from_secs(6);

/// An enrolment request is kept small, since strangers may send one.
const LARGEST_ENROLMENT: usize = 16 << 10;

/// Run the control loop and keep the record
#[derive(clap::Parser, Debug)]
#[command(name = "weir-analyzer", version)]
pub struct Args {
    /// The address that clients and agents connect to
    #[arg(long, value_name = "ADDR", default_value = default_address::ANALYZER)]
    listen: String,
    /// Where pipelines, assignments and decisions are stored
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
    /// The monitor's address
    #[arg(long, value_name = "ADDR", default_value = default_address::MONITOR)]
    monitor: String,
    /// The planner's address
    #[arg(long, value_name = "ADDR", default_value = default_address::PLANNER)]
    planner: String,
    /// The tuner's address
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
    /// How long decisions are kept
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "30d")]
    keep_decisions: Duration,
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

/// Sends the revoked keys each interval, since the monitor keeps them in memory and may have been restarted.
async fn keep_revoking(desired: &DesiredState, services: &Services) {
    loop {
        services.revoke(&desired.state().access).await;
        tokio::time::sleep(services.interval).await;
    }
}

fn open_store(path: &Path) -> anyhow::Result<(Arc<DesiredState>, Arc<Journal>)> {
    let mut store = Store::open(path)?;
    store.begin_run()?;
    store.show_drafts(Duration::ZERO)?;
    let (state, database) = (store.load(CATALOG)?, Arc::new(Database::new(store)));
    Ok((DesiredState::new(state, database.clone()).into(), Journal::open(database)?.into()))
}

/// Makes a stored state ready for this run.
fn take_up(
    executor: &Arc<Executor>,
    services: &Services,
    fleet: Option<(Document, pb::Fleet)>,
) -> anyhow::Result<()> {
    let (document, file) = fleet.unzip();
    let mut state = weir_control::state::State::clone(&executor.desired.state());
    services.revocation_list.iter().try_for_each(|list| list.add_to(&mut state))?;
    if let Err(problems) = declare::start(&mut state, file) {
        return Err(Usage(
            document.map_or(problems.to_string(), |document| document.explain(problems).to_string()),
        )
        .into());
    }
    executor.desired.commit(|stored| {
        *stored = weir_control::state::State { generation: stored.generation, ..state };
        Ok(())
    })?;
    Ok(act::migrate::recover(executor)?)
}

async fn serve(args: &Args, shutdown: Shutdown) -> anyhow::Result<()> {
    let read = |path| {
        Document::open(path).and_then(|document| document.fleet_message().map(|file| (document, file)))
    };
    let fleet = args.fleet.as_deref().map(read).transpose().map_err(|error| Usage(error.to_string()))?;
    let dialer = args.serve.dialer()?;
    weir_mesh::telemetry::recent::keep(crate::cluster::traces::MOST_WAITING_SPANS);
    crate::cluster::counters::start_counting();
    let directory = DataDir::claim(&args.data_dir, "analyzer")?;
    let listener = args.serve.bind(&args.listen).await?.with_visitors(args.ca_dir.is_some());
    let monitor = args.advertise_monitor.as_ref().unwrap_or(&args.monitor);
    let open = |ca_dir| {
        CertificateIssuer::open(ca_dir, listener.tls.clone(), args.certificate_lifetime, monitor.clone())
            .map(Arc::new)
    };
    let issuer = args.ca_dir.as_deref().map(open).transpose()?;
    let services = Services {
        tls: listener.tls.clone(),
        revocation_list: args.ca_dir.as_deref().map(RevocationList::beside),
        monitor: dialer.channel(&args.monitor)?,
        planner: dialer.channel(&args.planner)?,
        tuner: dialer.channel(&args.tuner)?,
        warnings: Default::default(),
        interval: args.interval.max(Duration::from_millis(100)),
    };
    let files = store::files(directory.path()).open()?;
    let (desired, journal) = open_store(&directory.path().join(store::FILE))?;
    let budget = MoveBudget::new(args.moves_per_minute);
    let executor =
        Arc::new(Executor::new(desired.clone(), journal.clone(), files.clone(), budget, shutdown.clone()));
    take_up(&executor, &services, fleet)?;
    listener.tls.iter().for_each(|own| own.revoke(executor.desired.state().access.revoked_keys()));

    let api = api::Api {
        executor: executor.clone(),
        services: services.clone(),
        decisions: DecisionLog {
            journal: journal.clone(),
            desired: desired.clone(),
            shutdown: shutdown.clone(),
        },
        tails: Arc::default(),
        data_dir: directory.path().to_owned(),
        issuer: issuer.clone(),
    };
    let (scraped, tails) = (api.clone(), api.tails.clone());
    let listener = listener.with_pages(crate::api::dashboard::pages(api.clone()));
    let listener = listener.with_readings(move |readings| crate::api::metrics::read(&scraped, readings));
    let api = AnalyzerServiceServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES);
    // Agents stay attached during shutdown, to hear of the moves that it undoes.
    let detach_agents = Shutdown::new();
    let control = ControlServiceServer::new(crate::api::agents::Control {
        executor: executor.clone(),
        tails,
        detach: detach_agents.clone(),
    });
    let routes = Routes::new(api).add_service(control.max_decoding_message_size(MAX_MESSAGE_BYTES));
    let shared = desired.clone();
    let may_fetch = move |node: &str, sha256: &str| {
        shared.state().deployments.values().any(|deployment| deployment.needs_file_on(&node.into(), sha256))
    };
    let routes = routes.add_service(FileServiceServer::new(FileServer { files, may_fetch }));
    let enrolment = EnrolmentServiceServer::new(Enrolment { desired, issuer, attempts: Default::default() });
    let routes = routes.add_service(enrolment.max_decoding_message_size(LARGEST_ENROLMENT));
    let names = [
        analyzer_service_server::SERVICE_NAME,
        control_service_server::SERVICE_NAME,
        file_service_server::SERVICE_NAME,
        enrolment_service_server::SERVICE_NAME,
    ];
    let steer = async {
        tokio::select! {
            () = shutdown.cancelled() => {}
            () = crate::act::control_loop::run(&executor, services.clone()) => {}
            () = act::rollouts::keep_rolling(&executor, &services) => {}
            () = keep_revoking(&executor.desired, &services) => {}
            () = act::engines::keep_following(executor.cluster()) => {}
            () = act::failover::watch(&executor, args.lost_after) => {}
            () = journal.keep_gathering() => {}
            () = executor.keep_retrying() => {}
            () = journal.keep_pruning( args.keep_decisions) => {}
        }

        let _ = tokio::time::timeout(SETTLE_WAIT, executor.wait_for_changes()).await;
        let _ = journal.gather_spans();
        detach_agents.cancel();
    };
    let serve = async {
        let _stop_with_the_server = shutdown.clone().drop_guard();
        listener.serve_routes(routes, &names, shutdown.clone()).await
    };
    tokio::join!(serve, steer).0
}
