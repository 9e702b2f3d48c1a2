//! An operator's incoming streams. Those with nothing to do are at rest, and cost a turn nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hashbrown::HashMap;
use weir_model::pipeline::{
    priority::{LaneScheduler, MEDIUM, RANKS, Rank, Ration},
    replicas::operator_of,
    template::split_far_name,
};
use weir_operators::api::clock::Nanos;

use super::survey::Survey;
use crate::stream::{
    event::{Event, origin_of},
    inbox::Inbox,
};

pub struct Input {
    pub sender: String,
    /// This is the sender as users know it, whichever of its replicas it is.
    pub operator: String,
    pub hash: u64,
    /// This is the instance that the sender belongs to, if it is in another deployment.
    pub instance: Option<String>,
    pub inbox: Inbox,
    is_active: bool,
    /// For each lane, this says whether the input is in that lane's line.
    in_line: [bool; RANKS],
}

#[derive(Default)]
pub struct Inputs {
    /// The inputs are sorted by sender.
    all: Vec<Input>,
    /// The key is the hash of the sender's name.
    by_sender: HashMap<u64, usize>,
    /// Replicas that replace others send to it beside those.
    has_successors: bool,
    /// These inputs have events, or may have changed since [`Inputs::rest`].
    active: Vec<usize>,
    /// The inputs at rest are summed up here, with the times at which they need attention.
    resting_version: u64,
    resting_burden: u64,
    timers: BTreeSet<(Nanos, usize)>,
    lanes: LaneScheduler,
    has_used_other_lanes: bool,
    /// Within a lane, the inputs that have events take turns.
    lines: [VecDeque<usize>; RANKS],
    pub survey: Survey,
}

/// This names where an event has come from, as the fields of [`Input`] do.
pub struct SentBy<'a> {
    pub sender: &'a str,
    pub operator: &'a str,
    pub hash: u64,
    pub instance: Option<&'a str>,
}

impl SentBy<'_> {
    pub fn named(sender: &str) -> SentBy<'_> {
        SentBy { sender, operator: operator_of(sender), hash: origin_of(sender), instance: None }
    }
}

impl Input {
    #[inline(always)]
    pub fn sent_by(&self) -> SentBy<'_> {
        SentBy {
            sender: &self.sender,
            operator: &self.operator,
            hash: self.hash,
            instance: self.instance.as_deref(),
        }
    }

    fn precedes(&self, other: &Input) -> bool {
        self.operator == other.operator && self.inbox.sender.incarnation < other.inbox.sender.incarnation
    }
}

impl Inputs {
    /// Lets `change` add and remove inputs.
    pub fn reconnect(&mut self, change: impl FnOnce(&mut BTreeMap<String, Inbox>)) {
        let Inputs { all, lanes, has_used_other_lanes, .. } = std::mem::take(self);
        let mut inboxes = all.into_iter().map(|input| (input.sender, input.inbox)).collect();
        change(&mut inboxes);
        let input = |(sender, inbox): (String, Inbox)| Input {
            instance: split_far_name(&sender).map(|(instance, _)| instance.to_owned()),
            operator: operator_of(&sender).to_owned(),
            hash: origin_of(&sender),
            sender,
            inbox,
            is_active: true,
            in_line: [false; RANKS],
        };
        let all: Vec<Input> = inboxes.into_iter().map(input).collect();
        let by_sender = all.iter().map(|input| input.hash).zip(0..).collect();
        let mut incarnations = HashMap::new();
        let differs = |input: &Input| {
            let own = input.inbox.sender.incarnation;
            incarnations.insert(input.operator.clone(), own).is_some_and(|other| other != own)
        };
        let has_successors = all.iter().any(differs);
        *self = Inputs {
            active: (0..all.len()).collect(),
            all,
            by_sender,
            has_successors,
            lanes,
            has_used_other_lanes,
            ..Inputs::default()
        };
    }

    pub fn get(&self, sender: &str) -> Option<&Inbox> {
        Some(&self.all[self.index_of(sender)?].inbox)
    }

    fn index_of(&self, sender: &str) -> Option<usize> {
        self.by_sender.get(&origin_of(sender)).copied().filter(|index| self.all[*index].sender == sender)
    }

    pub fn get_mut(&mut self, sender: &str) -> Option<&mut Inbox> {
        let index = self.index_of(sender)?;
        self.activate(index);
        Some(&mut self.all[index].inbox)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Inbox)> {
        self.all.iter().map(|input| (&input.sender, &input.inbox))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&String, &mut Inbox)> {
        (0..self.all.len()).for_each(|index| self.activate(index));
        self.clocks()
    }

    /// This is like `iter_mut`, but only for the inputs' clocks, whose reading leaves an input at rest.
    pub fn clocks(&mut self) -> impl Iterator<Item = (&String, &mut Inbox)> {
        self.all.iter_mut().map(|input| (&input.sender, &mut input.inbox))
    }

    /// Returns the inputs that are not at rest, which include all that have events.
    pub fn active(&self) -> impl Iterator<Item = (&String, &Inbox)> {
        self.active.iter().map(|index| (&self.all[*index].sender, &self.all[*index].inbox))
    }

    pub fn for_each_active(&mut self, mut visit: impl FnMut(&str, &mut Inbox)) {
        for index in &self.active {
            let Input { sender, inbox, .. } = &mut self.all[*index];
            visit(sender, inbox);
        }
    }

