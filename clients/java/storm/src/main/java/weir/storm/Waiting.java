package weir.storm;

/** Events that a spout has read and not yet emitted. Times are on a steady clock. */
interface Waiting<T> {
  int size();

  /** Nothing may be added then, and {@link #poll} has an event. */
  boolean isFull();

  void add(T event, Priority priority, long nowNanos);

  /** The next to emit, or null if none is to go yet. */
  T poll(long nowNanos);
}
