mod checker;
mod extensions;

use std::sync::atomic::{AtomicU32, Ordering};

use rand::{RngExt, SeedableRng};
use weir_model::{
    files::Document,
    scenario::{Scenario, cost::Evaluator},
};
use weir_proto::v1::{self as pb, Algorithm, Verdict};

use crate::{
    plan,
    search::{choices::Score, options::Options},
};

const EXAMPLE: &str = include_str!("../../../../examples/scenario.yaml");

/// Several pipelines on three sites, with every kind of constraint binding now and then.
pub fn random_scenario(seed: u64, operators: usize, nodes: usize) -> pb::Scenario {
    let random = &mut rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let mut scenario = pb::Scenario::default();
    for (site, kind) in [pb::SiteKind::Cloud, pb::SiteKind::Edge, pb::SiteKind::Edge].into_iter().enumerate()
    {
        let lan =
            pb::Lan { latency_seconds: Some(random.random_range(1e-4..1e-3)), bandwidth_bps: Some(1e8) };
        scenario.sites.push(pb::Site {
            name: format!("s{site}"),
            kind: kind.into(),
            lan: Some(lan),
            ..Default::default()
        });
        let link = pb::Link {
            between: vec![format!("s{site}"), format!("s{}", (site + 1) % 3)],
            latency_seconds: random.random_range(0.01..0.08),
            bandwidth_bps: random.random_range(2e6..3e7),
            price_per_gb: if random.random_bool(0.3) { 5.0 } else { 0.0 },
            reverse_bandwidth_bps: None,
        };
        scenario.links.extend(random.random_bool(0.85).then_some(link));
    }
    scenario.nodes.extend((0..nodes).map(|node| pb::Node {
        name: format!("n{node}"),
        site: format!("s{}", node % 3),
        cores: Some([0.5, 1.0, 4.0][random.random_range(0..3)]),
        speed: Some(random.random_range(0.5..3.0)),
        memory_bytes: Some(random.random_range(5e5..4e6)),
        schedulable: Some(random.random_bool(0.9)),
        ..Default::default()
    }));
    for index in 0..operators {
        let (name, source) = (format!("o{index}"), index % 11 == 0 || random.random_bool(0.1));
        let [home, pin] = [(); 2].map(|()| format!("n{}", random.random_range(0..nodes)));
        for back in
            (1..=2).filter(|back| !source && *back <= index && (*back == 1 || random.random_bool(0.2)))
        {
            scenario.streams.push(pb::Stream {
                from: format!("o{}", index - back),
                to: name.clone(),
                ..Default::default()
            });
        }
        scenario.placement.extend((!source && random.random_bool(0.8)).then(|| (name.clone(), home)));
        scenario.operators.push(pb::Operator {
            name,
            rate: source.then(|| random.random_range(100.0..1500.0)),
            event_size_bytes: source.then(|| random.random_range(100.0..900.0)),
            pin: if source { pin } else { String::new() },
            allow: (!source && random.random_bool(0.15))
                .then(|| format!("s{}", random.random_range(0..3)))
                .into_iter()
                .collect(),
            cpu_seconds: random.random_range(0.0..4e-4),
            memory_bytes: random.random_range(0.0..4e5),
            window: f64::from(random.random_range(0..50)),
            paused_state_bytes: (index % 3 == 1).then_some(0.0),
            selectivity: Some(random.random_range(0.2..1.2)),
            max_latency_seconds: (index + 1 == operators && random.random_bool(0.3))
                .then(|| random.random_range(0.001..0.15)),
            ..Default::default()
        });
    }
    let [latency, wan, money, downtime] = [(); 4].map(|()| random.random_range(0..4).into());
    scenario.objective = Some(pb::Objective { latency: latency + 0.1, wan, money, downtime });
    scenario.pause_budget_seconds = random.random_bool(0.5).then(|| random.random_range(0.05..2.0));
    scenario.queueing = random.random_range(1..=2);
    scenario
}

