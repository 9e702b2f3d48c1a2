package weir.example;

import static java.nio.charset.StandardCharsets.US_ASCII;

import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.util.List;
import java.util.Map;
import org.apache.storm.Config;
import org.apache.storm.StormSubmitter;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.BasicOutputCollector;
import org.apache.storm.topology.OutputFieldsDeclarer;
import org.apache.storm.topology.TopologyBuilder;
import org.apache.storm.topology.base.BaseBasicBolt;
import org.apache.storm.tuple.Fields;
import org.apache.storm.tuple.Tuple;
import org.apache.storm.tuple.Values;
import weir.storm.Priority;
import weir.storm.PrioritySpout;
import weir.storm.Stamp;
import weir.storm.Weir;

/** Reads lines of {@code id,sensor,temperature,micros}, and stores those that are hot, the hottest first. */
public final class Alarms {
  private static final int WARM = 800;
  private static final int HOT = 900;
  private static final int CRITICAL = 970;

  private Alarms() {}

  public static void main(String[] arguments) throws Exception {
    if (arguments.length != 3) {
      throw new IllegalArgumentException("usage: Alarms PIPELINE INPUT OUTPUT");
    }
    PrioritySpout spout = new PrioritySpout(new Lines(arguments[1]), Alarms::priority)
        .bornAt(values -> Long.parseLong(column(values, 3)));
    TopologyBuilder builder = new TopologyBuilder();
    builder.setSpout("read", spout);
    builder.setBolt("parse", new Parse()).shuffleGrouping("read");
    builder.setBolt("filter", new Filter()).shuffleGrouping("parse");
    builder.setBolt("store", new Store(arguments[2])).shuffleGrouping("filter");

    Config conf = new Config();
    // A queue then forms in the spout, where urgent readings can pass it.
    conf.setMaxSpoutPending(200);
    // What a move loses is replayed after this.
    conf.setMessageTimeoutSecs(5);
    // Its bolts remember nothing, so their workers may be restarted.
    Weir.allowMoves(conf);
    Weir.steer(conf, arguments[0]);
    StormSubmitter.submitTopology(arguments[0], conf, builder.createTopology());
  }

  private static String column(List<Object> values, int index) {
    return ((String) values.get(0)).split(",")[index];
  }

  private static Priority priority(List<Object> values) {
    int temperature = Integer.parseInt(column(values, 2));
    return temperature >= CRITICAL ? Priority.HIGH : temperature >= HOT ? Priority.MEDIUM : Priority.LOW;
  }

  private static Fields reading() {
    return new Fields("id", "sensor", "temperature", Stamp.FIELD);
  }

  static final class Parse extends BaseBasicBolt {
    private static final long serialVersionUID = 1;

    @Override
    public void execute(Tuple line, BasicOutputCollector collector) {
      String[] columns = line.getString(0).split(",");
      collector.emit(new Values(
          Long.parseLong(columns[0]), columns[1], Integer.parseInt(columns[2]), line.getValueByField(Stamp.FIELD)));
    }

    @Override
    public void declareOutputFields(OutputFieldsDeclarer declarer) {
      declarer.declare(reading());
    }
  }

  static final class Filter extends BaseBasicBolt {
    private static final long serialVersionUID = 1;

    @Override
    public void execute(Tuple reading, BasicOutputCollector collector) {
      if (reading.getIntegerByField("temperature") >= WARM) {
        collector.emit(new Values(reading.getValues().toArray()));
      }
    }

    @Override
    public void declareOutputFields(OutputFieldsDeclarer declarer) {
      declarer.declare(reading());
    }
  }

  static final class Store extends BaseBasicBolt {
    private static final long serialVersionUID = 1;

    private final String path;
    private transient OutputStream file;

    Store(String path) {
      this.path = path;
    }

    @Override
    public void prepare(Map<String, Object> conf, TopologyContext context) {
      try {
        file = new FileOutputStream(path, true);
      } catch (IOException error) {
        throw new UncheckedIOException(error);
      }
    }

    /** Unbuffered, since the tuple is acknowledged on return and a move kills the worker. */
    @Override
    public void execute(Tuple alarm, BasicOutputCollector collector) {
      Priority priority = Stamp.priority(alarm.getLongByField(Stamp.FIELD));
      String line = alarm.getValue(0) + "," + alarm.getValue(1) + "," + alarm.getValue(2) + "," + priority + "\n";
      try {
        file.write(line.getBytes(US_ASCII));
      } catch (IOException error) {
        throw new UncheckedIOException(error);
      }
    }

    @Override
    public void declareOutputFields(OutputFieldsDeclarer declarer) {}
  }
}
