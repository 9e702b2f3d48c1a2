//! What pipelines have taken, beside their first placement on static limits.

use serde_json::Value;

use crate::harness::{Cluster, eventually, get, machine, misplaced_pipeline, readings};

fn figure(savings: &Value, case: &str, name: &str) -> f64 {
    savings[case][name].as_f64().unwrap_or_default()
}

#[test]
fn savings_follow_a_move_or_its_advice_and_outlast_a_restart() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(1000, 10));
    cluster.apply(&misplaced_pipeline("prices: {million_messages: 2}")).ok();
    cluster
        .apply(
            &misplaced_pipeline("mode: advise").replace("name: p", "name: q").replace("p.jsonl", "q.jsonl"),
        )
        .ok();
    let savings =
        |cluster: &Cluster, name| cluster.weir(&["savings", name, "--since", "1h"]).ok()["total"].clone();
    let sends_less = |name, one, other| {
        eventually("it sends less", || {
            Some(savings(&cluster, name))
                .filter(|own| figure(own, one, "wan_bytes") < 0.7 * figure(own, other, "wan_bytes"))
        })
    };
    let (acted, advised) = (sends_less("p", "actual", "baseline"), sends_less("q", "advised", "actual"));
    assert!(
        acted["advised"].is_null()
            && acted["actual"]["basis"] == "measured"
            && acted["baseline"]["basis"] == "modelled"
    );
    // A thousand messages a second cost $0.002.
    let fees = figure(&acted, "baseline", "usd") / acted["seconds"].as_f64().unwrap();
    assert!(
        (0.0015..0.0025).contains(&fees)
            && figure(&acted, "actual", "usd") < figure(&acted, "baseline", "usd"),
        "{acted}"
    );
    assert_eq!(advised["actual"]["wan_bytes"], advised["baseline"]["wan_bytes"]);
    assert!(
        figure(&advised, "advised", "cpu_reserved_core_seconds")
            < figure(&advised, "actual", "cpu_reserved_core_seconds")
    );
    assert_eq!(figure(&advised, "actual", "usd"), 0.0, "it declares no price");
    let of_q =
        cluster.decisions().into_iter().filter(|own| own["pipeline"] == "q").collect::<Value>().to_string();
    assert!(of_q.contains("WAN traffic") && !of_q.contains('$') && !of_q.contains("cheaper"), "{of_q}");

    let (_, metrics) = get(&cluster.server, "/metrics").unwrap();
    assert!(metrics.contains("# TYPE weir_savings_wan_bytes counter"));
    assert!(metrics.contains("weir_savings_wan_bytes_total{pipeline=\"q\",case=\"advised\"}"));
    cluster.weir(&["savings", "pp"]).fails(2, "pp");
    cluster.weir(&["delete", "p"]).ok();
    let Cluster { up, workspace, .. } = cluster;
    drop(up);
    let later = savings(&Cluster::start_in(workspace, |_| {}), "p");
    assert!(later["seconds"].as_f64() >= acted["seconds"].as_f64(), "{later}");
}
