package weir.storm;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.Stream;
import org.apache.storm.spout.SpoutOutputCollector;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.OutputFieldsDeclarer;
import org.apache.storm.topology.OutputFieldsGetter;
import org.apache.storm.topology.base.BaseRichSpout;
import org.apache.storm.tuple.Fields;
import org.junit.jupiter.api.Test;

class PrioritySpoutTest {
  /** Emits words whose first letter is their priority, and a failed one again. */
  @SuppressWarnings("serial")
  private static final class Words extends BaseRichSpout {
    final ArrayDeque<Object> unread = new ArrayDeque<>();
    final List<Object> acked = new ArrayList<>();
    SpoutOutputCollector collector;

    @Override
    public void open(Map<String, Object> conf, TopologyContext context, SpoutOutputCollector collector) {
      this.collector = collector;
      Weir.reportBacklog(context, unread::size);
    }

    @Override
    public void nextTuple() {
      if (!unread.isEmpty()) {
        collector.emit(List.of(unread.peek()), unread.remove());
      }
    }

    @Override
    public void ack(Object word) {
      acked.add(word);
    }

    @Override
    public void fail(Object word) {
      unread.add(word);
    }

    @Override
    public void declareOutputFields(OutputFieldsDeclarer declarer) {
      declarer.declare(new Fields("word"));
    }
  }

  private final Words words = new Words();
  private final List<Object> emitted = new ArrayList<>();
  private final List<Long> stamps = new ArrayList<>();
  private final Meter meter = new Meter("read", Graph.of(Fixtures.topology()), () -> values -> 0);
  private final PrioritySpout spout = new PrioritySpout(words, values ->
      Map.of('h', Priority.HIGH, 'l', Priority.LOW).get(values.get(0).toString().charAt(0)));

  private void open(String... unread) {
    TopologyContext context = Fixtures.context(new AtomicBoolean());
    context.setTaskData(Meter.KEY, meter);
    words.unread.addAll(List.of(unread));
    spout.open(Map.of(), context, new SpoutOutputCollector(null) {
      @Override
      public List<Integer> emit(String stream, List<Object> values, Object messageId) {
        assertEquals(values.get(0), messageId);
        emitted.add(values.get(0));
        stamps.add((Long) values.get(1));
        return List.of();
      }
    });
  }

  private String turns(int count) {
    for (int turn = 0; turn < count; turn++) {
      spout.nextTuple();
    }
    return emitted.toString();
  }

  @Test
  void urgentTuplesGoFirstWithTheirStampsAndEachPriorityKeepsItsOrder() {
    spout.bornAt(values -> 1_800_000_000_000_000L);
    open("l1", "m1", "h1", "l2", "h2");
    assertEquals("[h1, h2, m1, l1, l2]", turns(9));
    assertEquals("[HIGH, HIGH, MEDIUM, LOW, LOW]", stamps.stream().map(Stamp::priority).toList().toString());
    assertEquals(1_800_000_000_000_000L, Stamp.bornMicros(stamps.get(4)));
    OutputFieldsGetter declared = new OutputFieldsGetter();
    spout.declareOutputFields(declared);
    assertEquals(List.of("word", Stamp.FIELD), declared.getFieldsDeclaration().get("default").get_output_fields());
  }

  @Test
  void itReadsNoFurtherAheadThanItMayAndCountsAllThatWaits() {
    spout.readingAhead(3);
    open("l1", "l2", "l3", "l4", "h1", "l5");
    assertEquals("[l1]", turns(1));
    assertEquals(3, words.unread.size());
    assertEquals(5, meter.read(0).getBacklogEvents());
    assertEquals("[l1, l2, h1, l3, l4, l5]", turns(9));
    assertThrows(IllegalArgumentException.class, () -> spout.readingAhead(0));
  }

  @Test
  void aBurstBeyondItsCapacityIsPassedOnAndNothingIsLost() {
    spout.readingAhead(2);
    open();
    Stream.of("l1", "l2", "l3", "l4", "h1").forEach(word -> words.collector.emit(List.of(word), word));
    assertEquals(2, meter.read(0).getBacklogEvents());
    assertEquals("[l1, l2, l3, h1, l4]", turns(9));
  }

  @Test
  void acksAndFailuresReachTheWrappedSpout() {
    open("h1", "l1");
    turns(2);
    spout.ack("l1");
    spout.fail("h1");
    assertEquals("[h1, l1, h1]", turns(2));
    assertEquals(List.of("l1"), words.acked);
  }

  @Test
  void noLaneIsStarved() {
    Lanes<Priority> lanes = new Lanes<>(300);
    for (Priority priority : Priority.values()) {
      Collections.nCopies(100, priority).forEach(event -> lanes.add(event, event, 0));
    }
    List<Priority> served = Stream.generate(() -> lanes.poll(0)).limit(100).toList();
    assertEquals(List.of(85, 10, 5), Stream.of(Priority.values()).map(own -> Collections.frequency(served, own)).toList());
  }

  @Test
  void inMicroBatchesATuplePassesOnlyOthersOfItsBatch() {
    spout.inMicroBatches(3);
    open("l1", "l2", "h1", "m1", "h2", "h3");
    assertEquals("[h1, l1, l2, h2, h3, m1]", turns(9));
  }

  @Test
  void anUnfilledBatchGoesAfterASecond() {
    MicroBatches<String> batches = new MicroBatches<>(10);
    batches.add("l1", Priority.LOW, 5);
    batches.add("h1", Priority.HIGH, 900);
    assertNull(batches.poll(4 + MicroBatches.LONGEST_WAIT_NANOS));
    assertEquals("h1", batches.poll(5 + MicroBatches.LONGEST_WAIT_NANOS));
    assertEquals("l1", batches.poll(5 + MicroBatches.LONGEST_WAIT_NANOS));
  }
}
