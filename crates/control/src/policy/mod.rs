//! Decides when to act on what the tuner and the planner propose. It takes the cheapest remedy first, and
//! only for a cause that lasts.

pub mod budget;
pub mod effect;
pub mod last_resort;
mod neighbours;
pub mod pipeline_round;
mod programme;
pub mod replay;
pub mod review;
pub mod round;
pub mod scaling;
pub mod staleness;
mod worth;

use std::collections::{BTreeMap, BTreeSet};

use staleness::is_same_limit;
use weir_model::{catalog::Catalog, ids::NodeName};
use weir_proto::v1 as pb;

use crate::{health::Health, placement::is_free, state::Deployment};

/// More CPU is given at once. A cut or a move must be wanted in this many intervals in a row.
pub(super) const PATIENCE: u32 = 3;
/// A limit is cut once so many intervals in a row have asked for this share of it or less. Noise
/// often asks for a slight cut a few times over, so that takes longer.
const CUTS: [(usize, f64); 2] = [(PATIENCE as usize, 0.75), (12, 0.9)];
/// A cut that goes too far costs only a loan, where the limits count on loans.
const CUTS_ON_LOANS: [(usize, f64); 3] = [(1, 0.82), (PATIENCE as usize, 0.92), (12, 0.95)];
/// After a move, or an attempt at one, no other move is planned for this many intervals.
const COOLDOWN: u32 = 6;
/// A new pipeline's first intervals, with cold caches and empty windows, are no guide to its costs.
const WARM_UP: u32 = 3;

/// This says why no move was made.
#[derive(Clone, Debug, PartialEq)]
pub enum NoMoveReason {
    Unknown(String),
    Unavailable(String),
    Moving,
    Idle,
    NothingMovable,
    MoreCpuFirst,
    Draining,
    Cooldown,
    NoBetterPlacement,
    NothingFits(String),
    WouldBeLate,
    Watching,
    OnlyFaster,
    Probing(String),
    /// It waits for the neighbours that it is planned with.
    Neighbours(String),
    /// No plan carries the load, even with its neighbours.
    Shortage(String),
}

impl NoMoveReason {
    /// These numbers are stored, so they must not change.
    fn kind(&self) -> u32 {
        match self {
            NoMoveReason::Unknown(_) => 1,
            NoMoveReason::Unavailable(_) => 2,
            NoMoveReason::Moving => 3,
            NoMoveReason::Idle => 4,
            NoMoveReason::NothingMovable => 5,
            NoMoveReason::MoreCpuFirst => 6,
            NoMoveReason::Draining => 7,
            NoMoveReason::Cooldown => 8,
            NoMoveReason::NoBetterPlacement => 9,
            NoMoveReason::NothingFits(_) => 10,
            NoMoveReason::WouldBeLate => 11,
            NoMoveReason::Watching => 12,
            NoMoveReason::OnlyFaster => 13,
            NoMoveReason::Probing(_) => 14,
            NoMoveReason::Neighbours(_) => 15,
            NoMoveReason::Shortage(_) => 16,
        }
    }

    pub fn explain(&self) -> String {
        match self {
            NoMoveReason::Unknown(what) => {
                return format!("its state is unknown, so nothing changes: {what}");
            }
            NoMoveReason::Unavailable(why) => return format!("it stays where it is: {why}"),
            NoMoveReason::NothingFits(why) => {
                return format!("no placement was found that carries the load: {why}");
            }
            NoMoveReason::Probing(links) => {
                return format!("a better placement waits for a probe of {links}");
            }
            NoMoveReason::Neighbours(why) | NoMoveReason::Shortage(why) => return why.clone(),
            NoMoveReason::OnlyFaster => {
                "it is well within its objective, so a faster placement is not worth more traffic or money"
            }
            NoMoveReason::Moving => "a move is under way, or has only just ended",
            NoMoveReason::Idle => "no load is offered, so there is nothing to place by",
            NoMoveReason::NothingMovable => "every operator is pinned, held, or a source or a sink",
            NoMoveReason::MoreCpuFirst => "more CPU is being tried before any move",
            NoMoveReason::Draining => "nothing is moved or cut while its backlog shrinks",
            NoMoveReason::Cooldown => "it has not run long enough where it is to be judged",
            NoMoveReason::NoBetterPlacement => "no other placement saves enough to be worth a pause",
            NoMoveReason::WouldBeLate => "a cheaper placement would endanger the latency objective",
            NoMoveReason::Watching => "a better placement was found, and is taken if it stays better",
        }
        .to_owned()
    }
}

