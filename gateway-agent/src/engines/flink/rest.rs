//! A JobManager's REST API.

use std::{collections::HashMap, time::Duration};

use ::http::{Method, StatusCode};
use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use weir_model::catalog::Server;

use super::plan::{self, Plan};
use crate::engines::{
    Job,
    http::{self, ANSWER_WAIT, Call, Http, items, text},
};

/// The calls that upload a jar or run a job's `main` may take this long.
const SUBMIT_WAIT: Duration = Duration::from_secs(90);
/// A TaskManager offers an external resource whose name is this prefix and its node's name.
const RESOURCE_PREFIX: &str = "weir-";

pub struct Rest {
    job: Job,
    server: Server,
    http: Http,
    /// The key is the job's id. Other pipelines' jobs have `None`.
    plans: HashMap<String, Option<Plan>>,
}

/// Flink has answered a request with an error.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub cause: String,
}

/// This is a job as the overview lists it. Unlike the job's own page, the overview is never cached.
#[derive(Clone, Debug)]
pub struct Listed {
    pub id: String,
    pub state: String,
    pub has_all_tasks_up: bool,
}

impl Listed {
    pub fn has_ended(&self) -> bool {
        ["FINISHED", "CANCELED", "FAILED"].contains(&self.state.as_str())
    }

    pub fn is_running(&self) -> bool {
        self.state == "RUNNING" && self.has_all_tasks_up
    }
}

/// Returns the innermost cause in a Java stack trace.
pub fn root_cause(trace: &str) -> String {
    let innermost = trace.lines().rev().find_map(|line| line.strip_prefix("Caused by: "));
    let line = innermost
        .or(trace.lines().find(|line| line.contains("Exception")))
        .or(trace.lines().next())
        .unwrap_or_default();
    let (class, message) =
        line.split_once(": ").filter(|(class, _)| !class.contains(' ')).unwrap_or(("", line));
    let class = class.rsplit('.').next().filter(|class| !class.is_empty()).map(|class| format!("{class}: "));
    format!("{}{:.400}", class.unwrap_or_default(), message.trim_end_matches('.'))
}

impl Rest {
    pub fn new(job: &Job, server: &Server) -> anyhow::Result<Rest> {
        Ok(Rest {
            http: Http::to(server, &job.engines.host)?,
            job: job.clone(),
            server: server.clone(),
            plans: HashMap::new(),
        })
    }

