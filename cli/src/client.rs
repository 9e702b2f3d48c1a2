//! Reaches the analyzer.

use std::time::Duration;

use tokio::time::Instant;
use weir_mesh::{Channel, Dialer, MAX_MESSAGE_BYTES};
use weir_proto::v1::{self as pb, analyzer_service_client::AnalyzerServiceClient};

use crate::output::Failure;

/// An analyzer that was started a moment ago is listening by then.
const START_WAIT: Duration = Duration::from_secs(3);
/// For a change. The analyzer gives up much sooner on one that makes no progress.
const CHANGE_WAIT: Duration = Duration::from_secs(900);

pub type Client = AnalyzerServiceClient<Channel>;

pub fn client(channel: Channel) -> Client {
    Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Args {
    /// Allow a plaintext connection beyond loopback
    #[arg(long, env = "WEIR_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    pub insecure: bool,
}

impl Args {
    pub async fn connect(&self, server: &str) -> Result<Client, Failure> {
        Ok(client(self.channel(server).await?))
    }

    /// Makes a harmless call first. That one can be repeated until the analyzer answers; a change cannot.
    pub async fn channel(&self, server: &str) -> Result<Channel, Failure> {
        let channel =
            Dialer { insecure: self.insecure, proxy: None }.channel(server).map_err(anyhow::Error::from)?;
        let give_up = Instant::now() + START_WAIT;
        let request = pb::ListDecisionsRequest { page_size: 1, ..Default::default() };
        while let Err(status) = Client::new(channel.clone()).list_decisions(request.clone()).await {
            if status.code() != tonic::Code::Unavailable || Instant::now() > give_up {
                let fix = "start one with `weir up`, or name it with --server or WEIR_SERVER";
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
