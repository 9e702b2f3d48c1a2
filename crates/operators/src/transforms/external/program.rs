//! One run of an operator's program, and the calls to it.

use std::{
    io::{self, BufRead, BufReader, Read},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, geteuid, getpgid, kill_process_group};
use tempfile::TempDir;
use tokio::{net::UnixStream, time::timeout};
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};
use weir_mesh::{MAX_MESSAGE_BYTES, Shutdown};
use weir_proto::v1::{self as pb, operator_service_client::OperatorServiceClient};

use crate::api::{
    OperatorContext,
    background::runtime,
    clock::{self, Nanos, SECOND},
    host::Host,
    sandbox,
};

/// A small CPU limit makes an interpreter slow to start.
const START_WAIT: Duration = Duration::from_secs(25);
const PIECE_BYTES: usize = 1 << 20;
const LARGEST_SNAPSHOT: usize = 1 << 30;
const LONGEST_LINE: u64 = 4096;

pub struct Program {
    process: Process,
    client: OperatorServiceClient<Channel>,
    timeout: Duration,
    stopping: Shutdown,
}

pub struct Process {
    pub(super) child: Child,
    last_line: Arc<Mutex<String>>,
    /// This much CPU time has been counted as the operator's.
    charged: Nanos,
    /// Only the directory's owner can reach the socket in it.
    directory: TempDir,
}

/// Passes what the program prints on to the worker's own output, and wakes the operator when that ends.
fn relay(
    output: io::PipeReader,
    name: String,
    last_line: Arc<Mutex<String>>,
    wake: Arc<dyn Fn() + Send + Sync>,
) {
    let (mut output, mut line) = (BufReader::new(output), Vec::new());
    while (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
        let text = String::from_utf8_lossy(line.trim_ascii_end()).into_owned();
        weir_mesh::telemetry::logs::relay(&format!("{name}: "), ("operator", &name), &text);
        if !text.is_empty() {
            *last_line.lock() = text;
        }
        line.clear();
    }
    // The program's output closes a moment before its exit can be waited for.
    std::thread::sleep(Duration::from_millis(20));
    wake();
}

/// Starts a program apart from the node's other pipelines. Landlock binds a thread, so one is spent on that.
fn spawn_confined(command: &mut Command, host: &Host, sockets: &Path) -> anyhow::Result<Child> {
    let mut spawn = || {
        let own = command.get_current_dir().map(Path::to_owned);
        let shared = host.paths.allowed.iter().filter(|_| !host.team.is_empty());
        let kept: Vec<&Path> = own.iter().chain(shared).map(PathBuf::as_path).chain([sockets]).collect();
        // A directory on the way to a closed one takes no new files, so only those that exist are closed.
        let closed: Vec<&Path> =
            host.closed_to_programs.iter().map(PathBuf::as_path).filter(|own| own.exists()).collect();
        if !host.team.is_empty() {
            sandbox::write_only_in(&kept).context("cannot confine its program")?;
        }
        if !closed.is_empty()
            && !sandbox::confine_program(&closed, &kept, sockets).context("cannot confine its program")?
        {
            const LACK: &str = "this kernel cannot keep its program from other pipelines, which takes Linux 6.12 with Landlock";
            anyhow::ensure!(host.team.is_empty(), "{LACK}, so no team's program runs here");
            tracing::warn!("{LACK}");
        }
        command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, &mut spawn)?;
        thread.join().map_err(|_| anyhow!("the thread that starts its program has failed"))?
    })
}

