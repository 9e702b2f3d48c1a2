//! The planner's gRPC face.

use std::{sync::Arc, time::Instant};

use tokio::sync::Semaphore;
use tonic::{Request, Response, Status};
use weir_mesh::{
    Shutdown,
    telemetry::metrics::{Counter, Readings},
};
use weir_model::scenario::Scenario;
use weir_proto::v1::{self as pb, planner_service_server::PlannerService};

use crate::search::options::Options;

/// Each holds a scenario and a thread. Callers beyond this are told to come back.
const MOST_AT_ONCE: usize = 16;

pub(crate) struct Planner {
    shutdown: Shutdown,
    slots: Arc<Semaphore>,
    iterations: Counter,
}

impl Planner {
    pub fn new(shutdown: Shutdown) -> Planner {
        let iterations =
            Counter::new("weir_planner_iterations", "Iterations of the searches that were answered");
        iterations.add(&[], 0);
        Planner { shutdown, slots: Arc::new(Semaphore::new(MOST_AT_ONCE)), iterations }
    }

    pub fn read(&self, readings: &mut Readings) {
        let running = MOST_AT_ONCE - self.slots.available_permits();
        readings.add("weir_planner_searches", "Searches and evaluations under way", &[], running as f64);
    }

    /// Validates a scenario and works on it, off the runtime's threads.
    async fn compute<T: Send + 'static>(
        &self,
        scenario: Option<pb::Scenario>,
        work: impl FnOnce(&mut Scenario) -> T + Send + 'static,
    ) -> Result<Response<T>, Status> {
        let slot = self.slots.clone().try_acquire_owned();
        let slot = slot.map_err(|_| Status::resource_exhausted("the planner is busy; try again shortly"))?;
        let task = tokio::task::spawn_blocking(move || {
            let _slot = slot;
            Ok(Response::new(work(&mut Scenario::new(&scenario.unwrap_or_default())?)))
        });
        task.await.map_err(|error| Status::internal(error.to_string()))?
    }
}

#[tonic::async_trait]
impl PlannerService for Planner {
    async fn evaluate(
        &self,
        request: Request<pb::EvaluateRequest>,
    ) -> Result<Response<pb::EvaluateResponse>, Status> {
        let evaluate = |scenario: &mut Scenario| pb::EvaluateResponse {
            evaluation: Some(scenario.evaluate(&scenario.current)),
        };
        self.compute(request.into_inner().scenario, evaluate).await
    }

    async fn plan(&self, request: Request<pb::PlanRequest>) -> Result<Response<pb::PlanResponse>, Status> {
        let request = request.into_inner();
        let options =
            Options::new(&request, request.scenario.as_ref().map_or(0, |scenario| scenario.operators.len()))?;
        // A caller that leaves drops this future. At shutdown the best plan so far is the answer.
        let stopped = self.shutdown.child_token();
        let _stop_when_dropped = stopped.clone().drop_guard();
        let started = Instant::now();
        let stop = move || {
            if stopped.is_cancelled() {
                f64::INFINITY
            } else {
                started.elapsed().div_duration_f64(options.time_limit)
            }
        };
        let plan =
            self.compute(request.scenario, move |scenario| crate::plan(scenario, &options, &stop)).await;
        plan.inspect(|plan| self.iterations.add(&[], plan.get_ref().iterations))
    }
}
