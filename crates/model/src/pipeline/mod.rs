//! Checks a pipeline, as far as that can be done without a fleet.

mod admission;
pub mod durability;
pub mod engine;
pub mod fields;
pub mod figures;
pub mod lending;
mod limits;
pub mod prices;
pub mod priority;
pub mod replicas;
pub mod rollout;
pub mod shedding;
pub mod slo;
pub mod streams;
pub mod template;
pub mod tuning;
mod variables;

use std::{ops::RangeInclusive, path::Path, sync::Arc};

use priority::Classifier;
use weir_proto::v1 as pb;

use crate::{
    basics::{
        graph::Graph,
        labels,
        problem::{Problems, check_name},
    },
    catalog::{self, Catalog, Role, Settings},
};

pub const DEFAULT_MILLICORES: RangeInclusive<u32> = LEAST_MILLICORES..=4000;
/// This is the least limit where nothing learns what a worker needs.
pub const PLAIN_FLOOR_MILLICORES: u32 = 150;
/// The kernel refuses a quota under 1 ms in a period of 100 ms.
pub const LEAST_MILLICORES: u32 = 10;
const MOST_MILLICORES: u32 = 1_000_000;
pub const DEFAULT_BUFFER_BYTES: f64 = (2 << 20) as f64;
const LARGEST_BUFFER_BYTES: f64 = (16 << 20) as f64;
/// A worker would not start with less memory.
const LEAST_MEMORY_BYTES: f64 = (32 << 20) as f64;

/// This is the structure of a valid pipeline.
#[derive(Debug)]
pub struct CheckedPipeline {
    pub graph: Graph,
    /// `configs` and `classifiers` are empty if the pipeline has an engine.
    pub configs: Vec<Arc<dyn Settings>>,
    pub classifiers: Vec<Option<Classifier>>,
}

/// In a deployed pipeline, each replica has the settings of its operator.
pub fn validate(pipeline: &pb::Pipeline, catalog: &dyn Catalog) -> Result<CheckedPipeline, Problems> {
    let (written, mut problems) = (replicas::undivided(pipeline), Problems::default());
    let shape = validate_undivided(written, catalog)?;
    replicas::check(written, &shape, &mut problems);
    if pipeline.replication.is_none() || !problems.is_empty() {
        return problems.or(shape);
    }
    let graph = Graph::check(&pipeline.operators, &pipeline.streams, &mut problems).unwrap_or_default();
    let original =
        |name: &String| shape.graph.require("replication".into(), replicas::operator_of(name), &mut problems);
    let originals = graph.names.iter().filter_map(original);
    let settings = |index: usize| Some((shape.configs.get(index)?.clone(), shape.classifiers[index].clone()));
    let (configs, classifiers) = originals.filter_map(settings).unzip();
    problems.or(CheckedPipeline { graph, configs, classifiers })
}

