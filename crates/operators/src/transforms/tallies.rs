//! A count and some sums for each key, with a bound on the keys.
//!
//! They lie in a few long columns, so that millions of them can be written out and read back in
//! about the time that a fast link takes to carry them.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use prost::{
    Message,
    encoding::{self, WireType},
};
use weir_model::pipeline::priority::{LOW, Rank};

/// The stored form has a string with this tag for each key, and then the [`Columns`].
const KEY_TAG: u32 = 1;
/// This bound is well within what a move can carry.
const MOST_KEY_BYTES: usize = 512 << 20;

pub struct Tally<'a> {
    pub count: &'a mut u64,
    /// The priority is a [`Rank`].
    pub priority: &'a mut u8,
    pub sums: &'a mut [f64],
}

pub struct Tallies {
    /// This table finds each key's row.
    rows: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// `keys` holds the keys in their stored form, and `places` holds the start and length of each.
    keys: Vec<u8>,
    places: Vec<(usize, u32)>,
    columns: Columns,
    /// This counts the rows whose count is not 0. The others are dead, and are cleared out in bulk.
    in_use: u64,
    max_keys: u64,
    sums_per_key: usize,
}

#[derive(Message)]
struct Columns {
    #[prost(uint64, repeated, tag = "2")]
    counts: Vec<u64>,
    #[prost(double, repeated, tag = "3")]
    sums: Vec<f64>,
    #[prost(bytes = "vec", tag = "4")]
    priorities: Vec<u8>,
}

fn key_of<'a>(keys: &'a [u8], places: &[(usize, u32)], row: u32) -> &'a [u8] {
    let (start, length) = places[row as usize];
    &keys[start..start + length as usize]
}

impl Tallies {
    pub fn new(max_keys: u64, sums_per_key: usize) -> Tallies {
        let (rows, hasher, keys, places, columns) = Default::default();
        Tallies {
            rows,
            hasher,
            keys,
            places,
            columns,
            in_use: 0,
            max_keys: max_keys.min(1 << 30),
            sums_per_key,
        }
    }

    /// Keeps the keys, and lets `change` make each one's new sums from its old ones.
    pub fn with_sums(mut self, sums_per_key: usize, change: impl Fn(&[f64]) -> Vec<f64>) -> Tallies {
        self.columns.sums = self.columns.sums.chunks(self.sums_per_key.max(1)).flat_map(change).collect();
        Tallies { sums_per_key, ..self }
    }

