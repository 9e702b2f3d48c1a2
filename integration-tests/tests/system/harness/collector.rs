//! An OTLP collector that keeps what it is sent.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value::Value,
};
use tonic::{Request, Response, Status, transport::server::TcpIncoming};

#[derive(Clone, Debug)]
pub struct Span {
    pub service: String,
    pub name: String,
    pub trace: String,
    pub id: Vec<u8>,
    pub parent: Vec<u8>,
    pub attribute_names: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Collector(Arc<Mutex<Vec<Span>>>);

impl Collector {
    /// With its endpoint. It serves for as long as the runtime lives.
    pub fn start(runtime: &tokio::runtime::Runtime) -> (Collector, String) {
        let _entered = runtime.enter();
        let (collector, incoming) =
            (Collector::default(), TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap());
        let endpoint = format!("http://{}", incoming.local_addr().unwrap());
        let over_http = collector.clone();
        let receive = async move |headers: axum::http::HeaderMap, body: axum::body::Bytes| {
            let mut plain = body.to_vec();
            if headers.get("content-encoding").is_some_and(|encoding| encoding == "gzip") {
                plain.clear();
                std::io::copy(&mut flate2::read::GzDecoder::new(&body[..]), &mut plain).unwrap();
            }
            over_http.export(Request::new(prost::Message::decode(&plain[..]).unwrap())).await.unwrap();
        };
        let grpc = TraceServiceServer::new(collector.clone())
            .accept_compressed(tonic::codec::CompressionEncoding::Gzip);
        let routes = tonic::service::Routes::new(grpc).into_axum_router().route(
            "/v1/traces",
            axum::routing::post(move |headers, body| {
                let receive = receive.clone();
                async move { receive(headers, body).await }
            }),
        );
        runtime.spawn(
            tonic::transport::Server::builder()
                .accept_http1(true)
                .add_routes(routes.into())
                .serve_with_incoming(incoming),
        );
        (collector, endpoint)
    }

    /// Serves `endpoint` again behind TLS, with the workspace's `cert.pem`, and returns the new one.
    pub fn behind_tls(runtime: &tokio::runtime::Runtime, endpoint: &str, files: &super::Workspace) -> String {
        use tokio_rustls::rustls::{ServerConfig, pki_types::pem::PemObject};
        let (chain, key) = (
            PemObject::from_pem_file(files.path("cert.pem")),
            PemObject::from_pem_file(files.path("key.pem")),
        );
        let builder = ServerConfig::builder_with_provider(weir_mesh::tls::provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut settings =
            builder.with_no_client_auth().with_single_cert(vec![chain.unwrap()], key.unwrap()).unwrap();
        settings.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let (acceptor, behind) =
            (tokio_rustls::TlsAcceptor::from(Arc::new(settings)), endpoint.replace("http://", ""));
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        runtime.spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                let Ok(mut caller) = acceptor.accept(caller).await else { continue };
                let mut called = tokio::net::TcpStream::connect(&behind).await.unwrap();
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut caller, &mut called).await });
            }
        });
        format!("https://localhost:{port}")
    }

    /// Takes all that has come.
    pub fn take(&self) -> Vec<Span> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub fn trace(&self, id: &str) -> Vec<Span> {
        self.0.lock().unwrap().iter().filter(|span| span.trace == id).cloned().collect()
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let name = batch
                .resource
                .unwrap()
                .attributes
                .into_iter()
                .find(|attribute| attribute.key == "service.name");
            let Some(Value::StringValue(service)) = name.unwrap().value.unwrap().value else {
                panic!("no service name")
            };
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans).map(|span| Span {
                service: service.clone(),
                trace: span.trace_id.iter().map(|byte| format!("{byte:02x}")).collect(),
                name: span.name,
                attribute_names: span.attributes.into_iter().map(|attribute| attribute.key).collect(),
                id: span.span_id,
                parent: span.parent_span_id,
            });
            self.0.lock().unwrap().extend(spans);
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
