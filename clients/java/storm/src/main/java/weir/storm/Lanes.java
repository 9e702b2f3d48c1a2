package weir.storm;

import java.util.ArrayDeque;
import java.util.EnumMap;
import java.util.Map;
import java.util.Queue;

/** A lane for each priority. The most urgent goes first, but medium keeps 10% of the turns and low 5%. */
final class Lanes<T> implements Waiting<T> {
  private static final int TURNS = 20;

  private final Map<Priority, Queue<T>> lanes = new EnumMap<>(Priority.class);
  private final int capacity;
  private int size;
  private int turn;

  /** {@code capacity} is for all lanes together. */
  Lanes(int capacity) {
    this.capacity = capacity;
    for (Priority priority : Priority.values()) {
      lanes.put(priority, new ArrayDeque<>());
    }
  }

  @Override
  public int size() {
    return size;
  }

  @Override
  public boolean isFull() {
    return size >= capacity;
  }

  @Override
  public void add(T event, Priority priority, long nowNanos) {
    lanes.get(priority).add(event);
    size++;
  }

  @Override
  public T poll(long nowNanos) {
    if (size == 0) {
      return null;
    }
    turn = (turn + 1) % TURNS;
    Priority favoured = switch (turn) {
      case 7, 14 -> Priority.MEDIUM;
      case 0 -> Priority.LOW;
      default -> Priority.HIGH;
    };
    T event = lanes.get(favoured).poll();
    for (var others = lanes.values().iterator(); event == null; ) {
      event = others.next().poll();
    }
    size--;
    return event;
  }
}
