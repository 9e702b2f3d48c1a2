//! Files that are replaced whole, and that show damage: a CRC-32, then the contents.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

/// `None` if there is no such file. Damage is [`io::ErrorKind::InvalidData`].
pub fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let mut file = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    match file.split_first_chunk() {
        // The CRC of nothing is 0, as are the bytes that a power cut can leave.
        Some((crc32, contents))
            if !contents.is_empty() && *crc32 == crc32fast::hash(contents).to_le_bytes() =>
        {
            file.drain(..size_of::<u32>());
            Ok(Some(file))
        }
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it is damaged")),
    }
}

/// On return the old file or the new one survives a power cut.
pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace(path, contents, File::sync_all).and_then(|()| sync_parent(path))
}

/// The same, and the old file becomes `previous`. A crash can leave only that.
pub fn write_keeping(path: &Path, contents: &[u8], previous: &Path) -> io::Result<()> {
    let step_aside = |file: &File| {
        file.sync_all()?;
        fs::rename(path, previous)
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    };
    replace(path, contents, step_aside).and_then(|()| sync_parent(path))
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// On return the new file survives this process, and after [`sync`] a power cut.
pub fn write_unsynced(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace(path, contents, |_| Ok(()))
}

/// In place and with no sync, so that the disk sees only the last of many writes. A crash can leave it damaged.
pub fn overwrite(path: &Path, pieces: &[&[u8]]) -> io::Result<()> {
    let mut file = File::options().write(true).open(path).or_else(|_| crate::private::create(path))?;
    let mut crc32 = crc32fast::Hasher::new();
    pieces.iter().for_each(|piece| crc32.update(piece));
    file.write_all(&crc32.finalize().to_le_bytes())?;
    pieces.iter().try_for_each(|piece| file.write_all(piece))?;
    file.set_len((size_of::<u32>() + pieces.iter().map(|piece| piece.len()).sum::<usize>()) as u64)
}

pub fn sync(path: &Path) -> io::Result<()> {
    path.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all())
}

fn replace(
    path: &Path,
    contents: &[u8],
    before_renaming: impl Fn(&File) -> io::Result<()>,
) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let write = || {
        let mut file = crate::private::create(&partial)?;
        file.write_all(&crc32fast::hash(contents).to_le_bytes())?;
        file.write_all(contents)?;
        before_renaming(&file)?;
        fs::rename(&partial, path)
    };
    // It would keep a full disk full.
    write().inspect_err(|_| drop(fs::remove_file(&partial)))
}
