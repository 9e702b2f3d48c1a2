//! Shares the store's one connection among the analyzer's parts.

use parking_lot::Mutex;
use tokio::task::block_in_place;
use tonic::Status;
use weir_control::state::State;
use weir_proto::v1 as pb;

use crate::store::Store;

/// The desired state is saved through this trait.
pub trait StateStore: Send + Sync {
    /// Writes what differs, all or nothing. `drafts` are the decisions behind it, which get their ids.
    fn save(&self, old: &State, new: &State, drafts: &mut [pb::Decision]) -> anyhow::Result<()>;
}

pub struct Database(Mutex<Store>);

impl Database {
    pub fn new(store: Store) -> Database {
        Database(Mutex::new(store))
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Store) -> anyhow::Result<T>) -> Result<T, Status> {
        block_in_place(|| work(&mut self.0.lock())).map_err(store_failure)
    }
}

impl StateStore for Database {
    fn save(&self, old: &State, new: &State, drafts: &mut [pb::Decision]) -> anyhow::Result<()> {
        self.0.lock().save(old, new, drafts)
    }
}

pub fn is_store_failure(status: &Status) -> bool {
    status.code() == tonic::Code::Internal
}

pub fn store_failure(error: anyhow::Error) -> Status {
    tracing::error!("the store failed: {error:#}");
    Status::internal(format!("the analyzer's store failed: {error:#}"))
}
