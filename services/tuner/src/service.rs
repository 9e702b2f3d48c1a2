//! The tuner's gRPC face, and the saving of its models behind the calls.

use std::time::Instant;

use parking_lot::Mutex;
use tokio::{sync::Notify, task::block_in_place};
use tonic::{Request, Response, Status};
use weir_proto::v1::{self as pb, tuner_service_server::TunerService};

use crate::{Tuner, store::Store};

/// Saving rests this many times as long as it took, however often calls come.
const REST_FACTOR: u32 = 20;

pub(crate) struct Service {
    tuner: Tuner,
    store: Option<Store>,
    learned: Notify,
    save_failure: Mutex<Option<String>>,
}

impl Service {
    pub fn new(tuner: Tuner, store: Option<Store>) -> Service {
        Service { tuner, store, learned: Notify::new(), save_failure: Mutex::default() }
    }

    /// Never returns.
    pub async fn keep_saving(&self) {
        loop {
            self.learned.notified().await;
            let started = Instant::now();
            self.save();
            tokio::time::sleep(started.elapsed() * REST_FACTOR).await;
        }
    }

    pub fn save(&self) {
        let Some(store) = &self.store else { return };
        let failure = block_in_place(|| store.save(&self.tuner)).err().map(|error| format!("{error:#}"));
        if let (None, Some(failure)) =
            (std::mem::replace(&mut *self.save_failure.lock(), failure.clone()), failure)
        {
            tracing::warn!("{failure}");
        }
    }
}

#[tonic::async_trait]
impl TunerService for Service {
    async fn tune(&self, request: Request<pb::TuneRequest>) -> Result<Response<pb::TuneResponse>, Status> {
        let mut response = block_in_place(|| self.tuner.tune(request.get_ref()))?;
        response.warnings.extend(self.save_failure.lock().clone());
        self.learned.notify_one();
        Ok(Response::new(response))
    }
}
