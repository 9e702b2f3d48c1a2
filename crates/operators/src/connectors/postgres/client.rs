//! Connects to PostgreSQL, and tells its errors apart.

use std::time::Duration;

use anyhow::anyhow;
use tokio_postgres::{
    Client,
    config::{SslMode, TargetSessionAttrs},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Database;
use crate::{
    api::{host::Host, probe::Failure},
    connectors::tls,
};

const CONNECT_WAIT: Duration = Duration::from_secs(10);
/// These classes of SQLSTATE blame a login, a database, a schema, a statement or a right.
const ABOUT_SETTINGS: &[&str] = &["0A", "28", "3D", "3F", "42"];

/// The connection ends with this, even if the server has stopped answering.
pub struct Connection {
    pub client: Client,
    task: tokio::task::JoinHandle<()>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Failure {
        match error.as_db_error() {
            Some(said) if ABOUT_SETTINGS.iter().any(|start| said.code().code().starts_with(start)) => {
                Failure::Refused(anyhow!("{}", said.message()))
            }
            Some(said) => Failure::Passing(anyhow!("{}", said.message())),
            None => tls::classify(error.into()),
        }
    }
}

/// Quotes a name, so that it stays one whatever it holds.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Database {
    pub fn shown(&self) -> String {
        let hosts: Vec<String> = self.hosts.iter().map(|(host, port)| format!("{host}:{port}")).collect();
        format!("postgres://{}/{}", hosts.join(","), self.name.as_deref().unwrap_or_default())
    }

    /// Secrets are read each time, so that new ones take effect.
    pub fn credentials(&self, host: &Host) -> anyhow::Result<(tokio_postgres::Config, MakeRustlsConnect)> {
        let mut config = tokio_postgres::Config::new();
        for (host, port) in &self.hosts {
            config.host(host).port(*port);
        }
        config.user(host.secret(&self.username)?).application_name("weir").connect_timeout(CONNECT_WAIT);
        config.ssl_mode(if self.tls.is_some() { SslMode::Require } else { SslMode::Disable });
        if let Some(name) = &self.name {
            config.dbname(name);
        }
        if let Some(password) = &self.password {
            config.password(host.secret(password)?);
        }
        let tls = self.tls.as_ref().map_or_else(tls::trusting_nobody, |files| tls::client(files, host))?;
        Ok((config, MakeRustlsConnect::new(tls)))
    }

    pub async fn connect(&self, host: &Host, writes: bool) -> Result<Connection, Failure> {
        let (mut config, tls) = self.credentials(host)?;
        if writes {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        let (client, connection) = config.connect(tls).await.map_err(|error| match Failure::from(error) {
            // The library has no other sign of these two.
            Failure::Passing(error) => match error.root_cause().to_string().as_str() {
                "password missing" => Failure::Refused(anyhow!("the server asks for a `password`")),
                "server does not support TLS" => Failure::Refused(anyhow!(
                    "the server has no TLS; to do without, add ?sslmode=disable to the `url`"
                )),
                _ => Failure::Passing(error),
            },
            refused => refused,
        })?;
        Ok(Connection { client, task: tokio::spawn(async { drop(connection.await) }) })
    }
}
