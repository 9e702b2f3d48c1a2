//! An event inside a worker.

use weir_model::pipeline::priority::{self, MEDIUM, PRIORITIES, Rank};
use weir_operators::api::{
    Cause,
    clock::{self, Nanos},
};
use weir_proto::v1 as pb;
use weir_record::Record;

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub origin: u64,
    pub offset: u64,
    /// This is when the event that triggered it was due at its source, on this machine's clock.
    pub born: Nanos,
    pub priority: Rank,
    pub branch: u32,
    pub record: Record,
}

impl Event {
    pub fn cause(&self) -> Cause {
        let Event { origin, offset, born, priority, branch, .. } = *self;
        Cause { origin, offset, born, priority, branch }
    }

    /// Returns the bytes that it takes in a buffer: its record, plus an estimate for the other fields.
    pub fn weight(&self) -> u64 {
        self.record.size() as u64 + 64
    }

    /// Estimates the bytes that it takes on a link.
    pub fn wire_bytes(&self) -> u64 {
        self.record.size() as u64 + 24
    }

    /// Medium is sent as the default value, which takes no bytes.
    pub fn wire_priority(&self) -> i32 {
        if self.priority == MEDIUM { 0 } else { PRIORITIES[self.priority].into() }
    }

    pub fn to_message(&self, now: Nanos) -> pb::Event {
        pb::Event {
            origin: self.origin,
            offset: self.offset,
            age_nanos: clock::age(self.born, now),
            record: self.record.to_shared(),
            priority: self.wire_priority(),
            output: String::new(),
            branch: self.branch,
        }
    }

    /// `aged_at` is the moment at which the message's age was measured.
    pub fn from_message(message: pb::Event, aged_at: Nanos) -> Event {
        let born = clock::birth(message.age_nanos, aged_at);
        let priority = priority::rank(message.priority());
        Event {
            origin: message.origin,
            offset: message.offset,
            born,
            priority,
            branch: message.branch,
            record: Record::from_bytes(&message.record),
        }
    }
}

/// Mixes `part` into an origin. Ids are stored and compared across releases, so this never changes.
pub fn derive_origin(origin: u64, part: u64) -> u64 {
    let mixed = (origin ^ part).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ (mixed >> 29)
}

pub fn origin_of(name: &str) -> u64 {
    name.bytes().fold(0, |origin, byte| derive_origin(origin, byte.into()))
}
