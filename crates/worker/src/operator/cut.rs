//! An operator's snapshot, between its cut and the writing of its checkpoint.

use std::collections::BTreeMap;

use weir_model::pipeline::priority::RANKS;
use weir_proto::v1 as pb;

use crate::stream::retained::Unreleased;

#[derive(Default)]
pub struct Cut {
    /// The snapshot lacks the events that its outputs have sent.
    pub snapshot: pb::OperatorSnapshot,
    /// The key is the receiver.
    pub unreleased: BTreeMap<String, [Unreleased; RANKS]>,
}

impl Cut {
    /// Leaves out the events that receivers have released since the cut. Returns the weight of those that
    /// they may yet release.
    pub fn catch_up(&mut self) -> u64 {
        self.unreleased.values_mut().flatten().map(Unreleased::catch_up).sum()
    }

    pub fn into_snapshot(mut self) -> pb::OperatorSnapshot {
        for (receiver, lanes) in self.unreleased {
            let saved = self.snapshot.outputs.get_mut(&receiver).into_iter().flat_map(|own| &mut own.lanes);
            lanes.into_iter().zip(saved).for_each(|(unreleased, saved)| unreleased.add_to(saved));
        }
        self.snapshot
    }
}