    /// A key that was stored with fewer sums gets zeros for the rest.
    pub fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        let mut rest = state;
        while let [first, after @ ..] = rest
            && u32::from(*first) == KEY_TAG << 3 | WireType::LengthDelimited as u32
        {
            rest = after;
            let length = u32::try_from(encoding::decode_varint(&mut rest)?)?;
            self.places.push((state.len() - rest.len(), length));
            rest = rest.get(length as usize..).ok_or_else(|| anyhow::anyhow!("a key is cut short"))?;
        }
        (self.keys, self.columns) = (state[..state.len() - rest.len()].to_vec(), Columns::decode(rest)?);
        let (Columns { counts, sums, priorities }, rows) = (&mut self.columns, self.places.len());
        if let Some(stored) =
            sums.len().checked_div(rows).filter(|stored| (1..self.sums_per_key).contains(stored))
        {
            let zeros = vec![0.0; self.sums_per_key - stored];
            *sums = sums.chunks(stored).flat_map(|own| own.iter().chain(&zeros)).copied().collect();
        }
        let fits = [counts.len(), priorities.len()] == [rows; 2] && sums.len() == rows * self.sums_per_key;
        anyhow::ensure!(fits, "its columns differ in length");
        self.in_use = counts.iter().filter(|count| **count > 0).count() as u64;
        let Tallies { rows: table, hasher, keys, places, .. } = self;
        let hash = |row: &u32| hasher.hash_one(key_of(keys, places, *row));
        table.reserve(rows, hash);
        (0..rows as u32).for_each(|row| _ = table.insert_unique(hash(&row), row, hash));
        Ok(())
    }

    fn add(&mut self, key: &[u8], hash: u64) -> u32 {
        let Tallies { rows, hasher, keys, places, columns, .. } = self;
        encoding::encode_key(KEY_TAG, WireType::LengthDelimited, keys);
        encoding::encode_varint(key.len() as u64, keys);
        places.push((keys.len(), key.len() as u32));
        keys.extend_from_slice(key);
        columns.counts.push(0);
        columns.priorities.push(LOW as u8);
        columns.sums.resize(places.len() * self.sums_per_key, 0.0);
        let row = places.len() as u32 - 1;
        *rows.insert_unique(hash, row, |row| hasher.hash_one(key_of(keys, places, *row))).get()
    }

    fn row(&mut self, row: u32) -> Tally<'_> {
        let (row, Columns { counts, sums, priorities }) = (row as usize, &mut self.columns);
        let sums = &mut sums[row * self.sums_per_key..][..self.sums_per_key];
        Tally { count: &mut counts[row], priority: &mut priorities[row], sums }
    }

    /// Applies `change` to a key's tally. A key that it leaves with a count of 0 is forgotten.
    ///
    /// Forgetting any other would give wrong results silently, so a key beyond the bound is an error.
    pub fn update<T>(&mut self, key: &str, change: impl FnOnce(Tally) -> T) -> Result<T, String> {
        if self.places.len() as u64 > 2 * self.in_use + 1024 {
            self.clear_out();
        }
        let hash = self.hasher.hash_one(key.as_bytes());
        let found =
            self.rows.find(hash, |row| key_of(&self.keys, &self.places, *row) == key.as_bytes()).copied();
        let was_in_use = found.is_some_and(|row| self.columns.counts[row as usize] > 0);
        if !was_in_use && self.in_use >= self.max_keys {
            return Err(format!("there are already {} keys; raise `max_keys`", self.max_keys));
        }
        if found.is_none() && self.keys.len() > MOST_KEY_BYTES {
            return Err("its keys take 512 MiB already; use shorter ones".to_owned());
        }
        let row = found.unwrap_or_else(|| self.add(key.as_bytes(), hash));
        let outcome = change(self.row(row));
        let tally = self.row(row);
        let is_in_use = *tally.count > 0;
        if !is_in_use {
            tally.sums.fill(0.0);
            *tally.priority = LOW as u8;
        }
        self.in_use = self.in_use + u64::from(is_in_use) - u64::from(was_in_use);
        Ok(outcome)
    }

    fn clear_out(&mut self) {
        let mut old = std::mem::replace(self, Tallies::new(self.max_keys, self.sums_per_key));
        self.in_use = old.in_use;
        for row in 0..old.places.len() as u32 {
            if old.columns.counts[row as usize] > 0 {
                let key = key_of(&old.keys, &old.places, row);
                let new = self.add(key, self.hasher.hash_one(key));
                let (from, to) = (old.row(row), self.row(new));
                (*to.count, *to.priority) = (*from.count, *from.priority);
                to.sums.copy_from_slice(from.sums);
            }
        }
    }

    pub fn state(&self) -> Vec<u8> {
        let mut state = Vec::with_capacity(self.keys.len() + self.columns.encoded_len());
        state.extend_from_slice(&self.keys);
        // Encoding into a vector cannot fail.
        let _ = self.columns.encode(&mut state);
        state
    }

    pub fn state_bytes(&self) -> u64 {
        (self.keys.len() + self.places.len() * (3 + 8 * self.sums_per_key)) as u64
    }
}

impl Tally<'_> {
    pub fn rank(&self) -> Rank {
        LOW.min((*self.priority).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(tallies: &mut Tallies, key: &str, amount: i64) -> Result<(u64, f64), String> {
        tallies.update(key, |tally| {
            (*tally.count, tally.sums[0]) = (tally.count.saturating_add_signed(amount), tally.sums[0] + 0.5);
            (*tally.count, tally.sums[0])
        })
    }

    #[test]
    fn keys_that_come_and_go_take_no_room_and_leave_the_others_alone() {
        let mut tallies = Tallies::new(2, 1);
        add(&mut tallies, "stays", 7).unwrap();
        for key in (0..5000).map(|key| key.to_string()) {
            assert_eq!(add(&mut tallies, &key, 1), Ok((1, 0.5)));
            assert!(add(&mut tallies, "third", 1).is_err());
            add(&mut tallies, &key, -1).unwrap();
        }
        assert!(tallies.state().len() < 20_000);
        assert_eq!(
            (add(&mut tallies, "stays", 1), add(&mut tallies, "4999", 1)),
            (Ok((8, 1.0)), Ok((1, 0.5)))
        );
    }

    #[test]
    fn state_of_the_first_format_opens() {
        let mut tallies = Tallies::new(9, 1);
        let state = [
            &b"\x0a\x01a\x0a\x02bc\x12\x02\x05\x06\x1a\x10"[..],
            &1f64.to_le_bytes(),
            &2f64.to_le_bytes(),
            b"\x22\x02\x02\x00",
        ]
        .concat();
        tallies.restore(&state).unwrap();
        assert_eq!(tallies.state(), state);
        assert_eq!(add(&mut tallies, "bc", 1), Ok((7, 2.5)));
        assert!(Tallies::new(9, 1).restore(&state[..6]).is_err());
    }
}
