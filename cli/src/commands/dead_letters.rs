//! `dead-letters` and `redrive`.

use serde_json::{Value, json};
use weir_proto::v1::{self as pb, dead_letter::Input};

use crate::common::{
    client,
    output::{Outcome, Report, age, printable},
};

/// The text shows only the start of a longer input.
const LONGEST_SHOWN: usize = 500;

#[derive(clap::Args)]
pub struct List {
    /// A pipeline, or one of its operators
    #[arg(value_name = "PIPELINE[/OPERATOR]")]
    target: String,
    /// How many of the newest to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    limit: u32,
    #[command(flatten)]
    client: client::Args,
}

#[derive(clap::Args)]
pub struct Redrive {
    /// A pipeline, or the one operator whose letters are to go
    #[arg(value_name = "PIPELINE[/OPERATOR]")]
    target: String,
    /// Give them to this operator and not to the one that rejected them, as when it was added to mend them
    #[arg(long, value_name = "OPERATOR")]
    into: Option<String>,
    #[command(flatten)]
    client: client::Args,
}

fn split(target: &str) -> (String, String) {
    let (pipeline, operator) = target.split_once('/').unwrap_or((target, ""));
    (pipeline.to_owned(), operator.to_owned())
}

fn letters(count: u64) -> String {
    format!("{count} dead letter{}", if count == 1 { "" } else { "s" })
}

fn with_warnings(text: String, warnings: &[String]) -> String {
    warnings.iter().fold(text, |text, warning| format!("{text}warning: {warning}\n"))
}

fn letter_text(letter: &pb::DeadLetter) -> String {
    let pb::DeadLetter { pipeline, operator, node, revision, reason, input, time, .. } = letter;
    let input = input.as_ref().map_or("", |(Input::Record(text) | Input::Text(text))| text);
    let (age, reason, input) =
        (age(time.unwrap_or_default()), printable(reason), printable(&format!("{input:.LONGEST_SHOWN$}")));
    format!("{pipeline}/{operator} on {node}, {age} ago, revision {revision}: {reason}\n  {input}\n")
}

fn letter_json(letter: &pb::DeadLetter) -> Value {
    let pb::DeadLetter { id, pipeline, operator, site, node, revision, reason, input, time, .. } = letter;
    let (id, time) = (format!("{id:016x}"), time.map(|time| time.to_string()));
    let mut json = json!({"id": id, "pipeline": pipeline, "operator": operator, "site": site, "node": node, "revision": revision, "time": time, "reason": reason});
    match input {
        Some(Input::Record(text)) => {
            json["record"] = serde_json::from_str(text).unwrap_or_else(|_| json!(text))
        }
        Some(Input::Text(text)) => json["text"] = json!(text),
        None => {}
    }
    json
}

impl List {
    pub async fn run(self, server: &str) -> Outcome {
        let (pipeline, operator) = split(&self.target);
        let request = pb::ListDeadLettersRequest { pipeline, operator, limit: self.limit };
        let pb::ListDeadLettersResponse { letters: shown, count, warnings } =
            self.client.connect(server).await?.list_dead_letters(request).await?.into_inner();
        let mut text: String = shown.iter().map(letter_text).collect();
        text += &format!("{} has {}.\n", self.target, letters(count));
        if count > 0 {
            text += &format!("Once it is mended, `weir redrive {}` sends them through again.\n", self.target);
        }
        let json = json!({"count": count, "letters": shown.iter().map(letter_json).collect::<Value>(), "warnings": warnings});
        Report::done(with_warnings(text, &warnings), json)
    }
}

impl Redrive {
    pub async fn run(self, server: &str) -> Outcome {
        let (pipeline, operator) = split(&self.target);
        let request =
            pb::RedriveDeadLettersRequest { pipeline, operator, into: self.into.unwrap_or_default() };
        let pb::RedriveDeadLettersResponse { redriven, remaining, warnings } =
            self.client.connect(server).await?.redrive_dead_letters(request).await?.into_inner();
        let text =
            format!("{} went through again, and {} has {remaining} now.\n", letters(redriven), self.target);
        Report::done(
            with_warnings(text, &warnings),
            json!({"redriven": redriven, "remaining": remaining, "warnings": warnings}),
        )
    }
}
