//! CPU limits, measured from outside by the kernel's count for the worker's process.

use std::time::{Duration, Instant};

use crate::harness::{Cluster, Workspace, counts_pipeline, cpu_cgroup, machine, readings, skip};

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
    // It reads as fast as it can and lets nothing through.
    let filter = "kind: range-filter, config: {ranges: {row: {max: -1}}}";
    let busy = counts_pipeline("busy", "loop: true")
        .replace("kind: running-count, config: {key: sensor, into: n}", filter);
    let mut pids = Vec::new();
    for limit in [200, 600, 200] {
        cluster
            .apply(&format!(
                "{}cpu_limit: {{min: {limit}m, max: {limit}m}}",
                busy.replace("cloud-1", "edge-1")
            ))
            .ok();
        let worker = &cluster.pipeline("busy")["workers"][0];
        let pid = worker["pid"].as_u64().unwrap();
        assert_eq!(worker["limit_millicores"], limit);
        if cluster.has_cgroups() {
            let quota = ["cpu.cfs_quota_us", "cpu.max"]
                .iter()
                .find_map(|file| std::fs::read_to_string(cpu_cgroup(pid).join(file)).ok());
            assert_eq!(quota.unwrap().split_whitespace().next(), Some((limit * 100).to_string().as_str()));
        }
        let measured = measured_millicores(pid);
        assert!((measured / f64::from(limit) - 1.0).abs() < 0.2, "{measured:.0}m under a limit of {limit}m");
        pids.push(pid);
    }
    assert!(pids.iter().all(|pid| *pid == pids[0]), "the limit changes live");
}

#[test]
fn a_busy_worker_follows_its_cgroup_quota_up_and_down() {
    let _machine = machine();
    let cluster = Cluster::start();
    if !cluster.has_cgroups() {
        return skip("it needs root, or a delegated cgroup");
    }
    assert_use_follows_the_limit(&cluster);
}

#[test]
fn without_a_cgroup_a_busy_worker_throttles_itself_and_says_so() {
    let _machine = machine();
    if !cfg!(target_os = "linux") {
        return skip("it reads a process's CPU time from /proc");
    }
    let cluster = Cluster::start_in(Workspace::new(), |up| _ = up.env("WEIR_ENFORCEMENT", "cooperative"));
    assert_eq!(cluster.weir(&["status"]).ok()["nodes"][0]["enforcement"], "cooperative");
    assert_use_follows_the_limit(&cluster);
}
