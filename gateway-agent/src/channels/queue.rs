//! A queue of messages with a lane for each priority. It is bounded by their size, and never makes
//! its sender wait.
//!
//! Credit keeps it far from full. If a lane fills, the message is dropped and its operator sends it
//! again, so one stalled worker or link holds up no other.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::Notify;
use weir_model::pipeline::priority::{LaneScheduler, RANKS, Rank, Ration};

const MOST_LANE_BYTES: usize = 64 << 20;
const MOST_CONTROL_MESSAGES: usize = 4096;

#[derive(Default)]
pub struct Queue<T> {
    waiting: Mutex<Waiting<T>>,
    changed: Notify,
}

#[derive(Default)]
struct Waiting<T> {
    control: VecDeque<T>,
    /// Each lane is stored with the total weight of its messages.
    lanes: [(VecDeque<T>, usize); RANKS],
    turns: LaneScheduler,
}

fn weight(message: &impl prost::Message) -> usize {
    message.encoded_len() + 256
}

impl<T: prost::Message> Queue<T> {
    pub fn push(&self, lane: Rank, message: T) {
        let (messages, bytes) = &mut self.waiting.lock().lanes[lane];
        if *bytes < MOST_LANE_BYTES {
            *bytes += weight(&message);
            messages.push_back(message);
            self.wake();
        }
    }

    /// Queues a message that goes ahead of all lanes, whatever the ration.
    pub fn push_control(&self, message: T) {
        let control = &mut self.waiting.lock().control;
        control.drain(..(control.len() + 1).saturating_sub(MOST_CONTROL_MESSAGES));
        control.push_back(message);
        self.wake();
    }

    pub fn clear(&self) {
        self.waiting.lock().lanes.iter_mut().for_each(|lane| *lane = (VecDeque::new(), 0));
    }

    /// Makes the reader check its ration again.
    pub fn wake(&self) {
        self.changed.notify_one();
    }

    pub fn try_pop(&self, ration: Ration) -> Option<T> {
        let Waiting { control, lanes, turns } = &mut *self.waiting.lock();
        control.pop_front().or_else(|| {
            let waiting = lanes.each_ref().map(|(messages, _)| !messages.is_empty());
            let lane = turns.pick(waiting, ration)?;
            let message = lanes[lane].0.pop_front()?;
            let weight = weight(&message);
            lanes[lane].1 -= weight;
            turns.served(lane, weight as f64, waiting);
            Some(message)
        })
    }

    pub async fn pop(&self, ration: impl Fn() -> Ration) -> T {
        loop {
            match self.try_pop(ration()) {
                Some(message) => return message,
                None => self.changed.notified().await,
            }
        }
    }
}
