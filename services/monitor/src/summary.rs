//! Adds reports up into a snapshot.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::latency::LatencyHistogram;
use weir_proto::v1 as pb;

#[derive(Default)]
pub(crate) struct Summary {
    /// Only these pipelines are wanted, unless it is empty.
    only: BTreeSet<String>,
    nodes: BTreeMap<String, pb::NodeMetrics>,
    links: Vec<pb::LinkLatency>,
    /// By name and uid.
    pipelines: BTreeMap<(String, String), PipelineSums>,
}

#[derive(Default)]
struct PipelineSums {
    workers: BTreeMap<String, WorkerSums>,
    operators: BTreeMap<String, OperatorSums>,
}

#[derive(Default)]
struct WorkerSums {
    seconds: f64,
    cpu_seconds: f64,
    throttled_seconds: f64,
    granted_cpu_seconds: f64,
    lent_cpu_seconds: f64,
    limit_millicores: u32,
    backlog_events: u64,
    memory_bytes: u64,
}

#[derive(Default)]
struct OperatorSums {
    /// These five are from the newest sample of the newest owner.
    epoch: Option<u64>,
    node: String,
    outputs: Vec<String>,
    output_shares: Vec<f64>,
    levels: Option<pb::OperatorLevels>,
    seconds: f64,
    events_in: f64,
    bytes_in: f64,
    events_out: f64,
    bytes_out: f64,
    shed_events: f64,
    /// By the operator that it feeds, where workers count that.
    output_events: BTreeMap<String, f64>,
    reference_cpu_seconds: f64,
    offered_events: Option<f64>,
    latencies: BTreeMap<i32, LatencyHistogram>,
    timing: Option<pb::Timing>,
}

fn ratio(amount: f64, per: f64) -> Option<f64> {
    (per > 0.0).then(|| amount / per)
}

/// Copies an operator's levels. A fleet-wide one has totals for thousands of instances, of which `only` may want few.
fn copy_levels(levels: &pb::OperatorLevels, only: &BTreeSet<String>) -> pb::OperatorLevels {
    let Some(all) =
        levels.totals.as_ref().filter(|all| !only.is_empty() && all.from_instances.len() > only.len())
    else {
        return levels.clone();
    };
    let totals = pb::OperatorTotals {
        from_instances: only
            .iter()
            .filter_map(|name| Some((name.clone(), all.from_instances.get(name)?.clone())))
            .collect(),
        last_rejection: all.last_rejection.clone(),
        last_unclassified: all.last_unclassified.clone(),
        shed: all.shed.clone(),
        faults: all.faults.clone(),
        ..*all
    };
    pb::OperatorLevels {
        totals: Some(totals),
        absent_fields: levels.absent_fields.clone(),
        awaited_input: levels.awaited_input.clone(),
        hot_key: levels.hot_key.clone(),
        ..*levels
    }
}

impl Summary {
    pub fn of(only: BTreeSet<String>) -> Summary {
        Summary { only, ..Summary::default() }
    }
    pub fn add_node<'a>(&mut self, newest_first: impl Iterator<Item = &'a pb::ReportRequest>) {
        for report in newest_first {
            self.nodes.entry(report.node.clone()).or_insert_with(|| {
                self.links.extend_from_slice(if self.only.is_empty() { &report.links } else { &[] });
                pb::NodeMetrics { name: report.node.clone(), capacity: report.capacity }
            });
            for worker in
                report.workers.iter().filter(|own| self.only.is_empty() || self.only.contains(&own.pipeline))
            {
                let pipeline =
                    self.pipelines.entry((worker.pipeline.clone(), worker.uid.clone())).or_default();
                pipeline.add(&report.node, report.capacity.unwrap_or_default().speed, worker, &self.only);
            }
        }
    }

    pub fn finish(mut self, window_seconds: f64) -> pb::Snapshot {
        self.links.sort_by(|a, b| (&a.from, &a.to).cmp(&(&b.from, &b.to)));
        pb::Snapshot {
            window_seconds,
            nodes: self.nodes.into_values().collect(),
            links: self.links,
            pipelines: self.pipelines.into_iter().map(|((name, uid), sums)| sums.finish(name, uid)).collect(),
        }
    }
}

