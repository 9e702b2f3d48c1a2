use clap::Parser;

fn main() -> std::process::ExitCode {
    weir_planner::main(weir_planner::Args::parse())
}
