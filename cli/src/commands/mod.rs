//! One module for each command of `weir`, or for a few that belong together.

pub mod access;
pub mod apply;
pub mod audit;
pub mod backup;
#[cfg(feature = "opcua")]
pub mod browse;
pub mod certs;
pub mod decisions;
pub mod demo;
pub mod evaluate;
pub mod explain;
pub mod health;
pub mod login;
pub mod manage;
pub mod node;
pub mod plan;
pub mod replay;
pub mod savings;
pub mod simulate;
pub mod snapshot;
pub mod state;
pub mod status;
pub mod up;
pub mod validate;
pub mod watch;
