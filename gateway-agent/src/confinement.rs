//! What the agent keeps its workers from: its own user, its key, and the machine's memory.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
};

use weir_mesh::{Usage, tls::CA_KEY_FILE};
use weir_operators::api::host::Host;
use weir_proto::worker::User;

/// Workers get this id where there is no account called `nobody`.
const NOBODY: u32 = 65_534;

pub struct Confinement {
    /// `None` means that workers run as the agent's own user.
    pub user: Option<User>,
    /// The path of the agent's key is absolute.
    pub key: Option<PathBuf>,
    pub key_directories: Vec<PathBuf>,
    /// These are the limits for one worker and for all workers together.
    pub memory_bytes: u64,
    pub shared_memory_bytes: u64,
    /// Each worker is started through this program.
    pub launcher: Option<PathBuf>,
    /// It changes when a directory for teams is first made, which the programs that run by then can reach.
    pub teams_began: tokio::sync::watch::Sender<()>,
}

/// `wanted` is a name, `UID` or `UID:GID`.
pub fn user(wanted: Option<&str>) -> Result<Option<User>, Usage> {
    let own = rustix::process::geteuid();
    let Some(name) = wanted.or(own.is_root().then_some("nobody")) else { return Ok(None) };
    let (uid, gid) = name.split_once(':').unwrap_or((name, name));
    let account = name.parse().map_or_else(|_| uzers::get_user_by_name(name), uzers::get_user_by_uid);
    let user = match (account, uid.parse().ok().zip(gid.parse().ok())) {
        (Some(account), _) => User {
            uid: account.uid(),
            gid: account.primary_group_id(),
            groups: account
                .groups()
                .unwrap_or_default()
                .iter()
                .map(uzers::Group::gid)
                .filter(|gid| *gid != 0)
                .collect(),
        },
        // The largest id means "no change" to the kernel.
        (None, Some((uid, gid))) if uid != u32::MAX && gid != u32::MAX => {
            User { uid, gid, groups: Vec::new() }
        }
        _ if wanted.is_none() => User { uid: NOBODY, gid: NOBODY, groups: Vec::new() },
        _ => return Err(Usage(format!("--worker-user: no user is called `{name}`"))),
    };
    match user.uid == own.as_raw() {
        true => Ok(None),
        false if own.is_root() => Ok(Some(user)),
        false => Err(Usage(format!("only root can run workers as `{name}`; remove --worker-user"))),
    }
}

/// Returns the directories to hide for a key: that of its path and that of its symlink target. If a
/// directory's parent holds the CA's key, the parent is hidden instead.
pub fn key_directories(key: &Path) -> io::Result<Vec<PathBuf>> {
    let closed = |path: &Path| {
        let own = path.parent().unwrap_or(path).canonicalize()?;
        Ok(own.parent().filter(|above| above.join(CA_KEY_FILE).exists()).unwrap_or(&own).to_owned())
    };
    [key, &key.canonicalize()?].into_iter().map(closed).collect()
}

/// Returns the memory to set aside for a worker that uses so much, with room to grow a little.
pub fn memory_reserve(used_bytes: u64) -> u64 {
    used_bytes + used_bytes / 4 + (8 << 20)
}

/// Returns what a worker may use beside the others' reserves. It always gets at least an equal share, so that
/// the worker which overruns is the one that fails.
pub fn memory_share(shared_bytes: u64, workers: usize, reserved_by_others: u64) -> u64 {
    shared_bytes.saturating_sub(reserved_by_others).max(shared_bytes / workers.max(1) as u64)
}

/// Returns a process's resident memory without the files that it maps, or 0 where there is no `/proc`.
pub fn used_memory(pid: u32) -> u64 {
    let statistics = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
    let pages =
        |index| statistics.split(' ').nth(index).and_then(|pages| pages.parse::<u64>().ok()).unwrap_or(0);
    pages(1).saturating_sub(pages(2)) * rustix::param::page_size() as u64
}

impl Confinement {
    /// Returns what a team's pipelines may use, and makes the team's directories if they are missing.
    pub fn host_for(&self, host: &Host, team: &str) -> Host {
        let own = host.for_team(team);
        for directory in own.paths.allowed.iter().filter(|own| !team.is_empty() && !own.exists()) {
            let is_first = directory.parent().is_some_and(|teams| !teams.exists());
            // A default-team program could have planted a link, to have a directory made and handed over elsewhere.
            if directory.ancestors().take(2).any(Path::is_symlink) {
                continue;
            }
            // If this fails, the operator that needs the directory says so.
            let made = fs::create_dir_all(directory)
                .and_then(|()| self.user.as_ref().map_or(Ok(()), |user| hand_over(directory, user, 0)));
            self.teams_began.send_if_modified(|()| is_first && made.is_ok());
        }
        // A worker can open no directory for secrets that is made after its start.
        own.secret_paths.iter().filter(|_| !team.is_empty()).for_each(|own| _ = fs::create_dir_all(own));
        own
    }
    /// Makes a worker's directory, which only the worker's user may open.
    pub fn prepare_directory(&self, directory: &Path) -> io::Result<()> {
        if !directory.exists() {
            weir_mesh::private::create_passage(directory)?;
            weir_mesh::sealed::sync(directory)?;
        }
        fs::set_permissions(directory, fs::Permissions::from_mode(0o700))?;
        match &self.user {
            Some(user) if directory.metadata()?.uid() != user.uid => hand_over(directory, user, 0),
            _ => Ok(()),
        }
    }
}

/// Gives a tree to `user`. The directory itself goes last, so that an interrupted run is repeated.
fn hand_over(path: &Path, user: &User, depth: usize) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    if found.is_dir() && depth < 2 {
        fs::read_dir(path)?.try_for_each(|entry| hand_over(&entry?.path(), user, depth + 1))?;
    }
    // A file with several hard links is skipped, since a worker could have linked somebody else's file.
    if found.is_dir() || found.nlink() == 1 { lchown(path, Some(user.uid), Some(user.gid)) } else { Ok(()) }
}
