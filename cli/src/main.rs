//! `weir`: the client, the offline planner, the local cluster, and every role in one binary.

mod commands;
mod common;
mod local;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use commands::{
    access, apply, audit, backup, certs, dead_letters, decisions, demo, evaluate, explain, health, login,
    manage, node, offline, plan, reference, replay, simulate, snapshot, status, up, validate, watch,
};
use common::output::{Failure, Outcome, Report};

/// Keeps stream pipelines on edge gateways and cloud machines within their latency objectives
#[derive(Parser)]
#[command(name = "weir", version)]
struct Cli {
    /// Print one JSON document, and all else to standard error
    #[arg(long, global = true)]
    json: bool,
    /// The analyzer's address, or those of several with commas between them
    #[arg(long, global = true, value_name = "ADDR", env = "WEIR_SERVER", default_value = weir_mesh::default_address::ANALYZER)]
    server: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the whole system on this machine, and narrate what it decides
    Demo(demo::Args),
    /// Run the four services and an agent for each node on this machine, until stopped
    Up(up::Args),
    /// Write a pipeline and its test for a sample file
    Init(offline::init::Args),
    /// Run a pipeline on sample files, in simulated time, and print what its sinks would get
    Run(offline::run::Args),
    /// Run the tests that lie beside pipelines
    Test(offline::test::Args),
    /// Create or update pipelines and the fleet, and wait until they run
    Apply(apply::Apply),
    /// Bring back an earlier revision of a pipeline
    Rollback(apply::Rollback),
    /// List a pipeline's revisions
    Revisions(apply::Revisions),
    /// Invite, list and remove nodes
    #[command(subcommand)]
    Node(node::Command),
    /// Check files without a fleet, and report all that is wrong with them
    Validate(validate::Validate),
    /// Print JSON Schema for editors
    Schema(validate::Schema),
    /// Stop a pipeline and all its instances, and forget their state and its revisions
    Delete(manage::Delete),
    /// Stop a pipeline's sources from reading, and keep its state
    Pause(manage::Pause),
    /// Let the sources of a paused pipeline go on
    Resume(manage::Pause),
    /// List the input that a pipeline has rejected
    DeadLetters(dead_letters::List),
    /// Send a pipeline's dead letters through it again, once each
    Redrive(dead_letters::Redrive),
    /// Show the fleet and its pipelines
    Status(status::Args),
    /// Check that a service or an agent is serving, as a probe does
    Health(health::Args),
    /// Show events as they leave an operator
    Tail(watch::Tail),
    /// Show what a running operator holds for its keys
    State(commands::state::Args),
    /// List the nodes of an OPC UA server
    #[cfg(feature = "opcua")]
    Browse(commands::browse::Args),
    /// Show what a pipeline's workers and programs have printed
    Logs(watch::Logs),
    /// List recent decisions and their reasons
    Decisions(decisions::Args),
    /// Tell a decision in plain words, or say where a pipeline's latency goes
    Explain(explain::Args),
    /// Show what pipelines have taken, beside their first placement on static limits
    Savings(commands::savings::Args),
    /// Make a decision again from its recorded inputs, and compare the answers
    Replay(replay::Args),
    /// Write the live system as a scenario, for `plan`, `evaluate` and `simulate`
    Snapshot(snapshot::Args),
    /// Carry out advice, unless it has gone stale
    Approve(manage::Approve),
    /// Move a running operator, and hold it there
    Migrate(manage::Migrate),
    /// Let the control loop move a held operator again
    Release(manage::Release),
    /// Move operators off a node, and keep new ones away
    Drain(manage::Drain),
    /// Save the analyzer's store and the pipelines' carried files in one file
    Backup(backup::Backup),
    /// Make an analyzer's data directory, or a PostgreSQL store, from a backup
    Restore(backup::Restore),
    /// Make a certificate authority, and identities for mutual TLS
    #[command(subcommand)]
    Certs(certs::Command),
    /// Refuse a certificate from now on
    Revoke(access::Revoke),
    /// Sign in through the fleet's OpenID Connect provider
    Login(login::Login),
    /// End the sign-in
    Logout,
    /// Show who the analyzer takes you for, and what you may do
    Whoami(common::client::Args),
    /// Make, list and revoke tokens
    #[command(subcommand)]
    Token(access::Token),
    /// Say which roles the provider's groups have
    #[command(subcommand)]
    Group(access::Group),
    /// List teams, and set their quotas
    #[command(subcommand)]
    Team(access::Team),
    /// List who has changed what
    Audit(audit::Args),
    /// Price a scenario's current placement
    Evaluate(evaluate::Evaluate),
    /// Find a better placement for a scenario
    Plan(plan::Args),
    /// Run the control loop over a scenario and a load trace, a day in seconds
    Simulate(simulate::Args),
    /// Print a script that completes commands and flags in a shell
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write the reference of the operators, the commands and the API, as Markdown
    Reference(reference::Args),
    Monitor(weir_monitor::Args),
    Analyzer(Box<weir_analyzer::Args>),
    Planner(weir_planner::Args),
    Tuner(weir_tuner::Args),
    Agent(Box<weir_agent::Args>),
}

