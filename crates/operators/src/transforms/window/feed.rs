//! The streams that feed one key of a time window. Each has its own order and its own outages, so the key's
//! watermark is that of the one which is furthest behind. These are stored formats.

use hashbrown::HashMap;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::api::{LiveTime, StoredEvent, clock::Nanos};

#[derive(Message)]
pub struct Feeds {
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Feed>,
    /// The key fell silent and its windows were closed, so it is only being remembered.
    #[prost(bool, tag = "2")]
    pub is_idle: bool,
    /// This is the time of a lone odd reading that was rejected, until another confirms or contradicts it.
    #[prost(sint64, optional, tag = "3")]
    pub last_odd: Option<i64>,
    /// Since this time the key has followed a clock that went back, while windows from before are still open.
    #[prost(int64, optional, tag = "4")]
    pub went_back_at: Option<Nanos>,
    /// The key's first reading, or its first after a silence, came at this time.
    #[prost(int64, tag = "5")]
    pub born_at: Nanos,
    /// While the key waits for an input that has not fed it, this says when to look again.
    #[prost(int64, optional, tag = "6")]
    pub recheck_at: Option<Nanos>,
}

#[derive(Message)]
pub struct Feed {
    /// This is a hash of the sender's name.
    #[prost(fixed64, tag = "1")]
    pub sender: u64,
    #[prost(fixed32, tag = "2")]
    pub branch: u32,

    #[prost(sint64, optional, tag = "3")]
    pub latest: Option<i64>,
    /// The feed last brought a reading at these times, on its input's live clock and on the operator's own.
    #[prost(int64, tag = "4")]
    pub heard_at: Nanos,
    #[prost(int64, tag = "5")]
    pub taken_at: Nanos,
    /// The oldest reading comes first.
    #[prost(message, repeated, tag = "6")]
    pub odd: Vec<Outlier>,
}

/// An outlier has a time far from those before it. It waits to see whether the next ones agree.
#[derive(Message)]
pub struct Outlier {
    #[prost(message, required, tag = "1")]
    pub event: StoredEvent,
    #[prost(sint64, tag = "2")]
    pub millis: i64,
    #[prost(bool, tag = "3")]
    pub is_ahead: bool,
    /// The reading is believed at this time even if no other comes. One from the future or the past has none.
    #[prost(int64, optional, tag = "4")]
    pub believed_at: Option<Nanos>,
}

/// This holds each input's live clock, by the hash of its sender, and what is known of the keys it brings.
#[derive(Default)]
pub struct Clocks {
    by_sender: HashMap<u64, LiveTime>,
    /// The clocks were read at this time, on the operator's own clock.
    pub read_at: Nanos,
    stalled: Vec<u64>,
    /// This is the largest gap between `now` and `vouched` among the inputs.
    longest_lag: Nanos,
    has_instances: bool,
    /// This maps each sender to its branches that have brought readings.
    branches: HashMap<u64, Vec<u32>>,
    /// Some key has had several feeds, so any may.
    pub keys_are_shared: bool,
    /// Keys that are forgotten have had windows up to this time.
    pub forgotten_until: Option<i64>,
}

#[derive(Message)]
struct Learned {
    #[prost(fixed64, repeated, tag = "1")]
    senders: Vec<u64>,
    /// There is one for each of `senders`.
    #[prost(fixed32, repeated, tag = "2")]
    branches: Vec<u32>,
    #[prost(bool, tag = "3")]
    keys_are_shared: bool,
    #[prost(sint64, optional, tag = "4")]
    forgotten_until: Option<i64>,
}

impl Clocks {
    pub fn set(&mut self, read_at: Nanos, clocks: &mut dyn Iterator<Item = (&str, LiveTime)>) {
        self.by_sender.clear();
        self.stalled.clear();
        (self.read_at, self.has_instances, self.longest_lag) = (read_at, false, 0);
        for (sender, time) in clocks {
            let hash = xxh3_64(sender.as_bytes());
            self.by_sender.insert(hash, time);
            self.stalled.extend(time.is_stalled.then_some(hash));
            self.longest_lag = self.longest_lag.max(time.now - time.vouched);
            self.has_instances |= weir_model::pipeline::template::split_far_name(sender).is_some();
        }
        if self.branches.len() > self.by_sender.len() {
            self.branches.retain(|sender, _| self.by_sender.contains_key(sender));
        }
    }

