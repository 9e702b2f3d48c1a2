//! `savings`.

use std::time::Duration;

use serde_json::{Value, json};
use weir_model::units::{parse_duration, show_bytes, show_duration};
use weir_proto::v1 as pb;

use crate::common::{
    client,
    output::{Outcome, Report, header, table},
};

const MOST_LISTED: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// One pipeline, with its instances [default: all]
    pipeline: Option<String>,
    /// How far back to look
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "24h")]
    since: Duration,
    #[command(flatten)]
    client: client::Args,
}

impl Args {
    pub async fn run(self, server: &str) -> Outcome {
        let request = pb::GetSavingsRequest {
            pipeline: self.pipeline.unwrap_or_default(),
            since_seconds: Some(self.since.as_secs_f64()),
        };
        let response = self.client.connect(server).await?.get_savings(request).await?.into_inner();
        let (since, total) =
            (response.since.unwrap_or_default().to_string(), response.total.unwrap_or_default());
        let pipelines: Value = response.pipelines.iter().map(savings_json).collect();
        let json = json!({"since": since, "total": savings_json(&total), "pipelines": pipelines});
        Report::done(text(&since, &total, response.pipelines), json)
    }
}

fn savings_json(savings: &pb::Savings) -> Value {
    let usage = |usage: Option<pb::Usage>, basis: &str| {
        usage.map(|pb::Usage { cpu_reserved_core_seconds, wan_bytes, usd, on_time_seconds }| {
            json!({
                "basis": basis, "cpu_reserved_core_seconds": cpu_reserved_core_seconds, "wan_bytes": wan_bytes,
                "usd": usd, "on_time_seconds": on_time_seconds,
            })
        })
    };
    json!({
        "name": Some(&savings.pipeline).filter(|name| !name.is_empty()),
        "seconds": savings.seconds,
        "cpu_used_core_seconds": savings.cpu_used_core_seconds,
        "actual": usage(savings.actual, "measured"),
        "baseline": usage(savings.baseline, "modelled"),
        "advised": usage(savings.advised, "modelled"),
    })
}

fn core_time(seconds: f64) -> String {
    if seconds < 3600.0 {
        format!("{seconds:.1} core-seconds")
    } else {
        format!("{:.2} core-hours", seconds / 3600.0)
    }
}

fn hours(seconds: f64) -> String {
    if seconds < 3600.0 { show_duration(seconds) } else { format!("{:.1} hours", seconds / 3600.0) }
}

fn dollars(usd: f64) -> String {
    if usd > 0.0 && usd < 1.0 { format!("${usd:.4}") } else { format!("${usd:.2}") }
}

/// Says how much less `now` is than `before`, or how much more.
fn saved(before: f64, now: f64, show: &dyn Fn(f64) -> String) -> String {
    let share = if before > 0.0 {
        format!(" ({:.0}%)", 100.0 * (before - now).abs() / before)
    } else {
        String::new()
    };
    match show((before - now).abs()) {
        amount if amount == show(0.0) => "the same".to_owned(),
        amount => format!("{amount} {}{share}", if now < before { "less" } else { "more" }),
    }
}

fn text(since: &str, total: &pb::Savings, mut pipelines: Vec<pb::Savings>) -> String {
    if total.seconds == 0.0 {
        return format!("Nothing has been measured since {since}.");
    }
    let [actual, baseline] = [total.actual, total.baseline].map(Option::unwrap_or_default);
    let share = |seconds: f64| format!("{:.1}%", 100.0 * seconds / total.seconds);
    let row = |name: &str,
               figure: fn(&pb::Usage) -> f64,
               show: &dyn Fn(f64) -> String,
               gap: &dyn Fn(f64, f64) -> String| {
        let cells = [
            name.to_owned(),
            show(figure(&actual)),
            show(figure(&baseline)),
            gap(figure(&baseline), figure(&actual)),
        ];
        let advised = total
            .advised
            .into_iter()
            .flat_map(|own| [show(figure(&own)), gap(figure(&actual), figure(&own))]);
        cells.into_iter().chain(advised).collect::<Vec<_>>()
    };
    let amount = |name, figure, show: &dyn Fn(f64) -> String| {
        row(name, figure, show, &|before, now| saved(before, now, show))
    };
    let columns =
        ["", "MEASURED", "STATIC (MODELLED)", "WEIR TOOK", "ADVISED (MODELLED)", "ACTING WOULD TAKE"];
    let rows = [
        header(&columns[..if total.advised.is_some() { 6 } else { 4 }]),
        amount("CPU reserved", |own| own.cpu_reserved_core_seconds, &core_time),
        amount("WAN traffic", |own| own.wan_bytes, &show_bytes),
        amount("money", |own| own.usd, &dollars),
        row("within the objective", |own| own.on_time_seconds, &share, &|before, now| {
            format!("{:+.1} points", 100.0 * (now - before) / total.seconds)
        }),
    ];
    let (measured, used) = (hours(total.seconds), core_time(total.cpu_used_core_seconds));
    let mut text = format!(
        "Since {since}, pipelines were measured for {measured} in all, and used {used}.\n\n{}",
        table("", rows)
    );
    text += "\nSTATIC is the same load in the first placement, on fixed limits that its peak fills to 80%.\n";
    text += match actual.usd + baseline.usd > 0.0 {
        true => "Money follows from the traffic and the prices that you have declared.\n",
        false => "No price that you have declared applies to this traffic.\n",
    };
    if pipelines.len() > 1 {
        let reserved = |own: &pb::Savings| own.actual.unwrap_or_default().cpu_reserved_core_seconds;
        pipelines.sort_by(|a, b| reserved(b).total_cmp(&reserved(a)));
        let rows = pipelines.iter().take(MOST_LISTED).map(pipeline_row);
        let columns = header(&[
            "PIPELINE",
            "CPU RESERVED",
            "AGAINST STATIC",
            "WAN TRAFFIC",
            "AGAINST STATIC",
            "ON TIME",
        ]);
        text += &format!("\n{}", table("", [columns].into_iter().chain(rows)));
        text.extend(
            (pipelines.len() > MOST_LISTED).then(|| format!("`--json` lists all {}.\n", pipelines.len())),
        );
    }
    text
}

fn pipeline_row(savings: &pb::Savings) -> Vec<String> {
    let [actual, baseline] = [savings.actual, savings.baseline].map(Option::unwrap_or_default);
    vec![
        savings.pipeline.clone(),
        core_time(actual.cpu_reserved_core_seconds),
        saved(baseline.cpu_reserved_core_seconds, actual.cpu_reserved_core_seconds, &core_time),
        show_bytes(actual.wan_bytes),
        saved(baseline.wan_bytes, actual.wan_bytes, &show_bytes),
        format!("{:.1}%", 100.0 * actual.on_time_seconds / savings.seconds.max(f64::MIN_POSITIVE)),
    ]
}
