//! Describes a decision as a person would tell it.

use weir_model::units::{show_bytes, show_duration, show_number};
use weir_proto::v1::{self as pb, EffectKind, Outcome, Trigger};

use crate::placement::alternatives::show_chance;

const MOST_NAMED: usize = 3;
const NOTABLE_RISE: f64 = 1.1;

fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    // A name keeps its case, and p95 is a name.
    let is_word =
        text.split([' ', ':', ',', '.']).next().is_some_and(|first| first.chars().all(char::is_alphabetic));
    characters
        .next()
        .filter(|_| is_word)
        .map_or(text.to_owned(), |first| first.to_uppercase().chain(characters).collect())
}

fn sentence(text: &str) -> String {
    format!("{}.", capitalised(&text.replace(" -> ", " to ")))
}

fn listed(mut items: Vec<String>) -> String {
    if items.len() > MOST_NAMED + 1 {
        let more = items.split_off(MOST_NAMED).len();
        items.push(format!("{more} more"));
    }
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

/// Sums a decision up in one line.
pub fn headline(decision: &pb::Decision) -> String {
    let tense = |[plain, ongoing, past]: [&str; 3]| match decision.outcome() {
        Outcome::Advised => format!("advised to {plain}"),
        Outcome::InProgress => ongoing.to_owned(),
        Outcome::Failed => format!("failed to {plain}"),
        _ => past.to_owned(),
    };
    let mut parts = Vec::new();
    let has_failed =
        |migration: &&pb::Migration| decision.outcome() != Outcome::Failed || !migration.error.is_empty();
    let moves: Vec<_> = decision.migrations.iter().filter(has_failed).collect();
    if let Some(first @ pb::Migration { from, to, .. }) = moves.first() {
        let is_restored = decision.trigger() == Trigger::NodeLost;
        let verb = tense(if is_restored {
            ["restore", "restoring", "restored"]
        } else {
            ["move", "moving", "moved"]
        });
        let back = if decision.undoes > 0 { " back" } else { "" };
        parts.push(if moves.iter().all(|other| (&other.from, &other.to) == (from, to)) {
            let names = listed(moves.iter().map(|migration| format!("`{}`", migration.operator)).collect());
            if first.from == first.to {
                format!("{verb} {names} on {to}")
            } else {
                format!("{verb} {names}{back} from {from} to {to}")
            }
        } else {
            format!(
                "{verb} {}",
                listed(moves.iter().map(|one| format!("`{}`{back} to {}", one.operator, one.to)).collect())
            )
        });
    }
    if let Some(pb::ReplicaChange { operator, from, nodes, .. }) = &decision.replicas {
        let verb = tense(["scale", "scaling", "scaled"]);
        let noun = if nodes.len() == 1 { "replica" } else { "replicas" };
        parts.push(format!("{verb} `{operator}` from {from} to {} {noun}", nodes.len()));
    }
    if !decision.limits.is_empty() {
        let raises =
            decision.limits.iter().filter(|change| change.to_millicores > change.from_millicores).count();
        let verb = tense(match raises {
            0 => ["cut", "cutting", "cut"],
            all if all == decision.limits.len() => ["raise", "raising", "raised"],
            _ => ["change", "changing", "changed"],
        });
        let change = |change: &pb::LimitChange| {
            format!("on {} from {}m to {}m", change.node, change.from_millicores, change.to_millicores)
        };
        parts.push(format!("{verb} the CPU limit {}", listed(decision.limits.iter().map(change).collect())));
    }
    let shedding = |on| {
        tense(if on { ["start", "starting", "started"] } else { ["stop", "stopping", "stopped"] })
            + " shedding"
    };
    parts.extend(decision.shedding.map(shedding));
    if !decision.dropped_state.is_empty() {
        let names = decision.dropped_state.iter().map(|name| format!("`{name}`"));
        parts.push(format!("dropped the state of {}", listed(names.collect())));
    }
    if parts.is_empty() {
        parts.push(match decision.finding.as_ref().map(pb::Finding::kind) {
            Some(pb::FindingKind::FleetTooSmall) => "found that the fleet is too small".to_owned(),
            Some(pb::FindingKind::LimitTooLow) => "found that its CPU limit is too low".to_owned(),
            Some(pb::FindingKind::SlowOperator) => "found that an operator cannot keep up".to_owned(),
            Some(pb::FindingKind::HotKey) => "found that one key has too many events".to_owned(),
            Some(pb::FindingKind::TooFewReplicas) => {
                "found that an operator may have too few replicas".to_owned()
            }
            Some(_) => "found that its objective is out of reach".to_owned(),
            None => format!("no move: {}", decision.reason.rsplit("; ").next().unwrap_or_default()),
        });
    }
    capitalised(&parts.join(", and "))
}

pub fn tell(decision: &pb::Decision) -> pb::Explanation {
    let passages = [
        ("Why", why(decision)),
        ("What else was considered", alternatives(decision)),
        (
            if decision.outcome() == Outcome::Advised { "What it would cost" } else { "What it cost" },
            cost(decision),
        ),
        ("Whether it helped", effect(decision)),
    ];
    let passage = |(title, sentences): (&str, Vec<String>)| {
        (!sentences.is_empty()).then(|| pb::Passage {
            title: title.to_owned(),
            sentences: sentences.iter().map(|text| sentence(text)).collect(),
        })
    };
    pb::Explanation {
        headline: headline(decision),
        passages: passages.into_iter().filter_map(passage).collect(),
        comparison: comparison(decision),
    }
}

fn why(decision: &pb::Decision) -> Vec<String> {
    let mut sentences: Vec<String> = decision.reason.split("; ").map(str::to_owned).collect();
    let state = match decision.trigger() {
        Trigger::Late => Some("late"),
        Trigger::OnTime => Some("on time"),
        _ => None,
    };
    if let Some((first, state)) = sentences.first_mut().zip(state) {
        *first = format!("the pipeline was {state}: {first}");
    }
    if let (Trigger::Manual, [moved, ..]) = (decision.trigger(), &decision.migrations[..]) {
        let release = format!("weir release {}/{}", decision.pipeline, moved.operator);
        sentences.push(format!("the control loop leaves the operator there until `{release}`"));
    }
    let search = |plan: &pb::PlanRecord| {
        format!("the planner searched for {} iterations, with seed {}", plan.iterations, plan.seed)
    };
    sentences.extend(decision.plan.iter().map(search));
    sentences
}

fn alternatives(decision: &pb::Decision) -> Vec<String> {
    decision.alternatives.iter().map(|other| format!("{}: {}", other.description, other.reason)).collect()
}

fn cost(decision: &pb::Decision) -> Vec<String> {
    let of_move = |migration: &pb::Migration| {
        let pb::Migration { operator, error, .. } = migration;
        let predicted = migration.predicted_pause_seconds.map(show_duration);
        match (migration.pause_seconds, predicted) {
            _ if !error.is_empty() => Some(format!("`{operator}` did not move: {error}")),
            (Some(pause), predicted) => Some(format!(
                "`{operator}` stood still for {}{}{}, and {} of state and queued events went with it",
                show_duration(pause),
                predicted.map(|predicted| format!(" ({predicted} predicted)")).unwrap_or_default(),
                if migration.over_budget { ", which is over its budget" } else { "" },
                show_bytes(migration.transferred_bytes as f64)
            )),
            (None, predicted) => {
                predicted.map(|predicted| format!("`{operator}` is predicted to stand still for {predicted}"))
            }
        }
    };
    let more_cpu: i64 = decision
        .limits
        .iter()
        .map(|change| i64::from(change.to_millicores) - i64::from(change.from_millicores))
        .sum();
    let is_on_loan = decision.reason.contains(crate::health::ON_LOAN);
    let cpu = match more_cpu {
        0 => None,
        1.. if is_on_loan => {
            Some(format!("it reserves {more_cpu}m more CPU in place of a loan, and pauses nothing"))
        }
        1.. => Some(format!("it reserves {more_cpu}m more CPU, and pauses nothing")),
        _ => Some(format!("it frees {}m of CPU, and pauses nothing", -more_cpu)),
    };
    let measured = decision.effect.as_ref().and_then(|effect| effect.measured);
    let [old, new] = [decision.observed, measured].map(|figures| figures?.limit_millicores);
    let room = old.zip(new).filter(|(old, new)| !decision.migrations.is_empty() && *new > NOTABLE_RISE * old);
    let room = room.map(|(old, new)| {
        format!("its CPU limits went from {old:.0}m to {new:.0}m, since a worker gets room for what arrives, until the tuner takes back what is spare")
    });
    let risk = decision.predicted.and_then(|predicted| predicted.chance_late);
    let risk =
        risk.map(|chance| format!("the tuner put the chance of a late interval at {}", show_chance(chance)));
    let drops = (decision.shedding == Some(true))
        .then(|| "stale events are dropped, as the pipeline's `shedding` allows, and counted".to_owned());
    let replicas =
        decision.replicas.iter().map(|pb::ReplicaChange { operator, nodes, error, .. }| {
            match error.as_str() {
                "" => {
                    format!("the keys of `{operator}` are copied to {} while it runs", listed(nodes.clone()))
                }
                error => format!("`{operator}` was not scaled: {error}"),
            }
        });
    decision
        .migrations
        .iter()
        .filter_map(of_move)
        .chain(replicas)
        .chain(cpu)
        .chain(room)
        .chain(risk)
        .chain(drops)
        .collect()
}

fn effect(decision: &pb::Decision) -> Vec<String> {
    let verdict = decision.effect.as_ref().map(|effect| match effect.kind() {
        EffectKind::Helped => format!("yes. {}", capitalised(&effect.summary)),
        EffectKind::Worse => format!("no, things got worse. {}", capitalised(&effect.summary)),
        EffectKind::Neutral => format!("it made no clear difference. {}", capitalised(&effect.summary)),
        EffectKind::Unclear => format!("that cannot be told. {}", capitalised(&effect.summary)),
        EffectKind::Pending | EffectKind::Unspecified => "that is still being measured".to_owned(),
    });
    let sequel = match (decision.outcome(), decision.approved_by, decision.undone_by) {
        (Outcome::Advised, 0, _) => Some(format!(
            "it is only advice; `weir approve {}` carries it out, unless it has gone stale",
            decision.id
        )),
        (Outcome::Advised, by, _) => Some(format!("it was approved; decision {by} says how it went")),
        (_, _, by @ 1..) => {
            Some(format!("decision {by} took it back, and it is not tried again for an hour"))
        }
        (Outcome::InProgress, ..) => Some("it is still being carried out".to_owned()),
        _ => None,
    };
    verdict.into_iter().chain(sequel).collect()
}

fn comparison(decision: &pb::Decision) -> Vec<pb::ComparisonRow> {
    type Row = (&'static str, fn(&pb::Figures) -> Option<f64>, fn(f64) -> String);
    let rows: [Row; 7] = [
        ("p95 latency", |figures| figures.p95_seconds, show_duration),
        ("objective", |figures| figures.objective_seconds, show_duration),
        ("WAN traffic", |figures| figures.wan_bytes_per_second, |rate| show_bytes(rate) + "/s"),
        ("CPU limit and loans", |figures| figures.limit_millicores, |limit| format!("{limit:.0}m")),
        ("CPU used", |figures| figures.used_millicores, |used| format!("{used:.0}m")),
        ("load", |figures| figures.offered_per_second, |rate| show_number(rate) + " events/s"),
        ("backlog", |figures| figures.backlog_events, |events| format!("{events:.0} events")),
    ];
    let stages =
        [decision.observed, decision.predicted, decision.effect.as_ref().and_then(|effect| effect.measured)];
    let row = |(name, figure, show): Row| {
        let cells = stages.map(|stage| stage.as_ref().and_then(figure).map(show));
        cells.iter().any(Option::is_some).then(|| {
            let [before, predicted, measured] = cells.map(Option::unwrap_or_default);
            pb::ComparisonRow { name: name.to_owned(), before, predicted, measured }
        })
    };
    rows.into_iter().filter_map(row).collect()
}
