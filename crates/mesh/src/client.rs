//! Opens connections: plain or secured, directly or through a proxy or a relay.

use std::{io, sync::Arc, time::Duration};

use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream},
    net::TcpStream,
    time::Instant,
};
use tokio_util::either::Either;
use tonic::transport::Endpoint;

use crate::{
    Backoff, Channel, FRAME_BYTES, Proxy, WINDOW_BYTES,
    settings::{KEEPALIVE, Usage},
    tls::{self, Credentials, Role, TlsArgs},
};

const CONNECT_WAIT: Duration = Duration::from_secs(5);
const MOST_ADDRESSES: usize = 16;

/// Makes channels.
#[derive(Clone, Debug, Default)]
pub struct Dialer {
    pub tls: Option<Arc<Credentials>>,
    /// Allows plaintext beyond loopback.
    pub insecure: bool,
    pub proxy: Option<Proxy>,
    /// After how long a silent connection is probed. Default: [`KEEPALIVE`].
    pub keepalive: Option<Duration>,
}

#[derive(Clone)]
enum Security {
    Plaintext,
    /// With the role that must answer.
    Mutual(Arc<Credentials>, Role),
    Visitor(Arc<rustls::ClientConfig>),
}

/// An address without its scheme.
pub fn authority_of(address: &str) -> &str {
    address
        .strip_prefix("https://")
        .or(address.strip_prefix("http://"))
        .unwrap_or(address)
        .trim_end_matches('/')
}

/// Splits a list of addresses that has commas between them.
pub fn addresses(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|address| !address.is_empty())
}

impl Dialer {
    pub fn new(args: &TlsArgs) -> Result<Dialer, Usage> {
        Ok(Dialer { tls: args.credentials()?, insecure: args.insecure, ..Dialer::default() })
    }

    /// To any of the four services. See [`Dialer::channel_to`].
    pub fn channel(&self, list: &str) -> Result<Channel, Usage> {
        self.channel_to(Role::Service, list)
    }

    /// `list` has the addresses of one or more replicas. Each is `HOST:PORT`, with or without a scheme.
    pub fn channel_to(&self, role: Role, list: &str) -> Result<Channel, Usage> {
        if let Some(address) = addresses(list).find(|own| own.starts_with("https://") && self.tls.is_none()) {
            return Err(Usage(format!("{address} needs a certificate; pass --tls-dir")));
        }
        self.open(list, self.security(role))
    }

    /// To whoever is at the other end of `stream`. The channel is of no use once that has ended.
    pub fn channel_over(&self, role: Role, stream: DuplexStream) -> Result<Channel, Usage> {
        let connector = self.connector("localhost:1", self.security(role))?;
        Ok(Channel::new(vec![Connector { stream: Some(Mutex::new(Some(stream))), ..connector }]))
    }

    /// To an analyzer, over TLS but without a certificate. Without authorities, anyone may be answering.
    pub fn visit(list: &str, authorities_pem: Option<&str>) -> anyhow::Result<Channel> {
        Ok(Dialer::default().open(list, Security::Visitor(tls::visitor(authorities_pem)?))?)
    }

    fn security(&self, role: Role) -> Security {
        self.tls.clone().map_or(Security::Plaintext, |own| Security::Mutual(own, role))
    }

    fn open(&self, list: &str, security: Security) -> Result<Channel, Usage> {
        if !(1..=MOST_ADDRESSES).contains(&addresses(list).count()) {
            let fix = format!("write 1 to {MOST_ADDRESSES} as HOST:PORT, with commas between them");
            return Err(Usage(format!("`{list:.200}` is not an address; {fix}")));
        }
        let connectors = addresses(list).map(|address| self.connector(address, security.clone()));
        Ok(Channel::new(connectors.collect::<Result<_, _>>()?))
    }

