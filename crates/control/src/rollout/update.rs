//! Works out what replacing one revision with another does to what is running.

use std::sync::Arc;

use weir_model::{
    catalog::{Catalog, Settings},
    ids::NodeName,
    pipeline::{priority::Scheduler, replicas, template::crossings, validate},
};
use weir_proto::v1 as pb;

use crate::state::Deployment;

#[derive(Debug, Default)]
pub struct Update {
    /// The pipeline must be emptied first. Otherwise events would be lost with a removed stream or operator,
    /// or overtaken under another scheduler.
    pub needs_emptying: bool,
    /// These operators do not keep their state.
    pub reset_operators: Vec<String>,
    /// These operators lose state that a user could miss, so the user has to allow that.
    pub dropped: Vec<String>,
}

impl Update {
    /// An operator whose node `is_gone` has no events to lose, and its successor gets those waiting.
    pub fn between(
        old: &Deployment,
        new: &Deployment,
        catalog: &dyn Catalog,
        is_gone: impl Fn(&NodeName) -> bool,
    ) -> Update {
        if old.has_engine() {
            return Update::default();
        }
        let incarnation = |deployment: &Deployment, name: &str| {
            deployment.operators.get(name).map(|owner| owner.incarnation)
        };
        let survives = |name: &str| incarnation(old, name) == incarnation(new, name);
        let has_gone = |name: &str| old.operators.get(name).is_some_and(|owner| is_gone(&owner.node));
        let stream_survives = |stream: &pb::Stream| {
            let same = |other: &pb::Stream| (&other.from, &other.to) == (&stream.from, &stream.to);
            [&stream.from, &stream.to].iter().all(|end| survives(end) || has_gone(end))
                && new.pipeline.streams.iter().any(same)
        };
        // A crossing whose other end has gone could never be emptied.
        let is_cut = |stream: &pb::Stream| {
            let same = |other: &pb::Stream| (&other.from, &other.to) == (&stream.from, &stream.to);
            let is_kept = match old.operators.contains_key(&stream.from) {
                true => {
                    has_gone(&stream.from)
                        || (survives(&stream.from) && crossings(&new.pipeline).iter().any(same))
                }
                false => has_gone(&stream.to) || survives(&stream.to),
            };
            !is_kept
        };

        // The events that a source has accepted, a sink has taken or a program is handling are in its state.
        let loses_events = |operator: &pb::Operator| {
            let successor = new.pipeline.operators.iter().find(|other| other.name == operator.name);
            let [old, new] = [Some(operator), successor].map(|operator| catalog.settings(operator?));
            old.zip(new).is_some_and(|(old, new)| old.holds_events() && !new.continues(&*old))
        };
        let pb::Pipeline { operators, streams, .. } = &*old.pipeline;
        let (before, after) = (old.applied(), new.applied());
        let replicas_survive = |name: &str| old.replicas_of(name).all(|(replica, _)| survives(replica));
        Update {
            needs_emptying: !streams.iter().all(stream_survives)
                || old.partners.values().flat_map(|partner| &partner.crossings).any(is_cut)
                || operators.iter().any(|operator| !has_gone(&operator.name) && loses_events(operator))
                || is_divided_anew(&old.pipeline, &new.pipeline, catalog)
                || Scheduler::of(&old.pipeline) != Scheduler::of(&new.pipeline),
            reset_operators: reset(before, after, catalog, replicas_survive)
                .map(|(name, _)| name.clone())
                .collect(),
            dropped: dropped(before, after, catalog),
        }
    }
}

/// Returns whether some replica would get other events than before, so that those of a key could overtake each other.
fn is_divided_anew(old: &pb::Pipeline, new: &pb::Pipeline, catalog: &dyn Catalog) -> bool {
    let divisions = |pipeline: &pb::Pipeline| {
        let written = replicas::undivided(pipeline);
        let shape = validate(written, catalog).ok()?;
        let division = |name: &String| Some(replicas::division(written, &shape, shape.graph.find(name)?));
        Some(replicas::counts(old).keys().map(division).collect::<Vec<_>>())
    };
    old.replication.is_some() && divisions(old) != divisions(new)
}

type Config = Arc<dyn Settings>;

fn configs<'a>(
    pipeline: &'a pb::Pipeline,
    catalog: &dyn Catalog,
) -> impl Iterator<Item = (&'a String, Config)> {
    pipeline.operators.iter().filter_map(|operator| Some((&operator.name, catalog.settings(operator)?)))
}

/// Returns the operators of `old` whose state `new` does not carry on.
fn reset<'a>(
    old: &'a pb::Pipeline,
    new: &pb::Pipeline,
    catalog: &dyn Catalog,
    survives: impl Fn(&str) -> bool,
) -> impl Iterator<Item = (&'a String, Config)> {
    configs(old, catalog).filter(move |(name, config)| {
        let successor = new.operators.iter().find(|other| other.name == **name && survives(name));
        let successor = || catalog.settings(successor?);
        config.has_state() && successor().is_none_or(|next| !next.continues(&**config))
    })
}

/// Returns the operators that would lose state that a user could miss.
/// A source's position is missed only if its input is still read.
pub fn dropped(old: &pb::Pipeline, new: &pb::Pipeline, catalog: &dyn Catalog) -> Vec<String> {
    let is_missed = |(_, config): &(&String, Config)| {
        let reads_it =
            |(_, next): (&String, Config)| next.role() == config.role() && next.path() == config.path();
        config.path().is_none() || configs(new, catalog).any(reads_it)
    };
    let sessions = |pipeline| {
        configs(pipeline, catalog)
            .filter_map(|(name, config)| Some((name, config.session("", name)?)))
            .collect::<Vec<_>>()
    };
    let (before, after) = (sessions(old), sessions(new));
    let is_among =
        |all: &[(&String, _)], session: &(String, u16, String)| all.iter().any(|(_, other)| other == session);
    let replaced = before.iter().filter(|(_, session @ (host, port, _))| {
        !is_among(&after, session)
            && after.iter().any(|(_, next)| (&next.0, next.1) == (host, *port) && !is_among(&before, next))
    });
    let lost = reset(old, new, catalog, |_| true).filter(is_missed).map(|(name, _)| name);
    lost.chain(replaced.map(|(name, _)| *name)).cloned().collect()
}

/// Takes back an unconfirmed update, if there is one. The agents still have all state from before it.
pub fn take_back(deployment: &mut Deployment) {
    let Some(previous) = deployment.previous.take() else { return };
    let applied_revision = previous.applied_revision();
    let Deployment { pipeline, mut operators, shedding, wanted_limits, .. } = *previous;
    for (name, owner) in &mut operators {
        // The same incarnation of the operator may have been restored on another node meanwhile.
        if let Some(current) =
            deployment.operators.remove(name).filter(|current| current.incarnation == owner.incarnation)
        {
            *owner = current;
        }
    }
    *deployment = Deployment {
        pipeline,
        operators,
        shedding,
        wanted_limits,
        applied_revision,
        revision: deployment.revision + 1,
        ..std::mem::take(deployment)
    };
}

/// Builds the record of an update that a user has allowed to drop state.
pub fn decision(deployment: &Deployment, dropped_state: Vec<String>) -> pb::Decision {
    pb::Decision {
        trigger: pb::Trigger::Apply.into(),
        outcome: pb::Outcome::Done.into(),
        reason: format!("revision {} cannot carry on from that state", deployment.applied_revision()),
        dropped_state,
        ..deployment.decision()
    }
}
