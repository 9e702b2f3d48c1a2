//! Logs, traces, and W3C trace context.

use std::{collections::HashMap, env, io::IsTerminal, time::Duration};

use opentelemetry::{
    propagation::TextMapPropagator,
    trace::{TraceContextExt, TracerProvider},
};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{FilterExt, Targets, filter_fn},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

const CONTEXT_HEADERS: [&str; 2] = ["traceparent", "tracestate"];
/// A dead collector delays an exit by no more than this.
const FLUSH_WAIT: Duration = Duration::from_secs(2);

pub struct Telemetry(SdkTracerProvider);

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn export_wanted() -> bool {
    let exporter = variable("OTEL_TRACES_EXPORTER");
    let disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let endpoint = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or(variable("OTEL_EXPORTER_OTLP_ENDPOINT"));
    !disabled
        && exporter.map_or(endpoint.is_some(), |names| names.split(',').any(|name| name.trim() == "otlp"))
}

/// Logs to standard error, filtered by `WEIR_LOG`.
fn log_layer<S>() -> impl Layer<S>
where
    S: tracing::Subscriber + for<'a> tracing_subscriber::registry::LookupSpan<'a>,
{
    let filter = EnvFilter::try_from_env("WEIR_LOG").unwrap_or_else(|_| EnvFilter::new("warn,weir=info"));
    // Spans are for traces. As a prefix on every line they would bury the message.
    let events_only = filter_fn(|metadata| metadata.is_event());
    let layer = tracing_subscriber::fmt::layer().log_internal_errors(false);
    layer
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_filter(filter.and(events_only))
}

/// For a process that has no runtime and makes no spans.
pub fn start_logs_only() {
    let _ = tracing_subscriber::registry().with(log_layer()).try_init();
}

impl Telemetry {
    /// Call inside a runtime. Spans get ids even with no exporter, so that decisions can name them.
    pub fn start(service: &'static str) -> Telemetry {
        let named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES")
                .is_some_and(|attributes| attributes.contains("service.name="));
        let resource =
            if named { Resource::builder() } else { Resource::builder().with_service_name(service) };
        let mut builder = SdkTracerProvider::builder().with_resource(resource.build());
        if export_wanted() {
            match opentelemetry_otlp::SpanExporter::builder().with_tonic().build() {
                Ok(exporter) => builder = builder.with_batch_exporter(exporter),
                Err(error) => eprintln!("{service}: traces will not be exported: {error}"),
            }
        }
        let provider = builder.build();
        // Only Weir's own spans: the exporter's transport would otherwise trace itself.
        let traces = tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("weir"))
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(Targets::new().with_target("weir", Level::INFO));
        let _ = tracing_subscriber::registry().with(log_layer()).with(traces).try_init();
        Telemetry(provider)
    }

    pub fn flush(self) {
        let _ = self.0.shutdown_with_timeout(FLUSH_WAIT);
    }
}

fn context_of(span: &Span) -> HashMap<String, String> {
    let mut fields = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut fields);
    fields
}

fn continue_from(span: &Span, fields: &HashMap<String, String>) {
    let parent = TraceContextPropagator::new().extract_with_context(&opentelemetry::Context::new(), fields);
    // This fails only for a span that is not traced.
    let _ = span.set_parent(parent);
}

/// The current span's `traceparent`, to store with what it decided. Empty outside a trace.
pub fn traceparent() -> String {
    context_of(&Span::current()).remove("traceparent").unwrap_or_default()
}

/// The current trace's id. Empty outside a trace.
pub fn trace_id() -> String {
    let context = Span::current().context();
    let span = context.span();
    if span.span_context().is_valid() { span.span_context().trace_id().to_string() } else { String::new() }
}

/// Makes a span that has not been entered a child of the one that `traceparent` names.
pub fn child_of(span: Span, traceparent: &str) -> Span {
    continue_from(&span, &HashMap::from([("traceparent".to_owned(), traceparent.to_owned())]));
    span
}

pub(crate) fn inject(span: &Span, headers: &mut http::HeaderMap) {
    let fields = context_of(span);
    for name in CONTEXT_HEADERS {
        if let Some(Ok(value)) = fields.get(name).filter(|value| !value.is_empty()).map(|value| value.parse())
        {
            headers.insert(name, value);
        }
    }
}

pub(crate) fn extract(span: &Span, headers: &http::HeaderMap) {
    let field = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
    continue_from(span, &CONTEXT_HEADERS.into_iter().filter_map(field).collect());
}

/// The span of one side of a call to `path`, which is `/package.Service/Method`.
pub(crate) fn rpc_span(kind: &str, path: &str) -> Span {
    let name = path.trim_start_matches('/');
    let (service, method) = name.split_once('/').unwrap_or((name, ""));
    // These come every second from every gateway, and belong to no decision.
    if !service.starts_with("weir.") || name == "weir.v1.MonitorService/Report" {
        return Span::none();
    }
    tracing::info_span!(
        "rpc",
        otel.name = name,
        otel.kind = kind,
        otel.status_code = tracing::field::Empty,
        rpc.system = "grpc",
        rpc.service = service,
        rpc.method = method,
        rpc.grpc.status_code = tracing::field::Empty,
    )
}

/// A call that fails at once has its status in the headers; one that has none there has begun well.
pub(crate) fn record_outcome<B, E>(span: &Span, outcome: &Result<http::Response<B>, E>) {
    let code = match outcome {
        Ok(response) => response
            .headers()
            .get("grpc-status")
            .map_or(tonic::Code::Ok, |code| tonic::Code::from_bytes(code.as_bytes())),
        Err(_) => tonic::Code::Unavailable,
    };
    span.record("rpc.grpc.status_code", code as i64);
    if code != tonic::Code::Ok {
        span.record("otel.status_code", "ERROR");
    }
}
