//! Builds and runs the binaries.

pub mod broker;
mod cluster;
pub mod collector;
pub mod engine;
pub mod enrolled;
pub mod fleet;
pub mod ledger;
pub mod wan;

use std::{
    collections::HashMap,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

pub use cluster::{Cluster, Workspace, chain, counts_pipeline, misplaced_pipeline, readings, with_ids};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use serde_json::Value;
pub use weir_integration_tests::{Postgres, skip};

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

/// The pipelines in the archives of stored formats name these ports.
const STORED_PORTS: std::ops::RangeInclusive<u16> = 17_710..=17_712;

/// Nothing listened on it a moment ago. It is below those that the system gives out, so it stays free over a restart.
pub fn free_port() -> u16 {
    let is_free =
        |port: &u16| !STORED_PORTS.contains(port) && TcpListener::bind(("127.0.0.1", *port)).is_ok();
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next =
        || 12_000 + ((std::process::id() % 40 * 500 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 20_000) as u16;
    std::iter::repeat_with(next).find(is_free).unwrap()
}

/// The status of the answer to an HTTP request, if there is one.
pub fn post(address: &str, head: &str, body: &str) -> Option<u16> {
    let (mut socket, mut answer) = (TcpStream::connect(address).ok()?, [0; 12]);
    let length =
        if head.contains("Length") { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
    socket.set_read_timeout(Some(Duration::from_secs(60))).ok()?;
    socket.write_all(format!("{head}\r\nHost: test\r\n{length}\r\n{body}").as_bytes()).ok()?;
    socket.read_exact(&mut answer).ok()?;
    std::str::from_utf8(&answer[9..]).ok()?.parse().ok()
}

/// The head and the body of the answer to a request for a page.
pub fn get(address: &str, path: &str) -> Option<(String, String)> {
    let (mut socket, mut answer) = (TcpStream::connect(address).ok()?, String::new());
    socket.set_read_timeout(Some(Duration::from_secs(60))).ok()?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).ok()?;
    socket.read_to_string(&mut answer).ok()?;
    answer.split_once("\r\n\r\n").map(|(head, body)| (head.to_owned(), body.to_owned()))
}

/// False after saying that the test is skipped.
pub fn has(program: &str) -> bool {
    let found = Command::new(program).arg("--version").output().is_ok();
    if !found {
        skip(&format!("it needs `{program}`"));
    }
    found
}

pub fn program(name: &str) -> Command {
    program_after(&[], binary(name))
}

/// `before` is a command that runs it, if any.
pub fn program_after(before: &[String], program: &Path) -> Command {
    let mut words = before.iter().map(Path::new).chain([program]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("OTEL_") || name.starts_with("WEIR_"))
    {
        command.env_remove(name);
    }
    // Tests' files are their own user's.
    command.env("WEIR_WORKER_USER", rustix::process::geteuid().as_raw().to_string());
    command.env("WEIR_KEEPALIVE", "5s");
    // No sign-in of the user's own is to count.
    command.env("XDG_CONFIG_HOME", "/nonexistent");
    command
}

static MACHINE: RwLock<()> = RwLock::new(());

/// Lets a test run beside others. Such a test waits for conditions, and assumes nothing about speed.
pub fn machine() -> RwLockReadGuard<'static, ()> {
    MACHINE.read()
}

/// Lets a test run alone, because it measures CPU time or latency that another's load would spoil.
pub fn whole_machine() -> RwLockWriteGuard<'static, ()> {
    MACHINE.write()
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

/// In microseconds for each period.
pub fn quota_of(pid: u64) -> u32 {
    let quota = ["cpu.cfs_quota_us", "cpu.max"]
        .iter()
        .find_map(|file| std::fs::read_to_string(cpu_cgroup(pid).join(file)).ok());
    quota.unwrap().split_whitespace().next().unwrap().parse().unwrap()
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