fn validate_undivided(pipeline: &pb::Pipeline, catalog: &dyn Catalog) -> Result<CheckedPipeline, Problems> {
    let mut problems = Problems::default();
    if pb::MoveMode::try_from(pipeline.move_mode).is_err() {
        problems.add("move_mode", "unknown mode", "use live or paused");
    }
    match &pipeline.part {
        None => check_name("name", &pipeline.name, &mut problems),
        Some(_) => pipeline.name.splitn(2, '@').for_each(|half| check_name("name", half, &mut problems)),
    }
    check_name("team", team(pipeline), &mut problems);
    crate::labels::check("within", &pipeline.within, &mut problems);
    rollout::check(pipeline, &mut problems);
    check_allow("allow", &pipeline.allow, &mut problems);
    pipeline.slo.iter().for_each(|slo| slo::check("slo", slo, &mut problems));
    tuning::check("tuning", &pipeline.tuning.unwrap_or_default(), &mut problems);
    priority::check_scheduling(pipeline.scheduling.unwrap_or_default(), &mut problems);
    shedding::check(pipeline, &mut problems);
    if pb::Mode::try_from(pipeline.mode).is_err() {
        problems.add("mode", "unknown mode", "use auto or advise");
    }
    figures::check_weights(pipeline.objective, &mut problems);
    prices::Prices::check(pipeline.prices, &mut problems);
    problems.non_negative("", "pause_budget_seconds", pipeline.pause_budget_seconds.unwrap_or_default());
    let limit = pipeline.cpu_limit.unwrap_or_default();
    check_millicores("cpu_limit", limit.min_millicores, limit.max_millicores, &mut problems);
    if pipeline.memory_limit_bytes.is_some_and(|bytes| !(LEAST_MEMORY_BYTES..1e15).contains(&bytes)) {
        problems.add("memory_limit_bytes", "a memory limit must be at least 32 MiB", "write it like 200MiB");
    }
    if !limits::can_be_read(pipeline, catalog, &mut problems) {
        return Err(problems);
    }
    if let Some(engine) = &pipeline.engine {
        engine::check(pipeline, engine, &mut problems);
        let graph = match pipeline.operators.is_empty() && pipeline.steering.is_none() {
            true => Some(Graph::default()),
            false => Graph::check(&pipeline.operators, &pipeline.streams, &mut problems),
        };
        return problems.or(CheckedPipeline {
            graph: graph.unwrap_or_default(),
            configs: Vec::new(),
            classifiers: Vec::new(),
        });
    }
    durability::check(pipeline, &mut problems);
    for (index, stream) in pipeline.streams.iter().enumerate() {
        check_stream(&format!("streams[{index}]"), stream, &mut problems);
    }

    let graph = Graph::check(&pipeline.operators, &pipeline.streams, &mut problems);
    let (mut configs, mut classifiers) = (Vec::new(), Vec::new());
    for (index, operator) in pipeline.operators.iter().enumerate() {
        let at = format!("operators[{index}]");
        if !operator.name.is_empty() {
            check_name(&format!("{at}.name"), &operator.name, &mut problems);
        }
        figures::check_figures(&at, operator, &mut problems);
        labels::check_place(format!("{at}.pin"), &operator.pin, &mut problems);
        check_allow(&format!("{at}.allow"), &operator.allow, &mut problems);
        match catalog.read(&at, operator) {
            Ok(config) => {
                config.validate(&at, operator, &mut problems);
                graph
                    .iter()
                    .for_each(|graph| streams::check(pipeline, graph, index, &*config, &mut problems));
                figures::check_latency_bounds(&at, operator, config.role() == Role::Sink, &mut problems);
                if !operator.id_field.is_empty() && config.role() != Role::Sink {
                    problems.add(format!("{at}.id_field"), "only a sink has `id_field`", "move it to a sink");
                }
                classifiers.push(check_priority(&at, operator, config.role(), &mut problems));
                configs.push(config);
            }
            Err(found) => problems.0.extend(found.0),
        }
    }
    let Some(graph) = graph else { return Err(problems) };
    for name in pipeline.placement.keys().take(limits::MOST_OPERATORS + 1) {
        graph.require(format!("placement.{name}"), name, &mut problems);
    }
    problems.or(CheckedPipeline { graph, configs, classifiers })
}

fn check_priority(
    at: &str,
    operator: &pb::Operator,
    role: Role,
    problems: &mut Problems,
) -> Option<Classifier> {
    let priority_at = format!("{at}.priority");
    let rule = operator.priority.as_ref()?;
    if role == Role::Sink {
        problems.add(&priority_at, "a sink has no output to give a priority", "move `priority` to a source");
    }
    Classifier::check(&priority_at, rule, problems)
}

pub const DEFAULT_TEAM: &str = "default";

pub fn team(pipeline: &pb::Pipeline) -> &str {
    if pipeline.team.is_empty() { DEFAULT_TEAM } else { &pipeline.team }
}

/// Cuts amounts so that those of each team add up to no more than its quota. `teams` has the team and the quota of
/// each amount that is under one.
pub fn fit_to_quotas(mut amounts: Vec<u32>, teams: &[Option<(&str, u32)>]) -> Vec<u32> {
    let mut by_team = std::collections::BTreeMap::<_, Vec<usize>>::new();
    (teams.iter().enumerate())
        .for_each(|(index, team)| team.iter().for_each(|own| by_team.entry(own).or_default().push(index)));
    for ((_, quota), members) in by_team {
        let fitted = fit_to_capacity(&Vec::from_iter(members.iter().map(|&index| amounts[index])), *quota);
        members.into_iter().zip(fitted).for_each(|(index, amount)| amounts[index] = amount);
    }
    amounts
}

/// Returns whether agents may lend spare CPU to the pipeline's workers.
pub fn may_borrow(pipeline: &pb::Pipeline) -> bool {
    let by_default = pipeline.mode() != pb::Mode::Advise && pipeline.engine.is_none();
    pipeline.cpu_limit.and_then(|limit| limit.lend).unwrap_or(by_default)
}

