//! Decides whose turn it is, and passes events between fused operators. It has no thread or clock of its own.

use hashbrown::HashMap;
use weir_operators::api::clock::{MILLISECOND, Nanos};

use super::runner::Commands;
use crate::task::Envelope;

/// A frame that finds the mailbox full is dropped, and sent again like any lost one.
const MAILBOX_FRAMES: usize = 4096;
/// A turn that has taken this long is waiting for something, such as a disk, and others go on without it.
const STUCK_AFTER: Nanos = 100 * MILLISECOND;
/// A second thread costs CPU of its own, so it is used only when one has been busy for this long.
const BUSY_AFTER: Nanos = 20 * MILLISECOND;

pub type RunnerId = u64;

/// This is what the queue needs to know of an operator between its turns.
pub trait Scheduled {
    fn wake_at(&self) -> Option<Nanos>;

    /// Returns whether a turn with these commands may take long.
    fn may_block(&self, commands: &Commands) -> bool;

    /// Returns the receivers with which it may be fused.
    fn fusable(&self) -> std::sync::Arc<[String]>;

    fn has_events_to_hand_over(&self) -> bool;

    /// Passes events to a receiver. Returns whether the sender and whether the receiver now need a turn.
    fn hand_over(&mut self, receiver: &mut Self, now: Nanos) -> [bool; 2];
}

pub struct RunQueue<R> {
    /// Each operator comes after those that feed it.
    entries: Vec<Entry<R>>,
    by_name: HashMap<String, usize>,
    last_id: RunnerId,
    /// This operator's turn was the last to start.
    latest: usize,
    /// These turns are under way and were not expected to block. Each has the time at which it began.
    running: Vec<(RunnerId, Nanos)>,
    busy_since: Option<Nanos>,
    pub cores: usize,
}

struct Entry<R> {
    id: RunnerId,
    name: Option<String>,
    /// The runner is away during its turn.
    runner: Option<Box<R>>,
    mail: Vec<Envelope>,
    commands: Commands,
    due: Option<Nanos>,
    /// These senders may have events for the operator, which cross after its next turn.
    waiting_senders: Vec<usize>,
}

pub struct Turn<R> {
    pub id: RunnerId,
    pub runner: Box<R>,
    pub mail: Vec<Envelope>,
    pub commands: Commands,
}

/// Returns when to look whether a turn that is `due` has been kept waiting by a stuck one.
pub fn stuck_by(due: Nanos, now: Nanos) -> Nanos {
    due.max(now).saturating_add(STUCK_AFTER)
}

impl<R> Default for RunQueue<R> {
    fn default() -> RunQueue<R> {
        let (entries, by_name, running) = Default::default();
        RunQueue { entries, by_name, running, last_id: 0, latest: 0, busy_since: None, cores: 1 }
    }
}

impl<R> Entry<R> {
    fn wake(&mut self, at: Option<Nanos>) {
        self.due = self.due.into_iter().chain(at).min();
    }

    fn wake_now(&mut self) {
        self.due = Some(Nanos::MIN);
    }
}

impl<R: Scheduled> RunQueue<R> {
    pub fn new_id(&mut self) -> RunnerId {
        self.last_id += 1;
        self.last_id
    }

    pub fn add(&mut self, id: RunnerId, runner: Box<R>) {
        let (mail, commands, waiting_senders) = Default::default();
        self.entries.push(Entry {
            id,
            name: None,
            runner: Some(runner),
            mail,
            commands,
            due: None,
            waiting_senders,
        });
    }

