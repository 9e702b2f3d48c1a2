package weir.storm;

import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.StatusRuntimeException;
import java.io.Closeable;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import weir.v1.EngineOuterClass.CountRequest;
import weir.v1.EngineOuterClass.EngineView;
import weir.v1.EngineOuterClass.GetPlanRequest;
import weir.v1.EngineOuterClass.TaskCounters;
import weir.v1.EngineServiceGrpc;
import weir.v1.EngineServiceGrpc.EngineServiceBlockingStub;

/** The agent on this machine, over gRPC on its Unix socket. */
final class Agent implements Closeable {
  private static final int DEADLINE_SECONDS = 5;

  private final Path socket;
  private final ManagedChannel channel;

  Agent(Path socket) {
    this.socket = socket;
    channel = Grpc.newChannelBuilder(target(socket), InsecureChannelCredentials.create())
        // The default is the socket's path, which is no valid authority.
        .overrideAuthority("localhost")
        .build();
  }

  private static String target(Path socket) {
    return "unix://" + socket.toAbsolutePath().toUri().getRawPath();
  }

  Map<String, String> plan(String pipeline, EngineView view) throws IOException {
    GetPlanRequest request = GetPlanRequest.newBuilder().setPipeline(pipeline).setView(view).build();
    return call(stub -> stub.getPlan(request)).getPlacementMap();
  }

  void count(String pipeline, List<TaskCounters> tasks) throws IOException {
    CountRequest request = CountRequest.newBuilder().setPipeline(pipeline).addAllTasks(tasks).build();
    call(stub -> stub.count(request));
  }

  private <T> T call(Function<EngineServiceBlockingStub, T> method) throws IOException {
    try {
      return method.apply(
          EngineServiceGrpc.newBlockingStub(channel).withDeadlineAfter(DEADLINE_SECONDS, TimeUnit.SECONDS));
    } catch (StatusRuntimeException failure) {
      // The backoff grows to two minutes, and a local socket costs nothing to try.
      channel.resetConnectBackoff();
      String cause = failure.getCause() == null ? "" : " (" + failure.getCause().getMessage() + ")";
      throw new IOException("Weir's agent at " + socket + ": " + failure.getStatus().getCode() + ": "
          + failure.getStatus().getDescription() + cause, failure);
    }
  }

  @Override
  public void close() {
    channel.shutdownNow();
  }
}
