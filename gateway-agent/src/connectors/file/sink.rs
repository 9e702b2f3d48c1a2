//! Appends one record a line.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use rustix::fs::{Access, access};
use weir_model::catalog::Encoding;

use crate::{
    formats::encode,
    logic::{Input, Operator, Out},
};

pub struct FileSink {
    path: PathBuf,
    file: File,
    encoding: Encoding,
    /// What a full disk has not taken yet. It is the sink's only state.
    unwritten: Vec<u8>,
}

/// With what must be written before the first record.
fn open_for_append(path: &Path, encoding: &Encoding) -> io::Result<(File, Vec<u8>)> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let Some(end) = file.metadata()?.len().checked_sub(1) else {
        return Ok((file, encode::header(encoding)));
    };
    let mut last = [0];
    file.read_exact_at(&mut last, end)?;
    Ok((file, if last == *b"\n" { Vec::new() } else { b"\n".to_vec() }))
}

pub fn check_writable(path: &Path, encoding: &Encoding) -> anyhow::Result<()> {
    let shown = path.display();
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path);
    if existing == path {
        ensure!(path.is_file(), "cannot write {shown}: it is not a regular file");
        let (header, mut start) = (encode::header(encoding), Vec::new());
        File::open(path)
            .and_then(|file| file.take(header.len() as u64).read_to_end(&mut start))
            .with_context(|| format!("cannot write {shown}"))?;
        ensure!(header.starts_with(&start), "{shown} has other columns; write to a new file");
    } else {
        ensure!(existing.is_dir(), "cannot write {shown}: {} is not a directory", existing.display());
    }
    access(existing, Access::WRITE_OK).with_context(|| format!("cannot write {shown}"))
}

impl FileSink {
    pub fn open(path: PathBuf, encoding: &Encoding, state: &[u8]) -> anyhow::Result<FileSink> {
        let (file, start) =
            open_for_append(&path, encoding).with_context(|| format!("cannot write {}", path.display()))?;
        let unwritten = if state.is_empty() { start } else { state.to_vec() };
        Ok(FileSink { path, file, encoding: encoding.clone(), unwritten })
    }

    /// Starts anew if the file has been renamed, removed or emptied.
    fn follow_rotation(&mut self) -> io::Result<()> {
        let own = self.file.metadata()?;
        if own.len() == 0
            || !self.path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (own.dev(), own.ino()))
        {
            let start;
            (self.file, start) = open_for_append(&self.path, &self.encoding)?;
            if !self.unwritten.starts_with(&start) {
                self.unwritten.splice(..0, start);
            }
        }
        Ok(())
    }
}

impl Operator for FileSink {
    fn process(&mut self, input: &Input, _: &mut Out) -> Result<(), String> {
        encode::write_row(&self.encoding, input.record, &mut self.unwritten)?;
        self.unwritten.push(b'\n');
        Ok(())
    }

    fn flush(&mut self, _: &mut Out) -> anyhow::Result<()> {
        if !self.unwritten.is_empty() {
            self.follow_rotation().with_context(|| format!("cannot write {}", self.path.display()))?;
        }
        while !self.unwritten.is_empty() {
            let written = self.file.write(&self.unwritten);
            let written = written
                .and_then(|bytes| if bytes == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(bytes) });
            self.unwritten.drain(..written.with_context(|| format!("cannot write {}", self.path.display()))?);
        }
        Ok(())
    }

    fn state(&mut self) -> Vec<u8> {
        self.unwritten.clone()
    }
}
