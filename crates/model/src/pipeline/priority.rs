//! The three priorities, and the order in which they are served.

use weir_proto::v1::{self as pb, priority_rule::Rule};

use crate::{basics::problem::Problems, expression::Expression};

/// A rank is a priority as an index, with the most urgent first. Queues have a lane for each.
pub type Rank = usize;
pub const HIGH: Rank = 0;
pub const MEDIUM: Rank = 1;
pub const LOW: Rank = 2;
pub const RANKS: usize = 3;
pub const PRIORITIES: [pb::Priority; RANKS] = [pb::Priority::High, pb::Priority::Medium, pb::Priority::Low];
pub const NAMES: [&str; RANKS] = ["high", "medium", "low"];

/// A lane that waits is owed this much for each unit that another lane is served. With all three
/// busy, that gives medium a tenth and low a twentieth.
const FLOORS: [f64; RANKS] = [0.0, 1.0 / 9.0, 1.0 / 19.0];
/// Non-urgent work stops at this share of an enforced limit, which keeps the rest for urgent events.
pub const SHORT_OF_THE_QUOTA: f64 = 0.97;
const DEFAULT_BATCH_SIZE: u32 = 10;
const LARGEST_BATCH_SIZE: u32 = 1000;
/// A micro-batch that has not filled in this time is sent as it is.
pub const LONGEST_BATCH_WAIT_SECONDS: f64 = 1.0;

pub fn rank(priority: pb::Priority) -> Rank {
    PRIORITIES.iter().position(|known| *known == priority).unwrap_or(MEDIUM)
}

pub fn named(name: &str) -> Option<Rank> {
    NAMES.iter().position(|known| known.eq_ignore_ascii_case(name.trim()))
}

/// A ration says how much of a scarce resource, CPU or a link, may be used now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ration {
    All,
    /// What is left is kept for urgent events, and for the minimum shares of the other lanes.
    Urgent,
    Nothing,
}

/// This serves lanes by strict priority, but guarantees the lower lanes a minimum share.
#[derive(Clone, Debug, Default)]
pub struct LaneScheduler {
    owed: [f64; RANKS],
}

impl LaneScheduler {
    #[inline]
    pub fn pick(&self, waiting: [bool; RANKS], ration: Ration) -> Option<Rank> {
        let allowed = match ration {
            Ration::All => RANKS,
            Ration::Urgent => HIGH + 1,
            Ration::Nothing => return None,
        };
        let owed = (0..RANKS).rev().find(|&lane| waiting[lane] && self.owed[lane] > 0.0);
        owed.or_else(|| (0..allowed).find(|&lane| waiting[lane]))
    }

