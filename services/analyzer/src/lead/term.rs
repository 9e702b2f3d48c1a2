//! Loads the stored state and runs the control loop on it, for as long as this analyzer leads.

use std::{sync::Arc, time::Duration};

use tokio::task::JoinSet;
use tonic::service::Routes;
use weir_control::{policy::budget::MoveBudget, rollout::declare, state::State};
use weir_mesh::{MAX_MESSAGE_BYTES, Shutdown, Usage};
use weir_operators::CATALOG;
use weir_proto::v1::{
    access_service_server::AccessServiceServer, analyzer_service_server::AnalyzerServiceServer,
    enrolment_service_server::EnrolmentServiceServer, file_service_server::FileServiceServer,
};

use super::election::Analyzer;
use crate::{
    act::{self, executor::Executor},
    api::{Api, dashboard, decisions::DecisionLog, enrolment::Enrolment},
    cluster::{
        database::Database,
        desired::DesiredState,
        files::{self, Files},
        history::History,
        journal::Journal,
        ledger::Ledger,
    },
    store::{
        self, Store,
        postgres::{Fence, Holder},
    },
};

/// After a signal, changes in progress get this long to finish or be undone.
const SETTLE_WAIT: Duration = Duration::from_secs(6);
/// Strangers may enrol and sign in, so those requests are kept small.
const LARGEST_FROM_STRANGERS: usize = 64 << 10;

pub struct Term {
    /// It is absent with SQLite.
    pub holder: Option<Holder>,
    pub api: Api,
    pub calls: Routes,
    pub pages: axum::Router,
    /// Agents stay attached until this is cancelled, to hear of the moves that a shutdown undoes.
    pub detach: Shutdown,
    /// Until then, a user's call waits for the agents to find their new leader.
    pub began: tokio::time::Instant,
}

impl Term {
    /// Once `lost` is cancelled, the term can write nothing.
    pub fn begin(analyzer: &Analyzer, holder: Option<Holder>, lost: Shutdown) -> anyhow::Result<Arc<Term>> {
        let Analyzer { args, setting, .. } = *analyzer;
        let shared = setting.server.as_ref().zip(holder.as_ref());
        let connect =
            || shared.map(|(server, own)| Store::on(server, Fence { term: own.term, lost: lost.clone() }));
        let files = Files {
            local: store::files(&setting.data_dir).open()?,
            shared: connect().map(|store| Database::new(store).into()),
        };
        let mut store = connect().map_or_else(|| Store::open(&setting.data_dir.join(store::FILE)), Ok)?;
        store.begin_run()?;
        store.show_drafts(Duration::ZERO)?;
        let (state, database) = (store.load(CATALOG)?, Arc::new(Database::new(store)));
        let (desired, journal) = (
            Arc::new(DesiredState::new(state, database.clone())),
            Arc::new(Journal::open(database.clone())?),
        );
        let executor = Arc::new(Executor::new(
            desired.clone(),
            journal.clone(),
            Ledger::open(database.clone(), args.keep_decisions)?,
            History::new(database, setting.services.interval),
            files.clone(),
            MoveBudget::new(args.moves_per_minute),
            lost.child_token(),
        ));
        take_up(analyzer, &executor)?;
        setting.services.tls.iter().for_each(|own| own.revoke(desired.state().access.revoked_keys()));
        let api = Api {
            decisions: DecisionLog {
                journal: journal.clone(),
                desired: desired.clone(),
                shutdown: executor.shutdown.clone(),
            },
            executor,
            services: setting.services.clone(),
            tails: Arc::default(),
            setting: setting.clone(),
            lost,
            trouble: Arc::default(),
        };
        let enrolment = Enrolment {
            desired: desired.clone(),
            journal,
            issuer: setting.issuer.clone(),
            attempts: Default::default(),
        };
        let calls =
            Routes::new(AnalyzerServiceServer::new(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
                .add_service(
                    AccessServiceServer::new(api.clone()).max_decoding_message_size(LARGEST_FROM_STRANGERS),
                )
                .add_service(
                    EnrolmentServiceServer::new(enrolment).max_decoding_message_size(LARGEST_FROM_STRANGERS),
                )
                .add_service(FileServiceServer::new(files::Service { files, desired }));
        let (pages, began) = (dashboard::pages(api.clone()), tokio::time::Instant::now());
        Ok(Arc::new(Term { holder, api, calls: calls.prepare(), pages, detach: Shutdown::new(), began }))
    }

    /// Returns when the lead is lost, or the analyzer is to stop.
    pub async fn run(&self, analyzer: &Analyzer<'_>) {
        let (Analyzer { args, setting, .. }, Api { executor, services, lost, .. }) = (analyzer, &self.api);
        let (lost_after, kept) = (args.lost_after, (args.keep_decisions, args.keep_audit));
        // These are tasks of their own, so that a long interval of the control loop holds none of them up.
        let mut tasks = JoinSet::new();
        let own = self.api.clone();
        tasks.spawn(async move { act::rollouts::keep_rolling(&own.executor, &own.services).await });
        let own = self.api.clone();
        tasks.spawn(async move {
            let executor = &own.executor;
            tokio::join!(
                act::engines::keep_following(executor.cluster()),
                act::failover::watch(executor, lost_after),
                executor.desired.keep_planning_probes(),
                executor.keep_retrying(),
            );
        });
        let own = self.api.clone();
        tasks.spawn(async move {
            let Executor { journal, history, .. } = &*own.executor;
            tokio::join!(
                keep_revoking(&own),
                journal.keep_gathering(),
                journal.keep_pruning(kept.0, kept.1),
                history.keep_summing_up()
            );
        });
        tokio::select! {
            () = setting.shutdown.cancelled() => {}
            () = lost.cancelled() => {}
            () = act::control_loop::run(executor, services.clone(), args.planner_algorithm) => {}
            // One ends only by a panic, and an analyzer without it must not go on leading.
            _ = tasks.join_next() => setting.shutdown.cancel(),
        }
        executor.shutdown.cancel();
        tasks.abort_all();
        if !lost.is_cancelled() {
            let _ = tokio::time::timeout(SETTLE_WAIT, executor.wait_for_changes()).await;
            let _ = (executor.journal.gather_spans(), executor.ledger.save(), executor.history.save());
        }
        self.detach.cancel();
    }
}

/// Sends the revoked keys each interval, since the other services keep them in memory and may have been restarted.
async fn keep_revoking(Api { executor, services, .. }: &Api) {
    loop {
        services.revoke(&executor.desired.state().access).await;
        tokio::time::sleep(services.interval).await;
    }
}

/// Makes a stored state ready for this term.
fn take_up(Analyzer { fleet, setting, .. }: &Analyzer, executor: &Arc<Executor>) -> anyhow::Result<()> {
    let mut state = State::clone(&executor.desired.state());
    setting.services.revocation_list.iter().try_for_each(|list| list.add_to(&mut state))?;
    let declared = state.fleet.message.clone();
    if let Err(problems) = declare::start(&mut state, fleet.map(|(_, file)| file.clone())) {
        return Err(Usage(
            fleet.map_or(problems.to_string(), |(document, _)| document.explain(problems).to_string()),
        )
        .into());
    }
    if declared != state.fleet.message {
        executor
            .journal
            .audit(&mut [crate::api::audit::done("analyzer", "apply", "fleet", "from --fleet")], &[])?;
    }
    executor.desired.commit(|stored| {
        *stored = State { generation: stored.generation, ..state };
        Ok(())
    })?;
    Ok(act::unattended::recover(executor)?)
}
