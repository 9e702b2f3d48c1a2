package weir.storm;

import java.util.List;
import java.util.concurrent.ThreadLocalRandom;
import java.util.function.ToIntFunction;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Counts tuples, and estimates their bytes: Storm serializes only those that leave a worker. */
final class Sizes {
  private static final Logger LOG = LoggerFactory.getLogger(Sizes.class);
  private static final int ONE_IN = 32;

  /** The mean follows about this many samples. */
  private static final int MEMORY = 16;

  private ToIntFunction<List<Object>> sizeOf;
  private long events;
  private long samples;
  private double mean;
  private double bytes;

  Sizes(ToIntFunction<List<Object>> sizeOf) {
    this.sizeOf = sizeOf;
  }

  synchronized void add(List<Object> values) {
    if (sizeOf != null && (samples < MEMORY || ThreadLocalRandom.current().nextInt(ONE_IN) == 0)) {
      try {
        mean += (sizeOf.applyAsInt(values) - mean) / Math.min(++samples, MEMORY);
      } catch (RuntimeException failure) {
        LOG.warn("a tuple cannot be serialized, so it cannot cross to another node: {}", failure.toString());
        sizeOf = null;
      }
    }
    events++;
    bytes += mean;
  }

  synchronized long events() {
    return events;
  }

  synchronized long bytes() {
    return Math.round(bytes);
  }
}
