//! The stack under every server: health, reflection, metrics, keepalive, and draining.

use std::{convert::Infallible, io::Write, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{Router, response::IntoResponse, routing::get};
use futures_util::{FutureExt, Stream, StreamExt, future};
use tonic::{
    body::Body,
    server::NamedService,
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::{Service, ServiceExt};
use weir_proto::v1::revocation_service_server::{self, RevocationServiceServer};

use crate::{
    Dialer, FRAME_BYTES, Shutdown, WINDOW_BYTES,
    gate::{Front, Gate, Guard, Handler},
    revocation::Revocations,
    settings::{KEEPALIVE, Usage},
    telemetry::metrics::Readings,
    tls::{self, Credentials, Role, TlsArgs},
};

/// Starts the one line that a program prints to standard output. Its address follows.
pub const READY_PREFIX: &str = "listening on ";
const HEALTH: &str = "grpc.health.v1.Health";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// For callers that set no deadline.
const LONGEST_CALL: Duration = Duration::from_secs(3600);
/// How long calls in flight may take to finish after a signal.
const DRAIN_WAIT: Duration = Duration::from_secs(10);
const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);
/// Probes are most of what an idle gateway sends, and some clouds' NATs forget a connection after four minutes.
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(220);
const MOST_HANDSHAKES: usize = 512;
const MOST_CALLS_ON_A_CONNECTION: u32 = 1024;

/// Flags that every server takes.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ServeArgs {
    #[command(flatten)]
    pub tls: TlsArgs,
    /// After how long a silent connection is probed; it ends 5 s later. Shorten it behind a NAT that forgets sooner [default: 220s]
    #[arg(long, value_name = "DURATION", env = "WEIR_KEEPALIVE", value_parser = weir_model::units::parse_duration)]
    pub keepalive: Option<Duration>,
    /// Stop when standard input closes
    #[arg(long, hide = true)]
    pub supervised: bool,
}

impl ServeArgs {
    pub fn keepalive(&self) -> Duration {
        self.keepalive.unwrap_or(DEFAULT_KEEPALIVE).clamp(Duration::from_secs(1), Duration::from_secs(3600))
    }

    /// `service` is the one that this program is.
    pub fn dialer(&self, service: Role) -> Result<Dialer, Usage> {
        let dialer = Dialer { keepalive: Some(self.keepalive()), ..Dialer::new(&self.tls)? };
        match dialer.tls.as_ref().map(|own| &own.role).filter(|role| !role.can_be(&service)) {
            Some(role) => Err(Usage(format!(
                "its certificate is that of {role}; issue one for the role `{}`",
                service.word()
            ))),
            None => Ok(dialer),
        }
    }

    pub async fn bind(&self, address: &str, service: Role) -> anyhow::Result<Listener> {
        Listener::bind(address, &self.dialer(service)?).await
    }
}

pub struct Listener {
    pub address: SocketAddr,
    socket: tokio::net::TcpListener,
    pub tls: Option<Arc<Credentials>>,
    front: Option<Front>,
    keepalive: Duration,
    guard: Guard,
    pages: Router,
    read: Arc<dyn Fn(&mut Readings) + Send + Sync>,
}

/// Handshakes go on side by side, so that one who says nothing holds up nobody.
fn secure(
    sockets: TcpIncoming,
    credentials: Arc<Credentials>,
    takes_visitors: bool,
) -> impl Stream<Item = std::io::Result<tls::Secured>> {
    let greet = move |socket: std::io::Result<tokio::net::TcpStream>| {
        let credentials = credentials.clone();
        async move {
            let socket = match socket {
                Ok(socket) => socket,
                Err(error) => return Some(Err(error)),
            };
            let from = socket.peer_addr().ok()?;
            let secured =
                tokio::time::timeout(HANDSHAKE_WAIT, tls::accept(socket, credentials, takes_visitors))
                    .await
                    .ok()?;
            secured.inspect_err(|error| log_refusal(from, error)).ok().map(Ok)
        }
    };
    sockets.map(greet).buffer_unordered(MOST_HANDSHAKES).filter_map(future::ready)
}

/// Strangers must not be able to fill the log, and a probe of the port is no news.
fn log_refusal(from: SocketAddr, error: &std::io::Error) {
    static LOGGED_AT: parking_lot::Mutex<Option<std::time::Instant>> = parking_lot::Mutex::new(None);
    let mut logged_at = LOGGED_AT.lock();
    if error.kind() == std::io::ErrorKind::InvalidData && logged_at.is_none_or(|at| at.elapsed() > KEEPALIVE)
    {
        *logged_at = Some(std::time::Instant::now());
        tracing::warn!("refused a connection from {from}: {error}");
    }
}

