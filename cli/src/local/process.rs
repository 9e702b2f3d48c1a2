//! One role of this program as a child process, restarted on the same port if it dies.

use std::{ffi::OsString, process::Stdio, time::Duration};

use anyhow::{Context, anyhow};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, ChildStdin, Command},
    task::JoinHandle,
    time::timeout,
};
use weir_mesh::{Backoff, READY_PREFIX, Shutdown, Usage, telemetry::logs, tls::TlsArgs};

use crate::common::output::note;

const START_WAIT: Duration = Duration::from_secs(30);
/// Longer than any role's own drain.
const STOP_WAIT: Duration = Duration::from_secs(25);

pub struct Process {
    pub name: String,
    pub address: String,
    pub first_pid: u32,
    stop: Shutdown,
    keeper: JoinHandle<()>,
}

struct Recipe {
    name: String,
    arguments: Vec<OsString>,
    quiet: bool,
}

struct Running {
    child: Child,
    /// The child stops when this closes, which it also does if this process is killed.
    lifeline: Option<ChildStdin>,
    address: String,
}

impl Process {
    /// Returns once it listens.
    pub async fn start(
        name: &str,
        arguments: Vec<OsString>,
        listen: &str,
        quiet: bool,
    ) -> anyhow::Result<Process> {
        let recipe = Recipe { name: name.to_owned(), arguments, quiet };
        let running = recipe.launch(listen).await?;
        let (address, first_pid, stop) =
            (running.address.clone(), running.child.id().unwrap_or_default(), Shutdown::new());
        Ok(Process {
            name: name.to_owned(),
            address,
            first_pid,
            keeper: tokio::spawn(recipe.keep(running, stop.clone())),
            stop,
        })
    }

    /// The handle completes when the process has ended.
    pub fn stop(self) -> JoinHandle<()> {
        self.stop.cancel();
        self.keeper
    }
}

impl Recipe {
    async fn launch(&self, listen: &str) -> anyhow::Result<Running> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(&self.arguments).args(["--supervised", "--listen", listen]);
        // On one machine, probes cost nothing.
        command.args(["--keepalive", "5s"]);
        // They name the certificate of a client, which is no use to a service.
        TlsArgs::VARIABLES.iter().chain(&["WEIR_STORE"]).for_each(|name| _ = command.env_remove(name));
        self.name_in_traces(&mut command);
        if self.quiet && std::env::var_os("WEIR_LOG").is_none() {
            command.env("WEIR_LOG", "error");
        }
        // A group of its own keeps Ctrl-C from reaching it, so that all stop in order.
        command
            .process_group(0)
            .kill_on_drop(true)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot start {}", self.name))?;
        let (output, log) = child.stdout.take().zip(child.stderr.take()).context("it has no pipes")?;
        let name = self.name.clone();
        let logger = tokio::spawn(async move {
            let mut lines = BufReader::new(log).split(b'\n');
            while let Ok(Some(line)) = lines.next_segment().await {
                logs::relay(&format!("{name:>8} | "), ("process", &name), &String::from_utf8_lossy(&line));
            }
        });
        let first_line = timeout(START_WAIT, BufReader::new(output).lines().next_line()).await;
        if let Some(address) = first_line
            .ok()
            .and_then(Result::ok)
            .flatten()
            .as_deref()
            .and_then(|line| line.strip_prefix(READY_PREFIX))
        {
            return Ok(Running { lifeline: child.stdin.take(), child, address: address.to_owned() });
        }
        let ended = timeout(Duration::from_secs(5), async { tokio::join!(child.wait(), logger).0 }).await;
        let message = format!("{} did not start; its reason is above", self.name);
        Err(if matches!(ended, Ok(Ok(status)) if status.code() == Some(2)) {
            Usage(message).into()
        } else {
            anyhow!(message)
        })
    }

    /// Each program keeps its own `service.name`. One that is set for all becomes their namespace.
    fn name_in_traces(&self, command: &mut Command) {
        const ATTRIBUTES: &str = "OTEL_RESOURCE_ATTRIBUTES";
        let set = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let attributes = [
            Some(format!("service.instance.id={}", self.name)),
            set(ATTRIBUTES).map(|inherited| inherited.replace("service.name=", "service.namespace=")),
            set("OTEL_SERVICE_NAME").map(|name| format!("service.namespace={name}")),
        ];
        command
            .env_remove("OTEL_SERVICE_NAME")
            .env(ATTRIBUTES, attributes.into_iter().flatten().collect::<Vec<_>>().join(","));
    }

    async fn keep(self, mut running: Running, stop: Shutdown) {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
        while let Some(ended) = stop.run_until_cancelled(running.child.wait()).await {
            note(&format!(
                "{} ended ({}) and will start again",
                self.name,
                ended.map_or_else(|error| error.to_string(), |status| status.to_string())
            ));
            if stop.run_until_cancelled(tokio::time::sleep(backoff.next_wait())).await.is_some()
                && let Ok(restarted) = self.launch(&running.address).await
            {
                running = restarted;
            }
        }
        running.lifeline = None;
        if timeout(STOP_WAIT, running.child.wait()).await.is_err() {
            note(&format!("{} did not stop, and is killed", self.name));
            let _ = running.child.kill().await;
        }
    }
}
