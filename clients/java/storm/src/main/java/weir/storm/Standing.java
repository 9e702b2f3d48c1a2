package weir.storm;

import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.SortedSet;
import weir.v1.EngineOuterClass.EngineAbilities;
import weir.v1.EngineOuterClass.EngineView;
import weir.v1.ScenarioOuterClass.Stream;

/**
 * A topology as one round of scheduling has left it.
 *
 * @param placement the operators whose executors are all assigned, and to one node
 * @param nodes where it has a slot, or could get one
 * @param workers the node of each assigned worker, by its name on the {@link Roll}
 * @param trouble why it is not assigned as it should be, or empty
 * @param mayMove whether it has called {@link Weir#allowMoves}
 * @param movedAtNanos when it was last given another placement; null if not by this Nimbus
 */
record Standing(
    Graph graph,
    Map<String, String> placement,
    SortedSet<String> nodes,
    Map<String, String> workers,
    String trouble,
    boolean mayMove,
    Long movedAtNanos) {

  /** Any bolt may keep state in a field, and only its author knows. */
  private static final String WOULD_FORGET = "a move restarts Storm's workers, which lose what they have in memory;"
      + " if the topology can bear that, submit it with `Weir.allowMoves(conf)`";

  boolean isRunning(Set<String> present) {
    return placement.keySet().equals(graph.operators()) && present.containsAll(workers.keySet());
  }

  /** {@code present} are the workers on the roll. */
  EngineView view(Set<String> present, double restartSeconds) {
    List<String> awaited = workers.keySet().stream()
        .filter(name -> !present.contains(name))
        .map(workers::get)
        .distinct()
        .sorted()
        .toList();
    String absence = "its worker on " + String.join(" and ", awaited)
        + " is not at work: it is starting, fails to start, or lacks that -D" + Weir.NODE;
    EngineView.Builder view = EngineView.newBuilder()
        .addAllOperators(graph.operators())
        .putAllPlacement(placement)
        .setRunning(isRunning(present))
        .addAllNodes(nodes)
        .setAbilities(EngineAbilities.newBuilder()
            .setCannotMove(mayMove ? "" : WOULD_FORGET)
            .setRestartSeconds(restartSeconds))
        .setError(trouble.isEmpty() && !awaited.isEmpty() ? absence : trouble);
    graph.streams().forEach(edge -> view.addStreams(Stream.newBuilder().setFrom(edge.from()).setTo(edge.to())));
    return view.build();
  }
}
