//! What a worker prints and what its taps see, kept for a while and passed to those who watch.

use std::{collections::VecDeque, time::SystemTime};

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{mpsc, watch};
use weir_model::{catalog::REJECTED, pipeline::replicas};
use weir_proto::{
    v1::{self as pb, watch::Subject},
    worker::{Inspected, Tapped},
};

const MOST_LINES: usize = 1000;
const MOST_DEAD_LETTERS: usize = 100;
const MOST_KEPT_BYTES: usize = 1 << 20;
const MOST_WATCHERS: usize = 32;
/// A watcher that falls further behind misses messages, so that it holds nothing up.
const MOST_WAITING: usize = 1024;
const MOST_WAITING_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct WatchBuffer {
    state: Mutex<State>,
    pub taps: watch::Sender<Vec<pb::Tap>>,
}

#[derive(Default)]
struct State {
    lines: Recent<pb::LogLine>,
    dead_letters: Recent<pb::TappedEvent>,
    watchers: Vec<Watcher>,
}

#[derive(Default)]
struct Recent<T> {
    items: VecDeque<T>,
    bytes: usize,
}

struct Watcher {
    id: u64,
    subject: Subject,
    sender: mpsc::Sender<pb::ShowRequest>,
    /// This counts the bytes sent since the watcher was last seen to have caught up.
    bytes: usize,
    missed: u64,
}

impl<T: Message> Recent<T> {
    fn add(&mut self, item: T, most: usize) {
        self.bytes += item.encoded_len();
        self.items.push_back(item);
        while self.items.len() > most || self.bytes > MOST_KEPT_BYTES {
            self.bytes -= self.items.pop_front().map_or(0, |oldest| oldest.encoded_len());
        }
    }
}

impl Watcher {
    fn offer(&mut self, message: pb::ShowRequest) -> bool {
        if self.sender.capacity() == MOST_WAITING {
            self.bytes = 0;
        }
        let (fits, bytes) = (self.bytes < MOST_WAITING_BYTES, message.encoded_len());
        let sent = fits && self.sender.try_send(message).is_ok();
        self.bytes += if sent { bytes } else { 0 };
        sent
    }
}

fn covers(wanted: &pb::Tap, operator: &str, output: &str) -> bool {
    wanted.output == output
        && (wanted.operator.is_empty()
            || [operator, replicas::operator_of(operator)].contains(&&*wanted.operator))
}

impl WatchBuffer {
    pub fn add_line(&self, node: &str, text: String) {
        let line = pb::LogLine {
            node: node.to_owned(),
            time: Some(SystemTime::now().into()),
            text,
            ..Default::default()
        };
        let mut state = self.state.lock();
        for watcher in state.watchers.iter_mut().filter(|watcher| matches!(watcher.subject, Subject::Logs(_)))
        {
            let gap = (watcher.missed > 0).then(|| pb::LogLine {
                text: format!("({} lines are not shown)", watcher.missed),
                ..line.clone()
            });
            let sent = watcher.offer(pb::ShowRequest {
                lines: gap.into_iter().chain([line.clone()]).collect(),
                ..Default::default()
            });
            watcher.missed = if sent { 0 } else { watcher.missed + 1 };
        }
        state.lines.add(line, MOST_LINES);
    }

    pub fn add_events(&self, Tapped { tap, events }: Tapped) {
        let (pb::Tap { operator, output }, mut state) = (tap.unwrap_or_default(), self.state.lock());
        let wants = |watcher: &&mut Watcher| matches!(&watcher.subject, Subject::Tap(wanted) if covers(wanted, &operator, &output));
        for watcher in state.watchers.iter_mut().filter(wants) {
            let mut events = events.clone();
            events.iter_mut().take(1).for_each(|first| first.skipped += watcher.missed);
            let all = events.iter().map(|event| event.skipped + 1).sum();
            watcher.missed =
                if watcher.offer(pb::ShowRequest { events, ..Default::default() }) { 0 } else { all };
        }
        events
            .into_iter()
            .filter(|_| output == REJECTED)
            .for_each(|message| state.dead_letters.add(message, MOST_DEAD_LETTERS));
    }

    /// Answers the watcher that asked for an operator's state, which ends its watch.
    pub fn add_state(&self, Inspected { id, state }: Inspected) {
        for mut watcher in self.state.lock().watchers.extract_if(.., |watcher| watcher.id == id) {
            watcher.offer(pb::ShowRequest { state: state.clone(), ..Default::default() });
        }
    }

    /// Adds a watcher, whose first message has the recent history. Returns `None` if too many are watching.
    /// Call [`WatchBuffer::tidy`] after dropping the receiver.
    pub fn watch(&self, id: u64, subject: Subject) -> Option<mpsc::Receiver<pb::ShowRequest>> {
        let ((sender, receiver), mut past) =
            (mpsc::channel(MOST_WAITING), pb::ShowRequest { id, ..Default::default() });
        let mut state = self.state.lock();
        match &subject {
            _ if state.watchers.len() >= MOST_WATCHERS => return None,
            Subject::Tap(wanted) => past.events.extend(
                state
                    .dead_letters
                    .items
                    .iter()
                    .filter(|message| covers(wanted, &message.operator, REJECTED))
                    .cloned(),
            ),
            Subject::State(_) | Subject::DeadLetters(_) | Subject::Redrive(_) => {}
            Subject::Logs(logs) => past.lines.extend(
                state
                    .lines
                    .items
                    .iter()
                    .skip(state.lines.items.len().saturating_sub(logs.last as usize))
                    .cloned(),
            ),
        }
        sender.try_send(past).ok()?;
        if !matches!(subject, Subject::Logs(pb::LogWatch { follow: false, .. })) {
            state.watchers.push(Watcher { id, subject, sender, bytes: 0, missed: 0 });
        }
        drop(state);
        self.tidy();
        Some(receiver)
    }

    /// Forgets the watchers who have gone, and says what the others need tapped.
    pub fn tidy(&self) {
        let mut state = self.state.lock();
        state.watchers.retain(|watcher| !watcher.sender.is_closed());
        let tap = |watcher: &Watcher| {
            if let Subject::Tap(tap) = &watcher.subject { Some(tap.clone()) } else { None }
        };
        self.taps.send_replace(state.watchers.iter().filter_map(tap).collect());
    }

    pub fn close(&self) {
        self.state.lock().watchers.clear();
    }
}