/// This is what the policy remembers of one pipeline. Time is counted in intervals.
#[derive(Clone, prost::Message)]
pub struct Policy {
    #[prost(uint64, optional, tag = "1")]
    epoch: Option<u64>,
    #[prost(uint32, tag = "2")]
    cooldown: u32,
    #[prost(uint32, tag = "3")]
    gainful_intervals: u32,
    /// The key is the node's name.
    #[prost(btree_map = "string, message", tag = "4")]
    cuts: BTreeMap<String, Cuts>,
    #[prost(uint64, tag = "5")]
    backlog_events: u64,
    #[prost(bool, tag = "6")]
    pub draining: bool,
    /// The pipeline has just been given more CPU, which may well be enough.
    #[prost(bool, tag = "7")]
    raised: bool,
    /// This is the last hold's kind, or 0 after an action.
    #[prost(uint32, tag = "8")]
    last_hold: u32,
    #[prost(message, optional, tag = "9")]
    advice: Option<Advice>,
}

/// These are the lower limits that the tuner has asked for in a row, oldest first.
#[derive(Clone, PartialEq, prost::Message)]
struct Cuts {
    #[prost(uint32, repeated, tag = "1")]
    millicores: Vec<u32>,
}

/// In advise mode, this is the advice for this revision and placement that could still be approved.
#[derive(Clone, prost::Message)]
struct Advice {
    #[prost(uint64, tag = "1")]
    revision: u64,
    #[prost(message, repeated, tag = "2")]
    limits: Vec<pb::LimitChange>,
    /// Each operator maps to the node that it was advised to move to.
    #[prost(btree_map = "string, string", tag = "3")]
    moves: BTreeMap<String, String>,
}

