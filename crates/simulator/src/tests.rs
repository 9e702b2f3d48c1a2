use weir_model::{
    files::Document,
    pipeline::{
        priority::{HIGH, LOW, parse_scheduling},
        tuning,
    },
    trace::Trace,
};
use weir_proto::v1::FindingKind;

use super::*;

const SCENARIO: &str = "sites:
  - {name: plant, kind: edge, lan: {latency: 0ms, bandwidth: 10Gbps}}
  - {name: cloud, kind: cloud, lan: {latency: 0ms, bandwidth: 10Gbps}}
links: [{between: [plant, cloud], latency: 40ms, bandwidth: 100Mbps}]
nodes:
  - {name: gw, site: plant, cores: 1, memory: 1GiB}
  - {name: vm, site: cloud, cores: 4, memory: 1GiB}
operators:
  - {name: in, rate: 500, event_size: 200B, pin: gw}
  - {name: work, cpu: 1ms, selectivity: 0.5}
  - {name: out, pin: vm}
streams: [{from: in, to: work}, {from: work, to: out}]
placement: {work: gw}
";

fn simulate(edits: &[(&str, &str)], strategy: &str, adjust: impl FnOnce(&mut Settings)) -> Outcome {
    let mut settings = Settings {
        duration: 300.0,
        interval: 10.0,
        slo: 0.2,
        seed: 1,
        traces: BTreeMap::new(),
        skip: 0.0,
        steps: true,
        clump: 1,
        drifts: BTreeMap::new(),
        mix: [0.0, 1.0, 0.0],
        scheduling: pb::Scheduling::default(),
        shedding: false,
        reflex: false,
        moves: true,
        tuner_only: false,
    };
    adjust(&mut settings);
    let text = edits.iter().fold(SCENARIO.to_owned(), |text, (old, new)| text.replace(old, new));
    let simulation =
        Simulation::new(Document::parse("test", &text).unwrap().scenario_message().unwrap(), settings)
            .unwrap();
    simulation.run(tuning::parse(strategy).map_or(Strategy::Hindsight, Strategy::Tuner)).unwrap()
}

/// Two pipelines overfill `gw`. The one that can move may go only to `gw2`, which `third` fills.
fn crowd(third: &str) -> Outcome {
    let operators = format!(
        "  - {{name: gw2, site: plant, cores: 1, memory: 1GiB}}
operators:
  - {{name: first, rate: 700, event_size: 200B, cpu: 1ms, pin: gw}}
  - {{name: third, rate: 700, event_size: 200B, pin: gw2}}
  - {{name: heavy, cpu: 1ms, {third}}}
  - {{name: end, pin: gw2}}"
    );
    let streams = "streams: [{from: third, to: heavy}, {from: heavy, to: end}, ";
    let edits = [
        ("operators:", &*operators),
        ("streams: [", streams),
        ("{work: gw}", "{work: gw, heavy: gw2}"),
        ("work, cpu", "work, allow: plant, cpu"),
    ];
    simulate(&edits, "safe-bo", |settings| settings.duration = 900.0)
}

#[test]
fn a_neighbour_makes_room_first_for_a_pipeline_that_is_stuck() {
    let outcome = crowd("");
    assert_eq!((moves(&outcome), findings(&outcome)), (vec!["vm", "gw2"], vec![]));
    assert!(outcome.pipelines.iter().all(|own| !own.points.last().unwrap().late));
}

#[test]
fn a_fleet_is_too_small_only_if_no_joint_plan_exists_and_then_by_an_amount() {
    let outcome = crowd("allow: plant");
    let finding = outcome.decisions.iter().find_map(|(_, decision)| decision.finding.clone()).unwrap();
    assert!(moves(&outcome).is_empty() && finding.kind() == FindingKind::FleetTooSmall);
    assert!(finding.message.contains("with 2 neighbours, gw lacks 3"), "{}", finding.message);
}

fn last(outcome: &Outcome) -> Point {
    *outcome.pipelines[0].points.last().unwrap()
}

