//! Writes a scenario as a file for people to edit, with the keys that the cost model reads.

use serde_json::{Map, Value, json};
use weir_proto::v1 as pb;

use crate::basics::units::word;

use crate::pipeline::prices::TARIFFS;

/// Measurements have no more significant digits than this.
const SIGNIFICANT_DIGITS: usize = 5;

fn rounded(value: f64) -> f64 {
    format!("{value:.*e}", SIGNIFICANT_DIGITS - 1).parse().unwrap_or(value)
}

fn number(value: impl Into<Option<f64>>) -> Value {
    match value.into().map(rounded) {
        Some(whole) if whole.fract() == 0.0 && whole.abs() < 1e15 => (whole as i64).into(),
        other => other.into(),
    }
}

/// `units` must be ordered from large to small.
fn quantity(value: impl Into<Option<f64>>, units: &[(f64, &str)]) -> Value {
    let written = |value: f64| {
        let (factor, name) = units.iter().find(|(factor, _)| value >= *factor).or(units.last())?;
        Some(format!("{}{name}", rounded(value / factor)))
    };
    value.into().and_then(written).into()
}

fn duration(seconds: impl Into<Option<f64>>) -> Value {
    quantity(seconds, &[(1.0, "s"), (1e-3, "ms"), (1e-6, "us")])
}

fn size(bytes: impl Into<Option<f64>>) -> Value {
    quantity(bytes, &[(1e9, "GB"), (1e6, "MB"), (1e3, "KB"), (1.0, "B")])
}

fn bandwidth(bps: impl Into<Option<f64>>) -> Value {
    quantity(bps, &[(1e9, "Gbps"), (1e6, "Mbps"), (1e3, "Kbps"), (1.0, "bps")])
}

fn unless_zero(value: f64) -> Option<f64> {
    (value != 0.0).then_some(value)
}

fn lan(lan: pb::Lan) -> Value {
    json!({"latency": duration(lan.latency_seconds), "bandwidth": bandwidth(lan.bandwidth_bps)})
}

fn operator(operator: &pb::Operator) -> Value {
    json!({
        "name": operator.name,
        "pin": operator.pin,
        "allow": operator.allow,
        "rate": number(operator.rate),
        "event_size": size(operator.event_size_bytes),
        "cpu": duration(operator.cpu_seconds),
        "memory": size(unless_zero(operator.memory_bytes)),
        "window": number(unless_zero(operator.window)),
        "state": size(operator.state_bytes),
        "paused_state": size(operator.paused_state_bytes),
        "cached_state": size(operator.cached_state_bytes),
        "selectivity": number(operator.selectivity),
        "size_ratio": number(operator.size_ratio),
        "max_latency": duration(operator.max_latency_seconds),
        "gather": duration(unless_zero(operator.gather_seconds)),
        "batch_cpu": duration(operator.batch_cpu_seconds),
        "pause": duration(operator.pause_seconds),
    })
}

pub fn scenario(scenario: &pb::Scenario) -> Value {
    let site = |site: &pb::Site| json!({"name": site.name, "kind": word(site.kind().as_str_name(), "SITE_KIND_"), "lan": site.lan.map(lan), "labels": site.labels});
    let link = |link: &pb::Link| {
        json!({
            "between": link.between,
            "latency": duration(link.latency_seconds),
            "bandwidth": bandwidth(link.bandwidth_bps),
            "reverse_bandwidth": bandwidth(link.reverse_bandwidth_bps),
            "price_per_gb": number(unless_zero(link.price_per_gb)),
        })
    };
    let node = |node: &pb::Node| {
        json!({
            "name": node.name,
            "site": node.site,
            "cores": number(node.cores),
            "speed": number(node.speed),
            "memory": size(node.memory_bytes),
            "lan": node.lan.map(lan),
            "schedulable": node.schedulable.filter(|is| !is),
            "labels": node.labels,
        })
    };
    let stream = |stream: &pb::Stream| json!({"from": stream.from, "to": stream.to, "share": number(stream.share.filter(|share| *share != 1.0))});
    let objective = |pb::Objective { latency, wan, money, downtime }| json!({"latency": number(latency), "wan": number(wan), "money": number(money), "downtime": number(downtime)});
    let prices = |prices: pb::Prices| {
        json!({
            "million_messages": number(prices.million_messages),
            "million_connection_minutes": number(prices.million_connection_minutes),
            "message_size": prices.message_size_bytes,
            "tariff": TARIFFS.iter().find(|(_, tariff)| *tariff == prices.tariff()).map(|(name, _)| name),
            "other_messages": number(unless_zero(prices.other_messages_per_second)),
        })
    };
    let overheads = |overheads: pb::Overheads| {
        json!({
            "worker": number(unless_zero(overheads.worker_cores)),
            "batch_cpu": duration(unless_zero(overheads.batch_cpu_seconds)),
            "crossing_cpu": duration(unless_zero(overheads.crossing_cpu_seconds)),
            "crossing": duration(unless_zero(overheads.crossing_seconds)),
            "pause": duration(unless_zero(overheads.pause_seconds)),
        })
    };
    let whole = json!({
        "version": 1,
        "sites": scenario.sites.iter().map(site).collect::<Value>(),
        "links": scenario.links.iter().map(link).collect::<Value>(),
        "nodes": scenario.nodes.iter().map(node).collect::<Value>(),
        "operators": scenario.operators.iter().map(operator).collect::<Value>(),
        "streams": scenario.streams.iter().map(stream).collect::<Value>(),
        "placement": scenario.placement,
        "objective": scenario.objective.map(objective),
        "prices": scenario.prices.map(prices),
        "pause_budget": duration(scenario.pause_budget_seconds),
        "restart": duration(unless_zero(scenario.restart_seconds)),
        "max_utilisation": number(scenario.max_utilisation),
        "overheads": scenario.overheads.map(overheads),
        "routing": (scenario.routing() == pb::Routing::Chosen).then_some("chosen"),
        "queueing": (scenario.queueing() == pb::Queueing::Isolated).then_some("isolated"),
    });
    without_blanks(whole).unwrap_or_default()
}

