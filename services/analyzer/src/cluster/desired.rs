//! Holds the desired state. A change is stored before anyone sees it.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio::{sync::watch, task::block_in_place};
use tonic::Status;
use weir_control::{
    assignment::{Shares, probing, settle::settle},
    state::{Definition, Deployment, Node, State, changes},
};
use weir_mesh::telemetry;
use weir_model::{
    ids::{NodeName, PipelineName},
    refusal, suggest,
};
use weir_proto::v1 as pb;

use super::{
    database::{StateStore, store_failure},
    retries::Retries,
    topics::Topics,
};

/// After it has planned the probes, the planning rests this many times as long.
const REST: u32 = 20;

pub struct DesiredState {
    store: Arc<dyn StateStore>,
    state: watch::Sender<Arc<State>>,
    /// This is the state as it was last stored, without what [`DesiredState::note`] has changed since. Its
    /// lock puts changes in order.
    committed: Mutex<Arc<State>>,
    shares: Mutex<Shares>,
    assignments: Topics<NodeName>,
    deployments: Topics<PipelineName>,
    retries: Retries<DesiredState>,
}

impl DesiredState {
    pub fn new(mut state: State, store: Arc<dyn StateStore>) -> DesiredState {
        state.refresh_indexes();
        let state = Arc::new(state);
        DesiredState {
            store,
            committed: Mutex::new(state.clone()),
            shares: Mutex::new(Shares::of(&state)),
            assignments: Topics::default(),
            deployments: Topics::default(),
            state: watch::Sender::new(state),
            retries: Retries::default(),
        }
    }

    pub fn state(&self) -> Arc<State> {
        self.state.borrow().clone()
    }

    pub fn watch_state(&self) -> watch::Receiver<Arc<State>> {
        self.state.subscribe()
    }

    pub fn deployment(&self, name: &PipelineName) -> Result<Arc<Deployment>, Status> {
        let state = self.state();
        state.deployments.get(name).cloned().ok_or_else(|| {
            match (state.definitions.get(name), state.parts(name).next()) {
                (_, Some(instance)) => {
                    let example = &instance.name;
                    refusal::not_found(
                        "pipeline",
                        name,
                        format!("`{name}` runs as instances; name one, such as `{example}`"),
                    )
                }
                (Some(_), None) => refusal::not_found(
                    "pipeline",
                    name,
                    format!("`{name}` does not run yet; `weir status {name}` says why"),
                ),
                (None, None) => no_such("pipeline", name, state.deployments.keys()),
            }
        })
    }

    pub fn definition(&self, name: &PipelineName) -> Result<Arc<Definition>, Status> {
        let state = self.state();
        state
            .definitions
            .get(name)
            .cloned()
            .ok_or_else(|| no_such("pipeline", name, state.definitions.keys()))
    }

    pub fn watch_deployment(&self, name: &PipelineName) -> watch::Receiver<()> {
        self.deployments.subscribe(name)
    }

    pub fn watch_assignment(&self, node: &NodeName) -> watch::Receiver<()> {
        self.assignments.subscribe(node)
    }

    /// Returns a node's assignment, and the state that it is a part of.
    pub fn assignment(&self, node: &NodeName) -> (State, pb::Assignment) {
        let shares = self.shares.lock();
        (shares.state().clone(), shares.assignment(node))
    }

    /// Keeps the probed links and the relays in line with the nodes, and never returns.
    pub async fn keep_planning_probes(&self) {
        let mut states = self.watch_state();
        loop {
            let (state, started) = (states.borrow_and_update().clone(), Instant::now());
            let plan = block_in_place(|| probing::Plan::of(&state));
            let touched = self.shares.lock().follow(plan);
            touched.iter().for_each(|node| self.assignments.notify(node));
            tokio::time::sleep(REST * started.elapsed()).await;
            let has_changed =
                |now: &Arc<State>| !now.nodes.ptr_eq(&state.nodes) || !Arc::ptr_eq(&now.fleet, &state.fleet);
            let _ = states.wait_for(has_changed).await;
        }
    }

    /// Stores a change and only then lets agents see it. `change` finds the new generation in the
    /// state. If it fails, or the store does, nothing changes.
    pub fn commit<T>(&self, change: impl FnOnce(&mut State) -> Result<T, Status>) -> Result<T, Status> {
        self.commit_decided(|state, _| change(state)).map(|(value, _)| value)
    }

    /// Does what [`DesiredState::commit`] does, for a change that adds drafts of the decisions behind it. Returns
    /// the ids under which the caller is to record those.
    pub fn commit_decided<T>(
        &self,
        change: impl FnOnce(&mut State, &mut Vec<pb::Decision>) -> Result<T, Status>,
    ) -> Result<(T, Vec<u64>), Status> {
        block_in_place(|| {
            let (mut committed, mut drafts) = (self.committed.lock(), Vec::new());
            let old = self.state();
            let mut new = State { generation: old.generation + 1, ..State::clone(&old) };
            let value = change(&mut new, &mut drafts)?;
            settle(&committed, &mut new);
            let changed: Vec<_> =
                changes(&old.deployments, &new.deployments).map(|(name, ..)| name.clone()).collect();
            let generation = new.generation;
            for name in &changed {
                let Some(deployment) = new.deployment_mut(name) else { continue };
                deployment.generation = generation;
                // A change may have named a span of its own.
                if old.deployments.get(name).is_none_or(|old| old.traceparent == deployment.traceparent) {
                    deployment.traceparent = telemetry::traceparent();
                }
            }
            new.refresh_indexes();
            self.store.save(&old, &new, &mut drafts).map_err(store_failure)?;
            *committed = Arc::new(new);
            let touched = self.shares.lock().update(&committed);
            self.state.send_replace(committed.clone());
            touched.iter().for_each(|node| self.assignments.notify(node));
            changed.iter().for_each(|name| self.deployments.notify(name));
            Ok((value, drafts.iter().map(|draft| draft.id).collect()))
        })
    }

    /// Changes a node's fields that are not stored, so a failing store cannot prevent it.
    pub fn note(&self, name: &NodeName, change: impl FnOnce(&mut Node)) {
        block_in_place(|| {
            let _in_order = self.committed.lock();
            let mut state = State::clone(&self.state());
            state.node_mut(name).map(change);
            state.refresh_indexes();
            self.state.send_replace(state.into());
        });
    }

    /// Makes a write that ends a change, and so may not be given up. If the store fails, it is tried again.
    pub fn insist<T>(
        &self,
        write: impl FnMut(&DesiredState) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.retries.insist(self, write)
    }

    pub fn retry_writes(&self) {
        self.retries.run(self)
    }
}

/// A caller who has named a pipeline that exists may have a limited role, and is told only of that one's parts.
pub fn no_such_deployment(state: &State, name: &PipelineName) -> Status {
    match state.definitions.contains_key(&name.applied_as()) {
        true => no_such("pipeline", name, state.parts(&name.applied_as()).map(|part| &part.name)),
        false => no_such("pipeline", name, state.deployments.keys()),
    }
}

/// Builds a not-found error that suggests a `known` name. The first word of `what` is the kind of thing.
pub fn no_such(what: &str, name: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> Status {
    let known: Vec<_> = known.into_iter().collect();
    let fix = suggest(name, known.iter().map(AsRef::as_ref));
    refusal::not_found(
        what.split(' ').next().unwrap_or(what),
        name,
        format!("no {what} is called `{name:.63}`; {fix}"),
    )
}
