//! `node`: how gateways come into the fleet, and leave it.

use std::time::Duration;

use serde_json::{Value, json};
use weir_model::{labels, units::parse_lifetime};
use weir_proto::v1 as pb;

use super::{
    decisions::{describe_migration, migration_json},
    status::{node_json, node_state},
};
use crate::common::{
    client,
    output::{self, Outcome, Report, header, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make the token with which one gateway joins, once
    Invite(Invite),
    /// Revoke a node, and free its name for a replacement
    Remove(Remove),
    /// List the nodes with their labels
    List(List),
}

impl Command {
    pub async fn run(self, server: &str) -> Outcome {
        match self {
            Command::Invite(args) => args.run(server).await,
            Command::Remove(args) => args.run(server).await,
            Command::List(args) => args.run(server).await,
        }
    }
}

pub fn label(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("write it as KEY=VALUE".to_owned())
}

#[derive(clap::Args)]
pub struct Invite {
    /// The name that the node will have
    name: String,
    /// Where it is [default: as in the fleet, or as the removed node of this name]
    #[arg(long)]
    site: Option<String>,
    /// A label of its own; it comes before its site's, and after the node's in a fleet file
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// How long the token may stay unused
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime, default_value = "1h")]
    valid_for: Duration,
    #[command(flatten)]
    client: client::Args,
}

impl Invite {
    async fn run(self, server: &str) -> Outcome {
        let request = pb::InviteNodeRequest {
            name: self.name.clone(),
            site: self.site.unwrap_or_default(),
            labels: self.label.into_iter().collect(),
            valid_for_seconds: Some(self.valid_for.as_secs_f64()),
        };
        let pb::InviteNodeResponse { token, site, expires_at, warnings } =
            self.client.connect(server).await?.invite_node(request).await?.into_inner();
        warnings.iter().for_each(|warning| output::note(&format!("warning: {}", output::printable(warning))));
        let (name, expires_at) = (self.name, expires_at.unwrap_or_default().to_string());
        let command = format!("weir agent --analyzer {server} --join {token} --data-dir /var/lib/weir");
        let text = format!(
            "{name} may join at {site}, once, until {expires_at}. On the gateway, run:\n\n  {command}\n"
        );
        Report::done(
            text,
            json!({"name": name, "site": site, "token": token, "expires_at": expires_at, "command": command, "warnings": warnings}),
        )
    }
}

#[derive(clap::Args)]
pub struct Remove {
    /// The node's name
    name: String,
    /// Revoke it at once even though it is connected, as if it were dead
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    client: client::Args,
}

impl Remove {
    async fn run(self, server: &str) -> Outcome {
        let (name, mut client) = (self.name, self.client.connect(server).await?);
        let pb::RemoveNodeResponse { migrations, staying } = client
            .remove_node(pb::RemoveNodeRequest { name: name.clone(), force: self.force })
            .await?
            .into_inner();
        let waits =
            staying.iter().map(|(operator, reason)| format!("{operator} waits for a replacement: {reason}"));
        let verdict =
            format!("{name} is removed; `weir node invite {name}` lets a replacement take its place");
        let lines: Vec<String> =
            migrations.iter().map(describe_migration).chain(waits).chain([verdict]).collect();
        let json = json!({"name": name, "removed": true, "migrations": migrations.iter().map(migration_json).collect::<Value>(), "staying": staying});
        Ok(Report {
            text: lines.join("\n"),
            json,
            succeeded: migrations.iter().all(|migration| migration.error.is_empty()),
        })
    }
}

#[derive(clap::Args)]
pub struct List {
    /// Only the nodes at this site, or with these labels, as in region=eu,role=plc
    #[arg(value_name = "SITE|SELECTOR")]
    place: Option<String>,
    #[command(flatten)]
    client: client::Args,
}

impl List {
    async fn run(self, server: &str) -> Outcome {
        let request = pb::GetStatusRequest { brief: true, ..Default::default() };
        let mut nodes = self.client.connect(server).await?.get_status(request).await?.into_inner().nodes;
        let site =
            |node: &pb::NodeStatus| node.agent.as_ref().map(|agent| agent.site.clone()).unwrap_or_default();
        nodes.retain(|node| {
            self.place.as_ref().is_none_or(|place| {
                [&node.name, &site(node)].contains(&place) || labels::selects(place, &node.labels)
            })
        });
        let row = |node: &pb::NodeStatus| {
            let mut own = node.labels.clone();
            own.retain(|key, value| key != labels::SITE || *value != site(node));
            let expiry = node
                .certificate_expires_at
                .map_or("-".to_owned(), |time| time.to_string().chars().take_while(|c| *c != 'T').collect());
            let version =
                node.agent.as_ref().map(|agent| agent.version.clone()).filter(|version| !version.is_empty());
            vec![
                node.name.clone(),
                node_state(node),
                site(node),
                version.unwrap_or("-".to_owned()),
                expiry,
                labels::selector(&own),
            ]
        };
        let columns = header(&["NODE", "STATE", "SITE", "VERSION", "CERTIFIED UNTIL", "LABELS"]);
        let text = if nodes.is_empty() {
            self.place.map_or("No nodes.".to_owned(), |place| format!("No node matches `{place}`."))
        } else {
            table("", [columns].into_iter().chain(nodes.iter().map(row)))
        };
        Report::done(text, json!({"nodes": nodes.iter().map(node_json).collect::<Value>()}))
    }
}
