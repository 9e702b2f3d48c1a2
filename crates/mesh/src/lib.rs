//! What every Weir program shares: the gRPC stacks, telemetry, and how it starts and stops.

mod access;
mod backoff;
mod client;
mod data_dir;
pub mod file_store;
mod gate;
mod lifecycle;
pub mod metrics;
pub mod private;
pub mod refusal;
pub mod sealed;
mod server;
pub mod telemetry;
pub mod tls;

pub use access::{Caller, Role};
pub use backoff::Backoff;
pub use client::{Channel, Dialer, authority_of, describe};
pub use data_dir::DataDir;
pub use lifecycle::{Shutdown, Usage, allow_many_connections, on_signal, run};
pub use server::{Listener, READY_PREFIX, ServeArgs, with_health_and_reflection};

/// The largest message on any connection: several times a scenario of 5,000 nodes.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// Where the programs listen unless told otherwise.
pub mod default_address {
    pub const ANALYZER: &str = "127.0.0.1:7700";
    pub const MONITOR: &str = "127.0.0.1:7701";
    pub const PLANNER: &str = "127.0.0.1:7702";
    pub const TUNER: &str = "127.0.0.1:7703";
    pub const AGENT: &str = "127.0.0.1:7704";
}

/// How long the answer to a probe of a silent connection may take. Clients of a moment also probe after this long.
pub const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(5);
/// A batch of events then takes one HTTP/2 frame and one write, and not dozens.
const FRAME_BYTES: u32 = 1 << 20;
/// Enough in flight for 400 Mbit/s over a round trip of 150 ms.
const WINDOW_BYTES: u32 = 8 << 20;
