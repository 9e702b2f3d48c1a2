//! This crate makes the control plane's decisions, as pure functions. Nothing here waits, reads a clock or
//! draws a random number, so a test or a simulator runs the code that production runs.
//!
//! Each module imports only from those before it: `state`, `health`, `limits`, `placement`, `membership`,
//! `assignment`, `rollout`, `failover`, `calibration`, `policy`, `savings`, `explain`, `history`, `rights`.

pub mod assignment;
pub mod calibration;
pub mod explain;
pub mod failover;
pub mod health;
pub mod history;
pub mod limits;
pub mod membership;
pub mod placement;
pub mod policy;
pub mod rights;
pub mod rollout;
pub mod savings;
pub mod state;

#[cfg(test)]
mod tests;
