//! A TLS connection that ends when its peer's certificate expires, or its authority is no longer trusted.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tonic::transport::server::Connected;

use super::{
    certificate::{self, Claims},
    credentials::{Credentials, Settings},
};
use crate::{Caller, KEEPALIVE, Role};

pub struct Secured {
    stream: TlsStream<TcpStream>,
    credentials: Arc<Credentials>,
    /// Those under which the peer was last found good.
    settings: Arc<Settings>,
    peer: Claims,
    checked_at: Instant,
}

pub async fn accept(socket: TcpStream, credentials: Arc<Credentials>) -> io::Result<Secured> {
    let settings = credentials.settings();
    let stream = TlsAcceptor::from(settings.server.clone()).accept(socket).await?;
    Ok(Secured::new(stream.into(), credentials, settings))
}

pub async fn connect(
    socket: TcpStream,
    host: &str,
    credentials: Arc<Credentials>,
    wanted: &Role,
) -> io::Result<Secured> {
    let settings = credentials.settings();
    let name =
        ServerName::try_from(host.to_owned()).or_else(|_| "weir".try_into()).map_err(io::Error::other)?;
    let stream = TlsConnector::from(settings.client.clone()).connect(name, socket).await;
    let stream = stream.map_err(|error| io::Error::other(format!("the TLS handshake failed: {error}")))?;
    let secured = Secured::new(stream.into(), credentials, settings);
    match &secured.peer.role {
        Ok(role) if role == wanted => Ok(secured),
        Ok(role) => Err(io::Error::other(format!("its certificate is that of {role}, not of {wanted}"))),
        Err(why) => Err(io::Error::other(format!("at the other end, {why}"))),
    }
}

fn chain(stream: &TlsStream<TcpStream>) -> &[CertificateDer<'static>] {
    stream.get_ref().1.peer_certificates().unwrap_or_default()
}

impl Secured {
    fn new(stream: TlsStream<TcpStream>, credentials: Arc<Credentials>, settings: Arc<Settings>) -> Secured {
        let peer = certificate::read(chain(&stream).first().map_or(&[], |own| own));
        Secured { stream, credentials, settings, peer, checked_at: Instant::now() }
    }

    /// Keepalive pings see to it that this is called.
    fn check_peer(&mut self) -> io::Result<()> {
        if self.checked_at.elapsed() >= KEEPALIVE / 2 {
            let (settings, is_client) =
                (self.credentials.settings(), matches!(self.stream, TlsStream::Server(_)));
            let is_trusted =
                Arc::ptr_eq(&settings, &self.settings) || settings.trusts(chain(&self.stream), is_client);
            if !is_trusted || UnixTime::now().as_secs() as i64 > self.peer.expires_at {
                return Err(io::Error::other(
                    "the certificate at the other end has expired, or is no longer trusted",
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
        Caller(self.peer.role.clone())
    }
}

impl AsyncRead for Secured {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.check_peer()?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Secured {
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
