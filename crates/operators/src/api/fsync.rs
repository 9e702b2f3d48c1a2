//! Syncs data that a worker could not write a second time from memory.

use std::{
    fmt::Display,
    fs::File,
    io::{self, ErrorKind, Write},
};

/// What a worker's last words start with, for its agent to report.
pub const FAILURE_PREFIX: &str = "weir worker: ";

/// After a failed sync the kernel takes the data for written, so a second one would succeed and prove
/// nothing. The worker ends instead, and the next writes all since the last checkpoint anew.
pub fn sync_or_exit(file: &File, name: &dyn Display) {
    // A source's file may lie where nothing can be synced.
    let is_harmless =
        |error: &io::Error| matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ReadOnlyFilesystem);
    if let Some(error) = file.sync_data().err().filter(|error| !is_harmless(error)) {
        let _ = writeln!(io::stderr(), "{FAILURE_PREFIX}cannot sync {name}: {error}");
        std::process::exit(1);
    }
}
