//! A layer is a log or a run that no longer changes. A stack of them reads as one table.

use std::{
    io,
    ops::{Range, RangeInclusive},
};

use weir_model::pipeline::replicas::common;
use weir_operators::api::state::key_hash;
use weir_proto::v1 as pb;

use super::{
    entry::{self, Stored},
    files::Files,
    log::Log,
    run::{self, Run, hashes_of},
};

pub enum Body {
    Log(Log),
    Run(Run),
}

pub struct Layer {
    pub body: Body,
    /// Its other entries belong to other replicas.
    pub visible: Range<u32>,
    /// This names the merge that is reading it.
    pub merge: Option<u64>,
    /// A move has copied it, so merging it now would only make more to copy.
    pub is_held: bool,
    pub is_damaged: bool,
}

impl Layer {
    pub fn new(body: Body, visible: Range<u32>) -> Layer {
        Layer { body, visible, merge: None, is_held: false, is_damaged: false }
    }

    /// `known` may be an earlier form of the same layer, which need not be read again.
    pub fn open(message: &pb::Layer, known: Option<Layer>, files: &Files) -> io::Result<Layer> {
        let body = match known.map(|known| known.body) {
            Some(Body::Run(run)) => Body::Run(run),
            _ if message.buckets > 0 => Body::Run(Run::open(message, files)?),
            Some(Body::Log(mut log)) => log.follow(message, files).map(|()| Body::Log(log))?,
            None => {
                let mut log = Log::new(message.id);
                log.follow(message, files).map(|()| Body::Log(log))?
            }
        };
        Ok(Layer::new(body, run::groups_of(message.visible)?))
    }

    pub fn id(&self) -> u64 {
        match &self.body {
            Body::Log(log) => log.id,
            Body::Run(run) => run.file.id.id,
        }
    }

    pub fn is_log(&self) -> bool {
        matches!(self.body, Body::Log(_))
    }

    pub fn to_message(&self) -> pb::Layer {
        let message = match &self.body {
            Body::Log(log) => log.to_message(),
            Body::Run(run) => run.to_message(),
        };
        pb::Layer { visible: run::to_message(&self.visible), ..message }
    }

    /// Estimates how many entries and bytes it has in these groups.
    pub fn size_in(&self, groups: &Range<u32>) -> [u64; 2] {
        let (whole, spread) = match &self.body {
            Body::Log(log) => ([log.entries, log.live_bytes], &self.visible),
            Body::Run(run) => ([run.entries, run.length], &run.groups),
        };
        whole.map(|amount| {
            amount.saturating_mul(common(&self.visible, groups).len() as u64) / spread.len() as u64
        })
    }

    pub fn bytes(&self) -> u64 {
        self.size_in(&self.visible)[1]
    }

    fn within(&self, hashes: &RangeInclusive<u64>) -> RangeInclusive<u64> {
        let own = hashes_of(&self.visible);
        *hashes.start().max(own.start())..=*hashes.end().min(own.end())
    }
}

/// Visits the newest entry of each key whose hash is in the range, in the order of the hashes. `layers` has the oldest
/// first, and `newest` follows them. An error comes with the index of its layer.
pub fn read<T>(
    layers: &[Layer],
    newest: Option<&Log>,
    hashes: &RangeInclusive<u64>,
    keeps_removed: bool,
    visit: impl FnOnce(&[(u64, &[u8])]) -> T,
) -> Result<T, (usize, io::Error)> {
    let block = |(index, layer): (usize, &Layer)| match (&layer.body, layer.within(hashes)) {
        (Body::Run(run), own) if !own.is_empty() => run.read_range(&own).map_err(|error| (index, error)),
        _ => Ok(Vec::new()),
    };
    let blocks: Vec<Vec<u8>> = layers.iter().enumerate().map(block).collect::<Result<_, _>>()?;
    let mut found: Vec<(u64, &[u8])> = Vec::new();
    newest.inspect(|log| log.each(hashes, |hash, stored| found.push((hash, stored.bytes))));
    for (layer, block) in layers.iter().zip(&blocks).rev() {
        match (&layer.body, layer.within(hashes)) {
            (_, own) if own.is_empty() => {}
            (Body::Log(log), own) => log.each(&own, |hash, stored| found.push((hash, stored.bytes))),
            (Body::Run(_), own) => {
                let all = entry::all(block).map(|stored| (key_hash(stored.entry.key), stored.bytes));
                found.extend(all.filter(|(hash, _)| own.contains(hash)));
            }
        }
    }
    // The sort is stable, so of the entries with one hash the newest stays first.
    found.sort_by_key(|(hash, _)| *hash);
    let mut kept = Vec::with_capacity(found.len());
    for alike in found.chunk_by(|one, other| one.0 == other.0) {
        for (index, (hash, bytes)) in alike.iter().enumerate() {
            let Some(Stored { entry: own, is_removed, .. }) = entry::read(&mut &**bytes) else { continue };
            let replaces = |(_, newer): &(u64, &[u8])| {
                entry::read(&mut &**newer).is_some_and(|newer| newer.is(own.table, own.key))
            };
            if (keeps_removed || !is_removed) && !alike[..index].iter().any(replaces) {
                kept.push((*hash, *bytes));
            }
        }
    }
    Ok(visit(&kept))
}
