//! Appends one record a line, and each only once.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use prost::Message;
use rustix::fs::{Access, access};
use weir_model::{
    catalog::{Encoding, FieldUse, Role, Settings, formats::encoding, settings::required_text},
    reader::Fields,
};
use weir_proto::v1 as pb;
use weir_record::formats::{encode, lines::LONGEST_ROW};

use xxhash_rust::xxh3::xxh3_64;

use super::receipts::{Extent, Found, Receipts, Rows, whole_rows_in};
use crate::api::{
    Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out, Transactional, host::Host,
};

pub const KIND: Kind =
    Kind::new("file-sink", "Appends a record a line to a file", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Appends one record a line to a file on its node, and creates the file and its directories. If \
        the file is renamed, removed or emptied, the sink starts a new one. `weir apply` refuses a sink \
        whose file a source of the pipeline reads, or whose CSV file has other columns.\n\n\
        The file holds each event [exactly once](../delivery.md#exactly-once), also after a crash. Rows \
        are written as they come and synced with each checkpoint. A row that a crash or a full disk has \
        torn is cut off and written again whole.\n\n\
        After a power cut, the sink cuts the file back to what it had synced and writes the rest again, \
        so a program that follows the file may see those rows twice. It never cuts back a file that \
        others also write to, so such a file can have repeats after a power cut.",
    example: "{path: out.csv, columns: [sensor, temperature]}",
    settings: &[
        (
            "path",
            "The file on the operator's node, inside a directory that the agent allows with \
            `--allow-path`.",
        ),
        (
            "format",
            "The [output format](../connectors.md#output-formats). The default is `csv` if `columns` is \
            set and otherwise `jsonl`, whatever the file is called.",
        ),
        crate::connectors::INFLUX_TIME,
        crate::connectors::INFLUX_TIME_UNIT,
    ],
};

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
    fn fields(&self) -> FieldUse {
        self.encoding.fields()
    }

    fn role(&self) -> Role {
        Role::Sink
    }

    fn path(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn is_transactional(&self) -> bool {
        true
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
        let (host, spec) = (&args.context.host, args.spec);
        // A sink that starts afresh must not find the receipts of one that it replaces.
        let settings = xxh3_64(&[self.path.as_bytes(), &encode::header(&self.encoding)].concat());
        let receipts =
            host.scratch.join(format!("{}.{}.{settings:016x}.receipts", spec.name, spec.incarnation));
        let path = host.paths.resolve(&self.path)?;
        let sink = FileSink::open(&path, &self.encoding, args.state, receipts, host);
        Ok(BuiltOperator::operator(sink.with_context(|| format!("cannot write {}", path.display()))?))
    }

    /// Format 2 has a mark, the file's length, its inode and the unwritten rows.
    fn upgrade(&self, state: &[u8], _: &crate::api::state::State) -> anyhow::Result<Vec<u8>> {
        let parts = state.strip_prefix(&[0xff]).and_then(|rest| rest.split_first_chunk());
        let Some((length, (inode, rows))) =
            parts.and_then(|(length, rest)| Some((length, rest.split_first_chunk()?)))
        else {
            return Ok(Vec::new());
        };
        let [length, inode] = [*length, *inode].map(u64::from_le_bytes);
        // It kept no receipts, so nothing is known of what follows.
        let extent = Some(Extent { length, inode, is_closed: true, ..Extent::default() });
        let bytes = rows.strip_prefix(&encode::header(&self.encoding)[..]).unwrap_or(rows).to_vec();
        let lengths = Vec::from_iter((!bytes.is_empty()).then_some(bytes.len() as u32));
        let unwritten = Rows { receipts: vec![0; lengths.len()], bytes, lengths };
        Ok(State { extent, unwritten, position: 0 }.encode_to_vec())
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        check_writable(&host.paths.resolve(&self.path)?, &self.encoding)
    }
}

/// This is the stored form of the sink.
#[derive(Message)]
struct State {
    #[prost(message, optional, tag = "1")]
    extent: Option<Extent>,
    #[prost(message, required, tag = "2")]
    unwritten: Rows,
    /// This is the number of its last note of receipts.
    #[prost(uint64, tag = "3")]
    position: u64,
}

pub struct FileSink {
    path: PathBuf,
    file: File,
    encoding: Encoding,
    host: Arc<Host>,
    /// This is the file as the sink has left it.
    extent: Extent,
    /// These rows are not written yet, as when the disk is full.
    unwritten: Rows,
    receipts: Receipts,
    delivered: Vec<u64>,
}

/// Opens the file so that the next row starts a line, after any header. All of it has been synced on return.
fn open_for_append(path: &Path, encoding: &Encoding, host: &Host) -> io::Result<(File, Extent)> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    let (length, mut last) = (file.metadata()?.len(), [0]);
    let start = match length.checked_sub(1) {
        None => host.disk.sync_name(path).map(|()| encode::header(encoding))?,
        Some(end) => {
            file.read_exact_at(&mut last, end).map(|()| Vec::from_iter((last != *b"\n").then_some(b'\n')))?
        }
    };
    file.write_all(&start).inspect_err(|_| drop(file.set_len(length)))?;
    host.disk.sync_or_exit(&file, &path.display());
    let (length, inode, boot_id) =
        (length + start.len() as u64, file.metadata()?.ino(), host.boot.id.clone());
    Ok((file, Extent { length, inode, boot_id, ..Extent::default() }))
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
    pub fn open(
        path: &Path,
        encoding: &Encoding,
        state: &[u8],
        receipts: PathBuf,
        host: &Arc<Host>,
    ) -> io::Result<FileSink> {
        let State { extent, mut unwritten, position } = State::decode(state)?;
        let Rows { bytes, receipts: waiting, lengths } = &unwritten;
        if waiting.len() != lengths.len() || whole_rows_in(lengths, u64::MAX).1 != bytes.len() as u64 {
            return Err(io::Error::other("its state is damaged"));
        }
        let mut found = Found::read(receipts, path, extent, position, host)?;
        match &found.extent {
            Some(Extent { length, .. }) if found.must_go_back => {
                let file = File::options().write(true).open(path)?;
                file.set_len(file.metadata()?.len().min(*length))?;
            }
            Some(Extent { length, inode, .. }) => mend(path, [*length, *inode], encoding)?,
            None => {}
        }
        let (file, mut extent) = open_for_append(path, encoding, host)?;
        extent.is_shared = found.extent.as_ref().is_some_and(|old| old.is_shared);
        let mut receipts = found.carry_on(&host.disk)?;
        receipts.synced(extent.clone(), &host.disk)?;
        // The rows that were waiting at the checkpoint were the first to be written after it.
        let written = waiting.iter().zip(&found.receipts).take_while(|(own, found)| own == found).count();
        unwritten.drop_first(written);
        let delivered = found.receipts.split_off(written);
        let (path, encoding, host) = (path.to_owned(), encoding.clone(), host.clone());
        Ok(FileSink { path, file, encoding, host, extent, unwritten, receipts, delivered })
    }

    /// Writes the pending rows. If the disk fills, a partly written row is removed again.
    fn write(&mut self) -> io::Result<()> {
        self.follow_rotation()?;
        self.receipts.will_write(&self.unwritten, self.extent.length)?;
        let (mut done, mut outcome) = (0, Ok(()));
        while done < self.unwritten.bytes.len() && outcome.is_ok() {
            match self.file.write(&self.unwritten.bytes[done..]) {
                Ok(written @ 1..) => done += written,
                failed => outcome = Err(failed.err().unwrap_or(io::ErrorKind::WriteZero.into())),
            }
        }
        let (rows, whole) = whole_rows_in(&self.unwritten.lengths, done as u64);
        self.unwritten.drop_first(rows);
        self.extent.length += whole;
        let noted = self.receipts.has_written(rows);
        if whole < done as u64 {
            self.file.set_len(self.file.metadata()?.len().saturating_sub(done as u64 - whole))?;
        }
        outcome.and(noted)
    }

    /// Starts anew if the file has been renamed, removed or emptied, and notices when others write to it.
    fn follow_rotation(&mut self) -> io::Result<()> {
        let own = self.file.metadata()?;
        let is_named =
            self.path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (own.dev(), own.ino()));
        let is_shared = self.extent.is_shared || own.len() > self.extent.length;
        if is_named && own.len() >= self.extent.length && is_shared == self.extent.is_shared {
            self.extent.length = own.len();
            return Ok(());
        }
        self.host.disk.sync_or_exit(&self.file, &self.path.display());
        (self.file, self.extent) = open_for_append(&self.path, &self.encoding, &self.host)?;
        self.extent.is_shared = is_shared;
        self.receipts.synced(self.extent.clone(), &self.host.disk)
    }
}

