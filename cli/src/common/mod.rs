//! What several commands need: the connection to the analyzer, users' files, and printing.

pub mod bundle;
pub mod carried;
pub mod client;
pub mod logins;
pub mod output;
pub mod samples;
