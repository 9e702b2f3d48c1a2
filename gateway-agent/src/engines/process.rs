//! Any running process: one operator that stays where it is, with its latency on a Prometheus page.

use weir_model::catalog;
use weir_operators::api::clock;
use weir_proto::v1 as pb;

use super::{
    Counter, Driver, Job, groups,
    http::{self, Http},
    prometheus,
};
use crate::cpu::AdoptedCgroup;

const OPERATOR: &str = "process";

pub struct Process {
    job: Job,
    config: catalog::Process,
    http: Http,
}

impl Process {
    pub fn new(job: &Job, config: catalog::Process) -> anyhow::Result<Process> {
        Ok(Process { job: job.clone(), http: Http::to(&config.metrics, &job.engines.host)?, config })
    }

    async fn page(&self) -> anyhow::Result<String> {
        let server = &self.config.metrics;
        self.http.scrape(server.url.to_string(), http::token(server, &self.job.engines.host)?).await
    }
}

#[tonic::async_trait]
impl Driver for Process {
    async fn view(&mut self) -> anyhow::Result<pb::EngineView> {
        let node = &self.job.engines.node;
        Ok(pb::EngineView {
            operators: vec![OPERATOR.to_owned()],
            placement: [(OPERATOR.to_owned(), node.clone())].into(),
            running: true,
            abilities: Some(pb::EngineAbilities {
                cannot_move: "Weir did not start this process, and cannot start it elsewhere".to_owned(),
                restart_seconds: 0.0,
            }),
            ..Default::default()
        })
    }

    async fn preview(&mut self, pipeline: &pb::Pipeline) -> anyhow::Result<pb::EngineView> {
        let path = groups::locate(&self.config.group, &self.job.engines.args).await?;
        prometheus::check(&self.page().await?, &self.config.series, pipeline)?;
        let limit = AdoptedCgroup::open(&path).ok().and_then(|cgroup| cgroup.quota_millicores());
        let limits_millicores =
            limit.map(|limit| (self.job.engines.node.clone(), limit)).into_iter().collect();
        Ok(pb::EngineView { limits_millicores, ..self.view().await? })
    }
}

#[tonic::async_trait]
impl Counter for Process {
    async fn count(&mut self) -> anyhow::Result<Vec<pb::TaskCounters>> {
        let counters = prometheus::counters(&self.page().await?, &self.config.series)?;
        Ok(vec![pb::TaskCounters {
            operator: OPERATOR.to_owned(),
            seconds: clock::seconds(clock::now()),
            ..counters
        }])
    }
}
