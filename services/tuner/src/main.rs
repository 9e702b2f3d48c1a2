use clap::Parser;

fn main() -> std::process::ExitCode {
    weir_tuner::main(weir_tuner::Args::parse())
}
