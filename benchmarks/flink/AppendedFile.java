package weir.benchmark;

import java.io.BufferedOutputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import org.apache.flink.api.common.operators.ProcessingTimeService;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.api.connector.sink2.WriterInitContext;

/**
 * Like Weir's `file-sink`, it appends at once and syncs with each checkpoint. Flink's own file sink
 * shows nothing until a checkpoint, which would count as a pause.
 */
record AppendedFile(String path) implements Sink<byte[]> {
  private static final int FLUSH_MILLIS = 5;

  @Override
  public SinkWriter<byte[]> createWriter(WriterInitContext context) throws IOException {
    FileOutputStream file = new FileOutputStream(path, true);
    BufferedOutputStream buffer = new BufferedOutputStream(file, 1 << 16);
    ProcessingTimeService timers = context.getProcessingTimeService();
    return new SinkWriter<>() {
      private boolean hasTimer;

      @Override
      public void write(byte[] line, Context ignored) throws IOException {
        buffer.write(line);
        if (!hasTimer) {
          hasTimer = true;
          timers.registerTimer(timers.getCurrentProcessingTime() + FLUSH_MILLIS, this::onTimer);
        }
      }

      private void onTimer(long now) throws IOException {
        hasTimer = false;
        buffer.flush();
      }

      @Override
      public void flush(boolean isEnd) throws IOException {
        buffer.flush();
        file.getChannel().force(false);
      }

      @Override
      public void close() throws IOException {
        buffer.close();
      }
    };
  }
}
