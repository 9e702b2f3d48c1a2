//! Decides how many replicas an operator has. As in DS2, the number follows in one step from the load that is offered
//! and the work that each event takes, so a backlog or a throttled worker does not mislead it.

use std::collections::BTreeMap;

use weir_model::{
    pipeline::replicas::{self, bounds},
    units::show_number,
};
use weir_proto::v1::{self as pb, FindingKind};

use super::PATIENCE;
use crate::{
    health::Health,
    placement::{is_open_to, permits, rescale, topology::Topology},
    state::Deployment,
};

/// Replicas are too few if they would be busy for more than the first share of the time, however they were placed. A
/// new number leaves them busy for at most the second.
const FULL: f64 = 0.9;
const COMFORTABLE: f64 = 0.7;
/// If no number is enough, a larger one must still handle this many times as much.
const LEAST_GAIN: f64 = 1.2;
/// Fewer replicas must have been enough for this many intervals in a row.
const SLACK_PATIENCE: u32 = 6;
/// Each attempt that fails doubles the wait for the next, this many times.
const MOST_DOUBLINGS: u32 = 7;

/// This is a stored format. The key is the operator's name.
#[derive(Clone, prost::Message)]
pub struct Scaling {
    #[prost(btree_map = "string, message", tag = "1")]
    trends: BTreeMap<String, Trend>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Trend {
    /// It had this many replicas throughout.
    #[prost(uint32, tag = "1")]
    count: u32,
    /// More of them, or fewer, have been wanted in `intervals` in a row. Fewer means the most that any wanted.
    #[prost(uint32, tag = "2")]
    wanted: u32,
    #[prost(uint32, tag = "3")]
    intervals: u32,
    #[prost(uint32, tag = "4")]
    attempts: u32,
}

#[derive(Default)]
pub struct Verdict {
    /// The change comes with its reason.
    pub change: Option<(pb::ReplicaChange, String)>,
    /// More replicas are wanted, and may soon be made.
    pub is_watching: bool,
    /// This says why replicas cannot help.
    pub obstacle: Option<pb::Finding>,
}

/// This is the load on all of an operator's replicas, and what one event takes.
struct Work {
    offered: f64,
    /// The first is on the reference core. The second includes a program's waits.
    cpu_seconds: f64,
    busy_seconds: f64,
    /// This is the commonest key, and how many events a second have it.
    hot_key: (String, f64),
}

impl Work {
    fn measure(
        deployment: &Deployment,
        operator: &pb::Operator,
        metrics: &pb::PipelineMetrics,
    ) -> Option<Work> {
        let mut work =
            Work { offered: 0.0, cpu_seconds: 0.0, busy_seconds: 0.0, hot_key: (String::new(), 0.0) };
        let mut processed = 0.0;
        for (name, _) in deployment.replicas_of(&operator.name) {
            let own = metrics.operators.iter().find(|own| own.name == *name)?;
            let busy = crate::health::busy_seconds(metrics, own);
            work.offered += own.offered_per_second?;
            work.cpu_seconds += own.processed_per_second * own.cpu_seconds_per_event();
            work.busy_seconds += own.processed_per_second * busy;
            processed += own.processed_per_second;
            let hot = own
                .levels
                .iter()
                .map(|levels| (levels.hot_key.clone(), levels.hot_key_share * own.offered_per_second()));
            work.hot_key = hot.fold(work.hot_key, |most, hot| if hot.1 > most.1 { hot } else { most });
        }
        let mean = |sum: f64| if processed > 0.0 { sum / processed } else { 0.0 };
        // Any other operator is busy for longer than it computes only when its node is crowded.
        let busy_seconds = if operator.kind == "external" { mean(work.busy_seconds) } else { 0.0 };
        (processed > 0.0 || work.offered == 0.0).then(|| Work {
            cpu_seconds: mean(work.cpu_seconds),
            busy_seconds,
            ..work
        })
    }

    /// Returns how many events a second each of `replicas` could handle, if they shared the room.
    fn pace(&self, room: &pb::Room, replicas: u32) -> f64 {
        let speed = (room.cores / f64::from(replicas)).min(1.0) * room.speed;
        1.0 / (self.cpu_seconds / speed).max(self.busy_seconds)
    }

