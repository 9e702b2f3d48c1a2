//! `audit`.

use serde_json::{Value, json};
use weir_proto::v1 as pb;

use crate::common::{
    client,
    output::{Outcome, Report, header, table},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only the changes to this pipeline, node, token, group or team
    subject: Option<String>,
    /// Only those that this person, certificate or token has made
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
    /// How many of the newest to show
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000), default_value_t = 50)]
    last: u32,
    #[command(flatten)]
    client: client::Args,
}

fn outcome(entry: &pb::AuditEntry) -> &str {
    match (entry.has_ended, entry.error.is_empty()) {
        (false, _) => "begun",
        (true, true) => "done",
        (true, false) => "failed",
    }
}

impl Args {
    pub async fn run(self, server: &str) -> Outcome {
        let (mut client, mut entries) = (self.client.access(server).await?, Vec::new());
        let (caller, subject) = (self.by.unwrap_or_default(), self.subject.unwrap_or_default());
        let mut request =
            pb::ListAuditRequest { page_size: self.last, caller, subject, ..Default::default() };
        loop {
            let page = client.list_audit(request.clone()).await?.into_inner();
            entries.extend(page.entries);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() || entries.len() >= self.last as usize {
                break;
            }
        }
        entries.truncate(self.last as usize);
        entries.reverse();
        let time = |entry: &pb::AuditEntry| {
            prost_types::Timestamp { nanos: 0, ..entry.time.unwrap_or_default() }.to_string()
        };
        let row = |own: &pb::AuditEntry| {
            let detail = [&*own.detail, &own.error]
                .into_iter()
                .filter(|text| !text.is_empty())
                .collect::<Vec<_>>()
                .join(": ");
            // A caller's text must not pass for a line of its own.
            [&*time(own), &own.caller, &own.action, &own.subject, outcome(own), &detail]
                .map(|cell| cell.replace('\n', " "))
                .into()
        };
        let columns = header(&["TIME", "WHO", "ACTION", "SUBJECT", "OUTCOME", "DETAIL"]);
        let text = if entries.is_empty() {
            "No changes.".to_owned()
        } else {
            table("", [columns].into_iter().chain(entries.iter().map(row)))
        };
        let entry = |own: &pb::AuditEntry| {
            json!({
                "id": own.id, "time": time(own), "who": own.caller, "credential": own.credential, "action": own.action,
                "subject": own.subject, "team": own.team, "outcome": outcome(own), "detail": own.detail, "error": own.error,
            })
        };
        Report::done(text, json!({"entries": entries.iter().map(entry).collect::<Value>()}))
    }
}
