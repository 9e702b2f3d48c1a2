//! The operators between sources and sinks. They know nothing of streams, queues or moves.

mod annotate;
mod bloom;
mod by_expression;
mod distinct;
pub mod expression;
mod external;
mod interpolate;
mod join;
mod kalman;
mod keyed;
mod per_key;
mod range;
mod regression;
mod running_count;
mod scoring;
mod senml_parse;
mod split;
mod tallies;
mod window;
mod window_average;

use weir_model::catalog::Config;

use crate::api::{Operator, OperatorContext, OperatorSpec};
pub use external::find_program;
use per_key::PerKey;

pub fn build(spec: &OperatorSpec, context: &OperatorContext) -> anyhow::Result<Box<dyn Operator>> {
    let file = |name: &str| spec.file(name, context);
    Ok(match &spec.config {
        Config::SenmlParse { field } => Box::new(senml_parse::SenmlParse { field: field.clone() }),
        Config::Filter(filter) => Box::new(filter.clone()),
        Config::Map(map) => Box::new(map.clone()),
        Config::Route(route) => Box::new(route.clone()),
        Config::Split(split) => Box::new(split.clone()),
        Config::Rejoin(patience) => Box::new(split::Rejoin::new(patience)),
        Config::Join(config) => Box::new(join::Join::new(config, &spec.senders)),
        Config::CountWindow(config) => Box::new(window::ByCount::new(config)),
        Config::TimeWindow(config) => Box::new(window::ByTime::new(config)),
        Config::WindowAverage(config) => Box::new(window_average::WindowAverage::new(config)),
        Config::RunningCount(config) => Box::new(running_count::RunningCount::new(config)),
        Config::RangeFilter(config) => Box::new(range::RangeFilter::new(config)),
        Config::BloomFilter(config) => Box::new(bloom::BloomFilter::load(config, &file(&config.members)?)?),
        Config::Annotate(config) => Box::new(annotate::Annotate::load(config, &file(&config.table)?)?),
        Config::Interpolate(config) => Box::new(PerKey::new(&config.keys, config.clone())),
        Config::Kalman(config) => Box::new(PerKey::new(&config.series.keys, config.clone())),
        Config::SlidingRegression(config) => Box::new(PerKey::new(&config.series.keys, config.clone())),
        Config::DistinctCount(config) => Box::new(PerKey::new(&config.series.keys, config.clone())),
        Config::DecisionTree(config) => Box::new(scoring::tree(config, &file(&config.model)?)?),
        Config::LinearRegression(config) => Box::new(scoring::linear(config, &file(&config.model)?)?),
        Config::External(config) => Box::new(external::External::start(config, spec, context)?),
        _ => anyhow::bail!("it is a source or a sink"),
    })
}

/// Converts state that was built under `old` for use under `new`. Returns `None` if it needs no change.
pub fn carry_over(old: &Config, new: &Config, state: &[u8]) -> Option<Vec<u8>> {
    let carried = match (old, new) {
        _ if !new.continues(old) => return Some(Vec::new()),
        (Config::CountWindow(old), Config::CountWindow(new)) => {
            window::carry_over(&old.window, &new.window, state)?
        }
        (Config::TimeWindow(old), Config::TimeWindow(new)) => {
            window::carry_over(&old.window, &new.window, state)?
        }
        (Config::WindowAverage(old), Config::WindowAverage(new)) => {
            window_average::carry_over(old, new, state)?
        }
        (Config::Interpolate(old), Config::Interpolate(new)) => interpolate::carry_over(old, new, state)?,
        _ => return None,
    };
    // State that cannot be read is left as it is, for the operator to report.
    carried.ok()
}

#[cfg(test)]
mod tests;
