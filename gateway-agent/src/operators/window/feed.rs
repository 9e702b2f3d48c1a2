//! The streams that feed one key of a time window. Each has its own order and its own outages, so the key's
//! watermark is that of the one which is furthest behind. These are stored formats.

use hashbrown::HashMap;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    clock::Nanos,
    logic::{LiveTime, Taken},
};

#[derive(Message)]
pub struct Feeds {
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Feed>,
    /// Its windows were closed for its silence, and it is only remembered.
    #[prost(bool, tag = "2")]
    pub is_idle: bool,
    /// The time of a reading that was set aside for being alone, until another bears it out or belies it.
    #[prost(sint64, optional, tag = "3")]
    pub last_odd: Option<i64>,
    /// Since when it follows a clock that has gone back, while windows from before are open.
    #[prost(int64, optional, tag = "4")]
    pub went_back_at: Option<Nanos>,
}

#[derive(Message)]
pub struct Feed {
    /// A hash of the sender's name.
    #[prost(fixed64, tag = "1")]
    pub sender: u64,
    #[prost(fixed32, tag = "2")]
    pub branch: u32,
    /// It has none while it is only expected.
    #[prost(sint64, optional, tag = "3")]
    pub latest: Option<i64>,
    /// When it last brought a reading: on its input's live clock, and on the operator's own.
    #[prost(int64, tag = "4")]
    pub heard_at: Nanos,
    #[prost(int64, tag = "5")]
    pub taken_at: Nanos,
    /// Oldest first.
    #[prost(message, repeated, tag = "6")]
    pub odd: Vec<Odd>,
}

/// A reading whose time is far from that of those before it. It waits to see whether the next ones agree.
#[derive(Message)]
pub struct Odd {
    #[prost(message, required, tag = "1")]
    pub event: Taken,
    #[prost(sint64, tag = "2")]
    pub millis: i64,
    #[prost(bool, tag = "3")]
    pub is_ahead: bool,
    /// When it is believed even if no other has come. One from the future or the past has no such time.
    #[prost(int64, optional, tag = "4")]
    pub believed_at: Option<Nanos>,
}

/// The live clock of each input, by the hash of its sender.
#[derive(Default)]
pub struct Clocks {
    by_sender: HashMap<u64, LiveTime>,
    /// Some are instances, whose keys are mostly their own.
    pub has_instances: bool,
}

impl Clocks {
    pub fn set(&mut self, clocks: &mut dyn Iterator<Item = (&str, LiveTime)>) {
        self.by_sender.clear();
        self.has_instances = false;
        for (sender, time) in clocks {
            self.by_sender.insert(xxh3_64(sender.as_bytes()), time);
            self.has_instances |= weir_model::template::split_far_name(sender).is_some();
        }
    }

    pub fn senders(&self) -> impl Iterator<Item = u64> {
        self.by_sender.keys().copied()
    }

    /// An operator that no worker runs has only its own `time`. `None` is for an input that is gone.
    pub fn of(&self, sender: u64, time: Nanos) -> Option<LiveTime> {
        self.by_sender
            .get(&sender)
            .copied()
            .or(self.by_sender.is_empty().then_some(LiveTime { vouched: time, now: time }))
    }

    /// How long the feed is known to have been silent.
    pub fn silence(&self, feed: &Feed, time: Nanos) -> Nanos {
        self.of(feed.sender, time).map_or(Nanos::MAX, |live| live.vouched.saturating_sub(feed.heard_at))
    }
}

impl Feeds {
    /// The index of a feed, which it adds if it is new.
    pub fn find(&mut self, sender: u64, branch: u32, time: Nanos) -> usize {
        let is_it = |feed: &Feed| feed.sender == sender && (feed.branch == branch || feed.is_expected());
        let index = self.all.iter().position(is_it).unwrap_or(self.all.len());
        if index == self.all.len() {
            self.all.reserve_exact(usize::from(self.all.is_empty()));
            self.all.push(Feed { sender, taken_at: time, ..Feed::default() });
        }
        self.all[index].branch = branch;
        index
    }
}

impl Feed {
    fn is_expected(&self) -> bool {
        self.latest.is_none() && self.odd.is_empty()
    }
}
