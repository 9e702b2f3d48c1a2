//! The readings of a window, for percentiles. Few are kept as they are, and many as a t-digest (Dunning and Ertl).

use std::f64::consts::PI;

use prost::Message;

/// Percentiles are exact up to this many readings.
const MOST_CENTROIDS: usize = 2000;
/// No centroid holds more than π divided by twice this of the readings, and those at the ends hold far fewer.
const COMPRESSION: f64 = 400.0;

/// This is a stored format.
#[derive(Clone, Message)]
pub struct Digest {
    #[prost(double, repeated, tag = "1")]
    means: Vec<f64>,
    #[prost(uint64, repeated, tag = "2")]
    weights: Vec<u64>,
}

impl Digest {
    pub fn count(&self) -> u64 {
        self.weights.iter().sum()
    }

    pub fn add(&mut self, mean: f64, weight: u64) {
        if self.means.len() >= MOST_CENTROIDS {
            self.compress();
        }
        self.means.push(mean);
        self.weights.push(weight);
    }

    pub fn absorb(&mut self, other: &Digest) {
        other.means.iter().zip(&other.weights).for_each(|(mean, weight)| self.add(*mean, *weight));
    }

    fn sorted(&self) -> Vec<(f64, f64)> {
        let mut centroids: Vec<_> =
            self.means.iter().zip(&self.weights).map(|(mean, weight)| (*mean, *weight as f64)).collect();
        centroids.sort_by(|a, b| a.0.total_cmp(&b.0));
        centroids
    }

    fn compress(&mut self) {
        let total = self.count() as f64;
        let scale = |rank: f64| COMPRESSION / PI * (2.0 * rank / total - 1.0).min(1.0).asin();
        let (mut merged, mut below): (Vec<(f64, f64)>, _) = (Vec::new(), 0.0);
        for (mean, weight) in self.sorted() {
            match merged.last_mut() {
                Some(last) if scale(below + weight) - scale(below - last.1) <= 1.0 => {
                    last.1 += weight;
                    last.0 += (mean - last.0) * weight / last.1;
                }
                _ => merged.push((mean, weight)),
            }
            below += weight;
        }
        (self.means, self.weights) = merged.into_iter().map(|(mean, weight)| (mean, weight as u64)).unzip();
    }

    /// Interpolates between the two nearest readings, as NumPy and PostgreSQL do. `ends` are the least and the greatest.
    pub fn percentile(&self, percent: f64, ends: (f64, f64)) -> f64 {
        let last_rank = self.count() as f64 - 1.0;
        let (rank, mut before, mut below) = (percent * last_rank / 100.0, (0.0, ends.0), 0.0);
        let centres = self.sorted().into_iter().map(|(mean, weight)| {
            below += weight;
            (below - (weight + 1.0) / 2.0, mean)
        });
        for (centre, mean) in centres.chain([(last_rank, ends.1)]) {
            if centre > rank {
                return before.1 + (mean - before.1) * (rank - before.0) / (centre - before.0);
            }
            before = (centre, mean);
        }
        before.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_readings_take_bounded_room_and_miss_a_rank_by_little() {
        const COUNT: u64 = 1_000_003;
        // Each rank comes once, in order or scattered, and the values are skewed.
        for step in [1, 7919] {
            let mut parts = [Digest::default(), Digest::default()];
            (0..COUNT).for_each(|n| parts[(n % 2) as usize].add(((n * step % COUNT) as f64).powi(3), 1));
            let [mut whole, other] = parts;
            whole.absorb(&other);
            assert!(whole.count() == COUNT && whole.means.len() <= MOST_CENTROIDS);
            for percent in [0.0, 1.0, 50.0, 95.0, 99.9, 100.0] {
                let rank = whole.percentile(percent, (0.0, ((COUNT - 1) as f64).powi(3))).cbrt();
                assert!((100.0 * rank / COUNT as f64 - percent).abs() < 0.2, "{step} {percent} {rank}");
            }
        }
    }
}
