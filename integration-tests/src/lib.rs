//! What the system tests share with the tests of the analyzer's store.
#![allow(clippy::unwrap_used)]

mod postgres;

use std::io::Write;

pub use postgres::Postgres;

/// Says so past the test runner's capture. CI must not skip anything.
pub fn skip(reason: &str) {
    assert!(std::env::var("CI").map_or(true, |ci| ci.is_empty() || ci == "false"), "skipped in CI: {reason}");
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {reason}",
        std::thread::current().name().unwrap_or_default()
    );
}
