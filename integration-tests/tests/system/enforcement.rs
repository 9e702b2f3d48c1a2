//! CPU limits, measured from outside by the kernel's count for the worker's process.

use std::time::{Duration, Instant};

use crate::harness::{
    Cluster, Process, Workspace, counts_pipeline, cpu_cgroup, eventually, program, quota_of, readings, skip,
    whole_machine,
};

fn measured_millicores(pid: u64) -> f64 {
    let ticks = || {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        stat.rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(11)
            .take(2)
            .map(|field| field.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    let (start, before) = (Instant::now(), ticks());
    std::thread::sleep(Duration::from_secs(3));
    1000.0 * (ticks() - before)
        / rustix::param::clock_ticks_per_second() as f64
        / start.elapsed().as_secs_f64()
}

fn assert_use_follows_the_limit(cluster: &Cluster) {
    cluster.write("in.jsonl", &readings(1000, 10));
    // It reads as fast as it can, on three threads, and lets nothing through.
    let busy = |limit| {
        format!(
            "name: busy
cpu_limit: {{min: {limit}m, max: {limit}m}}
operators:
  - {{name: a, kind: file-source, pin: cloud-1, config: {{path: in.jsonl, loop: true}}}}
  - {{name: b, kind: file-source, pin: cloud-1, config: {{path: in.jsonl, loop: true}}}}
  - {{name: none, kind: range-filter, pin: cloud-1, config: {{ranges: {{row: {{max: -1}}}}}}}}
  - {{name: out, kind: file-sink, pin: cloud-1, config: {{path: out.jsonl}}}}
streams: [{{from: a, to: none}}, {{from: b, to: none}}, {{from: none, to: out}}]"
        )
    };
    // On a small machine, other tests take a share of the cores.
    let obtainable = 500.0 * std::thread::available_parallelism().unwrap().get() as f64;
    let mut pids = Vec::new();
    for limit in [500, 1500, 500] {
        cluster.apply(&busy(limit)).ok();
        let worker = &cluster.pipeline("busy")["workers"][0];
        let pid = worker["pid"].as_u64().unwrap();
        assert_eq!(worker["limit_millicores"], limit);
        if cluster.has_cgroups() {
            assert_eq!(quota_of(pid), limit * 100);
        }
        let measured = measured_millicores(pid);
        let expected = 0.8 * obtainable.min(limit.into())..1.2 * f64::from(limit);
        assert!(expected.contains(&measured), "{measured:.0}m under a limit of {limit}m");
        pids.push(pid);
    }
    assert!(pids.iter().all(|pid| *pid == pids[0]), "the limit changes live");
}

#[test]
fn a_busy_worker_follows_its_cgroup_quota_up_and_down() {
    let _machine = whole_machine();
    let cluster = Cluster::start();
    if !cluster.has_cgroups() {
        return skip("it needs root, or a delegated cgroup");
    }
    assert_use_follows_the_limit(&cluster);
}

#[test]
fn without_a_cgroup_a_busy_worker_throttles_itself_and_says_so() {
    let _machine = whole_machine();
    if !cfg!(target_os = "linux") {
        return skip("it reads a process's CPU time from /proc");
    }
    let cluster = Cluster::start_in(Workspace::new(), |up| _ = up.env("WEIR_ENFORCEMENT", "cooperative"));
    assert_eq!(cluster.weir(&["status"]).ok()["nodes"][0]["enforcement"], "cooperative");
    assert_use_follows_the_limit(&cluster);
}

#[test]
fn under_a_capped_parent_an_agent_offers_and_enforces_no_more_than_the_cap() {
    let _machine = whole_machine();
    let first = Cluster::start();
    if !first.has_cgroups() {
        return skip("it needs root, or a delegated cgroup");
    }
    first.write("in.jsonl", &readings(10, 10));
    first.apply(&counts_pipeline("p", "")).ok();
    // Beside that agent's group is a place where groups can be made.
    let worker = cpu_cgroup(first.pipeline("p")["workers"][0]["pid"].as_u64().unwrap());
    let parent = worker.ancestors().nth(2).unwrap().join(format!("capped-{}", std::process::id()));
    std::fs::create_dir(&parent).unwrap();
    std::fs::write(
        parent.join(if parent.join("cpu.max").exists() { "cpu.max" } else { "cpu.cfs_quota_us" }),
        "40000",
    )
    .unwrap();

    let mut agent = program("weir-agent");
    agent.args([
        "--name",
        "capped",
        "--site",
        "edge",
        "--listen",
        "127.0.0.1:0",
        "--enforcement",
        "cgroup",
        "--analyzer",
        &first.server,
    ]);
    agent.args(["--monitor", first.address("monitor")]).arg("--cgroup-root").arg(&parent);
    let agent = Process::spawn(
        agent
            .arg("--data-dir")
            .arg(first.path("capped"))
            .arg("--allow-path")
            .arg(first.path(""))
            .env("WEIR_LOG", "error"),
    );
    let is_capped = |node: &&serde_json::Value| node["name"] == "capped";
    let node = eventually("it has attached", || {
        first.weir(&["status"]).ok()["nodes"].as_array()?.iter().find(is_capped).cloned()
    });
    let applied =
        first.apply(&counts_pipeline("q", "").replace("edge-1", "capped").replace("cloud-1", "capped"));
    let worker = first.pipeline("q")["workers"][0].clone();
    let quota = quota_of(worker["pid"].as_u64().unwrap());
    drop(agent);
    std::fs::remove_dir(&parent).unwrap();
    applied.ok();
    assert_eq!(
        (&node["capacity_millicores"], &worker["limit_millicores"], quota),
        (&400.into(), &400.into(), 40_000)
    );
}
