//! A cgroup that somebody else has made. Weir sets its quota, and never removes it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};

use super::group::{self, Version, read, write};

pub struct AdoptedCgroup {
    version: Version,
    path: PathBuf,
}

impl AdoptedCgroup {
    pub fn open(path: &Path) -> anyhow::Result<AdoptedCgroup> {
        let version = match () {
            () if path.join("cpu.max").exists() => Version::V2,
            () if path.join("cpu.cfs_quota_us").exists() => Version::V1,
            () => bail!("{} is not a cgroup with the cpu controller", path.display()),
        };
        Ok(AdoptedCgroup { version, path: path.to_owned() })
    }

    /// Opens a group without the `cpu` controller, since version 2 counts CPU time even there.
    pub fn without_controller(path: &Path) -> anyhow::Result<AdoptedCgroup> {
        read(path, "cpu.stat")?;
        Ok(AdoptedCgroup { version: Version::V2, path: path.to_owned() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn quota_millicores(&self) -> Option<u32> {
        group::quota_millicores(self.version, &self.path)
    }

    pub fn limit(&self, millicores: u32) -> anyhow::Result<Option<u32>> {
        group::set_quota(self.version, &self.path, Some(millicores))
    }

    /// Returns the name and the contents of each file that [`AdoptedCgroup::limit`] changes.
    pub fn settings(&self) -> Vec<(String, String)> {
        let files: &[&str] = match self.version {
            Version::V1 => &["cpu.cfs_period_us", "cpu.cfs_quota_us", "cpu.cfs_burst_us"],
            Version::V2 => &["cpu.max", "cpu.max.burst"],
        };
        files
            .iter()
            .filter_map(|file| Some((file.to_string(), read(&self.path, file).ok()?.trim().to_owned())))
            .collect()
    }

    pub fn restore<'a>(&self, settings: impl Fn(&str) -> Option<&'a String>) -> anyhow::Result<()> {
        // The quota is lifted first, since the kernel checks each setting against the others.
        group::set_quota(self.version, &self.path, None)?;
        self.settings()
            .iter()
            .try_for_each(|(file, _)| settings(file).map_or(Ok(()), |old| write(&self.path, file, old)))
    }

    pub fn throttled_seconds(&self) -> f64 {
        group::throttled_seconds(self.version, &self.path).unwrap_or_default()
    }

    /// Returns the CPU time used, or `None` where version 1 counts it in another hierarchy.
    pub fn used_seconds(&self) -> Option<f64> {
        match self.version {
            Version::V1 => Some(read(&self.path, "cpuacct.usage").ok()?.trim().parse::<f64>().ok()? / 1e9),
            Version::V2 => Some(group::statistic(&self.path, "usage_usec ")? / 1e6),
        }
    }

    /// Returns the group's own processes and those of the groups below it.
    pub fn members(&self) -> Vec<u32> {
        let listed = |path: PathBuf| read(&path, "cgroup.procs").unwrap_or_default();
        let lists: String = tree(&self.path, 8).into_iter().map(listed).collect();
        lists.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    pub fn attach(&self, pid: u32) -> anyhow::Result<()> {
        write(&self.path, "cgroup.procs", pid).context("cannot move a process")
    }
}

/// Returns a directory and its subdirectories, down to `depth` levels.
pub fn tree(path: &Path, depth: usize) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten().filter(|_| depth > 0);
    let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| tree(&child.path(), depth - 1)).chain([path.to_owned()]).collect()
}

/// Returns the CPU time that a running process has used.
pub fn process_seconds(pid: u32) -> Option<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The process's name, in brackets, may contain spaces.
    let ticks =
        stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2).map(|ticks| ticks.parse::<f64>().ok());
    Some(ticks.sum::<Option<f64>>()? / rustix::param::clock_ticks_per_second() as f64)
}
