//! Keeps what the control loop has lately seen, in memory only.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use weir_proto::v1 as pb;

#[derive(Default)]
pub struct Observations(Mutex<Latest>);

#[derive(Default)]
struct Latest {
    /// The snapshot and the tuner's answer are the last interval's.
    /// Each is empty if its service gave no answer.
    snapshot: Arc<pb::Snapshot>,
    tuned: Arc<pb::TuneResponse>,
    /// The key is the deployment's uid.
    findings: HashMap<String, pb::Finding>,
}

impl Observations {
    pub fn snapshot(&self) -> Arc<pb::Snapshot> {
        self.0.lock().snapshot.clone()
    }

    pub fn tuned(&self) -> Arc<pb::TuneResponse> {
        self.0.lock().tuned.clone()
    }

    pub fn finding(&self, uid: &str) -> Option<pb::Finding> {
        self.0.lock().findings.get(uid).cloned()
    }

    pub fn set_findings(&self, findings: HashMap<String, pb::Finding>) {
        self.0.lock().findings = findings;
    }

    pub fn set(&self, snapshot: Arc<pb::Snapshot>, tuned: Arc<pb::TuneResponse>) {
        let mut latest = self.0.lock();
        (latest.snapshot, latest.tuned) = (snapshot, tuned);
    }
}
