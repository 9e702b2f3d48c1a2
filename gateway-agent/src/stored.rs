//! Unpacks, for tests, the files that the first release stored.

pub fn unpack() -> tempfile::TempDir {
    let (directory, archive) =
        (tempfile::tempdir().unwrap(), include_bytes!("../../integration-tests/stored/369b8df.tar.gz"));
    tar::Archive::new(flate2::read::GzDecoder::new(&archive[..])).unpack(directory.path()).unwrap();
    directory
}
