//! Holds the desired state. A change is stored before anyone sees it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::{sync::watch, task::block_in_place};
use tonic::Status;
use weir_control::{
    assignment::{NodeAssignment, NodeAssignments, settle::settle, shares},
    state::{Definition, Deployment, Node, State},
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
};

pub struct DesiredState {
    store: Arc<dyn StateStore>,
    state: watch::Sender<Arc<State>>,
    /// This is the state as it was last stored, without what [`DesiredState::note`] has changed since. Its
    /// lock puts changes in order.
    committed: Mutex<Arc<State>>,
    assignments: Mutex<(Arc<State>, NodeAssignments)>,
    retries: Retries<DesiredState>,
}

impl DesiredState {
    pub fn new(state: State, store: Arc<dyn StateStore>) -> DesiredState {
        let (assignments, state) = (shares(&state), Arc::new(state));
        DesiredState {
            store,
            committed: Mutex::new(state.clone()),
            assignments: Mutex::new((state.clone(), assignments)),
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

    /// Returns the newest state, and the node's part of it if the node is connected.
    pub fn assignment(&self, node: &NodeName) -> (Arc<State>, Option<Arc<NodeAssignment>>) {
        let (mut cached, state) = (self.assignments.lock(), self.state());
        if !Arc::ptr_eq(&cached.0, &state) {
            *cached = (state.clone(), shares(&state));
        }
        (state, cached.1.get(node).cloned())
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
            for (name, deployment) in &mut new.deployments {
                let old = old.deployments.get(name);
                if old.is_none_or(|old| !Arc::ptr_eq(old, deployment) && old != deployment) {
                    let deployment = Arc::make_mut(deployment);
                    deployment.generation = new.generation;
                    // A change may have named a span of its own.
                    if old.is_none_or(|old| old.traceparent == deployment.traceparent) {
                        deployment.traceparent = telemetry::traceparent();
                    }
                }
            }
            self.store.save(&old, &new, &mut drafts).map_err(store_failure)?;
            *committed = Arc::new(new);
            self.state.send_replace(committed.clone());
            Ok((value, drafts.iter().map(|draft| draft.id).collect()))
        })
    }

    /// Changes a node's fields that are not stored, so a failing store cannot prevent it.
    pub fn note(&self, name: &NodeName, change: impl FnOnce(&mut Node)) {
        block_in_place(|| {
            let _in_order = self.committed.lock();
            self.state.send_modify(|state| _ = Arc::make_mut(state).node_mut(name).map(change));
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