    /// Places `count` replicas, each on the nearest node where it would be comfortable, or else on the best. Returns
    /// their nodes, and how many events a second they could handle together.
    fn arrange(&self, count: u32, rooms: &[pb::Room]) -> (Vec<String>, f64) {
        let (mut held, enough) = (vec![0; rooms.len()], self.offered / f64::from(count) / COMFORTABLE);
        let (mut nodes, mut slowest) = (Vec::new(), f64::INFINITY);
        for _ in 0..count {
            let pace = |index: &usize| self.pace(&rooms[*index], held[*index] + 1);
            let best =
                (0..rooms.len()).rev().max_by(|a, b| pace(a).min(enough).total_cmp(&pace(b).min(enough)));
            let Some(best) = best else { return (nodes, 0.0) };
            slowest = slowest.min(pace(&best));
            held[best] += 1;
            nodes.push(rooms[best].node.clone());
        }
        (nodes, slowest * f64::from(count))
    }
}

impl Scaling {
    /// Takes in one interval. `health` is `None` while the pipeline cannot be judged.
    pub fn step(
        &mut self,
        deployment: &Deployment,
        health: Option<&Health>,
        rooms: &BTreeMap<String, pb::Rooms>,
    ) -> Verdict {
        let (mut verdict, mut trends) = (Verdict::default(), std::mem::take(&mut self.trends));
        for operator in scalable(deployment) {
            let (name, count) = (&operator.name, replicas::count(&deployment.pipeline, &operator.name));
            let before = trends.remove(name).filter(|trend| trend.count == count).unwrap_or_default();
            let trend = self.trends.entry(name.clone()).or_insert(Trend {
                count,
                wanted: count,
                intervals: 0,
                ..before
            });
            let Some((health, pb::Rooms { rooms })) =
                health.zip(rooms.get(name)).filter(|(_, own)| !own.rooms.is_empty())
            else {
                continue;
            };
            let Some(work) = Work::measure(deployment, operator, health.metrics) else { continue };
            let (wanted, obstacle) = choose(operator, count, &work, rooms, health.late);
            verdict.obstacle = verdict.obstacle.or(obstacle);
            let is_held = rescale::present(deployment, name).any(|owner| owner.held)
                && bounds(operator).contains(&count);
            if wanted == count || is_held {
                trend.attempts = 0;
                continue;
            }
            let goes_on = before.intervals > 0 && (before.wanted > count) == (wanted > count);
            trend.intervals = if goes_on { before.intervals.saturating_add(1) } else { 1 };
            trend.wanted = if goes_on && wanted < count { wanted.max(before.wanted) } else { wanted };
            let patience = if wanted > count { PATIENCE } else { SLACK_PATIENCE };
            verdict.is_watching |= wanted > count && trend.attempts == 0;
            let is_advised = deployment.advises() && trend.attempts > 0 && trend.wanted == before.wanted;
            if trend.intervals >= patience << trend.attempts.min(MOST_DOUBLINGS)
                && verdict.change.is_none()
                && !is_advised
            {
                trend.attempts += 1;
                let ((nodes, after), (_, now)) =
                    (work.arrange(trend.wanted, rooms), work.arrange(count, rooms));
                let reason = reason(name, &work, [(count, now), (trend.wanted, after)]);
                verdict.change = Some((
                    pb::ReplicaChange { operator: name.clone(), from: count, nodes, error: String::new() },
                    reason,
                ));
            }
        }
        verdict.obstacle = verdict.obstacle.or_else(|| lacks_replicas(deployment, health?));
        verdict
    }
}

/// Names a program that is too slow for its load and may have no replicas. More CPU would not help one that waits.
fn lacks_replicas(deployment: &Deployment, health: &Health) -> Option<pb::Finding> {
    let is_single = |name: &String| {
        let is_it =
            |own: &&pb::Operator| own.name == *name && own.kind == "external" && *bounds(own).end() == 1;
        deployment.applied().operators.iter().find(is_it).is_some()
    };
    let paces = health
        .metrics
        .operators
        .iter()
        .filter(|own| is_single(&own.name))
        .map(|own| (own, crate::health::busy_seconds(health.metrics, own)));
    let (operator, seconds) =
        paces.into_iter().find(|(own, seconds)| health.late && own.offered_per_second() * seconds > FULL)?;
    let worker = health.metrics.workers.iter().find(|worker| worker.node == operator.node)?;
    // A program that computes all the time may only be on a node that is too slow or too crowded.
    let waits = worker.used_millicores / 1e3 < 0.5 * operator.processed_per_second * seconds
        && worker.throttled_share < 0.1;
    let is_full = worker.used_millicores / 1e3 > FULL;
    let (name, offered) = (&operator.name, operator.offered_per_second());
    let message = format!(
        "`{name}` {} {} for each event, so it handles {} of the {} events/s that it is offered, and more CPU cannot help; \
         it needs more replicas, so give it `replicas: {{max: {}}}`",
        if waits { "mostly waits, and takes" } else { "fills a core, and takes" },
        weir_model::units::show_duration(seconds),
        show_number(seconds.recip().min(offered)),
        show_number(offered),
        (offered * seconds / COMFORTABLE).ceil().min(32.0),
    );
    (waits || is_full).then(|| pb::Finding { kind: FindingKind::TooFewReplicas.into(), message })
}

fn scalable(deployment: &Deployment) -> impl Iterator<Item = &pb::Operator> {
    let has_several = |operator: &&pb::Operator| {
        *bounds(operator).end() > 1 || replicas::count(&deployment.pipeline, &operator.name) > 1
    };
    deployment.applied().operators.iter().filter(has_several)
}

/// Returns the number that the operator should have, and why no number would be enough.
fn choose(
    operator: &pb::Operator,
    count: u32,
    work: &Work,
    rooms: &[pb::Room],
    is_late: bool,
) -> (u32, Option<pb::Finding>) {
    let (name, allowed, capacity) = (&operator.name, bounds(operator), |count| work.arrange(count, rooms).1);
    if !allowed.contains(&count) {
        return (count.min(*allowed.end()).max(*allowed.start()), None);
    }
    let comfortable = allowed.clone().find(|count| work.offered <= COMFORTABLE * capacity(*count));
    if !is_late {
        return (comfortable.map_or(count, |fewest| fewest.min(count)), None);
    }
    let fastest = rooms.iter().map(|room| work.pace(room, 1)).fold(0.0, f64::max);
    let finding = |kind: FindingKind, message| Some(pb::Finding { kind: kind.into(), message });
    if let (key, rate) = &work.hot_key
        && *rate > FULL * fastest
    {
        let which = if key.is_empty() { "lack the key".to_owned() } else { format!("have the key `{key}`") };
        let [rate, most] = [*rate, fastest].map(show_number);
        let message = format!(
            "more replicas cannot help `{name}`: {rate} events/s {which}, and one replica handles at most {most}; \
             give it a finer `key`, or make its work lighter"
        );
        return (count, finding(FindingKind::HotKey, message));
    }
    if work.offered <= FULL * capacity(count) {
        return (count, None);
    }
    let gains = |best: u32, more: u32| if capacity(more) > LEAST_GAIN * capacity(best) { more } else { best };
    let enough =
        comfortable.or_else(|| allowed.clone().rev().find(|count| work.offered <= FULL * capacity(*count)));
    let wanted = enough
        .filter(|enough| *enough > count)
        .unwrap_or_else(|| (count..=*allowed.end()).fold(count, gains));
    let is_capped =
        wanted == *allowed.end() && capacity(wanted + 1) > capacity(wanted) * (1.0 + 0.5 / f64::from(wanted));
    let message =
        format!("`{name}` needs more than the {wanted} replicas that it may have; raise its `replicas`");
    (wanted, finding(FindingKind::TooFewReplicas, message).filter(|_| is_capped && wanted == count))
}

/// Each number of replicas comes with how many events a second they could handle.
fn reason(name: &str, work: &Work, [before, after]: [(u32, f64); 2]) -> String {
    let could = |(count, capacity): (u32, f64)| match count {
        1 => format!("one replica could handle {}", show_number(capacity)),
        _ => format!("{count} replicas could handle {}", show_number(capacity)),
    };
    match after.1.is_finite() {
        true => format!(
            "`{name}` is offered {} events/s: {}, and {}",
            show_number(work.offered),
            could(before),
            could(after)
        ),
        false => format!("`{name}` has no work to divide"),
    }
}

/// Returns what each node could give the operators that may have replicas.
pub fn rooms(
    topology: &Topology,
    deployment: &Deployment,
    metrics: &pb::PipelineMetrics,
) -> BTreeMap<String, pb::Rooms> {
    if scalable(deployment).next().is_none() {
        return BTreeMap::new();
    }
    let Some(tenant) = topology.tenants.get(deployment.name.as_str()) else { return BTreeMap::new() };
    let nodes = topology.left_to(&topology.view(tenant), &[tenant], 1.0).nodes;
    let rooms_for = |operator: &pb::Operator| {
        let room = |node: &pb::Node| {
            let known = topology.state.nodes.get(&node.name).filter(|known| !known.is_outdated())?;
            let others = metrics.operators.iter().filter(|own| {
                own.node == node.name
                    && deployment.operators.contains_key(&own.name)
                    && replicas::operator_of(&own.name) != operator.name
            });
            let taken: f64 =
                others.map(|own| own.offered_per_second() * own.cpu_seconds_per_event() / node.speed()).sum();
            let room = pb::Room { node: node.name.clone(), cores: node.cores() - taken, speed: node.speed() };
            let is_open = permits(deployment.applied(), operator, known) && is_open_to(operator, known);
            (is_open && room.cores > 0.0).then(|| (node.site.clone(), room))
        };
        let homes: Vec<_> = rescale::present(deployment, &operator.name).map(|owner| &owner.node).collect();
        let is_near = |site: &str| {
            homes.iter().any(|home| topology.state.nodes.get(*home).is_some_and(|own| own.agent.site == site))
        };
        let mut rooms: Vec<_> = nodes.iter().filter_map(room).collect();
        rooms.sort_by_cached_key(|(site, room)| {
            (homes.iter().all(|home| **home != room.node), !is_near(site))
        });
        (operator.name.clone(), pb::Rooms { rooms: rooms.into_iter().map(|(_, room)| room).collect() })
    };
    scalable(deployment).map(rooms_for).collect()
}
