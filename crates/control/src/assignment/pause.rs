//! Says which deployments are paused. The definition holds that, so no update, rollback or new instance forgets it.

use weir_model::ids::PipelineName;

use crate::state::{State, changes};

fn pipeline_of(name: &PipelineName) -> PipelineName {
    name.split('@').next().unwrap_or_default().into()
}

/// Pauses or resumes a pipeline with all its instances, or one instance. The error says why it cannot.
pub fn set(state: &mut State, name: &PipelineName, paused: bool) -> Result<(), String> {
    let pipeline = &pipeline_of(name);
    let definition =
        state.definition_mut(pipeline).ok_or_else(|| format!("`{name}` has no revision; apply it again"))?;
    if name == pipeline {
        definition.paused.clear();
    } else if definition.paused.contains(pipeline.as_str()) {
        return if paused { Ok(()) } else { Err(format!("all of `{pipeline}` is paused; resume that")) };
    }
    _ = if paused {
        definition.paused.insert(name.to_string())
    } else {
        definition.paused.remove(name.as_str())
    };
    let parts: Vec<_> = state.parts(name).map(|part| part.name.clone()).collect();
    follow(state, parts);
    Ok(())
}

pub(super) fn settle(settled: &State, state: &mut State) {
    let changed = changes(&settled.deployments, &state.deployments).map(|(name, ..)| name.clone()).collect();
    follow(state, changed);
}

fn follow(state: &mut State, names: Vec<PipelineName>) {
    for name in names {
        let pipeline = &pipeline_of(&name);
        let paused = state
            .definitions
            .get(pipeline)
            .is_some_and(|own| own.paused.contains(pipeline.as_str()) || own.paused.contains(name.as_str()));
        if state.deployments.get(&name).is_some_and(|own| own.paused != paused) {
            state.deployment_mut(&name).into_iter().for_each(|own| own.paused = paused);
        }
    }
}
