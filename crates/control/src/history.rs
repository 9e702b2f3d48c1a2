//! Sums up a pipeline's history for the coarser steps at which it is kept.

use std::collections::BTreeMap;

use weir_proto::v1 as pb;

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// Returns one point for several. It has their worst latency and backlog, since a mean would hide a bad minute.
pub fn sum_up(points: &[pb::HistoryPoint], time: prost_types::Timestamp) -> pb::HistoryPoint {
    let all: Vec<pb::Figures> = points.iter().filter_map(|point| point.figures).collect();
    let mean_of = |figure: fn(&pb::Figures) -> Option<f64>| mean(all.iter().filter_map(figure));
    let share = |own: &pb::Figures| own.p95_seconds() / own.objective_seconds.unwrap_or(1.0);
    let figures = all.iter().max_by(|a, b| share(a).total_cmp(&share(b))).map(|worst| pb::Figures {
        late: all.iter().filter_map(|own| own.late).max(),
        backlog_events: all.iter().filter_map(|own| own.backlog_events).max_by(f64::total_cmp),
        offered_per_second: mean_of(|own| own.offered_per_second),
        wan_bytes_per_second: mean_of(|own| own.wan_bytes_per_second),
        limit_millicores: mean_of(|own| own.limit_millicores),
        used_millicores: mean_of(|own| own.used_millicores),
        ..*worst
    });
    let mut priorities: Vec<&pb::PriorityPoint> = points.iter().flat_map(|point| &point.priorities).collect();
    priorities.sort_by(|a, b| a.p95_seconds.total_cmp(&b.p95_seconds));
    let priorities: BTreeMap<_, _> = priorities.into_iter().map(|own| (own.priority, own.clone())).collect();
    // A worker counts as 0 while it was not there, so that the workers add up to the pipeline.
    let mut workers = BTreeMap::<&String, pb::WorkerPoint>::new();
    for pb::WorkerPoint { node, limit_millicores, used_millicores } in
        points.iter().flat_map(|own| &own.workers)
    {
        let sum = workers
            .entry(node)
            .or_insert_with(|| pb::WorkerPoint { node: node.clone(), ..Default::default() });
        sum.limit_millicores += limit_millicores / all.len().max(1) as f64;
        sum.used_millicores += used_millicores / all.len().max(1) as f64;
    }
    pb::HistoryPoint {
        time: Some(time),
        figures,
        priorities: priorities.into_values().collect(),
        workers: workers.into_values().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coarse_point_has_the_worst_latency_and_the_mean_cpu_of_what_was_measured() {
        let point = |p95: f64, node: &str, used: f64| pb::HistoryPoint {
            figures: Some(pb::Figures {
                p95_seconds: Some(p95),
                late: Some(p95 > 1.0),
                used_millicores: Some(used),
                ..Default::default()
            }),
            workers: vec![pb::WorkerPoint {
                node: node.into(),
                limit_millicores: 0.0,
                used_millicores: used,
            }],
            ..Default::default()
        };
        let points = [point(3.0, "a", 100.0), pb::HistoryPoint::default(), point(0.1, "b", 300.0)];
        let pb::HistoryPoint { figures, workers, .. } = sum_up(&points, Default::default());
        let figures = figures.unwrap();
        assert_eq!((figures.p95_seconds(), figures.late(), figures.used_millicores()), (3.0, true, 200.0));
        assert_eq!(Vec::from_iter(workers.iter().map(|own| own.used_millicores)), [50.0, 150.0]);
        assert_eq!(sum_up(&points[1..2], Default::default()).figures, None);
    }
}
