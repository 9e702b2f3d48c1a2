//! Finds the operators that might make other output after a crash than they made before it.
//!
//! The result of an operator with state depends on the order in which its inputs and priorities met, on that order
//! in every operator before it, and on when its timers fired. The order is recorded, and a timer waits for a
//! checkpoint. Output that depends on either is held back where it would leave what crashes together with it.

use weir_model::{
    catalog::Role,
    pipeline::{
        CheckedPipeline,
        priority::{self, Scheduler},
        template,
    },
};
use weir_proto::v1 as pb;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Order {
    /// It records the order in which it takes its input.
    pub is_recorded: bool,
    /// What it does by a clock can change the values of later events.
    pub timing_matters: bool,
    /// It is such an operator, or follows one on this node.
    pub is_uncertain: bool,
}

/// This says how far the order log must have got before a stream's events may go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    /// The receiver is a transactional sink in the same worker, which takes back what a power cut undoes.
    Written,
    Synced,
}

/// Returns the rules for each operator of the graph. `is_here` says whether one may run on this node.
pub fn rules(pipeline: &pb::Pipeline, shape: &CheckedPipeline, is_here: impl Fn(&str) -> bool) -> Vec<Order> {
    let CheckedPipeline { graph, configs, classifiers } = shape;
    let mut rules = vec![Order::default(); graph.names.len()];
    if pipeline.allow_changed_repeats || configs.is_empty() {
        return rules;
    }
    let has_state = |index: usize| configs[index].role() == Role::Transform && configs[index].has_state();
    let crossings = template::crossings(pipeline);
    let mut feeds_state = vec![false; rules.len()];
    for &index in graph.order.iter().rev() {
        // An instance does not know what the fleet-wide operators are.
        let leaves = crossings.iter().any(|stream| stream.from == graph.names[index]);
        feeds_state[index] =
            has_state(index) || leaves || graph.downstream(index).any(|next| feeds_state[next]);
    }
    let (has_lanes, is_batching) =
        (priority::uses_lanes(pipeline), matches!(Scheduler::of(pipeline), Scheduler::MicroBatch(_)));
    for &index in &graph.order {
        let (config, classifies) = (&configs[index], classifiers[index].is_some());
        let merges =
            graph.inputs[index].len() > 1 || crossings.iter().any(|stream| stream.to == graph.names[index]);
        let mixes_lanes = has_lanes && (has_state(index) || classifies);
        let has_timers = config.timeout_seconds().is_some();
        let is_recorded =
            config.role() == Role::Transform && (has_timers || feeds_state[index] && (merges || mixes_lanes));
        let timing_matters =
            has_timers || feeds_state[index] && (is_batching && classifies || config.merges_inputs());
        let follows =
            graph.upstream(index).any(|before| rules[before].is_uncertain && is_here(&graph.names[before]));
        rules[index] =
            Order { is_recorded, timing_matters, is_uncertain: is_recorded || timing_matters || follows };
    }
    rules
}