fn request(algorithm: Algorithm, iterations: u64) -> pb::PlanRequest {
    pb::PlanRequest { algorithm: algorithm.into(), iterations: Some(iterations), ..Default::default() }
}

fn planned(scenario: &mut Scenario, request: &pb::PlanRequest) -> pb::PlanResponse {
    plan(scenario, &Options::new(request, 0).unwrap(), &|| 0.0)
}

fn example(edits: &[(&str, &str)]) -> Scenario {
    let text = edits.iter().fold(EXAMPLE.to_owned(), |text, (from, to)| text.replace(from, to));
    Document::parse("test", &text).unwrap().scenario().unwrap()
}

fn auto(edits: &[(&str, &str)]) -> pb::PlanResponse {
    planned(&mut example(edits), &request(Algorithm::Auto, 50))
}

#[test]
fn auto_agrees_with_brute_force() {
    let mut impossible = 0;
    for seed in 0..150 {
        let mut scenario = Scenario::new(&random_scenario(seed, 6, 5)).unwrap();
        let mut evaluator = Evaluator::new(&scenario);
        let placement =
            |code: usize| (0..6).map(|operator| Some(code / 5usize.pow(operator) % 5)).collect::<Vec<_>>();
        let pinned = |placement: &Vec<_>| {
            scenario
                .operators
                .iter()
                .zip(placement)
                .all(|(operator, node)| operator.pin.is_none() || operator.pin == *node)
        };
        let scores = (0..5usize.pow(6))
            .map(placement)
            .filter(pinned)
            .map(|placement| Score::of(&mut evaluator, &placement));
        let optimum = scores.filter(|score| score.breaches == 0).map(|score| score.cost).reduce(f64::min);
        let plan = planned(&mut scenario, &request(Algorithm::Auto, 150));
        match (optimum, plan.verdict()) {
            (Some(optimum), Verdict::Feasible) => {
                assert!((plan.after.unwrap().cost() - optimum).abs() < 1e-9, "seed {seed}")
            }
            (None, Verdict::Impossible) if !plan.blockers.is_empty() => impossible += 1,
            other => panic!("seed {seed}: {other:?}"),
        }
    }
    assert!((15..100).contains(&impossible), "{impossible}");
}

#[test]
fn a_separate_checker_agrees_on_every_plan_and_no_move_is_idle() {
    use Algorithm::*;
    let mut accepted = 0;
    for (seed, algorithm) in (0..40)
        .flat_map(|seed| [Auto, Mcts, MctsUct, TdtsSarsa, CloudOnly, Tcep].map(|algorithm| (seed, algorithm)))
    {
        let message =
            if seed % 4 == 0 { random_scenario(seed, 44, 30) } else { random_scenario(seed, 10, 9) };
        let plan = planned(&mut Scenario::new(&message).unwrap(), &request(algorithm, 100));
        let [before, after] = [&plan.before, &plan.after].map(|evaluation| evaluation.clone().unwrap());
        assert_eq!(
            checker::check(&message, &plan.placement).is_ok(),
            after.feasible,
            "seed {seed}, {algorithm:?}"
        );
        accepted += usize::from(after.feasible);
        if !after.feasible || matches!(algorithm, CloudOnly | Tcep) {
            assert!(!before.feasible || matches!(algorithm, CloudOnly | Tcep));
            continue;
        }
        assert!(before.cost.is_none_or(|cost| after.cost() <= cost));
        let scenario = Scenario::new(&message).unwrap();
        for step in &plan.migrations {
            let node = |name: &String| {
                scenario.fleet.node(if *name == step.operator { &step.from } else { &plan.placement[name] })
            };
            let without = scenario.evaluate(&scenario.graph.names.iter().map(node).collect::<Vec<_>>());
            assert!(
                without.cost.is_none_or(|cost| cost > after.cost()),
                "seed {seed}, {algorithm:?}: {step:?}"
            );
        }
    }
    assert!(accepted > 40, "{accepted}");
}

