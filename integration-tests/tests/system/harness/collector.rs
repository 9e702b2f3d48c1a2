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
        runtime.spawn(
            tonic::transport::Server::builder()
                .serve_with_incoming(TraceServiceServer::new(collector.clone()), incoming),
        );
        (collector, endpoint)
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
