//! The area under a reading that holds until the next one, for means that are weighted by time.

use prost::Message;

/// A reading that is overtaken by more than half this many others is left out.
const MOST_POINTS: usize = 256;

/// This is a stored format.
#[derive(Clone, Message)]
pub struct Trace {
    /// The latest readings are kept, sorted by time, so that one which comes out of order finds its place.
    #[prost(sint64, repeated, tag = "1")]
    times: Vec<i64>,
    #[prost(double, repeated, tag = "2")]
    values: Vec<f64>,
    /// This is the area from the first reading to the first that is kept.
    #[prost(double, tag = "3")]
    area: f64,
    #[prost(sint64, tag = "4")]
    first_at: i64,
    #[prost(uint64, tag = "5")]
    pub count: u64,
}

impl Trace {
    /// Returns the area from the first reading to `end`, under the first `points` that are kept.
    fn area_until(&self, points: usize, end: i64) -> f64 {
        let ends = self.times.iter().take(points).skip(1).chain([&end]);
        let steps = self
            .times
            .iter()
            .zip(ends)
            .zip(&self.values)
            .map(|((from, to), value)| value * (to - from) as f64);
        self.area + steps.sum::<f64>()
    }

    pub fn add(&mut self, time: i64, value: f64) {
        self.count += 1;
        let index = self.times.partition_point(|own| *own <= time);
        if index == 0 {
            if self.times.first().is_some_and(|first| *first > self.first_at) {
                return;
            }
            self.first_at = time;
        }
        self.times.insert(index, time);
        self.values.insert(index, value);
        if self.times.len() > MOST_POINTS {
            self.area = self.area_until(MOST_POINTS / 2, self.times[MOST_POINTS / 2]);
            self.times.drain(..MOST_POINTS / 2);
            self.values.drain(..MOST_POINTS / 2);
        }
    }

    /// All of `later`'s readings must come after these.
    pub fn absorb(&mut self, later: &Trace) {
        let first_at = if self.times.is_empty() { later.first_at } else { self.first_at };
        let (area, count) =
            (self.area_until(usize::MAX, later.first_at) + later.area, self.count + later.count);
        *self = Trace { area, first_at, count, ..later.clone() };
    }

    /// Without a value that was `carried` into the window, the mean starts at the first reading.
    pub fn mean(&self, (start, end): (i64, i64), carried: Option<f64>) -> Option<f64> {
        let (from, head) =
            carried.map_or((self.first_at, 0.0), |value| (start, value * (self.first_at - start) as f64));
        if end > from {
            Some((head + self.area_until(usize::MAX, end)) / (end - from) as f64)
        } else {
            self.last().map(|(_, value)| value)
        }
    }

    pub fn last(&self) -> Option<(i64, f64)> {
        self.times.last().copied().zip(self.values.last().copied())
    }
}
