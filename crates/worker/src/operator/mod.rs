//! One running operator: its logic between its inboxes and its outboxes, and what is measured of it.

pub mod cut;
pub mod dead_letter;

pub mod health;
pub mod inputs;
pub mod meter;
pub mod order_log;
mod ordering;
pub mod outputs;
mod partition;
pub mod poison;
pub mod progress_tracker;
pub mod redrive;
pub mod rescaling;
pub mod running;
pub mod slice;
pub mod slot;
mod survey;
pub mod tap;
