//! A queue of messages that is bounded by their size, and never makes its sender wait.
//!
//! Credit keeps it far from full. If it fills, the message is dropped and its operator sends it
//! again, so one stalled worker or link holds up no other.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::Notify;

const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Queue<T> {
    /// With their total weight.
    messages: Mutex<(VecDeque<T>, usize)>,
    filled: Notify,
}

fn weight(message: &impl prost::Message) -> usize {
    message.encoded_len() + 256
}

impl<T: prost::Message> Queue<T> {
    pub fn push(&self, message: T) {
        self.insert(message, VecDeque::push_back);
    }

    /// Ahead of all that wait.
    pub fn push_urgent(&self, message: T) {
        self.insert(message, VecDeque::push_front);
    }

    fn insert(&self, message: T, place: fn(&mut VecDeque<T>, T)) {
        let (messages, bytes) = &mut *self.messages.lock();
        if *bytes < MOST_BYTES {
            *bytes += weight(&message);
            place(messages, message);
            self.filled.notify_one();
        }
    }

    pub fn try_pop(&self) -> Option<T> {
        let (messages, bytes) = &mut *self.messages.lock();
        messages.pop_front().inspect(|message| *bytes -= weight(message))
    }

    pub async fn pop(&self) -> T {
        loop {
            match self.try_pop() {
                Some(message) => return message,
                None => self.filled.notified().await,
            }
        }
    }
}
