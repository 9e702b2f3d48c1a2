//! The tuner: decides how much CPU each worker gets.
//!
//! [`Tuner::tune`] reads no clock and draws no random number: the same requests give the same limits.

mod capacity;
mod gaussian_process;
mod optimiser;
mod request;
mod tuner;

use std::process::ExitCode;

use tonic::{Request, Response, Status};
pub use tuner::Tuner;
use weir_mesh::{MAX_MESSAGE_BYTES, ServeArgs, default_address};
use weir_proto::v1::{
    self as pb,
    tuner_service_server::{TunerService, TunerServiceServer},
};

/// Decide how much CPU each worker gets
#[derive(clap::Parser, Debug)]
#[command(name = "weir-tuner", version)]
pub struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = default_address::TUNER)]
    listen: String,
    #[command(flatten)]
    serve: ServeArgs,
}

pub fn main(args: Args) -> ExitCode {
    weir_mesh::run("weir-tuner", &args.serve, async |shutdown| {
        let service = TunerServiceServer::new(Tuner::default()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        args.serve.bind(&args.listen).await?.serve(service, shutdown).await
    })
}

#[tonic::async_trait]
impl TunerService for Tuner {
    async fn tune(&self, request: Request<pb::TuneRequest>) -> Result<Response<pb::TuneResponse>, Status> {
        Ok(Response::new(tokio::task::block_in_place(|| Tuner::tune(self, request.get_ref()))?))
    }
}