#[test]
fn a_stopped_search_is_repeated_by_its_iterations() {
    for algorithm in [Algorithm::Auto, Algorithm::TdtsSarsa] {
        let (mut scenario, looks) = (Scenario::new(&random_scenario(4, 44, 30)).unwrap(), AtomicU32::new(0));
        let watcher = || f64::from(looks.fetch_add(1, Ordering::Relaxed)) / 170.0;
        let stopped = plan(&mut scenario, &Options::new(&request(algorithm, u64::MAX), 0).unwrap(), &watcher);
        assert_eq!(planned(&mut scenario, &request(algorithm, stopped.iterations)), stopped);
    }
}

#[test]
fn a_graph_with_a_trillion_paths_is_planned() {
    let diamond = |n: u32| {
        (
            ["a", "b", "j"]
                .map(|name| format!("  - {{name: {name}{n}, cpu: 1us, selectivity: 0.7}}\n"))
                .concat(),
            n,
        )
    };
    let (mut operators, mut streams, mut last) = (String::new(), String::new(), "average".to_owned());
    for (text, n) in (0..40).map(diamond) {
        operators += &text;
        streams.extend(
            ["a", "b"].map(|side| {
                format!("  - {{from: {last}, to: {side}{n}}}\n  - {{from: {side}{n}, to: j{n}}}\n")
            }),
        );
        last = format!("j{n}");
    }
    let plan = auto(&[
        ("streams:\n", &format!("{operators}streams:\n{streams}")),
        ("from: average, to: archive", "from: j39, to: archive"),
    ]);
    assert!(
        plan.verdict() == Verdict::Feasible
            && plan.after.unwrap().metrics.unwrap().latency_s() > 2f64.powi(40) * 0.06
    );
}

#[test]
fn every_search_moves_work_that_shrinks_the_data_to_the_edge() {
    for algorithm in [Algorithm::Auto, Algorithm::Mcts, Algorithm::MctsUct, Algorithm::TdtsSarsa] {
        assert_eq!(planned(&mut example(&[]), &request(algorithm, 50)).placement["clean"], "gw-1");
    }
    assert_eq!(auto(&[("clean: vm-1, average: vm-1", "clean: gw-1, average: gw-1")]).migrations, []);
    assert_eq!(auto(&[("pause_budget: 2s", "pause_budget: 0s")]).migrations, []);
}

#[test]
fn baselines_place_as_published() {
    let third = ("nodes:\n", "nodes:\n  - {name: gw-2, site: plant, cores: 2, memory: 150KB}\n");
    let placed = |algorithm| {
        planned(&mut example(&[third, ("vm-1, average: vm-1", "gw-1")]), &request(algorithm, 1)).placement
    };
    let hosts = |algorithm| ["clean", "average"].map(|name| placed(algorithm)[name].clone());
    assert_eq!(hosts(Algorithm::CloudOnly), ["vm-1", "vm-1"]);
    // gw-2 is in the middle by CPU, and has the memory for only one.
    assert_eq!(hosts(Algorithm::Tcep), ["gw-2", "vm-1"]);
}

#[test]
fn it_deploys_repairs_and_drains() {
    let deployed = auto(&[("clean: vm-1, average: vm-1", "")]);
    assert_eq!(
        (deployed.verdict(), deployed.placement.len(), deployed.migrations.len()),
        (Verdict::Feasible, 4, 0)
    );
    let repaired = auto(&[("clean: vm-1", "clean: gw-1"), ("cpu: 40us", "cpu: 400us")]);
    assert_eq!((repaired.verdict(), repaired.placement["clean"].as_str()), (Verdict::Feasible, "vm-1"));
    let drained = auto(&[("clean: vm-1", "clean: gw-1"), ("speed: 0.5", "schedulable: false")]);
    assert_eq!(
        (drained.placement["clean"].as_str(), drained.placement["sensors"].as_str()),
        ("vm-1", "gw-1")
    );
}

