package weir.storm;

import java.util.EnumMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.LongSupplier;
import java.util.function.Supplier;
import java.util.function.ToIntFunction;
import weir.common.LatencyHistogram;
import weir.v1.EngineOuterClass.TaskCounters;
import weir.v1.Monitor.Histogram;
import weir.v1.Monitor.PriorityLatency;

/** What one task has done since it started. Its own thread counts, and the {@link Reporter}'s reads. */
final class Meter {
  /** In the task's data. */
  static final String KEY = "weir.meter";

  /** The executor's, once the task has had a tuple. */
  volatile Thread thread;

  private final String operator;
  private final boolean isSource;
  private final String series = UUID.randomUUID().toString();
  private final long startedNanos = System.nanoTime();
  private final Sizes in;
  private final Sizes out;
  private final Map<Priority, LatencyHistogram> latencies = new EnumMap<>(Priority.class);
  private final List<LongSupplier> backlogs = new CopyOnWriteArrayList<>();

  /** Input and output each take a measure from {@code measures}, since a bolt may emit on another thread. */
  Meter(String operator, Graph graph, Supplier<ToIntFunction<List<Object>>> measures) {
    this.operator = operator;
    isSource = graph.spouts().contains(operator);
    out = new Sizes(measures.get());
    in = isSource ? out : new Sizes(measures.get());
    if (graph.isSink(operator)) {
      List.of(Priority.values()).forEach(priority -> latencies.put(priority, new LatencyHistogram()));
    }
  }

  void addBacklog(LongSupplier events) {
    backlogs.add(events);
  }

  void emitted(List<Object> values) {
    if (isSource) {
      noteThread();
    }
    out.add(values);
  }

  /** {@code stamp} is the value of {@link Stamp#FIELD}, if the tuple has one. */
  void executed(List<Object> values, Object stamp) {
    noteThread();
    in.add(values);
    if (!latencies.isEmpty() && stamp instanceof Long own) {
      latencies.get(Stamp.priority(own)).record(Stamp.nowMicros() - Stamp.bornMicros(own));
    }
  }

  private void noteThread() {
    if (thread == null) {
      thread = Thread.currentThread();
    }
  }

  TaskCounters read(double busySeconds) {
    long backlog = backlogs.stream().mapToLong(events -> Math.max(0, events.getAsLong())).sum();
    TaskCounters.Builder counters = TaskCounters.newBuilder()
        .setOperator(operator)
        .setSeries(series)
        .setSeconds((System.nanoTime() - startedNanos) / 1e9)
        .setEventsIn(in.events())
        .setBytesIn(in.bytes())
        .setEventsOut(out.events())
        .setBytesOut(out.bytes())
        .setBusySeconds(busySeconds)
        .setBacklogEvents(backlog);
    latencies.forEach((priority, histogram) -> {
      Map<Long, Long> buckets = histogram.buckets();
      if (!buckets.isEmpty()) {
        counters.addLatencies(PriorityLatency.newBuilder()
            .setPriority(weir.v1.ServiceLevel.Priority.valueOf("PRIORITY_" + priority))
            .setHistogram(
                Histogram.newBuilder().addAllUpperBoundsMicros(buckets.keySet()).addAllCounts(buckets.values())));
      }
    });
    return counters.build();
  }
}
