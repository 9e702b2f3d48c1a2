//! `health`: the gRPC health check, for probes that cannot speak mutual TLS themselves.

use std::time::Duration;

use serde_json::json;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use weir_mesh::{Dialer, Role, tls::TlsArgs};
use weir_model::units::parse_duration;

use crate::common::output::{Failure, Outcome, Report};

#[derive(clap::Args)]
pub struct Args {
    /// A service's or an agent's address [default: --server]
    #[arg(value_name = "ADDR")]
    address: Option<String>,
    /// Under TLS, the node whose agent must answer [default: that of an agent's own certificate; else a service must]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// How long to wait for the answer
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "3s")]
    timeout: Duration,
    #[command(flatten)]
    tls: TlsArgs,
}

impl Args {
    pub async fn run(self, server: &str) -> Outcome {
        let address = self.address.as_deref().unwrap_or(server);
        let dialer = Dialer::new(&self.tls).map_err(anyhow::Error::from)?;
        let role = match (&self.node, dialer.tls.as_ref().map(|own| &own.role)) {
            (Some(node), _) | (None, Some(Role::Agent(node))) => Role::Agent(node.clone()),
            _ => Role::Service,
        };
        let channel =
            dialer.channel_to(role, address).map_err(anyhow::Error::from)?.with_deadline(self.timeout);
        let check = |own| async { HealthClient::new(own).check(HealthCheckRequest::default()).await };
        let answer = channel.until_answered(check).await.map_err(|status| {
            let flaw = dialer.tls.as_ref().and_then(|own| own.flaw());
            let flaw = flaw.map(|flaw| format!("; {flaw}")).unwrap_or_default();
            Failure::Failed(format!("cannot check {address}: {}{flaw}", weir_mesh::describe(&status)))
        })?;
        let serving = answer.get_ref().status() == ServingStatus::Serving;
        Ok(Report {
            text: format!("{address} is {}", if serving { "serving" } else { "not serving" }),
            json: json!({"address": address, "serving": serving}),
            succeeded: serving,
        })
    }
}
