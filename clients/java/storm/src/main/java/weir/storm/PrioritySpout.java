package weir.storm;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.storm.spout.ISpoutOutputCollector;
import org.apache.storm.spout.SpoutOutputCollector;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.IRichSpout;
import org.apache.storm.topology.OutputFieldsDeclarer;
import org.apache.storm.topology.OutputFieldsGetter;
import org.apache.storm.tuple.Fields;

/**
 * Wraps a spout: reads ahead of it, emits urgent tuples first, and adds a {@link Stamp} to each as its
 * last field. Storm's own queues are FIFO, so keep them short with {@code topology.max.spout.pending}.
 * Acks and failures go to the wrapped spout, whose {@code emit} returns no task ids.
 */
public final class PrioritySpout implements IRichSpout {
  /** Null counts as medium. */
  public interface Rule extends Serializable {
    Priority priority(List<Object> values);
  }

  /** When an event happened, in microseconds since 1970. */
  public interface Birth extends Serializable {
    long micros(List<Object> values);
  }

  private static final long serialVersionUID = 1;
  private static final int DEFAULT_CAPACITY = 10_000;

  /** Acks wait while the spout reads, since one thread does both. */
  private static final int MOST_READS_AT_ONCE = 256;

  /** {@code task} is null unless it is emitted directly. */
  private record Held(Integer task, String stream, List<Object> values, Object messageId) {}

  private final IRichSpout source;
  private final Rule rule;
  private Birth birth = values -> Stamp.nowMicros();
  private int capacity = DEFAULT_CAPACITY;
  private boolean isBatched;

  private transient SpoutOutputCollector collector;
  private transient Waiting<Held> waiting;
  private transient long read;
  private transient volatile int backlog;

  public PrioritySpout(IRichSpout source, Rule rule) {
    this.source = Objects.requireNonNull(source, "source");
    this.rule = Objects.requireNonNull(rule, "rule");
  }

  /** Without it, latency counts from when a tuple is read, and leaves out its wait at the source. */
  public PrioritySpout bornAt(Birth birth) {
    this.birth = Objects.requireNonNull(birth, "birth");
    return this;
  }

  /** How many tuples it may hold, and so how many an urgent one can pass. The default is 10,000. */
  public PrioritySpout readingAhead(int tuples) {
    return holding(tuples, 1_000_000, false);
  }

  /** As in the thesis, it sorts only within batches. One that is not full goes after a second. */
  public PrioritySpout inMicroBatches(int size) {
    return holding(size, 1000, true);
  }

  private PrioritySpout holding(int tuples, int most, boolean inBatches) {
    if (tuples < 1 || tuples > most) {
      throw new IllegalArgumentException("the number of tuples must be from 1 to " + most + ", not " + tuples);
    }
    capacity = tuples;
    isBatched = inBatches;
    return this;
  }

  @Override
  public void open(Map<String, Object> conf, TopologyContext context, SpoutOutputCollector collector) {
    this.collector = collector;
    waiting = isBatched ? new MicroBatches<>(capacity) : new Lanes<>(capacity);
    Weir.reportBacklog(context, () -> backlog);
    source.open(conf, context, new SpoutOutputCollector(new Intake()));
  }

  @Override
  public void nextTuple() {
    for (int reads = 0; reads < MOST_READS_AT_ONCE && !waiting.isFull(); reads++) {
      long before = read;
      source.nextTuple();
      if (read == before) {
        break;
      }
    }
    emitNext();
  }

  private void hold(Integer task, String stream, List<Object> values, Object messageId) {
    // A spout may emit any number at once, and cannot be made to wait.
    if (waiting.isFull()) {
      emitNext();
    }
    Priority priority = Objects.requireNonNullElse(rule.priority(values), Priority.MEDIUM);
    List<Object> stamped = new ArrayList<>(values.size() + 1);
    stamped.addAll(values);
    stamped.add(Stamp.of(birth.micros(values), priority));
    waiting.add(new Held(task, stream, stamped, messageId), priority, System.nanoTime());
    backlog = waiting.size();
    read++;
  }

  private void emitNext() {
    Held next = waiting.poll(System.nanoTime());
    backlog = waiting.size();
    if (next != null && next.task() != null) {
      collector.emitDirect(next.task(), next.stream(), next.values(), next.messageId());
    } else if (next != null) {
      collector.emit(next.stream(), next.values(), next.messageId());
    }
  }

  @Override
  public void declareOutputFields(OutputFieldsDeclarer declarer) {
    OutputFieldsGetter declared = new OutputFieldsGetter();
    source.declareOutputFields(declared);
    declared.getFieldsDeclaration().forEach((stream, info) -> {
      List<String> fields = new ArrayList<>(info.get_output_fields());
      fields.add(Stamp.FIELD);
      declarer.declareStream(stream, info.is_direct(), new Fields(fields));
    });
  }

  @Override
  public void ack(Object messageId) {
    source.ack(messageId);
  }

  @Override
  public void fail(Object messageId) {
    source.fail(messageId);
  }

  @Override
  public void activate() {
    source.activate();
  }

  @Override
  public void deactivate() {
    source.deactivate();
  }

  @Override
  public void close() {
    source.close();
  }

  @Override
  public Map<String, Object> getComponentConfiguration() {
    return source.getComponentConfiguration();
  }

  /** What the wrapped spout emits into. */
  private final class Intake implements ISpoutOutputCollector {
    @Override
    public List<Integer> emit(String stream, List<Object> values, Object messageId) {
      hold(null, stream, values, messageId);
      return List.of();
    }

    @Override
    public void emitDirect(int task, String stream, List<Object> values, Object messageId) {
      hold(task, stream, values, messageId);
    }

    @Override
    public long getPendingCount() {
      return collector.getPendingCount() + waiting.size();
    }

    @Override
    public void flush() {
      collector.flush();
    }

    @Override
    public void reportError(Throwable error) {
      collector.reportError(error);
    }
  }
}
