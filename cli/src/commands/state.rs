//! `state`.

use serde_json::{Value, json};
use weir_model::units::show_bytes;
use weir_proto::v1 as pb;

use crate::common::{
    client,
    output::{Failure, Outcome, Report, printable},
};

#[derive(clap::Args)]
pub struct Args {
    /// An operator, or one of its replicas
    #[arg(value_name = "PIPELINE/OPERATOR")]
    operator: String,
    /// Only this key. If the operator's `key` has several fields, give it once for each
    #[arg(long, value_name = "K", allow_hyphen_values = true)]
    key: Vec<String>,
    /// How many keys to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    limit: u32,
    #[command(flatten)]
    client: client::Args,
}

impl Args {
    pub async fn run(self, server: &str) -> Outcome {
        let Some((pipeline, operator)) = self.operator.split_once('/') else {
            return Err(Failure::BadInput(format!("name an operator, as in {}/OPERATOR", self.operator)));
        };
        let query =
            pb::StateQuery { operator: operator.to_owned(), key: self.key.clone(), limit: self.limit };
        let request = pb::GetStateRequest { pipeline: pipeline.to_owned(), query: Some(query) };
        let replicas = client::client(self.client.channel(server).await?)
            .get_state(request)
            .await?
            .into_inner()
            .replicas;
        if let Some(pb::ReplicaState { operator, node, error, .. }) =
            replicas.iter().find(|own| !own.error.is_empty())
        {
            return Err(tonic::Status::failed_precondition(format!("`{operator}` on {node}: {error}")).into());
        }
        let entries =
            || replicas.iter().flat_map(|replica| replica.entries.iter().map(move |entry| (replica, entry)));
        let (keys, bytes) =
            replicas.iter().fold((0, 0), |(keys, bytes), own| (keys + own.keys, bytes + own.bytes));

        let summary = |own: &pb::ReplicaState| {
            format!(
                "{pipeline}/{} on {}: {} keys, {}\n",
                own.operator,
                own.node,
                own.keys,
                show_bytes(own.bytes as f64)
            )
        };
        let mut text: String = replicas.iter().map(summary).collect();
        text.extend(
            entries()
                .map(|(_, entry)| printable(&format!("  {}: {}", entry.key.join(", "), entry.value)) + "\n"),
        );
        match entries().count() as u64 {
            0 if !self.key.is_empty() => text += "It holds nothing for that key.\n",
            shown if shown < keys && self.key.is_empty() => text += "`--key` and `--limit` show others.\n",
            _ => {}
        }

        let entry = |(replica, entry): (&pb::ReplicaState, &pb::StateEntry)| json!({"key": entry.key, "value": serde_json::from_str::<Value>(&entry.value).ok(), "replica": replica.operator});
        let replica = |own: &pb::ReplicaState| json!({"name": own.operator, "node": own.node, "keys": own.keys, "bytes": own.bytes});
        let json = json!({
            "pipeline": pipeline,
            "operator": operator,
            "keys": keys,
            "bytes": bytes,
            "entries": entries().map(entry).collect::<Value>(),
            "replicas": replicas.iter().map(replica).collect::<Value>(),
        });
        Report::done(text, json)
    }
}
