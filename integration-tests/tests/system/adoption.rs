//! A process that Weir did not start, tuned through its own cgroup.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::PathBuf,
};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Cluster, Process, Workspace, counts_pipeline, cpu_cgroup, eventually, program, readings, signal, skip,
    whole_machine,
};

/// The service, in a cgroup of the test's own that has a quota of 700m.
struct Service {
    process: Process,
    address: String,
    cgroup: PathBuf,
    /// It keeps the place where the cgroup is.
    _first: Cluster,
}

impl Service {
    fn start(workspace: &Workspace) -> Option<Service> {
        let first = Cluster::start();
        first.has_cgroups().then_some(())?;
        first.write("in.jsonl", &readings(10, 10));
        first.apply(&counts_pipeline("p", "")).ok();
        let worker = cpu_cgroup(first.pipeline("p")["workers"][0]["pid"].as_u64().unwrap());
        let cgroup = worker.ancestors().nth(2).unwrap().join(format!("adopted-{}", std::process::id()));
        first.weir(&["delete", "p"]).ok();
        fs::create_dir(&cgroup).unwrap();
        let mut process = Process::spawn(program("test-service").arg(workspace.write("rate", "20")));
        let address = BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        fs::write(cgroup.join("cgroup.procs"), process.0.id().to_string()).unwrap();
        let service = Service { process, address, cgroup, _first: first };
        fs::write(service.quota_file(), "70000").unwrap();
        Some(service)
    }

    fn quota_file(&self) -> PathBuf {
        ["cpu.max", "cpu.cfs_quota_us"]
            .map(|file| self.cgroup.join(file))
            .into_iter()
            .find(|file| file.exists())
            .unwrap()
    }

    fn millicores(&self) -> u32 {
        fs::read_to_string(self.quota_file())
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u32>()
            .unwrap_or(0)
            / 100
    }

    fn pipeline(&self, settings: &str) -> String {
        format!(
            "name: api
slo: {{p95: 250ms}}
{settings}
engine:
  kind: process
  pin: cloud-1
  config: {{cgroup: {}, metrics: 'http://{}/metrics', histogram: job_seconds, backlog: jobs_waiting}}",
            self.cgroup.display(),
            self.address
        )
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.process.end(Signal::KILL);
        fs::remove_dir(&self.cgroup).unwrap();
    }
}

#[test]
fn an_adopted_cgroup_follows_its_load_and_gets_its_own_quota_back_even_after_a_crash() {
    let _machine = whole_machine();
    let workspace = Workspace::new();
    let Some(service) = Service::start(&workspace) else {
        return skip("it needs root, or a delegated cgroup");
    };
    let cluster = Cluster::start_in(workspace, |up| _ = up.arg("--allow-cgroup").arg(&service.cgroup));
    let (file, path) = (service.pipeline(""), service.cgroup.display().to_string());
    cluster.apply(&file.replace(&path, &format!("{path}/.."))).fails(2, "--allow-cgroup");
    cluster.apply(&file.replace("job_seconds", "job_second")).fails(2, "job_seconds");
    cluster.apply(&file.replace("250ms", "2s")).fails(2, "below the objective");

    cluster.apply(&service.pipeline("mode: advise\ncpu_limit: {max: 500m}")).ok();
    cluster.decision_when("a cut is advised", |decision| decision["outcome"] == "advised");
    assert_eq!(service.millicores(), 700);

    cluster.apply(&file).ok();
    eventually("its quota is cut", || (service.millicores() < 300).then_some(()));
    cluster.apply(&file.replace("name: api", "name: twin")).ok();
    cluster.wait_for_problem("twin", Some("`api` tunes it already"));
    cluster.weir(&["delete", "twin"]).ok();
    cluster.weir(&["migrate", "api/process", "--to", "edge-1"]).fails(1, "did not start this process");
    cluster.write("rate", "400");
    let is_served = |api: &Value| api["late"] == false && api["offered_per_second"].as_f64() > Some(350.0);
    let api = eventually("it keeps up again", || Some(cluster.pipeline("api")).filter(is_served));
    assert!(
        service.millicores() > 400 && api["workers"][0]["used_millicores"].as_f64() > Some(300.0),
        "{api:#}"
    );
    cluster.assert_replayed();

    signal(cluster.pid("cloud-1"), Signal::KILL);
    cluster.write("rate", "20");
    eventually("the next agent cuts it", || (service.millicores() < 300).then_some(()));
    cluster.weir(&["delete", "api"]).ok();
    assert_eq!(service.millicores(), 700);
}
