//! MQTT sources and sinks. Each has its own connection, and reconnects for as long as it runs.

mod packets;
mod session;
pub mod sink;
pub mod source;

use std::{sync::Arc, time::Duration};

use packets::SessionTerms;
use session::Connection;
use weir_mesh::{Backoff, Shutdown};
use weir_model::catalog::Broker;

use super::tls;
use crate::api::{
    OperatorSpec,
    background::{JobStatus, runtime},
    host::Host,
};

/// A connection that lasted this long does not count as a failed attempt.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);
/// A worker that is being deleted waits this long for a broker that is away.
const ENDING_WAIT: Duration = Duration::from_secs(4);

pub struct Credentials {
    login: Option<(String, String)>,
    tls: Option<rustls::ClientConfig>,
}

impl Credentials {
    pub fn read(broker: &Broker, host: &Host) -> anyhow::Result<Credentials> {
        let login = host.login(&broker.username, &broker.password)?;
        let tls = broker.tls.as_ref().map(|files| tls::client(files, host)).transpose()?;
        Ok(Credentials { login, tls })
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
    pub fn of(broker: &Broker, spec: &OperatorSpec, host: &Arc<Host>) -> Dialer {
        Dialer {
            broker: broker.clone(),
            client_id: broker.client_id(&spec.uid, &spec.name),
            host: host.clone(),
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(5)),
            dialled_at: tokio::time::Instant::now(),
        }
    }

    /// Secrets are read each time, so that new ones take effect.
    async fn dial(&mut self, lasting: bool) -> anyhow::Result<(Connection, SessionTerms)> {
        self.dialled_at = tokio::time::Instant::now();
        let credentials = Credentials::read(&self.broker, &self.host)?;
        Connection::open(&self.broker, &self.client_id, credentials, lasting).await
    }

    /// Makes the broker forget the subscriptions and the queue of a source that is gone for good.
    pub fn end_session(mut self) {
        let end = async {
            self.dial(false).await?.0.leave().await;
            anyhow::Ok(())
        };
        let ended = runtime()
            .and_then(|runtime| runtime.block_on(async { tokio::time::timeout(ENDING_WAIT, end).await? }));
        if let Err(error) = ended {
            tracing::warn!("the session of {} stays at {}: {error:#}", self.client_id, self.broker.url);
        }
    }

    async fn rest_after(&mut self, failure: anyhow::Error, notice: &JobStatus, stop: &Shutdown) {
        notice.trouble(format!("cannot use {}, and trying again: {failure:#}", self.broker.url));
        if self.dialled_at.elapsed() > HEALTHY_AFTER {
            self.backoff.reset();
        }
        stop.run_until_cancelled(tokio::time::sleep(self.backoff.next_wait())).await;
    }
}

const LONGEST_TOPIC: usize = 1024;

/// Returns whether a broker accepts this text as a topic to publish to.
fn is_topic(text: &str) -> bool {
    (1..=LONGEST_TOPIC).contains(&text.len()) && !text.contains(|c: char| c.is_control() || "+#".contains(c))
}
