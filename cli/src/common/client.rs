//! Reaches the analyzer.

use std::time::Duration;

use tokio::time::Instant;
use weir_mesh::{Channel, Dialer, MAX_MESSAGE_BYTES, tls::TlsArgs};
use weir_proto::v1::{self as pb, analyzer_service_client::AnalyzerServiceClient};

use super::output::Failure;

/// An analyzer that was started a moment ago is listening by then.
const START_WAIT: Duration = Duration::from_secs(3);
/// For a change. The analyzer gives up much sooner on one that makes no progress.
const CHANGE_WAIT: Duration = Duration::from_secs(900);

pub type Client = AnalyzerServiceClient<Channel>;

pub fn client(channel: Channel) -> Client {
    // A status has every pipeline of the fleet in it.
    Client::new(channel).max_decoding_message_size(16 * MAX_MESSAGE_BYTES)
}

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    pub tls: TlsArgs,
}

impl Args {
    pub async fn connect(&self, server: &str) -> Result<Client, Failure> {
        Ok(client(self.channel(server).await?))
    }

    /// Makes a harmless call first. That one can be repeated until the analyzer answers; a change cannot.
    pub async fn channel(&self, server: &str) -> Result<Channel, Failure> {
        let dialer = Dialer::new(&self.tls).map_err(anyhow::Error::from)?;
        let channel = dialer.channel(server).map_err(anyhow::Error::from)?;
        let give_up = Instant::now() + START_WAIT;
        let request = pb::ListDecisionsRequest { page_size: 1, ..Default::default() };
        while let Err(status) = Client::new(channel.clone()).list_decisions(request.clone()).await {
            if status.code() == tonic::Code::PermissionDenied {
                return Err(Failure::Failed(format!(
                    "{}; use the certificate of an admin or a viewer",
                    status.message()
                )));
            }
            if status.code() != tonic::Code::Unavailable || Instant::now() > give_up {
                if let Some(flaw) = dialer.tls.as_ref().and_then(|own| own.flaw()) {
                    return Err(Failure::Failed(format!("cannot connect to {server}, and {flaw}")));
                }
                let fix = match (weir_mesh::is_connection_refused(&status), &dialer.tls) {
                    (true, _) => "start one with `weir up`, or name it with --server or WEIR_SERVER",
                    (false, None) => "check --server, and if the analyzer uses TLS, pass --tls-dir",
                    (false, Some(_)) => {
                        "check --server, that the analyzer uses TLS, and that both trust one authority"
                    }
                };
                return Err(Failure::Failed(format!(
                    "no analyzer answers at {server}: {}; {fix}",
                    weir_mesh::describe(&status)
                )));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(channel.with_deadline(CHANGE_WAIT))
    }
}
