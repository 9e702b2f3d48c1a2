//! Makes the random ids of files, uploads and runs of streams.
//!
//! Some of them decide an order, so the tests draw them from a seed, and a simulation that fails can be run again.

#[cfg(not(test))]
pub fn fresh() -> u64 {
    rand::random()
}

#[cfg(test)]
pub use seeded::{fresh, seed};

#[cfg(test)]
mod seeded {
    use std::cell::RefCell;

    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    thread_local! {
        static IDS: RefCell<ChaCha8Rng> = RefCell::new(ChaCha8Rng::seed_from_u64(rand::random()));
    }

    pub fn seed(seed: u64) {
        // The simulation draws its faults from the seed itself.
        IDS.set(ChaCha8Rng::seed_from_u64(!seed));
    }

    pub fn fresh() -> u64 {
        IDS.with_borrow_mut(|ids| ids.random())
    }
}
