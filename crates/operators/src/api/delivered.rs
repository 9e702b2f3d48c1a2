//! The events that a transactional sink had delivered before a crash. It is not given them a second time.

use hashbrown::HashMap;

/// What has not come again after this many other events was shed or lost, and never will.
const MOST_MISSES: u32 = 1 << 24;

#[derive(Default)]
pub struct Delivered {
    /// The key is a receipt, and the value says how many events had it.
    receipts: HashMap<u64, u32>,
    misses: u32,
}

impl Delivered {
    pub fn add(&mut self, receipts: Vec<u64>) {
        receipts.into_iter().for_each(|receipt| *self.receipts.entry(receipt).or_default() += 1);
    }

    pub fn snapshot(&self) -> Vec<u64> {
        self.receipts
            .iter()
            .flat_map(|(receipt, count)| std::iter::repeat_n(*receipt, *count as usize))
            .collect()
    }

    /// Returns whether the event has been delivered, which each receipt says only once.
    #[inline(always)]
    pub fn take(&mut self, receipt: impl FnOnce() -> u64) -> bool {
        !self.receipts.is_empty() && self.take_slowly(receipt())
    }

    #[cold]
    fn take_slowly(&mut self, receipt: u64) -> bool {
        let count = self.receipts.remove(&receipt);
        self.receipts.extend(count.filter(|count| *count > 1).map(|count| (receipt, count - 1)));
        self.misses = if count.is_some() { 0 } else { self.misses + 1 };
        if self.misses > MOST_MISSES || self.receipts.is_empty() {
            *self = Delivered::default();
        }
        count.is_some()
    }
}
