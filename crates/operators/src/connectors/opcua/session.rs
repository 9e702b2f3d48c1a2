//! Opens a session. The library then keeps it alive, and reconnects it when the link has been cut.

use std::{fs, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use futures_util::StreamExt;
use opcua_client::{Client, ClientBuilder, IdentityToken, Session, SessionPollResult};
use opcua_crypto::{CertificateStore, PrivateKey, SecurityPolicy, X509};
use opcua_types::{EndpointDescription, Error, MessageSecurityMode, StatusCode, UserTokenType};
use tempfile::TempDir;
use tokio::{sync::watch, task::JoinHandle};
use weir_model::catalog::{Tls, network::host_and_port};

use super::{Server, trust};
use crate::api::{
    host::Host,
    probe::{self, Failure, within},
};

/// The server keeps a session, and its subscription with what that has queued, for this long after a link is cut.
pub const LASTS: Duration = Duration::from_secs(600);
pub const REQUEST_SECONDS: u64 = 10;
const LARGEST_MESSAGE: usize = 16 << 20;
const LARGEST_VALUE: usize = 1 << 20;

pub fn status_name(status: StatusCode) -> String {
    status.sub_code().name().to_owned()
}

/// These are about the login or the certificates, so trying again with the same ones is of no use.
fn is_refusal(status: StatusCode) -> bool {
    let name = status_name(status);
    ["BadUser", "BadIdentityToken", "BadCertificate", "BadSecurity"]
        .iter()
        .any(|start| name.starts_with(start))
}

impl From<StatusCode> for Failure {
    fn from(status: StatusCode) -> Failure {
        let cause =
            anyhow!("{} ({})", status.sub_code().description().trim_end_matches('.'), status_name(status));
        if is_refusal(status) { Failure::Refused(cause) } else { Failure::Passing(cause) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        error.status().into()
    }
}

pub struct Connection {
    pub session: Arc<Session>,
    /// The error says why the link is down. The sender is gone once the session cannot go on.
    link: watch::Receiver<Result<(), StatusCode>>,
    driver: JoinHandle<()>,
    _certificates: TempDir,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Connection {
    /// Waits until the link is up, and tells `on_down` meanwhile why it is not.
    pub async fn until_up(&self, on_down: impl Fn(StatusCode) -> Result<(), Failure>) -> Result<(), Failure> {
        let mut link = self.link.clone();
        loop {
            let (has_ended, state) = (link.has_changed().is_err(), *link.borrow_and_update());
            match state {
                _ if has_ended => return Err(state.err().unwrap_or(StatusCode::BadConnectionClosed).into()),
                Ok(()) => return Ok(()),
                Err(StatusCode::BadNotConnected) => {}
                Err(status) => on_down(status)?,
            }
            let _ = link.changed().await;
        }
    }

    /// Frees the session at the server, which may have few. Its subscription stays for another to take over.
    pub async fn leave(self) {
        let _ = tokio::time::timeout(
            Duration::from_secs(1),
            self.session.disconnect_without_delete_subscriptions(),
        )
        .await;
    }
}

impl Server {
    fn host_and_port(&self) -> (String, u16) {
        self.url.split('/').nth(2).and_then(|authority| host_and_port(authority, 0)).unwrap_or_default()
    }

    /// The library reads certificates only from a directory of its own. The key stays where it is.
    pub(super) fn client(&self, host: &Host) -> anyhow::Result<(Client, IdentityToken, TempDir)> {
        // A worker's own directory is removed with its deployment, even after a crash.
        let place = if host.scratch.is_dir() { host.scratch.clone() } else { std::env::temp_dir() };
        let directory = tempfile::Builder::new().prefix("opcua").tempdir_in(place)?;
        let mut builder = ClientBuilder::new()
            .application_name("Weir")
            .application_uri("urn:weir")
            .product_uri("urn:weir")
            .session_name("Weir")
            .pki_dir(directory.path())
            // `trust::check` verifies the server's certificate, and the library then accepts no other.
            .verify_server_certs(false)
            // The library's remedy for a wrong clock would shift every source time. A long life bears some skew.
            .channel_lifetime(3_600_000)
            .recreate_subscriptions(false)
            .session_timeout(LASTS.as_millis() as u32)
            .session_retry_limit(-1)
            .session_retry_initial(Duration::from_millis(200))
            .session_retry_max(Duration::from_secs(3))
            .keep_alive_interval(Duration::from_secs(5))
            .max_failed_keep_alive_count(2)
            .request_timeout(Duration::from_secs(REQUEST_SECONDS))
            .max_message_size(LARGEST_MESSAGE)
            .max_chunk_count(0)
            .max_array_length(LARGEST_VALUE)
            .max_string_length(LARGEST_VALUE)
            .max_byte_string_length(LARGEST_VALUE);
        if let Some(Tls { identity: Some((cert, key)), ca }) = &self.tls {
            ca.iter().try_for_each(|ca| trust::certificates(ca, host).map(drop))?;
            let (own, path) =
                (trust::certificates(cert, host)?.swap_remove(0), directory.path().join("own.der"));
            let uri = trust::application_uri(&own)
                .with_context(|| format!("{cert} has no URI among its alternative names"))?;
            PrivateKey::from_pem(&host.read_secret_file(key)?)
                .ok()
                .with_context(|| format!("{key} is not a PEM key for RSA without a passphrase"))?;
            fs::write(&path, own)?;
            builder =
                builder.application_uri(uri).certificate_path(path).private_key_path(host.secret_file(key)?);
        }
        let login = host.login(&self.username, &self.password)?;
        let token = login.map_or(IdentityToken::Anonymous, |(name, password)| {
            IdentityToken::new_user_name(name, password)
        });
        Ok((builder.client().map_err(|faults| anyhow!(faults.join("; ")))?, token, directory))
    }

    fn choose(&self, offered: Vec<EndpointDescription>) -> anyhow::Result<EndpointDescription> {
        let (mode, missing) = match (&self.tls, self.is_encrypted) {
            (None, _) => (MessageSecurityMode::None, "it takes only secure sessions; set `tls`"),
            (_, false) => (MessageSecurityMode::Sign, "it offers no signed session with a current policy"),
            (_, true) => {
                (MessageSecurityMode::SignAndEncrypt, "it offers no encrypted session with a current policy")
            }
        };
        let fits = |own: &EndpointDescription| {
            let policy = SecurityPolicy::from_uri(own.security_policy_uri.as_ref());
            own.security_mode == mode && policy.is_supported() && !policy.is_deprecated()
        };
        let best = offered.into_iter().filter(fits).max_by_key(|own| own.security_level).context(missing)?;
        let (login, missing) = match self.username {
            Some(_) => (UserTokenType::UserName, "it takes no `username`"),
            None => (UserTokenType::Anonymous, "it asks for a `username` and a `password`"),
        };
        anyhow::ensure!(
            best.user_identity_tokens.iter().flatten().any(|policy| policy.token_type == login),
            missing
        );
        // A server often calls itself by a name that only its own network knows.
        Ok(EndpointDescription { endpoint_url: self.url.as_str().into(), ..best })
    }

    pub async fn connect(&self, host: &Host) -> Result<Connection, Failure> {
        within(2 * REQUEST_SECONDS, self.open(host)).await
    }

    async fn open(&self, host: &Host) -> Result<Connection, Failure> {
        let ((mut client, token, directory), (name, port)) = (self.client(host)?, self.host_and_port());
        // The session's client tries again without end, and so would never tell of a failure here.
        let asker = ClientBuilder::new()
            .application_name("Weir")
            .application_uri("urn:weir")
            .pki_dir(directory.path());
        let asker = asker.session_retry_limit(0).client().map_err(|faults| anyhow!(faults.join("; ")))?;
        let offered = match asker.get_server_endpoints_from_url(self.url.as_str()).await {
            Ok(offered) => offered,
            // The library does not say why it could not connect.
            Err(error) => return Err(probe::dial(&name, port).await.err().unwrap_or(error.into())),
        };
        let endpoint = self.choose(offered).map_err(Failure::Refused)?;
        if let Some(ca) = self.tls.as_ref().and_then(|tls| tls.ca.as_ref()) {
            let own =
                trust::check(endpoint.server_certificate.as_ref(), &trust::certificates(ca, host)?, &name)
                    .map_err(Failure::Refused)?;
            let name = CertificateStore::cert_file_name(&X509::from_der(own).map_err(anyhow::Error::from)?);
            fs::write(client.certificate_store().read().trusted_certs_dir().join(name), own)
                .map_err(anyhow::Error::from)?;
        }
        let (session, events) = client.connect_to_endpoint_directly(endpoint, token)?;
        let (state, link) = watch::channel(Err(StatusCode::BadNotConnected));
        let driver = tokio::spawn(async move {
            let mut events = pin!(events.enter());
            // The library sets no limit on an attempt to connect to a server that hangs.
            while let Ok(Some(Ok(event))) =
                tokio::time::timeout(Duration::from_secs(4 * REQUEST_SECONDS), events.next()).await
            {
                match event {
                    SessionPollResult::Reconnected(_) => _ = state.send_replace(Ok(())),
                    SessionPollResult::ConnectionLost(_) => {
                        _ = state.send_replace(Err(StatusCode::BadConnectionClosed))
                    }
                    SessionPollResult::ReconnectFailed(status) => {
                        let _ = state.send_replace(Err(status));
                        // A password or a certificate may have been replaced.
                        if is_refusal(status) {
                            return;
                        }
                    }
                    _ => {}
                }
            }
        });
        let connection = Connection { session, link, driver, _certificates: directory };
        connection.until_up(|status| Err(status.into())).await?;
        Ok(connection)
    }
}
