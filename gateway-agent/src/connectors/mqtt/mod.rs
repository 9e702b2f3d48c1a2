//! MQTT sources and sinks. Each has a connection of its own, which it makes again for as long as it runs.

mod session;
mod sink;
mod source;

use std::{sync::Arc, time::Duration};

use weir_mesh::{Backoff, Shutdown};
use weir_model::catalog::Broker;

use super::tls;
use crate::{background::Notice, host::Host, logic::Blueprint};
pub use sink::publish;
pub use source::subscribe;

/// A connection that lasted this long was no failed attempt.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);

pub struct Credentials {
    login: Option<(String, String)>,
    tls: Option<rustls::ClientConfig>,
}

impl Credentials {
    pub fn read(broker: &Broker, host: &Host) -> anyhow::Result<Credentials> {
        let [username, password] = [&broker.username, &broker.password]
            .map(|secret| secret.as_ref().map(|secret| host.secret(secret)).transpose());
        let password = password?.unwrap_or_default();
        let tls = broker.tls.as_ref().map(|files| tls::client(files, host)).transpose()?;
        Ok(Credentials { login: username?.map(|username| (username, password)), tls })
    }
}

pub struct Dialer {
    broker: Broker,
    client_id: String,
    host: Arc<Host>,
    backoff: Backoff,
    dialled_at: tokio::time::Instant,
}

impl Dialer {
    pub fn new(broker: &Broker, blueprint: &Blueprint, host: &Arc<Host>) -> Dialer {
        // The same after a restart, and within the 23 letters and digits that every broker takes.
        let own = || format!("weir{}{:07x}", blueprint.uid, crc32fast::hash(blueprint.name.as_bytes()) >> 4);
        Dialer {
            broker: broker.clone(),
            client_id: broker.client_id.clone().unwrap_or_else(own),
            host: host.clone(),
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(5)),
            dialled_at: tokio::time::Instant::now(),
        }
    }

    /// Secrets are read each time, so that new ones take effect.
    fn dial(&mut self, lasting: bool) -> anyhow::Result<(session::Client, session::Connection)> {
        self.dialled_at = tokio::time::Instant::now();
        Ok(session::open(
            &self.broker,
            &self.client_id,
            Credentials::read(&self.broker, &self.host)?,
            lasting,
        ))
    }

    async fn rest_after(&mut self, failure: anyhow::Error, notice: &Notice, stop: &Shutdown) {
        notice.trouble(format!("cannot use {}, and trying again: {failure:#}", self.broker.url));
        if self.dialled_at.elapsed() > HEALTHY_AFTER {
            self.backoff.reset();
        }
        stop.run_until_cancelled(tokio::time::sleep(self.backoff.next_wait())).await;
    }
}
