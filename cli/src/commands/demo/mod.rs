//! `demo`: the whole system on this machine, narrated.

mod check;
mod figures;
mod input;
mod story;

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use serde_json::{Value, json};
use tokio::time::Instant;
use weir_model::units::parse_duration;
use weir_proto::v1 as pb;

use super::{
    decisions::decision_json,
    status::{describe_enforcement, enforcement},
};
use crate::{
    common::{
        client,
        output::{self, Failure, Outcome, Report},
    },
    local::{self, LocalCluster},
};
use figures::Figures;
use input::{Input, OUTPUT_FILE, WINDOW};
use story::{Ending, INTERVALS, Story};

#[derive(clap::Args)]
pub struct Args {
    /// A SenML, JSON lines or CSV file to loop [default: generated sensor readings]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// How long the story takes, from 40s to 1h
    #[arg(long, value_parser = story_length, default_value = "60s")]
    duration: Duration,
    /// After the story, go on under a light load until interrupted, so that you can look around
    #[arg(long)]
    keep: bool,
}

/// In events a second. The output file grows for as long as the demo is kept.
const RATE_WHILE_KEPT: f64 = 200.0;

/// An interval under a second would hold too few of a quota's periods to measure by.
fn story_length(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text)?;
    if (40..=3600).contains(&duration.as_secs()) {
        Ok(duration)
    } else {
        Err("the story takes from 40s to 1h".to_owned())
    }
}

impl Args {
    pub async fn run(self, as_json: bool) -> Outcome {
        let interrupted = weir_mesh::on_signal().map_err(anyhow::Error::from)?;
        let say = if as_json { output::note } else { output::print };
        let directory = tempfile::Builder::new()
            .prefix("weir-demo-")
            .tempdir()
            .context("cannot make a temporary directory")?;
        let input = Input::prepare(self.input.as_deref(), directory.path())?;
        let seconds_per_row = input.seconds_per_row(directory.path())?;

        let (started, interval) = (Instant::now(), self.duration / INTERVALS);
        let cluster = LocalCluster::start(local::Options {
            fleet: local::FleetFile::Text(local::DEFAULT_FLEET),
            data_dir: directory.path().to_owned(),
            listen: "127.0.0.1:0".to_owned(),
            allow_path: Vec::new(),
            secret_path: Vec::new(),
            allow_program: Vec::new(),
            analyzer_flags: Vec::new(),
            agent_flags: Vec::new(),
            engine_sockets: None,
            interval,
            lost_after: Duration::from_secs(60),
            insecure: false,
            quiet: true,
        })
        .await?;
        let agent = cluster.nodes.first().and_then(|node| node.agent.clone()).unwrap_or_default();
        say(&format!(
            "Four services and three agents run on this machine; the links between the agents are emulated.\n\
             CPU limits: {}. Look around with `weir status --server {}`.\n\
             The dashboard is at {}\n\
             The pipeline drops outliers of `{}`, counts by `{}`, and stores the average of every {WINDOW}.\n",
            describe_enforcement(&agent),
            cluster.server,
            cluster.dashboard(),
            input.field,
            input.key
        ));
        let story = async {
            let client = client::Args::default().connect(&cluster.server).await?;
            Story { cluster: &cluster, client, say: &say, interval, started, told: Default::default() }
                .tell(&input, seconds_per_row)
                .await
        };
        let ending = interrupted.run_until_cancelled(story).await;
        let ending = ending.unwrap_or(Err(Failure::Failed("the demo was interrupted".to_owned())));
        let mut report = ending.and_then(|ending| summarise(&input, &ending, directory.path(), &agent));
        if let Ok(report) = &mut report {
            say(&std::mem::take(&mut report.text));
            if self.keep {
                interrupted.run_until_cancelled(keep(&cluster, &input, say)).await;
            }
        }
        cluster.stop().await;
        report
    }
}

/// Never returns.
async fn keep(cluster: &LocalCluster, input: &Input, say: fn(&str)) {
    let go_on = async {
        let request = pb::ApplyPipelineRequest {
            drop_state: false,
            pipeline: Some(input.pipeline(RATE_WHILE_KEPT, None)?),
            dry_run: false,
        };
        Ok::<_, Failure>(
            client::Args::default().connect(&cluster.server).await?.apply_pipeline(request).await?,
        )
    };
    let load = if go_on.await.is_ok() { "under a light load" } else { "without load" };
    say(&format!("\nIt goes on {load}, with the dashboard at {}\nStop it with Ctrl-C.", cluster.dashboard()));
    std::future::pending().await
}

fn summarise(input: &Input, ending: &Ending, directory: &Path, agent: &pb::AgentHello) -> Outcome {
    let written = std::fs::File::open(directory.join(OUTPUT_FILE)).context("the pipeline wrote no output")?;
    let check::Verdict { lost, duplicated, reordered, windows } = check::check(
        input,
        ending.rows,
        BufReader::new(written).lines().map_while(Result::ok),
        ending.averaged,
    );
    let acted = || {
        ending
            .decisions
            .iter()
            .filter(|decision| matches!(decision.outcome(), pb::Outcome::Done | pb::Outcome::Failed))
    };
    let migrations = acted()
        .flat_map(|decision| &decision.migrations)
        .filter(|migration| migration.error.is_empty())
        .count();
    let limit_changes = acted()
        .filter(|decision| decision.outcome() == pb::Outcome::Done)
        .map(|decision| decision.limits.len())
        .sum::<usize>();
    let figures = ending.stretches.each_ref().map(|samples| Figures::at_end_of(samples));
    let text = format!(
        "\n{}\n{} events in and {windows} averages out: {lost} lost, {duplicated} duplicated, {reordered} out of order.\n\
         The loop moved {migrations} operators and changed {limit_changes} CPU limits.",
        figures::compare(&figures),
        ending.rows
    );
    let json = json!({
        "events_in": ending.rows,
        "events_out": windows,
        "lost": lost,
        "duplicated": duplicated,
        "reordered": reordered,
        "migrations": migrations,
        "limit_changes": limit_changes,
        "enforcement": enforcement(agent),
        "links": "emulated",
        "before": figures[0].json(),
        "after": figures[1].json(),
        "surge": figures[2].json(),
        "decisions": acted().map(decision_json).collect::<Value>(),
    });
    Ok(Report { text, json, succeeded: lost + duplicated + reordered == 0 })
}
