package weir.common;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.Map;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

class LatencyHistogramTest {
  @Test
  void aBoundIsJustAboveItsLatency() {
    for (long micros = 1; micros < LatencyHistogram.LONGEST_MICROS; micros += 1 + micros / 97) {
      LatencyHistogram histogram = new LatencyHistogram();
      histogram.record(micros);
      long bound = histogram.buckets().firstKey();
      assertTrue(micros <= bound && bound <= micros * 1.016, micros + " is under " + bound);
    }
  }

  @Test
  void whatIsOutOfRangeCountsAtTheEnds() {
    LatencyHistogram histogram = new LatencyHistogram();
    histogram.record(Long.MIN_VALUE);
    histogram.record(0);
    histogram.record(Long.MAX_VALUE);
    assertEquals(Map.of(1L, 2L, LatencyHistogram.LONGEST_MICROS, 1L), histogram.buckets());
  }

  @Test
  void threadsLoseNoCountAndReadingResetsNothing() {
    LatencyHistogram histogram = new LatencyHistogram();
    IntStream.range(0, 1_000_000).parallel().forEach(event -> histogram.record(7));
    histogram.buckets();
    assertEquals(Map.of(7L, 1_000_000L), histogram.buckets());
  }
}
