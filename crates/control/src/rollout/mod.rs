//! Brings what runs in line with what users have applied: revisions, updates, trials and rollouts.

pub mod declare;
pub mod instances;
pub mod revise;
pub mod tracker;
pub mod trial;
pub mod update;
