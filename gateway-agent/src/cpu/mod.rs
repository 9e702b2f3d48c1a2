//! CPU limits: a cgroup for each worker, or, failing that, a worker that throttles itself.

mod foreign;
mod group;
mod hierarchy;

use std::{os::unix::ffi::OsStrExt, path::Path};

use anyhow::Context;
pub use foreign::{AdoptedCgroup, process_seconds, tree};
pub use group::Group;
use group::Version;
pub use hierarchy::{Base, memory_limit, mount, of_process};
use parking_lot::Mutex;
use weir_proto::v1 as pb;

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    Auto,
    /// Refuse to start without one.
    Cgroup,
    Cooperative,
}

pub(crate) struct Enforcer {
    pub kind: pb::Enforcement,
    /// This says why no cgroup is used.
    pub note: String,
    /// This is the tightest quota above the workers. Version 1 refuses a higher one below it.
    pub ceiling_millicores: u32,
    /// The agent's group is removed before the base is given back.
    claimed: Mutex<Option<(Group, Base)>>,
}

/// Returns the name of an agent's cgroup. A data directory has one agent, so no two share a name, and an
/// agent finds what it left behind when it was killed.
pub fn group_name(node: &str, data_dir: &Path) -> String {
    format!("weir-{node}-{:08x}", crc32fast::hash(data_dir.as_os_str().as_bytes()))
}

impl Enforcer {
    pub fn new(wanted: Wanted, root: Option<&Path>, name: &str) -> anyhow::Result<Enforcer> {
        let cooperative = |note: String| {
            Ok(Enforcer {
                kind: pb::Enforcement::Cooperative,
                note,
                ceiling_millicores: u32::MAX,
                claimed: Mutex::default(),
            })
        };
        if wanted == Wanted::Cooperative {
            return cooperative("that was asked for".to_owned());
        }
        match Base::claim(root).and_then(|base| Ok((base.create(name)?, base))) {
            Ok((group, base)) => Ok(Enforcer {
                kind: if base.version == Version::V1 {
                    pb::Enforcement::CgroupV1
                } else {
                    pb::Enforcement::CgroupV2
                },
                note: String::new(),
                ceiling_millicores: base.ceiling_millicores,
                claimed: Mutex::new(Some((group, base))),
            }),
            Err(error) if wanted == Wanted::Auto => {
                tracing::warn!("workers will throttle themselves, since no cgroup can be used: {error:#}");
                cooperative(format!("{error:#}"))
            }
            Err(error) => Err(error.context("no cgroup can be used")),
        }
    }

    /// Puts a process in a cgroup of its own. Returns `None` where workers throttle themselves.
    pub fn confine(&self, name: &str, pid: u32) -> anyhow::Result<Option<Group>> {
        let Some((group, _)) = &*self.claimed.lock() else { return Ok(None) };
        let child = group.child(name)?;
        child.attach(pid)?;
        Ok(Some(child))
    }

    /// Makes an empty group for processes that cannot throttle themselves.
    pub fn group(&self, name: &str) -> anyhow::Result<Group> {
        let claimed = self.claimed.lock();
        claimed
            .as_ref()
            .with_context(|| format!("the agent has no cgroup, since {}", self.note))?
            .0
            .child(name)
    }

    /// Bounds all workers together, where the cgroup can. The kernel then ends the largest of them, and
    /// not the agent or its whole pod.
    pub fn limit_memory(&self, bytes: u64) {
        let claimed = self.claimed.lock();
        if let Some(Err(error)) = claimed
            .as_ref()
            .filter(|(group, _)| group.has_memory())
            .map(|(group, _)| group.limit_memory(bytes))
        {
            tracing::warn!("the memory of all workers together is not limited: {error:#}");
        }
    }

    /// Removes the groups that the agent made.
    pub fn release(&self) {
        self.claimed.lock().take();
    }
}
