//! Lets one change at a time work on a pipeline.

use std::{collections::HashSet, time::Duration};

use tokio::sync::watch;
use tonic::Status;
use weir_model::ids::PipelineName;

const LOCK_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct PipelineLocks(watch::Sender<HashSet<PipelineName>>);

/// A lock is the exclusive right to apply or delete a pipeline, or to begin moves in it.
pub struct PipelineLock<'a>(&'a PipelineLocks, PipelineName);

impl PipelineLocks {
    pub async fn lock(&self, pipeline: &PipelineName) -> Result<PipelineLock<'_>, Status> {
        let mut released = self.0.subscribe();
        let take = async {
            while !self.0.send_if_modified(|locked| locked.insert(pipeline.clone())) {
                let _ = released.changed().await;
            }
            PipelineLock(self, pipeline.clone())
        };
        let busy =
            |_| Status::unavailable(format!("another change to `{pipeline}` is still going on; try again"));
        tokio::time::timeout(LOCK_WAIT, take).await.map_err(busy)
    }
}

impl Drop for PipelineLock<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|locked| _ = locked.remove(&self.1));
    }
}
