package weir.storm;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.function.LongSupplier;
import java.util.regex.Pattern;
import org.apache.storm.Config;
import org.apache.storm.task.TopologyContext;

/** What a topology calls. */
public final class Weir {
  /** In a topology's configuration, and a system property of its workers. */
  static final String PIPELINE = "weir.pipeline";

  /** In a supervisor's {@code supervisor.scheduler.meta}, and a system property of its workers. */
  static final String NODE = "weir.node";

  /** The agent's {@code --engine-socket}: in Nimbus's configuration, and a system property of workers. */
  static final String SOCKET = "weir.socket";

  /** In a topology's configuration, where {@link #allowMoves} puts it. */
  static final String MAY_MOVE = "weir.may.move";

  private static final String NAME = "[\\p{L}\\p{N}][\\p{L}\\p{N}._-]{0,62}";
  private static final Pattern PIPELINE_NAME = Pattern.compile(NAME + "(@" + NAME + ")?");

  private Weir() {}

  /**
   * Hands a topology to the pipeline of that name. Call it last before submitting, since it adds to
   * the hooks and the workers' options. The topology starts once the pipeline is applied.
   */
  public static void steer(Map<String, Object> conf, String pipeline) {
    if (pipeline == null || !PIPELINE_NAME.matcher(pipeline).matches()) {
      throw new IllegalArgumentException(
          "`" + pipeline + "` cannot be a pipeline's name: use at most 63 letters, digits, `-`, `_` and `.`");
    }
    if (conf.containsKey(PIPELINE)) {
      throw new IllegalArgumentException("this configuration is for the pipeline `" + conf.get(PIPELINE) + "`");
    }
    conf.put(PIPELINE, pipeline);
    append(conf, Config.TOPOLOGY_AUTO_TASK_HOOKS, WeirHook.class.getName());
    append(conf, Config.TOPOLOGY_WORKER_CHILDOPTS, "-D" + PIPELINE + "=" + pipeline);
  }

  /**
   * Lets Weir move the topology's spouts and bolts. A move restarts the workers at both of its ends,
   * so call it only if none of them keeps in memory what it cannot do without. Storm's default state
   * store is in memory too.
   */
  public static void allowMoves(Map<String, Object> conf) {
    conf.put(MAY_MOVE, true);
  }

  /**
   * Tells Weir how many events are due and not yet emitted, so that it sees the load on a spout that
   * is behind. Call it in {@code open}. Another thread asks {@code events}, twice a second.
   */
  public static void reportBacklog(TopologyContext context, LongSupplier events) {
    if (context.getTaskData(Meter.KEY) instanceof Meter meter) {
      meter.addBacklog(events);
    }
  }

  private static void append(Map<String, Object> conf, String key, String item) {
    List<Object> items = new ArrayList<>();
    if (conf.get(key) instanceof String text) {
      items.addAll(List.of(text.trim().split("\\s+")));
    } else if (conf.get(key) instanceof Iterable<?> known) {
      known.forEach(items::add);
    }
    if (!items.contains(item)) {
      items.add(item);
    }
    conf.put(key, items);
  }
}
