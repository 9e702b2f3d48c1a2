//! Tests the checkpoint's files against damage, and the holder of copies against the wrong callers.

use weir_operators::api::host::Boot;
use weir_proto::v1::frame::Body;

use super::{holder::CopyStore, *};

fn open(directory: &Path, boot: &str) -> CheckpointStore {
    let host = Host { boot: Boot { id: boot.into(), time: None }, ..Host::default() };
    CheckpointStore::open(Arc::new(Files::new(directory.into())), &host).unwrap()
}

fn checkpoint(state: &'static str, epoch: u64) -> pb::Checkpoint {
    let snapshot = pb::OperatorSnapshot { state: state.into(), epoch, ..Default::default() };
    pb::Checkpoint { operators: [("a".to_owned(), snapshot)].into(), ..Default::default() }
}

fn read(directory: &Path, boot: &str) -> (Bytes, bool) {
    let mut store = open(directory, boot);
    (store.read().unwrap().operators["a"].state.clone(), store.setback.is_some())
}

#[test]
fn a_damaged_checkpoint_gives_way_to_its_twin_or_else_to_the_one_before() {
    // The last two cases leave no earlier checkpoint: the worker has come to rest, or has got another operator.
    for (last_epoch, rests, before) in [(1, false, "1"), (1, true, "2"), (2, false, "2")] {
        for (keeps_twin, boot) in [(true, "same"), (false, "same"), (false, "next")] {
            let directory = tempfile::tempdir().unwrap();
            let mut store = open(directory.path(), "same");
            for written in [checkpoint("1", 1), checkpoint("2", last_epoch)] {
                store.write(written, Vec::new(), &[]).unwrap();
            }
            rests.then(|| store.write_spare());
            assert_eq!(store.path().metadata().unwrap().len(), 4096);
            fs::write(store.path_of(store.slot), "damage").unwrap();
            (!keeps_twin).then(|| fs::write(store.twin(), "damage").unwrap());
            drop(store);
            let expected = (if keeps_twin { "2" } else { before }.into(), !keeps_twin && boot == "same");
            assert_eq!(read(directory.path(), boot), expected);
        }
    }
}

#[test]
fn the_files_of_format_2_are_read_in_their_order() {
    let directory = tempfile::tempdir().unwrap();
    for (name, state) in [("checkpoint.previous", "old"), ("checkpoint", "new")] {
        versioned::write(&directory.path().join(name), &checkpoint(state, 1), 2).unwrap();
    }
    assert_eq!(read(directory.path(), "next"), ("new".into(), false));
    fs::write(directory.path().join("checkpoint"), "damage").unwrap();
    assert_eq!(read(directory.path(), "next"), ("old".into(), true));
}

#[test]
fn a_newer_format_is_told_from_damage() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = open(directory.path(), "");
    sealed::write(&store.path(), b"\x08\x63\x10\x01").unwrap();
    assert!(store.read().unwrap_err().contains("format 99"));
    sealed::write(&store.path(), b"\x08\x02\x1a\x07\x0a\x01a\x12\x02\x08\x62").unwrap();
    assert!(store.read().unwrap_err().contains("format 98"));
    fs::write(store.path(), [0; 64]).unwrap();
    assert!(store.read().unwrap_err().contains("damaged"));
}

#[test]
fn only_its_node_writes_a_copy_and_only_its_readers_read_it() {
    let directory = tempfile::tempdir().unwrap();
    let mut holder = CopyStore::new(directory.path().into(), Disk::default());
    let duty =
        pb::CopyDuty { uid: "u".into(), node: "a.1".into(), readers: vec!["b".into()], ..Default::default() };
    let put = |holder: &mut CopyStore, from, state: &'static str| {
        let data = checkpoint(state, 1).encode_to_vec();
        let (crc32, total_bytes) = (crc32fast::hash(&data), data.len() as u64);
        let chunk = pb::Chunk {
            move_id: crc32.into(),
            data: data.into(),
            crc32,
            total_bytes,
            total_crc32: crc32,
            ..Default::default()
        };
        let frame =
            pb::Frame { epoch: state.len() as u64, body: Some(Body::Chunk(chunk)), ..Default::default() };
        !holder.answer("u", from, frame, 0).unwrap().is_empty()
    };
    let ask = |holder: &mut CopyStore, from, body| {
        holder
            .answer("u", from, pb::Frame { to: "a.1".into(), body: Some(body), ..Default::default() }, 0)
            .unwrap()
            .pop()
    };
    let get = |holder: &mut CopyStore, from| match ask(holder, from, Body::ChunkAck(Default::default()))? {
        Body::Chunk(chunk) => Some(decode(chunk.data).unwrap().operators["a"].state.clone()),
        _ => None,
    };
    holder.assign(vec![duty.clone()]);
    assert!(
        put(&mut holder, "a.1", "earlier")
            && put(&mut holder, "a.1", "later")
            && !put(&mut holder, "b", "forged")
    );
    holder.assign(vec![pb::CopyDuty { frozen: true, ..duty.clone() }]);
    assert!(!put(&mut holder, "a.1", "replaced"));
    holder.assign(vec![pb::CopyDuty { replaced_at: 1, ..duty.clone() }]);
    assert!(!put(&mut holder, "a.1", "unaware"));
    assert_eq!(
        (get(&mut holder, "b"), get(&mut holder, "c"), holder.held()[0].epoch),
        (Some("later".into()), None, 5)
    );
    assert!(ask(&mut holder, "c", Body::FileRequest(Default::default())).is_none());
    holder.assign(Vec::new());
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}
