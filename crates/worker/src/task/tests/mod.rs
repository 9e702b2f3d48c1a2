//! Tests of tasks on a simulated cluster.

mod analyzer;
mod cluster;
mod disk;
mod faults;
mod worker;

use cluster::Cluster;
use weir_model::pipeline::priority::NAMES;
use weir_operators::api::clock::SECOND;

use super::*;

const ROWS: usize = 2000;
const COUNT: &str = "kind: running-count, config: {key: k}";
const FEW: WorkBudget = WorkBudget { ration: Ration::All, events: 9 };

/// A key has one priority, so its counts do not depend on how lanes interleave.
fn row(i: usize) -> String {
    format!("{{\"i\":{i},\"k\":{},\"p\":\"{}\"}}", i % 7, NAMES[(i % 7).min(2)])
}

fn counted() -> Vec<String> {
    (0..ROWS).map(|i| row(i).replace('}', &format!(",\"count\":{}}}", i / 7 + 1))).collect()
}

fn chain(seed: u64, middle: &str, buffer: &str) -> Cluster {
    let pipeline = format!(
        "name: p
operators:
  - {{name: in, kind: file-source, config: {{path: in.jsonl, rate: 200}}}}
  - {{name: count, {middle}}}
  - {{name: out, kind: file-sink, config: {{path: out}}}}
streams: [{{from: in, to: count, buffer: {buffer}}}, {{from: count, to: out, buffer: {buffer}}}]"
    );
    Cluster::new(seed, &pipeline, &[("in.jsonl", (0..ROWS).map(|i| row(i) + "\n").collect())])
}

#[test]
fn no_order_of_moves_and_lost_frames_changes_the_output() {
    let mut moves = 0;
    for seed in 1..=12 {
        let mut cluster = chain(seed, COUNT, ["2MiB", "2KB", "1"][seed as usize % 3]);
        cluster.frame_faults = [0.0, 0.02][seed as usize % 2];
        cluster.run(1000);
        assert!(cluster.output("out").lines().eq(counted()), "seed {seed}");
        moves += cluster.tally.get("moves").unwrap_or(&0);
    }
    assert!(moves > 30, "{moves} moves");
}

#[test]
fn with_priorities_moves_and_lost_frames_keep_each_lane_whole_and_in_order() {
    for seed in 1..=6 {
        let mut cluster = chain(seed, COUNT, ["2KB", "1"][seed as usize % 2]);
        cluster.pipeline().operators[0].priority =
            Some(pb::PriorityRule { rule: Some(pb::priority_rule::Rule::Field("p".into())) });
        cluster.frame_faults = 0.02;
        cluster.run(2000);
        let (output, expected) = (cluster.output("out"), counted());
        for name in NAMES {
            let in_lane = expected.iter().filter(|line| line.contains(name));
            assert!(output.lines().filter(|line| line.contains(name)).eq(in_lane), "seed {seed}, {name}");
        }
        assert!(cluster.tally["moves"] > 1 && !output.lines().eq(&expected), "seed {seed} tested nothing");
    }
}

#[test]
fn what_is_not_delivered_under_shedding_is_counted_whatever_moves() {
    for seed in 1..=8 {
        let mut cluster = chain(seed, COUNT, ["2KB", "1"][seed as usize % 2]);
        cluster.pipeline().shedding =
            Some(pb::Shedding { up_to: pb::Priority::Medium.into(), older_than_seconds: Some(0.1) });
        (cluster.deployment.shedding, cluster.frame_faults) = (true, 0.02);
        cluster.run(2000);
        let (shed, written) = (
            cluster.totals().flat_map(|totals| totals.shed).sum::<u64>() as usize,
            cluster.output("out").lines().count(),
        );
        assert!(shed > 0 && shed + written == ROWS, "seed {seed}: {shed} and {written}");
    }
}

#[test]
fn without_the_analyzer_a_move_ends_with_one_owner_and_events_flow() {
    for (seed, target_dies) in (1..=8).zip([false, true].into_iter().cycle()) {
        let mut cluster = chain(seed, COUNT, "2MiB");
        let pending = |cluster: &Cluster| {
            cluster.deployment.operators["count"].r#move.clone().filter(|own| own.phase() == MovePhase::Copy)
        };
        while pending(&cluster).is_none() {
            cluster.tick();
            cluster.steer(true);
        }
        let pb::Move { from, to, .. } = pending(&cluster).unwrap();
        cluster.assign(&from);
        cluster.analyzer_down_until = Nanos::MAX;
        let has_arrived =
            |cluster: &Cluster| cluster.tasks().any(|task| task.status().state() == OperatorState::Paused);
        while !has_arrived(&cluster) {
            cluster.tick();
        }
        cluster.machines.get_mut(to.as_str()).unwrap().cut_until =
            cluster.now + if target_dies { 6 * SECOND } else { 0 };
        (0..2500).for_each(|_| cluster.tick());
        let owners: Vec<_> = cluster
            .tasks()
            .filter(|task| &*task.name == "count" && task.runs())
            .map(|task| &task.context.node)
            .collect();
        assert_eq!(owners, [if target_dies { &from } else { &to }], "seed {seed}");
        assert!(cluster.output("out").lines().eq(counted()), "seed {seed}");
    }
}

#[test]
fn a_key_is_not_idle_while_the_sources_are_paused() {
    let mut cluster = chain(
        0,
        "kind: time-window, config: {size: 1h, time: i, idle_timeout: 1s, aggregates: {n: count}}",
        "2MiB",
    );
    for (round, ticks) in [(0, 200), (1, 500), (0, 1200)] {
        cluster.deployment.quiesce_round = round;
        (0..ticks).for_each(|_| cluster.tick());
        // The window hears of the change first.
        cluster.deployment.quiesce_round = 0;
        cluster.assign("b");
        let now = cluster.now;
        cluster.task("count").step(now, FEW, false, &mut Activity::default(), &mut Vec::new());
    }
    assert_eq!(cluster.output("out"), "{\"window_start\":0,\"window_end\":3600000,\"n\":2000}\n");
}

#[test]
fn a_stalled_sink_holds_the_source_back() {
    let mut cluster = chain(0, COUNT, "1KB, spool: 0");
    cluster.deployment.operators.get_mut("out").unwrap().node = "nowhere".into();
    (0..500).for_each(|_| cluster.tick());
    let (levels, overdue) = cluster.task("in").levels(5 * SECOND).unwrap();
    // A few buffers of about a dozen events each lie between the source and the sink.
    assert!((1..80).contains(&levels.totals.unwrap().events_in));
    assert!(overdue.unwrap() > 900);
}

/// Returns when a source wants its next turn after each of `turns`, in microseconds. Rows are due every 5 ms,
/// and a tick is 4 ms.
fn wakes_after(turns: &[Nanos]) -> Vec<Nanos> {
    let mut cluster = chain(0, COUNT, "2MiB");
    cluster.pipeline().slo = Some(pb::Slo { p95_seconds: Some(0.1), ..Default::default() });
    cluster.assign("a");
    let step = |now: &Nanos| {
        cluster.task("in").step(now * 1000, FEW, false, &mut Activity::default(), &mut Vec::new())
    };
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