fn moves(outcome: &Outcome) -> Vec<&str> {
    outcome
        .decisions
        .iter()
        .flat_map(|(_, decision)| &decision.migrations)
        .map(|step| step.to.as_str())
        .collect()
}

fn findings(outcome: &Outcome) -> Vec<FindingKind> {
    outcome.decisions.iter().filter_map(|(_, decision)| Some(decision.finding.as_ref()?.kind())).collect()
}

/// Steps that last 100 s each.
fn steps(loads: &[f64]) -> BTreeMap<String, Trace> {
    let points = loads.iter().enumerate().map(|(index, load)| (index as f64 * 100.0, *load));
    [(String::new(), Trace::new(points.collect()).unwrap())].into()
}

#[test]
fn an_easy_load_takes_its_work_and_its_link_and_no_more() {
    let outcome = simulate(&[], "static:700", |settings| settings.clump = 0);
    let Point { used_millicores, p95_and_objective, .. } = last(&outcome);
    assert!(
        (used_millicores - 500.0).abs() < 1.0 && (p95_and_objective.unwrap().0 - 0.041).abs() < 0.0005,
        "{:?}",
        last(&outcome)
    );
    assert!((outcome.wan_bytes_per_second - 50_000.0).abs() < 50.0);
}

#[test]
fn an_overload_waits_as_long_as_arithmetic_says() {
    let outcome = simulate(&[], "static:250", |settings| (settings.clump, settings.moves) = (0, false));
    // From the second interval on, half of each second is added. The 95th percentile finishes at 299.5 s.
    let p95 = last(&outcome).p95_and_objective.unwrap().0;
    assert!((p95 / (289.5 / 2.0) - 1.0).abs() < 0.02, "{p95}");
}

#[test]
fn a_seed_repeats_and_hindsight_is_a_floor() {
    let tuned = simulate(&[], "safe-bo", |_| {});
    assert!(
        tuned == simulate(&[], "safe-bo", |_| {})
            && tuned != simulate(&[], "safe-bo", |settings| settings.seed = 2)
    );
    let [tuned, least] =
        [tuned, simulate(&[], "hindsight", |_| {})].map(|outcome| Totals::of(&outcome.pipelines));
    assert!(least.late == 0.0 && (505.0..540.0).contains(&least.limit_millicores), "{least:?}");
    assert!(tuned.late == 0.0 && tuned.limit_millicores > least.limit_millicores, "{tuned:?}");
}

#[test]
fn the_ladder_gives_cpu_and_then_moves() {
    let slow_cloud = ("cores: 4,", "cores: 4, speed: 2,");
    let outcome = simulate(&[slow_cloud, ("rate: 500", "rate: 733")], "safe-bo", |settings| {
        settings.traces = steps(&[300.0, 600.0, 1300.0])
    });
    let first = |wanted: fn(&pb::Decision) -> bool| {
        outcome.decisions.iter().find(|(at, decision)| *at > 100.0 && wanted(decision)).unwrap().0
    };
    assert_eq!(
        first(|decision| decision.limits.iter().any(|change| change.to_millicores > change.from_millicores)),
        110.0
    );
    assert!(first(|decision| !decision.migrations.is_empty()) > 200.0);
    assert!(
        moves(&outcome) == ["vm"] && findings(&outcome).is_empty() && !last(&outcome).late,
        "{:#?}",
        outcome.decisions
    );
}

#[test]
fn with_nowhere_to_go_it_sheds_if_allowed_and_says_that_the_fleet_is_too_small() {
    for shedding in [false, true] {
        let outcome = simulate(
            &[("name: work,", "name: work, pin: gw,"), ("rate: 500", "rate: 1100")],
            "safe-bo",
            |settings| {
                (settings.mix, settings.shedding, settings.traces) =
                    ([0.05, 0.0, 0.95], shedding, steps(&[1500.0, 1500.0, 300.0]));
            },
        );
        let (totals, overloaded) = (Totals::of(&outcome.pipelines), outcome.pipelines[0].points[18]);
        assert_eq!(findings(&outcome), [FindingKind::FleetTooSmall]);
        assert_eq!((totals.late_by_priority[HIGH], overloaded.late_by_priority[LOW]), (0.0, !shedding));
        assert_eq!(totals.shed_share > 0.0, shedding);
        let switches: Vec<bool> =
            outcome.decisions.iter().filter_map(|(_, decision)| decision.shedding).collect();
        assert_eq!(switches, if shedding { vec![true, false] } else { vec![] });
    }
}

