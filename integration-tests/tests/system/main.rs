//! Weir, tested through its real binaries. They share one test program, since linking is slow.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod chaos;
mod crashes;
mod demo;
mod endpoints;
mod enforcement;
mod examples;
mod external;
mod failover;
mod harness;
mod library;
mod lifecycle;
mod machines;
mod migration;
mod mqtt;
mod offline;
mod outages;
mod priorities;
mod security;
mod services;
mod simulate;
mod tuning;
mod validate;
