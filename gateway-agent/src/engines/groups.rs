//! Limits an engine's processes on this node: through their systemd unit, through their own cgroup,
//! or by moving them into one of the agent's.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tokio::task::block_in_place;
use weir_model::catalog::Adopted;

use super::{AppliedLimit, Args, Counter, CpuTime, Job, Reading, Worker, claims::Claim, journal::Journal};
use crate::cpu::{self, AdoptedCgroup, Group};

const SYSTEMD_WAIT: Duration = Duration::from_secs(10);

/// These are the original settings to put back. They are stored before anything is changed.
#[derive(prost::Message)]
struct OriginalLimits {
    /// Each systemd unit maps to its quota in millicores, or to 0 if it had none.
    #[prost(btree_map = "string, uint32", tag = "1")]
    units: BTreeMap<String, u32>,
    /// The key is the cgroup's path.
    #[prost(btree_map = "string, message", tag = "2")]
    cgroups: BTreeMap<String, Settings>,
    /// Each process id maps to the cgroup that the process was taken from.
    #[prost(btree_map = "uint32, string", tag = "3")]
    homes: BTreeMap<u32, String>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Settings {
    #[prost(btree_map = "string, string", tag = "1")]
    files: BTreeMap<String, String>,
}

pub struct CgroupWorker {
    job: Job,
    /// `None` selects the processes that name this node and this pipeline on their command lines.
    adopted: Option<Adopted>,
    counter: Box<dyn Counter>,
    found: Journal<OriginalLimits>,
    own: Option<Group>,
    /// The adopted cgroup is claimed, or a second pipeline would take the first one's limit for the original.
    claim: Option<Claim>,
    /// The last call to `limit` found these two.
    cgroup: Option<AdoptedCgroup>,
    marked: Vec<u32>,
}

async fn systemctl(arguments: &[&str]) -> anyhow::Result<String> {
    let output = tokio::process::Command::new("systemctl")
        .arg("--no-ask-password")
        .args(arguments)
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(SYSTEMD_WAIT, output).await.context("systemd does not answer")?;
    let output = output.context("cannot run systemctl")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "systemctl failed: {}", complaint.lines().next().unwrap_or_default());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Sets the quota through systemd, which would overwrite one that was written to the cgroup directly.
async fn set_unit_quota(unit: &str, millicores: u32) -> anyhow::Result<()> {
    let quota =
        if millicores == 0 { String::new() } else { format!("{}.{}%", millicores / 10, millicores % 10) };
    match systemctl(&["set-property", "--runtime", "--", unit, &format!("CPUQuota={quota}")]).await {
        Err(error) if !rustix::process::geteuid().is_root() => {
            bail!("{error:#} (an agent that is not root needs a polkit rule for {unit})")
        }
        outcome => outcome.map(drop),
    }
}

/// Returns the directory of an adopted cgroup, if the agent's flags let pipelines use it.
pub async fn locate(adopted: &Adopted, args: &Args) -> anyhow::Result<PathBuf> {
    match adopted {
        Adopted::Unit(unit) => {
            let is_allowed = args.allow_unit.iter().any(|allowed| allowed == unit || allowed == "*");
            ensure!(is_allowed, "pipelines may not adopt {unit}; start the agent with --allow-unit {unit}");
            let group = systemctl(&["show", "--property=ControlGroup", "--value", "--", unit]).await?;
            ensure!(!group.is_empty(), "{unit} is not running");
            Ok(cpu::mount()?.join(group.trim_start_matches('/')))
        }
        Adopted::Cgroup(path) => {
            let refusal = || format!("pipelines may not adopt {path}; start the agent with --allow-cgroup");
            let allowed: Vec<PathBuf> =
                args.allow_cgroup.iter().filter_map(|tree| tree.canonicalize().ok()).collect();
            let is_inside =
                |path: &Path| allowed.iter().chain(&args.allow_cgroup).any(|tree| path.starts_with(tree));
            match Path::new(path).canonicalize() {
                Ok(real) if is_inside(&real) => AdoptedCgroup::open(&real).map(|_| real),
                Err(error) if is_inside(Path::new(path)) => bail!("cannot use {path}: {error}"),
                _ => bail!(refusal()),
            }
        }
    }
}

fn is_marked(command_line: &[u8], node: &str, pipeline: &str) -> bool {
    let has =
        |mark: String| command_line.split(|byte| *byte == 0).any(|argument| argument == mark.as_bytes());
    has(format!("-Dweir.node={node}")) && has(format!("-Dweir.pipeline={pipeline}"))
}

fn marked(job: &Job) -> Vec<u32> {
    let pids = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_ours = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| is_marked(&line, &job.engines.node, &job.name))
    };
    block_in_place(|| pids.filter(is_ours).collect())
}

