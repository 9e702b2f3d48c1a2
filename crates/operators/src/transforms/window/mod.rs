//! Tumbling and sliding windows, by count and by event time.

pub mod by_count;
pub mod by_time;
pub mod event_time;
mod feed;
mod panes;
mod settings;
mod summary;
