//! TLS for sources and sinks, from PEM files on the node.

use anyhow::{Context, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use weir_mesh::tls::provider;
use weir_model::catalog::Tls;

use crate::api::host::Host;

pub type HttpClient = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

fn certificates(path: &str, host: &Host) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    // A parser's own error could quote the file, which may be a key.
    let found = CertificateDer::pem_slice_iter(&host.read_secret_file(path)?).collect::<Result<Vec<_>, _>>();
    found.ok().filter(|found| !found.is_empty()).with_context(|| format!("{path} is not a PEM certificate"))
}

fn identity(
    (cert, key): &(String, String),
    host: &Host,
) -> anyhow::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let parsed = PrivateKeyDer::from_pem_slice(&host.read_secret_file(key)?).ok();
    Ok((
        certificates(cert, host)?,
        parsed.with_context(|| format!("{key} is not a PEM key without a passphrase"))?,
    ))
}

/// Loads the authorities in `ca`, or the system's if there is no `ca`.
fn roots(ca: Option<&str>, host: &Host) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(path) => certificates(path, host)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure!(!roots.is_empty(), "there is no certificate authority to trust; name one in `tls.ca`");
    Ok(roots)
}

pub fn client(tls: &Tls, host: &Host) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(roots(tls.ca.as_deref(), host)?);
    let Some(files) = &tls.identity else { return Ok(builder.with_no_client_auth()) };
    let (chain, key) = identity(files, host)?;
    builder.with_client_auth_cert(chain, key).context("`cert` and `key` cannot be used")
}

/// A certificate that either side does not accept will not be accepted later.
#[cfg(any(feature = "kafka", feature = "postgres"))]
pub fn classify(error: anyhow::Error) -> crate::api::probe::Failure {
    let of_tls = |cause: &(dyn std::error::Error + 'static)| {
        let inner = cause.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref());
        inner.is_some_and(|inner| inner.is::<rustls::Error>()) || cause.is::<rustls::Error>()
    };
    if error.chain().any(of_tls) { crate::api::probe::Failure::Refused(error) } else { error.into() }
}

/// Makes TLS settings for a client that speaks only plaintext, but whose library requires them.
pub fn trusting_nobody() -> anyhow::Result<ClientConfig> {
    trusting(b"")
}

/// Makes TLS settings for a client that has no certificate and trusts only the authorities in `pem`.
pub fn trusting(pem: &[u8]) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

pub fn http_client(tls: ClientConfig) -> HttpClient {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let connector =
        HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(tcp);
    Client::builder(TokioExecutor::new()).build(connector)
}

/// With a `ca`, callers need a certificate from it.
pub fn server(tls: &Tls, host: &Host) -> anyhow::Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let callers = match &tls.ca {
        Some(ca) => {
            WebPkiClientVerifier::builder_with_provider(roots(Some(ca), host)?.into(), provider()).build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let (chain, key) = identity(tls.identity.as_ref().context("a server needs a `cert` and a `key`")?, host)?;
    let config = builder.with_client_cert_verifier(callers).with_single_cert(chain, key);
    let mut config = config.context("`cert` and `key` cannot be used")?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}
