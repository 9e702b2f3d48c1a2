//! Carries changes out: it stores what should be, and waits for agents to say that it is.

pub mod apply;
pub mod approve;
pub mod control_loop;
pub mod converge;
pub mod drain;
pub mod enact;
pub mod engines;
pub mod executor;
pub mod failover;
mod instance;
pub mod migrate;
pub mod pause;
mod quiesce;
pub mod remove;
mod rescale;
pub mod rollouts;
mod transfer;
pub mod unattended;
pub mod watches;