impl Operator for FileSink {
    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String> {
        let Rows { bytes, receipts, lengths } = &mut self.unwritten;
        let start = bytes.len();
        encode::write_row(&self.encoding, input.record, bytes)?;
        bytes.push(b'\n');
        lengths.push((bytes.len() - start) as u32);
        receipts.push(out.cause.receipt());
        Ok(())
    }

    fn flush(&mut self, _: &mut Out) -> anyhow::Result<()> {
        let written = if self.unwritten.bytes.is_empty() { Ok(()) } else { self.write() };
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn close(&mut self) {
        self.host.disk.sync_or_exit(&self.file, &self.path.display());
        self.extent.is_closed = true;
        let _ = self.receipts.synced(self.extent.clone(), &self.host.disk);
    }

    fn state(&mut self) -> Vec<u8> {
        let (extent, unwritten) = (Some(self.extent.clone()), self.unwritten.clone());
        State { extent, unwritten, position: self.receipts.position() }.encode_to_vec()
    }

    fn transactional(&mut self) -> Option<&mut dyn Transactional> {
        Some(self)
    }
}

impl Transactional for FileSink {
    fn take_receipts(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.delivered)
    }

    fn on_cut(&mut self) -> Option<File> {
        self.receipts.on_cut();
        self.file.try_clone().ok()
    }

    fn on_written(&mut self) {
        self.receipts.on_written();
    }
}
