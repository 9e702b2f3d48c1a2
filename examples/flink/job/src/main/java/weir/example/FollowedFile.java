package weir.example;

import java.nio.ByteBuffer;
import java.util.List;
import org.apache.flink.api.connector.source.Boundedness;
import org.apache.flink.api.connector.source.Source;
import org.apache.flink.api.connector.source.SourceReader;
import org.apache.flink.api.connector.source.SourceReaderContext;
import org.apache.flink.api.connector.source.SourceSplit;
import org.apache.flink.api.connector.source.SplitEnumerator;
import org.apache.flink.api.connector.source.SplitEnumeratorContext;
import org.apache.flink.core.io.SimpleVersionedSerializer;

/**
 * The lines of a file that grows, which stands in for a broker's log. Flink's own file source reads
 * a file only once. Give it a parallelism of 1.
 */
public final class FollowedFile implements Source<String, FollowedFile.Offset, FollowedFile.Offset> {
  private static final long serialVersionUID = 1;

  private final String path;

  public FollowedFile(String path) {
    this.path = path;
  }

  /** Where the next line begins. */
  public record Offset(long bytes) implements SourceSplit {
    @Override
    public String splitId() {
      return "file";
    }
  }

  private static final class OffsetSerializer implements SimpleVersionedSerializer<Offset> {
    @Override
    public int getVersion() {
      return 1;
    }

    @Override
    public byte[] serialize(Offset offset) {
      return ByteBuffer.allocate(Long.BYTES).putLong(offset.bytes).array();
    }

    @Override
    public Offset deserialize(int version, byte[] bytes) {
      return new Offset(ByteBuffer.wrap(bytes).getLong());
    }
  }

  /** The one reader keeps its own offset, so there is nothing to hand out. */
  private static final class NoSplits implements SplitEnumerator<Offset, Offset> {
    @Override
    public void start() {}

    @Override
    public void handleSplitRequest(int reader, String host) {}

    @Override
    public void addSplitsBack(List<Offset> splits, int reader) {}

    @Override
    public void addReader(int reader) {}

    @Override
    public Offset snapshotState(long checkpoint) {
      return new Offset(0);
    }

    @Override
    public void close() {}
  }

  @Override
  public Boundedness getBoundedness() {
    return Boundedness.CONTINUOUS_UNBOUNDED;
  }

  @Override
  public SourceReader<String, Offset> createReader(SourceReaderContext context) {
    LineReader reader = new LineReader(path);
    // Weir takes this standard gauge as the backlog.
    context.metricGroup().setPendingRecordsGauge(reader::linesLeft);
    return reader;
  }

  @Override
  public SplitEnumerator<Offset, Offset> createEnumerator(SplitEnumeratorContext<Offset> context) {
    return new NoSplits();
  }

  @Override
  public SplitEnumerator<Offset, Offset> restoreEnumerator(
      SplitEnumeratorContext<Offset> context, Offset checkpoint) {
    return new NoSplits();
  }

  @Override
  public SimpleVersionedSerializer<Offset> getSplitSerializer() {
    return new OffsetSerializer();
  }

  @Override
  public SimpleVersionedSerializer<Offset> getEnumeratorCheckpointSerializer() {
    return new OffsetSerializer();
  }
}
