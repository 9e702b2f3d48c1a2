//! Weir, tested through its real binaries. They share one test program, since linking is slow.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod demo;
mod endpoints;
mod enforcement;
mod examples;
mod external;
mod harness;
mod library;
mod lifecycle;
mod migration;
mod mqtt;
mod offline;
mod priorities;
mod services;
mod simulate;
mod tuning;
mod validate;
