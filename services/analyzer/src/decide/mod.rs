//! Everything that the analyzer decides, as functions of values. Nothing here waits, reads a
//! clock or draws a random number, so a test or a simulator runs the code that production runs.

pub mod alternatives;
pub mod assignment;
pub mod atlas;
pub mod budget;
pub mod case;
pub mod copies;
pub mod declare;
pub mod effect;
pub mod failover;
pub mod figures;
pub mod health;
pub mod instances;
pub mod last_resort;
pub mod limits;
pub mod liveness;
pub mod membership;
pub mod partners;
pub mod placement;
pub mod policy;
pub mod pricing;
pub mod probing;
pub mod rejoin;
pub mod relocation;
pub mod replay;
pub mod review;
pub mod revise;
pub mod rollout;
pub mod roster;
pub mod round;
pub mod scenario;
pub mod settle;
pub mod staleness;
pub mod steering;
pub mod symptoms;
pub mod trial;
pub mod tries;
pub mod update;

#[cfg(test)]
mod tests;