#[test]
fn a_ceiling_forbids_a_saving_that_would_be_late() {
    let slow_gateway = [
        ("cpu: 40us", "cpu: 145us"),
        ("pause_budget", "objective: {wan: 1}\npause_budget"),
        ("cores: 2", "cores: 1"),
        ("cpu: 10us", "cpu: 1us"),
    ];
    assert_eq!(auto(&slow_gateway).placement["clean"], "gw-1");
    let ceiling = [&slow_gateway[..], &[("pin: vm-1", "pin: vm-1, max_latency: 61ms")]].concat();
    assert_eq!(auto(&ceiling).placement["clean"], "vm-1");
}

#[test]
fn what_blocks_is_named_and_only_a_proof_says_impossible() {
    let plan = auto(&[("cpu: 40us", "cpu: 2ms")]);
    let blocker = &plan.blockers[0];
    assert_eq!(
        (plan.verdict(), blocker.kind(), &blocker.operators[..]),
        (Verdict::Impossible, pb::ViolationKind::Cpu, &["clean".to_owned()][..])
    );
    assert!(
        (blocker.short_by() - (1.5 - 0.9)).abs() < 1e-9 && blocker.message.contains("vm-1"),
        "{blocker:?}"
    );

    // Twenty-one operators that each need more than half of one of twenty nodes: too many ways to try.
    let nodes: String =
        (0..20).map(|n| format!("  - {{name: n{n}, site: cloud, memory: 100GiB}}\n")).collect();
    let crowd: String =
        (0..21).map(|n| format!("  - {{name: o{n}, rate: 1, event_size: 1, memory: 60GiB}}\n")).collect();
    let plan = auto(&[("operators:\n", &format!("{nodes}operators:\n{crowd}"))]);
    assert_eq!((plan.verdict(), plan.blockers[0].kind()), (Verdict::NotFound, pb::ViolationKind::Memory));
}

#[test]
fn the_pareto_front_has_the_trade_and_nothing_dominated() {
    let plan = planned(&mut example(&[]), &pb::PlanRequest { pareto: true, ..request(Algorithm::Auto, 200) });
    let metrics = plan.pareto.iter().map(|plan| plan.evaluation.clone().unwrap().metrics.unwrap());
    let points: Vec<_> =
        metrics.map(|m| [m.latency_s(), m.wan_bytes_per_s(), m.usd_per_month(), m.downtime_s()]).collect();
    assert!(
        plan.pareto[0].placement == plan.placement
            && plan.pareto.iter().any(|plan| plan.migrations.is_empty())
            && points.len() >= 2
    );
    for (a, b) in
        (0..points.len()).flat_map(|a| (0..points.len()).map(move |b| (a, b))).filter(|(a, b)| a != b)
    {
        assert!(points[a].iter().zip(points[b]).any(|(a, b)| *a < b));
    }
}

#[test]
fn a_pair_that_gains_nothing_together_stays_beside_a_move_that_gains() {
    // Apart, `a` and `b` would double the traffic. Together they are as good on either node.
    let operators = "  - {name: s, rate: 100, event_size: 100, pin: gw-1}
  - {name: a, size_ratio: 2}
  - {name: b, size_ratio: 0.5}
  - {name: t, pin: vm-1}
streams:
  - {from: s, to: a}
  - {from: a, to: b}
  - {from: b, to: t}
";
    let edits =
        [("streams:\n", operators), ("placement: {", "objective: {wan: 1}\nplacement: {a: vm-1, b: vm-1, ")];
    for seed in 0..8 {
        let plan = planned(&mut example(&edits), &pb::PlanRequest { seed, ..request(Algorithm::Auto, 50) });
        assert_eq!(
            plan.migrations.iter().map(|step| step.operator.as_str()).collect::<Vec<_>>(),
            ["clean", "average"]
        );
    }
}
