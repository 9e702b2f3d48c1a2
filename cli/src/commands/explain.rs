//! `explain`.

use std::time::SystemTime;

use serde_json::{Value, json};
use weir_model::units::show_duration;
use weir_proto::v1 as pb;

use super::decisions::{decision_json, figures_json, label, millis, parse_id};
use crate::common::{
    client::{self, Client},
    output::{Outcome, Report, header, shown, table, word},
};

const WIDTH: usize = 100;
const BAR_CELLS: f64 = 30.0;
const DEEPEST_SPAN: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// A decision's id, or a pipeline's name
    #[arg(value_name = "ID|PIPELINE")]
    subject: String,
    /// Take it as a pipeline's name, even if it is a number
    #[arg(long)]
    pipeline: bool,
    /// Also show the decision's spans
    #[arg(long, conflicts_with = "pipeline")]
    spans: bool,
    #[command(flatten)]
    client: client::Args,
}

impl Args {
    pub async fn run(self, server: &str) -> Outcome {
        let client = self.client.connect(server).await?;
        match parse_id(&self.subject).ok().filter(|_| !self.pipeline) {
            Some(id) => decision(client, id, self.spans).await,
            None => pipeline(client, self.subject).await,
        }
    }
}

/// Lines after the first get `indent`.
fn wrapped(text: &str, first: &str, indent: &str) -> String {
    let (mut lines, mut line) = (String::new(), first.to_owned());
    for word in text.split(' ') {
        if line.len() > indent.len() && line.chars().count() + word.chars().count() > WIDTH {
            lines += &format!("{}\n", std::mem::replace(&mut line, indent.to_owned()).trim_end());
        }
        line += &format!("{word} ");
    }
    format!("{lines}{}\n", line.trim_end())
}

async fn decision(mut client: Client, id: u64, with_spans: bool) -> Outcome {
    let response = client.get_decision(pb::GetDecisionRequest { id, with_inputs: false }).await?.into_inner();
    let (decision, spans) = (response.decision.unwrap_or_default(), response.spans);
    let pb::Explanation { headline, passages, comparison } = response.explanation.unwrap_or_default();
    let mut text = format!("{}\n{}", label(&decision), wrapped(&headline, "", "  "));
    for pb::Passage { title, sentences } in &passages {
        text += &format!("\n{title}\n");
        text.extend(sentences.iter().map(|sentence| wrapped(sentence, "  ", "    ")));
    }
    if !comparison.is_empty() {
        let cell = |text: &String| if text.is_empty() { "-".to_owned() } else { text.clone() };
        let row = |row: &pb::ComparisonRow| {
            [&row.name, &row.before, &row.predicted, &row.measured].map(cell).into()
        };
        let rows =
            [header(&["", "BEFORE", "PREDICTED", "MEASURED"])].into_iter().chain(comparison.iter().map(row));
        text += &format!("\n{}", table("  ", rows));
    }
    if with_spans {
        text += &format!("\nSpans\n{}", waterfall(&spans));
    }
    let passage = |passage: &pb::Passage| json!({"title": passage.title, "sentences": passage.sentences});
    let mut json = decision_json(&decision);
    json["explanation"] = passages.iter().map(passage).collect();
    json["spans"] = spans.iter().map(span_json).collect();
    Report::done(text, json)
}

fn span_json(span: &pb::Span) -> Value {
    json!({
        "span_id": span.span_id,
        "parent_span_id": Some(&span.parent_span_id).filter(|parent| !parent.is_empty()),
        "service": span.service,
        "name": span.name,
        "start": span.start_time.map(|time| time.to_string()),
        "duration_ms": span.duration_seconds * 1e3,
        "attributes": span.attributes,
        "failed": span.failed,
    })
}

/// `spans` are in order of their start.
fn waterfall(spans: &[pb::Span]) -> String {
    let started = |span: &pb::Span| SystemTime::try_from(span.start_time?).ok();
    let Some(origin) = spans.first().and_then(started) else { return "  None were kept.\n".to_owned() };
    let start = |span: &pb::Span| {
        started(span).and_then(|at| at.duration_since(origin).ok()).unwrap_or_default().as_secs_f64()
    };
    let whole = spans.iter().map(|span| start(span) + span.duration_seconds).fold(1e-9, f64::max);
    let is_root = |span: &&pb::Span| spans.iter().all(|other| other.span_id != span.parent_span_id);
    let (mut waiting, mut rows): (Vec<_>, _) =
        (spans.iter().rev().filter(is_root).map(|root| (root, 0)).collect(), Vec::new());
    while let Some((span, depth)) = waiting.pop().filter(|_| rows.len() < spans.len()) {
        let [before, length] = [start(span), span.duration_seconds]
            .map(|seconds| (BAR_CELLS * seconds / whole).round() as usize);
        let subject =
            span.attributes.get("operator").map(|operator| format!(" {operator}")).unwrap_or_default();
        let failed = if span.failed { " (failed)" } else { "" };
        rows.push(vec![
            format!(
                "{}{}{subject}{failed}",
                "  ".repeat(depth.min(DEEPEST_SPAN)),
                span.name.trim_start_matches("weir.v1.")
            ),
            span.attributes.get("node").unwrap_or(&span.service).clone(),
            show_duration(span.duration_seconds),
            format!("|{}{}", " ".repeat(before), "=".repeat(length.max(1))),
        ]);
        waiting.extend(
            spans
                .iter()
                .rev()
                .filter(|child| child.parent_span_id == span.span_id)
                .map(|child| (child, depth + 1)),
        );
    }
    table("  ", rows)
}

