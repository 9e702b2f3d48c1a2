//! The least CPU that would have done. Each interval is lived several times with the same events,
//! bisecting each pipeline's room above its demand. Nothing moves, and nodes may be oversubscribed.

use weir_model::{Problems, pipeline::DEFAULT_MILLICORES};

use crate::{
    Outcome, Simulation,
    outcome::{Point, point},
    world::World,
};

/// The room that is searched, as shares of demand. Six halvings find it to about a seventh of itself.
const ROOM: (f64, f64) = (0.002, 8.0);
const HALVINGS: usize = 6;
/// For an interval that no limit would have made on time.
const ROOM_IN_VAIN: f64 = 0.5;

pub(crate) fn run(simulation: &Simulation) -> Result<Outcome, Problems> {
    let (mut world, mut outcome) = (World::new(simulation), Outcome::new(simulation));
    let (least, most) =
        (f64::from(*DEFAULT_MILLICORES.start()) / 1000.0, f64::from(*DEFAULT_MILLICORES.end()) / 1000.0);
    for _ in 0..simulation.intervals() {
        let (_, demands, unhindered) = live(&world, |_, _| most)?;
        let live_with = |rooms: &[f64]| {
            live(&world, |worker, pipeline| (demands[worker] * (1.0 + rooms[pipeline])).clamp(least, most))
        };
        let on_time = |point: &Point| !point.late && !point.behind;
        let mut brackets: Vec<_> = unhindered
            .iter()
            .map(|point| if on_time(point) { ROOM } else { (ROOM_IN_VAIN, ROOM_IN_VAIN) })
            .collect();
        for _ in 0..HALVINGS {
            let middles: Vec<f64> = brackets.iter().map(|(low, high)| (low * high).sqrt()).collect();
            for ((bracket, middle), point) in brackets.iter_mut().zip(&middles).zip(live_with(&middles)?.2) {
                *if on_time(&point) { &mut bracket.1 } else { &mut bracket.0 } = *middle;
            }
        }
        let (after, _, points) = live_with(&brackets.iter().map(|(_, high)| *high).collect::<Vec<_>>())?;
        outcome.pipelines.iter_mut().zip(points).for_each(|(pipeline, point)| pipeline.points.push(point));
        world = after;
    }
    Ok(Outcome { wan_bytes_per_second: world.counts.wan_bytes / world.now, ..outcome })
}

/// One interval in a copy of the world, under limits in cores by worker and pipeline. Returns that
/// world, the cores that each worker used, and how each pipeline did.
fn live<'a>(
    world: &World<'a>,
    limit: impl Fn(usize, usize) -> f64,
) -> Result<(World<'a>, Vec<f64>, Vec<Point>), Problems> {
    let (mut world, simulation) = (world.clone(), world.simulation);
    world
        .workers
        .iter_mut()
        .enumerate()
        .for_each(|(index, worker)| worker.assigned = limit(index, worker.pipeline));
    world.stop_lending();
    world.run_interval();
    let used = world.workers.iter().map(|worker| worker.sums[0] / simulation.settings.interval).collect();
    let snapshot = world.snapshot()?;
    let of = |pipeline| {
        point(simulation, &simulation.state.deployments[simulation.pipeline_name(pipeline)], &snapshot)
    };
    Ok((world, used, (0..simulation.members.len()).map(of).collect()))
}
