//! What a worker gives up before it touches anything of a pipeline's. Its programs inherit all of it.

use std::{fs::File, path::Path};

use anyhow::{Context, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weir_proto::worker::Setup;

/// A thread's whole stack counts against the data limit, though little of it is used.
const STACK_BYTES: u64 = 2 << 20;
const OTHER_THREADS: u64 = 8;
const MOST_THREADS: u64 = 1024;

/// Confines the process. It must run while there is one thread, since Linux applies this per thread.
pub fn enter(setup: &Setup) -> anyhow::Result<()> {
    if let Some(user) = &setup.user {
        system::become_user(user).with_context(|| format!("cannot become the user {}", user.uid))?;
    }
    if let Some(bytes) = setup.memory_bytes {
        let most = Some(bytes.saturating_add(MOST_THREADS * STACK_BYTES));
        // It fails where the limit is lower already.
        let _ = setrlimit(Resource::Data, Rlimit { current: most, maximum: most });
    }
    let key = Path::new(&setup.hidden_file);
    let can_read_key = || !setup.hidden_file.is_empty() && File::open(key).is_ok();
    let fix = "run the agent as root with a key that only root can read, or on a kernel with Landlock";
    // A worker that runs as the agent's own user could read the key later, even if it cannot now.
    if can_read_key() || (setup.user.is_none() && !setup.hidden_file.is_empty()) {
        let kept = [&setup.snapshot_directory, &setup.file_directory].map(Path::new);
        let closed: Vec<&Path> = setup.hidden_directories.iter().map(Path::new).collect();
        let is_hidden =
            weir_operators::api::sandbox::hide(&closed, &kept).context("cannot hide the agent's key")?;
        ensure!(is_hidden && !can_read_key(), "it could read the agent's key, so it does not run; {fix}");
    }
    if !setup.team.is_empty() {
        let own = [&setup.snapshot_directory, &setup.file_directory];
        let kept = own.into_iter().chain(&setup.allowed_paths).chain(&setup.secret_paths).map(Path::new);
        let closed: Vec<&Path> = setup.closed_to_programs.iter().map(Path::new).collect();
        weir_operators::api::sandbox::confine_worker(&closed, &Vec::from_iter(kept))
            .context("cannot close other teams' directories")?;
    }
    Ok(())
}

/// Limits memory where no cgroup does. It bounds what each process allocates, not what all of them use.
pub fn limit_memory(bytes: u64, operators: usize) {
    let stacks = (operators as u64 + OTHER_THREADS) * STACK_BYTES;
    let maximum = getrlimit(Resource::Data).maximum;
    let current = Some(bytes.saturating_add(stacks).min(maximum.unwrap_or(u64::MAX)));
    if let Err(error) = setrlimit(Resource::Data, Rlimit { current, maximum }) {
        tracing::warn!("its memory cannot be limited: {error}");
    }
}

#[cfg(target_os = "linux")]
mod system {

    use rustix::{
        process::{Gid, Uid},
        thread::{set_no_new_privs, set_thread_groups, set_thread_res_gid, set_thread_res_uid},
    };
    use weir_proto::worker::User;

    pub fn become_user(user: &User) -> anyhow::Result<()> {
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        set_thread_groups(&user.groups.iter().map(|group| Gid::from_raw(*group)).collect::<Vec<_>>())?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)?;
        Ok(set_no_new_privs(true)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {

    use weir_proto::worker::User;

    pub fn become_user(_: &User) -> anyhow::Result<()> {
        anyhow::bail!("that takes Linux; start the agent as that user")
    }
}
