//! Kubernetes pods. Those on one node are one operator, named after the node, and share its limit equally.

mod api;
mod pod;

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use serde_json::Value;
use weir_model::catalog;
use weir_operators::api::clock;
use weir_proto::v1 as pb;

use super::{
    AppliedLimit, CpuTime, Driver, Job, Reading, Worker, groups,
    http::{Http, items},
    journal::Journal,
    prometheus,
};
use crate::cpu::{self, AdoptedCgroup};
use api::Api;
use pod::{Cpu, Pod};

/// The levels are `kubepods`, QoS class, pod and container, plus more if the kubelet runs in a container.
const CGROUP_DEPTH: usize = 6;
const CPU_COUNTER: &str = "process_cpu_seconds_total";

#[derive(prost::Message)]
struct OriginalLimits {
    /// The key is the pod's uid.
    #[prost(btree_map = "string, message", tag = "1")]
    pods: BTreeMap<String, Original>,
}

/// This is what a pod had before its first resize. It has the names too, since the pod may lose its labels.
#[derive(Clone, PartialEq, prost::Message)]
struct Original {
    #[prost(string, tag = "1")]
    pod: String,
    #[prost(string, tag = "2")]
    container: String,
    #[prost(message, required, tag = "3")]
    cpu: Cpu,
}

pub struct Pods {
    job: Job,
    config: catalog::Pods,
    api: Api,
    scraper: Http,
    found: Journal<OriginalLimits>,
    /// The last call to `limit` found these pods on this node.
    here: Vec<Pod>,
    /// The key is the container's id.
    cgroups: BTreeMap<String, Option<AdoptedCgroup>>,
}

impl Pods {
    pub fn new(job: &Job, config: catalog::Pods) -> anyhow::Result<Pods> {
        Ok(Pods {
            api: Api::new(&job.engines.args)?,
            scraper: Http::new(None)?,
            found: Journal::open(job, "pods")?,
            job: job.clone(),
            config,
            here: Vec::new(),
            cgroups: BTreeMap::new(),
        })
    }

    async fn everywhere(&self) -> anyhow::Result<Vec<Pod>> {
        self.live(&self.api.list(&self.config, None).await?)
    }

    fn live(&self, listed: &Value) -> anyhow::Result<Vec<Pod>> {
        let live = items(&listed["items"]).iter().filter(|pod| pod::is_live(pod));
        live.map(|pod| Pod::read(pod, self.config.container.as_deref())).collect()
    }

    async fn page(&self, pod: &Pod) -> anyhow::Result<String> {
        let url = format!(
            "http://{}{}",
            api::authority(&pod.address, &self.config.port.to_string()),
            self.config.path
        );
        self.scraper.scrape(url, None).await.with_context(|| format!("pod {}", pod.name))
    }

    /// Resizes a pod. It stores the pod's original CPU before the first change.
    async fn give(&mut self, pod: &Pod, millicores: u32) -> anyhow::Result<Pod> {
        let found = self.found.record.pods.get(&pod.uid).map(|original| original.cpu);
        let wanted = pod.resized(found.unwrap_or(pod.asked), millicores);
        if wanted == pod.asked {
            return Ok(pod.clone());
        }
        if found.is_none() {
            let original =
                Original { pod: pod.name.clone(), container: pod.container.clone(), cpu: pod.asked };
            self.found.record.pods.insert(pod.uid.clone(), original);
            self.found.save().inspect_err(|_| _ = self.found.record.pods.remove(&pod.uid))?;
        }
        let resized = self.api.resize(&self.config, &pod.name, pod::patch(&pod.uid, &pod.container, wanted));
        Pod::read(&resized.await?, Some(&pod.container))
    }

    async fn give_back(&self, uid: &str, Original { pod, container, cpu }: &Original) -> anyhow::Result<()> {
        self.api.resize(&self.config, pod, pod::patch(uid, container, *cpu)).await.map(drop)
    }

    /// Restores and forgets the pods that are no longer listed. A listed pod may become live again.
    async fn let_go(&mut self, listed: &Value) {
        let is_listed = |uid: &str| items(&listed["items"]).iter().any(|pod| pod["metadata"]["uid"] == uid);
        let gone: Vec<_> = self.found.record.pods.extract_if(.., |uid, _| !is_listed(uid)).collect();
        for (uid, original) in &gone {
            // Most of these pods have been deleted, so the server refuses the resize.
            if let Err(error) = self.give_back(uid, original).await {
                tracing::debug!(pipeline = self.job.name, "{error:#}");
            }
        }
        if !gone.is_empty() {
            let _ = self.found.save();
        }
    }

    /// Finds the containers' cgroups. They are only read, since the kubelet owns them.
    fn find_cgroups(&mut self) {
        self.cgroups.retain(|id, _| self.here.iter().any(|pod| pod.container_id == *id));
        let new = self
            .here
            .iter()
            .map(|pod| &pod.container_id)
            .filter(|id| !id.is_empty() && !self.cgroups.contains_key(*id));
        for id in new.cloned().collect::<Vec<_>>() {
            let all =
                self.job.engines.args.allow_cgroup.iter().flat_map(|tree| cpu::tree(tree, CGROUP_DEPTH));
            // CRI-O gives a container's monitor a group with the same id in its name.
            let is_its = |name: &str| name.contains(&id) && !name.contains("conmon");
            // Version 1 has a group in each hierarchy, and the one that opens has the quota.
            let cgroup = tokio::task::block_in_place(|| {
                all.filter(|path| path.file_name().is_some_and(|name| is_its(&name.to_string_lossy())))
                    .find_map(|path| AdoptedCgroup::open(&path).ok())
            });
            self.cgroups.insert(id, cgroup);
        }
    }

