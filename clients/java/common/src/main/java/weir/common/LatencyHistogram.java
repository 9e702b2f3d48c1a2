package weir.common;

import java.util.SortedMap;
import java.util.TreeMap;
import java.util.concurrent.atomic.AtomicLongArray;

/**
 * Counts latencies since it was made, in buckets at most 1.6% wide. Any thread may record or read.
 * It is never reset: Weir takes differences, so a reading that is missed loses nothing.
 */
public final class LatencyHistogram {
  /** Each doubling is split into 64 buckets. */
  private static final int PRECISION_BITS = 6;

  /** About 19 hours. Anything longer counts as this. */
  static final long LONGEST_MICROS = (1L << 36) - 1;

  private final AtomicLongArray counts = new AtomicLongArray(bucket(LONGEST_MICROS) + 1);

  /** A latency under 1, as clocks that differ can give, counts as 1. */
  public void record(long micros) {
    counts.incrementAndGet(bucket(Math.max(1, Math.min(micros, LONGEST_MICROS))));
  }

  /** The count of each bucket that has any, by its inclusive upper bound in microseconds. */
  public SortedMap<Long, Long> buckets() {
    SortedMap<Long, Long> buckets = new TreeMap<>();
    for (int bucket = 0; bucket < counts.length(); bucket++) {
      long count = counts.get(bucket);
      if (count > 0) {
        buckets.put(upperBound(bucket), count);
      }
    }
    return buckets;
  }

  private static int bucket(long micros) {
    int shift = Math.max(0, Long.SIZE - 1 - Long.numberOfLeadingZeros(micros) - PRECISION_BITS);
    return (shift << PRECISION_BITS) + (int) (micros >> shift);
  }

  private static long upperBound(int bucket) {
    int shift = Math.max(0, (bucket >> PRECISION_BITS) - 1);
    return ((bucket - (shift << PRECISION_BITS) + 1L) << shift) - 1;
  }
}
