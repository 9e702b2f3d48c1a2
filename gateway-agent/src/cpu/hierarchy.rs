//! Finds a cgroup in which this process may make others with CPU quotas.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use rustix::fs::{Access, access};

use super::group::{Group, Version, hand_down, lists, quota_millicores, read, remove_tree, write};

/// This is where a process stands in the hierarchy that has a given controller.
#[derive(Debug, PartialEq)]
struct Position {
    version: Version,
    mount: PathBuf,
    own: PathBuf,
}

/// The base is the cgroup in which Weir makes its groups. Dropping it moves this process back, if it had to
/// leave. Otherwise `cpu` stays enabled for the children, since other groups may have come to rely on it.
#[derive(Debug)]
pub struct Base {
    pub(super) version: Version,
    pub(super) ceiling_millicores: u32,
    path: PathBuf,
    /// This process moved to this group, to leave the base free of processes.
    refuge: Option<Group>,
}

/// Finds the position from the text of `/proc/self/mountinfo` and `/proc/self/cgroup`. A controller is in one
/// hierarchy only, so where version 1 has it, version 2 does not.
fn locate(controller: &str, mountinfo: &str, membership: &str) -> Option<Position> {
    let has_it = |list: &str| list.split(',').any(|name| name == controller);
    let find = |version: Version| {
        let own = membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            (if version == Version::V1 { has_it(controllers) } else { controllers.is_empty() })
                .then_some(Path::new(path))
        })?;
        mountinfo.lines().find_map(|line| {
            let (before, after) = line.split_once(" - ")?;
            let (before, after): (Vec<&str>, Vec<&str>) =
                (before.split(' ').collect(), after.split(' ').collect());
            let wanted = match version {
                Version::V1 => after[0] == "cgroup" && has_it(after.last()?),
                Version::V2 => after[0] == "cgroup2",
            };
            let (root, mount) =
                (before.get(3).filter(|_| wanted)?, PathBuf::from(before.get(4)?.replace("\\040", " ")));
            Some(Position {
                version,
                own: mount.components().chain(own.strip_prefix(root).ok()?.components()).collect(),
                mount,
            })
        })
    };
    find(Version::V1).or_else(|| find(Version::V2))
}

/// `process` is an id, or `self`.
fn position(process: &str) -> anyhow::Result<Position> {
    let read = |path: &str| fs::read_to_string(path).context("this system has no cgroups");
    locate("cpu", &read("/proc/self/mountinfo")?, &read(&format!("/proc/{process}/cgroup"))?)
        .context("no cgroup hierarchy with the cpu controller is mounted")
}

/// Returns the tightest memory limit of this process's cgroup and those above it.
pub fn memory_limit() -> Option<u64> {
    let [mountinfo, membership] = ["/proc/self/mountinfo", "/proc/self/cgroup"].map(fs::read_to_string);
    let Position { version, mount, own } = locate("memory", &mountinfo.ok()?, &membership.ok()?)?;
    let file = if version == Version::V1 { "memory.limit_in_bytes" } else { "memory.max" };
    let above = own.ancestors().take_while(|directory| directory.starts_with(&mount));
    above.filter_map(|directory| read(directory, file).ok()?.trim().parse().ok()).min()
}

/// Returns the mount point of the hierarchy that has the `cpu` controller.
pub fn mount() -> anyhow::Result<PathBuf> {
    Ok(position("self")?.mount)
}

pub fn of_process(pid: u32) -> Option<PathBuf> {
    Some(position(&pid.to_string()).ok()?.own)
}

fn lists_cpu(directory: &Path, file: &str) -> bool {
    lists(directory, file, "cpu")
}

fn writable(directory: &Path) -> bool {
    [directory, &directory.join("cgroup.procs")].iter().all(|path| access(*path, Access::WRITE_OK).is_ok())
}

impl Base {
    /// Claims `root` if it is given, or else this process's own cgroup or the nearest delegated one above it.
    pub fn claim(root: Option<&Path>) -> anyhow::Result<Base> {
        let Position { version, mount, own } = position("self")?;
        let first_choice = root.unwrap_or(&own);
        let above = first_choice.ancestors().take_while(|directory| directory.starts_with(&mount));
        let ceiling_millicores = above
            .clone()
            .filter_map(|directory| quota_millicores(version, directory))
            .min()
            .unwrap_or(u32::MAX);
        let at = |path: &Path| Base { version, ceiling_millicores, path: path.to_owned(), refuge: None };

        let mut base = at(first_choice);
        let Err(obstacle) = base.prepare() else { return Ok(base) };
        let mut delegated = above.skip(1).filter(|_| root.is_none() && version == Version::V2);
        // The children of such a group already have the `cpu` controller, so nothing has to change.
        let ready = |directory: &&Path| writable(directory) && lists_cpu(directory, "cgroup.subtree_control");
        delegated.find(ready).map(at).ok_or(obstacle)
    }

