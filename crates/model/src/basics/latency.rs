//! Latency histograms that merge without losing precision.

use weir_proto::v1 as pb;

/// A latency of more than an hour is counted as an hour.
const LONGEST_MICROS: u64 = 3_600_000_000;

#[derive(Clone, Debug)]
pub struct LatencyHistogram(hdrhistogram::Histogram<u64>);

impl Default for LatencyHistogram {
    #[expect(clippy::expect_used, reason = "only the constant precision could be refused")]
    fn default() -> Self {
        LatencyHistogram(hdrhistogram::Histogram::new(2).expect("two digits is a valid precision"))
    }
}

impl LatencyHistogram {
    pub fn record(&mut self, micros: u64, count: u64) {
        // The histogram grows to fit, so it refuses no bounded value. Bounding counts keeps sums in range.
        let _ = self.0.record_n(micros.min(LONGEST_MICROS), count.min(1 << 40));
    }

    pub fn merge(&mut self, other: &pb::Histogram) {
        for (&micros, &count) in other.upper_bounds_micros.iter().zip(&other.counts) {
            self.record(micros, count);
        }
    }

    pub fn quantile_seconds(&self, quantile: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_quantile(quantile) as f64 / 1e6)
    }

    pub fn mean_seconds(&self) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.mean() / 1e6)
    }

    pub fn events(&self) -> u64 {
        self.0.len()
    }

    pub fn to_message(&self) -> pb::Histogram {
        let buckets =
            self.0.iter_recorded().map(|bucket| (bucket.value_iterated_to(), bucket.count_at_value()));
        let (upper_bounds_micros, counts) = buckets.unzip();
        pb::Histogram { upper_bounds_micros, counts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_parts_equal_the_whole() {
        let [mut whole, mut fast, mut slow, mut merged] =
            std::array::from_fn(|_| LatencyHistogram::default());
        for millis in 1..=1000 {
            whole.record(millis * 1000, 1);
            if millis <= 900 { &mut fast } else { &mut slow }.record(millis * 1000, 1);
        }
        assert_eq!(merged.quantile_seconds(0.95), None);
        merged.merge(&fast.to_message());
        merged.merge(&slow.to_message());
        assert_eq!(merged.to_message(), whole.to_message());
        assert!((merged.quantile_seconds(0.95).unwrap() / 0.95 - 1.0).abs() < 0.01);
    }
}
