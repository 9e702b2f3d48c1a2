//! Tests what a scenario can add to the published equations: overheads, tiers, and a choice of routes.

use weir_model::{
    files::Document,
    scenario::{Scenario, cost::Evaluator},
};
use weir_proto::v1 as pb;

use super::random_scenario;
use crate::{plan_untimed, search::choices::Score};

const TWO_WAYS: &str = "sites:
  - {name: plant, kind: edge, lan: {latency: 0ms, bandwidth: 1000Gbps}}
  - {name: mast, kind: edge, lan: {latency: 0ms, bandwidth: 1000Gbps}}
  - {name: cloud, kind: cloud, lan: {latency: 0ms, bandwidth: 1000Gbps}}
links:
  - {between: [plant, cloud], latency: 10ms, bandwidth: 1Mbps}
  - {between: [plant, mast], latency: 20ms, bandwidth: 1000Gbps}
  - {between: [mast, cloud], latency: 20ms, bandwidth: 1000Gbps}
nodes: [{name: gw, site: plant, memory: 1GiB}, {name: vm, site: cloud, memory: 1GiB}]
operators: [{name: in, rate: 1000, event_size: 200B, gather: 10ms, pin: gw}, {name: out, pin: vm}]
streams: [{from: in, to: out}]
";

fn scenario(more: &str) -> Scenario {
    Document::parse("test", &format!("{TWO_WAYS}{more}")).unwrap().scenario().unwrap()
}

#[test]
fn a_stream_goes_round_a_full_link_only_where_routes_are_chosen() {
    let [fixed, chosen] = ["", "routing: chosen"].map(scenario).map(|own| own.evaluate(&own.current));
    assert_eq!(fixed.violations[0].subject, "plant -> cloud");
    assert!(chosen.feasible && chosen.detours[0].sites == ["plant", "mast", "cloud"]);
    assert!((chosen.metrics.unwrap().latency_s() - 0.045).abs() < 1e-6);
}

#[test]
fn overheads_are_paid_by_the_worker_the_batch_and_the_crossing() {
    let own = scenario(
        "routing: chosen\noverheads: {worker: 10m, batch_cpu: 200us, crossing_cpu: 500us, crossing: 2ms}",
    );
    let mut evaluator = Evaluator::new(&own);
    evaluator.cost(&own.current);
    assert!((evaluator.cores - 2.0 * (0.01 + 100.0 * 700e-6)).abs() < 1e-9);
    assert!((evaluator.metrics.latency - 0.047).abs() < 1e-6);
}

#[test]
fn overheads_do_not_make_latency_outweigh_the_rest_where_links_are_short() {
    let text =
        TWO_WAYS.replace("10ms, bandwidth: 1Mbps", "0.1ms, bandwidth: 1000Gbps").replace("20ms", "0.1ms");
    let own = Document::parse(
        "test",
        &format!(
            "{text}overheads: {{crossing: 2ms}}\nobjective: {{latency: 1, wan: 0, money: 0, downtime: 0}}"
        ),
    );
    let own = own.unwrap().scenario().unwrap();
    let cost = own.evaluate(&own.current).cost.unwrap();
    assert!((cost - (5.0 + 2.1) / (5.0 + 2.0 * 2.1)).abs() < 1e-3, "{cost}");
}

#[test]
fn a_hub_s_tier_is_the_whole_bill() {
    let own = scenario("routing: chosen\nprices: {tariff: azure-iot-hub}");
    assert_eq!(own.evaluate(&own.current).metrics.unwrap().usd_per_month, Some(2500.0));
}

#[test]
fn the_default_search_still_finds_the_best_of_all_placements() {
    let mut solved = 0;
    for seed in 0..30 {
        let mut message = random_scenario(seed, 6, 4);
        message.operators.iter_mut().for_each(|operator| operator.gather_seconds = 0.008);
        message.overheads = Some(pb::Overheads {
            worker_cores: 0.05,
            batch_cpu_seconds: 1e-4,
            crossing_cpu_seconds: 5e-4,
            crossing_seconds: 0.004,
            pause_seconds: 0.01,
        });
        message.prices = Some(pb::Prices { tariff: pb::Tariff::AzureIotHub.into(), ..Default::default() });
        message.set_routing(pb::Routing::Chosen);
        let scenario = Scenario::new(&message).unwrap();
        let mut evaluator = Evaluator::new(&scenario);
        let score = |code: usize| {
            Score::of(&mut evaluator, &(0..6).map(|operator| Some(code >> (2 * operator) & 3)).collect())
        };
        let best =
            (0..1 << 12).map(score).filter(|own| own.breaches == 0).map(|own| own.cost).reduce(f64::min);
        let found = plan_untimed(&pb::PlanRequest {
            scenario: Some(message),
            iterations: Some(300),
            ..Default::default()
        });
        let found = found.unwrap().after.unwrap().cost;
        assert!(
            found.zip(best).map_or(found == best, |(found, best)| found < best + 1e-9),
            "seed {seed}: {found:?}, {best:?}"
        );
        solved += usize::from(best.is_some());
    }
    assert!(solved >= 8, "{solved}");
}