    /// Calls the API. The outer error means that the outcome is unknown.
    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, Vec<u8>)>,
    ) -> anyhow::Result<Result<Value, Refusal>> {
        let url = format!("{}{path}", self.server.url.to_string().trim_end_matches('/'));
        let wait = if path.starts_with("/jars/") { SUBMIT_WAIT } else { ANSWER_WAIT };
        let call =
            Call { method, body, wait, ..Call::get(url, http::token(&self.server, &self.job.engines.host)?) };
        let answer = self.http.call(call).await?;
        // These come from a proxy whose JobManager is away, or from a JobManager without a leader.
        ensure!(!(502..=504).contains(&answer.status.as_u16()), "Flink answers {}", answer.status);
        let body = answer.json().context("`rest` is not a JobManager's API")?;
        let cause = || root_cause(&items(&body["errors"]).iter().map(text).collect::<Vec<_>>().join("\n"));
        Ok(if answer.status.is_success() {
            Ok(body)
        } else {
            Err(Refusal { status: answer.status, cause: cause() })
        })
    }

    pub async fn try_get(&self, path: &str) -> anyhow::Result<Result<Value, Refusal>> {
        self.call(Method::GET, path, None).await
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        self.try_get(path)
            .await?
            .map_err(|refusal| anyhow!("Flink answers {}: {}", refusal.status, refusal.cause))
    }

    pub async fn post(&self, path: &str, body: &Value) -> anyhow::Result<Result<Value, Refusal>> {
        self.call(Method::POST, path, Some(("application/json", body.to_string().into()))).await
    }

    pub async fn cancel(&self, job: &str) -> anyhow::Result<()> {
        self.call(Method::PATCH, &format!("/jobs/{job}?mode=cancel"), None).await.map(drop)
    }

    pub async fn upload(&self, name: &str, jar: &[u8]) -> anyhow::Result<()> {
        let boundary = format!("{:032x}", rand::random::<u128>());
        let head = format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"jarfile\"; filename=\"{name}\"\r\nContent-Type: application/x-java-archive\r\n\r\n"
        );
        let body = [head.as_bytes(), jar, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
        let sent = self
            .call(
                Method::POST,
                "/jars/upload",
                Some((&format!("multipart/form-data; boundary={boundary}"), body)),
            )
            .await?;
        sent.map(drop).map_err(|refusal| anyhow!("Flink does not take the jar: {}", refusal.cause))
    }

    /// Returns the id of the jar that was uploaded under this name.
    pub async fn jar(&self, name: &str) -> anyhow::Result<Option<String>> {
        let jars =
            self.get("/jars").await.context("cannot list jars, for which `web.submit.enable` must be on")?;
        Ok(items(&jars["files"])
            .iter()
            .find(|jar| jar["name"] == name)
            .map(|jar| text(&jar["id"]).to_owned()))
    }

    /// Returns all jobs, newest first.
    pub async fn jobs(&self) -> anyhow::Result<Vec<Listed>> {
        let overview = self.get("/jobs/overview").await?;
        let mut jobs: Vec<&Value> =
            overview["jobs"].as_array().context("`rest` is not a JobManager's API")?.iter().collect();
        jobs.sort_by_key(|job| std::cmp::Reverse(job["start-time"].as_i64()));
        let listed = |job: &Value| {
            let [running, finished, total] =
                ["running", "finished", "total"].map(|key| job["tasks"][key].as_u64().unwrap_or_default());
            Listed {
                id: text(&job["jid"]).to_owned(),
                state: text(&job["state"]).to_owned(),
                has_all_tasks_up: running > 0 && running.saturating_add(finished) == total,
            }
        };
        Ok(jobs.into_iter().map(listed).collect())
    }

    pub async fn job(&self, id: &str) -> anyhow::Result<Option<Listed>> {
        Ok(self.jobs().await?.into_iter().find(|job| job.id == id))
    }

    /// Returns the pipeline's job, unless that has ended.
    pub async fn current(&mut self) -> anyhow::Result<Option<(Listed, Plan)>> {
        let mut jobs = self.jobs().await?;
        jobs.retain(|job| !job.has_ended());
        self.plans.retain(|id, _| jobs.iter().any(|job| job.id == *id));
        let mut found = Vec::new();
        for job in jobs {
            if !self.plans.contains_key(&job.id) {
                // A job that is being set up has no plan yet.
                let Ok(answer) = self.try_get(&format!("/jobs/{}/plan", job.id)).await? else { continue };
                let written = &answer["plan"];
                if items(&written["nodes"]).is_empty() {
                    continue;
                }
                self.plans.insert(
                    job.id.clone(),
                    plan::is_of(written, &self.job.name).then(|| Plan::read(written)).transpose()?,
                );
            }
            found.extend(self.plans[&job.id].clone().map(|plan| (job, plan)));
        }
        ensure!(found.len() < 2, "{} jobs run as `{}`; cancel all but one", found.len(), self.job.name);
        Ok(found.pop())
    }

    /// Returns the nodes that have a TaskManager.
    pub async fn nodes(&self) -> anyhow::Result<Vec<String>> {
        let listed = self.get("/taskmanagers").await?;
        let resources = items(&listed["taskmanagers"])
            .iter()
            .filter_map(|own| own["totalResource"]["extendedResources"].as_object());
        let names = resources
            .flat_map(|resources| resources.keys())
            .filter_map(|name| name.strip_prefix(RESOURCE_PREFIX));
        Ok(names.map(str::to_owned).collect::<std::collections::BTreeSet<_>>().into_iter().collect())
    }

    /// Returns the cause of the job's latest failure, if it has had one.
    pub async fn failure(&self, job: &str) -> Option<String> {
        let exceptions = self.get(&format!("/jobs/{job}/exceptions?maxExceptions=1")).await.ok()?;
        items(&exceptions["exceptionHistory"]["entries"])
            .first()
            .map(|entry| root_cause(text(&entry["stacktrace"])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_trace_is_cut_to_its_innermost_cause() {
        let trace = "a.b.Outer: failed\n\tat x\nCaused by: a.Middle: m\n\tat y\nCaused by: java.io.IOException: no space: /a.\n\t... 3 more";
        assert_eq!(root_cause(trace), "IOException: no space: /a");
        assert_eq!(root_cause("Not found: /jars"), "Not found: /jars");
    }
}
