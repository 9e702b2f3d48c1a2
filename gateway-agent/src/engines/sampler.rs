//! Turns an engine's counters into the samples that Weir's own workers give.

use std::collections::BTreeMap;

use weir_model::pipeline::streams;
use weir_proto::v1 as pb;

use super::{CpuTime, Reading};

#[derive(Default)]
pub struct Sampler {
    /// The key is the task's series.
    tasks: BTreeMap<String, pb::TaskCounters>,
    cpu: BTreeMap<String, CpuTime>,
    /// These are seconds on a steady clock.
    sampled_at: Option<f64>,
    limited_at: f64,
    limit_millicores: u32,
    granted_cpu_seconds: f64,
}

/// Returns what a task did between two readings, or `None` if it was not counted again or has started over.
fn difference(old: &pb::TaskCounters, new: &pb::TaskCounters) -> Option<pb::TaskCounters> {
    let lane = |lane: &pb::PriorityLatency| {
        let before = old.latencies.iter().find(|before| before.priority == lane.priority);
        let (before, now) = (buckets(before), buckets(Some(lane)));
        let added = now.iter().map(|(bound, count)| {
            (*bound, count.saturating_sub(before.get(bound).copied().unwrap_or_default()))
        });
        let (upper_bounds_micros, counts) = added.filter(|(_, count)| *count > 0).unzip();
        pb::PriorityLatency {
            priority: lane.priority,
            histogram: Some(pb::Histogram { upper_bounds_micros, counts }),
        }
    };
    Some(pb::TaskCounters {
        seconds: Some(new.seconds - old.seconds).filter(|seconds| *seconds > 0.0 && seconds.is_finite())?,
        events_in: new.events_in.checked_sub(old.events_in)?,
        events_out: new.events_out.checked_sub(old.events_out)?,
        bytes_in: new.bytes_in.checked_sub(old.bytes_in)?,
        bytes_out: new.bytes_out.checked_sub(old.bytes_out)?,
        busy_seconds: Some(new.busy_seconds - old.busy_seconds)
            .filter(|busy| (0.0..1e9).contains(busy))
            .unwrap_or_default(),
        latencies: new
            .latencies
            .iter()
            .filter(|lane| pb::Priority::try_from(lane.priority).is_ok())
            .map(lane)
            .collect(),
        ..Default::default()
    })
}

fn buckets(lane: Option<&pb::PriorityLatency>) -> BTreeMap<u64, u64> {
    let histograms = lane.into_iter().flat_map(|lane| &lane.histogram);
    histograms
        .flat_map(|own| own.upper_bounds_micros.iter().copied().zip(own.counts.iter().copied()))
        .collect()
}

/// A step is one task's last two readings and their difference.
type Step<'a> = (&'a pb::TaskCounters, &'a pb::TaskCounters, pb::TaskCounters);

/// Builds an operator's sample. Its `cpu_seconds` hold the busy time until `share_out` replaces them.
fn operator(deployment: &pb::Deployment, name: &str, steps: &[Step]) -> Option<pb::OperatorSample> {
    let pipeline = deployment.pipeline.as_ref()?;
    let seconds = steps.iter().map(|(.., done)| done.seconds).sum::<f64>() / steps.len() as f64;
    // Tasks are counted at different moments, so each is scaled to the same time.
    let sum =
        |of: fn(&Step) -> f64| steps.iter().map(|step| of(step) * seconds / step.2.seconds).sum::<f64>();
    let level = |of: fn(&pb::TaskCounters) -> u64| {
        steps.iter().map(|(_, new, _)| of(new)).fold(0, u64::saturating_add)
    };
    let offered =
        sum(|(old, new, done)| done.events_in as f64 + new.backlog_events as f64 - old.backlog_events as f64);
    Some(pb::OperatorSample {
        name: name.to_owned(),
        epoch: deployment.operators.get(name)?.epoch,
        seconds,
        events_in: sum(|step| step.2.events_in as f64).round() as u64,
        events_out: sum(|step| step.2.events_out as f64).round() as u64,
        bytes_in: sum(|step| step.2.bytes_in as f64).round() as u64,
        bytes_out: sum(|step| step.2.bytes_out as f64).round() as u64,
        cpu_seconds: sum(|step| step.2.busy_seconds),
        offered_events: streams::is_source(pipeline, name).then_some(offered.max(0.0)),
        outputs: pipeline
            .streams
            .iter()
            .filter(|stream| stream.from == name)
            .map(|stream| stream.to.clone())
            .collect(),
        latencies: steps.iter().flat_map(|(.., done)| done.latencies.clone()).collect(),
        levels: Some(pb::OperatorLevels {
            backlog_events: level(|task| task.backlog_events),
            state_bytes: level(|task| task.state_bytes),
            totals: Some(pb::OperatorTotals {
                events_in: level(|task| task.events_in),
                events_out: level(|task| task.events_out),
                ..Default::default()
            }),
            ..Default::default()
        }),
        ..Default::default()
    })
}

/// Divides the CPU among the operators by busy time, or evenly where the engine reports none.
fn share_out(cores: f64, operators: &mut [pb::OperatorSample]) {
    let all_busy: f64 = operators.iter().map(|own| own.cpu_seconds / own.seconds).sum();
    let even = 1.0 / operators.len() as f64;
    for own in operators {
        let share = if all_busy > 0.0 { own.cpu_seconds / own.seconds / all_busy } else { even };
        own.cpu_seconds = cores * share * own.seconds;
    }
}

impl Sampler {
    pub fn set_limit(&mut self, millicores: u32, now: f64) {
        self.granted_cpu_seconds += f64::from(self.limit_millicores) / 1000.0 * (now - self.limited_at);
        (self.limit_millicores, self.limited_at) = (millicores, now);
    }

