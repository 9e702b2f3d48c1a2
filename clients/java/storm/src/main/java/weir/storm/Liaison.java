package weir.storm;

import java.util.Collection;
import java.util.HashMap;
import java.util.Map;
import java.util.Set;
import weir.v1.EngineOuterClass.EngineView;

/** Tells Weir how topologies stand, and brings back their plans. It may wait, so Nimbus never calls it. */
final class Liaison {
  interface Planner {
    Map<String, String> plan(String pipeline, EngineView view) throws Exception;
  }

  interface RollCall {
    Set<String> present(String topologyId) throws Exception;
  }

  /** Until a start has been timed: Storm gives a worker 3 s to end, and a new JVM needs about 10 s. */
  static final double GUESSED_RESTART_SECONDS = 15;

  private record Restart(Long beganAtNanos, double seconds) {}

  private final Planner planner;
  private final RollCall roll;
  private final Map<Steered, Restart> lastRestarts = new HashMap<>();

  Liaison(Planner planner, RollCall roll) {
    this.planner = planner;
    this.roll = roll;
  }

  /** One that fails keeps its plan, and does not keep the others from theirs. */
  void exchange(Collection<Steered> topologies) throws Exception {
    lastRestarts.keySet().retainAll(topologies);
    Exception failure = null;
    for (Steered topology : topologies) {
      try {
        topology.plan = Map.copyOf(planner.plan(topology.pipeline, view(topology)));
      } catch (InterruptedException stopping) {
        throw stopping;
      } catch (Exception error) {
        failure = error;
      }
    }
    if (failure != null) {
      throw failure;
    }
  }

  private EngineView view(Steered topology) throws Exception {
    Standing standing = topology.standing;
    Set<String> present = roll.present(topology.topologyId);
    Restart last = lastRestarts.getOrDefault(topology, new Restart(null, GUESSED_RESTART_SECONDS));
    Long began = standing.movedAtNanos();
    if (began != null && !began.equals(last.beganAtNanos()) && standing.isRunning(present)) {
      last = new Restart(began, (System.nanoTime() - began) / 1e9);
      lastRestarts.put(topology, last);
    }
    return standing.view(present, last.seconds());
  }
}
