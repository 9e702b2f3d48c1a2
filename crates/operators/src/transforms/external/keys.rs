//! The state and the timer that Weir holds for each of a program's keys.

use std::collections::HashMap;

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use prost::Message;
use weir_proto::v1::{self as pb, key_change::Timer};

use crate::{
    api::{
        clock::{self, Nanos},
        state::texts_of,
    },
    transforms::keyed::{Kept, Key, Keyed},
};

const LARGEST_VALUE: usize = 1 << 20;
const LONGEST_TIMER_SECONDS: f64 = 366.0 * 86_400.0;

#[derive(Clone, Message)]
pub struct Held {
    #[prost(bytes = "bytes", tag = "1")]
    value: Bytes,
    #[prost(int64, optional, tag = "2")]
    pub timer: Option<Nanos>,
}

impl Kept for Held {
    fn alarm(&self) -> Option<Nanos> {
        self.timer
    }
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.value.is_empty() && self.timer.is_none()
    }

    fn timer_seconds(&self, time: Nanos) -> Option<f64> {
        self.timer.map(|timer| clock::seconds((timer - time).max(0)))
    }

    /// The value's format is the program's own, so it is shown as text only if it is that.
    pub fn describe(&self, time: Nanos) -> serde_json::Value {
        let text = std::str::from_utf8(&self.value).ok();
        let value = text.map(|text| serde_json::from_str(text).unwrap_or(serde_json::Value::from(text)));
        serde_json::json!({"value": value, "bytes": self.value.len(), "timer_seconds": self.timer_seconds(time)})
    }
}

/// These are the keys of one batch. They are out of the table until they are given back, which cannot fail.
#[derive(Default)]
pub struct Lent {
    keys: Vec<(Key, Held)>,
    indices: HashMap<Key, u32>,
}

impl Lent {
    /// Returns the key's index in the request, and how many bytes it adds to that.
    pub fn add(&mut self, table: &mut Keyed<Held>, key: &Key) -> anyhow::Result<(u32, usize)> {
        if let Some(index) = self.indices.get(key) {
            return Ok((*index, 0));
        }
        let (held, index) =
            (table.take(key).map_err(|error| anyhow!(error))?.unwrap_or_default(), self.keys.len() as u32);
        let bytes = 3 * key.len() + held.value.len() + 32;
        table.move_alarm(key, held.timer, None);
        self.indices.insert(key.clone(), index);
        self.keys.push((key.clone(), held));
        Ok((index, bytes))
    }

    pub fn states(&self, time: Nanos) -> Vec<pb::KeyState> {
        let state = |(key, held): &(Key, Held)| pb::KeyState {
            key: texts_of(key),
            value: held.value.clone(),
            timer_seconds: held.timer_seconds(time),
        };
        self.keys.iter().map(state).collect()
    }

    /// Makes all the changes, or none.
    pub fn change(&mut self, changes: &[pb::KeyChange], time: Nanos) -> anyhow::Result<()> {
        for change in changes {
            ensure!(
                (change.state as usize) < self.keys.len(),
                "its program changed a key that it was not given"
            );
            ensure!(change.value().len() <= LARGEST_VALUE, "its program gave a key more than 1 MiB of state");
        }
        for change in changes {
            let held = &mut self.keys[change.state as usize].1;
            // The value is copied, since it would otherwise keep the whole response in memory.
            change.value.iter().for_each(|value| held.value = Bytes::copy_from_slice(value));
            match change.timer {
                Some(Timer::TimerSeconds(seconds)) => {
                    held.timer = Some(time + clock::nanos(seconds.clamp(0.0, LONGEST_TIMER_SECONDS)).max(1))
                }
                Some(Timer::CancelTimer(true)) => held.timer = None,
                Some(Timer::CancelTimer(false)) | None => {}
            }
        }
        Ok(())
    }

    pub fn give_back(self, table: &mut Keyed<Held>) {
        for (key, held) in self.keys.into_iter().filter(|(_, held)| !held.is_empty()) {
            table.move_alarm(&key, None, held.timer);
            table.put(&key, held, 0);
        }
    }
}
