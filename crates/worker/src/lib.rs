//! The worker: a process that runs one pipeline's operators on one node.
//!
//! Each folder imports only from those before it: `plan`, `stream`, `state`, `operator`, `storage`, `task` and
//! `process`.
//! Only `process` has threads and sockets, so tests can drive all the rest on a simulated clock.

mod id;
mod operator;
pub mod plan;
pub mod process;
mod state;
mod storage;
mod stream;
mod task;

pub use plan::memory_limit;
pub use process::socket::LARGEST_MESSAGE;
pub use storage::holder::CopyStore;