pub fn bounds(pipeline: &pb::Pipeline) -> RangeInclusive<u32> {
    let limit = pipeline.cpu_limit.unwrap_or_default();
    // Nothing lends CPU to another engine's workers, which stop to collect garbage and to compile.
    let for_engine = pipeline
        .engine
        .as_ref()
        .map(|_| PLAIN_FLOOR_MILLICORES.min(limit.max_millicores.unwrap_or(u32::MAX)));
    millicore_bounds(limit.min_millicores.or(for_engine), limit.max_millicores)
}

/// Returns the bounds on a worker's CPU limit. A default gives way to a bound that was set.
pub fn millicore_bounds(min: Option<u32>, max: Option<u32>) -> RangeInclusive<u32> {
    let min = min.unwrap_or((*DEFAULT_MILLICORES.start()).min(max.unwrap_or(u32::MAX)));
    min..=max.unwrap_or((*DEFAULT_MILLICORES.end()).max(min))
}

pub fn check_millicores(path: &str, min: Option<u32>, max: Option<u32>, problems: &mut Problems) {
    let bounds = millicore_bounds(min, max);
    if *bounds.start() < LEAST_MILLICORES || *bounds.end() > MOST_MILLICORES {
        problems.add(
            path,
            "a CPU limit must be from 10 millicores to 1,000 cores",
            "use a limit in that range",
        );
    } else if bounds.is_empty() {
        problems.add(path, "the least CPU limit is above the greatest", "swap them");
    }
}

pub(crate) fn check_allow(at: &str, allow: &[String], problems: &mut Problems) {
    allow
        .iter()
        .enumerate()
        .for_each(|(index, place)| labels::check_place(format!("{at}[{index}]"), place, problems));
}

fn check_stream(at: &str, stream: &pb::Stream, problems: &mut Problems) {
    if stream.share.is_some_and(|share| share != 1.0) {
        problems.add(
            format!("{at}.share"),
            "a stream of a pipeline takes all of an output",
            "remove `share`, and divide events with a `route`",
        );
    }
    if stream.buffer_bytes.is_some_and(|bytes| !(1.0..=LARGEST_BUFFER_BYTES).contains(&bytes)) {
        problems.add(
            format!("{at}.buffer_bytes"),
            "a buffer must be from 1 byte to 16 MiB",
            "write it like 2MiB",
        );
    }
}

/// Checks that each operator has the files that it names. A file's reader adds them after `validate`.
pub fn check_files(
    pipeline: &pb::Pipeline,
    catalog: &dyn Catalog,
    is_stored: impl Fn(&pb::CarriedFile) -> bool,
) -> Result<(), Problems> {
    let mut problems = Problems::default();
    for (index, operator) in pipeline.operators.iter().enumerate() {
        let Some(config) = catalog.settings(operator) else { continue };
        let (at, is_program) = (format!("operators[{index}]"), config.is_program());
        for (setting, name) in config.carried_files() {
            let below = |file: &String| is_program && Path::new(file).starts_with(name);
            if !operator.files.contains_key(name) && !operator.files.keys().any(below) {
                problems.add(
                    format!("{at}.config.{setting}"),
                    format!("`{name}` is not in `files`"),
                    "add it there",
                );
            }
        }
        for (name, file) in &operator.files {
            if !is_stored(file) {
                let fix = "give it to FileService first, and check its hash and size";
                problems.add(format!("{at}.files"), format!("the analyzer does not have `{name}`"), fix);
            } else if is_program && !catalog::stays_inside(name) {
                problems.add(format!("{at}.files"), format!("`{name}` is not a relative path"), "rename it");
            }
        }
    }
    problems.or(())
}

/// Divides a node's CPU among workers. Limits below an equal share are kept whole, so a greedy worker cannot
/// starve a modest one; the others get equal parts of the rest.
pub fn fit_to_capacity(wanted: &[u32], capacity: u32) -> Vec<u32> {
    let mut smallest_first: Vec<usize> = (0..wanted.len()).collect();
    smallest_first.sort_by_key(|&index| wanted[index]);
    let (mut granted, mut left) = (wanted.to_vec(), capacity);
    for (served, index) in smallest_first.into_iter().enumerate() {
        granted[index] = wanted[index].min(left / (wanted.len() - served) as u32);
        left -= granted[index];
    }
    granted
}

/// Hashes the pipeline, to tell which revision a worker's report is about.
pub fn fingerprint(pipeline: &pb::Pipeline) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&prost::Message::encode_to_vec(replicas::undivided(pipeline)))
}