impl Policy {
    /// Opens an interval. The other steps may be taken only with the health that this returns.
    pub fn observe<'a>(
        &mut self,
        deployment: &Deployment,
        health: Result<Health<'a>, String>,
    ) -> Result<Health<'a>, NoMoveReason> {
        let epoch = Some(deployment.epoch().0);
        let before = std::mem::replace(&mut self.epoch, epoch);
        // The interval in which a move ended was measured partly under the old placement.
        let moved = deployment.is_moving() || (before.is_some() && before != epoch);
        self.cooldown = match before {
            _ if moved => COOLDOWN,
            None => WARM_UP,
            Some(_) => self.cooldown.saturating_sub(1),
        };
        self.raised = false;
        let standing = self.advice.take().filter(|advice| advice.revision == deployment.revision && !moved);
        self.advice = deployment
            .advises()
            .then(|| standing.unwrap_or(Advice { revision: deployment.revision, ..Advice::default() }));
        let health = if moved { Err(NoMoveReason::Moving) } else { health.map_err(NoMoveReason::Unknown) };
        match &health {
            Ok(health) => {
                let before = std::mem::replace(&mut self.backlog_events, health.backlog_events);
                // Events are handled in batches, so a backlog dips now and then even while it grows.
                let is_short = |worker: &pb::WorkerMetrics| {
                    let demand = crate::limits::demand(health.metrics, worker);
                    worker.limit_millicores > 0 && demand > Some(worker.limit_millicores.into())
                };
                let keeps_up = health.outpaced().is_none() && !health.metrics.workers.iter().any(is_short);
                self.draining = health.behind && health.backlog_events < before && keeps_up;
            }
            Err(_) => {
                (self.gainful_intervals, self.cuts, self.backlog_events) = (0, BTreeMap::new(), u64::MAX)
            }
        }
        health
    }

    /// Returns the changes to make, each with the tuner's reason. Baseline strategies are followed without
    /// damping, and so is a cut on a `crowded` node, where a neighbour waits for the CPU.
    pub fn limits<'a>(
        &mut self,
        deployment: &Deployment,
        health: &Health,
        tuned: impl Iterator<Item = &'a pb::TunedLimit>,
        diagnosis: &pb::Diagnosis,
        crowded: &BTreeSet<NodeName>,
    ) -> Vec<(pb::LimitChange, &'a str)> {
        let mut cuts = std::mem::take(&mut self.cuts);
        let damped = matches!(
            diagnosis.strategy(),
            pb::Strategy::Unspecified | pb::Strategy::SafeBo | pb::Strategy::Queueing
        );
        let change = |tuned: &'a pb::TunedLimit| {
            let (from_millicores, mut to_millicores) =
                (deployment.limits.get(&tuned.node)?.0, tuned.millicores);
            if to_millicores > from_millicores {
                self.raised |= diagnosis.obstacle() == pb::Obstacle::Unspecified;
            } else if to_millicores == from_millicores || (damped && health.behind) {
                return None;
            } else if damped && !crowded.contains(&tuned.node) {
                let mut wanted = cuts.remove(&tuned.node).unwrap_or_default().millicores;
                wanted.drain(..wanted.len().saturating_sub(CUTS[1].0));
                wanted.push(to_millicores);
                let rules: &[_] = if diagnosis.counts_on_loans { &CUTS_ON_LOANS } else { &CUTS };
                let Some(mildest) = lasting_cut(&wanted, from_millicores, rules) else {
                    self.cuts.insert(tuned.node.clone(), Cuts { millicores: wanted });
                    return None;
                };
                to_millicores = mildest;
            }
            Some((
                pb::LimitChange { node: tuned.node.clone(), from_millicores, to_millicores },
                tuned.reason.as_str(),
            ))
        };
        tuned.filter_map(change).collect()
    }

    /// Decides whether to ask the planner in this interval.
    pub fn may_plan(
        &mut self,
        deployment: &Deployment,
        health: &Health,
        catalog: &dyn Catalog,
    ) -> Result<(), NoMoveReason> {
        let pipeline = &*deployment.pipeline;
        let free = |operator: &pb::Operator| {
            is_free(pipeline, operator, catalog)
                && deployment.operators.get(&operator.name).is_some_and(|owner| !owner.held)
        };
        let is_movable = pipeline.operators.iter().any(free);
        let outcome =
            if is_movable { self.is_settled(deployment, health) } else { Err(NoMoveReason::NothingMovable) };
        outcome.inspect_err(|_| self.gainful_intervals = 0)
    }

    /// Checks that the interval shows what the placement can do.
    pub fn is_settled(&self, deployment: &Deployment, health: &Health) -> Result<(), NoMoveReason> {
        Err(match () {
            () if health.metrics.offered_per_second == 0.0 => NoMoveReason::Idle,
            () if self.draining => NoMoveReason::Draining,
            () if health.late && self.raised && !deployment.advises() => NoMoveReason::MoreCpuFirst,
            () if self.cooldown > 0 => NoMoveReason::Cooldown,
            () => return Ok(()),
        })
    }

    /// Yields each operator that it has been advised to move, with its node.
    pub fn advised_moves(&self) -> impl Iterator<Item = (&str, &str)> {
        self.advice
            .iter()
            .flat_map(|advice| &advice.moves)
            .map(|(operator, to)| (operator.as_str(), to.as_str()))
    }

    /// Returns the reason to carry the plan out, or the reason not to. It relies on the links that are `unprobed`.
    pub fn judge(
        &mut self,
        deployment: &Deployment,
        health: &Health,
        plan: Result<&pb::PlanResponse, NoMoveReason>,
        unprobed: &[String],
    ) -> Result<String, NoMoveReason> {
        let reason = plan.and_then(|plan| worth::worth_it(deployment, health, plan));
        self.gainful_intervals = if reason.is_ok() { self.gainful_intervals.saturating_add(1) } else { 0 };
        if self.gainful_intervals < PATIENCE {
            return reason.and(Err(NoMoveReason::Watching));
        }
        if !unprobed.is_empty() {
            return Err(NoMoveReason::Probing(unprobed.join(" and ")));
        }
        // Advice moves nothing, and stands for as long as it is good.
        if self.advice.is_none() {
            (self.gainful_intervals, self.cooldown) = (0, COOLDOWN);
        }
        reason
    }

    /// Returns whether CPU that was just given, or a shrinking backlog, may yet put the pipeline right.
    pub fn is_recovering(&self) -> bool {
        self.raised || self.draining
    }

    pub fn found_no_move(&self) -> bool {
        [NoMoveReason::NoBetterPlacement, NoMoveReason::WouldBeLate, NoMoveReason::OnlyFaster]
            .iter()
            .any(|hold| hold.kind() == self.last_hold)
    }

    /// Returns whether these limits are new advice, so that ignored advice is not recorded again and again.
    pub fn is_new_advice(&mut self, limits: &[pb::LimitChange]) -> bool {
        let Some(advice) = &mut self.advice else { return true };
        let is_advised = |new: &pb::LimitChange| {
            advice.limits.iter().any(|old| {
                (&old.node, old.from_millicores) == (&new.node, new.from_millicores)
                    && is_same_limit(old.to_millicores, new.to_millicores)
            })
        };
        let is_new = !limits.iter().all(is_advised);
        if is_new {
            advice.limits = limits.to_vec();
        }
        is_new
    }

    pub fn is_new_move(&mut self, moves: &[pb::PlannedMove]) -> bool {
        let moves: BTreeMap<_, _> =
            moves.iter().map(|planned| (planned.operator.clone(), planned.to.clone())).collect();
        self.advice.as_mut().is_none_or(|advice| std::mem::replace(&mut advice.moves, moves.clone()) != moves)
    }

    /// Returns whether this kind of hold differs from the last, and so is worth recording.
    /// `None` is an action.
    pub fn is_news(&mut self, hold: Option<&NoMoveReason>) -> bool {
        if hold.is_some() {
            self.advice.iter_mut().for_each(|advice| advice.moves.clear());
        }
        let kind = hold.map_or(0, NoMoveReason::kind);
        std::mem::replace(&mut self.last_hold, kind) != kind
    }
}

fn lasting_cut(wanted: &[u32], limit: u32, rules: &[(usize, f64)]) -> Option<u32> {
    rules.iter().find_map(|&(intervals, share)| {
        let mildest = *wanted[wanted.len().checked_sub(intervals)?..].iter().max()?;
        (f64::from(mildest) <= share * f64::from(limit)).then_some(mildest)
    })
}
