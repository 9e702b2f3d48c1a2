//! Reads and writes every file that has a format version.
//!
//! Such a file is [`sealed`], and holds a Protobuf message whose field 1 is the version. The version is read
//! first, since the rest of a newer format might not decode at all.

use std::{fmt, io, path::Path};

use prost::{Message, bytes::Bytes};

use crate::sealed;

#[derive(Debug)]
pub enum Error {
    /// The file must be left as it is, for the release that wrote it.
    Newer {
        found: u64,
        known: u32,
    },
    Damaged,
    Unreadable(io::Error),
}

#[derive(Message)]
struct Header {
    #[prost(uint32, tag = "1")]
    format_version: u32,
}

/// Refuses a version that is newer than the `known` one.
pub fn check(found: u64, known: u32) -> Result<(), Error> {
    if found > known.into() { Err(Error::Newer { found, known }) } else { Ok(()) }
}

/// Decodes a file's contents, such as a copy that has come from another node.
pub fn decode<M: Message + Default>(contents: Bytes, known: u32) -> Result<M, Error> {
    check(Header::decode(&*contents).map_err(|_| Error::Damaged)?.format_version.into(), known)?;
    M::decode(contents).map_err(|_| Error::Damaged)
}

/// Returns `None` if there is no such file.
pub fn read<M: Message + Default>(path: &Path, known: u32) -> Result<Option<M>, Error> {
    let contents = sealed::read(path).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => Error::Damaged,
        _ => Error::Unreadable(error),
    })?;
    contents.map(|contents| decode(contents.into(), known)).transpose()
}

/// Encodes a file's contents. The message must leave field 1 unset.
pub fn encode(message: &impl Message, format_version: u32) -> Vec<u8> {
    let mut contents = Header { format_version }.encode_to_vec();
    contents.reserve_exact(message.encoded_len());
    // Encoding into a vector cannot fail.
    let _ = message.encode(&mut contents);
    contents
}

/// On return, the old file or the new one survives a power cut.
pub fn write(path: &Path, message: &impl Message, format_version: u32) -> io::Result<()> {
    sealed::write(path, &encode(message, format_version))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Newer { found, known } => {
                write!(
                    f,
                    "a newer release wrote it in format {found}, and this one knows {known}; upgrade Weir"
                )
            }
            Error::Damaged => f.write_str("it is damaged"),
            Error::Unreadable(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(PartialEq, Message)]
    struct Note {
        #[prost(string, tag = "2")]
        text: String,
    }

    #[test]
    fn a_missing_a_newer_and_a_damaged_file_are_told_apart() {
        let (directory, note) = (tempfile::tempdir().unwrap(), Note { text: "a".into() });
        let path = directory.path().join("note");
        assert!(matches!(read::<Note>(&path, 1), Ok(None)));
        write(&path, &note, 2).unwrap();
        assert_eq!(sealed::read(&path).unwrap().unwrap(), b"\x08\x02\x12\x01a");
        assert_eq!(read(&path, 3).unwrap(), Some(note));
        assert!(matches!(read::<Note>(&path, 1), Err(Error::Newer { found: 2, known: 1 })));
        std::fs::write(&path, "overwritten").unwrap();
        assert!(matches!(read::<Note>(&path, 2), Err(Error::Damaged)));
    }
}
