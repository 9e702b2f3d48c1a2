//! Carries an offer or a checkpoint between nodes, in checksummed chunks. The files that it names follow it.

use bytes::Bytes;
use weir_operators::api::clock::{self, MILLISECOND, Nanos};
use weir_proto::v1 as pb;

const CHUNK_BYTES: u64 = 16 << 10;
pub const LARGEST_SNAPSHOT: u64 = 1 << 30;
/// After this much silence the sender asks where the receiver stands.
const ASK_DELAY: Nanos = 500 * MILLISECOND;

pub struct Upload {
    pub move_id: u64,
    pub acknowledged: u64,
    pub round: u64,
    /// The receiver has yet to say that it has the files too.
    pub awaits_files: bool,
    names_files: bool,
    data: Bytes,
    crc32: u32,
    stopped_at: Nanos,
    sent: u64,
    window_bytes: u64,
    ask_at: Option<Nanos>,
}

impl Upload {
    pub fn new(move_id: u64, data: Bytes, window_bytes: u64, stopped_at: Nanos) -> Upload {
        Upload {
            window_bytes,
            move_id,
            acknowledged: 0,
            round: 0,
            awaits_files: false,
            names_files: false,
            crc32: crc32fast::hash(&data),
            data,
            stopped_at,
            sent: 0,
            ask_at: None,
        }
    }

    /// It is then done only once the receiver has fetched them.
    pub fn naming_files(self, names_files: bool) -> Upload {
        Upload { awaits_files: names_files, names_files, ..self }
    }

    pub fn is_done(&self) -> bool {
        self.acknowledged == self.data.len() as u64 && !self.awaits_files
    }

    pub fn on_ack(&mut self, ack: &pb::ChunkAck) {
        if (ack.move_id, ack.round) == (self.move_id, self.round) {
            self.awaits_files = self.names_files && !ack.has_files;
            self.acknowledged = ack.received_bytes.min(self.data.len() as u64);
            self.sent = if ack.rewind { self.acknowledged } else { self.sent.max(self.acknowledged) };
            self.ask_at = None;
        }
    }

    pub fn flush(&mut self, now: Nanos, mut send: impl FnMut(pb::Chunk)) {
        let total_bytes = self.data.len() as u64;
        // An empty chunk queues behind the others, so a slow link is not mistaken for a lossy one.
        let mut ask = self.ask_at.take_if(|at| *at <= now).is_some();
        while ask || self.sent < total_bytes.min(self.acknowledged + self.window_bytes) {
            let end =
                if std::mem::take(&mut ask) { self.sent } else { total_bytes.min(self.sent + CHUNK_BYTES) };
            let data = self.data.slice(self.sent as usize..end as usize);
            send(pb::Chunk {
                move_id: self.move_id,
                offset: std::mem::replace(&mut self.sent, end),
                crc32: crc32fast::hash(&data),
                data,
                total_bytes,
                total_crc32: self.crc32,
                paused_nanos: clock::age(self.stopped_at, now),
                replaced_at: 0,
                round: self.round,
            });
        }
        if !self.is_done() {
            self.ask_at.get_or_insert(now + ASK_DELAY);
        }
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        self.ask_at.filter(|_| !self.is_done())
    }
}

#[derive(Default)]
pub struct Download {
    pub move_id: u64,
    pub received: u64,
    /// This is when the sender stopped the operator, on this machine's clock.
    pub stopped_at: Nanos,
    data: Vec<u8>,
    /// These are the length and checksum of the snapshot that `data` is a part of.
    whole: (u64, u32),
    asked_from: Option<u64>,
    ack: Option<pb::ChunkAck>,
}

impl Download {
    pub fn new(move_id: u64) -> Download {
        Download { move_id, ..Download::default() }
    }

    /// Returns the whole snapshot if this chunk completes it, which happens only once.
    pub fn on_chunk(&mut self, chunk: &pb::Chunk, sent_at: Nanos) -> Result<Option<Bytes>, String> {
        if chunk.move_id != self.move_id {
            return Ok(None);
        }
        if chunk.total_bytes > LARGEST_SNAPSHOT {
            return Err(format!("its snapshot is {} bytes, and at most 1 GiB can move", chunk.total_bytes));
        }
        let whole = (chunk.total_bytes, chunk.total_crc32);
        if whole != self.whole {
            *self = Download {
                whole,
                data: Vec::with_capacity(whole.0 as usize),
                stopped_at: clock::birth(chunk.paused_nanos, sent_at),
                ..Download::new(self.move_id)
            };
        }
        let intact = crc32fast::hash(&chunk.data) == chunk.crc32
            && chunk.data.len() as u64 <= whole.0.saturating_sub(chunk.offset);
        let fits = intact && chunk.offset == self.received;
        if fits {
            self.data.extend_from_slice(&chunk.data);
            self.received += chunk.data.len() as u64;
        }
        let missing = !intact || chunk.offset > self.received;
        let rewind = missing
            && (self.asked_from.replace(self.received) != Some(self.received) || chunk.data.is_empty());
        let rewind = rewind || self.ack.is_some_and(|ack| ack.rewind);
        self.ack = Some(pb::ChunkAck {
            move_id: self.move_id,
            received_bytes: self.received,
            rewind,
            ..Default::default()
        });

        if !fits || chunk.data.is_empty() || self.received < whole.0 {
            Ok(None)
        } else if crc32fast::hash(&self.data) == whole.1 {
            Ok(Some(std::mem::take(&mut self.data).into()))
        } else {
            Err("its snapshot arrived with the wrong checksum".to_owned())
        }
    }

    pub fn take_ack(&mut self) -> Option<pb::ChunkAck> {
        self.ack.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_and_damaged_chunks_are_sent_again() {
        let data: Bytes = (0..9_000_000u32).map(|n| (n % 251) as u8).collect();
        let (mut upload, mut download) = (Upload::new(1, data.clone(), 8 << 20, 0), Download::new(1));
        let (mut chunks, mut whole) = (0, None);
        for round in 0..20 {
            upload.flush(round * ASK_DELAY, |mut chunk| {
                chunks += 1;
                if chunks == 70 {
                    chunk.data = vec![0; chunk.data.len()].into();
                }
                // The first time round, the last chunk is lost too: nothing behind it shows the gap.
                let lost = chunks == 200 || (chunk.offset + CHUNK_BYTES > chunk.total_bytes && round < 5);
                if !lost {
                    whole = download.on_chunk(&chunk, 0).unwrap().or(whole.take());
                }
            });
            download.take_ack().inspect(|ack| upload.on_ack(ack));
        }
        assert!(whole == Some(data));
        assert_eq!(upload.wake_at(), None);
    }
}
