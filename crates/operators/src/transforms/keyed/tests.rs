//! The cache and its timers must give what a plain map would, however few keys fit in it.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::api::{clock::SECOND, state::MemoryStore};

#[derive(Clone, PartialEq, Message)]
struct Note {
    #[prost(uint64, tag = "1")]
    count: u64,
    #[prost(int64, optional, tag = "2")]
    alarm: Option<Nanos>,
}

impl Kept for Note {
    fn alarm(&self) -> Option<Nanos> {
        self.alarm
    }
}

proptest! {
    #[test]
    fn it_is_a_map_whose_silent_keys_go_and_whose_alarms_ring(
        cache_bytes in prop::sample::select(vec![0, 1000, u64::MAX]),
        steps in prop::collection::vec((0..8u8, 0..20u8, 0..4i64), 0..300),
    ) {
        let mut store = MemoryStore::default();
        store.cache_bytes = Some(cache_bytes);
        let mut keyed = Keyed::<Note>::new(&store.shared(), 1, u64::MAX, Some(10.0));
        let (mut model, mut time) = (BTreeMap::<u8, (Note, Nanos)>::new(), 0);
        for (step, key, seconds) in steps {
            match step {
                0..4 => {
                    let note = keyed.touch(&[key], time).unwrap();
                    let (before, alarm) = (note.alarm, (step == 0).then_some(time + seconds * SECOND));
                    *note = Note { count: note.count + 1, alarm };
                    keyed.move_alarm(&[key], before, alarm);
                    let count = model.get(&key).map_or(1, |(note, _)| note.count + 1);
                    model.insert(key, (Note { count, alarm }, time));
                }
                4 => prop_assert_eq!(keyed.take(&[key]).unwrap(), model.remove(&key).map(|(note, _)| note)),
                5 => (keyed.save(), keyed.reload(true)).1,
                _ => {
                    // Sweeps rest for a second, so each step here is at least that long.
                    time += (seconds + 1) * SECOND;
                    while keyed.next_timer().is_some_and(|due| due <= time) {
                        match keyed.next_due(time) {
                            Some((key, Due::Alarm)) => keyed.get_mut(&key).unwrap().unwrap().alarm = None,
                            Some((key, Due::Silence)) => _ = keyed.take(&key),
                            None => {}
                        }
                    }
                    model.values_mut().for_each(|(note, _)| _ = note.alarm.take_if(|alarm| *alarm <= time));
                    // A key whose alarm has just rung may be found silent only by the next sweep.
                    for key in model.extract_if(.., |_, (_, at)| *at + 10 * SECOND <= time).map(|(key, _)| key) {
                        prop_assert!(keyed.take(&[key]).unwrap().is_none_or(|_| keyed.next_timer().is_some()));
                    }
                }
            }
            keyed.tend();
            prop_assert_eq!(keyed.len(), model.len() as u64);
        }
        for key in 0..20 {
            prop_assert_eq!(keyed.get(&[key]).unwrap(), model.get(&key).map(|(note, _)| note));
        }
    }
}

#[test]
fn every_silent_key_is_found_when_there_are_more_than_one_sweep_holds() {
    let mut keyed = Keyed::<Note>::new(&MemoryStore::default().shared(), 0, u64::MAX, Some(1.0));
    (0..100_000u32).for_each(|key| _ = keyed.touch(&key.to_le_bytes(), 0));
    while keyed.next_timer().is_some_and(|due| due <= SECOND) {
        keyed.take_silent(SECOND);
    }
    assert_eq!(keyed.len(), 0);
}

#[test]
fn columns_of_format_2_are_read_and_damaged_ones_refused() {
    let sums = [1f64, 2.0, 0.0].map(f64::to_le_bytes).concat();
    let state =
        [&b"\x0a\x01a\x0a\x02bc\x0a\x01z\x12\x03\x05\x06\x00\x1a\x18"[..], &sums, b"\x22\x03\x02\x00\x02"]
            .concat();
    let note =
        |count, sums: &[f64], priority: u8| Note { count, alarm: Some(sums[0] as i64 + i64::from(priority)) };
    let store = MemoryStore::default().shared();
    convert::upgrade_columns(&state, &store, note).unwrap();
    let mut keyed = Keyed::<Note>::new(&store, 0, u64::MAX, None);
    assert_eq!(keyed.get(b"a\xff").unwrap(), Some(&Note { count: 5, alarm: Some(3) }));
    assert_eq!(keyed.get(b"bc\xff").unwrap(), Some(&Note { count: 6, alarm: Some(2) }));
    assert_eq!(keyed.len(), 2);
    assert!(convert::upgrade_columns(&state[..6], &store, note).is_err());
}
