//! What replacing one revision with another does to what is running.

use weir_model::{catalog::Config, priority::Scheduler, template::crossings};
use weir_proto::v1 as pb;

use crate::state;

#[derive(Debug, Default)]
pub struct Update {
    /// Events would be lost with a stream or an operator that goes, or overtaken under another scheduler.
    pub needs_emptying: bool,
    /// The operators whose state is not kept.
    pub reset_operators: Vec<String>,
}

impl Update {
    /// An operator whose node `is_gone` has no events left to lose, and its successor gets those that wait for it.
    pub fn between(old: &pb::Deployment, new: &pb::Deployment, is_gone: impl Fn(&str) -> bool) -> Update {
        if state::has_engine(old) {
            return Update::default();
        }
        let instance = |deployment: &pb::Deployment, name: &str| {
            deployment.operators.get(name).map(|owner| owner.instance)
        };
        let survives = |name: &str| instance(old, name) == instance(new, name);
        let has_gone = |name: &str| old.operators.get(name).is_some_and(|owner| is_gone(&owner.node));
        let stream_survives = |stream: &pb::Stream| {
            let same = |other: &pb::Stream| (&other.from, &other.to) == (&stream.from, &stream.to);
            [&stream.from, &stream.to].iter().all(|end| survives(end) || has_gone(end))
                && state::pipeline(new).streams.iter().any(same)
        };
        // A crossing whose other end has gone could never be emptied.
        let is_cut = |stream: &pb::Stream| {
            let same = |other: &pb::Stream| (&other.from, &other.to) == (&stream.from, &stream.to);
            let is_kept = match old.operators.contains_key(&stream.from) {
                true => {
                    has_gone(&stream.from)
                        || (survives(&stream.from) && crossings(state::pipeline(new)).iter().any(same))
                }
                false => has_gone(&stream.to) || survives(&stream.to),
            };
            !is_kept
        };
        let loses_state = |operator: &&pb::Operator| {
            let successor = state::pipeline(new)
                .operators
                .iter()
                .find(|other| other.name == operator.name && survives(&other.name));
            let successor = successor.and_then(|successor| Config::new("", successor).ok());
            Config::new("", operator).is_ok_and(|config| {
                config.has_state() && successor.is_none_or(|next| !next.continues(&config))
            })
        };
        // What a source has accepted, a sink has taken or a program is handling is in its state.
        let loses_events = |operator: &pb::Operator| {
            let successor = state::pipeline(new).operators.iter().find(|other| other.name == operator.name);
            let [old, new] = [Some(operator), successor].map(|operator| Config::new("", operator?).ok());
            old.zip(new).is_some_and(|(old, new)| old.holds_events() && !new.continues(&old))
        };
        let pb::Pipeline { operators, streams, .. } = state::pipeline(old);
        Update {
            needs_emptying: !streams.iter().all(stream_survives)
                || old.partners.values().flat_map(|partner| &partner.crossings).any(is_cut)
                || operators.iter().any(|operator| !has_gone(&operator.name) && loses_events(operator))
                || Scheduler::of(state::pipeline(old)) != Scheduler::of(state::pipeline(new)),
            reset_operators: operators
                .iter()
                .filter(loses_state)
                .map(|operator| operator.name.clone())
                .collect(),
        }
    }
}
