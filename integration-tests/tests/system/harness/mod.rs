//! Builds and runs the binaries.

pub mod broker;
mod cluster;
pub mod collector;

use std::{
    collections::HashMap,
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{LazyLock, Mutex, MutexGuard},
    time::{Duration, Instant},
};

pub use cluster::{Cluster, Workspace, counts_pipeline, readings};
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use serde_json::Value;

/// Cargo builds a package's binaries only for that package's own tests, so they are asked for here.
static BINARIES: LazyLock<HashMap<String, PathBuf>> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    // With the tests, features resolve as they did for this program, and nothing is built twice.
    cargo
        .args(["build", "--workspace", "--bins", "--tests", "--message-format=json"])
        .current_dir(repository());
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().map(Result::unwrap);
    let binary = |message: Value| {
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    messages.filter(|message| message["profile"]["test"] == false).filter_map(binary).collect()
});

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The folder of the tests that are ignored unless asked for.
pub fn reference_data() -> PathBuf {
    std::env::var_os("WEIR_REFERENCE_DATA")
        .expect("set WEIR_REFERENCE_DATA to the reference data's folder")
        .into()
}

pub fn binary(name: &str) -> &'static Path {
    &BINARIES[name]
}

/// Nothing listened on it a moment ago.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn program(name: &str) -> Command {
    let mut command = Command::new(binary(name));
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("OTEL_") || name.starts_with("WEIR_"))
    {
        command.env_remove(name);
    }
    // Tests' files are their own user's.
    command.env("WEIR_WORKER_USER", rustix::process::geteuid().as_raw().to_string());
    command
}

/// Clusters take turns, so that one's load does not starve another on a small machine.
pub fn machine() -> MutexGuard<'static, ()> {
    static MACHINE: Mutex<()> = Mutex::new(());
    MACHINE.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// Says so past the test runner's capture. CI must not skip anything.
pub fn skip(reason: &str) {
    assert!(std::env::var("CI").map_or(true, |ci| ci.is_empty() || ci == "false"), "skipped in CI: {reason}");
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {reason}",
        std::thread::current().name().unwrap_or_default()
    );
}

pub struct Answer {
    pub code: i32,
    pub json: Value,
    pub stderr: String,
}

impl Answer {
    /// Also checks that standard output is exactly one JSON document.
    pub fn of(command: &mut Command) -> Answer {
        let output = command.arg("--json").output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        let json = serde_json::from_slice(&output.stdout).unwrap_or_else(|error| panic!("{error}: {stderr}"));
        Answer { code: output.status.code().unwrap(), json, stderr }
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.code, 0, "{}\n{:#}", self.stderr, self.json);
        self.json
    }

    #[track_caller]
    pub fn fails(self, code: i32, words: &str) {
        assert!(self.code == code && self.stderr.contains(words), "status {}: {}", self.code, self.stderr);
    }
}

pub fn weir(arguments: &[&str]) -> Answer {
    Answer::of(program("weir").args(arguments))
}

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "waited in vain until {what}"),
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub fn signal(pid: u64, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A zombie that nobody has reaped yet does not count.
pub fn is_running(pid: u64) -> bool {
    let zombie = std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z "));
    !zombie && test_kill_process(Pid::from_raw(pid as i32).unwrap()).is_ok()
}

/// The directory of a process's cgroup, in the hierarchy that has the cpu controller.
pub fn cpu_cgroup(pid: u64) -> PathBuf {
    let membership = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let own = membership
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(":/"))
        .find(|(_, path)| path.contains("weir-"));
    let (controllers, path) = own.unwrap();
    // In a container, the mount can start part of the way down.
    let tails = Path::new(path).ancestors().map(|head| Path::new(path).strip_prefix(head).unwrap());
    tails
        .skip(1)
        .map(|tail| Path::new("/sys/fs/cgroup").join(controllers).join(tail))
        .find(|found| found.is_dir())
        .unwrap()
}

/// A child that is stopped when the test ends, however it ends.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Process {
        Process(command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn end(&mut self, with: Signal) -> ExitStatus {
        if self.0.try_wait().unwrap().is_none() {
            signal(self.0.id().into(), with);
        }
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end(Signal::TERM);
    }
}
