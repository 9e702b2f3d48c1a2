//! Log lines on standard error: text for people or JSON for machines, with the trace that each belongs to.

use std::{
    fmt,
    io::{IsTerminal, Write},
    sync::LazyLock,
};

use opentelemetry::trace::TraceContextExt;
use serde_json::{Map, Value};
use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    EnvFilter, Layer,
    field::RecordFields,
    filter::{FilterExt, filter_fn},
    fmt::{
        FmtContext, FormatEvent, FormatFields,
        format::{DefaultFields, Writer},
        time::{FormatTime, SystemTime},
    },
    registry::LookupSpan,
};

use super::variable;

const FORMAT_VARIABLE: &str = "WEIR_LOG_FORMAT";

static IS_JSON: LazyLock<bool> = LazyLock::new(|| match variable(FORMAT_VARIABLE) {
    Some(format) if format.eq_ignore_ascii_case("json") => true,
    Some(format) if !format.eq_ignore_ascii_case("text") => {
        let _ = writeln!(std::io::stderr(), "{FORMAT_VARIABLE} is neither text nor json, so logs are text");
        false
    }
    _ => false,
});

/// Filtered by `WEIR_LOG`.
pub(super) fn layer<S>(service: String) -> impl Layer<S>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    // The connectors' libraries log each attempt to connect, and the operators report the cause once.
    let default = || EnvFilter::new("warn,weir=info,krafka=off,opcua=off,tokio_modbus=off");
    let filter = EnvFilter::try_from_env("WEIR_LOG").unwrap_or_else(|_| default());
    // Spans are for traces. As a prefix on every line they would bury the message.
    let events_only = filter_fn(|metadata| metadata.is_event());
    let layer = tracing_subscriber::fmt::layer().log_internal_errors(false);
    layer
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .map_event_format(|text| Format { text, service })
        .map_fmt_fields(|_| WithTrace)
        .with_filter(filter.and(events_only))
}

/// The trace's id and the span's. `Span::current` finds nothing while a line is being written.
fn current_ids() -> Option<[String; 2]> {
    opentelemetry::Context::map_current(|context| {
        let span = context.span();
        let ids = span.span_context();
        ids.is_valid().then(|| [ids.trace_id().to_string(), ids.span_id().to_string()])
    })
}

struct WithTrace;

impl FormatFields<'_> for WithTrace {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'_>, fields: R) -> fmt::Result {
        DefaultFields::new().format_fields(writer.by_ref(), fields)?;
        current_ids().map_or(Ok(()), |[trace, _]| write!(writer, " trace_id={trace}"))
    }
}

struct Format<T> {
    text: T,
    service: String,
}

impl<S, N, T> FormatEvent<S, N> for Format<T>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    T: FormatEvent<S, N>,
{
    fn format_event(&self, context: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> fmt::Result {
        if !*IS_JSON {
            return self.text.format_event(context, writer, event);
        }
        let mut line = Line::new(event.metadata().level().as_str());
        line.set("service", self.service.as_str());
        line.set("target", event.metadata().target());
        event.record(&mut line);
        for (key, id) in ["trace_id", "span_id"].into_iter().zip(current_ids().into_iter().flatten()) {
            line.set(key, id);
        }
        writeln!(writer, "{}", Value::Object(line.0))
    }
}

struct Line(Map<String, Value>);

impl Line {
    fn new(level: &str) -> Line {
        let (mut line, mut time) = (Line(Map::new()), String::new());
        let _ = SystemTime.format_time(&mut Writer::new(&mut time));
        line.set("time", time);
        line.set("level", level);
        line
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.to_owned(), value.into());
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value);
    }
}

/// Passes on a line that a child process printed. As text it follows `prefix`; as JSON it gets the
/// field `origin`, and is wrapped if it is not JSON already.
pub fn relay(prefix: &str, origin: (&str, &str), text: &str) {
    let line = if *IS_JSON {
        let wrapped = |_| {
            let mut line = Line::new("INFO");
            line.set("message", text);
            line
        };
        let mut line = serde_json::from_str(text).map_or_else(wrapped, Line);
        line.set(origin.0, origin.1);
        format!("{}\n", Value::Object(line.0))
    } else {
        format!("{prefix}{text}\n")
    };
    let _ = std::io::stderr().write_all(line.as_bytes());
}