impl PipelineSums {
    fn add(&mut self, node: &str, speed: f64, sample: &pb::WorkerSample, only: &BTreeSet<String>) {
        let backlogs =
            sample.operators.iter().filter_map(|operator| Some(operator.levels.as_ref()?.backlog_events));
        let worker = self.workers.entry(node.to_owned()).or_insert_with(|| WorkerSums {
            limit_millicores: sample.limit_millicores,
            memory_bytes: sample.memory_bytes,
            backlog_events: backlogs.fold(0, u64::saturating_add),
            ..WorkerSums::default()
        });
        worker.seconds += sample.seconds;
        worker.cpu_seconds += sample.cpu_seconds;
        worker.throttled_seconds += sample.throttled_seconds;
        worker.granted_cpu_seconds += sample.granted_cpu_seconds;
        worker.lent_cpu_seconds += sample.lent_cpu_seconds;
        for operator in &sample.operators {
            self.operators.entry(operator.name.clone()).or_default().add(node, speed, operator, only);
        }
    }

    /// Carries the sources' offered load down the graph, by each operator's selectivity.
    fn offered_rates(&self) -> BTreeMap<&str, Option<f64>> {
        let mut waiting_for: BTreeMap<&str, usize> = BTreeMap::new();
        for output in self.operators.values().flat_map(|operator| &operator.outputs) {
            *waiting_for.entry(output).or_default() += 1;
        }
        let sources = self.operators.iter().filter(|(name, _)| !waiting_for.contains_key(name.as_str()));
        let own_load = |sums: &OperatorSums| ratio(sums.offered_events?, sums.seconds);
        let mut known: Vec<_> = sources.map(|(name, sums)| (name.as_str(), own_load(sums))).collect();
        let (mut partial, mut rates) = (BTreeMap::new(), BTreeMap::new());
        while let Some((name, offered)) = known.pop() {
            rates.insert(name, offered);
            let Some(sums) = self.operators.get(name) else { continue };
            let passed = offered
                .and_then(|rate| if rate == 0.0 { Some(0.0) } else { Some(rate * sums.selectivity()?) });
            for (index, output) in sums.outputs.iter().enumerate() {
                let share = sums.output_shares.get(index).unwrap_or(&1.0);
                let counted =
                    sums.output_events.get(output).and_then(|events| ratio(*events, sums.events_in));
                let passed =
                    counted.map_or(passed.map(|passed| passed * share), |counted| Some(offered? * counted));
                let total = partial.entry(output).or_insert(Some(0.0));
                *total = total.zip(passed).map(|(total, passed)| total + passed);
                if *waiting_for.entry(output).and_modify(|inputs| *inputs -= 1).or_default() == 0 {
                    known.push((output, *total));
                }
            }
        }
        rates
    }

    fn finish(self, name: String, uid: String) -> pb::PipelineMetrics {
        let offered = self.offered_rates();
        let operators = self
            .operators
            .iter()
            .map(|(name, sums)| sums.metrics(name, offered.get(name.as_str()).copied().flatten()));
        let operators: Vec<pb::OperatorMetrics> = operators.collect();
        let mut latency = LatencyHistogram::default();
        for histogram in
            operators.iter().flat_map(|operator| &operator.latencies).flat_map(|lane| &lane.histogram)
        {
            latency.merge(histogram);
        }
        let at_sources = |count: fn(&OperatorSums) -> f64| {
            let sources = self.operators.values().filter(|sums| sums.offered_events.is_some());
            sources.filter_map(|sums| ratio(count(sums), sums.seconds)).fold(0.0, |total, rate| total + rate)
        };
        let worker = |(node, sums): (&String, &WorkerSums)| pb::WorkerMetrics {
            node: node.clone(),
            limit_millicores: sums.limit_millicores,
            used_millicores: 1000.0 * sums.cpu_seconds / sums.seconds,
            throttled_share: sums.throttled_seconds / sums.seconds,
            backlog_events: sums.backlog_events,
            memory_bytes: sums.memory_bytes,
            mean_limit_millicores: 1000.0 * sums.granted_cpu_seconds / sums.seconds,
            lent_millicores: 1000.0 * sums.lent_cpu_seconds / sums.seconds,
        };
        pb::PipelineMetrics {
            name,
            uid,
            offered_per_second: at_sources(|sums| sums.offered_events.unwrap_or_default()),
            processed_per_second: at_sources(|sums| sums.events_in),
            shed_per_second: self
                .operators
                .values()
                .filter_map(|sums| ratio(sums.shed_events, sums.seconds))
                .fold(0.0, |total, rate| total + rate),
            p95_seconds: latency.quantile_seconds(0.95),
            latency: Some(latency.to_message()),
            workers: self.workers.iter().map(worker).collect(),
            operators,
        }
    }
}

