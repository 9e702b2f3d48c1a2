//! Makes files survive a power cut. All of a worker's syncs pass through here, so that a simulation can follow them.

use std::{
    fmt::{self, Display},
    fs::File,
    io::{self, ErrorKind, Write},
    path::Path,
    sync::Arc,
};

/// A worker's fatal error message starts with this, so that its agent can report it.
pub const FAILURE_PREFIX: &str = "weir worker: ";

type Stand = Arc<dyn Fn(&File) + Send + Sync>;

#[derive(Clone, Default)]
pub struct Disk(Option<Stand>);

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Disk")
    }
}

impl Disk {
    /// `sync` is called in place of the system's, for files and directories alike.
    pub fn simulated(sync: impl Fn(&File) + Send + Sync + 'static) -> Disk {
        Disk(Some(Arc::new(sync)))
    }

    pub fn sync(&self, file: &File) -> io::Result<()> {
        self.sync_with(file, File::sync_data)
    }

    /// Makes the names in the directory of `path` last.
    pub fn sync_name(&self, path: &Path) -> io::Result<()> {
        let Some(directory) = path.parent() else { return Ok(()) };
        self.sync_with(&File::open(directory)?, File::sync_all)
    }

    fn sync_with(&self, file: &File, system: fn(&File) -> io::Result<()>) -> io::Result<()> {
        let Some(simulated) = &self.0 else { return system(file) };
        simulated(file);
        Ok(())
    }

    /// After a failed sync the kernel treats the data as written, so a second sync would prove nothing. The
    /// worker exits instead, and the next one rewrites everything since the last checkpoint.
    pub fn sync_or_exit(&self, file: &File, name: &dyn Display) {
        // A source's file may be on a file system that cannot be synced.
        let is_harmless = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ReadOnlyFilesystem)
        };
        if let Some(error) = self.sync(file).err().filter(|error| !is_harmless(error)) {
            let _ = writeln!(io::stderr(), "{FAILURE_PREFIX}cannot sync {name}: {error}");
            std::process::exit(1);
        }
    }
}