fn process_times(pids: &[u32]) -> impl Iterator<Item = (String, CpuTime)> {
    pids.iter().filter_map(|&pid| {
        Some((pid.to_string(), CpuTime { used_seconds: cpu::process_seconds(pid)?, throttled_seconds: 0.0 }))
    })
}

pub fn cpu_times(cgroup: &AdoptedCgroup) -> BTreeMap<String, CpuTime> {
    let used = cgroup.used_seconds();
    let own =
        CpuTime { used_seconds: used.unwrap_or_default(), throttled_seconds: cgroup.throttled_seconds() };
    let members = if used.is_none() { cgroup.members() } else { Vec::new() };
    process_times(&members).chain([(cgroup.path().display().to_string(), own)]).collect()
}

impl CgroupWorker {
    pub fn new(
        job: &Job,
        adopted: Option<Adopted>,
        counter: Box<dyn Counter>,
    ) -> anyhow::Result<CgroupWorker> {
        let found = Journal::open(job, "limits")?;
        Ok(CgroupWorker {
            job: job.clone(),
            adopted,
            counter,
            found,
            own: None,
            claim: None,
            cgroup: None,
            marked: Vec::new(),
        })
    }

    async fn limit_adopted(&mut self, adopted: &Adopted, millicores: Option<u32>) -> anyhow::Result<()> {
        let path = locate(adopted, &self.job.engines.args).await?;
        // systemd gives a unit the controller only with its first quota.
        self.cgroup = AdoptedCgroup::open(&path).or_else(|_| AdoptedCgroup::without_controller(&path)).ok();
        let in_force = self.cgroup.as_ref().and_then(AdoptedCgroup::quota_millicores);
        let Some(millicores) = millicores else { return Ok(()) };
        if self.claim.is_none() {
            let refusal = format!("the pipeline `{}` tunes it already", self.job.name);
            self.claim = Some(self.job.engines.claims.take(&path.to_string_lossy(), &refusal)?);
        }
        match adopted {
            _ if in_force == Some(millicores) => return Ok(()),
            Adopted::Unit(unit) => {
                self.found.record.units.entry(unit.clone()).or_insert(in_force.unwrap_or_default());
                self.found.save()?;
                set_unit_quota(unit, millicores).await?;
            }
            Adopted::Cgroup(_) => {
                let cgroup = AdoptedCgroup::open(&path)?;
                let settings = Settings { files: cgroup.settings().into_iter().collect() };
                self.found.record.cgroups.entry(path.display().to_string()).or_insert(settings);
                self.found.save()?;
                cgroup.limit(millicores)?;
            }
        }
        self.cgroup = Some(AdoptedCgroup::open(&path)?);
        Ok(())
    }

    fn limit_marked(&mut self, millicores: Option<u32>) -> anyhow::Result<()> {
        let (enforcer, name) = (&self.job.engines.enforcer, &self.job.name);
        self.marked = marked(&self.job);
        let own = match &mut self.own {
            Some(own) => own,
            empty => empty.insert(enforcer.group(&format!("{name}-engine"))?),
        };
        let Some(millicores) = millicores else { return Ok(()) };
        let (cgroup, millicores) =
            (AdoptedCgroup::open(own.path())?, millicores.min(enforcer.ceiling_millicores));
        if cgroup.quota_millicores() != Some(millicores) {
            cgroup.limit(millicores)?;
        }
        let inside = cgroup.members();
        self.found.record.homes.retain(|pid, _| inside.contains(pid));
        for &pid in self.marked.iter().filter(|pid| !inside.contains(pid)) {
            // A process without a cgroup has just ended.
            let Some(home) = cpu::of_process(pid) else { continue };
            self.found.record.homes.insert(pid, home.display().to_string());
            self.found.save()?;
            block_in_place(|| cgroup.attach(pid))?;
        }
        self.cgroup = Some(cgroup);
        Ok(())
    }

