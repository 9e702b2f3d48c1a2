//! Files and directories that only their owner can read, whatever the umask.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

/// Like [`File::create`].
pub fn create(path: &Path) -> io::Result<File> {
    restrict(path);
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// With those above it that are missing.
pub fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The same, but other users may pass through to what is theirs in it, as an agent's workers have to.
pub fn create_passage(path: &Path) -> io::Result<()> {
    let missing: Vec<&Path> =
        path.ancestors().take_while(|above| !above.as_os_str().is_empty() && !above.exists()).collect();
    create_directory(path)?;
    missing.into_iter().try_for_each(|made| fs::set_permissions(made, Permissions::from_mode(0o711)))
}

/// Takes from others what they may read or write of a file or a tree, which an earlier release or a copy
/// may have left open. What it cannot change stays as it is, as on a file system without modes.
pub fn restrict(path: &Path) {
    let Ok(found) = path.symlink_metadata() else { return };
    // A second name could be one that a worker gave to somebody else's file.
    if found.mode() & 0o066 != 0 && (found.is_dir() || (found.is_file() && found.nlink() == 1)) {
        let _ = fs::set_permissions(path, Permissions::from_mode(found.mode() & 0o711));
    }
    let below = found.is_dir().then(|| fs::read_dir(path).ok()).flatten();
    below.into_iter().flatten().flatten().for_each(|entry| restrict(&entry.path()));
}
