package weir.storm;

import java.io.Closeable;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Work that a thread of its own does twice a second. A failure is logged once, and stops nothing. */
final class Chore implements Closeable {
  interface Step {
    void run() throws Exception;
  }

  /** An agent may sample every second, and must find new counters each time. */
  private static final long PERIOD_MILLIS = 500;

  private static final Logger LOG = LoggerFactory.getLogger(Chore.class);

  private final String name;
  private final Step step;
  private final ScheduledExecutorService timer;
  private String lastFailure = "";

  Chore(String name, Step step) {
    this.name = name;
    this.step = step;
    timer = Executors.newSingleThreadScheduledExecutor(work -> {
      Thread thread = new Thread(work, name);
      thread.setDaemon(true);
      return thread;
    });
    timer.scheduleWithFixedDelay(this::attempt, 0, PERIOD_MILLIS, TimeUnit.MILLISECONDS);
  }

  private void attempt() {
    String failure = "";
    try {
      step.run();
    } catch (Exception | LinkageError error) {
      failure = error.toString();
    }
    // A deadline's message has times in it.
    String kind = failure.replaceAll("\\d+", "");
    if (!kind.equals(lastFailure) && !timer.isShutdown()) {
      LOG.warn("{} {}", name, failure.isEmpty() ? "works again" : "fails, and keeps trying: " + failure);
    }
    lastFailure = kind;
  }

  @Override
  public void close() {
    timer.shutdownNow();
  }
}
