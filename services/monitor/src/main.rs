use clap::Parser;

fn main() -> std::process::ExitCode {
    weir_monitor::main(weir_monitor::Args::parse())
}
