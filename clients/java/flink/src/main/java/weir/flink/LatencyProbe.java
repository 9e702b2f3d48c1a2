package weir.flink;

import java.time.Instant;
import java.util.Objects;
import java.util.stream.Collectors;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.functions.RichMapFunction;
import org.apache.flink.metrics.Gauge;
import weir.common.LatencyHistogram;

/** Passes records on, and counts their ages. Flink's own histograms cannot be added up. */
final class LatencyProbe<T> extends RichMapFunction<T, T> {
  private static final long serialVersionUID = 1;

  private final Weir.Birth<T> birth;
  private transient LatencyHistogram ages;

  LatencyProbe(Weir.Birth<T> birth) {
    this.birth = Objects.requireNonNull(birth);
  }

  @Override
  public void open(OpenContext context) {
    ages = new LatencyHistogram();
    Gauge<String> gauge = () -> describe(ages);
    getRuntimeContext().getMetricGroup().gauge("weirLatency", gauge);
  }

  @Override
  public T map(T record) {
    ages.record(ageMicros(birth.millis(record), Instant.now()));
    return record;
  }

  /** In floating point, so that a birth that makes no sense cannot overflow. */
  static long ageMicros(long birthMillis, Instant now) {
    return (long) ((now.getEpochSecond() * 1e3 - birthMillis) * 1e3 + now.getNano() / 1e3);
  }

  /** {@code BOUND:COUNT,...}, with bounds in microseconds. */
  static String describe(LatencyHistogram ages) {
    return ages.buckets().entrySet().stream()
        .map(bucket -> bucket.getKey() + ":" + bucket.getValue())
        .collect(Collectors.joining(","));
  }
}
