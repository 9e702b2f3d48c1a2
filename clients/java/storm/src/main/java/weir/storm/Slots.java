package weir.storm;

import java.util.Collection;
import java.util.Comparator;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.SortedSet;
import java.util.TreeSet;
import org.apache.storm.scheduler.Cluster;
import org.apache.storm.scheduler.ExecutorDetails;
import org.apache.storm.scheduler.SchedulerAssignment;
import org.apache.storm.scheduler.WorkerSlot;

/** A cluster's slots by Weir's nodes, as one topology may use them. */
final class Slots {
  private final Cluster cluster;
  private final String topologyId;
  private final Map<String, String> nodeBySupervisor;

  /** {@code labels} are from the last round: a supervisor that restarts is unlisted while its workers run on. */
  Slots(Cluster cluster, String topologyId, Map<String, String> labels) {
    this.cluster = cluster;
    this.topologyId = topologyId;
    nodeBySupervisor = new HashMap<>(labels);
    nodeBySupervisor.keySet().retainAll(held().keySet().stream().map(WorkerSlot::getNodeId).toList());
    cluster.getSupervisors().forEach((id, supervisor) -> {
      if (supervisor.getSchedulerMeta() instanceof Map<?, ?> meta && meta.get(Weir.NODE) instanceof String node) {
        nodeBySupervisor.put(id, node);
      }
    });
  }

  Map<String, String> labels() {
    return nodeBySupervisor;
  }

  /** Empty if its supervisor names none. */
  String node(WorkerSlot slot) {
    return nodeBySupervisor.getOrDefault(slot.getNodeId(), "");
  }

  /** A copy. Nimbus has left out the executors that it takes for dead. */
  Map<WorkerSlot, Set<ExecutorDetails>> held() {
    SchedulerAssignment assignment = cluster.getAssignmentById(topologyId);
    Map<WorkerSlot, Set<ExecutorDetails>> held = new HashMap<>();
    if (assignment != null) {
      assignment.getExecutorToSlot().forEach(
          (executor, slot) -> held.computeIfAbsent(slot, absent -> new HashSet<>()).add(executor));
    }
    return held;
  }

  SortedSet<String> usableNodes() {
    SortedSet<String> nodes = new TreeSet<>();
    held().keySet().forEach(slot -> nodes.add(node(slot)));
    cluster.getAvailableSlots().forEach(slot -> nodes.add(node(slot)));
    nodes.remove("");
    return nodes;
  }

  /** The slot that has just these executors, or else one of the topology's own, or else a free one. */
  Optional<WorkerSlot> choose(String node, Set<ExecutorDetails> executors) {
    Map<WorkerSlot, Set<ExecutorDetails>> held = held();
    Collection<WorkerSlot> assignable = cluster.getAssignableSlots();
    // In its own slot, a worker ends before the next starts, so a spout never runs twice.
    return first(node, held.keySet().stream().filter(slot -> held.get(slot).equals(executors)).toList())
        .or(() -> first(node, held.keySet().stream().filter(assignable::contains).toList()))
        .or(() -> first(node, cluster.getAvailableSlots()));
  }

  private Optional<WorkerSlot> first(String node, Collection<WorkerSlot> slots) {
    return slots.stream()
        .filter(slot -> node(slot).equals(node))
        .min(Comparator.comparing(WorkerSlot::getNodeId).thenComparingInt(WorkerSlot::getPort));
  }

  /** Makes this the topology's whole assignment. A worker that is the same is not touched. */
  void assign(Map<WorkerSlot, Set<ExecutorDetails>> wanted) {
    Map<WorkerSlot, Set<ExecutorDetails>> held = held();
    held.forEach((slot, executors) -> {
      if (!executors.equals(wanted.get(slot))) {
        cluster.freeSlot(slot);
      }
    });
    wanted.forEach((slot, executors) -> {
      if (!executors.equals(held.get(slot))) {
        cluster.assign(slot, topologyId, executors);
      }
    });
  }
}
