//! Puts decisions and latencies into plain words, once for the CLI, the dashboard and every other client.

mod latency;
mod story;

pub use latency::breakdown;
pub use story::{headline, tell};