#[test]
fn a_slow_link_is_left_to_the_planner() {
    let local_sink =
        [("latency: 40ms", "latency: 150ms"), ("out, pin: vm", "out, pin: gw"), ("{work: gw}", "{work: vm}")];
    let moved = simulate(&local_sink, "safe-bo", |_| {});
    assert!(moves(&moved) == ["gw"] && !last(&moved).late);

    let stuck = simulate(&[("latency: 40ms", "latency: 300ms")], "safe-bo", |_| {});
    assert_eq!(findings(&stuck), [FindingKind::ObjectiveOutOfReach]);
    assert!(last(&stuck).limit_millicores < 1000.0 && moves(&stuck).is_empty(), "{:?}", last(&stuck));
}

#[test]
fn noise_and_a_slow_warm_up_move_nothing_there_and_back_and_limits_settle() {
    let noisy = (0..200).map(|interval| {
        let noise = 1.0 + 0.1 * (f64::from(interval * interval) * 0.7).sin();
        (f64::from(interval) * 10.0, noise * (0.3 + f64::from(interval) / 40.0).min(1.0))
    });
    let outcome = simulate(&[("{work: gw}", "{work: vm}")], "safe-bo", |settings| {
        (settings.duration, settings.traces) =
            (2000.0, [(String::new(), Trace::new(noisy.collect()).unwrap())].into());
    });
    assert!(moves(&outcome).len() <= 1);
    let late_changes =
        outcome.decisions.iter().filter(|(at, decision)| *at > 1000.0 && !decision.limits.is_empty());
    assert!(late_changes.count() <= 3, "{:#?}", outcome.decisions);
}

#[test]
fn on_a_full_node_a_raise_does_not_wait_for_a_neighbours_cut() {
    let neighbour =
        ("operators:", "operators:\n  - {name: other, rate: 400, event_size: 1B, cpu: 1ms, pin: gw}");
    let outcome = simulate(&[neighbour, ("rate: 500", "rate: 400")], "safe-bo", |settings| {
        let trace = |loads: &[f64]| steps(loads).into_values().next().unwrap();
        settings.traces = [("other".into(), trace(&[7.0, 1.0])), ("in".into(), trace(&[1.0, 7.0]))].into();
        (settings.duration, settings.moves) = (200.0, false);
    });
    let second_interval_after_the_swap =
        outcome.pipelines.iter().map(|pipeline| pipeline.points[11].limit_millicores);
    assert!(second_interval_after_the_swap.fold(0.0, f64::max) > 700.0, "{:?}", outcome.decisions);
    assert!(outcome.pipelines.iter().all(|pipeline| pipeline.points[11].limit_millicores != 500.0));
}

#[test]
fn the_reflex_saves_the_interval_in_which_the_load_jumps() {
    let late = |reflex| {
        let outcome = simulate(&[], "safe-bo", |settings| {
            (settings.reflex, settings.traces) = (reflex, steps(&[1.0, 1.0, 2.0]))
        });
        outcome.pipelines[0].points[20].late
    };
    assert_eq!([false, true].map(late), [true, false]);
}

#[test]
fn only_priority_at_every_queue_protects_urgent_events() {
    let urgent_are_late = |scheduler| {
        let outcome = simulate(&[], "static:250", |settings| {
            (settings.mix, settings.moves, settings.scheduling) =
                ([0.05, 0.0, 0.95], false, parse_scheduling(scheduler).unwrap());
        });
        last(&outcome).late_by_priority[HIGH]
    };
    assert_eq!(["priority", "fifo", "micro-batch:10"].map(urgent_are_late), [false, true, true]);
}
