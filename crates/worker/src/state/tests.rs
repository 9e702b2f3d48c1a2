//! Checks the store against a map, through merges, restarts, splits and damage.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use weir_operators::api::clock::SECOND;

use super::{files::FileId, *};

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

fn new_store(memory_bytes: u64) -> (tempfile::TempDir, Store) {
    let directory = tempfile::tempdir().unwrap();
    let files = Arc::new(Files::new(directory.path().into()));
    files.set_memory_bytes(memory_bytes);
    (directory, Store::new(files, 0..KEY_GROUPS))
}

fn get(store: &mut Store, key: &[u8]) -> Result<Option<Vec<u8>>, String> {
    let mut value = None;
    store.get(0, key, &mut |entry| value = Some(entry.value.to_vec())).map(|()| value)
}

fn put(store: &mut Store, model: &mut Model, key: u32, value: Vec<u8>) {
    let key = key.to_string().into_bytes();
    store.put(Entry { key: &key, value: &value, ..Entry::default() }, !model.contains_key(&key));
    model.insert(key, value);
}

fn fill(store: &mut Store, keys: u32) -> Model {
    let mut model = Model::new();
    for key in 0..keys {
        put(store, &mut model, key, vec![key as u8; 100]);
        store.make_room().unwrap();
    }
    model
}

#[track_caller]
fn assert_holds(store: &mut Store, model: &Model) {
    let (mut found, mut from) = (Vec::new(), Some(0));
    while let Some(next) = from {
        from = store.scan(next, &mut |entry| found.push((entry.key.to_vec(), entry.value.to_vec()))).unwrap();
    }
    found.sort();
    assert!(found.into_iter().eq(model.clone()));
    assert_eq!(store.keys(0), model.len() as u64);
}

#[test]
fn it_is_a_map_through_merges_and_returns_to_any_checkpoint() {
    for seed in 0..4 {
        let ((_directory, mut store), mut random) = (new_store(64 << 10), ChaCha8Rng::seed_from_u64(seed));
        let (mut model, mut checkpoint) = (Model::new(), (pb::KeyedState::default(), Model::new()));
        for step in 0..20_000 {
            let number = random.random_range(0..[50, 5000][seed as usize % 2]);
            let key = number.to_string().into_bytes();
            assert_eq!(get(&mut store, &key).unwrap().as_ref(), model.get(&key));
            match random.random_range(0..2000) {
                0 => {
                    (store, model) = (
                        Store::open(store.files.clone(), 0..KEY_GROUPS, &checkpoint.0).unwrap(),
                        checkpoint.1.clone(),
                    )
                }
                1..20 => checkpoint = (store.save().unwrap_or_default(), model.clone()),
                20..24 => store.hold_runs(random.random()),
                24..600 => model.remove(&key).into_iter().for_each(|_| store.remove(0, &key)),
                _ => put(
                    &mut store,
                    &mut model,
                    number,
                    vec![step as u8; if step % 997 == 0 { 9000 } else { step % 90 }],
                ),
            }
            if step % 16 == 0 {
                store.tend(step as i64 * SECOND / 1000);
            }
        }
        assert_holds(&mut store, &model);
    }
}

#[test]
fn a_checkpoint_adds_only_what_has_changed_and_memory_stays_bounded() {
    let added = [1000, 30_000].map(|keys| {
        let (_directory, mut store) = new_store(256 << 10);
        let mut model = fill(&mut store, keys);
        assert!(store.memory_bytes() < 256 << 10);
        store.files.set_memory_bytes(u64::MAX);
        let lengths = |store: &mut Store| {
            files::lengths(files::of_state(&pb::OperatorSnapshot {
                keyed: store.save(),
                ..Default::default()
            }))
        };
        let before = lengths(&mut store);
        (0..100).for_each(|key| put(&mut store, &mut model, key, vec![7; 100]));
        lengths(&mut store).iter().map(|(id, length)| length - before.get(id).unwrap_or(&0)).sum::<u64>()
    });
    assert!(added.iter().all(|bytes| (10_000..13_000).contains(bytes)), "{added:?}");
}

#[test]
fn replicas_take_each_key_once_and_copy_only_their_own() {
    let (_directory, mut store) = new_store(1 << 20);
    let (model, ranges) = (fill(&mut store, 20_000), vec![0..42, 42..85, 85..KEY_GROUPS]);
    store.split(ranges.clone());
    while store.is_splitting() {
        store.tend(0);
    }
    let (saved, mut merged) = (store.save().unwrap(), store.sibling());
    for groups in ranges {
        let part = restrict(&saved, &groups);
        assert!(part.layers.iter().map(|layer| layer.length).sum::<u64>() < store.bytes() * 2 / 5);
        let mut own = model.clone();
        own.retain(|key, _| groups.contains(&key_group(key_hash(key))));
        let mut replica = Store::open(store.files.clone(), groups.clone(), &part).unwrap();
        assert_holds(&mut replica, &own);
        let mut followed = Store::new(store.files.clone(), groups);
        followed.follow(&replica.save().unwrap()).unwrap();
        merged.adopt(followed);
    }
    assert_holds(&mut merged, &model);
}

#[test]
fn a_damaged_file_gives_way_to_its_twin_and_never_gives_a_wrong_value() {
    let (directory, mut store) = new_store(64 << 10);
    let (model, saved) = (fill(&mut store, 3000), store.save().unwrap());
    let run = FileId { id: saved.layers[0].id, is_spool: false };
    for (path, is_whole) in [(run.path(directory.path()), true), (run.twin(directory.path()), false)] {
        let mut bytes = std::fs::read(&path).unwrap();
        bytes.iter_mut().step_by(9973).for_each(|byte| *byte ^= 1);
        std::fs::write(path, bytes).unwrap();
        let mut store = Store::open(store.files.clone(), 0..KEY_GROUPS, &saved).unwrap();
        let is_read = |(key, value): &(&Vec<u8>, &Vec<u8>)| {
            get(&mut store, key).inspect(|found| assert_eq!(found.as_ref(), Some(*value))).is_ok()
        };
        assert_eq!(model.iter().filter(is_read).count() == model.len(), is_whole);
    }
}
