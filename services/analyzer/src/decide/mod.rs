//! Everything that the analyzer decides, as functions of values. Nothing here waits, reads a
//! clock or draws a random number, so a test or a simulator runs the code that production runs.

pub mod alternatives;
pub mod budget;
pub mod case;
pub mod copies;
pub mod effect;
pub mod failover;
pub mod figures;
pub mod health;
pub mod last_resort;
pub mod limits;
pub mod liveness;
pub mod placement;
pub mod policy;
pub mod pricing;
pub mod rejoin;
pub mod relocation;
pub mod replay;
pub mod review;
pub mod round;
pub mod scenario;
pub mod staleness;
pub mod update;

#[cfg(test)]
mod tests;
