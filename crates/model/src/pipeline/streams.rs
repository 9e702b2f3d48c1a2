//! Which of an operator's outputs each stream takes.

use std::collections::BTreeSet;

use weir_proto::v1 as pb;

use super::template;
use crate::{
    basics::{
        graph::Graph,
        problem::{Problems, suggest},
    },
    catalog::{MAIN, REJECTED, Role, Settings},
};

pub fn outputs(stream: &pb::Stream) -> impl Iterator<Item = &str> {
    stream.outputs.iter().map(String::as_str).chain(stream.outputs.is_empty().then_some(MAIN))
}

/// Returns whether the stream takes more than dead letters.
pub fn carries_results(stream: &pb::Stream) -> bool {
    outputs(stream).any(|output| output != REJECTED)
}

/// In an instance, an operator whose results all go to fleet-wide operators counts as a sink too.
pub fn is_sink(pipeline: &pb::Pipeline, operator: &str) -> bool {
    !pipeline.streams.iter().any(|stream| stream.from == operator && carries_results(stream))
}

/// In the fleet-wide part, an operator that only instances feed counts as a source too.
pub fn is_source(pipeline: &pb::Pipeline, operator: &str) -> bool {
    pipeline.streams.iter().all(|stream| stream.to != operator)
}

/// Returns `from`, and all operators that it leads to along the streams for which `passes` holds.
fn reach<'a>(
    pipeline: &'a pb::Pipeline,
    from: impl Iterator<Item = &'a str>,
    passes: impl Fn(&pb::Stream) -> bool,
) -> BTreeSet<&'a str> {
    let (mut reached, mut pending) = (BTreeSet::new(), from.collect::<Vec<_>>());
    while let Some(name) = pending.pop() {
        if reached.insert(name) {
            let onward = pipeline.streams.iter().filter(|stream| stream.from == name && passes(stream));
            pending.extend(onward.map(|stream| stream.to.as_str()));
        }
    }
    reached
}

/// Returns an operator, and all that its results lead to.
pub fn behind<'a>(pipeline: &'a pb::Pipeline, operator: &'a str) -> BTreeSet<&'a str> {
    reach(pipeline, std::iter::once(operator), carries_results)
}

/// Returns all operators except those that only ever see dead letters.
pub fn main_flow(pipeline: &pb::Pipeline) -> BTreeSet<&str> {
    let names = pipeline.operators.iter().map(|operator| operator.name.as_str());
    let sources = names.filter(|name| is_source(pipeline, name));
    reach(pipeline, sources, carries_results)
}

/// Sends `target` the dead letters that no stream takes yet, unless they arise in it or downstream of it. The
/// error is a message and its fix.
pub(crate) fn connect_dead_letters(
    pipeline: &mut pb::Pipeline,
    target: &str,
) -> Result<(), (String, String)> {
    // A pipeline that is too large is skipped here, and validation reports it.
    if !super::limits::fits(pipeline, &mut Problems::default()) {
        return Ok(());
    }
    let names = || pipeline.operators.iter().map(|operator| operator.name.as_str());
    if !names().any(|name| name == target) {
        return Err((format!("no operator is called `{target}`"), suggest(target, names())));
    }
    let behind = reach(pipeline, std::iter::once(target), |_| true);
    let taken = |name: &str| {
        pipeline
            .streams
            .iter()
            .any(|stream| stream.from == name && outputs(stream).any(|output| output == REJECTED))
    };
    // The dead letters of a fleet-wide operator belong to no one site.
    let is_shared = |name: &str| pipeline.operators.iter().any(|own| own.name == name && own.fleet_wide);
    let may_send =
        |name: &&str| !behind.contains(name) && !taken(name) && (is_shared(target) || !is_shared(name));
    let senders: Vec<String> = names().filter(may_send).map(Into::into).collect();
    for from in senders {
        match pipeline.streams.iter_mut().find(|stream| stream.from == from && stream.to == target) {
            Some(stream) => stream.outputs = outputs(stream).chain([REJECTED]).map(Into::into).collect(),
            None => pipeline.streams.push(pb::Stream {
                from,
                to: target.to_owned(),
                outputs: vec![REJECTED.to_owned()],
                ..Default::default()
            }),
        }
    }
    Ok(())
}

/// Checks an operator's streams against what its kind takes and gives.
pub(crate) fn check(
    pipeline: &pb::Pipeline,
    graph: &Graph,
    index: usize,
    config: &dyn Settings,
    problems: &mut Problems,
) {
    let (name, routes, is_sink) = (&graph.names[index], config.routes(), config.role() == Role::Sink);
    // Streams between an instance and the fleet-wide part were checked as part of the whole pipeline.
    let crossings = template::crossings(pipeline);
    if crossings.iter().all(|crossing| crossing.to != *name) {
        check_inputs(graph, index, config, problems);
    }
    let known = || routes.iter().copied().chain([REJECTED]).chain((!is_sink).then_some(MAIN));
    let mut taken: BTreeSet<&str> =
        crossings.iter().filter(|crossing| crossing.from == *name).flat_map(outputs).collect();
    for &stream in &graph.outputs[index] {
        for output in outputs(&pipeline.streams[stream]) {
            if is_sink && output == MAIN {
                let message = format!("`{name}` is a sink and has no output");
                problems.add(format!("streams[{stream}].from"), message, "remove this stream");
            } else if !known().any(|known| known == output) {
                let message = format!("`{name}` has no output called `{output}`");
                problems.add(format!("streams[{stream}].output"), message, problems.suggest(output, known()));
            }
            taken.insert(output);
        }
    }
    for route in routes.iter().filter(|route| !taken.contains(*route)) {
        let fix = format!("add a stream with `from: {name}` and `output: {route}`");
        problems.add(
            format!("operators[{index}].config.routes.{route}"),
            format!("`{route}` goes nowhere"),
            fix,
        );
    }
    if !is_sink && taken.iter().all(|output| *output == REJECTED) && routes.is_empty() {
        let message = format!("the output of `{name}` goes nowhere");
        problems.add(format!("operators[{index}]"), message, format!("add a stream with `from: {name}`"));
    }
}

fn check_inputs(graph: &Graph, index: usize, config: &dyn Settings, problems: &mut Problems) {
    let name = &graph.names[index];
    match (config.role() == Role::Source, graph.inputs[index].first()) {
        (true, Some(stream)) => {
            let message = format!("`{name}` is a source and takes no input");
            return problems.add(format!("streams[{stream}].to"), message, "remove this stream");
        }
        (false, None) => {
            let fix = format!("add a stream with `to: {name}`");
            return problems.add(format!("operators[{index}]"), format!("nothing feeds `{name}`"), fix);
        }
        _ => {}
    }

    let senders: Vec<&str> = graph.upstream(index).map(|sender| graph.names[sender].as_str()).collect();
    config.check_senders(&format!("operators[{index}]"), name, &senders, problems);
}