impl Listener {
    /// As secure as the calls that `dialer` makes.
    pub async fn bind(address: &str, dialer: &Dialer) -> anyhow::Result<Listener> {
        let resolved: Vec<SocketAddr> = tokio::net::lookup_host(address)
            .await
            .map_err(|error| Usage(format!("cannot listen on `{address}`: {error}; write it as HOST:PORT")))?
            .collect();
        if dialer.tls.is_none()
            && !dialer.insecure
            && resolved.iter().any(|address| !address.ip().is_loopback())
        {
            let risk = "is beyond loopback, where anyone could call it in plaintext; pass --tls-dir, or --insecure to allow that";
            return Err(Usage(format!("{address} {risk}")).into());
        }
        let socket = tokio::net::TcpListener::bind(&resolved[..])
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        dialer.tls.iter().flat_map(|own| own.flaw()).for_each(|flaw| tracing::warn!("{flaw}"));
        let guard = match (&dialer.tls, dialer.insecure) {
            (Some(_), _) => Guard::Certificates,
            (None, false) => Guard::Loopback,
            (None, true) => Guard::Nothing,
        };
        let (address, tls) = (socket.local_addr()?, dialer.tls.clone());
        let (keepalive, pages) = (dialer.keepalive.unwrap_or(KEEPALIVE), Router::new());
        Ok(Listener { address, socket, tls, front: None, keepalive, guard, pages, read: Arc::new(|_| {}) })
    }

    /// With a front, callers without a certificate may connect, to enrol or to show a token.
    pub fn with_front(self, front: Front) -> Listener {
        Listener { front: Some(front), ..self }
    }

    /// What a browser gets on the same port.
    pub fn with_pages(self, pages: Router) -> Listener {
        Listener { pages, ..self }
    }

    /// `read` is called at each scrape of `/metrics`.
    pub fn with_readings(self, read: impl Fn(&mut Readings) + Send + Sync + 'static) -> Listener {
        Listener { read: Arc::new(read), ..self }
    }

    fn all_pages(&self) -> Router {
        let (read, tls) = (self.read.clone(), self.tls.clone());
        let scrape = move || {
            let mut readings = Readings::default();
            read(&mut readings);
            let expiry = tls.as_ref().map(|own| own.holder().expires_at as f64);
            readings.add(
                "weir_certificate_expiry_timestamp_seconds",
                "When its certificate expires",
                &[],
                expiry,
            );
            let page = readings.encode().map(|text| ([(http::header::CONTENT_TYPE, OPEN_METRICS)], text));
            future::ready(page.map_err(|_| http::StatusCode::INTERNAL_SERVER_ERROR).into_response())
        };
        self.pages.clone().route("/metrics", get(scrape))
    }

    /// Serves one service, and takes the list of revoked keys. See [`Listener::serve_routes`].
    pub async fn serve<S>(self, service: S, shutdown: Shutdown) -> anyhow::Result<()>
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        let routes =
            Routes::new(service).add_service(RevocationServiceServer::new(Revocations(self.tls.clone())));
        self.serve_routes(routes, &[S::NAME, revocation_service_server::SERVICE_NAME], shutdown).await
    }

    /// Serves until `shutdown`, then lets the calls in flight finish. Calls that stay open must
    /// watch `shutdown` themselves.
    pub async fn serve_routes(
        self,
        routes: Routes,
        names: &[&str],
        shutdown: Shutdown,
    ) -> anyhow::Result<()> {
        let (routes, health) = with_health_and_reflection(routes, names).await?;
        let draining = async {
            shutdown.cancelled().await;
            for name in names.iter().chain(&[HEALTH, ""]) {
                health.set_service_status(name, ServingStatus::NotServing).await;
            }
        };
        let (pages, guard, takes_visitors) = (self.all_pages(), self.guard, self.front.is_some());
        let front = self.front;
        let guarded = move |calls: Routes| {
            let gate = Handler::new(Gate { calls, pages: pages.clone(), guard });
            let Some(front) = front.clone() else { return gate };
            tower::service_fn(move |request| front(request, gate.clone()).map(Ok)).boxed_clone()
        };
        let server = Server::builder()
            .accept_http1(true)
            .max_concurrent_streams(MOST_CALLS_ON_A_CONNECTION)
            .timeout(LONGEST_CALL)
            .http2_keepalive_interval(Some(self.keepalive))
            .http2_keepalive_timeout(Some(KEEPALIVE))
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .layer(tower::layer::layer_fn(guarded))
            .add_routes(routes);
        let sockets = TcpIncoming::from(self.socket).with_nodelay(Some(true));
        let server = match self.tls {
            Some(own) => server
                .serve_with_incoming_shutdown(secure(sockets, own, takes_visitors), draining)
                .left_future(),
            None => server.serve_with_incoming_shutdown(sockets, draining).right_future(),
        };
        // Nobody need be reading.
        let _ = writeln!(std::io::stdout(), "{READY_PREFIX}{}", self.address);
        tokio::select! {
            outcome = server => outcome.context("the server failed"),
            () = async { shutdown.cancelled().await; tokio::time::sleep(DRAIN_WAIT).await } => {
                tracing::warn!("calls were still open after {DRAIN_WAIT:?}");
                Ok(())
            }
        }
    }
}

/// `names` are those of the services in `routes`.
pub async fn with_health_and_reflection(
    routes: Routes,
    names: &[&str],
) -> anyhow::Result<(Routes, HealthReporter)> {
    let names = [names, &[HEALTH]].concat();
    let (health, health_service) = tonic_health::server::health_reporter();
    for name in &names {
        health.set_service_status(name, ServingStatus::Serving).await;
    }
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(weir_proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that a client without protos can read the details of an error.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET);
        names.iter().fold(builder, |builder, name| builder.with_service_name(*name))
    };
    let routes = routes.add_service(health_service).add_service(reflection().build_v1()?);
    Ok((routes.add_service(reflection().build_v1alpha()?), health))
}
