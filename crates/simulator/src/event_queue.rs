//! What is to happen, in the order of time and then of planning.

use std::{
    cmp::Ordering,
    collections::{BinaryHeap, binary_heap::PeekMut},
};

#[derive(Clone)]
pub(crate) struct EventQueue<T> {
    entries: BinaryHeap<Entry<T>>,
    planned: u64,
}

#[derive(Clone)]
struct Entry<T> {
    at: f64,
    number: u64,
    what: T,
}

impl<T> EventQueue<T> {
    pub fn new() -> EventQueue<T> {
        EventQueue { entries: BinaryHeap::new(), planned: 0 }
    }

    pub fn plan(&mut self, at: f64, what: T) {
        self.planned += 1;
        self.entries.push(Entry { at, number: self.planned, what });
    }

    pub fn next_before(&mut self, end: f64) -> Option<(f64, T)> {
        let Entry { at, what, .. } = PeekMut::pop(self.entries.peek_mut().filter(|next| next.at < end)?);
        Some((at, what))
    }
}

impl<T> Ord for Entry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.at.total_cmp(&self.at).then(other.number.cmp(&self.number))
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl<T> Eq for Entry<T> {}
