use clap::Parser;

fn main() -> std::process::ExitCode {
    weir_agent::run_worker_if_asked().unwrap_or_else(|| weir_agent::main(weir_agent::Args::parse()))
}
