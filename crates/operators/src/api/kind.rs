//! How a kind of operator is built from its settings.

use std::{fmt, ops::Deref, path::PathBuf, sync::Arc};

use weir_model::catalog::{self, Role, Settings};
use weir_proto::v1 as pb;

use super::{
    BuiltOperator, OperatorContext, OperatorSpec, clock::Nanos, host::Host, probe::Probe, state::State,
};
use crate::api::{Operator, Source};

/// Each kind's file has one of these, which the registry lists.
pub type Kind = catalog::Kind<Config>;

pub struct BuildArgs<'a> {
    pub spec: &'a OperatorSpec,
    /// A source or a sink carries on from this state, unless it is empty. A transform gets its state later,
    /// through `Operator::restore`, so that it can be built ahead of a move.
    pub state: &'a [u8],
    pub context: &'a OperatorContext,
    pub now: Nanos,
}

impl BuildArgs<'_> {
    /// Returns the path of one of the operator's carried files.
    pub fn file(&self, name: &str) -> anyhow::Result<PathBuf> {
        self.spec.file(name, self.context)
    }
}

/// A kind's settings implement this trait for the node that runs it, and [`Settings`] for everyone else.
pub trait Build: Settings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator>;

    /// Says how the operator reads its records' own times, if it does.
    fn event_time(&self) -> Option<&super::event_time::EventTime> {
        None
    }

    /// Returns why a sink would reject the record before it asks its server, for a run that builds no sinks.
    fn check_record(&self, _: &weir_record::Record) -> Result<(), String> {
        Ok(())
    }

    /// Checks that the operator could run on this node. It changes nothing and makes no connection.
    fn check_on_node(&self, _: &pb::Operator, _: &Host) -> anyhow::Result<()> {
        Ok(())
    }

    /// Asks the operator's server what can be known in advance. For a move, it also matters that the server answers.
    fn probe(&self, _: &Host, _is_for_move: bool) -> Option<Probe> {
        None
    }

    /// Reads the operator's carried files as it would itself, before they are sent anywhere.
    fn check_carried_files(&self, args: &BuildArgs) -> anyhow::Result<()> {
        if self.carried_files().is_empty() { Ok(()) } else { self.build(args).map(drop) }
    }

    /// Fills the second store from the first, whose keys were built under `old`, which these settings continue.
    /// Returns `None` if they need no change.
    fn carry_over(&self, _old: &dyn Settings, _stores: [&State; 2]) -> Option<anyhow::Result<()>> {
        None
    }

    /// Takes state of snapshot format 2, puts what belongs to keys into the empty store, and returns the rest.
    fn upgrade(&self, state: &[u8], _: &State) -> anyhow::Result<Vec<u8>> {
        Ok(state.to_vec())
    }
}

/// A config holds the settings of an operator of any kind.
#[derive(Clone)]
pub struct Config {
    settings: Arc<dyn Build>,
    equals: fn(&dyn Settings, &dyn Settings) -> bool,
}

impl Config {
    pub fn of<T: Build + PartialEq>(settings: T) -> Config {
        Config { settings: Arc::new(settings), equals: |one, other| one.get::<T>() == other.get::<T>() }
    }

    pub fn settings(&self) -> Arc<dyn Settings> {
        self.settings.clone()
    }
}

impl Deref for Config {
    type Target = dyn Build;

    fn deref(&self) -> &dyn Build {
        &*self.settings
    }
}

impl PartialEq for Config {
    fn eq(&self, other: &Config) -> bool {
        (self.equals)(&**self, &**other)
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}

impl BuiltOperator {
    /// An empty `state` starts the operator afresh.
    pub fn new(
        spec: &OperatorSpec,
        state: &[u8],
        context: &OperatorContext,
        now: Nanos,
    ) -> anyhow::Result<BuiltOperator> {
        let mut logic = spec.config.build(&BuildArgs { spec, state, context, now })?;
        if spec.config.role() == Role::Transform {
            logic.restore(state)?;
        }
        Ok(logic)
    }

    pub fn source(source: impl Source + 'static) -> BuiltOperator {
        BuiltOperator::Source(Box::new(source))
    }

    pub fn operator(operator: impl Operator + 'static) -> BuiltOperator {
        BuiltOperator::Operator(Box::new(operator))
    }
}