    /// Returns a sample, or `None` for the first reading and for one that shares no process with the last.
    pub fn sample(
        &mut self,
        deployment: &pb::Deployment,
        node: &str,
        reading: Reading,
        now: f64,
    ) -> Option<pb::WorkerSample> {
        self.set_limit(self.limit_millicores, now);
        let tasks = reading.tasks.into_iter().map(|task| (task.series.clone(), task)).collect();
        let (old_tasks, old_cpu) =
            (std::mem::replace(&mut self.tasks, tasks), std::mem::replace(&mut self.cpu, reading.cpu));
        let granted_cpu_seconds = std::mem::take(&mut self.granted_cpu_seconds);
        let seconds = Some(now - self.sampled_at.replace(now)?).filter(|seconds| *seconds > 0.0)?;
        let spent = |of: fn(&CpuTime) -> f64| {
            let each = self.cpu.iter().filter_map(|(key, new)| Some(of(new) - of(old_cpu.get(key)?)));
            each.filter(|spent| *spent >= 0.0).reduce(|sum, spent| sum + spent)
        };
        let cpu_seconds = spent(|time| time.used_seconds)?;
        let mut steps: BTreeMap<&str, Vec<Step>> = BTreeMap::new();
        let is_here = |task: &&pb::TaskCounters| {
            deployment.operators.get(&task.operator).is_some_and(|owner| owner.node == node)
        };
        for new in self.tasks.values().filter(is_here) {
            if let Some(step) =
                old_tasks.get(&new.series).and_then(|old| Some((old, new, difference(old, new)?)))
            {
                steps.entry(&new.operator).or_default().push(step);
            }
        }
        let mut operators: Vec<_> =
            steps.iter().filter_map(|(name, steps)| operator(deployment, name, steps)).collect();
        share_out(cpu_seconds / seconds, &mut operators);
        Some(pb::WorkerSample {
            memory_bytes: 0,
            pipeline: deployment.pipeline.as_ref()?.name.clone(),
            uid: deployment.uid.clone(),
            seconds,
            cpu_seconds,
            throttled_seconds: spent(|time| time.throttled_seconds).unwrap_or_default(),
            limit_millicores: self.limit_millicores,
            granted_cpu_seconds,
            operators,
            lent_cpu_seconds: 0.0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deployment() -> pb::Deployment {
        let here = || pb::Ownership { node: "gw".into(), ..Default::default() };
        let streams = vec![pb::Stream { from: "in".into(), to: "out".into(), ..Default::default() }];
        pb::Deployment {
            pipeline: Some(pb::Pipeline { streams, ..Default::default() }),
            operators: [("in".into(), here()), ("out".into(), here())].into(),
            ..Default::default()
        }
    }

    fn task(
        series: &str,
        seconds: f64,
        events_in: u64,
        busy_seconds: f64,
        backlog_events: u64,
    ) -> pb::TaskCounters {
        let operator = series.split('/').next().unwrap().into();
        pb::TaskCounters {
            operator,
            series: series.into(),
            seconds,
            events_in,
            busy_seconds,
            backlog_events,
            ..Default::default()
        }
    }

    fn reading(used_seconds: f64, tasks: Vec<pb::TaskCounters>) -> Reading {
        Reading { tasks, cpu: [("jvm".into(), CpuTime { used_seconds, throttled_seconds: 0.0 })].into() }
    }

    #[test]
    fn rates_are_by_the_engines_own_time_and_load_includes_what_piles_up() {
        let (mut sampler, deployment) = (Sampler::default(), deployment());
        let first = reading(7.0, vec![task("in/1", 50.0, 5000, 1.0, 0), task("out/1", 9.0, 0, 0.0, 0)]);
        assert_eq!(sampler.sample(&deployment, "gw", first, 100.0), None);
        sampler.set_limit(500, 101.0);
        let second =
            reading(8.0, vec![task("in/1", 54.0, 5400, 2.0, 400), task("out/1", 10.0, 100, 0.75, 0)]);
        let sample = sampler.sample(&deployment, "gw", second, 102.0).unwrap();
        assert_eq!((sample.seconds, sample.cpu_seconds, sample.granted_cpu_seconds), (2.0, 1.0, 0.5));
        let figures = |own: &pb::OperatorSample| {
            (own.seconds, own.events_in, own.offered_events, own.cpu_seconds / own.seconds)
        };
        let figures: Vec<_> = sample.operators.iter().map(figures).collect();
        assert_eq!(figures, [(4.0, 400, Some(800.0), 0.125), (1.0, 100, None, 0.375)]);
    }

    #[test]
    fn a_task_that_started_over_or_was_not_counted_again_is_unknown_and_not_idle() {
        let (mut sampler, deployment) = (Sampler::default(), deployment());
        let mut reported = |now: f64, tasks| {
            let sample = sampler.sample(&deployment, "gw", reading(now, tasks), now);
            sample.map(|sample| sample.operators.iter().map(|own| own.events_in).collect::<Vec<_>>())
        };
        reported(1.0, vec![task("in/1", 1.0, 100, 0.0, 0), task("out/1", 1.0, 100, 0.0, 0)]);
        assert_eq!(
            reported(2.0, vec![task("in/1", 2.0, 3, 0.0, 0), task("out/1", 1.0, 100, 0.0, 0)]),
            Some(vec![])
        );
        assert_eq!(
            reported(3.0, vec![task("in/1", 3.0, 13, 0.0, 0), task("out/2", 5.0, 900, 0.0, 0)]),
            Some(vec![10])
        );
    }
}
