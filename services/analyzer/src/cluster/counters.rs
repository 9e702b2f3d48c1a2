//! Counts decisions, moves and intervals for Prometheus, as they happen.

use std::{sync::LazyLock, time::Duration};

use weir_mesh::telemetry::metrics::{Counter, Histogram};
use weir_model::units::word;
use weir_proto::v1::{self as pb, EffectKind};

static DECISIONS: LazyLock<Counter> =
    LazyLock::new(|| Counter::new("weir_decisions", "Decisions that have ended"));
static EFFECTS: LazyLock<Counter> =
    LazyLock::new(|| Counter::new("weir_decision_effects", "Decisions whose effect was measured"));
static MOVES: LazyLock<Counter> =
    LazyLock::new(|| Counter::new("weir_migrations", "Moves of operators that have ended"));
static PAUSES: LazyLock<Histogram> =
    LazyLock::new(|| Histogram::new("weir_migration_pause_seconds", "How long moved operators stood still"));
static INTERVALS: LazyLock<Histogram> = LazyLock::new(|| {
    Histogram::new("weir_control_loop_seconds", "How long the loop worked in each interval")
});

/// Starts at 0 the series that alerts depend on, since Prometheus sees no increase in one that begins at 1.
pub fn start_counting() {
    ["done", "failed"].iter().for_each(|result| MOVES.add(&[("result", result)], 0));
    DECISIONS.add(&[("trigger", "regression"), ("outcome", "done")], 0);
}

pub fn count_decision(decision: &pb::Decision) {
    let trigger = word(decision.trigger().as_str_name(), "TRIGGER_");
    DECISIONS
        .add(&[("trigger", &trigger), ("outcome", &word(decision.outcome().as_str_name(), "OUTCOME_"))], 1);
    for migration in decision.migrations.iter().filter(|_| decision.outcome() != pb::Outcome::Advised) {
        MOVES.add(&[("result", if migration.error.is_empty() { "done" } else { "failed" })], 1);
        migration.pause_seconds.into_iter().for_each(|pause| PAUSES.observe(&[], pause));
    }
}

pub fn count_effect(effect: &pb::Effect) {
    EFFECTS.add(&[("effect", &word(EffectKind::as_str_name(&effect.kind()), "EFFECT_KIND_"))], 1);
}

pub fn count_interval(took: Duration) {
    INTERVALS.observe(&[], took.as_secs_f64());
}
