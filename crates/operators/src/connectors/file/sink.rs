//! Appends one record a line.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use rustix::fs::{Access, access};
use weir_mesh::sealed;
use weir_model::{
    catalog::{Encoding, Role, Settings, formats::encoding, settings::required_text},
    reader::Fields,
};
use weir_proto::v1 as pb;
use weir_record::formats::{encode, lines::LONGEST_ROW};

use crate::api::{
    Build, BuildArgs, BuiltOperator, Config, Input, Kind, Operator, Out, fsync::sync_or_exit, host::Host,
};

pub const KIND: Kind = Kind::new("file-sink", "Appends a record a line to a file", read);

#[derive(Clone, Debug, PartialEq)]
struct FileSinkSettings {
    path: String,
    encoding: Encoding,
}

fn read(fields: &Fields) -> Option<Config> {
    let encoding = encoding(fields);
    Some(Config::of(FileSinkSettings { path: required_text(fields, "path", "out.jsonl")?, encoding }))
}

impl Settings for FileSinkSettings {
    fn role(&self) -> Role {
        Role::Sink
    }

    fn path(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.encoding.columns()
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get() == Some(self)
    }
}

impl Build for FileSinkSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(FileSink::open(
            args.context.host.paths.resolve(&self.path)?,
            &self.encoding,
            args.state,
        )?))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        check_writable(&host.paths.resolve(&self.path)?, &self.encoding)
    }
}

/// The stored form starts with this byte. The file's length, its inode and the unwritten rows follow.
const STATE_MARK: u8 = 0xff;

pub struct FileSink {
    path: PathBuf,
    file: File,
    encoding: Encoding,
    /// These rows are not written yet, as when the disk is full.
    unwritten: Vec<u8>,
}

/// Opens the file, and also returns what must be written before the first record.
fn open_for_append(path: &Path, encoding: &Encoding) -> io::Result<(File, Vec<u8>)> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let Some(end) = file.metadata()?.len().checked_sub(1) else {
        return sealed::sync(path).map(|()| (file, encode::header(encoding)));
    };
    let mut last = [0];
    file.read_exact_at(&mut last, end)?;
    Ok((file, if last == *b"\n" { Vec::new() } else { b"\n".to_vec() }))
}

/// Returns where the last whole row ends. A power cut can leave zeros in place of what was being written.
fn whole_rows(mut rows: impl BufRead, encoding: &Encoding) -> io::Result<u64> {
    let (has_quotes, mut quoted) = (matches!(encoding, Encoding::Csv(_)), false);
    let (mut whole, mut read) = (0, 0);
    loop {
        let block = rows.fill_buf()?;
        for byte in block {
            read += 1;
            match byte {
                0 => return Ok(whole),
                b'"' if has_quotes => quoted = !quoted,
                b'\n' if !quoted => whole = read,
                _ => {}
            }
        }
        match block.len() {
            0 => return Ok(whole),
            length => rows.consume(length),
        }
    }
}

/// Removes a row that a crash tore, since it comes again. The file had `known` bytes at the checkpoint.
fn mend(path: &Path, [known, inode]: [u64; 2], encoding: &Encoding) -> io::Result<()> {
    let mut file = match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    let (found, mut last) = (file.metadata()?, [b'\n']);
    let length = found.len();
    let is_same = found.ino() == inode
        && known.checked_sub(1).is_none_or(|end| file.read_exact_at(&mut last, end).is_ok())
        && last == *b"\n";
    let start =
        file.seek(SeekFrom::Start(if is_same { known } else { length.saturating_sub(LONGEST_ROW as u64) }))?;
    let mut rest = BufReader::new((&file).take(length - start));
    let end = match is_same {
        true => start + whole_rows(rest, encoding)?,
        // Others may have written this file, so only an unfinished last line counts as torn.
        false => {
            let mut tail = Vec::new();
            rest.read_to_end(&mut tail)?;
            memchr::memrchr(b'\n', &tail).map_or(length, |index| start + index as u64 + 1)
        }
    };
    // These rows are written again, because after a failed sync the kernel treats them as written.
    let mut block = vec![0; 1 << 16];
    for offset in (start..end).step_by(block.len()).filter(|_| is_same) {
        let piece = &mut block[..(end - offset).min(1 << 16) as usize];
        file.read_exact_at(piece, offset).and_then(|()| file.write_all_at(piece, offset))?;
    }
    if end < length && file.metadata()?.len() == length { file.set_len(end) } else { Ok(()) }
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
        // A column's name is the same with and without the quotes that keep it text.
        let plain =
            |bytes: &[u8]| bytes.iter().copied().filter(|byte| !b"'\"".contains(byte)).collect::<Vec<_>>();
        let (header, start) = (plain(&header), plain(&start));
        ensure!(
            header.starts_with(&start) || start.starts_with(&header),
            "{shown} has other columns; write to a new file"
        );
    } else {
        ensure!(existing.is_dir(), "cannot write {shown}: {} is not a directory", existing.display());
    }
    access(existing, Access::WRITE_OK).with_context(|| format!("cannot write {shown}"))
}

impl FileSink {
    pub fn open(path: PathBuf, encoding: &Encoding, state: &[u8]) -> anyhow::Result<FileSink> {
        let stored = state.strip_prefix(&[STATE_MARK]).and_then(|rest| {
            let ((known, rest), number) = (rest.split_first_chunk()?, u64::from_le_bytes);
            rest.split_first_chunk().map(|(inode, rows)| ([number(*known), number(*inode)], rows))
        });
        let opened = stored
            .map_or(Ok(()), |(known, _)| mend(&path, known, encoding))
            .and_then(|()| open_for_append(&path, encoding));
        let (file, start) = opened.with_context(|| format!("cannot write {}", path.display()))?;
        let unwritten = match stored {
            None => start,
            // The file may have got its header since, or lost it.
            Some((_, rows)) => {
                [&start, rows.strip_prefix(&encode::header(encoding)[..]).unwrap_or(rows)].concat()
            }
        };
        Ok(FileSink { path, file, encoding: encoding.clone(), unwritten })
    }

    /// Writes the pending rows. If the disk fills, a partly written row is removed again.
    fn write(&mut self) -> io::Result<()> {
        let mut done = 0;
        while done < self.unwritten.len() {
            match self.file.write(&self.unwritten[done..]) {
                Ok(written @ 1..) => done += written,
                failed => {
                    let whole = whole_rows(&self.unwritten[..done], &self.encoding)?;
                    self.unwritten.drain(..whole as usize);
                    self.file.set_len(self.file.metadata()?.len().saturating_sub(done as u64 - whole))?;
                    return Err(failed.err().unwrap_or(io::ErrorKind::WriteZero.into()));
                }
            }
        }
        self.unwritten.clear();
        Ok(())
    }

    /// Starts anew if the file has been renamed, removed or emptied.
    fn follow_rotation(&mut self) -> io::Result<()> {
        let own = self.file.metadata()?;
        if own.len() == 0
            || !self.path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (own.dev(), own.ino()))
        {
            let start;
            sync_or_exit(&self.file, &self.path.display());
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
        self.write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn written_file(&self) -> Option<File> {
        self.file.try_clone().ok()
    }

    fn close(&mut self) {
        sync_or_exit(&self.file, &self.path.display());
    }

    fn state(&mut self) -> Vec<u8> {
        let known =
            self.file.metadata().map_or([0; 2], |file| [file.len(), file.ino()]).map(u64::to_le_bytes);
        [&[STATE_MARK][..], known.as_flattened(), &self.unwritten].concat()
    }
}