fn main() -> ExitCode {
    if let Some(status) = weir_agent::run_worker_if_asked() {
        return status;
    }
    let Cli { json, server, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") => {
            let message = error.to_string();
            return crate::common::output::finish(
                true,
                Err(Failure::BadInput(message.trim_start_matches("error: ").trim_end().to_owned())),
            );
        }
        Err(error) => error.exit(),
    };
    let outcome = match command {
        Command::Monitor(args) => return weir_monitor::main(args),
        Command::Analyzer(args) => return weir_analyzer::main(*args),
        Command::Planner(args) => return weir_planner::main(args),
        Command::Tuner(args) => return weir_tuner::main(args),
        Command::Agent(args) => return weir_agent::main(*args),
        Command::Evaluate(args) => args.run(),
        Command::Validate(args) => args.run(),
        Command::Schema(args) => args.run(),
        Command::Init(args) => args.run(),
        Command::Run(args) => args.run(json),
        Command::Test(args) => args.run(),
        Command::Reference(args) => args.run(Cli::command()),
        Command::Pause(args) => block_on(args.run(&server, false)),
        Command::Resume(args) => block_on(args.run(&server, true)),
        Command::DeadLetters(args) => block_on(args.run(&server)),
        Command::Redrive(args) => block_on(args.run(&server)),
        Command::Plan(args) => args.run(),
        Command::Simulate(args) => args.run(),
        Command::Certs(command) => command.run(),
        Command::Restore(args) => args.run(),
        Command::Backup(args) => block_on(args.run(&server)),
        Command::Demo(args) => block_on(args.run(json)),
        Command::Up(args) => block_on(args.run(json)),
        Command::Apply(args) => block_on(args.run(&server, json)),
        Command::Rollback(args) => block_on(args.run(&server, json)),
        Command::Revisions(args) => block_on(args.run(&server)),
        Command::Node(command) => block_on(command.run(&server)),
        Command::Delete(args) => block_on(args.run(&server)),
        Command::Status(args) => block_on(args.run(&server, json)),
        Command::Health(args) => block_on(args.run(&server)),
        Command::Tail(args) => block_on(args.run(&server, json)),
        Command::State(args) => block_on(args.run(&server)),
        #[cfg(feature = "opcua")]
        Command::Browse(args) => block_on(args.run()),
        Command::Logs(args) => block_on(args.run(&server, json)),
        Command::Decisions(args) => block_on(args.run(&server, json)),
        Command::Explain(args) => block_on(args.run(&server)),
        Command::Savings(args) => block_on(args.run(&server)),
        Command::Replay(args) => block_on(args.run(&server)),
        Command::Snapshot(args) => block_on(args.run(&server)),
        Command::Approve(args) => block_on(args.run(&server)),
        Command::Revoke(args) => block_on(args.run(&server)),
        Command::Login(args) => block_on(args.run(&server)),
        Command::Logout => block_on(login::logout(&server)),
        Command::Whoami(client) => block_on(login::whoami(client, &server)),
        Command::Token(command) => block_on(command.run(&server)),
        Command::Group(command) => block_on(command.run(&server)),
        Command::Team(command) => block_on(command.run(&server)),
        Command::Audit(args) => block_on(args.run(&server)),
        Command::Completions { shell } => completions(shell),
        Command::Migrate(args) => block_on(args.run(&server)),
        Command::Release(args) => block_on(args.run(&server)),
        Command::Drain(args) => block_on(args.run(&server)),
    };
    crate::common::output::finish(json, outcome)
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "weir", &mut script);
    let script = String::from_utf8_lossy(&script);
    Report::done(script.to_string(), serde_json::json!({"shell": shell.to_string(), "script": script}))
}

fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    tokio::runtime::Runtime::new().map_err(anyhow::Error::from)?.block_on(command)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_of_all_commands_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
