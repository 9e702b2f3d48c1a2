//! Reaches the analyzer.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Code, Status};
use weir_mesh::{
    Channel, Dialer, MAX_MESSAGE_BYTES, Role,
    tls::{CA_FILE, TlsArgs},
};
use weir_proto::v1::{
    self as pb, access_service_client::AccessServiceClient, analyzer_service_client::AnalyzerServiceClient,
};

use super::{logins, output::Failure};

/// An analyzer that was started a moment ago is listening by then.
const START_WAIT: Duration = Duration::from_secs(3);
/// An analyzer that answers, but has no leader to ask, will have one by then.
const LEADER_WAIT: Duration = Duration::from_secs(12);
/// After an analyzer has said that none leads, the others get this long to know better.
const SECOND_OPINION_WAIT: Duration = Duration::from_millis(1500);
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
    /// A token from `weir token create`, in place of a certificate; it needs --tls-ca [default: that of `weir login`]
    #[arg(long, env = "WEIR_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// It is false for a cluster that this very program has started.
    #[arg(skip = true)]
    pub uses_logins: bool,
}

/// Makes a harmless call until one analyzer answers it. Returns whether that knows of a leader.
async fn greet(analyzer: Channel, started: Instant) -> Result<bool, Status> {
    loop {
        let status =
            match AccessServiceClient::new(analyzer.clone()).get_identity(pb::GetIdentityRequest {}).await {
                Ok(identity) => return Ok(!identity.into_inner().leader.is_empty()),
                // It is of the first release, and so the only one.
                Err(status)
                    if status.code() == Code::Unimplemented
                        || status.message().ends_with("viewer may not call GetIdentity") =>
                {
                    return Ok(true);
                }
                Err(status) => status,
            };
        let patience = if is_from_analyzer(&status) { LEADER_WAIT } else { START_WAIT };
        if status.code() != Code::Unavailable || started.elapsed() > patience {
            return Err(status);
        }
        sleep(Duration::from_millis(20).max(started.elapsed() / 20)).await;
    }
}

fn is_from_analyzer(status: &Status) -> bool {
    std::error::Error::source(status).is_none() && status.code() != Code::DeadlineExceeded
}

impl Args {
    pub async fn connect(&self, server: &str) -> Result<Client, Failure> {
        Ok(client(self.channel(server).await?))
    }

    pub async fn access(&self, server: &str) -> Result<AccessServiceClient<Channel>, Failure> {
        Ok(AccessServiceClient::new(self.channel(server).await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    /// Returns the authorities that a caller without a certificate trusts.
    pub fn authorities(&self, server: &str) -> Result<String, Failure> {
        let Some(path) = self.tls.tls_ca.clone().or_else(|| Some(self.tls.tls_dir.as_ref()?.join(CA_FILE)))
        else {
            let missing = || {
                Failure::BadInput(
                    "a token is sent only over TLS; pass the fleet's ca.pem with --tls-ca".to_owned(),
                )
            };
            return logins::find(server)?.map(|login| login.authorities_pem).ok_or_else(missing);
        };
        std::fs::read_to_string(&path)
            .map_err(|error| Failure::BadInput(format!("cannot read {}: {error}", path.display())))
    }

    /// Returns the channel, and the dialer unless a token stands in for a certificate.
    fn open(&self, server: &str) -> Result<(Channel, Option<Dialer>), Failure> {
        let may_use_login = self.uses_logins && self.tls.tls_dir.is_none() && self.tls.tls_cert.is_none();
        let login =
            || may_use_login.then(|| logins::find(server)).transpose().map(|login| Some(login??.token));
        let token = self
            .token
            .clone()
            .filter(|token| !token.is_empty())
            .map_or_else(login, |token| Ok(Some(token)))?;
        if let Some(token) = token.filter(|token| !token.is_empty()) {
            let channel = Dialer::visit(server, Some(&self.authorities(server)?))?;
            return Ok((channel.with_token(&token).map_err(anyhow::Error::from)?, None));
        }
        let dialer = Dialer::new(&self.tls).map_err(anyhow::Error::from)?;
        Ok((dialer.channel_to(Role::Analyzer, server).map_err(anyhow::Error::from)?, Some(dialer)))
    }

    /// Asks all analyzers at once, so that one which hangs costs no time. A change is then sent once, to one of them.
    pub async fn channel(&self, server: &str) -> Result<Channel, Failure> {
        let ((channel, dialer), started) = (self.open(server)?, Instant::now());
        let ask = async |(index, analyzer)| (index, greet(analyzer, started).await);
        let mut answers: FuturesUnordered<_> = channel.replicas().into_iter().enumerate().map(ask).collect();
        let (mut ends, mut chosen, mut failures) = (started + 2 * LEADER_WAIT, None, Vec::new());
        while let Ok(Some((index, answer))) = timeout_at(ends, answers.next()).await {
            match answer {
                Ok(true) => {
                    chosen = Some(index);
                    break;
                }
                Ok(false) => (chosen, ends) = (Some(index), ends.min(Instant::now() + SECOND_OPINION_WAIT)),
                Err(status) => failures.push(status),
            }
        }
        if let Some(index) = chosen {
            channel.prefer(index);
            return Ok(channel.with_deadline(CHANGE_WAIT));
        }
        let status =
            failures.into_iter().max_by_key(is_from_analyzer).unwrap_or(Status::deadline_exceeded(""));
        let (cause, tls) = (weir_mesh::describe(&status), dialer.as_ref().map(|dialer| dialer.tls.as_ref()));
        let fix = match (weir_mesh::is_connection_refused(&status), tls) {
            _ if status.code() == Code::PermissionDenied => {
                return Err(Failure::Failed(format!(
                    "{cause}; use the certificate or the token of an admin or a viewer"
                )));
            }
            _ if is_from_analyzer(&status) => return Err(Failure::Failed(cause.to_owned())),
            (true, _) => "start one with `weir up`, or name it with --server or WEIR_SERVER",
            (false, Some(None)) => {
                "check --server, and if the analyzer uses TLS, pass --tls-dir or run `weir login`"
            }
            (false, _) => "check --server, that the analyzer uses TLS, and that both trust one authority",
        };
        Err(Failure::Failed(match tls.flatten().and_then(|own| own.flaw()) {
            Some(flaw) => format!("cannot connect to {server}, and {flaw}"),
            None => format!("no analyzer answers at {server}: {cause}; {fix}"),
        }))
    }
}
