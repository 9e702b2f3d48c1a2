package weir.example;

import static java.nio.charset.StandardCharsets.US_ASCII;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.ArrayDeque;
import java.util.Map;
import java.util.Queue;
import java.util.TreeSet;
import org.apache.storm.spout.SpoutOutputCollector;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.OutputFieldsDeclarer;
import org.apache.storm.topology.base.BaseRichSpout;
import org.apache.storm.tuple.Fields;
import org.apache.storm.tuple.Values;
import weir.storm.Weir;

/**
 * Follows a file of lines of one width, at least once. A move can restart its worker, so it keeps the
 * number of its first unacknowledged line in a file, as a Kafka spout commits an offset.
 */
final class Lines extends BaseRichSpout {
  private static final long serialVersionUID = 1;
  private static final int WIDTH = 43;
  private static final long COMMIT_NANOS = 100_000_000;

  private final String path;
  private transient SpoutOutputCollector collector;
  private transient RandomAccessFile file;
  private transient TreeSet<Long> unacknowledged;
  private transient Queue<Long> failed;
  private transient volatile long next;
  private transient long committedNanos;

  Lines(String path) {
    this.path = path;
  }

  private Path offset() {
    return Path.of(path + ".offset");
  }

  @Override
  public void open(Map<String, Object> conf, TopologyContext context, SpoutOutputCollector collector) {
    this.collector = collector;
    unacknowledged = new TreeSet<>();
    failed = new ArrayDeque<>();
    committedNanos = System.nanoTime();
    try {
      file = new RandomAccessFile(path, "r");
      next = Files.exists(offset()) ? Long.parseLong(Files.readString(offset())) : 0;
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
    Weir.reportBacklog(context, () -> new File(path).length() / WIDTH - next);
  }

  @Override
  public void nextTuple() {
    try {
      if (!failed.isEmpty()) {
        emit(failed.remove());
      } else if (next < file.length() / WIDTH) {
        unacknowledged.add(next);
        emit(next++);
      }
      if (System.nanoTime() - committedNanos > COMMIT_NANOS) {
        commit();
      }
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  private void emit(long number) throws IOException {
    byte[] line = new byte[WIDTH - 1];
    file.seek(number * WIDTH);
    file.readFully(line);
    collector.emit(new Values(new String(line, US_ASCII)), number);
  }

  private void commit() throws IOException {
    long first = unacknowledged.isEmpty() ? next : unacknowledged.first();
    Path draft = Files.writeString(Path.of(offset() + ".new"), Long.toString(first));
    Files.move(draft, offset(), StandardCopyOption.ATOMIC_MOVE);
    committedNanos = System.nanoTime();
  }

  @Override
  public void ack(Object number) {
    unacknowledged.remove(number);
  }

  @Override
  public void fail(Object number) {
    failed.add((Long) number);
  }

  @Override
  public void declareOutputFields(OutputFieldsDeclarer declarer) {
    declarer.declare(new Fields("line"));
  }
}
