//! A PostgreSQL server of a test's own.

use std::{
    fs,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, geteuid, kill_process};

/// The server refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    programs: PathBuf,
    directory: tempfile::TempDir,
    port: u16,
    server: Option<Child>,
}

impl Postgres {
    /// Returns `None` after saying that the test is skipped. `port` has to stay free while the server is down.
    pub fn start(port: Option<u16>) -> Option<Postgres> {
        // Debian keeps the server's programs off the PATH.
        let versions = fs::read_dir("/usr/lib/postgresql")
            .into_iter()
            .flatten()
            .map(|own| own.unwrap().path().join("bin"));
        let path = std::env::var_os("PATH").unwrap_or_default();
        let has_all =
            |own: &PathBuf| ["initdb", "postgres", "psql"].iter().all(|name| own.join(name).exists());
        let Some(programs) = versions.chain(std::env::split_paths(&path)).find(has_all) else {
            crate::skip("it needs PostgreSQL's `initdb`, `postgres` and `psql`");
            return None;
        };
        let any = || TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut own = Postgres {
            programs,
            directory: tempfile::tempdir().unwrap(),
            port: port.unwrap_or_else(any),
            server: None,
        };
        if geteuid().is_root() {
            std::os::unix::fs::chown(&own.directory, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let made = own
            .command("initdb")
            .args(["--no-sync", "--auth=trust", "--username=weir", "data"])
            .output()
            .unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        own.restart();
        Some(own)
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.programs.join(name));
        command.current_dir(&self.directory).env_clear().stdin(Stdio::null());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn url(&self) -> String {
        format!("postgres://weir@127.0.0.1:{}/postgres", self.port)
    }

    /// Returns what a statement prints, or `None` if it fails.
    pub fn ask(&self, statement: &str) -> Option<String> {
        let output = self.command("psql").args([&self.url(), "-XAtc", statement]).output().unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    /// Starts the server, unless it runs, and returns once it answers.
    pub fn restart(&mut self) {
        // Only processes die here, so nothing has to reach the disk.
        let settings = [
            "fsync=off",
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            &format!("port={}", self.port),
        ];
        let mut command = self.command("postgres");
        command
            .args(["-D", "data"])
            .args(settings.iter().flat_map(|setting| ["-c", setting]))
            .stderr(Stdio::null());
        self.server.get_or_insert_with(|| command.spawn().unwrap());
        let give_up = Instant::now() + Duration::from_secs(60);
        while self.ask("SELECT 1").is_none() {
            assert!(Instant::now() < give_up, "PostgreSQL did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Sends a signal to the server, and then to each of its processes.
    pub fn signal(&self, signal: Signal) {
        let Some(pid) = self.server.as_ref().map(Child::id) else { return };
        let send = |pid: u32| _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
        send(pid);
        let is_child = |own: &u32| {
            let status = fs::read_to_string(format!("/proc/{own}/stat")).unwrap_or_default();
            status.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(1)?.parse().ok())
                == Some(pid)
        };
        let all = fs::read_dir("/proc").into_iter().flatten().flatten();
        all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_child).for_each(send);
    }

    /// Ends the server as a crash does, so that it has to recover from its log.
    pub fn crash(&mut self) {
        self.signal(Signal::QUIT);
        self.signal(Signal::CONT);
        self.server.take().map(|mut server| server.wait());
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
