//! Gathers each decision's spans, from this process and from those that it called, into the store.

use std::{
    collections::HashMap,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use prost::Message;
use weir_mesh::telemetry::recent;
use weir_proto::v1 as pb;

use crate::store::Store;

/// Spans wait in memory for a decision to name their trace. An interval makes three for each plan.
pub const MOST_WAITING_SPANS: usize = 16_384;
const LONGEST_WAIT: Duration = Duration::from_secs(180);
/// A trace is followed this long after its decision ends, since agents may be slow to hear of the end.
const FOLLOWED_FOR: Duration = Duration::from_secs(30);
const LONGEST_MOVE: Duration = Duration::from_secs(3600);

const MOST_OF_A_DECISION: usize = 500;
const LARGEST_SPAN: usize = 2048;

/// The key is the trace's id.
#[derive(Default)]
pub struct Traces(Mutex<HashMap<String, Trace>>);

#[derive(Default)]
struct Trace {
    /// Each decision's id maps to its pipeline, and the time until which it is followed.
    decisions: HashMap<u64, (String, Instant)>,
    spans: Vec<pb::Span>,
    is_stored: bool,
}

impl Traces {
    /// Follows a decision's trace. An old decision is followed only if its trace still is, since its first
    /// spans are gone otherwise.
    pub fn follow(&self, decision: &pb::Decision, is_new: bool) {
        let mut traces = self.0.lock();
        if !decision.trace_id.is_empty() && (is_new || traces.contains_key(&decision.trace_id)) {
            let wait =
                if decision.outcome() == pb::Outcome::InProgress { LONGEST_MOVE } else { FOLLOWED_FOR };
            let trace = traces.entry(decision.trace_id.clone()).or_default();
            trace.decisions.insert(decision.id, (decision.pipeline.clone(), Instant::now() + wait));
            trace.is_stored = false;
        }
    }
}

/// Takes in an agent's spans, and moves them onto this machine's clock.
pub fn receive(node: &str, pb::FinishedSpans { spans, sent_at }: pb::FinishedSpans) -> Option<()> {
    let (now, sent_at) = (SystemTime::now(), SystemTime::try_from(sent_at?).ok()?);
    for mut span in
        spans.into_iter().filter(|span| span.encoded_len() <= LARGEST_SPAN).take(MOST_OF_A_DECISION)
    {
        let age = sent_at.duration_since(start(&span)?).unwrap_or_default();
        span.start_time = Some(now.checked_sub(age)?.into());
        span.attributes.insert("node".to_owned(), node.to_owned());
        recent::add(span);
    }
    Some(())
}

fn start(span: &pb::Span) -> Option<SystemTime> {
    span.start_time?.try_into().ok()
}

impl Traces {
    /// Moves the spans that have ended into the store.
    pub fn gather(&self, store: &mut Store) -> anyhow::Result<()> {
        let (mut traces, mut changed, now) = (self.0.lock(), Vec::new(), SystemTime::now());
        let is_stale = |span: &pb::Span| {
            let age = start(span).and_then(|start| now.duration_since(start).ok()).unwrap_or_default();
            age.as_secs_f64() > span.duration_seconds + LONGEST_WAIT.as_secs_f64()
        };
        for span in recent::take(|span| traces.contains_key(&span.trace_id) || is_stale(span)) {
            if let Some(trace) =
                traces.get_mut(&span.trace_id).filter(|trace| trace.spans.len() < MOST_WAITING_SPANS)
            {
                trace.spans.push(span);
                trace.is_stored = false;
            }
        }
        for trace in traces.values_mut().filter(|trace| !trace.is_stored) {
            let by_pipeline = by_pipeline(&trace.spans);
            for (id, (pipeline, _)) in &trace.decisions {
                let candidates =
                    [None, Some(pipeline.as_str())].into_iter().filter_map(|key| by_pipeline.get(&key));
                changed
                    .push((*id, own_part(&candidates.flatten().copied().collect::<Vec<_>>(), *id, pipeline)));
            }
            trace.is_stored = true;
        }
        traces.retain(|_, trace| trace.decisions.values().any(|(_, until)| *until > Instant::now()));
        drop(traces);
        if changed.is_empty() { Ok(()) } else { store.record_spans(changed) }
    }
}

/// Returns a span and its ancestors.
fn lineage<'a>(
    by_id: &HashMap<&String, &'a pb::Span>,
    span: &'a pb::Span,
) -> impl Iterator<Item = &'a pb::Span> {
    const DEEPEST: usize = 16;
    std::iter::successors(Some(span), |span| by_id.get(&span.parent_span_id).copied()).take(DEEPEST)
}

/// Groups spans by the pipeline that their branch is about, so that no decision has to read all the others'.
fn by_pipeline(spans: &[pb::Span]) -> HashMap<Option<&str>, Vec<&pb::Span>> {
    let (by_id, mut groups) =
        (spans.iter().map(|span| (&span.span_id, span)).collect(), HashMap::<_, Vec<_>>::new());
    for span in spans {
        let pipeline = lineage(&by_id, span).filter_map(|above| above.attributes.get("pipeline")).last();
        groups.entry(pipeline.map(String::as_str)).or_default().push(span);
    }
    groups
}

/// The decisions of one interval share its trace. This leaves out the branches of the others.
fn own_part(spans: &[&pb::Span], id: u64, pipeline: &str) -> Vec<pb::Span> {
    let (by_id, id) = (spans.iter().map(|&span| (&span.span_id, span)).collect(), id.to_string());
    let is_foreign = |span: &pb::Span| {
        [("decision", id.as_str()), ("pipeline", pipeline)]
            .iter()
            .any(|(key, own)| span.attributes.get(*key).is_some_and(|value| value != own))
    };
    let own = spans.iter().copied().filter(|span| !lineage(&by_id, span).any(is_foreign));
    let mut own: Vec<_> = own.take(MOST_OF_A_DECISION).cloned().collect();
    own.sort_by_key(start);
    own
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decision_has_the_shared_spans_and_its_own_branch() {
        let span = |id: &str, parent: &str, attributes: &[(&str, &str)]| pb::Span {
            span_id: id.into(),
            parent_span_id: parent.into(),
            attributes: attributes.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            ..Default::default()
        };
        let spans = [
            span("root", "", &[]),
            span("tune", "root", &[]),
            span("own", "root", &[("pipeline", "p"), ("decision", "7")]),
            span("agent", "own", &[("pipeline", "p")]),
            span("sibling", "root", &[("pipeline", "p"), ("decision", "8")]),
            span("nephew", "sibling", &[]),
            span("other", "root", &[("pipeline", "q")]),
            span("loop", "loop", &[]),
        ];
        let own: Vec<_> = own_part(&spans.each_ref(), 7, "p").into_iter().map(|span| span.span_id).collect();
        assert_eq!(own, ["root", "tune", "own", "agent", "loop"]);
    }
}
