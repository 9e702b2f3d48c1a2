package weir.benchmark;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.FlatMapFunction;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.functions.RichMapFunction;
import org.apache.flink.api.common.state.MapState;
import org.apache.flink.api.common.state.MapStateDescriptor;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.PipelineOptions;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.Collector;
import weir.example.FollowedFile;
import weir.flink.Weir;

/** The steps of examples/riotbench/city-etl.yaml, written to be fast on Flink. */
public final class CityEtl {
  private static final double[] LEAST = {0.7, 20.3, 0, 83.36, 12};
  private static final double[] MOST = {35.1, 69.1, 5153, 3322.67, 49};
  private static final int HISTORY = 5;

  private CityEtl() {}

  /** One reading of a row. A gap is NaN. */
  public static final class Part {
    public String source;
    public long timestamp;
    public double longitude;
    public double latitude;
    public int field;
    public double value;

    public Part() {}
  }

  private static void split(Row row, Collector<Part> parts) {
    for (int field = 0; field < row.readings.length; field++) {
      Part part = new Part();
      part.source = row.source;
      part.timestamp = row.timestamp;
      part.longitude = row.longitude;
      part.latitude = row.latitude;
      part.field = field;
      part.value = row.readings[field];
      parts.collect(part);
    }
  }

  private static Part clearUnless(boolean isGood, Part part) {
    part.value = isGood ? part.value : Double.NaN;
    return part;
  }

  private static Part testRange(Part part) {
    return clearUnless(part.value >= LEAST[part.field] && part.value <= MOST[part.field], part);
  }

  private static final class Interpolate extends RichMapFunction<Part, Part> {
    private static final long serialVersionUID = 1;

    private transient MapState<Integer, double[]> histories;

    @Override
    public void open(OpenContext context) {
      var described = new MapStateDescriptor<>("histories", Integer.class, double[].class);
      histories = getRuntimeContext().getMapState(described);
    }

    @Override
    public Part map(Part part) throws Exception {
      double[] history = histories.get(part.field);
      int known = history == null ? 0 : history.length;
      if (Double.isNaN(part.value)) {
        double sum = 0;
        for (int index = 0; index < known; index++) {
          sum += history[index];
        }
        part.value = known == 0 ? 0 : sum / known;
        return part;
      }
      if (known == HISTORY) {
        System.arraycopy(history, 1, history, 0, HISTORY - 1);
      } else {
        history = known == 0 ? new double[1] : Arrays.copyOf(history, known + 1);
      }
      history[history.length - 1] = part.value;
      histories.put(part.field, history);
      return part;
    }
  }

  /** With one reader, a row's parts come together and no barrier divides them: it needs no state. */
  private static final class Join implements FlatMapFunction<Part, Row> {
    private static final long serialVersionUID = 1;

    private transient Row row;

    @Override
    public void flatMap(Part part, Collector<Row> rows) {
      if (part.field == 0) {
        row = new Row();
        row.source = part.source;
        row.timestamp = part.timestamp;
        row.longitude = part.longitude;
        row.latitude = part.latitude;
      }
      row.readings[part.field] = part.value;
      if (part.field == row.readings.length - 1) {
        rows.collect(row);
      }
    }
  }

  private static Row annotate(Row row, Map<String, String[]> table) {
    String[] columns = table.get(row.source);
    if (columns != null) {
      row.location = columns[0];
      row.type = columns[1];
    }
    return row;
  }

  /** From lines like {@code SOURCE:LOCATION,TYPE}. */
  private static Map<String, String[]> readTable(String path) throws IOException {
    Map<String, String[]> table = new HashMap<>();
    for (String line : Files.readAllLines(Path.of(path))) {
      String[] cells = line.strip().split("[:,]");
      table.put(cells[0], Arrays.copyOfRange(cells, 1, 3));
    }
    return table;
  }

  /** The arguments are the input, the table and the output. */
  public static void main(String[] arguments) throws Exception {
    // Kryo would be slow, so a type that needs it is an error.
    Configuration settings =
        new Configuration()
            .set(PipelineOptions.GENERIC_TYPES, false)
            .set(PipelineOptions.OBJECT_REUSE, true);
    var environment = StreamExecutionEnvironment.getExecutionEnvironment(settings);
    environment.setParallelism(1).enableCheckpointing(1000).setBufferTimeout(10);
    Map<String, String[]> table = readTable(arguments[1]);
    var lines =
        environment.fromSource(
            new FollowedFile(arguments[0]), WatermarkStrategy.noWatermarks(), "Rows");

    Weir weir = Weir.of(environment);
    var parts =
        weir.place("in", lines)
            .map(Row::parse)
            .flatMap(CityEtl::split)
            .returns(Part.class)
            .map(CityEtl::testRange)
            .map(part -> clearUnless(table.containsKey(part.source), part));
    var packs =
        weir.place("interpolate", parts.keyBy(part -> part.source).map(new Interpolate()))
            .flatMap(new Join())
            .map(row -> annotate(row, table))
            .map(Row::toSenml);
    // The benchmark reads no latency, so the rows need not carry a birth.
    weir.sink("out", packs, pack -> 0, new AppendedFile(arguments[2]));
    environment.execute("city-etl");
  }
}