    fn prepare(&mut self) -> anyhow::Result<()> {
        let shown = self.path.display();
        ensure!(writable(&self.path), "{shown} is not a cgroup that this user may write to");
        // Below the root, a group that hands out CPU may hold no process. If it does, the kernel
        // makes it threaded, and its children can take no process.
        let kind = read(&self.path, "cgroup.type").ok();
        let (is_root, threaded) = (kind.is_none(), kind.is_some_and(|kind| kind.contains("threaded")));
        if self.version == Version::V1 || (lists_cpu(&self.path, "cgroup.subtree_control") && !threaded) {
            return Ok(());
        }
        ensure!(lists_cpu(&self.path, "cgroup.controllers"), "{shown} was not given the cpu controller");
        let (members, me) = (read(&self.path, "cgroup.procs")?, std::process::id());
        match members.trim() {
            members if is_root || members.is_empty() => {}
            members if members == me.to_string() => {
                if threaded {
                    self.clear_after_a_crash()?;
                }
                self.refuge
                    .insert(Group::create(self.version, self.path.join("weir-control"))?)
                    .attach(me)?;
            }
            _ => bail!("{shown} holds other processes"),
        }
        hand_down(&self.path)
    }

    /// Takes back the `cpu` controller that a killed run left enabled. That run's groups go first, or the
    /// kernel refuses.
    fn clear_after_a_crash(&self) -> anyhow::Result<()> {
        let children = fs::read_dir(&self.path)?.flatten();
        children
            .filter(|child| child.file_name().to_string_lossy().starts_with("weir-"))
            .for_each(|stale| remove_tree(&stale.path()));
        self.take_back()
    }

    fn take_back(&self) -> anyhow::Result<()> {
        let has_memory = lists(&self.path, "cgroup.subtree_control", "memory");
        write(&self.path, "cgroup.subtree_control", if has_memory { "-cpu -memory" } else { "-cpu" })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes a group for workers' groups, and tries a quota in it.
    pub(super) fn create(&self, name: &str) -> anyhow::Result<Group> {
        let group = Group::create(self.version, self.path.join(name))?;
        group.delegate()?;
        group.child("trial")?.limit(Some(0))?;
        Ok(group)
    }

    /// Removes what an agent that was killed left under `name`.
    pub fn sweep(&self, name: &str) {
        remove_tree(&self.path.join(name));
    }
}

impl Drop for Base {
    fn drop(&mut self) {
        if self.refuge.is_some() {
            let _ = self.take_back();
            let _ = write(&self.path, "cgroup.procs", std::process::id());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

    #[test]
    fn the_hierarchy_with_the_cpu_controller_is_found() {
        let own = |mounts: &str, membership| {
            locate("cpu", mounts, membership).map(|found| (found.version, found.own))
        };
        assert_eq!(
            own(V2, "0::/user.slice/a.scope\n"),
            Some((Version::V2, "/sys/fs/cgroup/user.slice/a.scope".into()))
        );

        // This is a container on a hybrid host, whose own group is the root of the mount.
        let hybrid = format!(
            "{V2}31 25 0:27 /box/1 /cg/cpuset rw - cgroup cgroup rw,cpuset\n32 25 0:28 /box/1 /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        );
        assert_eq!(
            own(&hybrid, "3:cpuset:/box/1\n2:cpu,cpuacct:/box/1/in\n0::/\n"),
            Some((Version::V1, "/cg/cpu/in".into()))
        );
        assert_eq!(own("22 1 8:1 / / rw - ext4 /dev/sda1 rw\n", "0::/\n"), None);
    }

    /// The kernel's files are imitated by plain ones.
    #[test]
    fn a_version_2_group_that_cannot_be_used_says_why() {
        let prepare = |controllers: &str, members: &str| {
            let directory = tempfile::tempdir().unwrap();
            let files = [
                ("type", "domain"),
                ("subtree_control", ""),
                ("controllers", controllers),
                ("procs", members),
            ];
            files.iter().for_each(|(name, text)| {
                fs::write(directory.path().join(format!("cgroup.{name}")), text).unwrap()
            });
            let mut base = Base {
                version: Version::V2,
                ceiling_millicores: 0,
                path: directory.path().into(),
                refuge: None,
            };
            base.prepare()
                .and_then(|()| read(directory.path(), "cgroup.subtree_control"))
                .unwrap_or_else(|error| error.to_string())
        };
        assert_eq!(prepare("cpu memory", ""), "+cpu +memory");
        assert!(prepare("cpuset memory", "").ends_with("was not given the cpu controller"));
        assert!(prepare("cpu memory", "1\n2\n").ends_with("holds other processes"));
    }
}
