//! What every search is given, and what it may choose from.

pub mod choices;
pub mod options;
