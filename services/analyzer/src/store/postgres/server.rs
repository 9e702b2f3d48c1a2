//! Reaches a PostgreSQL server from code that is not asynchronous.

use std::{net::IpAddr, path::PathBuf, sync::LazyLock, time::Duration};

use anyhow::{Context, anyhow};
use tokio::{runtime::Runtime, task::AbortHandle};
use tokio_postgres::{
    Client, Config,
    config::{Host, SslMode},
    error::SqlState,
};
use tokio_postgres_rustls::MakeRustlsConnect;
use weir_mesh::Usage;

/// Connections have a thread of their own, so that an analyzer that is busy still renews its lease.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build());

pub struct Server {
    config: Config,
    tls: MakeRustlsConnect,
}

pub(super) struct Session {
    pub client: Client,
    connection: AbortHandle,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

pub(super) fn wait<T>(patience: Duration, answer: impl Future<Output = T>) -> anyhow::Result<T> {
    let runtime = RUNTIME.as_ref().map_err(|error| anyhow!("cannot start a thread: {error}"))?;
    let answer = tokio::task::block_in_place(|| {
        runtime.block_on(async { tokio::time::timeout(patience, answer).await })
    });
    answer.map_err(|_| anyhow!("PostgreSQL gave no answer within {patience:?}"))
}

fn is_local(host: &Host) -> bool {
    let Host::Tcp(name) = host else { return true };
    name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Server {
    /// No error quotes the URL, since it may hold a password.
    pub fn parse(url: &str) -> Result<Server, Usage> {
        let unusable =
            |why: String| Usage(format!("--store: {why}; write it as postgres://USER@HOST:PORT/DATABASE"));
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(unusable("this is no URL of a PostgreSQL server".to_owned()));
        }
        // The driver leaves checking certificates to its caller, and so knows neither setting for it.
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (own, others): (Vec<_>, Vec<_>) = query
            .split('&')
            .partition(|pair| pair.starts_with("sslmode=") || pair.starts_with("sslrootcert="));
        let setting = |name: &str| {
            let mut pairs = own.iter().flat_map(|pair| form_urlencoded::parse(pair.as_bytes()));
            pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
        };
        let rest = format!("{base}?{}", others.join("&"));
        let mut config: Config =
            rest.parse().map_err(|error| unusable(format!("{:#}", anyhow::Error::from(error))))?;
        config.ssl_mode(match setting("sslmode").as_deref() {
            Some("disable") => SslMode::Disable,
            None | Some("allow" | "prefer") if config.get_hosts().iter().all(is_local) => SslMode::Disable,
            None | Some("allow" | "prefer" | "require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => {
                return Err(Usage("--store: `sslmode` is unknown; use verify-full or disable".to_owned()));
            }
        });
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if config.get_application_name().is_none() {
            config.application_name("weir");
        }
        let authorities = setting("sslrootcert").filter(|path| path != "system").map(PathBuf::from);
        let tls = weir_mesh::tls::to_other_server(authorities.as_deref());
        Ok(Server {
            config,
            tls: MakeRustlsConnect::new(tls.map_err(|error| Usage(format!("--store: {error:#}")))?),
        })
    }

    pub(super) fn connect(&self, patience: Duration) -> anyhow::Result<Session> {
        let open = async {
            let (client, connection) = self.config.connect(self.tls.clone()).await?;
            let session = Session { client, connection: tokio::spawn(connection).abort_handle() };
            // The server must not hold locks for an analyzer that has stopped waiting, or has gone.
            let millis = 2 * patience.as_millis();
            let settings = format!(
                "SET search_path = weir; SET statement_timeout = {millis}; SET idle_in_transaction_session_timeout = {millis}"
            );
            session.client.batch_execute(&settings).await.map(|()| session)
        };
        wait(patience, open)?.context("cannot connect to PostgreSQL")
    }

    /// Returns whether the server has refused for a reason that waiting does not mend.
    pub fn is_misconfigured(error: &anyhow::Error) -> bool {
        let lasting = [
            SqlState::INVALID_PASSWORD,
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
            SqlState::INVALID_CATALOG_NAME,
            SqlState::INSUFFICIENT_PRIVILEGE,
        ];
        let code = error.downcast_ref().and_then(tokio_postgres::Error::code);
        error.is::<Usage>() || code.is_some_and(|code| lasting.contains(code))
    }
}
