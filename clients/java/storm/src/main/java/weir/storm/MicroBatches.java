package weir.storm;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.Deque;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;

/** The thesis's scheduler: each batch is sorted by priority, so an event passes only others of its batch. */
final class MicroBatches<T> implements Waiting<T> {
  /** An unfilled batch goes after this. */
  static final long LONGEST_WAIT_NANOS = TimeUnit.SECONDS.toNanos(1);

  private final int batchSize;
  private final List<Map.Entry<Priority, T>> filling = new ArrayList<>();
  private final Deque<T> sorted = new ArrayDeque<>();
  private long begunNanos;

  MicroBatches(int batchSize) {
    this.batchSize = batchSize;
  }

  @Override
  public int size() {
    return filling.size() + sorted.size();
  }

  @Override
  public boolean isFull() {
    return size() >= batchSize;
  }

  @Override
  public void add(T event, Priority priority, long nowNanos) {
    if (filling.isEmpty()) {
      begunNanos = nowNanos;
    }
    filling.add(Map.entry(priority, event));
  }

  @Override
  public T poll(long nowNanos) {
    if (sorted.isEmpty() && (isFull() || nowNanos - begunNanos >= LONGEST_WAIT_NANOS)) {
      filling.sort(Comparator.comparing(Map.Entry::getKey));
      filling.forEach(entry -> sorted.add(entry.getValue()));
      filling.clear();
    }
    return sorted.poll();
  }
}
