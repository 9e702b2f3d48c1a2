//! The `weir-agent` binary, which also runs as a worker when the agent starts it as one.
use clap::Parser;

fn main() -> std::process::ExitCode {
    weir_agent::run_worker_if_asked().unwrap_or_else(|| weir_agent::main(weir_agent::Args::parse()))
}
