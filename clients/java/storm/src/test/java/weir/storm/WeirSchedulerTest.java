package weir.storm;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import org.apache.storm.daemon.nimbus.Nimbus;
import org.apache.storm.metric.StormMetricsRegistry;
import org.apache.storm.scheduler.Cluster;
import org.apache.storm.scheduler.ExecutorDetails;
import org.apache.storm.scheduler.SupervisorDetails;
import org.apache.storm.scheduler.Topologies;
import org.apache.storm.scheduler.TopologyDetails;
import org.apache.storm.scheduler.WorkerSlot;
import org.apache.storm.scheduler.resource.normalization.ResourceMetrics;
import org.apache.storm.utils.Utils;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import weir.v1.EngineOuterClass.EngineView;

/** Against Storm's own {@link Cluster}, made anew for each round as Nimbus makes it. */
class WeirSchedulerTest {
  private static final Map<String, Object> DEFAULTS = Utils.readDefaultConfig();
  private static final Map<String, String> IN_CLOUD = Map.of("read", "edge", "count", "cloud", "store", "cloud");
  private static final Map<String, String> BETWEEN = Map.of("read", "edge", "count", "fog", "store", "cloud");
  private static final String IN_CLOUD_WORKERS = "{cloud:1=[count, store], edge:1=[__acker, read]}";

  private final Map<String, SupervisorDetails> supervisors = new HashMap<>();
  private final Map<String, TopologyDetails> topologies = new HashMap<>();
  private final Set<String> present = new TreeSet<>();
  private WeirScheduler scheduler = new WeirScheduler();
  private Cluster cluster;
  private Map<String, String> plan = Map.of();
  private EngineView view;

  private final Liaison liaison = new Liaison((pipeline, told) -> {
    view = told;
    if (plan == null) {
      throw new IOException("Weir is away");
    }
    return plan;
  }, topologyId -> present);

  @BeforeEach
  void startCluster() {
    List.of("edge", "fog", "cloud").forEach(node -> supervise(node, List.of(1, 2)));
    submit("words-1", "words");
  }

  private void supervise(String node, List<Integer> ports) {
    supervisors.put(node, new SupervisorDetails(node, "127.0.0.1", Map.of(Weir.NODE, node), ports));
  }

  private void submit(String id, String pipeline) {
    Map<String, Object> conf = new HashMap<>(DEFAULTS);
    if (pipeline != null) {
      Weir.allowMoves(conf);
      Weir.steer(conf, pipeline);
    }
    submitWith(id, conf);
  }

  private void submitWith(String id, Map<String, Object> conf) {
    Map<ExecutorDetails, String> executors = Map.of(
        new ExecutorDetails(1, 1), "__acker",
        new ExecutorDetails(2, 3), "count",
        new ExecutorDetails(4, 5), "count",
        new ExecutorDetails(6, 6), "read",
        new ExecutorDetails(7, 7), "store");
    topologies.put(id, new TopologyDetails(id, conf, Fixtures.topology(), 4, executors, topologies.size(), "owner"));
  }

  private void schedule() {
    Topologies all = new Topologies(topologies);
    cluster = new Cluster(new Nimbus.StandaloneINimbus(), new ResourceMetrics(new StormMetricsRegistry()), supervisors,
        cluster == null ? Map.of() : cluster.getAssignments(), all, DEFAULTS);
    scheduler.schedule(all, cluster);
  }

  private void follow(Map<String, String> next) throws Exception {
    plan = next;
    schedule();
    liaison.exchange(scheduler.steered());
    schedule();
    liaison.exchange(scheduler.steered());
  }

  private String workers(String id) {
    Map<String, Set<String>> workers = new TreeMap<>();
    if (cluster.getAssignmentById(id) != null) {
      cluster.getAssignmentById(id).getExecutorToSlot().forEach((executor, slot) -> workers
          .computeIfAbsent(slot.getId(), absent -> new TreeSet<>())
          .add(topologies.get(id).getComponentFromExecutor(executor)));
    }
    return workers.toString();
  }

  @Test
  void aTopologyWaitsForItsFirstPlanAndTellsItsGraph() throws Exception {
    follow(Map.of());
    assertEquals("{}", workers("words-1"));
    assertEquals(List.of("count", "read", "store"), view.getOperatorsList());
    assertEquals(List.of("count>store", "read>count"),
        view.getStreamsList().stream().map(stream -> stream.getFrom() + ">" + stream.getTo()).toList());
    assertEquals(List.of("cloud", "edge", "fog"), view.getNodesList());
    assertFalse(view.getRunning());
    assertEquals("Weir: it waits for the pipeline `words` to be applied", cluster.getStatus("words-1"));
  }

  @Test
  void aTopologyIsPlacedButCannotMoveUnlessItAllowsThat() throws Exception {
    follow(Map.of());
    assertEquals("", view.getAbilities().getCannotMove());

    topologies.clear();
    Map<String, Object> conf = new HashMap<>(DEFAULTS);
    Weir.steer(conf, "words");
    submitWith("words-2", conf);
    follow(IN_CLOUD);
    assertEquals(IN_CLOUD_WORKERS, workers("words-2"));
    assertTrue(view.getAbilities().getCannotMove().contains("Weir.allowMoves(conf)"));
  }

