package weir.storm;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.BooleanSupplier;
import org.apache.storm.Config;
import org.junit.jupiter.api.Test;
import weir.v1.EngineOuterClass.TaskCounters;
import weir.v1.Monitor.PriorityLatency;

class MeterTest {
  private static final long HOUR_MICROS = 3_600_000_000L;

  private static Meter meter(String operator) {
    return new Meter(operator, Graph.of(Fixtures.topology()), () -> values -> ((String) values.get(0)).length());
  }

  @Test
  void onlyASinkReportsLatencyAndByPriority() {
    Meter count = meter("count");
    Meter store = meter("store");
    for (Meter meter : List.of(count, store)) {
      meter.executed(List.of("a"), Stamp.of(Stamp.nowMicros(), Priority.HIGH));
      meter.executed(List.of("a"), Stamp.of(Stamp.nowMicros() - HOUR_MICROS, Priority.LOW));
      meter.executed(List.of("a"), "no stamp");
      meter.executed(List.of("a"), null);
    }
    assertEquals(List.of(), count.read(0).getLatenciesList());
    List<PriorityLatency> lanes = store.read(0).getLatenciesList();
    assertEquals("[PRIORITY_HIGH, PRIORITY_LOW]", lanes.stream().map(PriorityLatency::getPriority).toList().toString());
    assertEquals(List.of(1L), lanes.get(0).getHistogram().getCountsList());
    assertEquals(HOUR_MICROS, lanes.get(1).getHistogram().getUpperBoundsMicros(0), 0.05 * HOUR_MICROS);
    assertEquals(4, store.read(0).getEventsIn());
  }

  @Test
  void everyTupleIsCountedThoughFewAreMeasured() {
    Meter read = meter("read");
    for (int event = 0; event < 1000; event++) {
      read.emitted(List.of("seven b"));
    }
    TaskCounters counters = read.read(0);
    assertEquals(List.of(1000L, 1000L, 7000L),
        List.of(counters.getEventsIn(), counters.getEventsOut(), counters.getBytesOut()));
  }

  @Test
  void aTupleThatCannotBeSerializedDoesNotFailItsTask() {
    Meter count = meter("count");
    count.emitted(List.of(new Object()));
    assertEquals(1, count.read(0).getEventsOut());
  }

  @Test
  void aTaskIsNotReadyUntilStormHasPreparedIt() {
    AtomicBoolean flag = new AtomicBoolean();
    BooleanSupplier isPrepared = WeirHook.isPrepared(Fixtures.context(flag));
    assertFalse(isPrepared.getAsBoolean());
    flag.set(true);
    assertTrue(isPrepared.getAsBoolean());
  }

  @Test
  void steeringKeepsATopologysOwnHooksAndOptions() {
    Map<String, Object> conf = new HashMap<>(Map.of(
        Config.TOPOLOGY_WORKER_CHILDOPTS, "-Xmx1g -ea", Config.TOPOLOGY_AUTO_TASK_HOOKS, List.of("own.Hook")));
    assertThrows(IllegalArgumentException.class, () -> Weir.steer(conf, "two words"));
    Weir.steer(conf, "words@site-1");
    assertEquals(List.of("-Xmx1g", "-ea", "-Dweir.pipeline=words@site-1"), conf.get(Config.TOPOLOGY_WORKER_CHILDOPTS));
    assertEquals(List.of("own.Hook", "weir.storm.WeirHook"), conf.get(Config.TOPOLOGY_AUTO_TASK_HOOKS));
    assertThrows(IllegalArgumentException.class, () -> Weir.steer(conf, "others"));
  }
}