    /// Notes that `lane` was served `amount`, in events or bytes, while the lanes in `waiting` had work.
    #[inline]
    pub fn served(&mut self, lane: Rank, amount: f64, waiting: [bool; RANKS]) {
        let had_to_wait = waiting[..lane].contains(&true);
        for (other, owed) in self.owed.iter_mut().enumerate() {
            if other != lane && waiting[other] {
                *owed += FLOORS[other] * amount;
            } else if other == lane {
                // Service that the lane got anyway must not count against its minimum share for long.
                *owed = (*owed - amount).max(if had_to_wait { f64::MIN } else { -amount });
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scheduler {
    #[default]
    Priority,
    Fifo,
    MicroBatch(usize),
}

impl Scheduler {
    pub fn of(pipeline: &pb::Pipeline) -> Scheduler {
        let scheduling = pipeline.scheduling.unwrap_or_default();
        match scheduling.scheduler() {
            pb::Scheduler::Unspecified | pb::Scheduler::Priority => Scheduler::Priority,
            pb::Scheduler::Fifo => Scheduler::Fifo,
            pb::Scheduler::MicroBatch => {
                Scheduler::MicroBatch(scheduling.batch_size.unwrap_or(DEFAULT_BATCH_SIZE) as usize)
            }
        }
    }

    pub fn lane(self, priority: Rank) -> Rank {
        if self == Scheduler::Priority { priority } else { MEDIUM }
    }
}

/// Returns whether some of a pipeline's events can overtake others.
pub fn uses_lanes(pipeline: &pb::Pipeline) -> bool {
    Scheduler::of(pipeline) == Scheduler::Priority
        && pipeline.operators.iter().any(|operator| operator.priority.is_some())
}

/// Parses `priority`, `fifo`, `micro-batch` or `micro-batch:SIZE`.
pub fn parse_scheduling(text: &str) -> Result<pb::Scheduling, String> {
    let text = text.trim().to_lowercase();
    let (name, size) = text.split_once(':').map_or((text.as_str(), None), |(name, size)| (name, Some(size)));
    let (scheduler, batch_size) = match (name, size.map(|size| size.trim().parse())) {
        ("priority", None) => (pb::Scheduler::Priority, None),
        ("fifo", None) => (pb::Scheduler::Fifo, None),
        ("micro-batch", None) => (pb::Scheduler::MicroBatch, None),
        ("micro-batch", Some(Ok(size @ 1..=LARGEST_BATCH_SIZE))) => (pb::Scheduler::MicroBatch, Some(size)),
        _ => return Err(format!("`{text}` is not a scheduler; {SCHEDULER_FIX}")),
    };
    Ok(pb::Scheduling { scheduler: scheduler.into(), batch_size })
}

const SCHEDULER_FIX: &str = "use priority, fifo, or micro-batch:10 with a size from 1 to 1000";

pub(crate) fn check_scheduling(scheduling: pb::Scheduling, problems: &mut Problems) {
    let sized = |size| {
        scheduling.scheduler() == pb::Scheduler::MicroBatch && (1..=LARGEST_BATCH_SIZE).contains(&size)
    };
    if pb::Scheduler::try_from(scheduling.scheduler).is_err() || !scheduling.batch_size.is_none_or(sized) {
        problems.add("scheduling", "this is not a scheduler", SCHEDULER_FIX);
    }
}

/// A classifier is an operator's rule for setting priorities.
#[derive(Clone, Debug)]
pub enum Classifier {
    Fixed(Rank),
    Field(String),
    Expression(Expression),
}

impl Classifier {
    pub(crate) fn check(at: &str, rule: &pb::PriorityRule, problems: &mut Problems) -> Option<Classifier> {
        match &rule.rule {
            Some(Rule::Fixed(priority)) if pb::Priority::try_from(*priority).is_ok() => {
                return Some(Classifier::Fixed(rank((*priority).try_into().ok()?)));
            }
            Some(Rule::Field(name)) if !name.is_empty() => return Some(Classifier::Field(name.clone())),
            Some(Rule::Expression(text)) => match Expression::compile(text) {
                Ok(expression) => return Some(Classifier::Expression(expression)),
                Err(cause) => {
                    let fix = "write CEL, such as \"temperature > 80 ? 'high' : 'low'\"";
                    problems.add(format!("{at}.expression"), cause, fix);
                }
            },
            _ => problems.add(
                at,
                "this names no priority",
                "use `high`, `{field: NAME}` or `{expression: CEL}`",
            ),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(turns: &mut LaneScheduler, waiting: [bool; RANKS], ration: Ration) -> [u32; RANKS] {
        let mut served = [0; RANKS];
        for _ in 0..2000 {
            let Some(lane) = turns.pick(waiting, ration) else { break };
            turns.served(lane, 1.0, waiting);
            served[lane] += 1;
        }
        served.map(|count: u32| (count + 10) / 20)
    }

    #[test]
    fn urgent_goes_first_and_the_others_keep_their_floors() {
        let mut turns = LaneScheduler::default();
        assert_eq!(shares(&mut turns, [false, false, true], Ration::All), [0, 0, 100]);
        assert_eq!(turns.pick([true; 3], Ration::All), Some(HIGH));
        assert_eq!(shares(&mut turns, [true; 3], Ration::All), [85, 10, 5]);
        assert_eq!(shares(&mut turns, [false, true, true], Ration::All), [0, 95, 5]);
        assert_eq!(shares(&mut turns, [true, false, true], Ration::Urgent), [95, 0, 5]);
        assert_eq!(shares(&mut turns, [false, true, true], Ration::Urgent), [0, 0, 0]);
        assert_eq!(turns.pick([true; 3], Ration::Nothing), None);
    }
}
