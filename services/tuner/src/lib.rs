//! The tuner: decides how much CPU each worker gets.
//!
//! [`Tuner::tune`] reads no clock and takes no seed: the same requests give the same limits.

mod autothrottle;
mod baselines;
mod memory;
mod proposal;
mod request;
mod safe;
mod service;
mod step;
mod store;
#[cfg(test)]
mod tests;
mod tuner;
mod vrebalance;

use std::{path::PathBuf, process::ExitCode, sync::Arc};

use weir_mesh::{MAX_MESSAGE_BYTES, ServeArgs, Shutdown, default_address};
use weir_proto::v1::{self as pb, tuner_service_server::TunerServiceServer};

use crate::{service::Service, store::Store};
pub use step::replay;
pub use tuner::Tuner;

/// Decide how much CPU each worker gets
#[derive(clap::Parser, Debug)]
#[command(name = "weir-tuner", version)]
pub struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = default_address::TUNER)]
    listen: String,
    /// Where to keep what it learns [default: in memory only]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// For pipelines that name none: safe-bo, queueing, vrebalance[:ei|pi|lcb], static[:MILLICORES],
    /// hill-climb[:MILLICORES], usage-percentile or autothrottle
    #[arg(long, value_parser = weir_model::pipeline::tuning::parse, default_value = "safe-bo")]
    strategy: pb::Tuning,
    #[command(flatten)]
    serve: ServeArgs,
}

pub fn main(args: Args) -> ExitCode {
    weir_mesh::run("weir-tuner", &args.serve, |shutdown| serve(&args, shutdown))
}

async fn serve(args: &Args, shutdown: Shutdown) -> anyhow::Result<()> {
    let opened = args.data_dir.as_ref().map(|directory| Store::open(directory, args.strategy)).transpose()?;
    let (store, tuner) = opened.unzip();
    let service = Arc::new(Service::new(tuner.unwrap_or_else(|| Tuner::new(args.strategy)), store));
    let server = TunerServiceServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let scraped = service.clone();
    let listener = args
        .serve
        .bind(&args.listen, weir_mesh::Role::Tuner)
        .await?
        .with_readings(move |readings| scraped.read(readings));
    let outcome = tokio::select! {
        outcome = listener.serve(server, shutdown) => outcome,
        () = service.keep_saving() => Ok(()),
    };
    service.save();
    outcome
}