    fn activate(&mut self, index: usize) {
        let Input { inbox, is_active, .. } = &mut self.all[index];
        if !std::mem::replace(is_active, true) {
            self.active.push(index);
            self.resting_version = self.resting_version.wrapping_sub(inbox.version());
            self.resting_burden -= inbox.burden_bytes();
            inbox.wake_at().inspect(|at| _ = self.timers.remove(&(*at, index)));
        }
    }

    /// Begins a turn. It activates the inputs that have a credit or a request to send by now.
    pub fn tend(&mut self, now: Nanos) {
        self.survey.begin_turn(self.all.len(), now);
        while let Some(&(_, index)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.activate(index);
        }
    }

    /// Puts the inputs that have no events to rest.
    pub fn rest(&mut self) {
        self.active.retain(|&index| {
            let Input { inbox, is_active, .. } = &mut self.all[index];
            *is_active = inbox.queued_events() > 0;
            if !*is_active {
                self.resting_version = self.resting_version.wrapping_add(inbox.version());
                self.resting_burden += inbox.burden_bytes();
                self.timers.extend(inbox.wake_at().map(|at| (at, index)));
            }
            *is_active
        });
    }

    pub fn version(&self) -> u64 {
        self.active().map(|(_, inbox)| inbox.version()).fold(self.resting_version, u64::wrapping_add)
    }

    pub fn burden_bytes(&self) -> u64 {
        self.resting_burden + self.active().map(|(_, inbox)| inbox.burden_bytes()).sum::<u64>()
    }

    pub fn queued_events(&self) -> u64 {
        self.active().map(|(_, inbox)| inbox.queued_events()).sum()
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        let resting = self.timers.first().map(|(at, _)| *at);
        self.active()
            .filter_map(|(_, inbox)| inbox.wake_at())
            .chain(resting)
            .chain(self.survey.wake_at())
            .min()
    }

    /// After a crash during a rescale, a new replica may make an event that an old one had sent. This lets the input
    /// of the new one recognize it.
    pub fn inherit_fingerprints(&mut self, sender: &str) {
        let Some(index) = self
            .index_of(sender)
            .filter(|index| self.has_successors && !self.all[*index].inbox.has_inherited)
        else {
            return;
        };
        let own = &self.all[index];
        let earlier: Vec<_> = self
            .all
            .iter()
            .filter(|other| other.precedes(own))
            .map(|other| other.inbox.fingerprints())
            .collect();
        self.activate(index);
        earlier.iter().for_each(|fingerprints| self.all[index].inbox.expect(fingerprints));
        self.all[index].inbox.has_inherited = true;
    }

    /// A key's events stay in order only if those from its old replica come before those from its new one.
    fn waits_for_predecessor(&self, index: usize) -> bool {
        let own = &self.all[index];

        self.has_successors
            && self.all.iter().any(|other| other.precedes(own) && other.inbox.queued_events() > 0)
    }

    /// Brings the lines up to date with what has arrived or been shed. It must precede [`Inputs::next`]. Returns
    /// whether some input has been left out for now.
    pub fn line_up(&mut self) -> bool {
        for (lane, line) in self.lines.iter_mut().enumerate() {
            line.retain(|index| {
                let input = &mut self.all[*index];
                input.in_line[lane] = input.inbox.has(lane);
                input.in_line[lane]
            });
        }
        let mut is_any_left_out = false;
        for &index in &self.active {
            if self.waits_for_predecessor(index) {
                is_any_left_out = true;
                continue;
            }
            let Input { inbox, in_line, .. } = &mut self.all[index];
            for (lane, line) in self.lines.iter_mut().enumerate() {
                if inbox.has(lane) && !std::mem::replace(&mut in_line[lane], true) {
                    line.push_back(index);
                }
            }
        }
        is_any_left_out
    }

    pub fn knows(&self, sender: u64) -> bool {
        self.by_sender.contains_key(&sender)
    }

    /// Takes the next event of one lane of one input. The lines must be brought up to date afterwards.
    pub fn next_of(&mut self, sender: u64, lane: Rank) -> Option<(&mut Input, Rank, Event)> {
        let input = &mut self.all[*self.by_sender.get(&sender)?];
        let event = input.inbox.pop(lane)?;
        Some((input, lane, event))
    }

    /// Takes the event whose turn it is, from the lanes that are `open`.
    #[inline(always)]
    pub fn next(&mut self, open: [bool; RANKS], ration: Ration) -> Option<(&mut Input, Rank, Event)> {
        let waiting = std::array::from_fn(|lane| open[lane] && !self.lines[lane].is_empty());
        // Most pipelines have only the middle lane, and so nothing to choose from.
        let mut lane: Rank = MEDIUM;
        if waiting != [false, true, false] || ration != Ration::All || self.has_used_other_lanes {
            lane = self.lanes.pick(waiting, ration)?;
            self.lanes.served(lane, 1.0, waiting);
            self.has_used_other_lanes |= lane != MEDIUM;
        }
        let line = &mut self.lines[lane];
        let input = &mut self.all[*line.front()?];
        let event = input.inbox.pop(lane)?;
        if !input.inbox.has(lane) {
            input.in_line[lane] = false;
            line.pop_front();
        } else if line.len() > 1 {
            line.rotate_left(1);
        }
        Some((input, lane, event))
    }
}
