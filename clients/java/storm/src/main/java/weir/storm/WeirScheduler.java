package weir.storm;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.apache.storm.DaemonConfig;
import org.apache.storm.metric.StormMetricsRegistry;
import org.apache.storm.scheduler.Cluster;
import org.apache.storm.scheduler.DefaultScheduler;
import org.apache.storm.scheduler.IScheduler;
import org.apache.storm.scheduler.Topologies;
import org.apache.storm.scheduler.TopologyDetails;
import org.apache.storm.utils.ObjectReader;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * For {@code storm.scheduler}. It places the topologies of {@link Weir#steer} by the plan that it last
 * got, and leaves the others to Storm's default scheduler.
 */
public final class WeirScheduler implements IScheduler {
  private static final Logger LOG = LoggerFactory.getLogger(WeirScheduler.class);

  /** Besides two of Nimbus's periods. */
  private static final long LEADERSHIP_SECONDS = 20;

  /** By pipeline. */
  private volatile Map<String, Steered> steered = Map.of();

  private volatile long scheduledAtNanos;
  private Agent agent;
  private Roll roll;
  private Chore chore;

  /** Nimbus makes it. */
  public WeirScheduler() {}

  @Override
  public void prepare(Map<String, Object> conf, StormMetricsRegistry metrics) {
    if (!(conf.get(Weir.SOCKET) instanceof String socket) || !socket.startsWith("/")) {
      throw new IllegalArgumentException(
          "storm.yaml needs `" + Weir.SOCKET + "`: the whole path of the --engine-socket of this machine's agent");
    }
    agent = new Agent(Path.of(socket));
    roll = new Roll(conf);
    Liaison liaison = new Liaison(agent::plan, roll::present);
    long period = ObjectReader.getInt(conf.get(DaemonConfig.NIMBUS_MONITOR_FREQ_SECS));
    long freshNanos = TimeUnit.SECONDS.toNanos(LEADERSHIP_SECONDS + 2 * period);
    chore = new Chore("weir-liaison", () -> {
      // A Nimbus that has lost the lead is asked to schedule no more, and must not go on telling what was.
      if (System.nanoTime() - scheduledAtNanos < freshNanos) {
        liaison.exchange(steered());
      }
    });
  }

  Collection<Steered> steered() {
    return steered.values();
  }

  @Override
  public void schedule(Topologies topologies, Cluster cluster) {
    List<TopologyDetails> oldestFirst = new ArrayList<>(topologies.getTopologies());
    oldestFirst.sort(Comparator.comparingInt(TopologyDetails::getLaunchTime).thenComparing(TopologyDetails::getId));
    Map<String, Steered> next = new HashMap<>();
    for (TopologyDetails topology : oldestFirst) {
      if (isSteered(topology)) {
        String status = scheduleSteered(topology, cluster, next);
        // Storm logs every status that is set.
        if (!status.equals(cluster.getStatus(topology.getId()))) {
          cluster.setStatus(topology, status);
        }
      }
    }
    steered = next;
    scheduledAtNanos = System.nanoTime();
    scheduleOthers(topologies, cluster);
  }

  private static boolean isSteered(TopologyDetails topology) {
    return topology.getConf().get(Weir.PIPELINE) != null;
  }

  private String scheduleSteered(TopologyDetails topology, Cluster cluster, Map<String, Steered> next) {
    String pipeline = topology.getConf().get(Weir.PIPELINE).toString();
    if (next.containsKey(pipeline)) {
      return "Weir: the pipeline `" + pipeline + "` belongs to " + next.get(pipeline).topologyId;
    }
    try {
      Steered known = steered.get(pipeline);
      Steered own = known != null && known.topologyId.equals(topology.getId()) ? known : new Steered(topology, pipeline);
      own.schedule(topology, cluster);
      next.put(pipeline, own);
      return own.standing.trouble().isEmpty() ? "Placed by Weir" : "Weir: " + own.standing.trouble();
    } catch (RuntimeException failure) {
      // Nimbus halts when its scheduler throws.
      LOG.error("cannot schedule {}", topology.getId(), failure);
      return "Weir: cannot schedule it: " + failure;
    }
  }

  /** The default scheduler takes its work from the cluster, so it gets a copy that hides Weir's topologies. */
  private static void scheduleOthers(Topologies topologies, Cluster cluster) {
    if (cluster.needsSchedulingTopologies().stream().allMatch(WeirScheduler::isSteered)) {
      return;
    }
    Cluster others = new Cluster(cluster) {
      @Override
      public List<TopologyDetails> needsSchedulingTopologies() {
        return super.needsSchedulingTopologies().stream().filter(topology -> !isSteered(topology)).toList();
      }
    };
    DefaultScheduler.defaultSchedule(topologies, others);
    cluster.updateFrom(others);
  }

  @Override
  public Map<String, Map<String, Double>> config() {
    return Map.of();
  }

  @Override
  public void cleanup() {
    if (chore != null) {
      chore.close();
      roll.close();
      agent.close();
    }
  }
}
