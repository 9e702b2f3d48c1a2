//! Closes directories to a thread and to all that it starts, with Landlock.
//!
//! Landlock can only allow, so all that lies beside the way down to a closed directory is allowed. What is added
//! beside that way later stays closed.

pub use system::{confine_program, confine_worker, hide, write_only_in};

#[cfg(target_os = "linux")]
mod system {
    use std::path::{Path, PathBuf};

    use landlock::{
        ABI, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
        RulesetStatus, Scope,
    };

    fn close(closed: &[&Path], kept: &[&Path], rights: BitFlags<AccessFs>) -> anyhow::Result<RulesetStatus> {
        let is_on_the_way = |path: &Path| closed.iter().any(|closed| closed.starts_with(path));
        let is_closed = |path: &Path| closed.iter().any(|closed| path.starts_with(closed));
        let above = closed.iter().flat_map(|closed| closed.ancestors()).filter(|path| !is_closed(path));
        let beside = above.flat_map(|directory| directory.read_dir().into_iter().flatten().flatten());
        // Symlinks are skipped, since a rule on one would open its target, which may be closed.
        let beside = beside.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
        let open = beside.map(|entry| entry.path()).chain(kept.iter().map(PathBuf::from));
        // Moving a file between directories is refused unless a rule allows it.
        let rights = rights | AccessFs::Refer;
        let mut rules = Ruleset::default().handle_access(rights)?.create()?;
        for path in open.filter(|path| !is_on_the_way(path)) {
            let Ok(handle) = PathFd::new(&path) else { continue };
            let own = if path.is_dir() { rights } else { rights & AccessFs::from_file(ABI::V9) };
            rules = rules.add_rule(PathBeneath::new(handle, own))?;
        }
        Ok(rules.restrict_self()?.ruleset)
    }

    /// Closes these directories to reading. Returns false on a kernel without Landlock.
    pub fn hide(closed: &[&Path], kept: &[&Path]) -> anyhow::Result<bool> {
        Ok(close(closed, kept, AccessFs::ReadFile.into())? != RulesetStatus::NotEnforced)
    }

    /// Closes these directories to the opening of files, so that no symlink can lead a worker there.
    pub fn confine_worker(closed: &[&Path], kept: &[&Path]) -> anyhow::Result<()> {
        close(closed, kept, AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate).map(drop)
    }

    /// Leaves no place to plant a file that another team's program would run.
    pub fn write_only_in(kept: &[&Path]) -> anyhow::Result<()> {
        let kept = [kept, &[Path::new("/dev")]].concat();
        close(&[Path::new("/")], &kept, AccessFs::from_write(ABI::V3)).map(drop)
    }

    /// Closes these directories to reading and writing, and all other processes to signals and tracing. `sockets` is the
    /// directory of the program's own socket. Returns false on a kernel that cannot do all that.
    pub fn confine_program(closed: &[&Path], kept: &[&Path], sockets: &Path) -> anyhow::Result<bool> {
        let writing = AccessFs::from_write(ABI::V3);
        close(closed, kept, writing | AccessFs::ReadFile)?;
        // Through its cgroup, a worker could be killed or frozen.
        close(&[Path::new("/sys/fs/cgroup")], &[], writing)?;
        // Other programs' sockets lie beside this one's. Only the newest kernels can close them.
        let siblings = sockets.parent().into_iter().flat_map(Path::read_dir).flatten().flatten();
        let others: Vec<_> =
            siblings.filter(|own| own.file_name().as_encoded_bytes().starts_with(b"weir-socket-")).collect();
        let others: Vec<_> = others
            .iter()
            .map(|own| own.path())
            .chain([sockets.with_extension("none")])
            .filter(|own| own != sockets)
            .collect();
        close(&Vec::from_iter(others.iter().map(PathBuf::as_path)), &[], AccessFs::ResolveUnix.into())?;
        let signals = Ruleset::default().scope(Scope::Signal)?;
        Ok(signals.create()?.restrict_self()?.ruleset == RulesetStatus::FullyEnforced)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::path::Path;

    pub fn hide(_: &[&Path], _: &[&Path]) -> anyhow::Result<bool> {
        Ok(false)
    }

    pub fn confine_worker(_: &[&Path], _: &[&Path]) -> anyhow::Result<()> {
        Ok(())
    }

    pub fn write_only_in(_: &[&Path]) -> anyhow::Result<()> {
        Ok(())
    }

    pub fn confine_program(_: &[&Path], _: &[&Path], _: &Path) -> anyhow::Result<bool> {
        Ok(false)
    }
}
