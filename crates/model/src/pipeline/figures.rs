//! Checks the figures that pipelines and scenarios have in common: weights, costs and bounds.

use weir_proto::v1 as pb;

use crate::basics::problem::Problems;

pub(crate) fn check_weights(objective: Option<pb::Objective>, problems: &mut Problems) -> Terms {
    let given = objective.unwrap_or(pb::Objective { latency: 0.4, wan: 0.2, money: 0.2, downtime: 0.2 });
    let weights = [
        ("latency", given.latency),
        ("wan", given.wan),
        ("money", given.money),
        ("downtime", given.downtime),
    ]
    .map(|(field, weight)| problems.non_negative("objective", field, weight));
    if weights == [0.0; 4] {
        problems.add("objective", "all weights are 0", "give latency, wan, money or downtime a weight");
    }
    let [latency, wan, money, downtime] = weights.map(|weight| weight / weights.iter().sum::<f64>());
    Terms { latency, wan, money, downtime }
}

pub(crate) fn check_overheads(overheads: Option<pb::Overheads>, problems: &mut Problems) -> pb::Overheads {
    let given = overheads.unwrap_or_default();
    let figures = [
        ("worker_cores", given.worker_cores),
        ("batch_cpu_seconds", given.batch_cpu_seconds),
        ("crossing_cpu_seconds", given.crossing_cpu_seconds),
        ("crossing_seconds", given.crossing_seconds),
        ("pause_seconds", given.pause_seconds),
    ];
    for (field, value) in figures {
        problems.non_negative("overheads", field, value);
    }
    given
}

pub(crate) fn check_figures(at: &str, operator: &pb::Operator, problems: &mut Problems) {
    let figures = [
        ("rate", operator.rate),
        ("event_size_bytes", operator.event_size_bytes),
        ("cpu_seconds", Some(operator.cpu_seconds)),
        ("memory_bytes", Some(operator.memory_bytes)),
        ("window", Some(operator.window)),
        ("state_bytes", operator.state_bytes),
        ("paused_state_bytes", operator.paused_state_bytes),
        ("cached_state_bytes", operator.cached_state_bytes),
        ("selectivity", operator.selectivity),
        ("size_ratio", operator.size_ratio),
        ("gather_seconds", Some(operator.gather_seconds)),
        ("batch_cpu_seconds", operator.batch_cpu_seconds),
        ("pause_seconds", operator.pause_seconds),
        ("max_latency_seconds", operator.max_latency_seconds),
    ];
    for (field, value) in figures {
        problems.non_negative(at, field, value.unwrap_or_default());
    }
}

pub(crate) fn check_latency_bounds(
    at: &str,
    operator: &pb::Operator,
    is_sink: bool,
    problems: &mut Problems,
) {
    if operator.max_latency_seconds.is_some() && !is_sink {
        let message = format!("only a sink takes `max_latency`, and `{}` has an output", operator.name);
        problems.add(format!("{at}.max_latency_seconds"), message, "move it to the sink");
    }
    match &operator.slo {
        Some(slo) if is_sink => crate::pipeline::slo::check(&format!("{at}.slo"), slo, problems),
        Some(_) => {
            problems.add(format!("{at}.slo"), "latency is measured at sinks only", "move `slo` to a sink")
        }
        None => {}
    }
}

/// This holds a figure for each of the four metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Terms {
    pub latency: f64,
    pub wan: f64,
    pub money: f64,
    pub downtime: f64,
}
