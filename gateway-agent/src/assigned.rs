//! Holds the assignment that is in force on this node.

use parking_lot::Mutex;
use weir_proto::v1 as pb;

#[derive(Default)]
pub struct Assigned(Mutex<pb::Assignment>);

impl Assigned {
    pub fn get(&self) -> pb::Assignment {
        self.0.lock().clone()
    }

    pub fn set(&self, assignment: pb::Assignment) {
        *self.0.lock() = assignment;
    }

    pub fn is_deleted(&self, uid: &str) -> bool {
        self.0.lock().deleted.iter().any(|deleted| deleted == uid)
    }

    /// Returns whether a pipeline carries this file, and has an operator on `peer` or on its way there.
    pub fn shares_file_with(&self, peer: &str, sha256: &str) -> bool {
        let is_there = |owner: &pb::Ownership| {
            owner.node == peer || owner.r#move.as_ref().is_some_and(|pending| pending.to == peer)
        };
        self.0.lock().deployments.iter().any(|deployment| {
            let operators = deployment.pipeline.iter().flat_map(|pipeline| &pipeline.operators);
            deployment.operators.values().any(is_there)
                && operators.flat_map(|operator| operator.files.values()).any(|file| file.sha256 == sha256)
        })
    }
}