    pub fn has(&self, id: RunnerId) -> bool {
        self.index_of(id).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn index_of(&self, id: RunnerId) -> Option<usize> {
        let last = Some(self.latest).filter(|last| self.entries.get(*last).is_some_and(|own| own.id == id));
        last.or_else(|| self.entries.iter().position(|entry| entry.id == id))
    }

    /// Names the operators in the order in which events flow. Any other is on its way out.
    pub fn arrange(&mut self, members: impl Iterator<Item = (String, RunnerId)>) {
        let mut places: HashMap<_, _> =
            members.enumerate().map(|(place, (name, id))| (id, (place, name))).collect();
        self.entries.sort_by_key(|entry| places.get(&entry.id).map(|(place, _)| *place));
        self.entries.iter_mut().for_each(|entry| entry.name = places.remove(&entry.id).map(|(_, name)| name));
        self.index_names();
    }

    /// Each operator gets a turn, since its place has changed and its receivers no longer know that it waits.
    fn index_names(&mut self) {
        for entry in &mut self.entries {
            entry.waiting_senders.clear();
            entry.wake_now();
        }
        let entries = self.entries.iter().enumerate();
        self.by_name = entries.filter_map(|(index, entry)| Some((entry.name.clone()?, index))).collect();
    }

    pub fn order(&mut self, id: RunnerId, change: impl FnOnce(&mut Commands)) {
        if let Some(index) = self.index_of(id) {
            change(&mut self.entries[index].commands);
            self.entries[index].wake_now();
        }
    }

    pub fn deliver(&mut self, envelope: Envelope) {
        let Some(entry) = self.by_name.get(&envelope.frame.to).map(|index| &mut self.entries[*index]) else {
            return;
        };
        entry.mail.extend((entry.mail.len() < MAILBOX_FRAMES).then_some(envelope));
        entry.wake_now();
    }

    /// Returns when the next turn is due, among the operators that are not having one.
    pub fn next_due(&self) -> Option<Nanos> {
        self.entries.iter().filter(|entry| entry.runner.is_some()).filter_map(|entry| entry.due).min()
    }

    /// Returns whether one more turn may run beside those under way.
    pub fn may_start(&self, now: Nanos) -> bool {
        let is_busy = self.busy_since.is_some_and(|since| now - since >= BUSY_AFTER);
        let working = self.running.iter().filter(|(_, since)| now - since < STUCK_AFTER).count();
        working == 0 || (is_busy && working < self.cores)
    }

    /// Each thread sweeps over the operators with a `cursor` of its own. So every operator gets a turn in each
    /// sweep, and events stay in the cache of the core that read them.
    pub fn start(&mut self, cursor: &mut usize, now: Nanos) -> Option<Turn<R>> {
        if !self.may_start(now) {
            return None;
        }
        let is_due = |entry: &Entry<R>| entry.runner.is_some() && entry.due.is_some_and(|due| due <= now);
        let first = self.entries.len().min(*cursor);
        let Some(index) =
            (first..self.entries.len()).chain(0..first).find(|index| is_due(&self.entries[*index]))
        else {
            self.busy_since.take_if(|_| self.running.iter().all(|(_, since)| now - since >= STUCK_AFTER));
            return None;
        };
        let Entry { id, runner, mail, commands, due, .. } = &mut self.entries[index];
        let (runner, mail, commands) = (runner.take()?, std::mem::take(mail), std::mem::take(commands));
        (*due, self.latest, *cursor) = (None, index, index + 1);
        if !runner.may_block(&commands) {
            self.running.push((*id, now));
            self.busy_since.get_or_insert(now);
        }
        Some(Turn { id: *id, runner, mail, commands })
    }

    /// Takes a runner back after its turn, or forgets one that has ended.
    ///
    /// Events cross a fused stream here, when neither end is having a turn. Whichever end comes back last
    /// finds the other, so none are left waiting.
    pub fn finish(&mut self, id: RunnerId, runner: Option<Box<R>>, now: Nanos) {
        self.running.retain(|(own, _)| *own != id);
        let Some(index) = self.index_of(id) else { return };
        let Some(runner) = runner else {
            self.entries.remove(index);
            return self.index_names();
        };
        let receivers = runner.fusable();
        self.entries[index].runner = Some(runner);
        if self.entries[index].name.is_some() {
            for sender in std::mem::take(&mut self.entries[index].waiting_senders) {
                self.hand_over([sender, index], now);
            }
            for receiver in receivers.iter() {
                self.by_name
                    .get(receiver)
                    .copied()
                    .inspect(|receiver| self.hand_over([index, *receiver], now));
            }
        }
        let entry = &mut self.entries[index];
        entry.wake(entry.runner.as_deref().and_then(R::wake_at));
    }

    fn hand_over(&mut self, ends: [usize; 2], now: Nanos) {
        let Ok([from, to]) = self.entries.get_disjoint_mut(ends) else { return };
        let Some(sender) = &mut from.runner else { return };
        let needs = to.runner.as_mut().map_or([false; 2], |receiver| sender.hand_over(receiver, now));
        if sender.has_events_to_hand_over() && !to.waiting_senders.contains(&ends[0]) {
            to.waiting_senders.push(ends[0]);
        }
        [from, to].into_iter().zip(needs).filter(|(_, needs)| *needs).for_each(|(end, _)| end.wake_now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fake operator passes on all that it holds.
    #[derive(Default)]
    struct Fake {
        name: &'static str,
        events: u64,
        wake_at: Option<Nanos>,
    }

    impl Scheduled for Fake {
        fn wake_at(&self) -> Option<Nanos> {
            self.wake_at
        }

        fn may_block(&self, _: &Commands) -> bool {
            self.name == "program"
        }

        fn fusable(&self) -> std::sync::Arc<[String]> {
            (self.name == "a").then(|| "b".to_owned()).into_iter().collect()
        }

        fn has_events_to_hand_over(&self) -> bool {
            self.events > 0
        }

        fn hand_over(&mut self, receiver: &mut Fake, _: Nanos) -> [bool; 2] {
            receiver.events += self.events;
            [false, std::mem::take(&mut self.events) > 0]
        }
    }

    fn queue_of_due(names: &[&'static str]) -> RunQueue<Fake> {
        let mut queue = RunQueue::default();
        for (id, name) in names.iter().enumerate().rev() {
            queue.add(id as RunnerId, Box::new(Fake { name, ..Fake::default() }));
            queue.order(id as RunnerId, |_| {});
        }
        queue.arrange(names.iter().map(|name| name.to_string()).zip(0..));
        queue
    }

    #[test]
    fn operators_that_always_have_more_to_do_take_turns_in_the_order_of_the_flow() {
        let (mut queue, mut cursor) = (queue_of_due(&["a", "b", "c"]), 0);
        let names: Vec<_> = (0..7)
            .map(|now| {
                let Turn { id, runner, .. } = queue.start(&mut cursor, now).unwrap();
                let name = runner.name;
                queue.finish(id, Some(Box::new(Fake { wake_at: Some(now), ..*runner })), now);
                name
            })
            .collect();
        assert_eq!(names, ["a", "b", "c", "a", "b", "c", "a"]);
    }

    #[test]
    fn a_second_turn_runs_only_beside_one_that_blocks_or_on_a_second_core_when_busy() {
        let mut queue = queue_of_due(&["program", "a", "b", "c", "d"]);
        assert_eq!([0, 0, 0].map(|now| queue.start(&mut 0, now).is_some()), [true, true, false]);
        assert!(queue.start(&mut 0, BUSY_AFTER).is_none());
        queue.cores = 2;
        assert!(queue.start(&mut 0, BUSY_AFTER - 1).is_none());
        assert_eq!([BUSY_AFTER; 2].map(|now| queue.start(&mut 0, now).is_some()), [true, false]);
        assert_eq!([STUCK_AFTER; 2].map(|now| queue.start(&mut 0, now).is_some()), [true, false]);
    }

    #[test]
    fn events_for_a_receiver_that_is_having_its_turn_cross_when_it_comes_back() {
        let mut queue = queue_of_due(&["a", "b"]);
        let (a, b) = (queue.start(&mut 0, 0).unwrap(), queue.start(&mut 0, STUCK_AFTER).unwrap());
        queue.finish(a.id, Some(Box::new(Fake { events: 3, ..*a.runner })), STUCK_AFTER);
        assert_eq!(queue.next_due(), None);
        queue.finish(b.id, Some(b.runner), STUCK_AFTER);
        let Turn { runner, .. } = queue.start(&mut 0, STUCK_AFTER).unwrap();
        assert_eq!((runner.name, runner.events), ("b", 3));
    }
}
