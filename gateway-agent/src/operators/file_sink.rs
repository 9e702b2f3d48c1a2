//! Appends one JSON record a line.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use weir_model::priority::Rank;

use super::Operator;
use crate::record::Record;

pub struct FileSink {
    path: PathBuf,
    file: File,
    /// What a full disk has not taken yet. It is the sink's only state.
    unwritten: Vec<u8>,
}

fn open_for_append(path: &Path) -> io::Result<(File, bool)> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let mut last = [b'\n'];
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, end)?;
    }
    Ok((file, last == [b'\n']))
}

impl FileSink {
    pub fn open(path: PathBuf, state: &[u8]) -> anyhow::Result<FileSink> {
        let (file, ends_in_newline) =
            open_for_append(&path).with_context(|| format!("cannot write {}", path.display()))?;
        let unwritten = if state.is_empty() && !ends_in_newline { b"\n" } else { state }.to_vec();
        Ok(FileSink { path, file, unwritten })
    }
}

impl Operator for FileSink {
    fn process(&mut self, record: &Record, _: &mut Rank, _: &mut Vec<Record>) -> Result<(), String> {
        record.write_json(&mut self.unwritten);
        self.unwritten.push(b'\n');
        Ok(())
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        while !self.unwritten.is_empty() {
            let written = self.file.write(&self.unwritten);
            let written = written
                .and_then(|bytes| if bytes == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(bytes) });
            self.unwritten.drain(..written.with_context(|| format!("cannot write {}", self.path.display()))?);
        }
        Ok(())
    }

    fn state(&self) -> Vec<u8> {
        self.unwritten.clone()
    }
}
