//! What pipelines may use on this node: files, secrets, programs and addresses.

use std::{fs::File, io::Read, path::PathBuf, time::SystemTime};

use anyhow::{Context, ensure};
use weir_mesh::file_store::FileStore;
use weir_model::{catalog::Secret, text};
use weir_proto::worker::Setup;

use super::{
    clock::{self, Nanos, SECOND},
    fsync::Disk,
    paths::PathPolicy,
};

const LARGEST_SECRET_FILE: u64 = 1 << 20;
/// Below each directory that an agent allows, this one has a directory for each team but the default one.
const TEAMS: &str = "teams";
/// This is enough time for a new worker to reach the point where the last one crashed.
const WARINESS: Nanos = 60 * SECOND;

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub paths: PathPolicy,
    /// Secrets may also be read from these directories. File sources and sinks may not use them.
    pub secret_paths: Vec<PathBuf>,
    pub programs: Vec<String>,
    /// Programs may neither read nor change what is in these directories, apart from their own files.
    pub closed_to_programs: Vec<PathBuf>,
    /// It is empty for the default team.
    pub team: String,
    /// If this is set, operators may listen beyond loopback without TLS and authentication.
    pub insecure: bool,
    pub files: FileStore,
    /// Outside a worker, carried files lie in this directory under their own names.
    pub unpacked_files: Option<PathBuf>,
    /// This directory is removed with the deployment.
    pub scratch: PathBuf,
    /// After a crash, the worker looks for a record that is to blame until this time.
    pub wary_until: Option<Nanos>,
    pub disk: Disk,
    pub boot: Boot,
    /// The worker's last checkpoint was damaged, so what came after the one before may not come again.
    pub is_set_back: bool,
}

/// What was written and not synced is certain to be there only within one boot.
#[derive(Clone, Debug, Default)]
pub struct Boot {
    pub id: String,
    pub time: Option<SystemTime>,
}

impl Boot {
    fn current() -> Boot {
        let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(sysinfo::System::boot_time());
        Boot { id: if id.is_empty() { format!("{time:?}") } else { id.trim().to_owned() }, time: Some(time) }
    }
}

impl Host {
    /// Narrows what the agent allows to what one team's pipelines may use.
    pub fn for_team(&self, team: &str) -> Host {
        let (mut host, all) = (
            Host { team: team.to_owned(), ..self.clone() },
            [&self.paths.allowed[..], &self.secret_paths].concat(),
        );
        if team.is_empty() {
            let others = all.iter().map(|directory| directory.join(TEAMS));
            host.paths.denied.extend(others.clone());
            host.closed_to_programs.extend(others);
        } else {
            let own = |directories: &[PathBuf]| {
                directories.iter().map(|own| own.join(TEAMS).join(team)).collect::<Vec<_>>()
            };
            (host.paths.allowed, host.secret_paths) = (own(&self.paths.allowed), own(&self.secret_paths));
            host.paths.denied.retain(|denied| !self.secret_paths.contains(denied));
            host.paths.denied.extend(host.secret_paths.clone());
            host.closed_to_programs.extend([&self.paths.allowed[..], &self.paths.denied].concat());
        }
        host.closed_to_programs.extend(self.secret_paths.clone());
        host
    }

    pub fn to_setup(&self, node: &str, snapshot_directory: PathBuf) -> Setup {
        let texts = |paths: &[PathBuf]| paths.iter().map(|path| path.display().to_string()).collect();
        Setup {
            node: node.to_owned(),
            snapshot_directory: snapshot_directory.display().to_string(),
            allowed_paths: texts(&self.paths.allowed),
            denied_paths: texts(&self.paths.denied),
            secret_paths: texts(&self.secret_paths),
            allowed_programs: self.programs.clone(),
            closed_to_programs: texts(&self.closed_to_programs),
            team: self.team.clone(),
            insecure: self.insecure,
            file_directory: self.files.directory.display().to_string(),
            ..Setup::default()
        }
    }

    pub fn from_setup(setup: &Setup) -> Host {
        let paths = |texts: &[String]| texts.iter().map(PathBuf::from).collect();
        Host {
            paths: PathPolicy { allowed: paths(&setup.allowed_paths), denied: paths(&setup.denied_paths) },
            secret_paths: paths(&setup.secret_paths),
            programs: setup.allowed_programs.clone(),
            closed_to_programs: paths(&setup.closed_to_programs),
            team: setup.team.clone(),
            insecure: setup.insecure,
            files: FileStore { directory: setup.file_directory.clone().into(), ..FileStore::default() },
            unpacked_files: None,
            wary_until: setup.after_crash.then(|| clock::now() + WARINESS),
            scratch: setup.snapshot_directory.clone().into(),
            disk: Disk::default(),
            boot: Boot::current(),
            is_set_back: false,
        }
    }

    /// Finds a file that holds a secret or a certificate.
    pub fn secret_file(&self, path: &str) -> anyhow::Result<PathBuf> {
        let allowed = [&self.secret_paths[..], &self.paths.allowed].concat();
        ensure!(!allowed.is_empty(), "the agent has no place for {path}; start it with --secret-path DIR");
        let denied =
            self.paths.denied.iter().filter(|denied| !self.secret_paths.contains(denied)).cloned().collect();
        PathPolicy { allowed, denied }.resolve(path)
    }

    pub fn read_secret_file(&self, path: &str) -> anyhow::Result<Vec<u8>> {
        let (path, mut contents) = (self.secret_file(path)?, Vec::new());
        let mut read = || {
            ensure!(path.metadata()?.is_file(), "it is not a regular file");
            Ok(File::open(&path)?.take(LARGEST_SECRET_FILE).read_to_end(&mut contents)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(contents)
    }

    /// Looks up a user's name and password, if there is a name.
    pub fn login(
        &self,
        name: &Option<Secret>,
        password: &Option<Secret>,
    ) -> anyhow::Result<Option<(String, String)>> {
        let Some(name) = name else { return Ok(None) };
        let password = password.as_ref().map(|secret| self.secret(secret)).transpose()?;
        Ok(Some((self.secret(name)?, password.unwrap_or_default())))
    }

    /// Looks up a secret. No error message contains its value.
    pub fn secret(&self, secret: &Secret) -> anyhow::Result<String> {
        let (value, place) = match secret {
            Secret::Plain(text) => return Ok(text.clone()),
            Secret::Variable(name) => {
                ensure!(
                    self.team.is_empty(),
                    "the agent's environment is no team's; put {name} in a secret file"
                );
                let value = std::env::var_os(name)
                    .with_context(|| format!("{name} is not set in the agent's environment"))?;
                (value.into_string().ok(), name)
            }
            Secret::File(path) => (text::decode(&self.read_secret_file(path)?).ok().map(String::from), path),
        };
        // The final line break is trimmed, because editors add one.
        let value = value.map(|value| value.trim_end_matches(['\r', '\n']).to_owned());
        value
            .filter(|value| (1..=0xffff).contains(&value.len()))
            .with_context(|| format!("{place} is empty, too long or not UTF-8"))
    }
}
