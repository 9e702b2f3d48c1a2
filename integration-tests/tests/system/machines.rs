//! What takes a real network, or another kernel.

use std::process::Command;

use crate::harness::{
    binary, counts_pipeline, eventually,
    fleet::{Fleet, NODES, SERVICES},
    ledger, machine, readings, repository, skip, with_ids,
};

/// Each site has a network of its own: the cloud's is public, and the edge's is behind NAT.
const NETWORK: &str = r#"
for host in $hosts; do ip netns add "$id-$host"; ip -n "$id-$host" link set lo up; done
router="ip -n $id-router"
for net in 1 2; do $router link add "net$net" up type bridge; $router address add "10.77.$net.1/24" dev "net$net"; done
plug() {
    $router link add "$1" up master "net$2" type veth peer name wire netns "$id-$1"
    ip -n "$id-$1" address add "10.77.$2.$3/24" dev wire
    ip -n "$id-$1" link set wire up
    ip -n "$id-$1" route add default via "10.77.$2.1"
}
plug edge-1 1 11; plug edge-2 1 12; plug cloud-1 2 11; plug cloud-2 2 12; plug control 2 10
ip netns exec "$id-router" sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
ip netns exec "$id-router" nft -f - <<RULES
table ip weir {
    chain translate { type nat hook postrouting priority 100; ip saddr 10.77.1.0/24 oifname net2 masquerade; }
    chain inbound { type filter hook forward priority 0; iifname net2 oifname net1 ct state new drop; }
    chain cut { type filter hook forward priority 1; }
}
RULES"#;

/// What the names of the namespaces start with. They are removed when it is dropped.
struct Namespaces(String);

impl Namespaces {
    fn run(&self, script: &str) -> Result<(), String> {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .env("id", &self.0)
            .env("hosts", format!("router control {}", NODES.join(" ")));
        let output = shell.output().unwrap();
        output
            .status
            .success()
            .then_some(())
            .ok_or_else(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    fn enter(&self, host: &str) -> Vec<String> {
        ["ip", "netns", "exec", &format!("{}-{host}", self.0)].map(str::to_owned).into()
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        let _ = self.run(r#"for host in $hosts; do ip netns delete "$id-$host" || true; done"#);
    }
}

#[test]
fn gateways_behind_nat_take_part_over_mutual_tls_and_outlive_a_partition() {
    let _machine = machine();
    let network = Namespaces(format!("weir{}", std::process::id()));
    if let Err(cause) = network.run(NETWORK) {
        return skip(&format!("it needs root, iproute2 and nftables: {cause}"));
    }
    let mut fleet = Fleet::at(|name| match name.split_once('-') {
        Some((site, number)) => format!("10.77.{}.1{number}:7704", if site == "edge" { 1 } else { 2 }),
        None => format!("10.77.2.10:770{}", SERVICES.iter().position(|service| *service == name).unwrap()),
    });
    for (name, (before, _)) in &mut fleet.commands {
        *before = network.enter(if name.contains('-') { name } else { "control" });
    }
    fleet.workspace.before = network.enter("control");
    fleet.use_tls();
    fleet.start_all();
    fleet.write("in.jsonl", &readings(1000, 10));
    // Events flow from the cloud too, whose nodes sort first and so would be the ones to dial.
    let up = with_ids(&counts_pipeline("up", "follow: true"));
    let down = with_ids(&counts_pipeline("down", "follow: true"))
        .replace("edge-1", "cloud-2")
        .replace("cloud-1", "edge-2");
    for (pipeline, operator, target) in [(up, "up/count", "edge-2"), (down, "down/count", "edge-1")] {
        fleet.apply(&pipeline).ok();
        fleet.weir(&["migrate", operator, "--to", target]).ok();
    }
    ["up.jsonl", "down.jsonl"].into_iter().for_each(|name| fleet.wait_for_lines(name, 1000));

    let nft = |command: &str| network.run(&format!(r#"ip netns exec "$id-router" nft {command}"#)).unwrap();
    nft("add rule weir cut iifname net1 oifname net2 drop");
    nft("add rule weir cut iifname net2 oifname net1 drop");
    fleet.append("in.jsonl", &readings(40_000, 10)[readings(1000, 10).len()..]);
    eventually("the analyzer suspects itself", || {
        fleet.weir(&["status"]).ok()["warnings"].to_string().contains("silent at once").then_some(())
    });
    assert_eq!([fleet.lines_of("up.jsonl"), fleet.lines_of("down.jsonl")], [1000; 2]);

    nft("flush chain weir cut");
    for name in ["up", "down"] {
        ledger::settle(&ledger::parse(&fleet.read("in.jsonl")), || fleet.read(&format!("{name}.jsonl")));
        fleet.wait_for_problem(name, None);
    }
    fleet.weir(&["migrate", "up/count", "--to", "cloud-2"]).ok();
}

#[test]
fn limits_hold_on_a_kernel_with_cgroup_v2() {
    let Some(kernel) = std::env::var_os("WEIR_TEST_KERNEL") else {
        return skip(
            "it needs qemu and a kernel in WEIR_TEST_KERNEL, which integration-tests/vm/fetch provides",
        );
    };
    let _machine = crate::harness::whole_machine();
    let output = Command::new(repository().join("integration-tests/vm/run"))
        .arg(kernel)
        .arg(binary("weir"))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}
