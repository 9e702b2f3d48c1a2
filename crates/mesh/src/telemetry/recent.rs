//! Keeps finished spans in memory, so that the analyzer can show a decision's without a collector.

use std::{
    collections::VecDeque,
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use opentelemetry::{Context, SpanId, trace::Status};
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{Span, SpanData, SpanProcessor},
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use weir_proto::v1 as pb;

struct Recent {
    most: usize,
    spans: Mutex<VecDeque<pb::Span>>,
}

static RECENT: OnceLock<Recent> = OnceLock::new();
static ADDED: LazyLock<Notify> = LazyLock::new(Notify::new);

/// From now on the newest `most` spans wait to be taken.
pub fn keep(most: usize) {
    RECENT.get_or_init(|| Recent { most, spans: Mutex::default() });
}

pub(super) fn is_kept() -> bool {
    RECENT.get().is_some()
}

pub fn add(span: pb::Span) {
    let Some(Recent { most, spans }) = RECENT.get() else { return };
    let mut spans = spans.lock();
    if spans.len() >= *most {
        spans.pop_front();
    }
    spans.push_back(span);
    ADDED.notify_one();
}

pub fn take(wanted: impl Fn(&pb::Span) -> bool) -> Vec<pb::Span> {
    let Some(recent) = RECENT.get() else { return Vec::new() };
    let mut spans = recent.spans.lock();
    let taken: VecDeque<_>;
    (taken, *spans) = spans.drain(..).partition(wanted);
    taken.into()
}

/// Returns once a span has been added since it last did.
pub async fn added() {
    ADDED.notified().await;
}

/// With the name of its program.
#[derive(Debug)]
pub(super) struct SpanRecorder(pub String);

impl SpanProcessor for SpanRecorder {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        if !is_kept() {
            return;
        }
        let parent = Some(span.parent_span_id).filter(|parent| *parent != SpanId::INVALID);
        let attributes = span.attributes.iter().map(|pair| (pair.key.to_string(), pair.value.to_string()));
        add(pb::Span {
            trace_id: span.span_context.trace_id().to_string(),
            span_id: span.span_context.span_id().to_string(),
            parent_span_id: parent.map(|parent| parent.to_string()).unwrap_or_default(),
            service: self.0.clone(),
            name: span.name.into_owned(),
            start_time: Some(span.start_time.into()),
            duration_seconds: span.end_time.duration_since(span.start_time).unwrap_or_default().as_secs_f64(),
            attributes: attributes.collect(),
            failed: matches!(span.status, Status::Error { .. }),
        });
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}
