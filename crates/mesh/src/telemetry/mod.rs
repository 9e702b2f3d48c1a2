//! Logs, traces, and W3C trace context.

mod call;
mod export;
pub mod logs;
pub mod metrics;
pub mod recent;

use std::{collections::HashMap, env, sync::OnceLock, time::Duration};

pub(crate) use call::Call;
use opentelemetry::{
    Key, KeyValue,
    propagation::TextMapPropagator,
    trace::{TraceContextExt, TracerProvider},
};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// A dead collector delays an exit by no more than this.
const FLUSH_WAIT: Duration = Duration::from_secs(2);

/// This program's `service.name`.
static SERVICE: OnceLock<String> = OnceLock::new();

pub struct Telemetry(SdkTracerProvider);

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// For a process that has no runtime and makes no spans.
pub fn start_logs_only(service: &str) {
    let _ = tracing_subscriber::registry().with(logs::layer(service.to_owned())).try_init();
}

impl Telemetry {
    /// Call inside a runtime. Spans get ids even with no exporter, so that decisions can name them.
    pub fn start(service: &'static str) -> Telemetry {
        let named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES")
                .is_some_and(|attributes| attributes.contains("service.name="));
        let resource =
            if named { Resource::builder() } else { Resource::builder().with_service_name(service) };
        let resource =
            resource.with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION"))).build();
        let name = resource.get(&Key::from_static_str("service.name"));
        let name = SERVICE.get_or_init(|| name.map_or(service.to_owned(), |name| name.to_string()));
        let mut builder = SdkTracerProvider::builder()
            .with_resource(resource)
            .with_span_processor(recent::SpanRecorder(name.clone()));
        if export::is_wanted() {
            match export::exporter() {
                // It sends from a thread of its own, and drops spans when its queue is full.
                Ok(exporter) => builder = builder.with_batch_exporter(exporter),
                Err(error) => eprintln!("{service}: traces will not be exported: {error:#}"),
            }
        }
        let provider = builder.build();
        // Only Weir's own spans: the exporter's transport would otherwise trace itself.
        let traces = tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("weir"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
            .with_filter(Targets::new().with_target("weir", Level::INFO));
        let _ = tracing_subscriber::registry().with(logs::layer(name.clone())).with(traces).try_init();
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
