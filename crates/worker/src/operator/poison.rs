//! Finds the record that crashes a worker, as when it exhausts the memory. After a crash, each operator notes
//! on disk which record it is handling. The file has that record's fingerprint, followed by those of the
//! records that it was handling in earlier crashes.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use weir_mesh::private;
use weir_operators::api::clock::Nanos;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::stream::event::Event;

/// A record is rejected only after two crashes, since one could be another operator's fault.
const MOST_STRIKES: usize = 2;
const MOST_REMEMBERED: usize = 4096;

pub struct PoisonDetector {
    file: File,
    fatal: Vec<u64>,
    pub until: Nanos,
}

impl PoisonDetector {
    /// Watches records up to `until`. Returns `None` if no worker crashed or the file cannot be written.
    pub fn open(directory: &Path, operator: &str, until: Option<Nanos>) -> Option<PoisonDetector> {
        let path = directory.join(format!("{operator}.suspects"));
        let Some(until) = until else { return fs::remove_file(path).ok().and(None) };
        let bytes = fs::read(&path).unwrap_or_default();
        let stored = bytes.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
        let fatal: Vec<u64> = stored.filter(|fingerprint| *fingerprint != 0).take(MOST_REMEMBERED).collect();
        let (file, bytes) =
            (private::create(&path).ok()?, [0].iter().chain(&fatal).flat_map(|own| own.to_le_bytes()));
        file.write_all_at(&bytes.collect::<Vec<_>>(), 0).ok()?;
        Some(PoisonDetector { file, fatal, until })
    }

    /// Notes that the event is being handled. An error says why it must not be.
    pub fn begin(&self, event: &Event) -> Result<(), String> {
        let fingerprint = xxh3_64_with_seed(event.record.bytes(), event.origin ^ event.offset);
        if self.fatal.iter().filter(|fatal| **fatal == fingerprint).count() >= MOST_STRIKES {
            return Err(
                "the worker has died of this record twice, most likely at its memory limit".to_owned()
            );
        }
        let _ = self.file.write_all_at(&fingerprint.to_le_bytes(), 0);
        Ok(())
    }

    pub fn end(&self) {
        let _ = self.file.write_all_at(&[0; 8], 0);
    }
}
