//! Keeps watching the instances that have yet to handle events well with their revision.

use std::collections::BTreeSet;

use weir_control::{
    rollout::trial::{self, Verdict},
    state::State,
};
use weir_model::ids::PipelineName;
use weir_proto::v1 as pb;

use crate::cluster::desired::DesiredState;

/// These instances looked good in the last interval. Each comes with its rollout's round.
#[derive(Default)]
pub struct Watches(BTreeSet<(String, u64)>);

impl Watches {
    pub fn review(&mut self, desired: &DesiredState, state: &State, snapshot: &pb::Snapshot) {
        let (looked_good, mut news) = (std::mem::take(&mut self.0), Vec::new());
        for (pipeline, definition) in &state.definitions {
            for name in definition.watches.keys() {
                let (verdict, watch) = (
                    trial::review(state, definition, PipelineName::of(name), snapshot),
                    (name.clone(), definition.round),
                );
                // An instance must look good twice, since a source may report before the next node does.
                if verdict == Some(Verdict::Good) && !looked_good.contains(&watch) {
                    self.0.insert(watch);
                } else {
                    news.extend(verdict.map(|verdict| (pipeline, watch, verdict)));
                }
            }
        }
        if news.is_empty() {
            return;
        }
        let _ = desired.commit(|state| {
            for (pipeline, (name, round), verdict) in &news {
                if let Some(definition) = state
                    .definition_mut(pipeline)
                    .filter(|own| own.round == *round && own.watches.contains_key(name))
                {
                    trial::conclude(definition, name, verdict);
                }
            }
            Ok(())
        });
    }
}
