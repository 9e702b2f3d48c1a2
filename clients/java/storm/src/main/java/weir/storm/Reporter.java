package weir.storm;

import java.lang.management.ManagementFactory;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.BooleanSupplier;
import org.apache.storm.task.TopologyContext;
import weir.v1.EngineOuterClass.TaskCounters;

/** One for each worker. It signs the {@link Roll} when all its tasks are ready, and reports their counters. */
final class Reporter {
  record Task(Meter meter, BooleanSupplier isPrepared) {}

  /** Local mode has several workers in one JVM. */
  private static final Map<String, Reporter> BY_WORKER = new HashMap<>();

  private final Map<String, Object> conf;
  private final String topologyId;
  private final List<Integer> expected;
  private final Map<Integer, Task> tasks = new ConcurrentHashMap<>();
  private final Chore signing;
  private final Chore counting;
  private volatile Agent agent;
  private volatile Roll roll;

  private Reporter(Map<String, Object> conf, TopologyContext context) {
    this.conf = conf;
    topologyId = context.getStormId();
    expected =
        context.getThisWorkerTasks().stream().filter(task -> !Graph.isSystem(context.getComponentId(task))).toList();
    signing = new Chore("weir-roll", this::sign);
    counting = new Chore("weir-reporter", this::count);
  }

  static synchronized void join(Map<String, Object> conf, TopologyContext context, Task task) {
    BY_WORKER.computeIfAbsent(worker(context), absent -> new Reporter(conf, context))
        .tasks.put(context.getThisTaskId(), task);
  }

  /** A task ends only with its worker, so the first to leave ends the reports. */
  static synchronized void leave(TopologyContext context) {
    Reporter reporter = BY_WORKER.remove(worker(context));
    if (reporter != null) {
      reporter.close();
    }
  }

  private static String worker(TopologyContext context) {
    return context.getStormId() + ":" + context.getThisWorkerPort();
  }

  private static String property(String name) {
    String value = System.getProperty(name, "");
    if (value.isEmpty()) {
      throw new IllegalStateException("the supervisor's `worker.childopts` needs -D" + name);
    }
    return value;
  }

  private boolean isAtWork() {
    return tasks.size() == expected.size()
        && tasks.values().stream().allMatch(task -> task.isPrepared().getAsBoolean());
  }

  private void sign() {
    if (roll == null && isAtWork()) {
      String name = Roll.name(property(Weir.NODE), expected);
      roll = new Roll(conf);
      roll.sign(topologyId, name);
    }
  }

  private void count() throws Exception {
    if (agent == null) {
      agent = new Agent(Path.of(property(Weir.SOCKET)));
    }
    if (isAtWork()) {
      List<TaskCounters> counters =
          tasks.values().stream().map(task -> task.meter().read(busySeconds(task.meter().thread))).toList();
      agent.count(String.valueOf(conf.get(Weir.PIPELINE)), counters);
    }
  }

  /** Storm times only a sample of tuples, in whole milliseconds. A thread's CPU time is exact. */
  private double busySeconds(Thread thread) {
    if (thread == null) {
      return 0;
    }
    long sharers = tasks.values().stream().filter(task -> task.meter().thread == thread).count();
    return Math.max(0, ManagementFactory.getThreadMXBean().getThreadCpuTime(thread.getId())) / 1e9 / sharers;
  }

  private void close() {
    signing.close();
    counting.close();
    if (roll != null) {
      roll.close();
    }
    if (agent != null) {
      agent.close();
    }
  }
}