    /// Returns what has been learned of the keys, which would otherwise take reading them all.
    pub fn state(&self) -> Vec<u8> {
        let branches =
            self.branches.iter().flat_map(|(sender, own)| own.iter().map(|branch| (*sender, *branch)));
        let mut branches: Vec<_> = branches.collect();
        branches.sort_unstable();
        let (senders, branches) = branches.into_iter().unzip();
        Learned {
            senders,
            branches,
            keys_are_shared: self.keys_are_shared,
            forgotten_until: self.forgotten_until,
        }
        .encode_to_vec()
    }

    pub fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        let Learned { senders, branches, keys_are_shared, forgotten_until } = Learned::decode(state)?;
        self.forgotten_until = self.forgotten_until.max(forgotten_until);
        self.keys_are_shared |= keys_are_shared;
        senders.into_iter().zip(branches).for_each(|(sender, branch)| self.learn(sender, branch));
        Ok(())
    }

    /// Returns whether a key may have several feeds, whose silence then decides when its windows close.
    pub fn has_several_feeds(&self, branch: u32) -> bool {
        self.by_sender.len() > 1 || branch != 0
    }

    fn learn(&mut self, sender: u64, branch: u32) {
        let branches = self.branches.entry(sender).or_default();
        branches.extend((!branches.contains(&branch)).then_some(branch));
    }

    /// Learns the feeds of a key that has gained one.
    pub fn learn_from(&mut self, feeds: &Feeds) {
        self.keys_are_shared |= feeds.all.len() > 1;
        feeds.all.iter().for_each(|feed| self.learn(feed.sender, feed.branch));
    }

    /// Returns whether a stream that has not fed the key may have readings of it on their way: it is cut off
    /// or behind, or has not reported since the key began. Where each stream has keys of its own, as the
    /// sites of a fleet mostly have, one's outage must not hold up the rest.
    pub fn awaits_other(&self, feeds: &Feeds) -> bool {
        let may_feed = |sender: &u64| {
            let fed = feeds.all.iter().filter(|feed| feed.sender == *sender).count();
            match self.branches.get(sender) {
                Some(branches) => self.keys_are_shared && fed < branches.len(),
                None => self.keys_are_shared || !self.has_instances,
            }
        };
        let is_unheard = |live: &LiveTime| self.read_at - (live.now - live.vouched) <= feeds.born_at;
        self.stalled.iter().any(may_feed)
            || (self.read_at - self.longest_lag <= feeds.born_at
                && self.by_sender.iter().any(|(sender, live)| is_unheard(live) && may_feed(sender)))
    }

    /// Returns an input's live clock, or `None` if the input is gone. Outside a worker, it is `time`.
    pub fn of(&self, sender: u64, time: Nanos) -> Option<LiveTime> {
        let aged = |live: &LiveTime| LiveTime { now: live.now + (time - self.read_at).max(0), ..*live };
        self.by_sender.get(&sender).map(aged).or(self.by_sender.is_empty().then_some(LiveTime {
            vouched: time,
            now: time,
            is_stalled: false,
        }))
    }

    pub fn is_any_stalled(&self) -> bool {
        !self.stalled.is_empty()
    }

    /// Returns how long the feed is known to have been silent.
    pub fn silence(&self, feed: &Feed, time: Nanos) -> Nanos {
        self.of(feed.sender, time).map_or(Nanos::MAX, |live| live.vouched.saturating_sub(feed.heard_at))
    }
}

impl Feeds {
    /// Returns the index of a feed, and adds the feed if it is new.
    pub fn find(&mut self, sender: u64, branch: u32, time: Nanos) -> usize {
        let is_it = |feed: &Feed| (feed.sender, feed.branch) == (sender, branch);
        let index = self.all.iter().position(is_it).unwrap_or(self.all.len());
        if index == self.all.len() {
            self.all.reserve_exact(usize::from(self.all.is_empty()));
            self.all.push(Feed { sender, branch, taken_at: time, ..Feed::default() });
        }
        index
    }
}
