//! One cgroup, and the kernel's files in it.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};
use weir_model::pipeline::LEAST_MILLICORES;

/// With a burst of one quota, this gives better tail latency than a shorter period.
const PERIOD_MICROS: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

/// This is a cgroup that Weir made. Dropping it removes it.
#[derive(Debug)]
pub struct Group {
    version: Version,
    path: PathBuf,
}

/// Writes a cgroup file. It never creates one, since a directory without the file is no cgroup.
pub(super) fn write(directory: &Path, file: &str, value: impl ToString) -> anyhow::Result<()> {
    let (path, value) = (directory.join(file), value.to_string());
    let written =
        fs::File::options().write(true).open(&path).and_then(|mut file| file.write_all(value.as_bytes()));
    written.with_context(|| format!("cannot write `{value}` to {}", path.display()))
}

pub(super) fn read(directory: &Path, file: &str) -> anyhow::Result<String> {
    let path = directory.join(file);
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}

pub(super) fn lists(directory: &Path, file: &str, controller: &str) -> bool {
    read(directory, file).is_ok_and(|list| list.split_whitespace().any(|name| name == controller))
}

/// Gives a version 2 group's children the `cpu` controller, and `memory` if it has that.
pub(super) fn hand_down(directory: &Path) -> anyhow::Result<()> {
    let has_memory = lists(directory, "cgroup.controllers", "memory");
    write(directory, "cgroup.subtree_control", if has_memory { "+cpu +memory" } else { "+cpu" })
}

/// Returns the group's quota, or `None` if it has none.
pub(super) fn quota_millicores(version: Version, directory: &Path) -> Option<u32> {
    let text = match version {
        Version::V1 => {
            read(directory, "cpu.cfs_quota_us").ok()? + &read(directory, "cpu.cfs_period_us").ok()?
        }
        Version::V2 => read(directory, "cpu.max").ok()?,
    };
    let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
    let (quota, period) = (numbers.next()??, numbers.next()??);
    (quota * 1000).checked_div(period)?.try_into().ok()
}

/// Sets or lifts the quota, and returns the value that the kernel then reports.
pub(super) fn set_quota(
    version: Version,
    path: &Path,
    millicores: Option<u32>,
) -> anyhow::Result<Option<u32>> {
    let quota =
        millicores.map(|millicores| u64::from(millicores.max(LEAST_MILLICORES)) * PERIOD_MICROS / 1000);
    let burst = if version == Version::V1 { "cpu.cfs_burst_us" } else { "cpu.max.burst" };
    // The burst is cleared first, since the kernel refuses a quota below it. Linux has none before 5.14.
    let has_burst = write(path, burst, 0).is_ok();
    match version {
        Version::V1 => {
            write(path, "cpu.cfs_period_us", PERIOD_MICROS)?;
            write(path, "cpu.cfs_quota_us", quota.map_or(-1, |quota| quota as i64))?;
        }
        Version::V2 => {
            let quota = quota.map_or("max".to_owned(), |quota| quota.to_string());
            write(path, "cpu.max", format!("{quota} {PERIOD_MICROS}"))?;
        }
    }
    if let Some(quota) = quota.filter(|_| has_burst) {
        write(path, burst, quota)?;
    }
    Ok(quota_millicores(version, path))
}

pub(super) fn statistic(path: &Path, key: &str) -> Option<f64> {
    read(path, "cpu.stat").ok()?.lines().find_map(|line| line.strip_prefix(key))?.parse().ok()
}

pub(super) fn throttled_seconds(version: Version, path: &Path) -> Option<f64> {
    let (key, per_second) =
        if version == Version::V1 { ("throttled_time ", 1e9) } else { ("throttled_usec ", 1e6) };
    Some(statistic(path, key)? / per_second)
}

/// The kernel removes only groups without processes, so this harms nothing that runs.
pub(super) fn remove_tree(path: &Path) {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .for_each(|child| remove_tree(&child.path()));
    let _ = fs::remove_dir(path);
}

impl Group {
    pub(super) fn create(version: Version, path: PathBuf) -> anyhow::Result<Group> {
        remove_tree(&path);
        match fs::create_dir(&path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                Err(error).with_context(|| format!("cannot create {}", path.display()))
            }
            _ => Ok(Group { version, path }),
        }
    }

    pub(super) fn child(&self, name: &str) -> anyhow::Result<Group> {
        Group::create(self.version, self.path.join(name))
    }

    pub(super) fn delegate(&self) -> anyhow::Result<()> {
        if self.version == Version::V2 { hand_down(&self.path) } else { Ok(()) }
    }

    pub(super) fn attach(&self, pid: u32) -> anyhow::Result<()> {
        write(&self.path, "cgroup.procs", pid)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn kill_all(&self) {
        let members = read(&self.path, "cgroup.procs").unwrap_or_default();
        let members = members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
        members.for_each(|pid| _ = kill_process(pid, Signal::KILL));
    }

    /// Sets or lifts the quota, and returns the value that the kernel then reports.
    pub fn limit(&self, millicores: Option<u32>) -> anyhow::Result<Option<u32>> {
        set_quota(self.version, &self.path, millicores)
    }

    pub fn has_memory(&self) -> bool {
        self.path.join("memory.max").exists()
    }

    pub fn limit_memory(&self, bytes: u64) -> anyhow::Result<()> {
        // Swap would let the group exceed its limit and slow the machine. A kernel may lack this file.
        let _ = write(&self.path, "memory.swap.max", 0);
        write(&self.path, "memory.max", bytes)
    }

    /// Returns how long the group has been throttled since it was made.
    pub fn throttled_seconds(&self) -> Option<f64> {
        throttled_seconds(self.version, &self.path)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        remove_tree(&self.path);
    }
}
