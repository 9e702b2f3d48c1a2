//! Tests of tasks through moves, crashes and lost frames on a simulated cluster.
mod cluster;

use std::{collections::HashSet, path::Path};

use cluster::{Cluster, ROWS};
use weir_model::{
    files::Document,
    pipeline::priority::{NAMES, Ration},
};
use weir_operators::CATALOG;

use super::*;

fn outputs(directory: &Path, seed: u64) -> [String; 2] {
    ["counts", "means"].map(|sink| std::fs::read_to_string(directory.join(format!("{sink}-{seed}"))).unwrap())
}

#[test]
fn crashes_and_replacements_during_moves_lose_nothing_and_repeat_only_the_same() {
    let directory = tempfile::tempdir().unwrap();
    Cluster::new(directory.path(), 0, "2MiB", 0.0).run(false);
    let (mut crashes, mut restored, mut moves, mut fused) = (0, 0, 0, 0);
    for seed in 1..=std::env::var("WEIR_TEST_SEEDS").map_or(24, |seeds| seeds.parse().unwrap()) {
        let mut cluster =
            Cluster::new(directory.path(), seed, ["2MiB", "2KB", "300"][seed as usize % 3], 0.02);
        let fails_over = seed % 2 == 0;
        cluster.deployment.pipeline.as_mut().unwrap().failover = fails_over;
        cluster.deployment.operators.values_mut().for_each(|owner| owner.copied = true);
        cluster.harm = [0.003, if fails_over { 0.01 } else { 0.0 }];
        cluster.run(true);
        fused += cluster.handed_over;
        for (actual, expected) in outputs(directory.path(), seed).iter().zip(outputs(directory.path(), 0)) {
            let mut seen = HashSet::new();
            assert!(actual.lines().filter(|line| seen.insert(*line)).eq(expected.lines()), "seed {seed}");
        }
        assert!(
            cluster
                .tasks
                .values()
                .filter_map(|task| task.levels(cluster.now)?.0.totals)
                .all(|totals| totals.lost == 0),
            "seed {seed}"
        );
        (crashes, restored, moves) =
            (crashes + cluster.crashes, restored + cluster.restored, moves + cluster.moves);
    }
    assert!(
        crashes > 200 && restored > 30 && moves > 200 && fused > 5000,
        "{crashes} crashes, {restored} restored, {moves} moves, {fused} events on fused streams"
    );
}