    /// Moves the processes back to their original cgroups, with any children that they have started since.
    fn send_home(&mut self, homes: &BTreeMap<u32, String>) {
        for pid in
            self.own.iter().flat_map(|own| AdoptedCgroup::open(own.path())).flat_map(|own| own.members())
        {
            let Some(home) = homes.get(&pid).or(homes.values().next()) else { continue };
            if let Err(error) = fs::write(Path::new(home).join("cgroup.procs"), pid.to_string()) {
                tracing::warn!(pipeline = self.job.name, "cannot put process {pid} back in {home}: {error}");
            }
        }
        self.own.take().into_iter().for_each(|own| drop(own.limit(None)));
    }
}

#[tonic::async_trait]
impl Worker for CgroupWorker {
    async fn limit(&mut self, millicores: Option<u32>) -> anyhow::Result<AppliedLimit> {
        self.cgroup = None;
        let outcome = match self.adopted.clone() {
            Some(adopted) => self.limit_adopted(&adopted, millicores).await,
            None => self.limit_marked(millicores),
        };
        let pid = self
            .marked
            .first()
            .copied()
            .or_else(|| self.cgroup.as_ref()?.members().into_iter().min())
            .unwrap_or_default();
        // Advice for a worker without a quota starts from all that it can use.
        let unlimited = millicores.map_or(self.job.engines.capacity_millicores, |_| 0);
        Ok(match outcome {
            Ok(()) => AppliedLimit {
                millicores: self
                    .cgroup
                    .as_ref()
                    .and_then(AdoptedCgroup::quota_millicores)
                    .unwrap_or(unlimited),
                note: String::new(),
                pid,
            },
            Err(error) => {
                AppliedLimit { millicores: 0, note: format!("it has no CPU limit: {error:#}"), pid }
            }
        })
    }

    async fn observe(&mut self) -> anyhow::Result<Reading> {
        let tasks = self.counter.count().await?;
        let Job { engines, name, .. } = &self.job;
        ensure!(
            self.adopted.is_some() || !self.marked.is_empty() || tasks.is_empty(),
            "no process here has both -Dweir.node={} and -Dweir.pipeline={name} among its arguments",
            engines.node
        );
        Ok(Reading {
            tasks,
            cpu: self.cgroup.as_ref().map_or_else(|| process_times(&self.marked).collect(), cpu_times),
        })
    }

    async fn release(&mut self) {
        let OriginalLimits { units, cgroups, homes } = std::mem::take(&mut self.found.record);
        let warn = |name: &str, error: anyhow::Error| {
            tracing::warn!("cannot give {name} its own CPU limit back: {error:#}")
        };
        for (unit, millicores) in units {
            if let Err(error) = set_unit_quota(&unit, millicores).await {
                warn(&unit, error);
                self.found.record.units.insert(unit, millicores);
            }
        }
        for (path, settings) in cgroups {
            let Ok(cgroup) = AdoptedCgroup::open(Path::new(&path)) else { continue };
            cgroup.restore(|file| settings.files.get(file)).unwrap_or_else(|error| warn(&path, error));
        }
        block_in_place(|| self.send_home(&homes));
        let _ = self.found.save();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_that_names_both_exactly_is_taken() {
        let is_taken = |line: &str| is_marked(line.as_bytes(), "edge-1", "counts");
        assert!(is_taken("java\0-Dweir.pipeline=counts\0-Xmx1g\0-Dweir.node=edge-1\0"));
        assert!(!is_taken("java\0-Dweir.pipeline=counts\0-Dweir.node=edge-10\0"));
        assert!(!is_taken("java\0-Dweir.node=edge-1\0"));
        assert!(!is_taken("sh\0-c\0java -Dweir.pipeline=counts -Dweir.node=edge-1\0"));
    }

    #[test]
    fn the_first_releases_journal_says_what_to_put_back() {
        let stored = crate::stored::unpack();
        let found: OriginalLimits =
            super::super::journal::read(&stored.path().join("engine-journal")).unwrap();
        assert_eq!(
            found.cgroups["/sys/fs/cgroup/cpu/weir-adopted"].files["cpu.cfs_quota_us"].trim(),
            "70000"
        );
    }
}
