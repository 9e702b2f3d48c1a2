//! Weir, tested through its real binaries. They share one test program, since linking is slow.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod demo;
mod enforcement;
mod harness;
mod lifecycle;
mod migration;
mod offline;
mod priorities;
mod services;
mod simulate;
mod tuning;
