package weir.storm;

import java.time.Instant;

/**
 * An event's birth and priority in one {@code long}, which needs no serializer. A spout puts it in
 * the field {@link #FIELD}, each bolt passes it on, and Weir reads it at the sinks.
 */
public final class Stamp {
  public static final String FIELD = "weir_stamp";

  private static final int PRIORITY_BITS = 2;
  private static final Priority[] BY_BITS = {Priority.MEDIUM, Priority.HIGH, Priority.MEDIUM, Priority.LOW};

  private Stamp() {}

  /** {@code bornMicros} counts from 1970. */
  public static long of(long bornMicros, Priority priority) {
    return (bornMicros << PRIORITY_BITS) | (priority.ordinal() + 1);
  }

  public static long bornMicros(long stamp) {
    return stamp >> PRIORITY_BITS;
  }

  public static Priority priority(long stamp) {
    return BY_BITS[(int) stamp & (BY_BITS.length - 1)];
  }

  /** The wall clock, since a stamp is read on another machine. */
  public static long nowMicros() {
    Instant now = Instant.now();
    return now.getEpochSecond() * 1_000_000 + now.getNano() / 1000;
  }
}
