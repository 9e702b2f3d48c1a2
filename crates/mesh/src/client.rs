//! The stack under every outgoing call: trace context, a deadline, keepalive, and reconnection.

use std::{
    error::Error,
    io,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::Instant,
};
use tokio_util::either::Either;
use tonic::{Status, body::Body, transport::Endpoint};
use tower::{Service, ServiceExt};

use crate::{
    Backoff, FRAME_BYTES, Proxy, WINDOW_BYTES,
    settings::{KEEPALIVE, Usage},
    telemetry::Call,
    tls::{self, Credentials, TlsArgs, access::Role},
};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);
const CONNECT_WAIT: Duration = Duration::from_secs(5);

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

/// A lazy connection for generated clients. Its server need not be up yet.
#[derive(Clone, Debug)]
pub struct Channel {
    transport: tonic::transport::Channel,
    server: http::Uri,
    deadline: Duration,
    streaming: bool,
}

impl Dialer {
    pub fn new(args: &TlsArgs) -> Result<Dialer, Usage> {
        Ok(Dialer { tls: args.credentials()?, insecure: args.insecure, ..Dialer::default() })
    }

    /// To one of the four services. `address` is `HOST:PORT`, with or without a scheme.
    pub fn channel(&self, address: &str) -> Result<Channel, Usage> {
        self.channel_to(Role::Service, address)
    }

    pub fn channel_to(&self, role: Role, address: &str) -> Result<Channel, Usage> {
        if address.starts_with("https://") && self.tls.is_none() {
            return Err(Usage(format!("{address} needs a certificate; pass --tls-dir")));
        }
        self.open(address, self.tls.clone().map_or(Security::Plaintext, |own| Security::Mutual(own, role)))
    }

    /// To a service, over TLS but without a certificate. Without authorities, anyone may be answering.
    pub fn visit(address: &str, authorities_pem: Option<&str>) -> anyhow::Result<Channel> {
        Ok(Dialer::default().open(address, Security::Visitor(tls::visitor(authorities_pem)?))?)
    }

    fn open(&self, address: &str, security: Security) -> Result<Channel, Usage> {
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
        let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
        let local = host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
        if !local && !self.insecure && matches!(security, Security::Plaintext) {
            return Err(Usage(format!(
                "{address} is beyond loopback, and the call would be plaintext; pass --tls-dir, or --insecure to allow that"
            )));
        }
        let connector = Arc::new(Connector {
            authority,
            host: host.to_owned(),
            security,
            proxy: self.proxy.clone(),
            schedule: Mutex::new((Backoff::default(), Instant::now())),
        });
        let transport =
            endpoint.connect_with_connector_lazy(tower::service_fn(move |_| connector.clone().connect()));
        Ok(Channel {
            transport,
            server: endpoint.uri().clone(),
            deadline: DEFAULT_DEADLINE,
            streaming: false,
        })
    }
}

struct Connector {
    authority: String,
    host: String,
    security: Security,
    proxy: Option<Proxy>,
    /// With the earliest time of the next attempt.
    schedule: Mutex<(Backoff, Instant)>,
}

impl Connector {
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
        let first_hop = self.proxy.as_ref().map_or(&self.authority, |proxy| &proxy.address);
        let stream = TcpStream::connect(first_hop).await?;
        stream.set_nodelay(true)?;
        Ok(match &self.proxy {
            None => Either::Left(stream),
            Some(proxy) => {
                Either::Right(proxy.tunnel(stream, &self.authority).await.map_err(io::Error::other)?)
            }
        })
    }
}

impl Channel {
    /// The same connection, with another deadline on each call.
    pub fn with_deadline(&self, deadline: Duration) -> Channel {
        Channel { deadline, ..self.clone() }
    }

    /// The same connection, for calls that stay open: the deadline bounds only their opening.
    pub fn for_streams(&self) -> Channel {
        Channel { streaming: true, ..self.clone() }
    }
}

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Self::Response, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        // The wait for the transport happens inside the call, where the deadline covers it.
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        let Channel { transport, server, deadline, streaming } = self.clone();
        let call = Call::outgoing(&mut request, &server);
        // The header takes eight digits at most.
        if !streaming && let Ok(value) = format!("{}m", deadline.as_millis().min(99_999_999)).parse() {
            request.headers_mut().insert("grpc-timeout", value);
        }
        Box::pin(async move {
            let late = || Status::deadline_exceeded(format!("no answer within {deadline:?}"));
            let expires = Instant::now() + deadline;
            let outcome = match tokio::time::timeout_at(expires, transport.oneshot(request)).await {
                Ok(Ok(response)) => Ok(response),
                Ok(Err(error)) if Instant::now() < expires => {
                    let mut status =
                        Status::unavailable(format!("the connection failed: {}", root_cause(&error)));
                    status.set_source(Arc::new(error));
                    Err(status)
                }
                _ => Err(late()),
            };
            call.conclude(&outcome);
            outcome
        })
    }
}

/// Whether a call failed because nothing listens at the address.
pub fn is_connection_refused(status: &Status) -> bool {
    let mut causes = std::iter::successors(status.source(), |cause| (*cause).source());
    causes.any(|cause| cause.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::ConnectionRefused))
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}

/// A status as a person should read it.
pub fn describe(status: &Status) -> &str {
    if status.message().is_empty() { status.code().description() } else { status.message() }
}

#[cfg(test)]
mod tests {
    use weir_proto::v1::{TuneRequest, tuner_service_client::TunerServiceClient};

    use super::*;

    #[tokio::test]
    async fn a_server_that_never_answers_meets_the_deadline() {
        let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let channel = Dialer::default().channel(&silent.local_addr().unwrap().to_string()).unwrap();
        let mut client = TunerServiceClient::new(channel.with_deadline(Duration::from_millis(50)));
        let status = client.tune(TuneRequest::default()).await.unwrap_err();
        assert_eq!(status.code(), tonic::Code::DeadlineExceeded, "{status}");
    }

    #[tokio::test]
    async fn plaintext_stays_on_loopback_unless_allowed() {
        // Channels are lazy, so nothing is dialled here.
        assert!(Dialer::default().channel("gateway.invalid:7700").unwrap_err().0.contains("--insecure"));
        assert!(Dialer { insecure: true, ..Dialer::default() }.channel("gateway.invalid:7700").is_ok());
        assert!(Dialer::default().channel("http://[::1]:7700").is_ok());
        assert!(Dialer::default().channel("localhost").unwrap_err().0.contains("HOST:PORT"));
    }
}
