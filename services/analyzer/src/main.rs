//! Starts the analyzer as a program of its own.
use clap::Parser;

fn main() -> std::process::ExitCode {
    weir_analyzer::main(weir_analyzer::Args::parse())
}
