//! The planner: decides where each operator runs.
//!
//! [`plan`] is a pure function of a scenario, a seed and a number of iterations.

mod auto;
mod baselines;
mod idle;
mod mcts;
mod pareto;
mod plan;
mod proof;
mod search;
mod service;
#[cfg(test)]
mod tests;

use std::{process::ExitCode, sync::Arc};

pub use plan::{plan, plan_untimed};
pub use search::options::{Options, ProgressReporter};
use weir_mesh::{MAX_MESSAGE_BYTES, ServeArgs, default_address};
use weir_proto::v1::planner_service_server::PlannerServiceServer;

/// Decide where operators run
#[derive(clap::Parser, Debug)]
#[command(name = "weir-planner", version)]
pub struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = default_address::PLANNER)]
    listen: String,
    #[command(flatten)]
    serve: ServeArgs,
}

pub fn main(args: Args) -> ExitCode {
    weir_mesh::run("weir-planner", &args.serve, async |shutdown| {
        let planner = Arc::new(service::Planner::new(shutdown.clone()));
        let service = PlannerServiceServer::from_arc(planner.clone());
        let listener = args
            .serve
            .bind(&args.listen, weir_mesh::Role::Planner)
            .await?
            .with_readings(move |readings| planner.read(readings));
        listener.serve(service.max_decoding_message_size(MAX_MESSAGE_BYTES), shutdown).await
    })
}
