//! `run`, `test` and `init`: trying a pipeline on sample files, without a fleet.

pub mod cases;
pub mod init;
pub mod run;
pub mod test;
