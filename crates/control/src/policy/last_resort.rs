//! Handles a pipeline that stays late when more CPU and moves cannot help. It sheds events if the pipeline
//! allows that, and says plainly what is wrong.

use weir_proto::v1::{self as pb, FindingKind, Obstacle};

use super::{NoMoveReason, PATIENCE};
use crate::{health::Health, state::Deployment};

#[derive(Clone, prost::Message)]
pub struct LastResort {
    /// `stuck` counts the late intervals in a row with no remedy left, and `calm` counts those on time.
    #[prost(uint32, tag = "1")]
    stuck: u32,
    #[prost(uint32, tag = "2")]
    calm: u32,
    /// In advise mode, this says whether shedding has been advised.
    #[prost(bool, tag = "3")]
    advised_shedding: bool,
    #[prost(message, optional, tag = "4")]
    pub finding: Option<pb::Finding>,
}

/// A step is a change of shedding or of the finding, with its reason.
#[derive(Debug, PartialEq)]
pub struct Step {
    pub shedding: Option<bool>,
    pub reason: String,
}

impl LastResort {
    /// Returns whether another interval on time would change nothing.
    pub fn is_at_rest(&self) -> bool {
        self.calm >= PATIENCE
    }

    /// Takes in one interval. `hold` says why no move is made, and `recovering` that it may yet catch up.
    /// `of_replicas` says why more replicas are not made, if they are what it lacks.
    pub fn step(
        &mut self,
        deployment: &Deployment,
        health: &Health,
        diagnosis: &pb::Diagnosis,
        (hold, recovering): (Option<&NoMoveReason>, bool),
        of_replicas: Option<pb::Finding>,
    ) -> Option<Step> {
        let pipeline = &*deployment.pipeline;
        let advises = deployment.advises();
        // Advice to stop shedding is given only once, even if it is not followed.
        let shedding = (advises && self.advised_shedding)
            || (deployment.shedding && !(advises && self.calm >= PATIENCE));
        let no_move = matches!(
            hold,
            Some(
                NoMoveReason::NothingMovable
                    | NoMoveReason::NoBetterPlacement
                    | NoMoveReason::NothingFits(_)
                    | NoMoveReason::Shortage(_)
                    | NoMoveReason::WouldBeLate
                    | NoMoveReason::Unavailable(_)
            )
        );
        self.stuck = match () {
            () if health.late && (no_move && !recovering || of_replicas.is_some()) => {
                self.stuck.saturating_add(1)
            }
            // A starved worker reports fitfully, so its backlog seems to shrink now and then.
            () if health.late && diagnosis.obstacle() == Obstacle::MaxMillicores => {
                self.stuck.min(PATIENCE - 1)
            }
            () => 0,
        };
        self.calm = if health.late { 0 } else { self.calm.saturating_add(1) };

        if self.calm >= PATIENCE {
            let had_finding = self.finding.take().is_some();
            self.advised_shedding = false;
            return (had_finding || shedding).then(|| Step {
                shedding: shedding.then_some(false),
                reason: if shedding { "it is on time with nothing shed" } else { "it is on time again" }
                    .to_owned(),
            });
        }
        if self.stuck < PATIENCE {
            return None;
        }
        // Without the planner, it is not known that no move would help.
        let finding = hold
            .filter(|hold| !matches!(hold, NoMoveReason::Unavailable(_)))
            .and_then(|hold| find(health, diagnosis, hold));
        let finding = of_replicas.or(finding);
        let kind_before = self.finding.as_ref().map(|finding| finding.kind);
        let is_new = finding.as_ref().is_some_and(|finding| Some(finding.kind) != kind_before);
        self.finding = finding.or(self.finding.take());
        let sheds = pipeline.shedding.is_some() && health.overloaded() && !shedding;
        self.advised_shedding |= sheds;
        let cause = self
            .finding
            .as_ref()
            .map_or("it stays late, and neither more CPU nor a move is on offer", |finding| &finding.message);
        (is_new || sheds).then(|| Step { shedding: sheds.then_some(true), reason: cause.to_owned() })
    }
}

fn find(health: &Health, diagnosis: &pb::Diagnosis, hold: &NoMoveReason) -> Option<pb::Finding> {
    let (cpu, moves) = (&diagnosis.message, hold.explain());
    let is_short = matches!(hold, NoMoveReason::Shortage(_));
    let (kind, message) = match diagnosis.obstacle() {
        Obstacle::NodeFull | Obstacle::NotCpu if is_short => (
            FindingKind::FleetTooSmall,
            format!("this fleet is too small: {moves}; add that, or lower the load"),
        ),
        Obstacle::NodeFull => (
            FindingKind::LimitTooLow,
            format!(
                "its node's CPU is assigned, though not all is used: {cpu}, and {moves}; lower the limits of its neighbours"
            ),
        ),
        Obstacle::MaxMillicores => (
            FindingKind::LimitTooLow,
            format!(
                "its CPU limit is too low: {cpu}, and {moves}; raise `cpu_limit` or the static limit, or lower the load"
            ),
        ),
        Obstacle::NotCpu if health.overloaded() => {
            let waiting =
                |own: &&pb::OperatorMetrics| own.levels.as_ref().map_or(0, |levels| levels.backlog_events);
            let what = match health.outpaced() {
                Some((own, seconds)) => format!(
                    "`{}` takes {} for each event, which is too long for its load",
                    own.name,
                    weir_model::units::show_duration(seconds)
                ),
                None => format!(
                    "events pile up at `{}`, or behind it",
                    health.metrics.operators.iter().max_by_key(waiting)?.name
                ),
            };
            (FindingKind::SlowOperator, format!("{what}, and not for want of CPU, since {cpu}; {moves}"))
        }
        Obstacle::NotCpu => (
            FindingKind::ObjectiveOutOfReach,
            format!(
                "its objective is out of this fleet's reach: {cpu}, and {moves}; shorten its path or loosen its `slo`"
            ),
        ),
        Obstacle::Unspecified => return None,
    };
    Some(pb::Finding { kind: kind.into(), message })
}
