//! How a program starts and stops.

use std::{io::Read, process::ExitCode, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{ServeArgs, settings::Usage, telemetry::Telemetry};

/// Cancelled when the program should drain and stop.
pub type Shutdown = CancellationToken;

/// Runs a long-lived program, with telemetry under `service`, until `body` returns.
pub fn run<F>(service: &'static str, args: &ServeArgs, body: impl FnOnce(Shutdown) -> F) -> ExitCode
where
    F: Future<Output = anyhow::Result<()>>,
{
    allow_many_connections();
    let outcome = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let _entered = runtime.enter();
        let telemetry = Telemetry::start(service);
        let shutdown = on_signal()?;
        if args.supervised {
            on_closed_input(shutdown.clone());
        }
        let outcome = runtime.block_on(body(shutdown));
        // The exporter sends its last spans on this runtime, so it stops first.
        telemetry.flush();
        drop(_entered);
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{service}: {error:#}");
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
    }
}

/// The usual soft limit of 1,024 open files is less than a connection for each agent of a large fleet.
pub fn allow_many_connections() {
    const WANTED: u64 = 65_536;
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < WANTED) {
        let current = Some(limit.maximum.map_or(WANTED, |maximum| maximum.min(WANTED)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
}

/// A shutdown that SIGTERM, SIGINT and SIGHUP trigger.
pub fn on_signal() -> std::io::Result<Shutdown> {
    let shutdown = Shutdown::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let (mut signals, shutdown) = (signal(kind)?, shutdown.clone());
        tokio::spawn(async move {
            signals.recv().await;
            shutdown.cancel();
        });
    }
    Ok(shutdown)
}

/// A pipe closes however its holder dies, so nothing outlives a supervisor that was killed.
fn on_closed_input(shutdown: Shutdown) {
    std::thread::spawn(move || {
        while std::io::stdin().read(&mut [0; 64]).is_ok_and(|read| read > 0) {}
        shutdown.cancel();
    });
}
