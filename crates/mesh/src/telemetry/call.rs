//! One side of a gRPC call, as a span and as metrics.

use std::{
    sync::LazyLock,
    time::{Duration, Instant, SystemTime},
};

use opentelemetry::trace::TraceContextExt;
use tonic::Code;
use tracing::{Span, field::Empty};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use weir_proto::v1 as pb;

use super::{
    SERVICE, context_of, continue_from,
    metrics::{Counter, Histogram},
    recent,
};

const CONTEXT_HEADERS: [&str; 2] = ["traceparent", "tracestate"];
/// The W3C header, in which a server names its span and says how long that took.
const TIMING_HEADER: &str = "server-timing";

static CALLS: LazyLock<Counter> = LazyLock::new(|| {
    Counter::new("weir_grpc_calls", "Calls made or served, by the status that they began with")
});
static SECONDS: LazyLock<Histogram> =
    LazyLock::new(|| Histogram::new("weir_grpc_call_seconds", "Time until a call's answer began"));

pub(crate) struct Call {
    pub span: Span,
    side: &'static str,
    /// `PACKAGE.SERVICE/METHOD`.
    name: String,
    started: Instant,
}

impl Call {
    fn new<B>(side: &'static str, request: &http::Request<B>) -> Call {
        let name = request.uri().path().trim_start_matches('/');
        let (service, method) = name.split_once('/').unwrap_or((name, ""));
        // Reports come every few seconds from every gateway, and belong to no decision.
        let span = if !service.starts_with("weir.") || name == "weir.v1.MonitorService/Report" {
            Span::none()
        } else {
            tracing::info_span!(
                "rpc",
                otel.name = name,
                otel.kind = side,
                otel.status_code = Empty,
                rpc.system = "grpc",
                rpc.service = service,
                rpc.method = method,
                rpc.grpc.status_code = Empty,
                server.address = Empty,
                server.port = Empty,
            )
        };
        Call { span, side, name: name.to_owned(), started: Instant::now() }
    }

    pub fn outgoing<B>(request: &mut http::Request<B>, server: &http::Uri) -> Call {
        let call = Call::new("client", request);
        call.name_server(server);
        let fields = context_of(&call.span);
        for name in CONTEXT_HEADERS {
            let value =
                fields.get(name).filter(|value| !value.is_empty()).and_then(|value| value.parse().ok());
            request.headers_mut().extend(value.map(|value| (http::HeaderName::from_static(name), value)));
        }
        call
    }

    pub fn incoming<B>(request: &http::Request<B>) -> Call {
        let call = Call::new("server", request);
        let field =
            |name: &str| Some((name.to_owned(), request.headers().get(name)?.to_str().ok()?.to_owned()));
        continue_from(&call.span, &CONTEXT_HEADERS.into_iter().filter_map(field).collect());
        call.name_server(request.uri());
        call
    }

    fn name_server(&self, server: &http::Uri) {
        self.span.record("server.address", server.host());
        self.span.record("server.port", server.port_u16().map(i64::from));
    }

    /// For a server.
    pub fn answer<B>(self, response: &mut http::Response<B>) {
        use Code::{DataLoss, DeadlineExceeded, Internal, Unavailable, Unimplemented, Unknown};
        let code = code_of(response);
        // A caller's mistake is no failure of the server's.
        self.end(
            code,
            matches!(code, Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss),
        );
        let context = self.span.context();
        if let Some(service) = SERVICE.get().filter(|_| context.span().span_context().is_sampled()) {
            let (id, millis) =
                (context.span().span_context().span_id(), self.started.elapsed().as_secs_f64() * 1e3);
            if let Ok(value) = format!("span;dur={millis:.3};desc=\"{id} {service}\"").parse() {
                response.headers_mut().insert(TIMING_HEADER, value);
            }
        }
    }

    /// For a client.
    pub fn conclude<B>(self, outcome: &Result<http::Response<B>, tonic::Status>) {
        let code = outcome.as_ref().map_or_else(tonic::Status::code, code_of);
        self.end(code, code != Code::Ok);
        let timing = outcome.iter().find_map(|response| response.headers().get(TIMING_HEADER)?.to_str().ok());
        if let Some(span) = timing.filter(|_| recent::is_kept()).and_then(|timing| self.servers_span(timing))
        {
            recent::add(pb::Span { failed: code != Code::Ok, ..span });
        }
    }

    /// It is put in the middle of the call, so the server's clock plays no part.
    fn servers_span(&self, timing: &str) -> Option<pb::Span> {
        let (millis, description) = timing.strip_prefix("span;dur=")?.split_once(";desc=")?;
        let (id, service) = description.trim_matches('"').split_once(' ')?;
        let (whole, context) = (self.started.elapsed(), self.span.context());
        let took = Duration::try_from_secs_f64(millis.parse::<f64>().ok()? / 1e3).ok()?.min(whole);
        let own = Some(context.span().span_context().clone()).filter(|own| own.is_valid())?;
        Some(pb::Span {
            trace_id: own.trace_id().to_string(),
            span_id: id.to_owned(),
            parent_span_id: own.span_id().to_string(),
            service: service.to_owned(),
            name: self.name.clone(),
            start_time: Some((SystemTime::now() - (whole + took) / 2).into()),
            duration_seconds: took.as_secs_f64(),
            ..Default::default()
        })
    }

    fn end(&self, code: Code, failed: bool) {
        self.span.record("rpc.grpc.status_code", code as i64);
        if failed {
            self.span.record("otel.status_code", "ERROR");
        }
        // A caller can make up any number of names.
        let method = if code == Code::Unimplemented { "unknown" } else { &self.name };
        CALLS.add(&[("side", self.side), ("method", method), ("code", &format!("{code:?}"))], 1);
        SECONDS.observe(&[("side", self.side), ("method", method)], self.started.elapsed().as_secs_f64());
    }
}

/// A call that fails at once has its status in the headers; one that has none there has begun well.
fn code_of<B>(response: &http::Response<B>) -> Code {
    response.headers().get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()))
}
