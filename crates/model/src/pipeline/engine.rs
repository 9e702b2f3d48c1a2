//! A pipeline that another engine runs. Its file has only constraints, and its graph comes from the engine.

use std::collections::BTreeSet;

use weir_proto::v1 as pb;

use super::figures;
use crate::{
    basics::{
        labels,
        problem::{Problems, check_name, suggest},
    },
    catalog::EngineConfig,
};

/// Returns the pipeline as the user applied it.
pub fn written(pipeline: &pb::Pipeline) -> &pb::Pipeline {
    pipeline
        .steering
        .as_ref()
        .and_then(|steering| steering.written.as_deref())
        .unwrap_or(super::replicas::undivided(pipeline))
}

/// Returns the node whose agent talks to the pipeline's engine.
pub fn driver(pipeline: &pb::Pipeline) -> Option<&str> {
    pipeline.steering.as_ref().map(|steering| steering.driver.as_str())
}

pub fn abilities(pipeline: &pb::Pipeline) -> Option<&pb::EngineAbilities> {
    pipeline.steering.as_ref()?.abilities.as_ref()
}

/// Returns why the pipeline's engine cannot move operators, or `None` if it can.
pub fn cannot_move(pipeline: &pb::Pipeline) -> Option<&str> {
    abilities(pipeline).map(|abilities| abilities.cannot_move.as_str()).filter(|why| !why.is_empty())
}

/// Adds what the engine says to what the user wrote. An operator that cannot move is pinned to where it is.
pub fn complete(written: &pb::Pipeline, driver: &str, view: &pb::EngineView) -> pb::Pipeline {
    let mut abilities = view.abilities.clone().unwrap_or_default();
    abilities.restart_seconds =
        Some(abilities.restart_seconds).filter(|pause| (0.0..1e6).contains(pause)).unwrap_or_default();
    let operator = |name: &String| {
        let own = written.operators.iter().find(|own| own.name == *name).cloned().unwrap_or_default();
        let fixed = view.placement.get(name).filter(|_| !abilities.cannot_move.is_empty());
        pb::Operator { name: name.clone(), pin: fixed.cloned().unwrap_or(own.pin), ..own }
    };
    let streams: BTreeSet<_> = view.streams.iter().map(|stream| (&stream.from, &stream.to)).collect();
    let stream = |(from, to): (&String, &String)| pb::Stream {
        from: from.clone(),
        to: to.clone(),
        ..Default::default()
    };
    let mut placement = written.placement.clone();
    placement.extend(view.placement.clone());
    placement.retain(|name, _| view.operators.contains(name));
    let nodes: BTreeSet<&String> = view.nodes.iter().chain(view.placement.values()).collect();
    pb::Pipeline {
        operators: view.operators.iter().map(operator).collect(),
        streams: streams.into_iter().map(stream).collect(),
        placement,
        steering: Some(Box::new(pb::Steering {
            written: Some(Box::new(written.clone())),
            driver: driver.to_owned(),
            nodes: nodes.into_iter().cloned().collect(),
            found_millicores: view.limits_millicores.clone(),
            abilities: Some(abilities),
        })),
        ..written.clone()
    }
}

/// Checks that the job has the operators that the file names.
pub fn check_names(written: &pb::Pipeline, view: &pb::EngineView) -> Result<(), Problems> {
    let mut problems = Problems::default();
    let listed = written
        .operators
        .iter()
        .enumerate()
        .map(|(index, own)| (format!("operators[{index}].name"), &own.name));
    for (path, name) in listed.chain(written.placement.keys().map(|name| (format!("placement.{name}"), name)))
    {
        if !view.operators.contains(name) {
            let fix = suggest(name, view.operators.iter().map(String::as_str));
            problems.add(path, format!("the job has no operator called `{name}`"), fix);
        }
    }
    problems.or(())
}

pub(crate) fn check(pipeline: &pb::Pipeline, engine: &pb::Engine, problems: &mut Problems) {
    problems.0.extend(EngineConfig::new(engine).err().unwrap_or_default().0);
    if engine.pin.is_empty() {
        problems.add("engine.pin", "`pin` is missing", "name the node whose agent talks to the engine");
    }
    labels::check_place("engine.pin".to_owned(), &engine.pin, problems);
    let mut refuse = |path: String, is_set: bool| {
        if is_set {
            problems.add(path, "with an `engine`, this is the engine's own business", "remove it");
        }
    };
    refuse("streams".into(), !written(pipeline).streams.is_empty());
    refuse("scheduler".into(), pipeline.scheduling.is_some());
    refuse("shedding".into(), pipeline.shedding.is_some());
    refuse("failover".into(), pipeline.failover);
    refuse("move_mode".into(), pipeline.move_mode != 0);
    refuse("allow_changed_repeats".into(), pipeline.allow_changed_repeats);
    refuse("checkpoint_interval_seconds".into(), pipeline.checkpoint_interval_seconds.is_some());
    refuse("memory_limit_bytes".into(), pipeline.memory_limit_bytes.is_some());
    refuse("cpu_limit.lend".into(), pipeline.cpu_limit.is_some_and(|limit| limit.lend()));
    for (index, operator) in pipeline.operators.iter().enumerate() {
        let at = |key: &str| format!("operators[{index}].{key}");
        refuse(at("kind"), !operator.kind.is_empty());
        refuse(at("config"), operator.config.is_some());
        refuse(at("priority"), operator.priority.is_some());
        refuse(at("id_field"), !operator.id_field.is_empty());
        refuse(at("files"), !operator.files.is_empty());
    }
    for (index, operator) in pipeline.operators.iter().enumerate() {
        let at = format!("operators[{index}]");
        check_name(&format!("{at}.name"), &operator.name, problems);
        figures::check_figures(&at, operator, problems);
        labels::check_place(format!("{at}.pin"), &operator.pin, problems);
        super::check_allow(&format!("{at}.allow"), &operator.allow, problems);
        figures::check_latency_bounds(
            &at,
            operator,
            super::streams::is_sink(pipeline, &operator.name),
            problems,
        );
    }
}