async fn pipeline(mut client: Client, name: String) -> Outcome {
    let request = pb::ExplainPipelineRequest { pipeline: name.clone() };
    let pb::ExplainPipelineResponse { figures, latency, tuner, warnings } =
        client.explain_pipeline(request).await?.into_inner();
    let mut text = latency.as_ref().map(breakdown_text).unwrap_or_default();
    if let Some((model, forecast)) = tuner.as_ref().and_then(|model| Some((model, model.forecasts.first()?)))
    {
        let sentence = format!(
            "The tuner reckons that the load needs {:.0}m on {}, its busiest node. With {}m there, it expects a late interval with a chance of {}.",
            model.demand_millicores,
            model.node,
            model.limit_millicores,
            weir_control::placement::alternatives::show_chance(forecast.chance_late)
        );
        text += &format!("\n{}", wrapped(&sentence, "", ""));
    }
    text.extend(warnings.iter().map(|warning| format!("warning: {warning}\n")));
    let json = json!({
        "pipeline": name,
        "figures": figures.as_ref().map(figures_json),
        "latency": latency.as_ref().map(breakdown_json),
        "tuner": tuner.as_ref().map(model_json),
        "warnings": warnings,
    });
    Report::done(text, json)
}

fn parts(delays: Option<pb::Delays>) -> [f64; 4] {
    let delays = delays.unwrap_or_default();
    [delays.queue_seconds, delays.processing_seconds, delays.throttling_seconds, delays.link_seconds]
}

fn breakdown_text(latency: &pb::LatencyBreakdown) -> String {
    let summary = wrapped(&latency.summary, "", "");
    if latency.stages.is_empty() {
        return summary;
    }
    let row = |name: &str, place: String, delays| {
        let cells = parts(delays).into_iter().chain([parts(delays).iter().sum()]);
        let cell = |seconds: f64| shown(Some(seconds).filter(|seconds| *seconds > 0.0), show_duration);
        [name.to_owned(), place].into_iter().chain(cells.map(cell)).collect()
    };
    let stage = |pb::Stage { operator, node, from_node, delays }: &pb::Stage| {
        row(
            operator,
            if from_node.is_empty() || from_node == node {
                node.clone()
            } else {
                format!("{from_node} -> {node}")
            },
            *delays,
        )
    };
    let rows =
        [header(&["OPERATOR", "NODE", "QUEUES", "PROCESSING", "THROTTLING", "LINKS", "TOTAL"])].into_iter();
    let rows =
        rows.chain(latency.stages.iter().map(stage)).chain([row("in all", String::new(), latency.total)]);
    let mean = shown(latency.mean_seconds, show_duration);
    format!(
        "{summary}\n{}\nThese are means, on the slowest path. The mean measured at the sink is {mean}.\n",
        table("  ", rows)
    )
}

fn breakdown_json(latency: &pb::LatencyBreakdown) -> Value {
    let delays = |delays| {
        let [queues, processing, throttling, links] = parts(delays).map(|seconds| seconds * 1e3);
        json!({"queues_ms": queues, "processing_ms": processing, "throttling_ms": throttling, "links_ms": links})
    };
    let stage = |stage: &pb::Stage| {
        let from_node = Some(&stage.from_node).filter(|node| !node.is_empty());
        json!({"operator": stage.operator, "node": stage.node, "from_node": from_node, "delays": delays(stage.delays)})
    };
    json!({
        "summary": latency.summary,
        "sink": Some(&latency.sink).filter(|sink| !sink.is_empty()),
        "mean_ms": millis(latency.mean_seconds),
        "p95_ms": millis(latency.p95_seconds),
        "slo_p95_ms": latency.objective_seconds * 1e3,
        "total": (!latency.stages.is_empty()).then(|| delays(latency.total)),
        "stages": latency.stages.iter().map(stage).collect::<Value>(),
    })
}

fn model_json(model: &pb::TunerModel) -> Value {
    let point = |point: &pb::CurvePoint| json!({"limit_millicores": point.limit_millicores, "p95_ms": point.p95_ms, "low_p95_ms": point.low_p95_ms, "high_p95_ms": point.high_p95_ms});
    let has_curve = !model.curve.is_empty();
    json!({
        "strategy": word(model.strategy().as_str_name(), "STRATEGY_"),
        "node": has_curve.then_some(&model.node),
        "demand_millicores": has_curve.then_some(model.demand_millicores),
        "limit_millicores": has_curve.then_some(model.limit_millicores),
        "curve": model.curve.iter().map(point).collect::<Value>(),
    })
}
