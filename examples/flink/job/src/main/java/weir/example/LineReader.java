package weir.example;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.flink.api.connector.source.ReaderOutput;
import org.apache.flink.api.connector.source.SourceReader;
import org.apache.flink.core.io.InputStatus;
import weir.example.FollowedFile.Offset;

/** Reads the whole lines of a {@link FollowedFile}. */
final class LineReader implements SourceReader<String, Offset> {
  private static final int LOOK_AGAIN_MILLIS = 10;

  private final File path;
  private final byte[] buffer = new byte[1 << 16];
  private RandomAccessFile file;

  /** The part of the buffer that begins at the offset. */
  private int start;

  private int end;

  /** The gauge reads these two from another thread. */
  private volatile long offset;

  private volatile int lastLength = buffer.length;

  LineReader(String path) {
    this.path = new File(path);
  }

  /** An estimate, by the length of the last line. */
  long linesLeft() {
    return Math.max(0, path.length() - offset) / lastLength;
  }

  @Override
  public InputStatus pollNext(ReaderOutput<String> output) throws IOException {
    int newline = nextNewline();
    if (newline == end) {
      refill();
      newline = nextNewline();
    }
    if (newline == buffer.length) {
      throw new IOException(path + " has a line of over 64 KiB at byte " + offset);
    }
    if (newline == end) {
      return InputStatus.NOTHING_AVAILABLE;
    }
    output.collect(new String(buffer, start, newline - start, StandardCharsets.UTF_8));
    lastLength = newline + 1 - start;
    offset += lastLength;
    start = newline + 1;
    return InputStatus.MORE_AVAILABLE;
  }

  private int nextNewline() {
    int index = start;
    while (index < end && buffer[index] != '\n') {
      index++;
    }
    return index;
  }

  private void refill() throws IOException {
    if (file == null) {
      file = new RandomAccessFile(path, "r");
    }
    file.seek(offset);
    start = 0;
    end = Math.max(0, file.read(buffer));
  }

  @Override
  public CompletableFuture<Void> isAvailable() {
    return new CompletableFuture<Void>()
        .completeOnTimeout(null, LOOK_AGAIN_MILLIS, TimeUnit.MILLISECONDS);
  }

  @Override
  public List<Offset> snapshotState(long checkpoint) {
    return List.of(new Offset(offset));
  }

  /** Flink calls it with the stored offset, before the first poll. */
  @Override
  public void addSplits(List<Offset> stored) {
    stored.forEach(own -> offset = own.bytes());
  }

  @Override
  public void start() {}

  @Override
  public void notifyNoMoreSplits() {}

  @Override
  public void close() throws IOException {
    if (file != null) {
      file.close();
    }
  }
}
