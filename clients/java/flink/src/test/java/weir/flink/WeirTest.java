package weir.flink;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Instant;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.runtime.clusterframework.types.ResourceProfile;
import org.apache.flink.runtime.jobgraph.JobVertex;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.junit.jupiter.api.Test;
import weir.common.LatencyHistogram;

class WeirTest {
  private static final String PLACED = "read=edge-1, größe=edge-1,store=cloud-1";

  private static StreamExecutionEnvironment environment(String pipeline, String placement) {
    return new StreamExecutionEnvironment(
        Configuration.fromMap(Map.of("weir.pipeline", pipeline, "weir.placement", placement)));
  }

  private static List<JobVertex> vertices(String pipeline, String placement) {
    return vertices(pipeline, placement, weir -> {});
  }

  private static List<JobVertex> vertices(String pipeline, String placement, Consumer<Weir> more) {
    StreamExecutionEnvironment environment = environment(pipeline, placement);
    Weir weir = Weir.of(environment);
    var read = weir.place("read", environment.fromSequence(1, 9)).filter(number -> number > 1);
    var sized =
        weir.withSlots(slot -> slot.setManagedMemoryMB(64))
            .place("größe", read.map(number -> number + 1));
    weir.sink("store", sized, number -> number, new DiscardingSink<>());
    more.accept(weir);
    return environment.getStreamGraph().getJobGraph().getVerticesSortedTopologicallyFromSources();
  }

  private static ResourceProfile slot(JobVertex vertex) {
    return vertex.getSlotSharingGroup().getResourceProfile();
  }

  private static List<String> stateIds(List<JobVertex> vertices) {
    return vertices.stream()
        .flatMap(vertex -> vertex.getOperatorIDs().stream())
        .map(ids -> ids.getGeneratedOperatorID().toString())
        .toList();
  }

  private static void assertRefused(String cause, Runnable action) {
    String message = assertThrows(IllegalArgumentException.class, action::run).getMessage();
    assertTrue(message.contains(cause), message);
  }

  @Test
  void eachPartIsOneMarkedVertexInASlotThatOnlyItsNodeHas() {
    List<JobVertex> vertices = vertices("p@lyon", PLACED);
    assertEquals(
        List.of(
            "[weir p%40lyon read edge-1",
            "[weir p%40lyon gr%C3%B6%C3%9Fe edge-1", "[weir p%40lyon store cloud-1"),
        vertices.stream().map(own -> own.getOperatorPrettyName().split("]")[0]).toList());
    assertEquals(
        List.of("[weir-edge-1]", "[weir-edge-1]", "[weir-cloud-1]"),
        vertices.stream().map(own -> slot(own).getExtendedResources().keySet() + "").toList());
    assertEquals(
        List.of(0, 64, 0),
        vertices.stream().map(own -> slot(own).getManagedMemory().getMebiBytes()).toList());
  }

  @Test
  void aSavepointFitsUnderAnyPlacementOrNone() {
    List<String> placed = stateIds(vertices("p", PLACED));
    assertEquals(placed, stateIds(vertices("p", "read=a,größe=b,store=b")));
    assertEquals(placed, stateIds(vertices("p", "")));
    assertEquals(placed, stateIds(vertices("", "")));
  }

  @Test
  void aStepKeepsItsOwnUid() {
    StreamExecutionEnvironment environment = environment("p", "read=a");
    var read = Weir.of(environment).place("read", environment.fromSequence(1, 9).uid("old"));
    assertEquals("old", read.getTransformation().getUid());
  }

  @Test
  void badNamesAndPlacementsAreRefusedWithTheirCause() {
    assertRefused("no node for `größe`", () -> vertices("p", "read=a,store=a"));
    assertRefused("has `read`;", () -> vertices("p", "read"));
    assertRefused("has `read=`;", () -> vertices("p", "read="));
    assertRefused("`read` twice", () -> vertices("p", "read=a,read=b"));
    assertRefused("weir.pipeline is not", () -> vertices("", PLACED));
    var step = environment("", "").fromSequence(1, 9);
    assertRefused("called `read`", () -> vertices("p", "", weir -> weir.place("read", step)));
    assertRefused("`a b` cannot", () -> vertices("p", "", weir -> weir.place("a b", step)));
  }

  @Test
  void agesAreReportedAsBoundsAndCounts() {
    Instant now = Instant.ofEpochSecond(1_800_000_000, 2_100_000);
    LatencyHistogram ages = new LatencyHistogram();
    assertEquals("", LatencyProbe.describe(ages));
    for (long birth : new long[] {1_800_000_000_002L, 1_800_000_000_002L, Long.MAX_VALUE}) {
      ages.record(LatencyProbe.ageMicros(birth, now));
    }
    assertEquals("1:1,100:2", LatencyProbe.describe(ages));
    assertEquals(Long.MAX_VALUE, LatencyProbe.ageMicros(Long.MIN_VALUE, now));
  }
}
