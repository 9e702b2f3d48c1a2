package weir.storm;

import java.util.Comparator;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.SortedMap;
import java.util.TreeMap;
import org.apache.storm.scheduler.ExecutorDetails;

/** Divides a topology's executors into workers, one for each node. */
final class Layout {
  private Layout() {}

  /**
   * By node. {@code placement} must have every operator. Storm's own executors go with the spouts:
   * acks end there anyway, and spouts never move, so a move restarts no third worker.
   */
  static SortedMap<String, Set<ExecutorDetails>> of(
      Graph graph, Map<ExecutorDetails, String> components, Map<String, String> placement) {
    Set<String> anchors = graph.spouts().isEmpty() ? graph.operators() : graph.spouts();
    List<String> homes = anchors.stream().map(placement::get).distinct().sorted().toList();
    List<ExecutorDetails> executors =
        components.keySet().stream().sorted(Comparator.comparingInt(ExecutorDetails::getStartTask)).toList();
    SortedMap<String, Set<ExecutorDetails>> workers = new TreeMap<>();
    int turn = 0;
    for (ExecutorDetails executor : executors) {
      String component = components.get(executor);
      String node = Graph.isSystem(component) ? homes.get(turn++ % homes.size()) : placement.get(component);
      workers.computeIfAbsent(node, absent -> new HashSet<>()).add(executor);
    }
    return workers;
  }
}