impl OperatorSums {
    fn add(&mut self, node: &str, speed: f64, sample: &pb::OperatorSample, only: &BTreeSet<String>) {
        if self.epoch < Some(sample.epoch) {
            (self.epoch, self.node) = (Some(sample.epoch), node.to_owned());
            (self.outputs, self.levels) =
                (sample.outputs.clone(), sample.levels.as_ref().map(|levels| copy_levels(levels, only)));
            self.output_shares = sample.output_shares.clone();
        }
        self.seconds += sample.seconds;
        self.events_in += sample.events_in as f64;
        self.bytes_in += sample.bytes_in as f64;
        self.events_out += sample.events_out as f64;
        self.bytes_out += sample.bytes_out as f64;
        self.shed_events += sample.shed_events as f64;
        for (output, events) in sample.outputs.iter().zip(&sample.output_events) {
            *self.output_events.entry(output.clone()).or_default() += *events as f64;
        }
        self.reference_cpu_seconds += sample.cpu_seconds * speed;
        if let Some(offered) = sample.offered_events {
            *self.offered_events.get_or_insert(0.0) += offered;
        }
        if let Some(timing) = &sample.timing {
            let sums = self.timing.get_or_insert_default();
            sums.queued_seconds += timing.queued_seconds;
            sums.handling_seconds += timing.handling_seconds;
            sums.unsent_seconds += timing.unsent_seconds;
            sums.busy_seconds += timing.busy_seconds;
            let is_wanted = |sender: &str| {
                sender.split_once('/').is_none_or(|(of, _)| only.is_empty() || only.contains(of))
            };
            for (sender, transit) in timing.transits.iter().filter(|(sender, _)| is_wanted(sender)) {
                let sum = sums.transits.entry(sender.clone()).or_default();
                (sum.events, sum.seconds) =
                    (sum.events.saturating_add(transit.events), sum.seconds + transit.seconds);
            }
        }
        for pb::PriorityLatency { priority, histogram } in &sample.latencies {
            histogram
                .iter()
                .for_each(|histogram| self.latencies.entry(*priority).or_default().merge(histogram));
        }
    }

    fn selectivity(&self) -> Option<f64> {
        ratio(self.events_out, self.events_in)
    }

    fn mean_timing(&self) -> Option<pb::Timing> {
        let sums = self.timing.as_ref()?;
        let transit = |(sender, sum): (&String, &pb::Transit)| {
            Some((sender.clone(), pb::Transit { seconds: ratio(sum.seconds, sum.events as f64)?, ..*sum }))
        };
        let sent = self.output_events.values().sum::<f64>().max(self.events_out);
        Some(pb::Timing {
            queued_seconds: ratio(sums.queued_seconds, self.events_in)?,
            handling_seconds: ratio(sums.handling_seconds, self.events_in)?,
            unsent_seconds: ratio(sums.unsent_seconds, sent).unwrap_or_default(),
            busy_seconds: ratio(sums.busy_seconds, self.events_in)?,
            transits: sums.transits.iter().filter_map(transit).collect(),
        })
    }

    fn metrics(&self, name: &str, offered_per_second: Option<f64>) -> pb::OperatorMetrics {
        let lane = |(&priority, histogram): (&i32, &LatencyHistogram)| pb::PriorityLatency {
            priority,
            histogram: Some(histogram.to_message()),
        };
        let share =
            |(output, events): (&String, &f64)| Some((output.clone(), ratio(*events, self.events_out)?));
        pb::OperatorMetrics {
            output_shares: self.output_events.iter().filter_map(share).collect(),
            name: name.to_owned(),
            node: self.node.clone(),
            offered_per_second,
            processed_per_second: ratio(self.events_in, self.seconds).unwrap_or_default(),
            input_size_bytes: ratio(self.bytes_in, self.events_in),
            output_size_bytes: ratio(self.bytes_out, self.events_out),
            selectivity: self.selectivity(),
            cpu_seconds_per_event: ratio(self.reference_cpu_seconds, self.events_in),
            levels: self.levels.clone(),
            timing: self.mean_timing(),
            latencies: self.latencies.iter().map(lane).collect(),
        }
    }
}
