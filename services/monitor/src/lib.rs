//! The monitor: turns agents' reports into rates, costs and latencies.

mod history;
mod service;
mod summary;

use std::{process::ExitCode, sync::Arc};

pub use history::History;
use weir_mesh::{MAX_MESSAGE_BYTES, ServeArgs, default_address};
use weir_proto::v1::monitor_service_server::MonitorServiceServer;

/// Turn agents' reports into rates, costs and latencies
#[derive(clap::Parser, Debug)]
#[command(name = "weir-monitor", version)]
pub struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = default_address::MONITOR)]
    listen: String,
    #[command(flatten)]
    serve: ServeArgs,
}

pub fn main(args: Args) -> ExitCode {
    weir_mesh::run("weir-monitor", &args.serve, async |shutdown| {
        let listener = args.serve.bind(&args.listen, weir_mesh::Role::Monitor).await?;
        let monitor = Arc::new(service::Monitor::new(listener.tls.clone()));
        let service =
            MonitorServiceServer::from_arc(monitor.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        listener.with_readings(move |readings| monitor.read(readings)).serve(service, shutdown).await
    })
}
