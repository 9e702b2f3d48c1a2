//! Wakes only those who wait for the node or the pipeline that has changed.

use std::{collections::HashMap, hash::Hash};

use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Default)]
pub struct Topics<K>(Mutex<HashMap<K, watch::Sender<()>>>);

impl<K: Hash + Eq + Clone> Topics<K> {
    pub fn subscribe(&self, key: &K) -> watch::Receiver<()> {
        let mut topics = self.0.lock();
        if topics.len() == topics.capacity() && !topics.contains_key(key) {
            // Tidying costs no more than the growth that it may spare, and the room keeps it from coming again soon.
            topics.retain(|_, topic| !topic.is_closed());
            let room = topics.len();
            topics.reserve(room);
        }
        topics.entry(key.clone()).or_default().subscribe()
    }

    pub fn notify(&self, key: &K) {
        self.0.lock().get(key).inspect(|topic| topic.send_replace(()));
    }
}
