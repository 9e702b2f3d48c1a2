//! The stack under every server: health, reflection, trace context, keepalive, and draining.

use std::{
    convert::Infallible,
    io::Write,
    net::SocketAddr,
    task::{Context, Poll},
    time::Duration,
};

use anyhow::Context as _;
use futures_util::future::BoxFuture;
use tonic::{
    body::Body,
    server::NamedService,
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::Service;
use tracing::Instrument;

use crate::{Dialer, FRAME_BYTES, KEEPALIVE, Shutdown, Usage, WINDOW_BYTES, telemetry};

/// Starts the one line that a program prints to standard output. Its address follows.
pub const READY_PREFIX: &str = "listening on ";
const HEALTH: &str = "grpc.health.v1.Health";
/// For callers that set no deadline.
const LONGEST_CALL: Duration = Duration::from_secs(3600);
/// How long calls in flight may take to finish after a signal.
const DRAIN_WAIT: Duration = Duration::from_secs(10);

/// Flags that every server takes.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ServeArgs {
    /// Allow plaintext connections beyond loopback, to and from anyone who can reach them
    #[arg(long, env = "WEIR_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    pub insecure: bool,
    /// Stop when standard input closes
    #[arg(long, hide = true)]
    pub supervised: bool,
}

impl ServeArgs {
    pub fn dialer(&self) -> Dialer {
        Dialer { insecure: self.insecure, proxy: None }
    }

    pub async fn bind(&self, address: &str) -> anyhow::Result<Listener> {
        let resolved: Vec<SocketAddr> = tokio::net::lookup_host(address)
            .await
            .map_err(|error| Usage(format!("cannot listen on `{address}`: {error}; write it as HOST:PORT")))?
            .collect();
        if !self.insecure && resolved.iter().any(|address| !address.ip().is_loopback()) {
            let risk =
                "is beyond loopback, where anyone could call it in plaintext; pass --insecure to allow that";
            return Err(Usage(format!("{address} {risk}")).into());
        }
        let socket = tokio::net::TcpListener::bind(&resolved[..])
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        Ok(Listener { address: socket.local_addr()?, socket })
    }
}

pub struct Listener {
    pub address: SocketAddr,
    socket: tokio::net::TcpListener,
}

impl Listener {
    /// Serves one service. See [`Listener::serve_routes`].
    pub async fn serve<S>(self, service: S, shutdown: Shutdown) -> anyhow::Result<()>
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        self.serve_routes(Routes::new(service), &[S::NAME], shutdown).await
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
        let server = Server::builder()
            .timeout(LONGEST_CALL)
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(KEEPALIVE))
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .layer(tower::layer::layer_fn(Traced))
            .add_routes(routes)
            .serve_with_incoming_shutdown(TcpIncoming::from(self.socket).with_nodelay(Some(true)), draining);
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
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        names.iter().fold(builder, |builder, name| builder.with_service_name(*name))
    };
    let routes = routes.add_service(health_service).add_service(reflection().build_v1()?);
    Ok((routes.add_service(reflection().build_v1alpha()?), health))
}

/// Runs each call in a span that continues the caller's trace.
#[derive(Clone)]
struct Traced<S>(S);

impl<S> Service<http::Request<Body>> for Traced<S>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<S::Response, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let span = telemetry::rpc_span("server", request.uri().path());
        telemetry::extract(&span, request.headers());
        let response = self.0.call(request).instrument(span.clone());
        Box::pin(async move {
            let outcome = response.await;
            telemetry::record_outcome(&span, &outcome);
            outcome
        })
    }
}
