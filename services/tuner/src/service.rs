//! The tuner's gRPC face, and the saving of its models behind the calls.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Instant,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, task::block_in_place};
use tonic::{Request, Response, Status, Streaming};
use weir_mesh::telemetry::metrics::Readings;
use weir_model::refusal;
use weir_proto::v1::{self as pb, tuner_service_server::TunerService};

use crate::{Tuner, store::Store};

/// Saving rests this many times as long as it took, however often calls come.
const REST_FACTOR: u32 = 20;

pub(crate) struct Service {
    tuner: Arc<Tuner>,
    store: Option<Store>,
    learned: Notify,
    save_failure: Mutex<Option<String>>,
}

impl Service {
    pub fn new(tuner: Tuner, store: Option<Store>) -> Service {
        Service { tuner: tuner.into(), store, learned: Notify::new(), save_failure: Mutex::default() }
    }

    pub fn read(&self, readings: &mut Readings) {
        readings.add(
            "weir_tuner_pipelines",
            "Pipelines that it has a model of",
            &[],
            self.tuner.memories.len() as f64,
        );
        let failing = f64::from(self.save_failure.lock().is_some());
        readings.add("weir_tuner_save_failing", "Whether it last failed to save its models", &[], failing);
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
    type ExportModelsStream = BoxStream<'static, Result<pb::ExportModelsResponse, Status>>;

    async fn export_models(
        &self,
        _: Request<pb::ExportModelsRequest>,
    ) -> Result<Response<Self::ExportModelsStream>, Status> {
        let tuner = self.tuner.clone();
        let names: Vec<String> = tuner.memories.iter().map(|memory| memory.key().clone()).collect();
        let export = move |pipeline: String| {
            Some(Ok(pb::ExportModelsResponse { model: tuner.export(&pipeline)?, pipeline }))
        };
        Ok(Response::new(stream::iter(names.into_iter().filter_map(export)).boxed()))
    }

    async fn import_models(
        &self,
        request: Request<Streaming<pb::ImportModelsRequest>>,
    ) -> Result<Response<pb::ImportModelsResponse>, Status> {
        let (mut models, mut calls) = (request.into_inner(), 0);
        while let Some(pb::ImportModelsRequest { pipeline, model }) = models.message().await? {
            let damaged = |_| refusal::bad_field("model", "this is not a model that a tuner has exported");
            calls = self.tuner.import(pipeline, model).map_err(damaged)?.max(calls);
        }
        // This comes last, so that an import that was cut off is made again.
        self.tuner.calls.fetch_max(calls, Ordering::Relaxed);
        self.learned.notify_one();
        Ok(Response::new(pb::ImportModelsResponse {}))
    }
    async fn tune(&self, request: Request<pb::TuneRequest>) -> Result<Response<pb::TuneResponse>, Status> {
        let mut response = block_in_place(|| self.tuner.tune(request.get_ref()))?;
        response.warnings.extend(self.save_failure.lock().clone());
        self.learned.notify_one();
        Ok(Response::new(response))
    }

    async fn get_model(
        &self,
        request: Request<pb::GetModelRequest>,
    ) -> Result<Response<pb::GetModelResponse>, Status> {
        let name = &request.get_ref().pipeline;
        if name.is_empty() {
            return Err(refusal::bad_field("pipeline", "`pipeline` is missing"));
        }
        let unknown = || format!("the tuner has not been asked about `{name:.63}` since it started");
        let model = block_in_place(|| self.tuner.model(request.get_ref()));
        let model = model.ok_or_else(|| refusal::not_found("pipeline", name, unknown()))?;
        Ok(Response::new(pb::GetModelResponse { model: Some(model) }))
    }
}