    fn connector(&self, address: &str, security: Security) -> Result<Connector, Usage> {
        let authority = authority_of(address).to_owned();
        let endpoint = Endpoint::from_shared(format!("http://{authority}"))
            .ok()
            .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
            .ok_or_else(|| Usage(format!("`{address}` is not an address; write it as HOST:PORT")))?
            .http2_keep_alive_interval(self.keepalive.unwrap_or(KEEPALIVE))
            .keep_alive_timeout(KEEPALIVE)
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);
        let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let local = host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
        if !local && !self.insecure && matches!(security, Security::Plaintext) {
            return Err(Usage(format!(
                "{address} is beyond loopback, and the call would be plaintext; pass --tls-dir, or --insecure to allow that"
            )));
        }
        let (proxy, schedule) = (self.proxy.clone(), Mutex::new((Backoff::default(), Instant::now())));
        Ok(Connector { endpoint, authority, host, security, proxy, stream: None, schedule })
    }
}

/// It makes the connections to one address.
pub(crate) struct Connector {
    pub endpoint: Endpoint,
    pub authority: String,
    host: String,
    security: Security,
    proxy: Option<Proxy>,
    /// If there is one, it takes the place of a socket, once.
    stream: Option<Mutex<Option<DuplexStream>>>,
    /// With the earliest time of the next attempt.
    schedule: Mutex<(Backoff, Instant)>,
}

impl Connector {
    /// The transport connects at its first call, and again whenever its connection has ended.
    pub fn transport(self: &Arc<Self>) -> tonic::transport::Channel {
        let own = self.clone();
        self.endpoint.connect_with_connector_lazy(tower::service_fn(move |_| own.clone().connect()))
    }

    async fn connect(self: Arc<Self>) -> io::Result<TokioIo<impl AsyncRead + AsyncWrite + use<>>> {
        let not_before = self.schedule.lock().1;
        tokio::time::sleep_until(not_before).await;
        let open = async {
            let socket = self.open().await?;
            io::Result::Ok(match &self.security {
                Security::Plaintext => Either::Left(socket),
                Security::Mutual(own, role) => Either::Right(Either::Left(Box::new(
                    tls::connect(socket, &self.host, own.clone(), role).await?,
                ))),
                Security::Visitor(client) => Either::Right(Either::Right(Box::new(
                    tls::visit(socket, &self.host, client.clone()).await?,
                ))),
            })
        };
        let outcome = tokio::time::timeout(CONNECT_WAIT, open).await.unwrap_or_else(|late| Err(late.into()));
        let (backoff, not_before) = &mut *self.schedule.lock();
        match &outcome {
            Ok(_) => backoff.reset(),
            Err(_) => *not_before = Instant::now() + backoff.next_wait(),
        }
        outcome.map(TokioIo::new)
    }

    async fn open(&self) -> io::Result<impl AsyncRead + AsyncWrite + Unpin + use<>> {
        if let Some(stream) = &self.stream {
            return stream.lock().take().map(Either::Right).ok_or(io::ErrorKind::NotConnected.into());
        }
        let first_hop = self.proxy.as_ref().map_or(&self.authority, |proxy| &proxy.address);
        let stream = TcpStream::connect(first_hop).await?;
        stream.set_nodelay(true)?;
        Ok(Either::Left(match &self.proxy {
            None => Either::Left(stream),
            Some(proxy) => {
                Either::Right(proxy.tunnel(stream, &self.authority).await.map_err(io::Error::other)?)
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn plaintext_stays_on_loopback_unless_allowed() {
        // Channels are lazy, so nothing is dialled here.
        assert!(
            Dialer::default().channel("[::1]:1, gateway.invalid:7700").unwrap_err().0.contains("--insecure")
        );
        assert!(Dialer { insecure: true, ..Dialer::default() }.channel("gateway.invalid:7700").is_ok());
        assert!(Dialer::default().channel("http://[::1]:7700,").is_ok());
        for list in ["localhost", "", " , "] {
            assert!(Dialer::default().channel(list).unwrap_err().0.contains("HOST:PORT"));
        }
    }
}
