//! Everything that the analyzer decides, as functions of values. Nothing here waits, reads a
//! clock or draws a random number, so a test or a simulator runs the code that production runs.

pub mod budget;
pub mod copies;
pub mod failover;
pub mod health;
pub mod last_resort;
pub mod limits;
pub mod liveness;
pub mod placement;
pub mod policy;
pub mod rejoin;
pub mod round;
pub mod scenario;
pub mod update;

#[cfg(test)]
mod tests;
