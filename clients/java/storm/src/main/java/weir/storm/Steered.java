package weir.storm;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.IntStream;
import org.apache.storm.scheduler.Cluster;
import org.apache.storm.scheduler.ExecutorDetails;
import org.apache.storm.scheduler.TopologyDetails;
import org.apache.storm.scheduler.WorkerSlot;

/** A topology that follows Weir. Nimbus's thread schedules it, and the {@link Liaison}'s brings its plan. */
final class Steered {
  final String topologyId;
  final String pipeline;

  /** Weir's last answer. */
  volatile Map<String, String> plan = Map.of();

  /** Null until it has been scheduled. */
  volatile Standing standing;

  private final Graph graph;
  private final boolean mayMove;
  private Map<String, String> labels = Map.of();

  /** Its last whole placement. Workers that die go back there, with or without Weir. */
  private Map<String, String> home = Map.of();

  private Long movedAtNanos;

  Steered(TopologyDetails topology, String pipeline) {
    topologyId = topology.getId();
    this.pipeline = pipeline;
    graph = Graph.of(topology.getTopology());
    mayMove = Boolean.TRUE.equals(topology.getConf().get(Weir.MAY_MOVE));
  }

  void schedule(TopologyDetails topology, Cluster cluster) {
    Slots slots = new Slots(cluster, topologyId, labels);
    labels = slots.labels();
    Map<String, String> found = placement(topology, slots);
    if (found.keySet().equals(graph.operators())) {
      home = found;
    }
    Map<String, String> wanted = new HashMap<>(plan);
    wanted.keySet().retainAll(graph.operators());
    String trouble = "";
    if (wanted.isEmpty() && home.isEmpty()) {
      trouble = "it waits for the pipeline `" + pipeline + "` to be applied";
    } else if (!wanted.isEmpty() && !wanted.equals(home)) {
      trouble = move(topology, slots, wanted);
    }
    if (!home.isEmpty() && !cluster.getUnassignedExecutors(topology).isEmpty()) {
      Choice repair = choose(topology, slots, home);
      slots.assign(repair.workers());
      trouble = trouble.isEmpty() ? repair.trouble() : trouble;
    }
    Map<String, String> workers = workers(topology, slots);
    standing =
        new Standing(graph, placement(topology, slots), slots.usableNodes(), workers, trouble, mayMove, movedAtNanos);
  }

  /** All of it or nothing. Returns why not. */
  private String move(TopologyDetails topology, Slots slots, Map<String, String> wanted) {
    List<String> unplaced = graph.operators().stream().filter(name -> !wanted.containsKey(name)).toList();
    if (!unplaced.isEmpty()) {
      return "Weir's plan has no node for " + String.join(", ", unplaced) + "; apply the pipeline again";
    }
    Choice choice = choose(topology, slots, wanted);
    if (choice.trouble().isEmpty()) {
      slots.assign(choice.workers());
      home = wanted;
      movedAtNanos = System.nanoTime();
    }
    return choice.trouble();
  }

  /** The workers that have found a slot, and why the others have not. */
  private record Choice(Map<WorkerSlot, Set<ExecutorDetails>> workers, String trouble) {}

  private Choice choose(TopologyDetails topology, Slots slots, Map<String, String> placement) {
    Map<WorkerSlot, Set<ExecutorDetails>> workers = new HashMap<>();
    List<String> troubles = new ArrayList<>();
    Layout.of(graph, topology.getExecutorToComponent(), placement).forEach((node, executors) ->
        slots.choose(node, executors).ifPresentOrElse(
            slot -> workers.put(slot, executors),
            () -> troubles.add("no supervisor with `" + Weir.NODE + ": " + node + "` has a free slot")));
    return new Choice(workers, String.join("; ", troubles));
  }

  private Map<String, String> placement(TopologyDetails topology, Slots slots) {
    Map<ExecutorDetails, String> nodes = new HashMap<>();
    slots.held().forEach((slot, executors) -> executors.forEach(executor -> nodes.put(executor, slots.node(slot))));
    Map<String, Set<String>> spread = new HashMap<>();
    topology.getExecutorToComponent().forEach((executor, component) ->
        spread.computeIfAbsent(component, absent -> new HashSet<>()).add(nodes.getOrDefault(executor, "")));
    Map<String, String> placement = new HashMap<>();
    spread.forEach((component, own) -> {
      if (graph.operators().contains(component) && own.size() == 1 && !own.contains("")) {
        placement.put(component, own.iterator().next());
      }
    });
    return placement;
  }

  private static Map<String, String> workers(TopologyDetails topology, Slots slots) {
    Map<String, String> workers = new HashMap<>();
    slots.held().forEach((slot, executors) -> {
      List<Integer> tasks = executors.stream()
          .filter(executor -> !Graph.isSystem(topology.getComponentFromExecutor(executor)))
          .flatMap(executor -> IntStream.rangeClosed(executor.getStartTask(), executor.getEndTask()).boxed())
          .toList();
      if (!tasks.isEmpty()) {
        workers.put(Roll.name(slots.node(slot), tasks), slots.node(slot));
      }
    });
    return workers;
  }
}
