//! What every Weir program shares: the gRPC stacks, telemetry, and how it starts and stops.

mod backoff;
mod channel;
mod client;
mod data_dir;
pub mod file_store;
mod gate;
mod lifecycle;
pub mod private;
mod proxy;
mod revocation;
pub mod sealed;
mod server;
mod settings;
pub mod telemetry;
pub mod tls;
pub mod versioned;

pub use backoff::Backoff;
pub use channel::{Channel, describe, is_connection_refused};
pub use client::{Dialer, addresses, authority_of};
pub use data_dir::DataDir;
pub use gate::{Front, Handler, is_grpc};
pub use lifecycle::{Shutdown, allow_many_connections, on_signal, run};
pub use proxy::Proxy;
pub use server::{Listener, READY_PREFIX, ServeArgs, with_health_and_reflection};
pub use settings::{KEEPALIVE, Usage};
pub use tls::{Role, access::Caller};
pub use weir_proto::MAX_MESSAGE_BYTES;

/// Where the programs listen unless told otherwise.
pub mod default_address {
    pub const ANALYZER: &str = "127.0.0.1:7700";
    pub const MONITOR: &str = "127.0.0.1:7701";
    pub const PLANNER: &str = "127.0.0.1:7702";
    pub const TUNER: &str = "127.0.0.1:7703";
    pub const AGENT: &str = "127.0.0.1:7704";
}

/// A batch of events then takes one HTTP/2 frame and one write, and not dozens.
const FRAME_BYTES: u32 = 1 << 20;
/// Enough in flight for 400 Mbit/s over a round trip of 150 ms.
const WINDOW_BYTES: u32 = 8 << 20;
