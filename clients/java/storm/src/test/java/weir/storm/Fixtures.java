package weir.storm;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.storm.generated.StormTopology;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.testing.TestWordCounter;
import org.apache.storm.testing.TestWordSpout;
import org.apache.storm.topology.TopologyBuilder;

final class Fixtures {
  private Fixtures() {}

  /** read, then count, then store. */
  static StormTopology topology() {
    TopologyBuilder builder = new TopologyBuilder();
    builder.setSpout("read", new TestWordSpout());
    builder.setBolt("count", new TestWordCounter(), 2).shuffleGrouping("read");
    builder.setBolt("store", new TestWordCounter()).shuffleGrouping("count");
    return builder.createTopology();
  }

  static TopologyContext context(AtomicBoolean isPrepared) {
    return new TopologyContext(topology(), Map.of(), Map.of(1, "read"), Map.of(), Map.of(), Map.of(), "words-1", "", "",
        1, 6700, List.of(1), Map.of(), Map.of(), new HashMap<>(), new HashMap<>(), isPrepared, null);
  }
}