    fn read(&self, pod: &Pod, page: &str, reading: &mut Reading) -> anyhow::Result<()> {
        let (counters, series) =
            (prometheus::counters(page, &self.config.series)?, format!("{}/{}", pod.uid, pod.container_id));
        match self.cgroups.get(&pod.container_id).and_then(Option::as_ref) {
            Some(cgroup) if cgroup.used_seconds().is_some() => reading.cpu.extend(groups::cpu_times(cgroup)),
            // The pod's processes cannot be seen from here, so only the pod itself can tell.
            cgroup => {
                let unknown = || {
                    format!(
                        "no cgroup under an --allow-cgroup has its CPU time, and its page has no `{CPU_COUNTER}`"
                    )
                };
                let throttled_seconds = cgroup.map_or(0.0, AdoptedCgroup::throttled_seconds);
                let used_seconds = prometheus::sum(page, CPU_COUNTER).with_context(unknown)?;
                reading.cpu.insert(series.clone(), CpuTime { used_seconds, throttled_seconds });
            }
        }
        reading.tasks.push(pb::TaskCounters {
            operator: pod.node.clone(),
            series,
            seconds: clock::seconds(clock::now()),
            ..counters
        });
        Ok(())
    }
}

fn view_of(pods: &[Pod]) -> pb::EngineView {
    let mut limits_millicores: BTreeMap<String, u32> = BTreeMap::new();
    for pod in pods {
        let sum = limits_millicores.entry(pod.node.clone()).or_default();
        *sum = sum.saturating_add(pod.asked.limit);
    }
    pb::EngineView {
        operators: limits_millicores.keys().cloned().collect(),
        placement: limits_millicores.keys().map(|node| (node.clone(), node.clone())).collect(),
        running: !pods.is_empty(),
        error: if pods.is_empty() {
            "no running pod has the labels of `selector`".to_owned()
        } else {
            String::new()
        },
        abilities: Some(pb::EngineAbilities {
            cannot_move: "Kubernetes decides where pods run".to_owned(),
            restart_seconds: 0.0,
        }),
        limits_millicores,
        ..Default::default()
    }
}

#[tonic::async_trait]
impl Driver for Pods {
    async fn view(&mut self) -> anyhow::Result<pb::EngineView> {
        Ok(view_of(&self.everywhere().await?))
    }

    async fn preview(&mut self, pipeline: &pb::Pipeline) -> anyhow::Result<pb::EngineView> {
        let pods = self.everywhere().await?;
        let view = view_of(&pods);
        let nearest =
            pods.iter().max_by_key(|pod| pod.node == self.job.engines.node).context(view.error.clone())?;
        prometheus::check(&self.page(nearest).await?, &self.config.series, pipeline)?;
        Ok(view)
    }
}

#[tonic::async_trait]
impl Worker for Pods {
    async fn limit(&mut self, millicores: Option<u32>) -> anyhow::Result<AppliedLimit> {
        self.here.clear();
        let listed = self.api.list(&self.config, Some(&self.job.engines.node)).await?;
        self.let_go(&listed).await;
        let pods = self.live(&listed)?;
        let (count, mut note) = (pods.len() as u32, None);
        // A limit that equals the pods' total, as at the start, leaves unequal pods as they are.
        let asked: u64 = pods.iter().map(|pod| u64::from(pod.asked.limit)).sum();
        let wanted = millicores.filter(|millicores| u64::from(*millicores) != asked);
        for (index, mut pod) in pods.into_iter().enumerate() {
            if let Some(millicores) = wanted {
                let share = millicores / count + u32::from((index as u32) < millicores % count);
                match self.give(&pod, share).await {
                    Ok(resized) => pod = resized,
                    Err(error) => note = Some(format!("{error:#}")),
                }
            }
            let is_silent = || {
                pod.limit_in_force
                    .is_none()
                    .then(|| format!("the kubelet does not say what limit pod {} has", pod.name))
            };
            note = note.or(pod.obstacle.clone()).or_else(is_silent);
            self.here.push(pod);
        }
        let in_force =
            self.here.iter().try_fold(0u32, |sum, pod| Some(sum.saturating_add(pod.limit_in_force?)));
        Ok(AppliedLimit { millicores: in_force.unwrap_or_default(), note: note.unwrap_or_default(), pid: 0 })
    }

    /// A pod that is starting has no metrics page yet, so this fails only if no pod can be read.
    async fn observe(&mut self) -> anyhow::Result<Reading> {
        self.find_cgroups();
        let (pages, mut reading) =
            (join_all(self.here.iter().map(|pod| self.page(pod))).await, Reading::default());
        let mut failure = String::new();
        for (pod, page) in self.here.iter().zip(pages) {
            if let Err(error) = page.and_then(|page| {
                self.read(pod, &page, &mut reading).with_context(|| format!("pod {}", pod.name))
            }) {
                failure = format!("{error:#}");
            }
        }
        ensure!(failure.is_empty() || !reading.tasks.is_empty(), failure);
        Ok(reading)
    }

    async fn release(&mut self) {
        if self.found.record.pods.is_empty() {
            return;
        }
        for (uid, original) in self.found.record.pods.clone() {
            match self.give_back(&uid, &original).await {
                Ok(()) => drop(self.found.record.pods.remove(&uid)),
                Err(error) => {
                    tracing::warn!(pipeline = self.job.name, "a pod keeps Weir's CPU limit: {error:#}")
                }
            }
        }
        let _ = self.found.save();
    }
}
