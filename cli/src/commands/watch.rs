//! `tail` and `logs`.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tonic::Streaming;
use weir_model::{
    catalog::REJECTED,
    pipeline::priority::{self, NAMES},
    units::parse_duration,
};
use weir_proto::v1 as pb;

use crate::common::{
    client,
    output::{Failure, Outcome, Report, note, show},
};

/// With --json all is held until the end.
pub const MOST_IN_A_DOCUMENT: usize = 100_000;

#[derive(clap::Args)]
pub struct Tail {
    /// Whose output to show; for a sink, what it takes in. With --rejected, a pipeline alone means all of its operators
    #[arg(value_name = "PIPELINE/OPERATOR")]
    operator: String,
    /// One of a route's outputs
    #[arg(long, value_name = "NAME", conflicts_with = "rejected")]
    output: Option<String>,
    /// Show dead letters, starting with the most recent ones
    #[arg(long)]
    rejected: bool,
    /// Stop after this many events
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
    /// Stop after this long
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    client: client::Args,
}

/// Gives `each` the messages until it returns false, the call ends, time is up, or the user interrupts.
pub async fn follow<T>(
    mut messages: Streaming<T>,
    duration: Option<Duration>,
    mut each: impl FnMut(T) -> bool,
) -> Result<(), Failure> {
    let interrupted = weir_mesh::on_signal().map_err(anyhow::Error::from)?;
    let all = async {
        while messages.message().await?.is_some_and(&mut each) {}
        Ok(())
    };
    let limited = tokio::time::timeout(duration.unwrap_or(Duration::MAX), all);
    interrupted.run_until_cancelled(limited).await.and_then(Result::ok).unwrap_or(Ok(()))
}

/// The instance that something is from, if that is not what was asked for.
fn origin<'a>(from: &'a str, asked: &str) -> Option<&'a str> {
    Some(from).filter(|from| !from.is_empty() && *from != asked)
}

impl Tail {
    pub async fn run(self, server: &str, as_json: bool) -> Outcome {
        let (pipeline, operator) = self.operator.split_once('/').unwrap_or((&self.operator, ""));
        if operator.is_empty() && !self.rejected {
            return Err(Failure::BadInput(format!(
                "name an operator, as in {pipeline}/OPERATOR, or pass --rejected"
            )));
        }
        let output = if self.rejected { REJECTED.to_owned() } else { self.output.unwrap_or_default() };
        let request = pb::TailEventsRequest {
            pipeline: pipeline.into(),
            tap: Some(pb::Tap { operator: operator.into(), output }),
        };
        let mut client = client::client(self.client.channel(server).await?.for_streams());
        let responses = client.tail_events(request).await?.into_inner();
        let most = self.count.map_or(usize::MAX, |count| count as usize).min(if as_json {
            MOST_IN_A_DOCUMENT
        } else {
            usize::MAX
        });
        let (mut events, mut seen, mut skipped) = (Vec::new(), 0, 0);
        let mut one = |event: pb::TappedEvent| {
            (seen, skipped) = (seen + 1, skipped + event.skipped);
            if as_json {
                let (priority, record) = (
                    NAMES[priority::rank(event.priority())],
                    serde_json::from_str(&event.record).unwrap_or(Value::from(event.record)),
                );
                events.push(json!({"operator": event.operator, "pipeline": event.pipeline, "node": event.node, "id": event.id, "priority": priority, "record": record}));
                return seen < most;
            }
            if event.skipped > 0 {
                note(&format!("({} events came too fast to show)", event.skipped));
            }
            show(
                &(origin(&event.pipeline, pipeline)
                    .map(|instance| format!("{instance} | "))
                    .unwrap_or_default()
                    + &event.record),
            ) && seen < most
        };
        follow(responses, self.duration, |response: pb::TailEventsResponse| {
            response.events.into_iter().all(&mut one)
        })
        .await?;
        Report::done(String::new(), json!({"events": events, "skipped": skipped}))
    }
}

#[derive(clap::Args)]
pub struct Logs {
    /// A pipeline with all its instances, or one instance
    pipeline: String,
    /// Only the worker on this node
    #[arg(long)]
    node: Option<String>,
    /// How many past lines of each worker [default: the 1,000 that are kept]
    #[arg(long, short = 'n', value_name = "N")]
    last: Option<u32>,
    /// Go on with new lines, until interrupted
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    client: client::Args,
}

impl Logs {
    pub async fn run(self, server: &str, as_json: bool) -> Outcome {
        let request = pb::GetLogsRequest {
            pipeline: self.pipeline.clone(),
            node: self.node.unwrap_or_default(),
            last: self.last,
            follow: self.follow,
        };
        let mut client = client::client(self.client.channel(server).await?.for_streams());
        let (responses, mut lines) = (client.get_logs(request).await?.into_inner(), Vec::new());
        let print = |line: &pb::LogLine| {
            let instance = origin(&line.pipeline, &self.pipeline)
                .map(|instance| format!("{instance} on "))
                .unwrap_or_default();
            show(&format!("{instance}{} | {}", line.node, line.text))
        };
        follow(responses, None, |response: pb::GetLogsResponse| {
            if self.follow && !as_json {
                return response.lines.iter().all(print);
            }
            lines.extend(response.lines);
            lines.len() < MOST_IN_A_DOCUMENT
        })
        .await?;
        lines.sort_by_key(|line| line.time.and_then(|time| SystemTime::try_from(time).ok()));
        if !as_json {
            lines.iter().all(print);
        }
        let line = |line: &pb::LogLine| json!({"pipeline": line.pipeline, "node": line.node, "time": line.time.map(|time| time.to_string()), "text": line.text});
        Report::done(String::new(), json!({"lines": lines.iter().map(line).collect::<Value>()}))
    }
}
