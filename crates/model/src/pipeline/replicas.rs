//! Operators that run as several replicas. Each replica is an operator of its own in the deployed pipeline, and
//! owns a range of the key groups.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Range, RangeInclusive},
};

use prost_types::value::Kind;
use weir_proto::v1 as pb;

use super::{CheckedPipeline, limits};
use crate::{Problems, catalog::Role};

/// Keys fall into this many groups. That is part of the stored format.
pub const KEY_GROUPS: u32 = 128;
/// With more, some replicas would own far more groups than others.
pub const MOST_REPLICAS: u32 = 32;

/// The key is the operator's name. One that is absent has a single replica.
pub type Counts = BTreeMap<String, u32>;

/// This says how an operator's events are divided among its replicas.
#[derive(Clone, Debug, PartialEq)]
pub enum Division {
    /// Events with the same values in these fields go to the same replica.
    ByKey(Vec<String>),
    /// Nothing in the pipeline tells keys apart, so any replica will do.
    Evenly,
}

pub fn bounds(operator: &pb::Operator) -> RangeInclusive<u32> {
    let pb::Replicas { min, max } = operator.replicas.unwrap_or_default();
    min.unwrap_or(1)..=max.or(min).unwrap_or(1)
}

/// Returns the names of an operator's replicas when it has `count`.
pub fn names(operator: &str, count: u32) -> impl Iterator<Item = String> + Clone {
    (1..=count).map(
        move |number| if count == 1 { operator.to_owned() } else { format!("{operator}.{number}of{count}") },
    )
}

/// Returns the operator that `replica` is a part of, its index, and how many there are.
pub fn parse(replica: &str) -> (&str, u32, u32) {
    let parts = || {
        let (operator, place) = replica.rsplit_once('.')?;
        let (number, count) = place.split_once("of")?;
        let [number, count] = [number.parse::<u32>().ok()?, count.parse().ok()?];
        ((1..=count).contains(&number) && count <= MOST_REPLICAS).then(|| (operator, number - 1, count))
    };
    parts().unwrap_or((replica, 0, 1))
}

pub fn operator_of(replica: &str) -> &str {
    parse(replica).0
}

/// Returns the key groups that a replica owns.
pub fn groups(replica: &str) -> Range<u32> {
    let (_, index, count) = parse(replica);
    index * KEY_GROUPS / count..(index + 1) * KEY_GROUPS / count
}

pub fn common(one: &Range<u32>, other: &Range<u32>) -> Range<u32> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// Returns the pipeline with one of each operator.
pub fn undivided(pipeline: &pb::Pipeline) -> &pb::Pipeline {
    pipeline.replication.as_ref().and_then(|replication| replication.written.as_deref()).unwrap_or(pipeline)
}

pub fn counts(pipeline: &pb::Pipeline) -> Counts {
    pipeline.replication.as_ref().map(|replication| replication.counts.clone()).unwrap_or_default()
}

/// During a rescale, this is still the number from before it.
pub fn count(pipeline: &pb::Pipeline, operator: &str) -> u32 {
    pipeline
        .replication
        .as_ref()
        .and_then(|replication| replication.counts.get(operator).copied())
        .unwrap_or(1)
}

pub fn rescale(pipeline: &pb::Pipeline) -> Option<&pb::Rescale> {
    pipeline.replication.as_ref()?.rescale.as_ref()
}

/// Returns the pipeline to deploy, with each replica as an operator and a stream between each pair.
pub fn divide(written: &pb::Pipeline, mut counts: Counts, rescale: Option<pb::Rescale>) -> pb::Pipeline {
    counts.retain(|_, count| *count > 1);
    if counts.is_empty() && rescale.is_none() {
        return written.clone();
    }
    let replicas = |operator: &str| -> Vec<String> {
        let new = rescale.iter().filter(|own| own.operator == operator).map(|own| own.count);
        let sets = [counts.get(operator).copied().unwrap_or(1)].into_iter().chain(new);
        sets.flat_map(|count| names(operator, count)).collect()
    };
    let mut divided = pb::Pipeline {
        operators: Vec::new(),
        streams: Vec::new(),
        placement: BTreeMap::new(),
        ..written.clone()
    };
    for operator in &written.operators {
        for name in replicas(&operator.name) {
            divided
                .placement
                .extend(written.placement.get(&operator.name).map(|node| (name.clone(), node.clone())));
            divided.operators.push(pb::Operator { name, ..operator.clone() });
        }
    }
    for stream in &written.streams {
        for from in replicas(&stream.from) {
            let pair = |to| pb::Stream { from: from.clone(), to, ..stream.clone() };
            divided.streams.extend(replicas(&stream.to).into_iter().map(pair));
        }
    }
    let replication = pb::Replication { written: Some(written.clone().into()), counts, rescale };
    pb::Pipeline { replication: Some(replication.into()), ..divided }
}