fn without_blanks(value: Value) -> Option<Value> {
    let kept = match value {
        Value::Array(items) => items.into_iter().filter_map(without_blanks).collect(),
        Value::Object(entries) => {
            entries.into_iter().filter_map(|(key, value)| Some((key, without_blanks(value)?))).collect()
        }
        other => other,
    };
    (![Value::Null, json!(""), json!([]), json!({})].contains(&kept)).then_some(kept)
}

/// Writes a mapping as YAML, with a line for each item of its lists and of its `placement`.
pub fn yaml(document: &Value) -> String {
    let entry = |(key, value): (&String, &Value)| match value {
        Value::Array(items) => format!(
            "{key}:\n{}",
            items.iter().map(|item| format!("  - {}\n", flow(item))).collect::<String>()
        ),
        Value::Object(entries) if key == "placement" => {
            format!("{key}:\n  {}\n", pairs(entries).join("\n  "))
        }
        other => format!("{key}: {}\n", flow(other)),
    };
    document.as_object().into_iter().flatten().map(entry).collect()
}

fn pairs(entries: &Map<String, Value>) -> Vec<String> {
    entries.iter().map(|(key, value)| format!("{}: {}", scalar(key), flow(value))).collect()
}

fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => scalar(text),
        Value::Array(items) => format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", ")),
        Value::Object(entries) => format!("{{{}}}", pairs(entries).join(", ")),
        other => other.to_string(),
    }
}

/// Quotes the text, unless no YAML parser could take it for anything else.
fn scalar(text: &str) -> String {
    const KEYWORDS: [&str; 12] =
        ["true", "false", "null", "yes", "no", "on", "off", "y", "n", "nan", "inf", "infinity"];
    let is_name = text.starts_with(|first: char| first.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
        && !KEYWORDS.contains(&text.to_lowercase().as_str());
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_quantity = unit.chars().all(|c| c.is_ascii_alphabetic())
        && unit.ends_with(['s', 'B'])
        && !text.starts_with("0x");
    if is_name || is_quantity { text.to_owned() } else { Value::from(text).to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{files::Document, scenario::Scenario};

    #[test]
    fn a_written_scenario_has_the_same_price_whatever_its_names() {
        let text = include_str!("../../../../examples/scenario.yaml");
        let more = "objective: {latency: 3, wan: 1}\nprices: {message_size: 1KiB}\nqueueing: isolated\n";
        for name in
            ["clean", "\"null\"", "\"1e3\"", "\"0x1B\"", "\"007\"", "\"a: b # c\"", "p/clean", "\"No\""]
        {
            let read = |text: &str| Document::parse("test", text).unwrap().scenario_message().unwrap();
            let original = read(&(text.replace("clean", name) + more));
            let price = |message: &pb::Scenario| {
                let scenario = Scenario::new(message).unwrap();
                (scenario.evaluate(&scenario.current).cost.unwrap(), scenario.graph.names)
            };
            for written in [yaml(&scenario(&original)), scenario(&original).to_string()] {
                let ((cost, names), (expected, original_names)) = (price(&read(&written)), price(&original));
                assert!((cost / expected - 1.0).abs() < 1e-9 && names == original_names, "{written}");
            }
        }
    }
}
