package weir.storm;

/** The most urgent first. */
public enum Priority {
  HIGH,
  MEDIUM,
  LOW
}
