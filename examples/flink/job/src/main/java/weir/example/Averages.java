package weir.example;

import java.time.Duration;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.functions.RichMapFunction;
import org.apache.flink.api.common.serialization.SimpleStringEncoder;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.connector.file.sink.FileSink;
import org.apache.flink.core.fs.Path;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.filesystem.bucketassigners.BasePathBucketAssigner;
import org.apache.flink.streaming.api.functions.sink.filesystem.rollingpolicies.OnCheckpointRollingPolicy;
import weir.flink.Weir;

/** Drops outliers, numbers each sensor's readings, and stores the average of every five. */
public final class Averages {
  private static final int WINDOW = 5;

  private Averages() {}

  /** For a window: the number and birth of its last reading, and the sum of its values. */
  public record Reading(String sensor, long number, long value, long bornMillis) {
    /** From {@code SENSOR,VALUE,BORN_MILLIS}. */
    static Reading parse(String line) {
      String[] cells = line.split(",");
      return new Reading(cells[0], 0, Long.parseLong(cells[1]), Long.parseLong(cells[2]));
    }

    Reading add(Reading next) {
      return new Reading(sensor, next.number, value + next.value, next.bornMillis);
    }

    @Override
    public String toString() {
      return sensor + "," + number + "," + (double) value / WINDOW;
    }
  }

  private static final class Count extends RichMapFunction<Reading, Reading> {
    private static final long serialVersionUID = 1;

    private transient ValueState<Long> seen;

    @Override
    public void open(OpenContext context) {
      seen = getRuntimeContext().getState(new ValueStateDescriptor<>("seen", Long.class));
    }

    @Override
    public Reading map(Reading reading) throws Exception {
      long number = seen.value() == null ? 1 : seen.value() + 1;
      seen.update(number);
      return new Reading(reading.sensor, number, reading.value, reading.bornMillis);
    }
  }

  public static void main(String[] arguments) throws Exception {
    if (arguments.length != 2) {
      throw new IllegalArgumentException("give the input file and the output folder");
    }
    var environment = StreamExecutionEnvironment.getExecutionEnvironment();
    environment.enableCheckpointing(Duration.ofSeconds(3).toMillis());
    // By default, a record may wait 100 ms between any two parts.
    environment.setBufferTimeout(20);
    var lines =
        environment.fromSource(
            new FollowedFile(arguments[0]), WatermarkStrategy.noWatermarks(), "Readings");
    var files =
        FileSink.forRowFormat(new Path(arguments[1]), new SimpleStringEncoder<Reading>())
            .withBucketAssigner(new BasePathBucketAssigner<>())
            .withRollingPolicy(OnCheckpointRollingPolicy.build())
            .build();

    Weir weir = Weir.of(environment);
    var read = weir.place("read", lines.setParallelism(1)).map(Reading::parse);
    var sane = weir.place("filter", read.filter(own -> own.value >= 50 && own.value < 950));
    var counted = weir.place("count", sane.keyBy(Reading::sensor).map(new Count()));
    var windows = counted.keyBy(Reading::sensor).countWindow(WINDOW);
    var averaged = weir.place("average", windows.reduce(Reading::add));
    weir.sink("store", averaged, Reading::bornMillis, files);
    environment.execute("averages");
  }
}
