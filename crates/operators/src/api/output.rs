//! What an operator makes, and what that came from.

use bytes::Bytes;
use weir_model::pipeline::priority::{LOW, MEDIUM, Rank};
use weir_record::Record;

use super::clock::{self, Nanos};

/// A port is the index of one of an operator's outputs.
pub type Port = usize;
pub const MAIN: Port = 0;
pub const REJECTED: Port = 1;
pub const FIRST_ROUTE: Port = 2;

/// A cause is what a record inherits from the event, the row or the timer that it was made from.
#[derive(Clone, Copy, Debug)]
pub struct Cause {
    pub origin: u64,
    pub offset: u64,
    pub born: Nanos,
    pub priority: Rank,
    /// This tells apart the streams that were merged on the record's way, or is 0 if none were.
    pub branch: u32,
}

pub enum Emitted {
    Record(Port, Record),
    Rejection(String, Record),
}

pub struct Item {
    pub cause: Cause,
    /// The index tells the items of one cause apart.
    pub index: usize,
    pub made: Emitted,
}

pub struct Out {
    pub items: Vec<Item>,
    pub cause: Cause,
    index: usize,
    passes: bool,
    is_timed: bool,
}

/// This is the stored form of a record that an operator has taken and not yet finished.
#[derive(Clone, prost::Message)]
pub struct StoredEvent {
    #[prost(bytes = "bytes", tag = "1")]
    pub record: Bytes,
    #[prost(fixed64, tag = "2")]
    origin: u64,
    #[prost(uint64, tag = "3")]
    offset: u64,
    #[prost(uint32, tag = "4")]
    priority: u32,
    #[prost(uint64, tag = "5")]
    age_nanos: u64,
    #[prost(fixed32, tag = "6")]
    branch: u32,
}

impl StoredEvent {
    pub fn new(record: &Record, cause: Cause) -> StoredEvent {
        let (Cause { origin, offset, branch, .. }, age_nanos) = (cause, clock::age(cause.born, clock::now()));
        StoredEvent {
            record: record.to_shared(),
            origin,
            offset,
            priority: cause.priority as u32,
            age_nanos,
            branch,
        }
    }

    pub fn into_parts(self) -> (Record, Cause) {
        let StoredEvent { record, origin, offset, priority, age_nanos, branch } = self;
        let born = clock::birth(age_nanos, clock::now());
        (Record::from_bytes(&record), Cause { origin, offset, born, priority: stored_rank(priority), branch })
    }
}

pub fn stored_rank(priority: u32) -> Rank {
    LOW.min(priority as Rank)
}

/// The offset of a dead letter that is sent again has this in its top 16 bits, and the letter's time in the rest.
/// What is made of an event keeps its offset, so the mark reaches every operator downstream.
const REDRIVEN: u64 = 0xd1ea;

impl Cause {
    /// Makes the cause for a dead letter that is sent again. It was first rejected at `millis`.
    pub fn of_redriven(letter: u64, millis: i64, born: Nanos, priority: Rank) -> Cause {
        let offset = REDRIVEN << 48 | millis.clamp(0, (1 << 48) - 1) as u64;
        Cause { origin: letter, offset, born, priority, branch: 0 }
    }

    /// If the event is made of a dead letter that was sent again, returns when that was first rejected.
    pub fn redriven_from(&self) -> Option<i64> {
        (self.offset >> 48 == REDRIVEN).then_some((self.offset & ((1 << 48) - 1)) as i64)
    }

    /// Returns the event's id as users see it.
    pub fn id(&self) -> String {
        format!("{:016x}-{}", self.origin, self.offset)
    }

    /// Returns the event's id in the short form that sinks store.
    #[inline]
    pub fn receipt(&self) -> u64 {
        self.origin.wrapping_add(self.offset.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

impl Default for Out {
    fn default() -> Out {
        Out {
            items: Vec::new(),
            cause: Cause { origin: 0, offset: 0, born: 0, priority: MEDIUM, branch: 0 },
            index: 0,
            passes: false,
            is_timed: false,
        }
    }
}

impl Out {
    /// Sets the cause of the output that follows.
    #[inline(always)]
    pub fn caused_by(&mut self, cause: Cause) {
        (self.cause, self.index) = (cause, 0);
    }

    /// Marks what follows as the timeout of the event with this id, so its ids are the same in any run.
    pub fn given_up_on(&mut self, (origin, offset): (u64, u64)) {
        self.caused_by(Cause { origin: !origin, offset, ..self.cause });
    }

    /// Marks what follows as the timeout of a stored event, whose record it returns.
    pub fn timed_out(&mut self, event: StoredEvent) -> Record {
        let (record, cause) = event.into_parts();
        self.cause.priority = cause.priority;
        self.given_up_on((cause.origin, cause.offset));
        record
    }

    #[inline(always)]
    fn add(&mut self, made: Emitted, cause: Cause) {
        self.items.push(Item { cause, index: self.index, made });
        self.index += 1;
    }

    #[inline(always)]
    pub fn push(&mut self, record: Record) {
        self.push_to(MAIN, record);
    }

    /// Emits the input as it is, which spares it a copy. Nothing else may be made of that input.
    #[inline(always)]
    pub fn pass(&mut self) {
        self.passes = true;
    }

    /// Says that a clock has had a part in what the operator did, so that the same input might give another result.
    pub fn depends_on_time(&mut self) {
        self.is_timed = true;
    }

    pub fn take_is_timed(&mut self) -> bool {
        std::mem::take(&mut self.is_timed)
    }

    /// Returns whether the operator has passed its input. Whoever called it must then emit that.
    #[inline(always)]
    pub fn take_pass(&mut self) -> bool {
        std::mem::take(&mut self.passes)
    }

    #[inline(always)]
    pub fn push_to(&mut self, port: Port, record: Record) {
        self.add(Emitted::Record(port, record), self.cause);
    }

    /// Emits a record that is made of several others. `priority` is that of the most urgent of them.
    pub fn push_as(&mut self, priority: Rank, record: Record) {
        self.add(Emitted::Record(MAIN, record), Cause { priority, branch: 0, ..self.cause });
    }

    /// Emits a record that must have the same id whichever event or timer triggers it.
    pub fn push_with_id(&mut self, (origin, offset): (u64, u64), priority: Rank, record: Record) {
        self.items.push(Item {
            cause: Cause { origin, offset, priority, branch: 0, ..self.cause },
            index: 0,
            made: Emitted::Record(MAIN, record),
        });
    }

    pub fn reject(&mut self, reason: String, record: Record) {
        self.add(Emitted::Rejection(reason, record), self.cause);
    }
}
