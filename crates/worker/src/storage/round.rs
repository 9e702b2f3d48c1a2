//! Makes a checkpoint of the cuts of one round.

use std::io;

use weir_operators::api::fsync::Disk;
use weir_proto::v1 as pb;

use super::{CheckpointWriter, copier::Contents};
use crate::{
    operator::{cut::Cut, order_log::OrderLog},
    state::files::FileId,
};

/// This is what an operator puts into a checkpoint.
#[derive(Default)]
pub struct Part {
    pub cut: Option<Cut>,
    /// The snapshot counts this output file as written, so it must be synced first.
    pub file: Option<std::fs::File>,
    /// These files are being written, and no snapshot names them yet. Syncing them now keeps that from piling up.
    pub unfinished: Vec<FileId>,
}

/// This is what must be noted before the first operator is cut.
pub struct Round {
    earlier: Vec<FileId>,
    order_covered: u64,
}

impl Round {
    pub fn begin(store: &dyn CheckpointWriter, order_log: &OrderLog) -> Round {
        Round { earlier: store.files_so_far(), order_covered: order_log.last() }
    }

    /// Returns what the copy of `node` is to have, and how many bytes were written.
    pub fn write<'a>(
        self,
        parts: impl Iterator<Item = (&'a String, Part)>,
        (deployment, node): (&pb::Deployment, &str),
        store: &mut dyn CheckpointWriter,
        order_log: &OrderLog,
        disk: &Disk,
    ) -> io::Result<(Contents, u64)> {
        let (Round { earlier, order_covered }, mut all_unfinished) = (self, Vec::new());
        let mut checkpoint =
            pb::Checkpoint { deployment: Some(deployment.clone()), order_covered, ..Default::default() };
        for (name, Part { cut, file, unfinished }) in parts {
            file.inspect(|file| disk.sync_or_exit(file, &format_args!("the file of `{name}`")));
            checkpoint.operators.extend(cut.map(|cut| (name.clone(), cut.into_snapshot())));
            all_unfinished.extend(unfinished);
        }
        let contents = Contents::of(deployment, &checkpoint, node);
        let bytes = store.write(checkpoint, earlier, &all_unfinished)?;
        order_log.cover(order_covered);
        Ok((contents, bytes))
    }
}