#[test]
fn no_order_of_moves_and_faults_changes_the_output() {
    let directory = tempfile::tempdir().unwrap();
    let output = |seed| outputs(directory.path(), seed);
    Cluster::new(directory.path(), 0, "2MiB", 0.0).run(false);
    assert_eq!(output(0)[0].lines().last(), Some(r#"{"i":1999,"k":4,"v":56,"count":286}"#));

    let (mut moves, mut undone) = (0, 0);
    for seed in 1..=24 {
        let buffer = ["2MiB", "2KB", "1"][seed as usize % 3];
        let mut cluster = Cluster::new(directory.path(), seed, buffer, [0.0, 0.02][seed as usize % 2]);
        cluster.run(true);
        assert!(output(seed) == output(0), "seed {seed}");
        (moves, undone) = (moves + cluster.moves, undone + cluster.undone);
    }
    assert!(moves > 500 && undone > 100, "{moves} moves and {undone} undone");
}

#[test]
fn with_priorities_moves_and_faults_keep_each_lane_whole_and_in_order() {
    let directory = tempfile::tempdir().unwrap();
    for seed in 1..=12 {
        let mut cluster = Cluster::new(directory.path(), seed, ["2KB", "1"][seed as usize % 2], 0.02);
        let rule = Some(pb::priority_rule::Rule::Field("p".into()));
        cluster.deployment.pipeline.as_mut().unwrap().operators[0].priority = Some(pb::PriorityRule { rule });
        // A key has one priority, so its counts do not depend on how lanes interleave.
        let row =
            |i: usize| format!("{{\"i\":{i},\"k\":{},\"v\":1,\"p\":\"{}\"}}", i % 7, NAMES[(i % 7).min(2)]);
        std::fs::write(
            directory.path().join("in.jsonl"),
            (0..ROWS).map(|i| row(i) + "\n").collect::<String>(),
        )
        .unwrap();
        cluster.run(true);
        let output = std::fs::read_to_string(directory.path().join(format!("counts-{seed}"))).unwrap();
        let expected: Vec<String> =
            (0..ROWS).map(|i| row(i).replace('}', &format!(",\"count\":{}}}", i / 7 + 1))).collect();
        for name in NAMES {
            assert!(
                output
                    .lines()
                    .filter(|line| line.contains(name))
                    .eq(expected.iter().filter(|line| line.contains(name))),
                "seed {seed}, {name}"
            );
        }
        assert!(cluster.moves > 5 && !output.lines().eq(&expected), "seed {seed} tested nothing");
    }
}

#[test]
fn what_is_not_delivered_under_shedding_is_counted_whatever_moves() {
    let directory = tempfile::tempdir().unwrap();
    for seed in 1..=12 {
        let mut cluster = Cluster::new(directory.path(), seed, ["2KB", "1"][seed as usize % 2], 0.02);
        let pipeline = cluster.deployment.pipeline.as_mut().unwrap();
        pipeline.shedding =
            Some(pb::Shedding { up_to: pb::Priority::Medium.into(), older_than_seconds: Some(0.1) });
        pipeline.operators.retain(|operator| !operator.name.starts_with("mean"));
        pipeline.streams.retain(|stream| !stream.to.starts_with("mean"));
        cluster.deployment.shedding = true;
        let is_empty = |cluster: &Cluster| {
            let levels: Vec<_> = cluster.tasks.values().filter_map(|task| task.levels(cluster.now)).collect();
            levels.iter().any(|(levels, _)| levels.finished)
                && cluster
                    .tasks
                    .values()
                    .all(|task| task.running.as_ref().is_some_and(RunningOperator::is_idle))
        };
        for tick in 0..100_000 {
            cluster.tick();
            cluster.steer("count", tick < 2000);
            if tick > 3000 && is_empty(&cluster) {
                break;
            }
        }
        let totals = cluster.tasks.values().filter_map(|task| task.levels(cluster.now)?.0.totals);
        let shed = totals.flat_map(|totals| totals.shed).sum::<u64>() as usize;
        assert!(
            shed > 0 && shed + cluster.written("counts") == ROWS,
            "seed {seed}: {shed} and {}",
            cluster.written("counts")
        );
    }
}

#[test]
fn a_key_is_not_idle_while_the_sources_are_paused() {
    let directory = tempfile::tempdir().unwrap();
    let mut cluster = Cluster::new(directory.path(), 0, "2MiB", 0.0);
    let text = "name: p
operators:
  - {name: in, kind: file-source, config: {path: in.jsonl, rate: 200}}
  - {name: count, kind: time-window, config: {size: 1h, time: i, idle_timeout: 1s, aggregates: {n: count}}}
  - {name: counts, kind: file-sink, config: {path: out}}
streams: [{from: in, to: count}, {from: count, to: counts}]";
    cluster.deployment.pipeline = Some(Document::parse("test", text).unwrap().pipeline(CATALOG).unwrap());
    for (round, ticks) in [(0, 200), (1, 500), (0, 1200)] {
        cluster.deployment.quiesce_round = round;
        (0..ticks).for_each(|_| cluster.tick());
        // The window hears of the change first.
        cluster.deployment.quiesce_round = 0;
        cluster.assign("b");
        let window = cluster.tasks.get_mut(&("b".into(), "count".into())).unwrap();
        window.step(
            cluster.now,
            WorkBudget { ration: Ration::All, events: 9 },
            false,
            &mut Activity::default(),
            &mut Vec::new(),
        );
    }
    let output = std::fs::read_to_string(directory.path().join("out")).unwrap();
    assert_eq!(output, "{\"window_start\":0,\"window_end\":3600000,\"n\":2000}\n");
}

#[test]
fn a_stalled_sink_holds_the_source_back() {
    let directory = tempfile::tempdir().unwrap();
    let mut cluster = Cluster::new(directory.path(), 0, "1KB, spool: 0", 0.0);
    cluster.deployment.operators.get_mut("counts").unwrap().node = "nowhere".into();
    (0..500).for_each(|_| cluster.tick());
    let (levels, overdue) = cluster.tasks[&("a".into(), "in".into())].levels(cluster.now).unwrap();
    // Five buffers of about a dozen events each lie between the source and the sink.
    assert!((1..80).contains(&levels.totals.unwrap().events_in));
    assert!(overdue.unwrap() > 900);
}

/// Returns when a source wants its next turn after each of `turns`, in microseconds. Rows are due every 5 ms,
/// and a tick is 4 ms.
fn wakes_after(turns: &[Nanos]) -> Vec<Nanos> {
    let directory = tempfile::tempdir().unwrap();
    let mut cluster = Cluster::new(directory.path(), 0, "2MiB", 0.0);
    cluster.deployment.pipeline.as_mut().unwrap().slo =
        Some(pb::Slo { p95_seconds: Some(0.1), ..Default::default() });
    cluster.assign("a");
    let source = cluster.tasks.get_mut(&("a".into(), "in".into())).unwrap();
    let allowance = WorkBudget { ration: Ration::All, events: 9 };
    let step =
        |now: &Nanos| source.step(now * 1000, allowance, false, &mut Activity::default(), &mut Vec::new());
    turns.iter().map(step).map(|wake_at| wake_at.unwrap() / 1000).collect()
}

#[test]
fn a_turn_between_two_rows_does_not_delay_the_second() {
    assert_eq!(wakes_after(&[0, 4000]), [5000, 5000]);
}

#[test]
fn a_late_row_does_not_delay_the_next() {
    assert_eq!(wakes_after(&[0, 9000]), [5000, 10_000]);
}
