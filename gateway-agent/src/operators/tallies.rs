//! A count and some sums for each key, with a bound on the keys.

use foldhash::HashMap;
use prost::Message;
use weir_model::priority::{LOW, Rank};

pub struct Tally {
    pub count: u64,
    pub priority: Rank,
    pub sums: Vec<f64>,
}

pub struct Tallies {
    tallies: HashMap<String, Tally>,
    max_keys: u64,
    sums_per_key: usize,
    key_bytes: usize,
}

/// The stored form, in columns.
#[derive(Message)]
struct State {
    #[prost(string, repeated, tag = "1")]
    keys: Vec<String>,
    #[prost(uint64, repeated, tag = "2")]
    counts: Vec<u64>,
    #[prost(double, repeated, tag = "3")]
    sums: Vec<f64>,
    #[prost(bytes = "vec", tag = "4")]
    priorities: Vec<u8>,
}

impl Tallies {
    pub fn new(max_keys: u64, sums_per_key: usize) -> Tallies {
        Tallies { tallies: HashMap::default(), max_keys, sums_per_key, key_bytes: 0 }
    }

    pub fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        let sums_per_key = self.sums_per_key;
        let State { keys, counts, sums, priorities } = State::decode(state)?;
        anyhow::ensure!(
            [counts.len(), priorities.len()] == [keys.len(); 2] && sums.len() == keys.len() * sums_per_key,
            "its columns differ in length"
        );
        self.key_bytes = keys.iter().map(String::len).sum();
        let mut sums = sums.into_iter();
        let tallies = counts.into_iter().zip(priorities).map(|(count, priority)| Tally {
            count,
            priority: LOW.min(priority.into()),
            sums: sums.by_ref().take(sums_per_key).collect(),
        });
        self.tallies = keys.into_iter().zip(tallies).collect();
        Ok(())
    }

    /// Forgetting a key would give wrong results silently, so a key beyond the bound is an error.
    pub fn tally(&mut self, key: &str) -> Result<&mut Tally, String> {
        if !self.tallies.contains_key(key) && (self.tallies.len() as u64) < self.max_keys {
            self.tallies.insert(
                key.to_owned(),
                Tally { count: 0, priority: LOW, sums: vec![0.0; self.sums_per_key] },
            );
            self.key_bytes += key.len();
        }
        self.tallies
            .get_mut(key)
            .ok_or_else(|| format!("there are already {} keys; raise `max_keys`", self.max_keys))
    }

    pub fn remove(&mut self, key: &str) -> Option<Tally> {
        self.tallies.remove(key).inspect(|_| self.key_bytes -= key.len())
    }

    pub fn state(&self) -> Vec<u8> {
        let mut state = State::default();
        for (key, tally) in &self.tallies {
            state.keys.push(key.clone());
            state.counts.push(tally.count);
            state.priorities.push(tally.priority as u8);
            state.sums.extend(&tally.sums);
        }
        state.encode_to_vec()
    }

    pub fn state_bytes(&self) -> u64 {
        (self.key_bytes + self.tallies.len() * (5 + 8 * self.sums_per_key)) as u64
    }
}
