//! Carries changes out: it stores what should be, and waits for agents to say that it is.

pub mod apply;
pub mod approve;
pub mod drain;
pub mod enact;
pub mod failover;
pub mod migrate;
mod quiesce;
mod transfer;
