package weir.flink;

import java.io.Serializable;
import java.util.HashSet;
import java.util.Objects;
import java.util.Set;
import java.util.function.Consumer;
import org.apache.flink.api.common.operators.SlotSharingGroup;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.dag.Transformation;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.DataStreamSink;
import org.apache.flink.streaming.api.datastream.SingleOutputStreamOperator;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/**
 * Names the parts of a DataStream job that Weir measures and moves, and runs each where Weir says.
 * A part takes with it the steps that follow it, up to the next part. Without Weir's settings the
 * job runs wherever Flink likes, and its savepoints fit either way.
 */
public final class Weir {
  /** When the event behind a record came about, in milliseconds since 1970. */
  @FunctionalInterface
  public interface Birth<T> extends Serializable {
    long millis(T record);
  }

  /** Flink wants both for a slot that asks for anything, but enforces neither. */
  private static final double SLOT_CORES = 0.01;

  private static final int SLOT_HEAP_MIB = 16;

  private final Placement placement;
  private final Set<String> names;
  private final Consumer<SlotSharingGroup.Builder> sizeSlot;

  private Weir(
      Placement placement, Set<String> names, Consumer<SlotSharingGroup.Builder> sizeSlot) {
    this.placement = placement;
    this.names = names;
    this.sizeSlot = sizeSlot;
  }

  /** Reads the settings {@code weir.pipeline} and {@code weir.placement}. Call it once a job. */
  public static Weir of(StreamExecutionEnvironment environment) {
    return new Weir(Placement.read(environment.getConfiguration()), new HashSet<>(), slot -> {});
  }

  /** The same, for parts whose slots need more, such as managed memory for RocksDB. */
  public Weir withSlots(Consumer<SlotSharingGroup.Builder> sizeSlot) {
    return new Weir(placement, names, Objects.requireNonNull(sizeSlot));
  }

  /** Begins a part at this source or step. The name becomes its uid, unless it has one. */
  public <T> SingleOutputStreamOperator<T> place(String name, SingleOutputStreamOperator<T> step) {
    Placement.checkName(name);
    if (!names.add(name)) {
      throw new IllegalArgumentException("two parts of the job are called `" + name + "`");
    }
    Transformation<T> own = step.getTransformation();
    if (own.getUid() == null) {
      step.uid(name);
    }
    String description = Objects.requireNonNullElse(own.getDescription(), own.getName());
    placement.mark(name).ifPresent(mark -> step.setDescription(mark + " " + description));
    placement.node(name).ifPresent(node -> step.slotSharingGroup(slot(name, node)));
    // Flink counts records only between chains.
    return step.startNewChain();
  }

  /** Ends a stream in a part that reports each record's age, and then hands it to the sink. */
  public <T> DataStreamSink<T> sink(
      String name, DataStream<T> stream, Birth<T> birth, Sink<T> sink) {
    SingleOutputStreamOperator<T> measured =
        stream.map(new LatencyProbe<>(birth), stream.getType()).name("Latency");
    return place(name, measured.uid(name + "/latency")).sinkTo(sink).name(name).uid(name);
  }

  /** Only the TaskManagers of that node offer the resource. */
  private SlotSharingGroup slot(String name, String node) {
    SlotSharingGroup.Builder slot =
        SlotSharingGroup.newBuilder("weir-" + name)
            .setCpuCores(SLOT_CORES)
            .setTaskHeapMemoryMB(SLOT_HEAP_MIB);
    sizeSlot.accept(slot);
    return slot.setExternalResource("weir-" + node, 1).build();
  }
}
