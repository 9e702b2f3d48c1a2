//! A TLS connection that ends when its peer's certificate expires, is revoked, or is no longer trusted.

use std::{
    io,
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::Sleep,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tonic::transport::server::Connected;

use super::{
    Role,
    access::Caller,
    credentials::{Credentials, Settings},
};
use crate::settings::KEEPALIVE;

/// How long a caller may stay that has no certificate, and has shown no token.
const VISIT: Duration = Duration::from_secs(20);

/// TLS runs over a TCP connection, or over a tunnel through a proxy.
pub trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Socket for S {}

pub struct Secured<S = TcpStream> {
    stream: TlsStream<S>,
    credentials: Arc<Credentials>,
    /// Those under which the peer was last found good.
    settings: Arc<Settings>,
    peer: Caller,
    checked_at: Instant,
    /// Only for a caller without a certificate.
    visit_ends: Option<Pin<Box<Sleep>>>,
}

pub async fn accept(
    socket: TcpStream,
    credentials: Arc<Credentials>,
    takes_visitors: bool,
) -> io::Result<Secured> {
    let settings = credentials.settings();
    let server = if takes_visitors { &settings.open_server } else { &settings.server };
    let stream = TlsAcceptor::from(server.clone()).accept(socket).await?;
    Ok(Secured::new(stream.into(), credentials, settings))
}

async fn greet<S: Socket>(socket: S, host: &str, client: Arc<ClientConfig>) -> io::Result<TlsStream<S>> {
    let name =
        ServerName::try_from(host.to_owned()).or_else(|_| "weir".try_into()).map_err(io::Error::other)?;
    let stream = TlsConnector::from(client).connect(name, socket).await;
    stream.map(Into::into).map_err(|error| io::Error::other(format!("the TLS handshake failed: {error}")))
}

fn expect(peer: &Caller, wanted: &Role) -> io::Result<()> {
    match &peer.role {
        Ok(_) if peer.holder.is_revoked => {
            Err(io::Error::other("at the other end, its certificate is revoked"))
        }
        Ok(role) if role.can_be(wanted) => Ok(()),
        Ok(role) => Err(io::Error::other(format!("its certificate is that of {role}, not of {wanted}"))),
        Err(why) => Err(io::Error::other(format!("at the other end, {why}"))),
    }
}

pub async fn connect<S: Socket>(
    socket: S,
    host: &str,
    credentials: Arc<Credentials>,
    wanted: &Role,
) -> io::Result<Secured<S>> {
    let settings = credentials.settings();
    let secured = Secured::new(greet(socket, host, settings.client.clone()).await?, credentials, settings);
    expect(&secured.peer, wanted).map(|()| secured)
}

/// To the analyzer, without a certificate.
pub async fn visit<S: Socket>(socket: S, host: &str, client: Arc<ClientConfig>) -> io::Result<TlsStream<S>> {
    let stream = greet(socket, host, client).await?;
    expect(&peer(&stream, |_| false), &Role::Analyzer).map(|()| stream)
}

fn peer<S: Socket>(stream: &TlsStream<S>, is_revoked: impl Fn(&str) -> bool) -> Caller {
    Caller::new(chain(stream).first().map_or(&[], |own| own), None, is_revoked)
}

fn chain<S: Socket>(stream: &TlsStream<S>) -> &[CertificateDer<'static>] {
    stream.get_ref().1.peer_certificates().unwrap_or_default()
}

impl<S: Socket> Secured<S> {
    fn new(stream: TlsStream<S>, credentials: Arc<Credentials>, settings: Arc<Settings>) -> Secured<S> {
        let peer = peer(&stream, |key| credentials.is_revoked(key));
        let visit_ends = chain(&stream).is_empty().then(|| Box::pin(tokio::time::sleep(VISIT)));
        Secured { stream, credentials, settings, peer, checked_at: Instant::now(), visit_ends }
    }

    /// It is called before every read, so nothing gets through from a peer that has long been unwelcome.
    fn check_peer(&mut self, context: &mut Context) -> io::Result<()> {
        if let Some(end) = &mut self.visit_ends {
            return if !self.peer.stays.load(Ordering::Relaxed) && end.as_mut().poll(context).is_ready() {
                Err(io::ErrorKind::TimedOut.into())
            } else {
                Ok(())
            };
        }
        if self.checked_at.elapsed() >= KEEPALIVE / 2 {
            let (settings, is_client) =
                (self.credentials.settings(), matches!(self.stream, TlsStream::Server(_)));
            let is_trusted =
                Arc::ptr_eq(&settings, &self.settings) || settings.trusts(chain(&self.stream), is_client);
            let is_revoked = self.credentials.is_revoked(&self.peer.holder.key);
            if !is_trusted || is_revoked || UnixTime::now().as_secs() as i64 > self.peer.holder.expires_at {
                return Err(io::Error::other(
                    "the certificate at the other end has expired, is revoked, or is no longer trusted",
                ));
            }
            (self.settings, self.checked_at) = (settings, Instant::now());
        }
        Ok(())
    }
}

impl Connected for Secured {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        let address = self.stream.get_ref().0.peer_addr().ok().map(|address| address.ip());
        Caller { address, ..self.peer.clone() }
    }
}

impl<S: Socket> AsyncRead for Secured<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.check_peer(context)?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: Socket> AsyncWrite for Secured<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
