//! Sends spans to a collector, as OpenTelemetry's standard variables say.

use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use opentelemetry_http::{HttpClient, HttpError, hyper::HyperClient};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::runtime::Handle;
use tonic::transport::Endpoint;

use super::variable;

const DEFAULT_TIMEOUT_MILLIS: u64 = 10_000;

fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

pub fn is_wanted() -> bool {
    let disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let names_otlp = |names: String| names.split(',').any(|name| name.trim() == "otlp");
    !disabled && variable("OTEL_TRACES_EXPORTER").map_or(setting("ENDPOINT").is_some(), names_otlp)
}

fn certificates(path: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .ok()
        .with_context(|| format!("cannot read certificates from {path}"))
}

fn connector(protocol: &[u8]) -> anyhow::Result<HttpsConnector<HttpConnector>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match setting("CERTIFICATE") {
        Some(path) => certificates(&path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let tls = ClientConfig::builder_with_provider(crate::tls::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let mut tls = match setting("CLIENT_CERTIFICATE").zip(setting("CLIENT_KEY")) {
        Some((chain, path)) => {
            let key = PrivateKeyDer::from_pem_file(&path)
                .ok()
                .with_context(|| format!("cannot read a key from {path}"))?;
            tls.with_client_auth_cert(certificates(&chain)?, key)?
        }
        None => tls.with_no_client_auth(),
    };
    tls.alpn_protocols = vec![protocol.to_vec()];
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    Ok((tcp, tls).into())
}

/// Spans are sent from a thread that has no runtime, which hyper needs.
#[derive(Debug)]
struct OnRuntime(HyperClient<HttpsConnector<HttpConnector>>, Handle);

#[tonic::async_trait]
impl HttpClient for OnRuntime {
    async fn send_bytes(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>, HttpError> {
        let client = self.0.clone();
        self.1.spawn(async move { client.send_bytes(request).await }).await?
    }
}

/// Call it inside a runtime.
pub fn exporter() -> anyhow::Result<SpanExporter> {
    let timeout = Duration::from_millis(
        setting("TIMEOUT").and_then(|millis| millis.parse().ok()).unwrap_or(DEFAULT_TIMEOUT_MILLIS),
    );
    match setting("PROTOCOL").as_deref().unwrap_or("grpc") {
        "grpc" => {
            let mut builder = SpanExporter::builder().with_tonic().with_protocol(Protocol::Grpc);
            if let Some(url) = setting("ENDPOINT").filter(|url| url.starts_with("https://")) {
                builder = builder.with_channel(
                    Endpoint::from_shared(url)?
                        .timeout(timeout)
                        .connect_with_connector_lazy(connector(b"h2")?),
                );
            }
            Ok(builder.build()?)
        }
        "http/protobuf" => {
            let client =
                OnRuntime(HyperClient::new(connector(b"http/1.1")?, timeout, None), Handle::current());
            Ok(SpanExporter::builder()
                .with_http()
                .with_protocol(Protocol::HttpBinary)
                .with_http_client(client)
                .build()?)
        }
        other => bail!("the protocol `{other}` is neither `grpc` nor `http/protobuf`"),
    }
}