  @Test
  void aMoveLeavesOtherWorkersAloneAndAckersWithTheSpout() throws Exception {
    follow(IN_CLOUD);
    assertEquals(IN_CLOUD_WORKERS, workers("words-1"));
    follow(BETWEEN);
    assertEquals("{cloud:1=[store], edge:1=[__acker, read], fog:1=[count]}", workers("words-1"));
    assertEquals(BETWEEN, view.getPlacementMap());
    assertTrue(cluster.getUnassignedExecutors(topologies.get("words-1")).isEmpty());
  }

  @Test
  void itRunsOnlyOnceEachNewWorkerHasSignedAndThenKnowsItsPause() throws Exception {
    present.addAll(List.of(Roll.name("edge", List.of(6)), Roll.name("cloud", List.of(7, 5, 4, 3, 2))));
    follow(BETWEEN);
    assertFalse(view.getRunning());
    assertTrue(view.getError().startsWith("its worker on cloud and fog is not at work"), view.getError());
    assertEquals(Liaison.GUESSED_RESTART_SECONDS, view.getAbilities().getRestartSeconds());

    present.addAll(List.of(Roll.name("fog", List.of(2, 3, 4, 5)), Roll.name("cloud", List.of(7))));
    follow(BETWEEN);
    double pause = view.getAbilities().getRestartSeconds();
    assertTrue(view.getRunning());
    assertEquals("", view.getError());
    assertNotEquals(Liaison.GUESSED_RESTART_SECONDS, pause);
    follow(BETWEEN);
    assertEquals(pause, view.getAbilities().getRestartSeconds());
  }

  @Test
  void aPlanThatCannotBeMetChangesNothing() throws Exception {
    follow(IN_CLOUD);
    supervise("fog", List.of());
    follow(BETWEEN);
    assertEquals(IN_CLOUD_WORKERS, workers("words-1"));
    assertEquals("no supervisor with `weir.node: fog` has a free slot", view.getError());
    assertEquals(List.of("cloud", "edge"), view.getNodesList());

    follow(Map.of("read", "cloud", "store", "cloud"));
    assertEquals(IN_CLOUD_WORKERS, workers("words-1"));
    assertEquals("Weir's plan has no node for count; apply the pipeline again", view.getError());
  }

  @Test
  void withWeirAwayARestartedNimbusKeepsTheAssignmentAndRepairsIt() throws Exception {
    follow(IN_CLOUD);
    scheduler = new WeirScheduler();
    assertThrows(IOException.class, () -> follow(null));
    assertEquals(IN_CLOUD_WORKERS, workers("words-1"));

    // As Nimbus does with a worker that has timed out.
    cluster.freeSlot(new WorkerSlot("cloud", 1));
    supervise("cloud", List.of(2));
    schedule();
    assertEquals("{cloud:2=[count, store], edge:1=[__acker, read]}", workers("words-1"));
  }

  @Test
  void aLostNodesOperatorsWaitForItAndAnAbsentSupervisorsWorkerRunsOn() throws Exception {
    follow(IN_CLOUD);
    supervisors.remove("cloud");
    follow(IN_CLOUD);
    assertEquals(IN_CLOUD, view.getPlacementMap());

    cluster.freeSlot(new WorkerSlot("cloud", 1));
    follow(IN_CLOUD);
    assertEquals("{edge:1=[__acker, read]}", workers("words-1"));
    assertEquals("no supervisor with `weir.node: cloud` has a free slot", view.getError());
    supervise("cloud", List.of(1));
    schedule();
    assertEquals(IN_CLOUD_WORKERS, workers("words-1"));
  }

  @Test
  void otherTopologiesGetTheDefaultSchedulerAndOnlyFreeSlots() throws Exception {
    follow(IN_CLOUD);
    submit("plain-2", null);
    submit("waiting-3", "waiting");
    schedule();
    assertEquals(IN_CLOUD_WORKERS, workers("words-1"));
    assertEquals("{}", workers("waiting-3"));
    assertEquals(Set.of("edge:2", "fog:1", "fog:2", "cloud:2"),
        Set.copyOf(cluster.getUsedSlotsByTopologyId("plain-2").stream().map(WorkerSlot::getId).toList()));
  }

  @Test
  void aPipelineBelongsToItsOldestTopology() throws Exception {
    submit("again-2", "words");
    follow(IN_CLOUD);
    assertEquals(IN_CLOUD_WORKERS, workers("words-1"));
    assertEquals("{}", workers("again-2"));
    assertEquals("Weir: the pipeline `words` belongs to words-1", cluster.getStatus("again-2"));
  }

  @Test
  void nimbusDoesNotStartWithoutASocket() {
    var refusal = assertThrows(IllegalArgumentException.class, () -> scheduler.prepare(DEFAULTS, null));
    assertTrue(refusal.getMessage().contains("weir.socket"));
  }
}
