//! Tumbling and sliding windows, by count and by event time, and sessions.

pub mod by_count;
pub mod by_session;
pub mod by_time;
mod calendar;
mod coverage;
mod digest;
pub(super) mod feed;
mod panes;
mod settings;
mod summary;
pub mod time_kind;
mod trace;
