//! A pipeline's instances and its rollout, a line for each at most.

use std::collections::HashMap;

use serde_json::{Value, json};
use weir_model::units::{show_duration, show_number};
use weir_proto::v1::{self as pb, InstanceState};

use super::{pipeline::Pipeline, tally};
use crate::common::output::{header, shown, table, word};

/// In an overview. With more, it shows only those that need attention.
const MOST_ROWS: usize = 12;
const LONGEST_NOTE: usize = 240;

fn state_of(instance: &pb::InstanceStatus) -> String {
    word(instance.state().as_str_name(), "INSTANCE_STATE_")
}

/// Such as "revision 3 is HALTED (p@lyon failed); 2 current, 1 failed (p@lyon), 37 held".
pub fn summary(rollout: &pb::Rollout) -> String {
    let state = match rollout.state() {
        pb::RolloutState::Halted => format!("has HALTED, since {}", rollout.halt_reason),
        pb::RolloutState::Incomplete => "is INCOMPLETE".to_owned(),
        pb::RolloutState::Complete
            if rollout.instances.iter().any(|own| own.state() == InstanceState::Waiting) =>
        {
            "is rolled out as far as it can be".to_owned()
        }
        pb::RolloutState::Complete if rollout.instances.iter().any(|own| !own.reason.is_empty()) => {
            "is rolled out, and still watched".to_owned()
        }
        pb::RolloutState::Complete => "is rolled out".to_owned(),
        _ => "is being rolled out".to_owned(),
    };
    let counts = match &rollout.instances[..] {
        _ if !rollout.has_for_each => String::new(),
        [] => "; no site matches its `for_each`".to_owned(),
        all => format!(
            "; {}",
            tally(
                all.iter()
                    .map(|own| (state_of(own), if own.site.is_empty() { &*own.name } else { &own.site })),
                "current"
            )
        ),
    };
    format!("revision {} {state}{counts}", rollout.revision)
}

pub fn json(rollout: &pb::Rollout) -> Value {
    let instance = |own: &pb::InstanceStatus| {
        let [site, reason] = [&own.site, &own.reason].map(|text| Some(text).filter(|text| !text.is_empty()));
        json!({"name": own.name, "site": site, "state": state_of(own), "revision": Some(own.revision).filter(|number| *number > 0), "reason": reason})
    };
    json!({
        "name": rollout.name,
        "revision": rollout.revision,
        "state": word(rollout.state().as_str_name(), "ROLLOUT_STATE_"),
        "halt_reason": Some(&rollout.halt_reason).filter(|reason| !reason.is_empty()),
        "instances": rollout.instances.iter().map(instance).collect::<Value>(),
    })
}

pub fn text(rollout: &pb::Rollout, running: &HashMap<&str, &Pipeline>, lists_all: bool) -> String {
    let mut rows: Vec<(&pb::InstanceStatus, Option<&Pipeline>)> =
        rollout.instances.iter().map(|own| (own, running.get(own.name.as_str()).copied())).collect();
    let total = rows.len();
    if !lists_all && total > MOST_ROWS {
        let urgency = |(own, pipeline): &(&pb::InstanceStatus, Option<&Pipeline>)| match (
            own.state(),
            pipeline.map(Pipeline::verdict),
        ) {
            (InstanceState::Failed, _) => Some(0),
            (_, Some("DEGRADED" | "LATE")) => Some(1),
            (_, Some(_)) if pipeline.is_some_and(|own| !own.status.warnings.is_empty()) => Some(2),
            (InstanceState::Updating, _) | (InstanceState::Waiting, Some(_)) => Some(2),
            (InstanceState::Waiting, None) => Some(3),
            _ => None,
        };
        rows.retain(|row| urgency(row).is_some());
        rows.sort_by_key(urgency);
        rows.truncate(MOST_ROWS);
    }
    let row = |(own, pipeline): &(&pb::InstanceStatus, Option<&Pipeline>)| {
        let figures = pipeline.and_then(|pipeline| pipeline.status.figures).unwrap_or_default();
        let reason = Some(&own.reason).filter(|reason| !reason.is_empty());
        let trouble = pipeline.and_then(|Pipeline { status, .. }| {
            status
                .problems
                .first()
                .or(status.finding.as_ref().map(|finding| &finding.message))
                .or(status.warnings.first())
        });
        // That it is still watched matters less than what is wrong with it.
        let note =
            if own.state() == InstanceState::Current { trouble.or(reason) } else { reason.or(trouble) };
        let note = note.cloned().unwrap_or_default();
        let end = if total > 1 { note.floor_char_boundary(LONGEST_NOTE) } else { note.len() };
        vec![
            own.name.clone(),
            pipeline.map_or("-", Pipeline::verdict).to_owned(),
            shown(Some(own.revision as f64).filter(|number| *number > 0.0), |number| number.to_string()),
            if own.state() == InstanceState::Failed { "FAILED".to_owned() } else { state_of(own) },
            shown(figures.p95_seconds, show_duration),
            shown(figures.offered_per_second, show_number),
            format!("{}{}", &note[..end], if end < note.len() { "..." } else { "" }),
        ]
    };
    let mut text = format!("\n{}: {}\n", rollout.name, summary(rollout));
    if !rows.is_empty() {
        let columns = header(&["INSTANCE", "HEALTH", "REVISION", "ROLLOUT", "P95", "EVENTS/S", "NOTE"]);
        text += &table("  ", [columns].into_iter().chain(rows.iter().map(row)));
    }
    if rows.len() < total {
        text += &format!("  `weir status {}` lists all {total}.\n", rollout.name);
    }
    text
}
