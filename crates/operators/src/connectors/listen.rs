//! The server under the sources and sinks that listen: HTTP/1.1 and HTTP/2, with TLS and a token if asked.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
};
use http::{StatusCode, header};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
    service::TowerToHyperService,
};
use subtle::ConstantTimeEq;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tonic::service::Routes;
use weir_mesh::{KEEPALIVE, Shutdown};
use weir_model::{
    catalog::{Secret, Tls, network, network::secret, settings::required_text},
    reader::Fields,
};

use super::tls;
use crate::api::{
    Condition,
    background::{Job, JobStatus, runtime},
    host::Host,
};

/// Adds health checks and reflection to the gRPC service that is called `name`.
pub fn grpc_router(routes: Routes, name: &str) -> anyhow::Result<Router> {
    Ok(runtime()?.block_on(weir_mesh::with_health_and_reflection(routes, &[name]))?.0.into_axum_router())
}

/// An endpoint says where an operator listens, and whom it lets in.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub listen: String,
    pub tls: Option<Tls>,
    pub token: Option<Secret>,
}

impl Endpoint {
    pub fn anchor(&self) -> String {
        format!("it listens on {} on its node", self.listen)
    }
}

pub fn endpoint(fields: &Fields) -> Option<Endpoint> {
    let (tls, token) = (network::tls(fields), fields.get("token").and_then(|field| secret(&field)));
    if tls.as_ref().is_some_and(|tls| tls.identity.is_none()) {
        fields.refuse("tls", "a server needs a `cert` and a `key`", "name both files");
    }
    let listen = required_text(fields, "listen", "127.0.0.1:8080")?;
    if !listen.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok()) {
        fields.refuse("listen", &format!("`{listen}` is not an address"), "write it like 127.0.0.1:8080");
    }
    Some(Endpoint { listen, tls, token })
}

const MOST_CONNECTIONS: usize = 256;
const MOST_CALLS_ON_A_CONNECTION: u32 = 32;
/// A client gets this long to send its first byte, and again for the TLS handshake.
const OPENING_WAIT: Duration = Duration::from_secs(10);
/// This is long enough to answer the requests that have been accepted.
const CLOSING_WAIT: Duration = Duration::from_millis(300);

/// These settings say where to listen, and whom to let in.
pub struct ServerSettings {
    addresses: Vec<SocketAddr>,
    tls: Option<TlsAcceptor>,
    token: Option<Arc<str>>,
}

impl ServerSettings {
    pub fn new(Endpoint { listen, tls, token }: &Endpoint, host: &Host) -> anyhow::Result<ServerSettings> {
        let addresses: Vec<_> =
            listen.to_socket_addrs().with_context(|| format!("cannot listen on {listen}"))?.collect();
        let guarded = tls.as_ref().is_some_and(|tls| tls.ca.is_some() || token.is_some());
        ensure!(
            guarded || host.insecure || addresses.iter().all(|address| address.ip().is_loopback()),
            "{listen} is beyond loopback, where anyone could call it; set `tls` with a `ca` or a `token`, or start the agent with --insecure"
        );
        let tls = tls.as_ref().map(|files| tls::server(files, host)).transpose()?;
        let token = token.as_ref().map(|token| host.secret(token)).transpose()?;
        Ok(ServerSettings {
            addresses,
            tls: tls.map(|config| Arc::new(config).into()),
            token: token.map(|token| token.trim().into()),
        })
    }
}

pub fn start(endpoint: &Endpoint, host: &Host, notice: &JobStatus, routes: Router) -> anyhow::Result<Job> {
    let ServerSettings { addresses, tls, token } = ServerSettings::new(endpoint, host)?;
    let listener = runtime()?.block_on(bind(&addresses));
    let listener = listener.with_context(|| format!("cannot listen on {}", endpoint.listen))?;
    notice.tell(Condition { address: listener.local_addr()?.to_string(), ..Condition::default() });
    let routes = routes.layer(middleware::from_fn_with_state(token, check_token));
    Job::start(async move |stop| {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                () = stop.cancelled() => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MOST_CONNECTIONS => match accepted {
                    Ok((socket, _)) => drop(connections.spawn(greet(socket, tls.clone(), routes.clone(), stop.clone()))),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
            }
        }
        drop(listener);
        let _ = timeout(CLOSING_WAIT, connections.join_all()).await;
    })
}

/// Retries for a moment, because an operator that this one replaces may still hold the port.
async fn bind(addresses: &[SocketAddr]) -> std::io::Result<TcpListener> {
    for _ in 0..20 {
        match TcpListener::bind(addresses).await {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
                tokio::time::sleep(Duration::from_millis(25)).await
            }
            outcome => return outcome,
        }
    }
    TcpListener::bind(addresses).await
}

async fn greet(socket: TcpStream, tls: Option<TlsAcceptor>, routes: Router, stop: Shutdown) {
    let _ = socket.set_nodelay(true);
    // A client that never speaks would otherwise keep its connection slot for ever.
    if !matches!(timeout(OPENING_WAIT, socket.peek(&mut [0])).await, Ok(Ok(1..))) {
        return;
    }
    let Some(tls) = tls else { return serve(socket, routes, stop).await };
    if let Ok(Ok(secured)) = timeout(OPENING_WAIT, tls.accept(socket)).await {
        serve(secured, routes, stop).await;
    }
}

async fn serve(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, routes: Router, stop: Shutdown) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(6 * OPENING_WAIT);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(4 * KEEPALIVE)
        .keep_alive_timeout(4 * KEEPALIVE)
        .max_concurrent_streams(MOST_CALLS_ON_A_CONNECTION);
    let mut connection =
        std::pin::pin!(builder.serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes)));
    if stop.run_until_cancelled(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

async fn check_token(State(token): State<Option<Arc<str>>>, request: Request, next: Next) -> Response {
    let [shown, content_type] = [header::AUTHORIZATION, header::CONTENT_TYPE]
        .map(|name| request.headers().get(name).map_or(&[][..], |value| value.as_bytes()));
    // Clients of InfluxDB call the scheme `Token`.
    let shown = [&b"Bearer "[..], b"Token "].into_iter().find_map(|scheme| {
        shown.split_at_checked(scheme.len()).filter(|(own, _)| own.eq_ignore_ascii_case(scheme))
    });
    let refusal = "send the pipeline's token as `Authorization: Bearer TOKEN`";
    if token.is_none_or(|token| shown.is_some_and(|(_, shown)| shown.ct_eq(token.as_bytes()).into())) {
        next.run(request).await
    } else if content_type.starts_with(b"application/grpc") {
        tonic::Status::unauthenticated(refusal).into_http()
    } else {
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
    }
}
