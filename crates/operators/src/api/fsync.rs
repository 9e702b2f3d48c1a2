//! Syncs data that a worker could not write a second time from memory.

use std::{
    fmt::Display,
    fs::File,
    io::{self, ErrorKind, Write},
};

/// A worker's fatal error message starts with this, so that its agent can report it.
pub const FAILURE_PREFIX: &str = "weir worker: ";

/// After a failed sync the kernel treats the data as written, so a second sync would prove nothing. The
/// worker exits instead, and the next one rewrites everything since the last checkpoint.
pub fn sync_or_exit(file: &File, name: &dyn Display) {
    // A source's file may be on a file system that cannot be synced.
    let is_harmless =
        |error: &io::Error| matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ReadOnlyFilesystem);
    if let Some(error) = file.sync_data().err().filter(|error| !is_harmless(error)) {
        let _ = writeln!(io::stderr(), "{FAILURE_PREFIX}cannot sync {name}: {error}");
        std::process::exit(1);
    }
}