/// Returns the fields of an operator's `config.key`.
pub fn own_key(operator: &pb::Operator) -> Option<Vec<String>> {
    let text = |value: &prost_types::Value| match value.kind.as_ref()? {
        Kind::StringValue(text) => Some(text.clone()),
        Kind::NumberValue(number) => Some(number.to_string()),
        Kind::BoolValue(flag) => Some(flag.to_string()),
        _ => None,
    };
    let key = operator.config.as_ref()?.fields.get("key")?;
    let fields: Vec<String> = match &key.kind {
        Some(Kind::ListValue(list)) => list.values.iter().filter_map(text).collect(),
        _ => text(key).into_iter().collect(),
    };
    (!fields.is_empty()).then_some(fields)
}

/// An operator with no `key` goes by the keys of the state behind it, so that their events stay in order. If there
/// is none, it goes by those of the state before it.
pub fn division(pipeline: &pb::Pipeline, shape: &CheckedPipeline, index: usize) -> Division {
    if let Some(key) = own_key(&pipeline.operators[index]) {
        return Division::ByKey(key);
    }
    for is_downstream in [true, false] {
        let (mut pending, mut seen, mut common) = (vec![index], BTreeSet::new(), None::<Vec<String>>);
        while let Some(next) = pending.pop() {
            let (config, key) = (&shape.configs[next], own_key(&pipeline.operators[next]));
            let keeps_state = config.role() == Role::Transform && config.has_state() && !config.is_program();
            if next != index && (key.is_some() && config.has_state() || keeps_state && is_downstream) {
                let key = key.unwrap_or_default();
                common.get_or_insert_with(|| key.clone()).retain(|field| key.contains(field));
            } else if is_downstream {
                pending.extend(shape.graph.downstream(next).filter(|other| seen.insert(*other)));
            } else {
                pending.extend(shape.graph.upstream(next).filter(|other| seen.insert(*other)));
            }
        }
        if let Some(key) = common {
            return Division::ByKey(key);
        }
    }
    Division::Evenly
}

/// Checks the `replicas` of a pipeline that is otherwise valid.
pub(super) fn check(pipeline: &pb::Pipeline, shape: &CheckedPipeline, problems: &mut Problems) {
    for (index, operator) in pipeline.operators.iter().enumerate().filter(|(_, own)| own.replicas.is_some()) {
        let (at, name, bounds) = (format!("operators[{index}].replicas"), &operator.name, bounds(operator));
        let is_shared = |name: &str| pipeline.operators.iter().any(|own| own.name == name && own.fleet_wide);
        let mut own = pipeline.streams.iter().filter(|stream| stream.from == *name || stream.to == *name);
        let crosses = own.any(|stream| is_shared(&stream.from) != is_shared(&stream.to));
        let (message, fix) = match shape.configs.get(index) {
            _ if *bounds.start() < 1 || *bounds.end() > MOST_REPLICAS => {
                (format!("an operator has from 1 to {MOST_REPLICAS} replicas"), "use a number in that range")
            }
            _ if bounds.is_empty() => ("`min` is above `max`".to_owned(), "swap them"),
            _ if *bounds.end() == 1 => continue,
            None => ("its engine decides how many tasks it has".to_owned(), "remove `replicas`"),
            Some(config) if config.role() != Role::Transform => {
                ("a source or a sink cannot be divided".to_owned(), "remove `replicas`")
            }
            Some(config) if config.has_state() && !config.is_program() && own_key(operator).is_none() => (
                format!("`{name}` has state and no key to divide it by"),
                "set `config.key`, or remove `replicas`",
            ),
            Some(_) if crosses => (
                "a stream between instances and fleet-wide operators cannot have replicas at either end"
                    .to_owned(),
                "put a `map` between this operator and that stream",
            ),
            Some(_) => continue,
        };
        problems.add(at, message, fix);
    }
    // While one operator is rescaled, it has two sets of replicas.
    let most = |index: usize| (*bounds(&pipeline.operators[index]).end()).min(MOST_REPLICAS) as usize;
    let indices = 0..pipeline.operators.len();
    if indices.clone().any(|index| most(index) > 1) {
        let operators = indices.map(most).sum::<usize>() + MOST_REPLICAS as usize;
        let streams = shape.graph.streams.iter().map(|(from, to)| most(*from) * most(*to)).sum::<usize>();
        if operators > limits::MOST_OPERATORS || 2 * streams > limits::MOST_STREAMS {
            let message =
                format!("with the most replicas it would have {operators} operators and {streams} streams");
            let fix = format!("keep to {} and {}", limits::MOST_OPERATORS, limits::MOST_STREAMS / 2);
            problems.add("operators", message, fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_replicas_of_any_number_own_each_group_once() {
        for count in 1..=MOST_REPLICAS {
            assert!(names("a", count).flat_map(|name| groups(&name)).eq(0..KEY_GROUPS), "{count}");
            assert!(names("a", count).all(|name| parse(&name).0 == "a" && parse(&name).2 == count));
        }
        assert_eq!(["a.0of2", "a.3of2", "a.b"].map(operator_of), ["a.0of2", "a.3of2", "a.b"]);
    }
}