/// Another pipeline's program has the same user, and could have made the socket first.
async fn connect_to_own(socket: PathBuf, group: Pid) -> io::Result<TokioIo<UnixStream>> {
    let stream = UnixStream::connect(socket).await?;
    let peer = stream.peer_cred()?;
    let is_in_group = |pid| getpgid(Some(pid)).is_ok_and(|own| own == group);
    match peer.uid() != geteuid().as_raw() || peer.pid().and_then(Pid::from_raw).is_some_and(is_in_group) {
        true => Ok(TokioIo::new(stream)),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

impl Process {
    /// What the program prints is logged, apart from its standard output if that `is_piped`.
    pub(super) fn spawn(
        mut command: Command,
        name: &str,
        is_piped: bool,
        context: &OperatorContext,
    ) -> anyhow::Result<Process> {
        // The socket is not in the agent's directory, whose path may be too long for a socket.
        let private = std::fs::Permissions::from_mode(0o700);
        let directory = tempfile::Builder::new()
            .prefix("weir-socket-")
            .permissions(private)
            .tempdir()
            .context("cannot make a directory for its socket")?;
        let (output, writer) = io::pipe()?;
        if is_piped {
            command.stdout(Stdio::piped());
        } else {
            command.stdout(writer.try_clone()?).env("WEIR_SOCKET", directory.path().join("socket"));
        }
        command.process_group(0).stdin(Stdio::piped()).stderr(writer);
        let child = spawn_confined(&mut command, &context.host, directory.path())?;
        drop(command);
        let process = Process { child, last_line: Arc::default(), charged: 0, directory };
        let (name, last_line, wake) = (name.to_owned(), process.last_line.clone(), context.wake.clone());
        std::thread::Builder::new().spawn(move || relay(output, name, last_line, wake))?;
        Ok(process)
    }

    /// Waits a moment for a program that has closed its output. The error says how it ended, unless that was well.
    pub async fn end(&mut self) -> anyhow::Result<()> {
        for _ in 0..500 {
            match self.child.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(_) => return self.check_alive(),
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
        bail!("its program has closed its output")
    }

    fn check_alive(&mut self) -> anyhow::Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        // The program's last output may still be in the pipe.
        std::thread::sleep(Duration::from_millis(20));
        match self.last_line.lock().as_str() {
            "" => bail!("its program ended ({status})"),
            line => bail!("its program ended ({status}) after printing: {line}"),
        }
    }

    /// Counts the program's CPU time as the operator's, on Linux only. Its children count once it reaps them.
    fn charge(&mut self) -> Option<()> {
        let statistics = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id())).ok()?;
        let times = statistics.rsplit_once(") ")?.1.split(' ').skip(11).take(4);
        let ticks: Nanos = times.filter_map(|ticks| ticks.parse::<Nanos>().ok()).sum();
        let used = ticks * (SECOND / rustix::param::clock_ticks_per_second().max(1) as Nanos);
        clock::charge((used - std::mem::replace(&mut self.charged, used)).max(0));
        Some(())
    }

    async fn connect(&mut self) -> anyhow::Result<Channel> {
        let (socket, group) = (self.directory.path().join("socket"), Pid::from_child(&self.child));
        let connector = tower::service_fn(move |_| connect_to_own(socket.clone(), group));
        loop {
            if let Ok(channel) =
                Endpoint::from_static("http://localhost").connect_with_connector(connector.clone()).await
            {
                // Nobody else is to call the program, and ask it for its state.
                let _ = std::fs::remove_file(self.directory.path().join("socket"));
                return Ok(channel);
            }
            self.check_alive()?;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.charge();
        // Whatever the program has started is in its process group.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Program {
    pub fn start(
        command: Command,
        name: &str,
        call_timeout: Duration,
        context: &OperatorContext,
    ) -> anyhow::Result<Program> {
        let mut process = Process::spawn(command, name, false, context)?;
        let connected = runtime()?.block_on(
            context.stopping.run_until_cancelled(async { timeout(START_WAIT, process.connect()).await }),
        );
        let late = |_| anyhow!("its program did not listen on WEIR_SOCKET within {START_WAIT:?}");
        let channel = connected.context("the worker is stopping")?.map_err(late)??;
        let client = OperatorServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Program { process, client, timeout: call_timeout, stopping: context.stopping.clone() })
    }

    pub fn check_alive(&mut self) -> anyhow::Result<()> {
        self.process.check_alive()
    }

    fn call<T>(
        &mut self,
        method: &str,
        wait: Duration,
        call: impl Future<Output = Result<T, Status>>,
    ) -> anyhow::Result<T> {
        // A stop cuts a call short, but leaves time for one that is nearly done, and for a last snapshot.
        let cut_short = async {
            self.stopping.cancelled().await;
            tokio::time::sleep(Duration::from_secs(5)).await
        };
        let outcome = runtime()?.block_on(async {
            tokio::select! {
                outcome = timeout(wait, call) => outcome.ok(),
                () = cut_short => None,
            }
        });
        self.process.charge();
        outcome.with_context(|| format!("its program did not answer {method} within {wait:?}"))?.or_else(
            |status| {
                // If the program has died, that says more than the broken connection does.
                std::thread::sleep(Duration::from_millis(50));
                self.check_alive()?;
                bail!("its program failed {method}: {}", weir_mesh::describe(&status))
            },
        )
    }

    pub fn process(&mut self, batch: pb::ProcessRequest) -> anyhow::Result<pb::ProcessResponse> {
        let mut client = self.client.clone();
        Ok(self.call("Process", self.timeout, client.process(batch))?.into_inner())
    }

    /// State can be large, so a snapshot or a restore may take as long as a start.
    pub fn snapshot(&mut self) -> anyhow::Result<Bytes> {
        let mut client = self.client.clone();
        self.call("Snapshot", self.timeout.max(START_WAIT), async {
            let (mut pieces, mut snapshot) =
                (client.snapshot(pb::SnapshotRequest {}).await?.into_inner(), Vec::new());
            while let Some(piece) = pieces.message().await? {
                snapshot.extend_from_slice(&piece.data);
                if snapshot.len() > LARGEST_SNAPSHOT {
                    return Err(Status::resource_exhausted("its snapshot is larger than 1 GiB"));
                }
            }
            Ok(snapshot.into())
        })
    }

    pub fn restore(&mut self, snapshot: Bytes) -> anyhow::Result<()> {
        let piece = |data: &[u8]| pb::RestoreRequest { data: snapshot.slice_ref(data) };
        let (pieces, mut client): (Vec<_>, _) =
            (snapshot.chunks(PIECE_BYTES).map(piece).collect(), self.client.clone());
        self.call("Restore", self.timeout.max(START_WAIT), client.restore(tokio_stream::iter(pieces)))
            .map(drop)
    }
}
