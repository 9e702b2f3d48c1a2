package weir.storm;

import java.util.Comparator;
import java.util.SortedSet;
import java.util.TreeSet;
import org.apache.storm.generated.StormTopology;

/** A topology's own components and the streams between them. */
record Graph(SortedSet<String> spouts, SortedSet<String> operators, SortedSet<Edge> streams) {
  record Edge(String from, String to) {}

  /** Storm's own components and streams: ackers, ticks, metrics, checkpoints and coordinators. */
  static boolean isSystem(String id) {
    return id.startsWith("__") || id.startsWith("$");
  }

  static Graph of(StormTopology topology) {
    SortedSet<String> spouts = new TreeSet<>(topology.get_spouts().keySet());
    spouts.removeIf(Graph::isSystem);
    SortedSet<String> operators = new TreeSet<>(spouts);
    operators.addAll(topology.get_bolts().keySet());
    operators.removeIf(Graph::isSystem);
    SortedSet<Edge> streams = new TreeSet<>(Comparator.comparing(Edge::from).thenComparing(Edge::to));
    topology.get_bolts().forEach((name, bolt) -> {
      for (var input : bolt.get_common().get_inputs().keySet()) {
        if (!isSystem(name) && !isSystem(input.get_componentId()) && !isSystem(input.get_streamId())) {
          streams.add(new Edge(input.get_componentId(), name));
        }
      }
    });
    return new Graph(spouts, operators, streams);
  }

  boolean isSink(String operator) {
    return streams.stream().noneMatch(stream -> stream.from().equals(operator));
  }
}
