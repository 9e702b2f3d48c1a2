package weir.storm;

import java.lang.reflect.Field;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.BooleanSupplier;
import java.util.function.ToIntFunction;
import org.apache.storm.hooks.BaseTaskHook;
import org.apache.storm.hooks.info.BoltExecuteInfo;
import org.apache.storm.hooks.info.EmitInfo;
import org.apache.storm.serialization.KryoValuesSerializer;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.tuple.Tuple;
import org.slf4j.LoggerFactory;

/** Counts a task's tuples and, at a sink, their latency. {@link Weir#steer} adds it to every task. */
public final class WeirHook extends BaseTaskHook {
  private TopologyContext context;

  /** Null in Storm's own tasks. */
  private Meter meter;

  /** Storm makes it. */
  public WeirHook() {}

  @Override
  public void prepare(Map<String, Object> conf, TopologyContext context) {
    if (Graph.isSystem(context.getThisComponentId())) {
      return;
    }
    this.context = context;
    meter = new Meter(context.getThisComponentId(), Graph.of(context.getRawTopology()), () -> measure(conf));
    context.setTaskData(Meter.KEY, meter);
    Reporter.join(conf, context, new Reporter.Task(meter, isPrepared(context)));
  }

  private static ToIntFunction<List<Object>> measure(Map<String, Object> conf) {
    KryoValuesSerializer serializer = new KryoValuesSerializer(conf);
    return values -> serializer.serialize(values).length;
  }

  /** Hooks are prepared before their tasks, and Storm offers them no word of when a task has followed. */
  static BooleanSupplier isPrepared(TopologyContext context) {
    try {
      Field flag = TopologyContext.class.getDeclaredField("openOrPrepareWasCalled");
      flag.setAccessible(true);
      return ((AtomicBoolean) flag.get(context))::get;
    } catch (ReflectiveOperationException | RuntimeException failure) {
      LoggerFactory.getLogger(WeirHook.class)
          .warn("with this Storm, a task counts as running before it is prepared: {}", failure.toString());
      return () -> true;
    }
  }

  @Override
  public void emit(EmitInfo info) {
    if (meter != null && !Graph.isSystem(info.stream)) {
      meter.emitted(info.values);
    }
  }

  @Override
  public void boltExecute(BoltExecuteInfo info) {
    Tuple tuple = info.tuple;
    if (meter != null && !Graph.isSystem(tuple.getSourceStreamId())) {
      meter.executed(tuple.getValues(), tuple.contains(Stamp.FIELD) ? tuple.getValueByField(Stamp.FIELD) : null);
    }
  }

  @Override
  public void cleanup() {
    if (meter != null) {
      Reporter.leave(context);
    }
  }
}
