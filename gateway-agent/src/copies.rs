//! Passes the frames about copies of other nodes' checkpoints to their store, which has a thread of its own.

use std::{
    path::PathBuf,
    sync::mpsc::{Receiver, SyncSender, sync_channel},
};

use parking_lot::Mutex;
use prost::Message;
use weir_operators::api::{clock, fsync::Disk};
use weir_proto::v1 as pb;
use weir_worker::CopyStore;

use crate::disk::is_uid;

/// A packet that finds no room is dropped, and sent again.
const MOST_PACKETS: usize = 256;
const LARGEST_PACKET: usize = 128 << 10;

/// `None` only wakes the thread.
type CopyMessage = Option<(String, pb::Packet)>;

pub struct Copies {
    letters: SyncSender<CopyMessage>,
    /// These are the duties from an assignment that the thread has yet to see.
    duties: Mutex<Option<Vec<pb::CopyDuty>>>,
}

impl Copies {
    pub fn new() -> (Copies, Receiver<CopyMessage>) {
        let (letters, mail) = sync_channel(MOST_PACKETS);
        (Copies { letters, duties: Mutex::default() }, mail)
    }

    pub fn assign(&self, mut duties: Vec<pb::CopyDuty>) {
        duties.retain(|duty| is_uid(&duty.uid) && !duty.node.contains('/'));
        *self.duties.lock() = Some(duties);
        let _ = self.letters.try_send(None);
    }

    pub fn deliver(&self, from: &str, packet: pb::Packet) {
        if packet.frame.len() <= LARGEST_PACKET {
            let _ = self.letters.try_send(Some((from.to_owned(), packet)));
        }
    }
}

/// Stores and serves copies for ever.
pub fn keep(
    copies: &Copies,
    mail: Receiver<CopyMessage>,
    directory: PathBuf,
    status: &tokio::sync::watch::Sender<pb::AgentStatus>,
    route: impl Fn(&str, pb::Packet),
) {
    let mut store = CopyStore::new(directory, Disk::default());
    for message in mail {
        let duties = copies.duties.lock().take();
        duties.into_iter().for_each(|duties| store.assign(duties));
        if let Some((from, packet)) = message
            && let Ok(frame) = pb::Frame::decode(packet.frame)
        {
            let to = frame.from.clone();
            let answers = store.answer(&packet.uid, &from, frame, clock::now());
            for body in answers
                .inspect_err(|error| {
                    tracing::warn!("cannot use the copy of the checkpoint of {from}: {error}")
                })
                .unwrap_or_default()
            {
                let frame = pb::Frame { to: to.clone(), body: Some(body), ..Default::default() }
                    .encode_to_vec()
                    .into();
                route(
                    &from,
                    pb::Packet {
                        uid: packet.uid.clone(),
                        sent_at: clock::now(),
                        frame,
                        ..Default::default()
                    },
                );
            }
        }
        if std::mem::take(&mut store.has_changed) {
            let held = store.held();
            status.send_if_modified(|status| std::mem::replace(&mut status.copies, held.clone()) != held);
        }
    }
}
